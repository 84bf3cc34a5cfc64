-- Reaches a remote cache for a process that lives for one command, as kiln-cc does. Starting the
-- remote helper would cost more than the rest of a remote hit, so the process forks a downloader,
-- which imports entries into the local cache. The fork keeps the network libraries and their
-- signal handling away from the command, and can be given up if a mount hangs. Uploads are left to
-- a process that outlives this one (uploads.lua). No leases are taken.
--
--   kind="fetch" keys upcoming search_path checkout?    The lists of keys are encoded.
--   kind="reply" imported? is_down? trouble?
local addresses = require "kiln.remote.addresses"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local named_fields = require "kiln.base.named_fields"
local outages = require "kiln.remote.outages"
local remote_settings = require "kiln.remote.settings"

local M = {}

-- A remote that takes this share of remote_timeout to say what it has is too slow to be worth it.
local SLOW_SHARE = 0.5

---@class kiln.Downloader
---@field client kiln.RemoteClient
---@field indexes table<string, string|false> those that have been read, by key
---@field trouble? string
local Downloader = {}
Downloader.__index = Downloader

--- Reads the indexes that have not been read yet, in one exchange.
---@param keys string[]
---@return boolean is_slow
function Downloader:read_indexes(keys)
  local lookups = {}
  for _, key in ipairs(keys) do
    if self.indexes[key] == nil then table.insert(lookups, { key = key }) end
  end
  self.client:get_indexes(lookups)
  for _, lookup in ipairs(lookups) do
    self.indexes[lookup.key] = lookup.index or false
  end
  local connection = self.client.connection
  local is_slow = lookups[1] ~= nil
    and connection.round_trip > SLOW_SHARE * connection.settings.remote_timeout
  if is_slow then connection:warn_once(("is slow (%.1f s)"):format(connection.round_trip)) end
  return is_slow
end

---@param request table
---@return table reply
function Downloader:fetch(request)
  local is_slow = self:read_indexes(core.decode(request.keys .. request.upcoming))
  local lookups = {}
  for i, key in ipairs(core.decode(request.keys)) do
    lookups[i] = {
      key = key,
      search_path = request.search_path,
      checkout = request.checkout,
      index = self.indexes[key] or nil,
      seen = {},
    }
  end
  local imported = self.client:import(lookups)[1] ~= nil
  local is_down = is_slow or not self.client.connection:is_up()
  local trouble = self.trouble
  self.trouble = nil
  return { kind = "reply", imported = imported, is_down = is_down, trouble = trouble }
end

--- Answers the parent's requests until it has gone. This runs in the fork.
---@param remote kiln.DirectRemote
local function serve(remote)
  local native = require "kiln.remote.native"
  local downloader = setmetatable({ indexes = {} }, Downloader)
  local connection = require("kiln.remote.connection").new(remote.settings, function(message)
    downloader.trouble = message
  end)
  downloader.client = require("kiln.remote.client").new(connection, remote.cache.store)
  downloader.client.reject_reason = remote.reject_reason
  repeat
    local request, is_lost = native.receive(math.huge)
    if request then
      native.post(named_fields.encode(downloader:fetch(named_fields.decode(request))))
    end
  until is_lost
end

---@class kiln.DirectRemote
---@field cache kiln.Cache
---@field settings table
---@field is_paused boolean
---@field trouble? string what went wrong, for the verbose mode
---@field upcoming string[] keys whose indexes are read with the next request's
---@field reject_reason? fun(archive: string): string? as for kiln.RemoteClient
---@field downloader? kiln.Runner
local DirectRemote = {}
DirectRemote.__index = DirectRemote

--- Calls `body(...)` in a fork that may use a connection, and may post messages to this process.
---@param cache kiln.Cache the cache that it writes to
---@param body function
---@return kiln.Runner? fork
local function start_fork(cache, body, ...)
  local fork, is_child = core.fork_runner()
  if is_child ~= true then return fork end
  pcall(body, ...)
  cache.store:close()
  return core.exit_step(0)
end

--- Waits for a fork's next message. If that is not of the kind "reply", its `text` says why.
---@param fork kiln.Runner?
---@return table
local function await_reply(fork)
  while fork do
    local encoded, is_lost = fork:receive(math.huge)
    if encoded then return named_fields.decode(encoded) end
    if is_lost then break end
  end
  return { text = "its process died" }
end

--- Calls `body(...)` in a fork that may use a connection, and waits for its result.
---@param cache kiln.Cache the cache that it writes to
---@param body fun(...): table its result must be plain data
---@return table? result
---@return string? failure
function M.call(cache, body, ...)
  local plain = require "kiln.base.plain"
  local fork = start_fork(cache, function(...)
    local ok, result = pcall(body, ...)
    local reply = { kind = "fatal", text = tostring(result) }
    if ok then reply = { kind = "reply", result = plain.canonical(result) } end
    require("kiln.remote.native").post(named_fields.encode(reply))
  end, ...)
  local reply = await_reply(fork)
  if fork then fork:stop() end
  if reply.kind ~= "reply" then return nil, reply.text end
  return plain.restore(reply.result)
end

--- Sends the downloader a request, and waits for the reply. A downloader that dies is an outage.
---@param request table
---@return table reply
function DirectRemote:ask(request)
  self.downloader = self.downloader or start_fork(self.cache, serve, self)
  local is_sent = self.downloader and self.downloader:send(named_fields.encode(request))
  local reply = await_reply(is_sent and self.downloader or nil)
  if reply.kind == "reply" then return reply end
  local label = addresses.parse(self.settings.remote).label
  local trouble = ("the remote cache %s cannot be used (%s)"):format(label, reply.text)
  return { is_down = true, trouble = trouble }
end

--- Copies into the local cache those entries of some keys that are valid here.
---@param keys string[] the caller has pinned them
---@param search_path string
---@param checkout? string where the entries are to be valid, in place of their own checkouts
---@return boolean imported whether the cache has gained an entry
function DirectRemote:import(keys, search_path, checkout)
  if self.is_paused then return false end
  local reply = self:ask {
    kind = "fetch",
    keys = core.encode(keys),
    upcoming = core.encode(self.upcoming),
    search_path = search_path,
    checkout = checkout,
  }
  if reply.trouble then self.trouble = outages.count(self.cache, reply.trouble) end
  if reply.is_down then
    self.is_paused = true
    outages.pause(self.cache, self.settings)
  end
  if reply.imported then
    self.cache.store:keep_within(self.settings.max_size, self.settings.max_entries)
  end
  return reply.imported == true
end

--- Has an entry uploaded, unless the remote is read-only. If the remote is the user's cache folder,
--- this waits for the upload, because the private cache may end with the command's sandbox.
---@param key string
---@param variant string
function DirectRemote:share(key, variant)
  if self.settings.remote_read_only then return end
  local is_own_cache = self.settings.remote == caches.shared_folder()
  local seconds = is_own_cache and self.settings.remote_timeout or 0
  require("kiln.remote.uploads").add(self.cache, self.settings, key, variant, seconds)
end

--- Ends the downloader. That must come before a command is traced, which waits for any child.
function DirectRemote:close()
  if self.downloader then self.downloader:stop() end
  self.downloader = nil
end

--- Returns the remote that the settings put behind a cache, if there is one and its URL is valid.
---@param cache kiln.Cache a writable cache
---@return kiln.DirectRemote?
function M.select(cache)
  local settings = remote_settings.current()
  if not settings then return nil end
  local is_valid, failure = pcall(addresses.store_of, settings) ---@type boolean, any
  if not is_valid then
    outages.count(cache, failure.message)
    return nil
  end
  local remote = { cache = cache, settings = settings, upcoming = {} }
  remote.is_paused = outages.is_paused(cache, settings)
  remote.trouble = remote.is_paused and "the remote cache is being left alone for a minute" or nil
  return setmetatable(remote, DirectRemote)
end

return M
