-- The host's side of a remote cache: it hands its misses to a courier (kiln.remote.courier), whose
-- messages are a runner's and these:
--
--   "configure", ..., the remote's settings
--   "fetch", id, key, PATH, whether a declared entry will do     answered as a job is, or with ""
--   "share", id, key, variant
--
-- An answer's `compiled` is 2 for an entry from the remote. A warning comes as an answer to id 0,
-- and a courier's reason for giving up as one to id -1.
local addresses = require "kiln.remote.addresses"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local plain = require "kiln.base.plain"
local texts = require "kiln.store.blobs"
local pools = require "kiln.engine.runner"

local M = {}

local SETTINGS = {
  "remote_read_only",
  "remote_token",
  "remote_secret",
  "remote_ca",
  "remote_timeout",
  "remote_lease",
  "max_size",
  "max_entries",
  "plugin_path",
}
local FOLDER = core.prefix .. "/share/lua/5.1/kiln/remote"

local couriers = {} ---@type table<string, kiln.Pool|false> false for one that has been given up

--- Has this machine answer one of a courier's orders.
---@param cache kiln.Cache
---@param message string
---@param future kiln.Future
local function answer_here(cache, message, future)
  local verb, _, priority, main, first = unpack(core.decode(message))
  if verb ~= "submit" then return futures.settle(future, true, { record = "" }) end
  local order = pools.order(cache, priority, main, first)
  function future.on_cancel()
    order:cancel()
  end
  local function notify()
    local answer, failure = order:try()
    futures.settle(future, answer ~= nil, answer or failure)
  end
  futures.subscribe(order, { notify = notify })
end

--- If it cannot be started, or keeps dying, the process goes on without a remote.
---@param name string
---@param cache kiln.Cache
---@param url string
---@param settings any
---@return kiln.Pool
local function new_courier(name, cache, url, settings)
  local argv = { core.prefix .. "/bin/kiln", "run", FOLDER .. "/main.lua", cache.folder }
  local courier = pools.new(argv, settings)
  function courier.on_lost(failure)
    couriers[name] = false
    for _, id in ipairs(plain.sorted_keys(courier.orders)) do
      local message = courier.orders[id].message
      answer_here(cache, message, courier:take(id) --[[@as kiln.Future]])
    end
    local format = "the remote cache %s cannot be used (%s), so kernels are built here"
    events.warn(format, addresses.parse(url).label, failure.message)
  end
  return courier
end

--- A kiln in another's step has none, since using a socket would keep that step out of its cache.
---@param cache kiln.Cache
---@return kiln.Pool?
function M.courier(cache)
  local values = config.values
  local url = values.cache and environment.depth == 0 and (values.remote or caches.shared_folder())
  if not url or url == "" then return nil end
  local settings = { remote = url }
  for _, name in ipairs(SETTINGS) do
    settings[name] = values[name] ~= "" and values[name] or nil
  end
  local canonical = plain.canonical(settings)
  local name = core.encode { cache.folder, canonical }
  if couriers[name] == nil then
    addresses.store_of(settings) -- An unknown scheme is the caller's mistake, and no outage.
    couriers[name] = new_courier(name, cache, url, canonical)
  end
  return couriers[name] or nil
end

---@class kiln.RemoteCache: kiln.Remote
---@field helper kiln.Pool
local RemoteCache = {}
RemoteCache.__index = RemoteCache

function RemoteCache:submit(priority, main, first)
  return self.helper:send("submit", priority, main, first)
end

function RemoteCache:fetch(key, search_path, takes_declared)
  return self.helper:send("fetch", key, search_path, takes_declared and 1 or 0)
end

--- Returns the remote behind a local cache, in the form that the engine hands its misses to.
---@param cache kiln.Cache
---@return kiln.Remote?
function M.select(cache)
  local helper = M.courier(cache)
  return helper and setmetatable({ helper = helper }, RemoteCache)
end

---@return boolean
function M.is_set()
  return M.courier(caches.for_misses()) ~= nil
end

--- Brings in the remote's texts (kiln.texts) under a key. Returns whether there were any.
---@param key string
---@return boolean
function M.fetch(key)
  local cache = caches.for_misses()
  local courier = M.courier(cache)
  local hold = courier and cache.store:pin(key)
  local answer = courier and courier:send("fetch", key, "", 0):wait()
  if hold then hold:release() end
  return answer and answer.record ~= "" or false
end

--- Has a text uploaded, in the background.
---@param key string
---@param variant string
function M.share(key, variant)
  local courier = M.courier(caches.for_misses())
  if courier then courier:send("share", key, variant) end
end

---@param name string
---@return string
local function document_key(name)
  return core.digest("document", name)
end

--- The remote's text of a name, if there is a remote and it has one.
---@param name string
---@return string?
function M.get(name)
  local key, store = document_key(name), caches.for_misses().store
  local record = M.fetch(key) and core.decode(store:records(key))[1]
  return record and texts.read(store, record, store:describe(record)) or nil
end

--- Replaces that, in the background.
---@param name string
---@param text string
function M.put(name, text)
  local key = document_key(name)
  if M.is_set() and texts.keep(key, key, { backend = "document" }, text) then M.share(key, key) end
end

return M
