-- A remote cache lets machines share what they build. This file is the host's side of it. The host
-- does no networking: it sends its cache misses to a remote helper (helper.lua), a process that
-- stands between the host and a runner.
--
-- The helper takes the runner's requests (core/runner/messages.h), and these besides:
--
--   kind="configure" ... remote    The runner's request, with the remote's settings added.
--   kind="fetch" id key search_path takes_declared? checkout?
--                                  Imports the key's entries, and builds nothing. The reply's
--                                  `record` is "" if none is valid here.
--   kind="share" id key variant    Uploads an entry. The reply does not wait for the upload.
--
-- A reply's `outcome` is "remote" if its entry came from the remote cache. The helper may also send
-- warnings and a fatal error, which kiln.engine.runner describes.
local addresses = require "kiln.remote.addresses"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local documents = require "kiln.remote.documents"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local named_fields = require "kiln.base.named_fields"
local plain = require "kiln.base.plain"
local remote_settings = require "kiln.remote.settings"
local runner = require "kiln.engine.runner"

local M = {}

local HELPER_SCRIPT = core.prefix .. "/share/lua/5.1/kiln/remote/main.lua"

---@class kiln.RemoteCache: kiln.Remote
---@field helper kiln.RunnerClient
---@field is_lost? boolean whether the helper has failed for good
local RemoteCache = {}
RemoteCache.__index = RemoteCache

local remotes = {} ---@type table<string, kiln.RemoteCache> by cache folder and settings

function RemoteCache:submit(priority, main, first)
  return self.helper:submit(priority, main, first)
end

function RemoteCache:fetch(key, search_path, takes_declared, checkout)
  return self.helper:send {
    kind = "fetch",
    key = key,
    search_path = search_path,
    takes_declared = takes_declared,
    checkout = checkout,
  }
end

function RemoteCache:share(key, variant)
  self.helper:send { kind = "share", key = key, variant = variant }
end

--- Settles a request that was meant for a lost helper: a job is built locally, and anything else
--- finds nothing.
---@param cache kiln.Cache
---@param open kiln.OpenRequest
local function handle_locally(cache, open)
  local request = named_fields.decode(core.join(open.pieces))
  if request.kind ~= "submit" then return futures.settle(open.future, true, { record = "" }) end
  local build = runner.of(cache):submit(request.priority, request.job, request.first)
  build.on_note = open.future.on_note
  function open.future.on_cancel()
    build:cancel()
  end
  local function notify()
    local reply, failure = build:try()
    futures.settle(open.future, reply ~= nil, reply or failure)
  end
  futures.subscribe(build, { notify = notify })
end

--- If the helper cannot be started, or keeps dying, the process goes on without a remote.
---@param cache kiln.Cache
---@param settings table
---@return kiln.RemoteCache
local function new_remote(cache, settings)
  addresses.store_of(settings) -- An unknown scheme raises a usage error here, and is no outage.
  local argv = { core.prefix .. "/bin/kiln", "run", HELPER_SCRIPT, cache.folder }
  local helper = runner.new(argv, plain.canonical(settings))
  local remote = setmetatable({ helper = helper }, RemoteCache)
  function helper.on_lost(failure)
    remote.is_lost = true
    for _, open in ipairs(helper:take_all()) do
      handle_locally(cache, open)
    end
    local format = "the remote cache %s cannot be used (%s), so kernels are built here"
    events.warn(format, addresses.parse(settings.remote).label, failure.message)
  end
  return remote
end

--- Returns the remote that the current settings put behind a local cache, if there is one.
---@param cache kiln.Cache
---@return kiln.RemoteCache?
function M.select(cache)
  local settings = remote_settings.current()
  if not settings then return nil end
  local identity = core.encode { cache.folder, plain.canonical(settings) }
  remotes[identity] = remotes[identity] or new_remote(cache, settings)
  if remotes[identity].is_lost then return nil end
  return remotes[identity]
end

--- Says whether a remote cache is in use.
---@return boolean
function M.is_set()
  return M.select(caches.for_misses()) ~= nil
end

--- Copies the remote's blobs (kiln.store.blobs) under a key into the local cache.
---@param key string the 16-byte cache key
---@return boolean found
function M.fetch(key)
  local cache = caches.for_misses()
  local remote = M.select(cache)
  if not remote then return false end
  local pin = cache.store:pin(key)
  local reply = remote:fetch(key, "", false):wait()
  pin:release()
  return reply.record ~= ""
end

--- Uploads a blob of the local cache, in the background.
---@param key string the 16-byte cache key
---@param variant string the 16-byte digest that tells it from the key's other blobs
function M.share(key, variant)
  local remote = M.select(caches.for_misses())
  if remote then remote:share(key, variant) end
end

--- Returns the text of a document, if there is a remote and it has that document.
---@param name string
---@return string?
function M.get(name)
  local key = documents.key(name)
  if not M.fetch(key) then return nil end
  return documents.read(caches.for_misses().store, key)
end

--- Replaces a document in the remote, in the background.
---@param name string
---@param text string
function M.put(name, text)
  if not M.is_set() then return end
  local key = documents.key(name)
  local is_stored = documents.keep(key, text)
  if is_stored then M.share(key, key) end
end

return M
