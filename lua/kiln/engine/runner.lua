-- The host's side of the runner: starts it at the first miss, and again if it is lost.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local loop = require "kiln.async.loop"
local plain = require "kiln.base.plain"

local M = {}

local LOSSES_MAX = 5 -- runners lost in a row, with no answer in between
local OUTCOMES = { [0] = "cached", "compiled", "remote" }
local WARNING, RESIGNATION = 0, -1

--- The process that the jobs are for, if not this one.
M.customer = nil ---@type integer?

---@class kiln.Answer
---@field record string
---@field outcome "cached"|"compiled"|"remote"
---@field encoded string
---@field repairs integer
---@field finished number

---@class kiln.Pool: kiln.Source
---@field argv string[] of a runner, or of what takes a runner's messages
---@field extra? any more for its "configure"
---@field on_lost? fun(failure: kiln.Error) takes the open orders, if no runner can be had
---@field runner? kiln.Runner
---@field settings? string what the runner was last told
---@field orders table<integer, { message: string, future: kiln.Future }>
---@field count integer
---@field losses integer
---@field resignation? string why its runner went, if no other would do better
local Pool = {}
Pool.__index = Pool

local pools = {} ---@type table<kiln.Cache, kiln.Pool>
local last_id = 0

function Pool:is_busy()
  return self.count > 0
end

function Pool:descriptor()
  return self.runner:descriptor()
end

---@param id integer
---@return kiln.Future?
function Pool:take(id)
  local order = self.orders[id]
  if not order then return nil end
  self.orders[id], self.count = nil, self.count - 1
  return order.future
end

---@param failure kiln.Error
function Pool:fail_all(failure)
  self.losses = 0
  for _, id in ipairs(plain.sorted_keys(self.orders)) do
    futures.settle(self:take(id) --[[@as kiln.Future]], false, failure)
  end
end

---@return string
function Pool:settings_message()
  local settings = config.values
  local jobs, memory, idle = settings.jobs, settings.memory, settings.idle
  return core.encode { "configure", jobs, memory, idle, environment.depth, self.extra }
end

--- A runner that went idle may have left answers that nobody has asked for yet.
function Pool:dismiss()
  repeat
    local message = self.runner:receive(0)
    if message then self:deliver(message) end
  until not message
  self.runner:stop()
end

--- Starts a runner, and gives it every order that is still open.
function Pool:restart()
  if self.runner then self:dismiss() end
  local reason, argv = "it keeps dying", core.flatten { self.argv, M.customer or core.pid() }
  self.runner, self.losses = nil, self.losses + 1
  if self.losses <= LOSSES_MAX and not self.resignation then
    self.runner, reason = core.start_runner(unpack(argv))
  end
  if not self.runner then
    local cause = self.resignation or ("cannot run %s: %s"):format(self.argv[1], reason)
    local failure = errors.new("system", "%s", cause)
    if self.on_lost then self.on_lost(failure) end
    return self:fail_all(failure)
  end
  self.runner:send(self.settings)
  for _, id in ipairs(plain.sorted_keys(self.orders)) do
    self.runner:send(self.orders[id].message)
  end
end

---@param message string
function Pool:deliver(message)
  local id, encoded = unpack(core.decode(message))
  if id == WARNING then return events.warn("%s", encoded) end
  if id == RESIGNATION then
    self.resignation = encoded
    return
  end
  local record, compiled, _, _, repairs, finished = unpack(core.decode(encoded))
  local future = self:take(id)
  self.losses = 0
  if not future then return end
  futures.settle(future, true, {
    record = record,
    outcome = OUTCOMES[compiled],
    encoded = encoded,
    repairs = repairs,
    finished = finished,
  })
end

function Pool:poll()
  local had_news = false
  while self.runner and self.count > 0 do
    local message, lost = self.runner:receive(0)
    if lost then self:restart() end
    if not message then return had_news or lost end
    self:deliver(message)
    had_news = true
  end
  return had_news
end

--- Sends a message with a new id. The future's result is a kiln.Answer.
---@param verb string
---@return kiln.Future
function Pool:send(verb, ...)
  local future, settings = futures.new(), self:settings_message()
  if self.count == 0 then self.losses = 0 end -- A runner with nothing to do is free to go.
  last_id = last_id + 1
  local id, message = last_id, core.encode { verb, last_id, ... }
  self.orders[id], self.count = { message = message, future = future }, self.count + 1
  function future.on_cancel()
    if self:take(id) and self.runner then self.runner:send(core.encode { "cancel", id }) end
  end
  if self.runner and settings ~= self.settings then self.runner:send(settings) end
  self.settings = settings
  if not (self.runner and self.runner:send(message)) then self:restart() end
  return future
end

---@param argv string[]
---@param extra? any
---@return kiln.Pool
function M.new(argv, extra)
  local pool =
    setmetatable({ argv = argv, extra = extra, orders = {}, count = 0, losses = 0 }, Pool)
  loop.add_source(pool)
  return pool
end

--- Has the runner find or build a job. The future's result is a kiln.Answer.
---@param cache kiln.Cache
---@param priority number
---@param main string
---@param first string
---@return kiln.Future
function M.order(cache, priority, main, first)
  pools[cache] = pools[cache] or M.new { core.helper, "serve", cache.folder, cache.outer or "" }
  return pools[cache]:send("submit", priority, main, first)
end

return M
