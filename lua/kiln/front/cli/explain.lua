-- kiln explain: says why past builds missed the cache, or why building a file now would miss. This
-- module picks the builds that the command line asks about. lua/kiln/engine/explain finds why.
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local explain = require "kiln.engine.explain"
local dry_run = require "kiln.engine.dry_run"
local plain = require "kiln.base.plain"
local report = require "kiln.front.cli.report"
local requests = require "kiln.front.cli.requests"

local M = {}

---@alias kiln.PastBuild { store: kiln.Store, entry: kiln.Past }

local RECENT = 5 -- How many builds to explain if none is named.
local CANDIDATES = 100 -- The timeline may still list builds that have been evicted.
-- These "backends" label entries that no compile made.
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

--- Returns the keys under which the wanted builds are likely to be. An item may be a key's prefix.
---@param store kiln.Store
---@param wanted string? a kernel's name or the start of a key; nil for the latest builds
---@return string[]
local function likely_keys(store, wanted)
  local keys = core.decode(store:neighbours("", wanted or "", math.huge, CANDIDATES))
  local digits = wanted and wanted:match "^%x%x%x%x%x%x+$"
  keys[#keys + 1] = digits and plain.from_hex(digits:sub(1, 6))
  return keys
end

--- Adds the wanted builds to a list. That includes builds whose results were not cached.
---@param builds kiln.PastBuild[]
---@param store kiln.Store
---@param keys string[] the keys, or prefixes of keys, to look under
---@param wanted string? as for `likely_keys`
local function add_builds(builds, store, keys, wanted)
  local seen = {}
  for _, key in ipairs(keys) do
    for _, tombstones in ipairs { false, true } do
      for _, entry in ipairs(explain.history(store, key, math.huge, tombstones)) do
        local is_build = not NOT_BUILDS[entry.backend]
          and (entry.status == "built" or not tombstones)
        local is_wanted = not wanted or report.matches(wanted, entry)
        if is_build and is_wanted and not seen[entry.record] then
          builds[#builds + 1] = { store = store, entry = entry }
        end
        seen[entry.record] = true
      end
    end
  end
end

--- Returns the wanted builds from every readable cache, the newest first.
---@param wanted string? as for `likely_keys`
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

--- Explains why the latest build of one kernel missed the cache, or why the latest few builds did.
---@param wanted string? a kernel's name or the start of a key; nil for the latest few builds
---@return table[] explanations each has a `title`, `key`, `name` and `reasons`
function M.past_builds(wanted)
  local builds = builds_named(wanted)
  local found = {}
  for i = 1, math.min(#builds, wanted and 1 or RECENT) do
    local store = builds[i].store
    local entry = builds[i].entry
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

--- Explains what `kiln build` would find for each file, without building anything.
---@param arguments table
---@return table[]
local function future_builds(arguments)
  local found = {}
  for i, path in ipairs(arguments.files) do
    local request = requests.for_file(arguments.subject, path, arguments.set)
    local reasons = dry_run.explain(arguments.subject, request)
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
  local found = arguments.files[1] and future_builds(arguments) or M.past_builds(arguments.subject)
  local lines = {}
  for _, build in ipairs(found) do
    lines[#lines + 1] = table.concat(core.flatten { build.title, build.reasons }, "\n  ")
    build.title = nil -- The title is only for people, and is left out of the JSON.
  end
  report.print(arguments, found, lines[1] and lines or { "nothing has been built" })
end

return M
