-- Which stores this process uses, and looking keys up in them.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local lookups = require "kiln.store.lookups"
local loop = require "kiln.async.loop"

local M = {}

local EPERM, ENOTEMPTY = 1, 39

--- Whether the current batch is of one request.
M.is_lone = false

---@class kiln.Cache
---@field folder string
---@field objects string where its artifacts are
---@field logs string
---@field store kiln.Store
---@field lookups kiln.Lookups
---@field writable boolean
---@field outer? string if it ends with this process, the cache in whose scratch folder it lies
---@field repairs integer

local opened = {} ---@type table<string, kiln.Cache> Kept for good, as holds point into them.
local shared = {} ---@type table<string, string> the URLs of those that are on a network
local private ---@type kiln.Cache?
local transient = {} ---@type table<integer, kiln.Cache> by process, as a fork needs its own
local batch ---@type kiln.Future?
local joined = 0

---@return string
local function private_folder()
  return ("%s/kiln-%d"):format((os.getenv "TMPDIR" or ""):match "^/.*" or "/tmp", core.user())
end

---@param folder string
---@return kiln.Cache?
---@return string? reason
---@return boolean? untrusted
local function open(folder)
  if opened[folder] then return opened[folder] end
  if folder == "" then return nil, "HOME is not set" end
  local store, root, writable = core.open_store(folder, core.helper, environment.depth > 0)
  if writable == ENOTEMPTY then return nil, "what is in its folder v1 is not a cache" end
  if not store then return nil, root, writable == EPERM and core.kind(folder) == "folder" end
  -- What a kiln within another's step wrote there would keep that step's result out of the cache.
  if not writable and environment.depth == 0 then store:set_fallback(private_folder()) end
  local cache = {
    folder = folder,
    objects = root .. "/objects/",
    logs = root .. "/logs/",
    store = store,
    lookups = lookups.new(store),
    writable = writable,
    repairs = 0,
  }
  opened[folder] = cache
  return cache
end

--- Anyone may have made a folder of that name first, so sharing it with a group is no excuse.
---@param folder string
---@return kiln.Cache?
local function open_private(folder)
  local cache = open(folder)
  return cache and cache.writable and cache.store:is_private() and cache or nil
end

--- The user's cache in the temporary folder, if one has been made.
---@return kiln.Cache?
local function existing_private()
  private = private or core.kind(private_folder()) and open_private(private_folder()) or nil
  return private
end

--- All of the user's caches in the temporary folder. Where another has taken the usual name, each
--- process has made one with a suffix.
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

--- The user's cache in the temporary folder, for when the proper one cannot be written.
---@return kiln.Cache
local function private_cache()
  private = private or open_private(private_folder())
  if private then return private end
  local folder, reason = core.temporary_folder(private_folder() .. "-")
  private = folder and open_private(folder)
  if private then return private end
  if folder then core.remove(folder) end
  local format = "cannot make a cache in %s either (%s): set KILN_CACHE_DIR"
  reason = folder and "it is full, open to others or cannot be locked" or reason
  error(errors.new("system", format, private_folder(), reason))
end

--- Where builds go when caching is off: a cache in this process's scratch folder, so that all of it
--- goes when the process does.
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

--- Opening the private cache clears up after a process that was killed with caching off. A kiln in
--- another's step does not look, since that would be an input of the step.
local function clear_up_private()
  if environment.depth > 0 then return end
  for _, name in ipairs(files.list(private_folder() .. "/v1/live")) do
    if name:find "%.d$" then existing_private() end
  end
end

--- The cache that the settings name. If it cannot be opened, or is on a network, where its index
--- would be unsafe, a private one takes its place.
---@param now? kiln.Circumstances
---@return kiln.Cache
function M.current(now)
  local folder = (now or config.values).cache_dir
  if opened[folder] then return opened[folder] end
  for _, complaint in ipairs(config.misspelt_variables()) do
    events.warn("%s", complaint)
  end
  clear_up_private()
  if core.is_on_network(folder) then
    opened[folder], shared[folder] = private_cache(), "file://" .. folder:gsub("%%", "%%25")
    return opened[folder]
  end
  local cache, reason, untrusted = open(folder)
  if untrusted then
    local remedy =
      "have it belong to you or a group of yours alone (chmod o-w), or set KILN_CACHE_DIR"
    errors.raise(
      "system",
      "strangers can write to the cache %s, and so run code: %s",
      folder,
      remedy
    )
  elseif not cache then
    cache = private_cache()
    local name = folder == "" and "a cache folder" or folder
    events.warn("cannot use %s (%s), so using %s; set KILN_CACHE_DIR", name, reason, cache.folder)
    opened[folder] = cache
  end
  return opened[folder]
end

--- That folder as a remote cache, if it is on a network.
---@return string?
function M.shared_folder()
  return M.current() and shared[config.values.cache_dir]
end

--- Where misses are built.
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

--- Where what has been built may be, the newest first. With a bundle there need be nowhere.
---@return kiln.Cache[]
function M.readable()
  if config.values.bundle and not pcall(M.current) then return {} end
  local cache = M.current()
  if cache.writable then return { cache } end
  return existing_private() and { private, cache } or { cache }
end

--- Whether anything can be kept. Only a machine that serves a bundle may go without.
---@return boolean
function M.can_keep()
  return not config.values.bundle or (pcall(M.for_misses))
end

--- An object that deletes an entry, which nobody else knows of, when it is collected.
---@param store kiln.Store
---@param record string
---@return userdata
function M.disposer(store, record)
  local disposer, owner = newproxy(true), core.pid()
  getmetatable(disposer).__gc = function()
    if core.pid() == owner then store:forget(record) end
  end
  return disposer
end

--- Whether a path is in a store, where a name is never reused for other content.
---@param path string
---@return boolean
function M.holds_path(path)
  for _, cache in pairs(opened) do
    if path:find(cache.objects, 1, true) == 1 then return true end
  end
  return false
end

--- Warns of damage that the store has dealt with.
---@param cache kiln.Cache
---@param reported? integer how much a job met
function M.report_damage(cache, reported)
  local repairs = cache.store:repairs()
  if repairs == cache.repairs and (reported or 0) == 0 then return end
  cache.repairs = repairs
  events.warn("part of the cache in %s was damaged, and will be built again", cache.folder)
end

local function start_batch()
  local waiting = batch --[[@as kiln.Future]]
  batch, M.is_lone, joined = nil, joined == 1, 0
  for _, cache in pairs(opened) do
    cache.store:look_again()
  end
  futures.settle(waiting, true, nil) -- They go on after the rest, even if that is interrupted.
  for _, cache in pairs(opened) do
    cache.lookups:begin_batch()
  end
end

--- Finishes when the loop next turns. All requests made until then share one look at their inputs.
---@return kiln.Future
function M.next_batch()
  if not batch then loop.when_idle(start_batch) end
  batch, joined = batch or futures.new(), joined + 1
  return batch
end

--- Whether an entry that is only declared will do.
---@param now? kiln.Circumstances
---@return boolean
function M.takes_declared(now)
  return not (now or config.values).watch
end

--- The record of a key's entry that is valid now, if any.
---@param cache kiln.Cache
---@param key string
---@param search_path string
---@return string?
function M.find(cache, key, search_path)
  if cache.store:records(key) == "" then return nil end
  M.next_batch():wait()
  return cache.store:choose(key, search_path, M.takes_declared())
end

return M
