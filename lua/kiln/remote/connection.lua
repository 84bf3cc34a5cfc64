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

---@class kiln.Connection
---@field settings table
---@field address kiln.Address
---@field warn fun(message: string)
---@field has_warned? boolean
---@field store? kiln.RemoteStore it is opened at the first exchange
---@field down_until number
---@field read_only_until number
---@field round_trip number the seconds that the last exchange took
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
function Connection:warn_once(trouble)
  if self.has_warned then return end
  self.has_warned = true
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

--- Raises an error if the remote is unusable. A refused write only makes the remote read-only.
---@param operations kiln.Operation[]
---@param bytes number how many the operations are sure to move
function Connection:exchange_batch(operations, bytes)
  if not self.store then
    self.store = dofile(addresses.store_of(self.settings)).open(self.address, self.settings)
  end
  local start = core.now()
  self.store:exchange(operations, self:timeouts(bytes))
  native.give_up_after(0)
  self.round_trip = core.now() - start
  for _, operation in ipairs(operations) do
    if operation.refusal then
      if operation.verb == "get" then error(operation.refusal, 0) end
      self.read_only_until = core.now() + RETRY_SECONDS
      self:warn_once(("cannot be written (%s), so results stay here"):format(operation.refusal))
    end
  end
end

---@param operations kiln.Operation[]
---@param bytes number
function Connection:try_batch(operations, bytes)
  local ok, reason = pcall(self.exchange_batch, self, operations, bytes)
  if ok then return end
  native.give_up_after(0)
  self.down_until = core.now() + RETRY_SECONDS
  self:warn_once(("cannot be used (%s), so kernels are built here"):format(reason))
end

--- Returns how many bytes an operation is sure to move if it succeeds. The limit of a get from
--- "cas" is the blob's exact size, whereas that of a get from "ac" is only a generous bound.
---@param operation kiln.Operation
---@return integer
local function size_of(operation)
  if operation.value then return #operation.value end
  return operation.kind == "cas" and operation.limit or 0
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
      self:try_batch(batch, bytes)
      batch = {}
      bytes = 0
    end
  end
end

return M
