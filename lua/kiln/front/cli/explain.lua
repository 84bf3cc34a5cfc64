-- kiln explain: why a file would miss, or why an entry had to be built.
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local explain = require "kiln.engine.explain"
local forecast = require "kiln.engine.dry_run"
local plain = require "kiln.base.plain"
local report = require "kiln.front.cli.report"
local requests = require "kiln.front.cli.requests"

local M = {}

---@alias kiln.PastBuild { store: kiln.Store, entry: kiln.Past }

local RECENT = 5
local CANDIDATES = 100 -- The timeline may list builds that have gone.
local NOT_BUILDS = { memo = true, store = true, document = true, ["kiln.run"] = true }

---@param command table
function M.declare(command)
  command:description "Say why the latest builds missed the cache, or why a file would."
  command:usage [[
Usage: kiln explain [--json]                  the latest builds
       kiln explain KEY|NAME [--json]         the latest build of one kernel
       kiln explain BACKEND FILE... [-s ...]  what kiln build would find]]
  command
    :argument("subject", "A key, its first six digits or more, a kernel's name, or a backend.")
    :args "?"
  command:argument("files", "As for kiln build."):args "*"
  requests.declare(command)
  report.declare(command)
end

--- The keys under which the latest builds with a name or key may be, or those with any. An item may
--- be only the start of a key.
---@param store kiln.Store
---@param wanted string?
---@return string[]
local function likely_keys(store, wanted)
  local keys = core.decode(store:neighbours("", wanted or "", math.huge, CANDIDATES))
  local digits = wanted and wanted:match "^%x%x%x%x%x%x+$"
  keys[#keys + 1] = digits and plain.from_hex(digits:sub(1, 6))
  return keys
end

--- Adds the builds that have a name or key, or all, whether or not they were kept.
---@param builds kiln.PastBuild[]
---@param store kiln.Store
---@param keys string[] where to look
---@param wanted string?
local function add_builds(builds, store, keys, wanted)
  local seen = {}
  for _, key in ipairs(keys) do
    for _, retired in ipairs { false, true } do
      for _, entry in ipairs(explain.history(store, key, math.huge, retired)) do
        local is_build = not NOT_BUILDS[entry.backend] and (entry.status == "built" or not retired)
        if is_build and not seen[entry.record] and (not wanted or report.names(wanted, entry)) then
          builds[#builds + 1] = { store = store, entry = entry }
        end
        seen[entry.record] = true
      end
    end
  end
end

--- The latest builds that have a name or key, or any; the newest first.
---@param wanted string?
---@return kiln.PastBuild[]
local function builds_named(wanted)
  local builds = {}
  for _, cache in ipairs(caches.readable()) do
    local before = #builds
    add_builds(builds, cache.store, likely_keys(cache.store, wanted), wanted)
    -- The first release kept no timeline, so its entries are found only by reading them all.
    if #builds == before then add_builds(builds, cache.store, { "" }, wanted) end
  end
  table.sort(builds, function(a, b)
    return a.entry.created > b.entry.created
  end)
  return builds
end

--- Why the latest build with a name or key had to be made, or the latest few with any.
---@param wanted string?
---@return table[]
function M.past_builds(wanted)
  local builds, found = builds_named(wanted), {}
  for i = 1, math.min(#builds, wanted and 1 or RECENT) do
    local store, entry = builds[i].store, builds[i].entry
    local key = core.hex(entry.key)
    local title = ("%.12s %s %s"):format(key, entry.backend, entry.name):gsub(" $", "")
    found[i] = {
      title = ("%s, built %s, missed because"):format(title, os.date("%F %T", entry.created)),
      key = key,
      name = entry.name,
      reasons = explain.entry(store, entry.record),
    }
  end
  if wanted and not found[1] then
    errors.raise("usage", "no entry has the key or name '%s'", wanted)
  end
  return found
end

---@param arguments table
---@return table[]
local function future_builds(arguments)
  local found = {}
  for i, path in ipairs(arguments.files) do
    local reasons =
      forecast(arguments.subject, requests.for_file(arguments.subject, path, arguments.set))
    found[i] = {
      title = path .. (reasons[1] and " would miss, because" or " would hit"),
      file = path,
      reasons = reasons,
    }
  end
  return found
end

---@param arguments table
function M.run(arguments)
  local found, lines =
    arguments.files[1] and future_builds(arguments) or M.past_builds(arguments.subject), {}
  for _, build in ipairs(found) do
    lines[#lines + 1], build.title =
      table.concat(core.flatten { build.title, build.reasons }, "\n  "), nil
  end
  report.print(arguments, found, lines[1] and lines or { "nothing has been built" })
end

return M
