-- Says why a request is a cache miss, or why an entry once had to be built. Nothing is logged for
-- this, and a cache hit pays nothing for it: the answer is worked out from what the store has
-- anyway.
--
-- If the key has an earlier entry, the plan is the same, so the answer is the dependencies of that
-- entry that have changed. Otherwise the plan itself is new, and it is compared with the summary of
-- the most similar recent plan.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local nearest = require "kiln.engine.explain.nearest"
local summaries = require "kiln.engine.explain.summaries"

local M = {}

-- A new plan is compared with this many recent entries of its name, and this many of its backend.
local SAME_NAME_MAX, SAME_BACKEND_MAX = 200, 2000
local SAME_NAME_CLOSENESS = 1000 -- An entry with the same name counts as this many times closer.
local LINES_MAX = 10

-- These are kinds of dependency, as in core/deps/manifest.h and core/deps/snapshot.h.
local ABSENT, FOLDER, LISTING = "a", "d", "n"
local QUERY_KINDS = "[woekc]"

-- These sentences say that a kind of dependency has changed, whether or not its path now exists.
local CHANGES = {
  p = "PATH finds another %s",
  a = "%s has appeared where a step looked",
  w = "whether %s can be written has changed",
}
-- These are for a path that still exists.
local CHANGES_IN_PLACE = {
  c = "%s says otherwise of a library that was sought",
  m = "the mode of %s changed",
  e = "the extended attributes of %s changed",
  o = "%s, or this user's access to it, changed",
  x = "%s, or this user's access to it, changed",
  d = "%s, or this user's access to it, changed",
  l = "the link %s points elsewhere",
  n = "the folder %s holds other names",
}

---@class kiln.Past: kiln.Entry
---@field record string the entry as the store encodes it

--- Lists the entries that were built before a time, the newest first. Their logs are left out.
---@param store kiln.Store
---@param key string? lists only this key's entries
---@param before number seconds since 1970
---@param tombstones? boolean lists the entries that are no longer served, in place of the others
---@return kiln.Past[]
function M.history(store, key, before, tombstones)
  local list = {}
  for _, record in ipairs(core.decode(store:records(key, tombstones))) do
    local entry = store:describe(record) --[[@as kiln.Past]]
    entry.record = record
    entry.log = ""
    if entry.created < before then table.insert(list, entry) end
  end
  table.sort(list, function(a, b)
    return a.created > b.created
  end)
  return list
end

--- Libraries and headers are often executable too, so a tool is also told by its name.
---@param path string
---@return boolean
local function is_tool(path)
  return core.kind(path) == "program" and not path:find "%.so[.%d]*$" and not path:find "%.h%w*$"
end

---@param path string
---@param kind string the kind of the dependency that has become stale
---@param exists boolean whether anything is at the path afterwards
---@return string
local function describe_change(path, kind, exists)
  if CHANGES[kind] then return CHANGES[kind]:format(path) end
  if not exists then return path .. " is gone" end
  if CHANGES_IN_PLACE[kind] then return CHANGES_IN_PLACE[kind]:format(path) end
  if is_tool(path) then return ("the compiler or tool %s changed"):format(path) end
  return path .. " changed"
end

--- Lists an entry's dependencies.
---@param store kiln.Store
---@param entry kiln.Past
---@param search_path? string if this is given, only those that are stale under this PATH
---@return { path: string, kind: string, value: string }[]
local function dependencies_of(store, entry, search_path)
  local list = {}
  for i, item in ipairs(core.decode(store:dependencies(entry.record, search_path, true))) do
    local path, kind, value = unpack(item)
    list[i] = { path = path, kind = kind, value = value }
  end
  return list
end

--- Describes the dependencies of an entry that are now stale.
---@param store kiln.Store
---@param old kiln.Past
---@param search_path string
---@return string[]
local function changes_since(store, old, search_path)
  local lines = {}
  for i, stale in ipairs(dependencies_of(store, old, search_path)) do
    lines[i] = describe_change(stale.path, stale.kind, core.kind(stale.path) ~= nil)
  end
  return lines
end

--- Says what a dependency is about. A path has one dependency on its state, and may also have one
--- for each kind of query.
---@param dependency { path: string, kind: string }
---@return string
local function subject_of(dependency)
  return (dependency.kind:match(QUERY_KINDS) or "") .. dependency.path
end

--- A folder that only one of two builds listed has not changed for that reason.
---@param old { kind: string, value: string }
---@param new { kind: string, value: string }
---@return boolean
local function contradicts(old, new)
  if old.kind == FOLDER and new.kind == LISTING then return false end
  if old.kind == LISTING and new.kind == FOLDER then return false end
  return old.kind ~= new.kind or old.value ~= new.value
end

--- Describes the dependencies of an entry that a later entry found to be otherwise.
---@param store kiln.Store
---@param old kiln.Past
---@param new kiln.Past
---@return string[]
local function changes_between(store, old, new)
  local later = {}
  local answers = {} -- A worker and its job each have their own query about ld.so.cache.
  for _, dependency in ipairs(dependencies_of(store, new)) do
    later[subject_of(dependency)] = dependency
    answers[dependency.kind .. dependency.value .. dependency.path] = true
  end
  local lines = {}
  for _, before in ipairs(dependencies_of(store, old)) do
    local after = later[subject_of(before)]
    local is_unchanged = answers[before.kind .. before.value .. before.path]
    if after and not is_unchanged and contradicts(before, after) then
      table.insert(lines, describe_change(before.path, before.kind, after.kind ~= ABSENT))
    end
  end
  return lines
end

--- Drops repeated lines, and replaces all after the first few by their count.
---@param lines string[]
---@return string[]
local function abridged(lines)
  local distinct, seen = {}, {}
  for _, line in ipairs(lines) do
    if not seen[line] then table.insert(distinct, line) end
    seen[line] = true
  end
  if #distinct <= LINES_MAX then return distinct end
  local kept = { unpack(distinct, 1, LINES_MAX) }
  table.insert(kept, ("and %d more changes"):format(#distinct - LINES_MAX))
  return kept
end

--- The cache miss that is to be explained, which may be in the past.
---@class kiln.ExplainedMiss
---@field store kiln.Store
---@field key string
---@field backend string
---@field name string the request's, or ""
---@field names? string[] for a command, the names that it may have; no other is like it
---@field time number only entries that were built before this count
---@field takes_reported? boolean whether an entry that rests on a report would have been a hit
---@field takes_declared boolean whether an entry that was built without tracing would have been a
---hit
---@field summary kiln.PlanSummary?
---@field texts table? the plan's files, if they are at hand
---@field changes fun(old: kiln.Past): string[] describes an earlier entry's stale dependencies

---@param store kiln.Store
---@param key string
---@return kiln.PlanSummary?
local function stored_summary(store, key)
  local encoded = store:summary(key)
  return encoded and summaries.read(encoded)
end

---@param miss kiln.ExplainedMiss
---@param old kiln.Past
---@return boolean
local function has_same_name(miss, old)
  if miss.names then return true end
  return old.name == miss.name and old.name ~= ""
end

--- Lists the last entry of each key that was recently built under the miss's name, and then of each
--- that was recently built by its backend.
---@param miss kiln.ExplainedMiss
---@return kiln.Past[]
local function recent_entries(miss)
  local store = miss.store
  local keys = ""
  for _, name in ipairs(miss.names or { miss.name }) do
    if name ~= "" then
      keys = keys .. store:neighbours(miss.backend, name, miss.time, SAME_NAME_MAX)
    end
  end
  if not miss.names then
    keys = keys .. store:neighbours(miss.backend, "", miss.time, SAME_BACKEND_MAX)
  end
  local list, seen = {}, {}
  for _, key in ipairs(core.decode(keys)) do
    local entry = not seen[key] and M.history(store, key, miss.time)[1]
    if entry and entry.backend == miss.backend then table.insert(list, entry) end
    seen[key] = true
  end
  return list
end

--- Finds the recent entry whose plan is most like the miss's, unless all are unrelated.
---@param miss kiln.ExplainedMiss
---@return kiln.Past?
---@return kiln.Difference?
local function find_nearest(miss)
  if not miss.summary then return nil end
  return nearest.find(recent_entries(miss), function(old)
    local summary = stored_summary(miss.store, old.key)
    if not summary then return nil end
    local difference = summaries.compare(summary, miss.summary, miss.texts)
    if has_same_name(miss, old) then
      difference.distance = difference.distance / SAME_NAME_CLOSENESS
    end
    local is_related = difference.distance < summaries.UNRELATED_DISTANCE
    return is_related and difference.lines[1] and difference or nil
  end)
end

--- Says why an entry was no cache hit, although none of its dependencies is seen to have changed.
---@param miss kiln.ExplainedMiss
---@param old kiln.Past
---@return string
local function why_passed_over(miss, old)
  if old.is_suspect then
    return "its entry was kept by kiln 0.1.0, on grounds that are no longer trusted"
  elseif old.fingerprint and miss.takes_declared then
    return "its preprocessed text, its tools or the libraries that it links changed"
  elseif old.fingerprint or old.is_reported and not miss.takes_reported then
    return "its entry was built untraced, and serves only where tracing is impossible"
  elseif old.dependency_source == "declared" and not (old.is_reported or miss.takes_declared) then
    return "its entry was built untraced, and serves only where tracing is turned off"
  elseif old.status ~= "built" and miss.takes_declared then
    return "its cached failure was traced, and is not replayed without tracing"
  elseif not miss.store:is_whole(old.record) then
    return "its entry was damaged"
  end
  return "an input differed for a while, or its entry was not ready when it was looked for"
end

--- Returns the last entry or tombstone under any of the keys that the miss was looked up by.
---@param miss kiln.ExplainedMiss
---@param tombstones boolean
---@return kiln.Past?
local function last_of(miss, tombstones)
  local last
  for _, key in ipairs(miss.summary and miss.summary.keys or { miss.key }) do
    local entry = M.history(miss.store, key, miss.time, tombstones)[1]
    if entry and not (last and last.created > entry.created) then last = entry end
  end
  return last
end

---@param miss kiln.ExplainedMiss
---@return string[]
local function explain(miss)
  local last = last_of(miss, false)
  local tombstone = last_of(miss, true)
  if tombstone and not (last and last.created > tombstone.created) then
    if tombstone.dependency_source == "none" then
      return { "its last result was not kept: " .. tombstone.reason }
    end
    return { "its last result made way for others, since a key has only so many entries" }
  end
  if last then
    local lines = miss.changes(last)
    return lines[1] and abridged(lines) or { why_passed_over(miss, last) }
  end
  local similar, difference = find_nearest(miss)
  if not (similar and difference) then
    return { "nothing like it has been built, or that has been evicted" }
  end
  -- An entry with another name may be another kernel, whose dependencies are beside the point.
  local stale = has_same_name(miss, similar) and miss.changes(similar) or {}
  return abridged(core.flatten { difference.lines, stale })
end

--- Returns the cache that has a key's history. What a read-only cache lacks is built in another.
---@param key string
---@return kiln.Cache
local function cache_with_history(key)
  for _, cache in ipairs(caches.readable()) do
    if cache.store:records(key) ~= "" or cache.store:records(key, true) ~= "" then return cache end
  end
  return caches.current()
end

--- Says why a job is a cache miss.
---@param job kiln.Job one that has no valid entry
---@return string[] reasons a sentence for each
function M.job(job)
  if not config.values.cache then return { "the setting cache is false" } end
  local store = cache_with_history(job.key).store
  if job.unshared and store:records(job.key) == "" then return { job.unshared } end
  return explain {
    store = store,
    key = job.key,
    backend = job.backend.name,
    name = job.request.name or "",
    time = math.huge,
    takes_declared = caches.takes_declared(),
    takes_reported = caches.takes_declared() or caches.is_untraceable,
    summary = summaries.read(summaries.summary(job) .. job.steps.encoded),
    texts = job.plan.files,
    changes = function(old)
      return changes_since(store, old, job.environment.path)
    end,
  }
end

--- Says why a command of kiln-cc is a cache miss.
---@param backend string
---@param names string[] those that its entry might get
---@param summary kiln.PlanSummary
---@param search_path string
---@return string[] reasons a sentence for each
function M.command(backend, names, summary, search_path)
  local key = assert(summary.keys)[1]
  local store = cache_with_history(key).store
  return explain {
    store = store,
    key = key,
    backend = backend,
    name = "",
    names = names,
    time = math.huge,
    takes_declared = false,
    summary = summary,
    changes = function(old)
      return changes_since(store, old, search_path)
    end,
  }
end

--- Says why an entry had to be built, and if it was not kept, why not.
---@param store kiln.Store
---@param record string the entry as the store encodes it
---@return string[] reasons a sentence for each
function M.entry(store, record)
  local entry = store:describe(record) --[[@as kiln.Past]]
  entry.record = record
  local is_kept = entry.dependency_source ~= "none"
  local has_outputs = entry.outputs ~= "" or store:last_used(record) > 0
  if not (is_kept or has_outputs) then return { "this result was not kept: " .. entry.reason } end
  local summary = stored_summary(store, entry.key)
  local lines = explain {
    store = store,
    key = entry.key,
    backend = entry.backend,
    name = entry.name,
    names = summary and summary.keys and { entry.name },
    time = entry.created,
    takes_reported = entry.is_reported,
    takes_declared = entry.dependency_source == "declared" or not (is_kept or config.values.watch),
    summary = summary,
    changes = function(old)
      if is_kept then return changes_between(store, old, entry) end
      -- This entry has no manifest to compare with, so the files as they are now must do.
      return changes_since(store, old, os.getenv "PATH" or "")
    end,
  }
  if not is_kept then table.insert(lines, "this result was not kept: " .. entry.reason) end
  return lines
end

return M
