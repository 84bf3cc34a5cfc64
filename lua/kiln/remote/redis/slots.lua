-- A Redis Cluster divides keys among 16,384 hash slots, and gives each slot to one node. A slot map
-- remembers what the cluster has said about that. It may be out of date or incomplete, because any
-- node redirects a command that it does not serve.
local bit = require "bit"
local nodes = require "kiln.remote.redis.nodes"
local ranges = require "kiln.base.ranges"

local M = {}

local SLOTS = 16384
local CRC_POLYNOMIAL = 0x1021 -- This is CRC-16/XMODEM's.
local PORT_MAX = 65535

local is_integer = ranges.is_integer

--- Returns a key's slot. kiln's keys have no braces, which would mark a hash tag.
---@param key string
---@return integer
function M.slot_of(key)
  local crc = 0
  for i = 1, #key do
    crc = bit.bxor(crc, bit.lshift(key:byte(i), 8))
    for _ = 1, 8 do
      local carry = bit.band(bit.rshift(crc, 15), 1)
      crc = bit.bxor(bit.lshift(crc, 1), carry * CRC_POLYNOMIAL)
    end
  end
  return bit.band(crc, SLOTS - 1)
end

---@class kiln.SlotMap
---@field seed kiln.RedisNode the node in the URL
---@field nodes table<string, kiln.RedisNode> by host and port, with the replicas
---@field owners table<integer, kiln.RedisNode> by slot
local Map = {}
Map.__index = Map

---@param host string
---@param port integer
---@return string
function M.endpoint(host, port)
  return (host:find ":" and "[%s]:%d" or "%s:%d"):format(host, port)
end

---@param seed kiln.RedisNode
---@return kiln.SlotMap
function M.new(seed)
  local known = { [M.endpoint(seed.host, seed.port)] = seed }
  return setmetatable({ seed = seed, nodes = known, owners = {} }, Map)
end

--- Returns the node that another node has named. A host that is nil or empty is the sender's
--- own. The host "?" says that the node has no address to announce.
---@param host any
---@param port any
---@param sender kiln.RedisNode
---@return kiln.RedisNode?
function Map:node_at(host, port, sender)
  if not host or host == "" then host = sender.host end
  local is_host = type(host) == "string" and host:find "^[%w._:%%-]+$"
  if not (is_host and is_integer(port, 1, PORT_MAX)) then return nil end
  local endpoint = M.endpoint(host, port)
  self.nodes[endpoint] = self.nodes[endpoint] or nodes.new(host, port, sender.access)
  return self.nodes[endpoint]
end

--- Returns the node in an error of the form "MOVED SLOT HOST:PORT" or "ASK SLOT HOST:PORT".
---@param text string
---@param sender kiln.RedisNode
---@return kiln.RedisNode?
function Map:node_in_redirect(text, sender)
  local host, port = text:match "^%u+ %d+ %[?([^%]]*)%]?:(%d+)$"
  return self:node_at(host, tonumber(port or ""), sender)
end

--- Replaces the map with a reply to CLUSTER SLOTS, and forgets the nodes that have left. The reply
--- is a list of { FIRST, LAST, PRIMARY, REPLICA... }, in which a node is { HOST, PORT, ... }.
---@param reply any
---@param sender kiln.RedisNode
function Map:learn(reply, sender)
  if type(reply) ~= "table" or not reply[1] then return end
  local owners = {}
  local is_listed = { [self.seed] = true }
  for _, range in ipairs(reply) do
    if type(range) ~= "table" then return end
    local first, last = range[1], range[2]
    if not (is_integer(first, 0, SLOTS - 1) and is_integer(last, first, SLOTS - 1)) then return end
    local members = {}
    for i = 3, #range do
      local node = type(range[i]) == "table" and self:node_at(range[i][1], range[i][2], sender)
      table.insert(members, node or false)
      if node then is_listed[node] = true end
    end
    for slot = first, last do
      if owners[slot] ~= nil then return end
      owners[slot] = members[1] or false
    end
  end
  self.owners = owners
  for endpoint, node in pairs(self.nodes) do
    if not is_listed[node] then
      node:disconnect()
      self.nodes[endpoint] = nil
    end
  end
end

--- Returns the node to ask about a slot whose owner is unknown or has failed. That is the seed, or
--- if the seed has failed too, the node that has gone the longest without failing.
---@return kiln.RedisNode
function Map:fallback()
  local best = self.seed
  for _, node in pairs(self.nodes) do
    if node.failed_at < best.failed_at then best = node end
  end
  return best
end

return M
