-- Chooses the caches that this process uses, and looks keys up in them. There is usually one: the
-- folder that the setting cache_dir names. A private cache in the temporary folder stands in where
-- that folder cannot be written, and a transient one takes the builds when caching is off.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local loop = require "kiln.async.loop"

local M = {}

local EPERM = 1
local ENOTEMPTY = 39

---@class kiln.Cache
---@field folder string
---@field objects string the folder of its entries' outputs
---@field logs string the folder of its append-only logs
---@field repeats string the folder of its scripts that repeat failures
---@field store kiln.Store
---@field writable boolean
---@field outer? string for a transient cache, the cache in whose scratch folder it lies
---@field repairs integer how many of the store's repairs have been reported
---@field batch? kiln.LookupBatch the lookups that are waiting

--- Lookups that are made together share one transaction, and one stat of each dependency.
---@class kiln.LookupBatch
---@field queries kiln.Query[]
---@field closed kiln.Future finishes when no more queries may join
---@field close fun() closes and runs it
---@field hits? table<integer, string> records by their queries' positions, once it has run

-- Caches are never closed, since pins point into them.
local opened = {} ---@type table<string, kiln.Cache> by folder
local network_urls = {} ---@type table<string, string> by folder, for folders on a network
local transient = {} ---@type table<integer, kiln.Cache> by process, as a fork needs its own
local private ---@type kiln.Cache?

---@return string
local function private_folder()
  local temporary = (os.getenv "TMPDIR" or ""):match "^/.*" or "/tmp"
  return ("%s/kiln-%d"):format(temporary, core.user())
end

---@param folder string
---@return kiln.Cache?
---@return string? reason why it cannot be opened
---@return boolean? is_untrusted whether the reason is that strangers can write to it
local function open(folder)
  if opened[folder] then return opened[folder] end
  if folder == "" then return nil, "HOME is not set" end
  local is_nested = environment.depth > 0
  local store, root, writable = core.open_store(folder, core.helper, is_nested)
  if not store then
    local reason, errno = root, writable
    if errno == ENOTEMPTY then return nil, "what is in its folder v1 is not a cache" end
    return nil, reason, errno == EPERM and core.kind(folder) == "folder"
  end
  -- A kiln inside another's step gets no fallback: writing there would make the step uncacheable.
  if not writable and not is_nested then store:set_fallback(private_folder()) end
  opened[folder] = {
    folder = folder,
    objects = root .. "/objects/",
    logs = root .. "/logs/",
    repeats = root .. "/repeats",
    store = store,
    writable = writable,
    repairs = 0,
  }
  return opened[folder]
end

--- Anyone may have made a folder of this name first, so it must not be shared even with a group.
---@param folder string
---@return kiln.Cache?
local function open_private(folder)
  local cache = open(folder)
  if cache and cache.writable and cache.store:is_private() then return cache end
  return nil
end

--- Returns the private cache if one has been made, and makes none.
---@return kiln.Cache?
local function existing_private()
  if not private and core.kind(private_folder()) then private = open_private(private_folder()) end
  return private
end

--- Returns all of the user's private caches. Where a stranger has taken the usual name, each
--- process has made a cache with a random suffix.
---@return kiln.Cache[]
function M.private_caches()
  local temporary, usual = private_folder():match "^(.*/)(.*)$"
  local list = {}
  for _, name in ipairs(files.list(temporary)) do
    local is_ours = name:gsub("%-%w%w%w%w%w%w$", "") == usual or name == usual
    if is_ours and core.kind(temporary .. name .. "/v1") then
      list[#list + 1] = open_private(temporary .. name)
    end
  end
  return list
end

--- Returns the private cache, and makes it if need be.
---@return kiln.Cache
local function private_cache()
  private = private or open_private(private_folder())
  if private then return private end
  local folder, reason = core.temporary_folder(private_folder() .. "-")
  if folder then
    private = open_private(folder)
    if private then return private end
    core.remove(folder)
    reason = "it is full, open to others or cannot be locked"
  end
  local format = "cannot make a cache in %s either (%s): set KILN_CACHE_DIR"
  error(errors.new("system", format, private_folder(), reason))
end

--- Returns the cache that only this user can use, and makes it if need be.
M.private = private_cache

--- Returns the cache that takes builds when caching is off. It lies in this process's scratch
--- folder, so all of it goes when the process does.
---@return kiln.Cache
local function transient_cache()
  local pid = core.pid()
  if transient[pid] then return transient[pid] end
  local outer = private_cache()
  local scratch, reason = outer.store:scratch(true) ---@type string?, string?
  if scratch then
    transient[pid], reason = open(scratch .. "/uncached")
  end
  local cache = transient[pid]
    or errors.raise("system", "cannot make a folder in %s: %s", outer.folder, reason)
  cache.outer = outer.folder
  return cache
end

--- Opens the private cache if it has a scratch folder, since opening it clears up after a process
--- that was killed with caching off. A kiln inside another's step does not check, since the listing
--- would become a dependency of that step.
local function clear_up_private()
  if environment.depth > 0 then return end
  for _, name in ipairs(files.list(private_folder() .. "/v1/live")) do
    if name:find "%.d$" then existing_private() end
  end
end

--- Opens the configured cache, or chooses the private cache in its place.
---@param folder string
---@return kiln.Cache
local function open_configured(folder)
  -- The index would be unsafe on a network, so such a folder is used as a remote cache instead.
  if core.is_on_network(folder) then
    local cache = private_cache()
    network_urls[folder] = "file://" .. folder:gsub("%%", "%%25")
    return cache
  end
  local cache, reason, is_untrusted = open(folder)
  if cache then return cache end
  if is_untrusted then
    errors.raise(
      "system",
      "strangers can write to the cache %s, and so run code: %s",
      folder,
      "have it belong to you or a group of yours alone (chmod o-w), or set KILN_CACHE_DIR"
    )
  end
  cache = private_cache()
  local name = folder == "" and "a cache folder" or folder
  events.warn("cannot use %s (%s), so using %s; set KILN_CACHE_DIR", name, reason, cache.folder)
  return cache
end

--- Returns the cache that the settings name, or the private cache that stands in for it.
---@param context? kiln.Context the current context, if the caller has it at hand
---@return kiln.Cache
function M.current(context)
  local folder = (context or config.values).cache_dir
  if opened[folder] then return opened[folder] end
  for _, complaint in ipairs(config.misspelt_variables()) do
    events.warn("%s", complaint)
  end
  clear_up_private()
  opened[folder] = open_configured(folder)
  return opened[folder]
end

--- Returns the configured folder as a remote cache's URL, if the folder is on a network.
---@return string?
function M.shared_folder()
  M.current()
  return network_urls[config.values.cache_dir]
end

--- Returns the cache in which misses are built.
---@return kiln.Cache
function M.for_misses()
  if not config.values.cache then return transient_cache() end
  local cache = M.current()
  if cache.writable then return cache end
  local other = private_cache()
  local format = "%s is read-only or cannot be locked, so new kernels go to %s"
  events.warn(format, cache.folder, other.folder)
  return other
end

--- Returns the caches that may have entries, the one with the newest first. A machine that serves a
--- bundle may have none.
---@return kiln.Cache[]
function M.readable()
  if config.values.bundle and not pcall(M.current) then return {} end
  local cache = M.current()
  if not cache.writable and existing_private() then return { private, cache } end
  return { cache }
end

--- Says whether there is a cache to write to. Only a machine that serves a bundle may lack one.
---@return boolean
function M.can_keep()
  return not config.values.bundle or (pcall(M.for_misses))
end

--- Says whether a path is among a cache's outputs, where a name is never reused for other content.
---@param path string
---@return boolean
function M.holds_path(path)
  for _, cache in pairs(opened) do
    if path:find(cache.objects, 1, true) == 1 then return true end
  end
  return false
end

--- Finds the first of a key's entries that passes a test, whether it is valid or stale.
---@param store kiln.Store
---@param key string
---@param is_wanted fun(entry: kiln.Entry): any
---@return string? record
function M.find_entry(store, key, is_wanted)
  for _, record in ipairs(core.decode(store:records(key))) do
    if is_wanted(store:describe(record)) then return record end
  end
  return nil
end

--- Finds one variant among a key's entries, whether it is valid or stale.
---@param store kiln.Store
---@param key string
---@param variant string
---@return string? record
function M.find_variant(store, key, variant)
  return M.find_entry(store, key, function(entry)
    return entry.variant == variant
  end)
end

--- Evicts entries from a store, if it is beyond the settings max_size and max_entries.
---@param store kiln.Store
function M.evict(store)
  store:keep_within(config.values.max_size, config.values.max_entries)
end

--- Warns if the store has repaired any damage since the last call.
---@param cache kiln.Cache
---@param repaired_by_runner? integer how much damage the runner met during a job
function M.report_damage(cache, repaired_by_runner)
  local repairs = cache.store:repairs()
  if repairs == cache.repairs and (repaired_by_runner or 0) == 0 then return end
  cache.repairs = repairs
  events.warn("part of the cache in %s was damaged, and will be built again", cache.folder)
end

--- Whether a runner has found that steps cannot be traced here. Entries that rest on a worker's
--- report are cache hits from then on, without the runner.
M.is_untraceable = nil ---@type true?

--- Says whether an entry whose dependencies were declared, and not traced, may be a hit.
---@param context? kiln.Context the current context, if the caller has it at hand
---@return boolean
function M.takes_declared(context)
  return not (context or config.values).watch
end

--- Returns a batch's hits, and runs it if it has not run.
---@param cache kiln.Cache
---@param batch kiln.LookupBatch
---@return table<integer, string>
local function hits_of(cache, batch)
  batch.hits = batch.hits or cache.store:lookup(batch.queries)
  return batch.hits
end

--- Opens a batch, which closes and runs once no other task can run. The user may interrupt any of
--- this. So the batch is offered to others only while it is sure to close, and its tasks are woken
--- before it runs, so that the first of them can run it again.
---@param cache kiln.Cache
---@return kiln.LookupBatch
local function open_batch(cache)
  local batch = { queries = {}, closed = futures.new() }
  batch.close = function()
    cache.batch = nil
    futures.settle(batch.closed, true, nil)
    hits_of(cache, batch)
  end
  loop.when_idle(batch.close)
  cache.batch = batch
  return batch
end

--- Looks a key up. A key with no entries is a miss at once, so that its build starts early. Any
--- other waits for its batch, whose dependencies are checked after all its requests were made.
---@param cache kiln.Cache
---@param key string
---@param search_path string the PATH that the steps would get
---@param context? kiln.Context the current context, if the caller has it at hand
---@return string? record of the entry that is a cache hit
function M.lookup(cache, key, search_path, context)
  if not cache.store:may_have(key) then return nil end
  local batch = cache.batch
  if not (batch and loop.is_queued_for_idle(batch.close)) then batch = open_batch(cache) end
  local position = #batch.queries + 1
  batch.queries[position] = {
    key = key,
    search_path = search_path,
    takes_declared = M.takes_declared(context),
    is_untraceable = M.is_untraceable,
  }
  batch.closed:wait()
  return hits_of(cache, batch)[position]
end

return M
