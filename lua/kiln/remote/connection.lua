-- The courier's link to a remote store, which may do anything. Whatever it does costs one bounded
-- delay and one warning.
local addresses = require "kiln.remote.addresses"
local core = require "kiln.base.core"
local native = require "kiln.remote.native"

local M = {}

local OPERATIONS_MAX, BYTES_MAX = 512, 32 * 2 ^ 20 -- in one exchange
local SLOWEST_RATE = 2 ^ 20 -- bytes a second
local RETRY_SECONDS, TIMEOUT_MAX = 300, 86400

---@class kiln.Operation
---@field verb "get"|"put"|"add"|"delete" "add" is a put that leaves alone what is there
---@field kind "ac"|"cas"
---@field name string 64 hexadecimal digits
---@field value? string
---@field seconds? number after which the value is of no use
---@field limit? integer the most bytes that a get can be answered with
---@field answer? string the store sets this, if it has the value
---@field refusal? string or this, if it will not do the operation

--- In seconds, for an exchange.
---@class kiln.Patience
---@field answer number for a round trip
---@field transfer number more, for its bytes
---@field silence number for any sign of life

--- stores/SCHEME.lua has `open(address, settings)`, which gives one of these. Either raises
--- a string if it fails.
---@class kiln.RemoteStore
---@field exchange fun(self: any, operations: kiln.Operation[], patience: kiln.Patience)
---@field can_add? boolean whether it has "add" and "delete", and does operations in order

---@class kiln.Link
---@field settings table
---@field address kiln.Address
---@field warn fun(message: string)
---@field store? kiln.RemoteStore
---@field down_until number
---@field read_only_until number
---@field round_trip number the seconds that the last exchange took
local Link = {}
Link.__index = Link

---@param settings table
---@param warn fun(message: string)
---@return kiln.Link
function M.new(settings, warn)
  return setmetatable({
    settings = settings,
    address = addresses.parse(settings.remote),
    warn = warn,
    down_until = 0,
    read_only_until = settings.remote_read_only and math.huge or 0,
    round_trip = 0,
  }, Link)
end

---@return boolean
function Link:is_up()
  return core.now() >= self.down_until
end

---@return boolean
function Link:is_writable()
  return self:is_up() and core.now() >= self.read_only_until
end

---@param trouble string
function Link:complain(trouble)
  if not self.has_complained then
    self.warn(("the remote cache %s %s"):format(self.address.label, trouble))
  end
  self.has_complained = true
end

--- Storing a large value takes a server some time, but nothing like as long as sending it may.
---@param bytes number
---@return kiln.Patience
function Link:patience(bytes)
  local answer, transfer = math.min(self.settings.remote_timeout, TIMEOUT_MAX), bytes / SLOWEST_RATE
  return { answer = answer, transfer = transfer, silence = answer + math.min(transfer, 2 * answer) }
end

---@param operations kiln.Operation[]
---@param bytes number that they are sure to move
function Link:exchange_once(operations, bytes)
  self.store = self.store
    or dofile(addresses.store_of(self.settings)).open(self.address, self.settings)
  local start = core.now()
  self.store:exchange(operations, self:patience(bytes))
  native.give_up_after(0)
  self.round_trip = core.now() - start
  for _, operation in ipairs(operations) do
    if operation.refusal and operation.verb == "get" then error(operation.refusal, 0) end
    if operation.refusal then
      self.read_only_until = core.now() + RETRY_SECONDS
      self:complain(("cannot be written (%s), so results stay here"):format(operation.refusal))
    end
  end
end

--- The bytes that it is sure to move, if it succeeds.
---@param operation kiln.Operation
---@return integer
local function weight_of(operation)
  if operation.value then return #operation.value end
  return operation.kind == "cas" and operation.limit or 0
end

--- Does operations, in as few exchanges as bounded memory allows. If not, gets have no answer.
---@param operations kiln.Operation[]
function Link:exchange(operations)
  local batch, bytes = {}, 0
  for i, operation in ipairs(operations) do
    batch[#batch + 1] = operation
    bytes = bytes + weight_of(operation)
    if self:is_up() and (i == #operations or #batch == OPERATIONS_MAX or bytes > BYTES_MAX) then
      local ok, reason = pcall(self.exchange_once, self, batch, bytes)
      if not ok then
        native.give_up_after(0)
        self.down_until = core.now() + RETRY_SECONDS
        self:complain(("cannot be used (%s), so kernels are built here"):format(reason))
      end
      batch, bytes = {}, 0
    end
  end
end

return M
