-- Decides when a precompiled header pays. With gcc, a header takes as long to build as several
-- kernels, and each kernel that uses it saves only part of its time. So the header is built once
-- the kernels that went without it, and those that wait for it, would together have saved its cost.
--
-- The cache keeps a ledger for each header, which all processes share. Until a header has been
-- built and used, its cost and saving are taken to be those that are usual for its compiler.
local kiln = require "kiln"

local M = {}

--- What has been measured for one header. Kernels differ, so a time is the least that was seen,
--- which has the least of a kernel's own work in it.
---@class kiln.HeaderLedger
---@field parses number how often the header's text has been parsed since the header was last used
---@field cost number the seconds that building the header took, or 0 if that is not known
---@field plain number the seconds for a kernel without the header, or 0
---@field quick number the seconds for a kernel with the header, or 0
---@field is_built boolean whether the header has been used, or was asked for ahead

-- A header usually pays for itself after this many uses. clang writes its headers much faster.
local USUAL_USES = { gcc = 4, clang = 2 }
-- A kernel that uses a header usually saves this share of its time.
local USUAL_SAVING = 0.65
-- The kernels that were timed may differ, so no measurement rules a header out for good.
local USES_MAX = 32

-- For each header, how many of this process's kernels have been submitted and are not yet in its
-- ledger. The runner cannot count them all, since a remote cache passes it only a few at a time.
local unrecorded = {} ---@type table<string, integer>

--- The stored form is "PARSES COST PLAIN QUICK BUILT", in which BUILT is 0 or 1.
---@param ledger kiln.HeaderLedger
---@return string
local function encode(ledger)
  local built = ledger.is_built and 1 or 0
  return ("%g %g %g %g %d"):format(ledger.parses, ledger.cost, ledger.plain, ledger.quick, built)
end

---@param name string the header's name in the cache
---@return kiln.HeaderLedger
local function read(name)
  local stored = kiln.store.get("ledger of " .. name) or ""
  local parses, cost, plain, quick, built = stored:match "^(%S+) (%S+) (%S+) (%S+) (%d)$"
  return {
    parses = tonumber(parses) or 0,
    cost = tonumber(cost) or 0,
    plain = tonumber(plain) or 0,
    quick = tonumber(quick) or 0,
    is_built = built == "1",
  }
end

--- Changes a ledger. Two processes may race, and then one's measurement is lost, which is harmless.
---@param name string
---@param change fun(ledger: kiln.HeaderLedger)
local function update(name, change)
  local ledger = read(name)
  local before = encode(ledger)
  change(ledger)
  local after = encode(ledger)
  if after ~= before then kiln.store.put("ledger of " .. name, after) end
end

---@param known number 0 if nothing is known
---@param seconds number
---@return number
local function least(known, seconds)
  return known > 0 and math.min(known, seconds) or seconds
end

--- Enters a kernel's build in its header's ledger.
---@param name string the header's name in the cache
---@param build kiln.Measurement
function M.record(name, build)
  local others = (unrecorded[name] or 0) - 1
  unrecorded[name] = others > 0 and others or nil
  update(name, function(ledger)
    if build.group_size then
      ledger.parses = ledger.parses + 1 / build.group_size -- A group parses the header once.
    elseif build.first_seconds then
      ledger.parses = 0
      ledger.cost = build.first_seconds
      ledger.quick = least(ledger.quick, build.seconds)
      ledger.is_built = true
    else
      ledger.parses = ledger.parses + 1
      ledger.plain = least(ledger.plain, build.seconds)
    end
  end)
end

--- Notes a kernel that will parse a header's text, unless the header is built first.
---@param name string
function M.note_submitted(name)
  unrecorded[name] = (unrecorded[name] or 0) + 1
end

--- Notes that a header is being built before any kernel needs it.
---@param name string
function M.note_built_ahead(name)
  update(name, function(ledger)
    ledger.is_built = true
  end)
end

--- Says whether a header has been built. It may have been evicted since, or have gone stale.
---@param name string
---@return boolean
function M.is_built(name)
  return read(name).is_built
end

--- Works out when a header is worth building, should it not be in the cache.
---@param name string the header's name in the cache
---@param family "gcc"|"clang"
---@return kiln.Payback
function M.of(name, family)
  local ledger = read(name)
  local payback = { waiting = 1 }
  local uses = USUAL_USES[family]
  local plain_builds = uses * USUAL_SAVING -- how many take as long as the header does
  if ledger.cost > 0 and ledger.plain > 0 then
    payback.cost = ledger.cost
    payback.saving = math.max(ledger.plain - ledger.quick, ledger.cost / USES_MAX)
    uses = payback.cost / payback.saving
    plain_builds = ledger.cost / ledger.plain
  end
  -- The first source to begin this way was offered no header, so the ledger lacks its parse.
  local unpaid = uses - ledger.parses - 1
  if unpaid > 1 then
    -- The kernels that the other slots build meanwhile gain nothing from the header.
    local kernels = unpaid + (kiln.config.jobs - 1) * plain_builds
    payback.waiting = math.max(1, math.ceil(kernels) - (unrecorded[name] or 0))
  end
  return payback
end

return M
