-- kiln cache push: gives a remote cache what it would have been given, had it been set all along.
-- This file chooses what may leave the machine, and kiln.remote.push copies that. The copying is
-- done by a fork, because a remote on a hung mount can be given up only by ending the process.
local addresses = require "kiln.remote.addresses"
local blobs = require "kiln.store.blobs"
local caches = require "kiln.store"
local checkouts = require "kiln.store.checkouts"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local direct = require "kiln.remote.direct"
local errors = require "kiln.base.errors"
local remote_settings = require "kiln.remote.settings"
local replays = require "kiln.memo.replays"
local summaries = require "kiln.engine.explain.summaries"
local timings = require "kiln.tune.timings"
local winner_log = require "kiln.tune.winner_log"

local M = {}

-- The entries of these backends are the cache's own bookkeeping, and are not counted as results.
local IS_BOOKKEEPING = { checkout = true, document = true, store = true, ["tool cache"] = true }

--- Says whether a result may be shared. Those that cannot be packed are left out later.
---@param store kiln.Store
---@param record string
---@param entry kiln.Entry the record, decoded
---@return boolean
local function is_shared(store, record, entry)
  if entry.status ~= "built" or entry.is_suspect then return false end
  if entry.backend ~= "memo" then return not summaries.is_auxiliary(store, entry.key) end
  local text = blobs.read(store, record, entry)
  local is_readable, has_variables = pcall(replays.has_variables, text)
  return is_readable and not has_variables
end

--- Lists the blobs that lead other checkouts to some results, and makes those that are missing.
---@param results table<kiln.Store, string[]> the records of each store
---@return string[] records of the cache for misses
local function checkout_blobs(results)
  local is_pushed = {}
  for store, records in pairs(results) do
    for _, record in ipairs(records) do
      local key = store:describe(record).key
      if not is_pushed[key] then checkouts.prepare_sharing(store, key) end
      is_pushed[key] = true
    end
  end
  local store = caches.for_misses().store
  local list = {}
  for _, record in ipairs(core.decode(store:records())) do
    local entry = store:describe(record)
    if entry.backend == "checkout" and is_pushed[entry.variant] then table.insert(list, record) end
  end
  return list
end

--- Does the whole push, in the fork.
---@param settings table
---@return table report
local function push_all(settings)
  local pushes = require "kiln.remote.push"
  local push = pushes.new(settings)
  local entries, tuning = pushes.new_counts(), pushes.new_counts()
  local results = {}
  for _, cache in ipairs(caches.readable()) do
    local store = cache.store
    local shared = {}
    for _, record in ipairs(core.decode(store:records())) do
      local entry = store:describe(record)
      local is_result = not IS_BOOKKEEPING[entry.backend]
      if is_result and is_shared(store, record, entry) then
        table.insert(shared, record)
      elseif is_result then
        entries.unshared = entries.unshared + 1
      end
    end
    push:entries(store, shared, entries)
    results[store] = shared
  end
  local links = pushes.new_counts()
  push:entries(caches.for_misses().store, checkout_blobs(results), links)
  if entries.failed == 0 then entries.failed = links.failed end
  push:documents(winner_log.documents(), tuning)
  push:documents(timings.documents(), tuning)
  return { entries = entries, tuning = tuning, errors = push.troubles }
end

---@param settings table
---@return table report
local function push_in_fork(settings)
  local report, failure = direct.call(caches.for_misses(), push_all, settings)
  if report then return report end
  local label = addresses.parse(settings.remote).label
  return errors.raise("system", "cannot push to the remote cache %s: %s", label, failure)
end

---@param subject string
---@param counts kiln.PushCounts
---@return string
local function line_of(subject, counts)
  local line = ("%-8s %d uploaded, %d already there"):format(
    subject,
    counts.uploaded,
    counts.present
  )
  if counts.unshared > 0 then line = ("%s, %d not shared"):format(line, counts.unshared) end
  if counts.failed > 0 then line = ("%s, %d failed"):format(line, counts.failed) end
  return line
end

---@return table settings those of the remote cache
local function required_remote()
  local settings = remote_settings.current()
  if settings then return settings end
  local is_off = (config.values.remote or "") ~= ""
  local cause = is_off and "it is not used with caching off, or inside a step" or "set KILN_REMOTE"
  return errors.raise("usage", "there is no remote cache to push to; %s", cause)
end

--- Pushes the cache, and reports as the actions of cache.lua do.
---@return table report
---@return string[] lines
---@return string? failure
function M.run()
  local settings = required_remote()
  if settings.remote_read_only then
    errors.raise("usage", "the setting remote_read_only forbids pushing to the remote cache")
  end
  addresses.store_of(settings) -- An unknown scheme is a usage error.
  local report = push_in_fork(settings)
  local lines = { line_of("entries", report.entries), line_of("tuning", report.tuning) }
  if report.entries.failed + report.tuning.failed == 0 then return report, lines end
  return report,
    lines,
    report.errors[1] and table.concat(report.errors, "; ") or "the cache is full"
end

return M
