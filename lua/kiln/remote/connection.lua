-- The remote helper's connection to a remote store. A remote may be slow, down or misconfigured,
-- and none of that may fail a build. So the connection bounds every exchange in time and size.
-- After a failure it warns once and leaves the remote alone for a few minutes, in which every get
-- misses.
local addresses = require "kiln.remote.addresses"
local core = require "kiln.base.core"
local native = require "kiln.remote.native"

local M = {}

local OPERATIONS_MAX = 512 -- in one exchange
local BYTES_MAX = 32 * 2 ^ 20 -- in one exchange
local SLOWEST_RATE = 2 ^ 20 -- bytes a second
local LARGE_BYTES = 2 ^ 16 -- A server may hang up on a value of this size, as being too large.
local RETRY_SECONDS = 300
local TIMEOUT_SECONDS_MAX = 86400

--- One thing that a store is asked to do.
---@class kiln.Operation
---@field verb "get"|"put"|"add"|"delete" "add" is a put that does not replace an existing value
---@field kind "ac"|"cas" Bazel's namespaces: "ac" has indexes and leases, and "cas" has blobs
---@field name string 64 hexadecimal digits
---@field value? string what to put or add
---@field seconds? number after which the value is of no use
---@field limit? integer the most bytes that a get may return
---@field is_probe? boolean whether a get may be answered with "" in place of the value
---@field replaces? string|false the version that a put expects to find, or false if it expects no
---value. A store that has no versions ignores this.
---@field version? string the store may set this to the version of the value that it got or put
---@field is_outdated? boolean the store sets this if it left a put undone because of `replaces`
---@field answer? string the store sets this to the value that a get found
---@field refusal? string the store sets this to the reason why it will not do the operation

--- The timeouts of one exchange, in seconds.
---@class kiln.Patience
---@field answer number for one round trip
---@field transfer number in addition, for moving the exchange's bytes
---@field silence number for the longest time with no sign of life

--- A kind of remote. The file stores/SCHEME.lua has `open(address, settings)`, which returns one.
--- Both `open` and `exchange` raise a string if they fail.
---@class kiln.RemoteStore
---@field exchange fun(self: any, operations: kiln.Operation[], patience: kiln.Patience)
---@field can_add? boolean whether it supports "add" and "delete", and does operations in order
---@field is_sharded? boolean whether that order holds only among the operations on one name
---@field recovery_seconds? number how soon it may work again after failing, if that is soon
---@field checks_blobs? boolean whether the server may hide an index that names a missing blob

---@class kiln.Connection
---@field settings table
---@field address kiln.Address
---@field warn fun(message: string)
---@field has_warned table<string, true> by topic
---@field store? kiln.RemoteStore it is opened at the first exchange
---@field down_until number
---@field pause_seconds? number how long the remote was left alone after its last failure
---@field read_only_until number
---@field round_trip number the seconds that the last exchange took
---@field latency? number the seconds that the quickest exchange took
local Connection = {}
Connection.__index = Connection

---@param settings table the setting `remote`, and those whose names begin with it
---@param warn fun(message: string) shows a warning to the user
---@return kiln.Connection
function M.new(settings, warn)
  return setmetatable({
    settings = settings,
    address = addresses.parse(settings.remote),
    warn = warn,
    has_warned = {},
    down_until = 0,
    read_only_until = settings.remote_read_only and math.huge or 0,
    round_trip = 0,
  }, Connection)
end

---@return boolean
function Connection:is_up()
  return core.now() >= self.down_until
end

---@return boolean
function Connection:is_writable()
  return self:is_up() and core.now() >= self.read_only_until
end

--- Warns about the remote, unless this connection has warned before.
---@param trouble string completes the sentence "the remote cache URL ..."
---@param topic? string sets a lesser trouble apart, so that it does not hide a later one
function Connection:warn_once(trouble, topic)
  topic = topic or "remote"
  if self.has_warned[topic] then return end
  self.has_warned[topic] = true
  self.warn(("the remote cache %s %s"):format(self.address.label, trouble))
end

--- A server may be silent while it stores a large value, but for far less time than sending takes.
---@param bytes number how many the exchange moves
---@return kiln.Patience
function Connection:timeouts(bytes)
  local answer = math.min(self.settings.remote_timeout, TIMEOUT_SECONDS_MAX)
  local transfer = bytes / SLOWEST_RATE
  return { answer = answer, transfer = transfer, silence = answer + math.min(transfer, 2 * answer) }
end

--- Returns how many bytes an operation is sure to move if it succeeds. The limit of a get from
--- "cas" is the blob's exact size, whereas that of a get from "ac" is only a generous bound.
---@param operation kiln.Operation
---@return integer
local function size_of(operation)
  if operation.value then return #operation.value end
  return operation.kind == "cas" and operation.limit or 0
end

--- Raises an error if the remote is unusable. A refused index or lease only makes the remote
--- read-only. A refused blob does not even do that, since it may just be too large.
---@param operations kiln.Operation[]
function Connection:exchange_batch(operations)
  if not self.store then
    self.store = dofile(addresses.store_of(self.settings)).open(self.address, self.settings)
  end
  local bytes = 0
  for _, operation in ipairs(operations) do
    bytes = bytes + size_of(operation)
  end
  local start = core.now()
  self.store:exchange(operations, self:timeouts(bytes))
  self.round_trip = core.now() - start
  self.latency = math.min(self.latency or math.huge, self.round_trip)
  for _, operation in ipairs(operations) do
    if operation.refusal and operation.verb == "get" then error(operation.refusal, 0) end
    if operation.refusal and operation.kind == "ac" then
      self.read_only_until = core.now() + RETRY_SECONDS
      self:warn_once(("cannot be written (%s), so results stay here"):format(operation.refusal))
    end
  end
end

--- Leaves the remote alone after a failure. A store that may recover soon gets a short pause, which
--- doubles for as long as it keeps failing.
function Connection:pause()
  local seconds = self.store and self.store.recovery_seconds or RETRY_SECONDS
  if self.pause_seconds and core.now() - self.down_until < RETRY_SECONDS then
    seconds = math.min(2 * self.pause_seconds, RETRY_SECONDS)
  end
  self.pause_seconds = seconds
  self.down_until = core.now() + seconds
end

---@param operations kiln.Operation[]
---@return string? failure
function Connection:try_batch(operations)
  local ok, reason = pcall(self.exchange_batch, self, operations)
  native.give_up_after(0)
  if ok then return nil end
  return tostring(reason)
end

--- Does a batch of operations. One large blob can fail a whole batch, if the server hangs up on it
--- or is too slow to take it. So after a failure the rest is tried alone, which shows whether the
--- remote is down. If it is not, each large blob gets an exchange of its own.
---@param operations kiln.Operation[]
function Connection:send(operations)
  local failure = self:try_batch(operations)
  if not failure then return end
  local large, rest = {}, {}
  for _, operation in ipairs(operations) do
    operation.refusal = nil
    local is_large = operation.value and #operation.value >= LARGE_BYTES
    table.insert(is_large and large or rest, operation)
  end
  if large[1] then
    rest[1] = rest[1] or { verb = "get", kind = "ac", name = native.sha256 "", limit = LARGE_BYTES }
    failure = self:try_batch(rest)
  end
  if failure then
    self:pause()
    return self:warn_once(("cannot be used (%s), so kernels are built here"):format(failure))
  end
  for _, put in ipairs(large) do
    put.refusal = self:try_batch { put } or put.refusal
  end
end

--- Does the operations, in as few exchanges as the bounds on memory allow. It never raises an
--- error: if the remote is down, the gets are left with no answer.
---@param operations kiln.Operation[]
function Connection:exchange(operations)
  local batch = {}
  local bytes = 0
  for i, operation in ipairs(operations) do
    table.insert(batch, operation)
    bytes = bytes + size_of(operation)
    if i == #operations or #batch == OPERATIONS_MAX or bytes > BYTES_MAX then
      if not self:is_up() then return end
      self:send(batch)
      batch = {}
      bytes = 0
    end
  end
end

return M
