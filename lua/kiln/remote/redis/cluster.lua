-- Gets commands done by a Redis Cluster, following Redis's cluster specification. kiln learns that
-- a server is part of a cluster from its first redirect, and loads this file only then.
--
-- An exchange is a series of rounds. A round sends each node its share of the commands, to all the
-- nodes at once. One round is enough, unless a node gives one of these replies or fails:
--
--   MOVED      Another node owns the slot. The next round also asks for the whole slot map.
--   ASK        The slot is migrating. This one command goes to the new owner, after ASKING.
--   TRYAGAIN, CLUSTERDOWN, LOADING, MASTERDOWN
--              The command is sent again after a pause.
--   a failure  The command goes to another node, whose MOVED says whether a replica has taken over.
--
-- Every command has one key, so none can span slots.
local core = require "kiln.base.core"
local nodes = require "kiln.remote.redis.nodes"
local slots = require "kiln.remote.redis.slots"
local streams = require "kiln.remote.streams"

local M = {}

local TRANSIENT = { TRYAGAIN = true, CLUSTERDOWN = true, LOADING = true, MASTERDOWN = true }
local PROMPT_ROUNDS = 4 -- These are tried with no pause, however long they take.
local PAUSE_SECONDS = 0.1 -- before each later round
local MAP_BYTES_MAX = 2 ^ 24

--- A command on its way through the cluster.
---@class kiln.RoutedRequest: kiln.RedisRequest
---@field slot? integer
---@field target? kiln.RedisNode where the last reply has redirected it
---@field is_asking? boolean whether that reply was ASK

---@class kiln.RedisCluster
---@field map kiln.SlotMap
---@field map_source? kiln.RedisNode the node to ask for the slot map in the next round
---@field trouble? string describes the last reply that was not final
---@field failure? string describes the last failure of a node in this exchange
---@field silent table<kiln.RedisNode, string> those that timed out in this exchange, with a message
local Cluster = {}
Cluster.__index = Cluster

---@param seed kiln.RedisNode
---@return kiln.RedisCluster
function M.new(seed)
  return setmetatable({ map = slots.new(seed), silent = {} }, Cluster)
end

---@param node kiln.RedisNode
---@param reason string
---@return string
local function at_node(node, reason)
  return ("at its node %s, %s"):format(slots.endpoint(node.host, node.port), reason)
end

--- Acts on a node's reply to a request.
---@param request kiln.RoutedRequest
---@param node kiln.RedisNode
---@return boolean is_final
function Cluster:take_reply(request, node)
  local code = nodes.error_code(request.reply)
  if code ~= "MOVED" and code ~= "ASK" and not TRANSIENT[code] then return true end
  self.trouble = at_node(node, "it says " .. code)
  if TRANSIENT[code] then return false end
  local target = self.map:node_in_redirect(request.reply.error, node)
  if not target then
    error("one of its nodes announces no address; see Redis's cluster-announce-hostname", 0)
  end
  request.target = target
  request.is_asking = code == "ASK"
  if code == "MOVED" then
    self.map.owners[request.slot] = target
    self.map_source = node
  end
  return false
end

--- The commands that one node gets in a round.
---@class kiln.RedisPipeline
---@field commands string[][]
---@field requests table<integer, kiln.RoutedRequest> by the positions of their commands
---@field bytes number the most that the values in the replies may have
---@field replies? any[]

--- Divides the requests among the nodes. A node that has timed out is not waited for again.
---@param requests kiln.RoutedRequest[]
---@return table<kiln.RedisNode, kiln.RedisPipeline>
function Cluster:route(requests)
  local pipelines = {}
  local function add(node, command, bytes, request)
    if self.silent[node] then error(self.silent[node], 0) end
    local pipeline = pipelines[node] or { commands = {}, requests = {}, bytes = 0 }
    pipelines[node] = pipeline
    table.insert(pipeline.commands, command)
    pipeline.requests[#pipeline.commands] = request
    pipeline.bytes = pipeline.bytes + bytes
  end
  local fallback = self.map:fallback()
  for _, request in ipairs(requests) do
    local owner = self.map.owners[request.slot]
    local is_owner_up = owner and owner.failed_at == 0
    local node = request.target or (is_owner_up and owner or fallback)
    if request.is_asking then add(node, { "ASKING" }, 0) end
    add(node, request.command, request.limit, request)
    request.target = nil
    request.is_asking = nil
  end
  if self.map_source then add(self.map_source, { "CLUSTER", "SLOTS" }, MAP_BYTES_MAX) end
  self.map_source = nil
  return pipelines
end

--- Acts on all of a node's replies. If the slot map is forbidden to this user, redirects suffice.
---@param node kiln.RedisNode
---@param pipeline kiln.RedisPipeline
---@param is_done table<kiln.RoutedRequest, boolean>
function Cluster:take_replies(node, pipeline, is_done)
  node.failed_at = 0
  for i, reply in ipairs(pipeline.replies) do
    local request = pipeline.requests[i]
    if request then
      request.reply = reply
      is_done[request] = self:take_reply(request, node)
    elseif pipeline.commands[i][1] == "CLUSTER" then
      self.map:learn(reply, node)
    elseif nodes.error_code(reply) then
      error(at_node(node, ("it says %s to ASKING"):format(nodes.error_code(reply))), 0)
    end
  end
end

--- Sends each request once.
---@param requests kiln.RoutedRequest[]
---@param patience kiln.Patience
---@return kiln.RoutedRequest[] left those that must be sent again, in their order
function Cluster:round(requests, patience)
  local pipelines = self:route(requests)
  local calls = {}
  for node, pipeline in pairs(pipelines) do
    calls[node] = function()
      pipeline.replies = node:call(pipeline.commands, pipeline.bytes, patience)
    end
  end
  local failures = streams.run(calls)

  local is_done = {}
  for node, pipeline in pairs(pipelines) do
    if pipeline.replies then self:take_replies(node, pipeline, is_done) end
  end
  for node, failure in pairs(failures) do
    node.failed_at = core.now()
    if type(failure) == "string" then error(at_node(node, failure), 0) end
    self.failure = at_node(node, failure.reason)
    if failure.kind == "timeout" then self.silent[node] = self.failure end
  end
  local left = {}
  for _, request in ipairs(requests) do
    if not is_done[request] then table.insert(left, request) end
  end
  return left
end

--- Sets each request's `reply`, or raises a string. A request that has a reply already got it from
--- the seed, before the seed was known to be part of a cluster.
---@param requests kiln.RoutedRequest[]
---@param patience kiln.Patience
function Cluster:exchange(requests, patience)
  local deadline = core.now() + patience.answer + patience.transfer
  self.silent = {}
  self.failure = nil
  local left = {}
  for _, request in ipairs(requests) do
    request.slot = slots.slot_of(request.command[2])
    local is_done = request.reply ~= nil and self:take_reply(request, self.map.seed)
    if not is_done then table.insert(left, request) end
  end
  local rounds = 0
  while left[1] do
    if rounds >= PROMPT_ROUNDS then
      if core.now() > deadline then error(self.failure or self.trouble, 0) end
      core.sleep(PAUSE_SECONDS)
    end
    left = self:round(left, patience)
    rounds = rounds + 1
  end
end

return M
