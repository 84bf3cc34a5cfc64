-- Why a request misses, or missed. Nothing is logged for this: it is worked out from the entries,
-- their facts and their recipes.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local recipes = require "kiln.engine.explain.summaries"

local M = {}

local NAMESAKES_MAX, NEIGHBOURS_MAX, LINES_MAX = 200, 2000, 10

---@class kiln.Past: kiln.Entry
---@field record string

--- A key's entries, or with no key all entries, that were built before a time; the newest first.
---@param store kiln.Store
---@param key string?
---@param before number
---@param retired? boolean those that are not served, instead
---@return kiln.Past[]
function M.history(store, key, before, retired)
  local list = {}
  for _, record in ipairs(core.decode(store:records(key, retired))) do
    local entry = store:describe(record) --[[@as kiln.Past]]
    entry.record, entry.log = record, ""
    if entry.created < before then list[#list + 1] = entry end
  end
  table.sort(list, function(a, b)
    return a.created > b.created
  end)
  return list
end

---@param path string
---@param claim string what was so of it, as in core/deps/manifest.h
---@param exists boolean whether something is there afterwards
---@return string
local function describe_change(path, claim, exists)
  if claim == "p" then return ("PATH finds another %s"):format(path) end
  if claim == "a" then return ("%s has appeared where a step looked"):format(path) end
  if claim == "w" then return ("whether %s can be written has changed"):format(path) end
  if not exists then return path .. " is gone" end
  if claim == "c" then return ("%s says otherwise of a library that was sought"):format(path) end
  if claim == "e" then return ("the extended attributes of %s changed"):format(path) end
  if claim == "o" or claim == "x" or claim == "d" then
    return ("%s, or this user's access to it, changed"):format(path)
  end
  if claim == "l" then return ("the link %s points elsewhere"):format(path) end
  if claim == "n" then return ("the folder %s holds other names"):format(path) end
  local is_program = core.kind(path) == "program"
    and not path:find "%.so[.%d]*$"
    and not path:find "%.h%w*$"
  return (is_program and "the compiler or tool %s changed" or "%s changed"):format(path)
end

--- What of an entry's facts no longer holds.
---@param store kiln.Store
---@param old kiln.Past
---@param search_path string
---@return string[]
local function changes_since(store, old, search_path)
  local lines = {}
  for i, fact in ipairs(core.decode(store:dependencies(old.record, search_path, true))) do
    lines[i] = describe_change(fact[1], fact[2], core.kind(fact[1]) ~= nil)
  end
  return lines
end

--- A path has one fact on its state, and may have queries beside that.
---@param fact string[]
---@return string
local function subject_of(fact)
  return (fact[2]:match "[woekc]" or "") .. fact[1]
end

--- What of one entry's facts a later one contradicts.
---@param store kiln.Store
---@param old kiln.Past
---@param new kiln.Past
---@return string[]
local function changes_between(store, old, new)
  local lines, later = {}, {}
  for _, fact in ipairs(core.decode(store:dependencies(new.record, nil, true))) do
    later[subject_of(fact)] = fact
  end
  for _, fact in ipairs(core.decode(store:dependencies(old.record, nil, true))) do
    local after = later[subject_of(fact)]
    local both_folders = after and (after[2] .. fact[2] == "dn" or after[2] .. fact[2] == "nd")
    if after and not both_folders and (after[2] ~= fact[2] or after[3] ~= fact[3]) then
      lines[#lines + 1] = describe_change(fact[1], fact[2], after[2] ~= "a")
    end
  end
  return lines
end

---@param lines string[]
---@return string[]
local function abridged(lines)
  local kept, seen, more = {}, {}, 0
  for _, line in ipairs(lines) do
    if not seen[line] and #kept == LINES_MAX then more = more + 1 end
    if not seen[line] and #kept < LINES_MAX then kept[#kept + 1] = line end
    seen[line] = true
  end
  kept[#kept + 1] = more > 0 and ("and %d more changes"):format(more) or nil
  return kept
end

--- What is to be explained.
---@class kiln.Question
---@field store kiln.Store
---@field key string
---@field backend string
---@field name string
---@field time number only what was built before this counts
---@field takes_declared boolean whether an entry that was built unwatched would have done
---@field recipe kiln.Recipe?
---@field texts table?
---@field changes fun(old: kiln.Past): string[]

---@param store kiln.Store
---@param key string
---@return kiln.Recipe?
local function stored_recipe(store, key)
  local encoded = store:summary(key)
  return encoded and recipes.read(encoded)
end

---@param question kiln.Question
---@param old kiln.Past
---@return boolean
local function are_namesakes(question, old)
  return old.name == question.name and old.name ~= ""
end

--- The keys of the latest builds with this one's name, and then of the latest by its backend.
---@param question kiln.Question
---@return string[]
local function neighbours(question)
  local store, backend, time = question.store, question.backend, question.time
  local keys = store:neighbours(backend, "", time, NEIGHBOURS_MAX)
  if question.name == "" then return core.decode(keys) end
  return core.decode(store:neighbours(backend, question.name, time, NAMESAKES_MAX) .. keys)
end

--- The recent entry whose plan is most like this one, if any is; a namesake's, if there is one.
---@param question kiln.Question
---@return kiln.Past?
---@return string[]?
local function nearest(question)
  local best, least, lines, seen = nil, recipes.RELATED_MAX, nil, {}
  for _, key in ipairs(neighbours(question)) do
    local old = not seen[key] and M.history(question.store, key, question.time)[1]
    local recipe = old and old.backend == question.backend and stored_recipe(question.store, key)
    seen[key] = true
    if old and recipe then
      local difference = recipes.compare(recipe, question.recipe, question.texts)
      local distance = difference.distance / (are_namesakes(question, old) and 1000 or 1)
      if distance < least and difference.lines[1] then
        best, least, lines = old, distance, difference.lines
      end
    end
  end
  return best, lines
end

--- Why an entry did not serve, although none of its inputs is seen to differ.
---@param question kiln.Question
---@param old kiln.Past
---@return string
local function why_passed_over(question, old)
  if old.is_suspect then
    return "its entry was kept by kiln 0.1.0, on grounds that are no longer trusted"
  elseif old.fingerprint and question.takes_declared then
    return "its preprocessed text, its tools or the libraries that it links changed"
  elseif old.fingerprint then
    return "its entry was built unwatched, and serves only where watching is impossible"
  elseif old.dependency_source == "declared" and not question.takes_declared then
    return "its entry was built unwatched, and serves only where watching is turned off"
  elseif old.status ~= "built" and question.takes_declared then
    return "it was refused when watched, which says nothing unwatched"
  elseif not question.store:is_whole(old.record) then
    return "its entry was damaged"
  end
  return "an input differed for a while, or its entry was not ready when it was looked for"
end

---@param question kiln.Question
---@return string[]
local function answer(question)
  local last = M.history(question.store, question.key, question.time)[1]
  local dropped = M.history(question.store, question.key, question.time, true)[1]
  if dropped and not (last and last.created > dropped.created) then
    if dropped.dependency_source == "none" then
      return { "its last result was not kept: " .. dropped.reason }
    end
    return { "its last result made way for others, since a key has only so many entries" }
  elseif last then
    local lines = question.changes(last)
    return lines[1] and abridged(lines) or { why_passed_over(question, last) }
  end
  local neighbour, lines = nil, nil
  if question.recipe then
    neighbour, lines = nearest(question)
  end
  if not neighbour then return { "nothing like it has been built, or that has been evicted" } end
  -- Another kernel's inputs may be nothing to this one.
  local inputs = are_namesakes(question, neighbour) and question.changes(neighbour) or {}
  return abridged(core.flatten { lines, inputs })
end

--- The cache that knows most of a key. What a read-only one lacks is built in another.
---@param key string
---@return kiln.Cache
local function best_informed(key)
  for _, cache in ipairs(caches.readable()) do
    if cache.store:records(key) ~= "" or cache.store:records(key, true) ~= "" then return cache end
  end
  return caches.current()
end

--- Why a job, which has no valid entry, has none.
---@param job kiln.Job
---@return string[]
function M.job(job)
  if not config.values.cache then return { "the setting cache is false" } end
  local cache = best_informed(job.key)
  return answer {
    store = cache.store,
    key = job.key,
    backend = job.backend.name,
    name = job.request.name or "",
    time = math.huge,
    takes_declared = caches.takes_declared(),
    recipe = recipes.read(recipes.summary(job) .. job.steps.encoded),
    texts = job.plan.files,
    changes = function(old)
      return changes_since(cache.store, old, job.environment.path)
    end,
  }
end

--- Why an entry had to be built, and if it was not kept, why not.
---@param store kiln.Store
---@param record string
---@return string[]
function M.entry(store, record)
  local entry = store:describe(record) --[[@as kiln.Past]]
  local is_kept = entry.dependency_source ~= "none"
  entry.record = record
  local lines = answer {
    store = store,
    key = entry.key,
    backend = entry.backend,
    name = entry.name,
    time = entry.created,
    takes_declared = entry.dependency_source == "declared" or not (is_kept or config.values.watch),
    recipe = stored_recipe(store, entry.key),
    changes = function(old)
      if is_kept then return changes_between(store, old, entry) end
      -- It left no facts to compare, so the present stands in for them.
      return changes_since(store, old, os.getenv "PATH" or "")
    end,
  }
  if not is_kept then table.insert(lines, "this result was not kept: " .. entry.reason) end
  return lines
end

return M
