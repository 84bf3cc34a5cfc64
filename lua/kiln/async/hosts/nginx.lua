-- Joins kiln's event loop to that of nginx's Lua module, so that a request which waits for a build
-- blocks no other. Three things about the module matter:
--
-- * Its `coroutine` library ties each coroutine to a request, and frees it with the request. A task
--   outlives its request and is resumed by others, so it uses LuaJIT's library and has no request.
-- * It may end a request's coroutine at any yield, and then reuse it for another request.
-- * It cannot watch a descriptor. So a timer polls kiln's loop, for as long as there is work.
local core = require "kiln.base.core"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local loop = require "kiln.async.loop"
local progress = require "kiln.async.progress"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"

local ngx = rawget(_G, "ngx")
local semaphores = require "ngx.semaphore"
local request_slot = require "thread.exdata" -- gets or sets the running coroutine's request

local NO_REQUEST = ffi.cast("void *", 0)
local TICK_SECONDS = 0.002
local STALL_SECONDS = 1 -- nginx drops a timer without telling Lua if too many are running.

local CAN_YIELD_IN = {
  server_rewrite = true,
  rewrite = true,
  access = true,
  preread = true,
  content = true,
  timer = true,
  ssl_client_hello = true,
  ssl_cert = true,
  ssl_session_fetch = true,
}

-- Coroutines

local coroutines = scopes.coroutines
local create = rawget(coroutine, "_create")
coroutines.resume = rawget(coroutine, "_resume")
coroutines.status = rawget(coroutine, "_status")

--- A coroutine inherits its maker's request. With none, the module's `coroutine` library falls back
--- on LuaJIT's, and a function that needs a request raises an error and touches no freed memory.
function coroutines.create(body)
  local request = request_slot()
  request_slot(NO_REQUEST)
  local thread = create(body)
  request_slot(request)
  return thread
end

--- For each request's `ngx.ctx`, this has a table that stands for each of its coroutines.
---@type table<table, table<thread, { phase: string }>>
local identities = setmetatable({}, { __mode = "k" })

--- A request that ends within a settings patch must not leave it to its coroutine's next user.
function coroutines.running()
  local thread = coroutine.running()
  local phase = ngx.get_phase()
  if not CAN_YIELD_IN[phase] then return thread end
  local by_thread = identities[ngx.ctx] or setmetatable({}, { __mode = "k" })
  identities[ngx.ctx] = by_thread
  if not by_thread[thread] or by_thread[thread].phase ~= phase then
    by_thread[thread] = { phase = phase }
  end
  return by_thread[thread]
end

-- The timer

local callbacks = {} ---@type fun()[] those that the timer is to start
local last_tick = -math.huge

--- Each callback gets a light thread of the timer's, where it may use nginx's API and wait.
local function start_callbacks()
  local due = callbacks
  callbacks = {}
  for _, callback in ipairs(due) do
    ngx.thread.spawn(callback)
  end
end

local function run_while_busy()
  while true do
    last_tick = core.now()
    loop.step()
    start_callbacks()
    if loop.is_idle() and not callbacks[1] then break end
    ngx.sleep(TICK_SECONDS)
  end
  last_tick = -math.huge
end

--- Starts the timer, unless it is running. A task cannot do that, and its phase reads as "init";
--- but the code that started or resumed the task comes here afterwards.
local function start_timer()
  if core.now() - last_tick < STALL_SECONDS then return end
  local phase = ngx.get_phase()
  if phase == "init" or phase == "exit_worker" then return end
  if ngx.timer.at(0, run_while_busy) then last_tick = core.now() end
end

---@param callback kiln.DoneCallback
local function queue_callback(callback, result, failure)
  table.insert(callbacks, function()
    callback(result, failure)
  end)
end

-- Waiting

---@type kiln.HostWaiter
local waiter = {
  can_suspend = function()
    return CAN_YIELD_IN[ngx.get_phase()] and core.can_yield()
  end,

  -- The request also runs the loop itself now and then, in case nginx has dropped the timer.
  suspend = function(future, seconds)
    local deadline = core.now() + (seconds or math.huge)
    if future:ready() then return end
    local semaphore = assert(semaphores.new())
    futures.subscribe(future, {
      notify = function()
        semaphore:post()
      end,
    })
    repeat
      if not seconds then loop.check_for_deadlock() end
      local left = deadline - core.now()
      if left <= 0 then return end
      start_timer()
      semaphore:wait(math.min(left + 0.001, STALL_SECONDS)) -- nginx rounds down to milliseconds.
    until future:ready()
  end,
}

loop.on_work(start_timer)
tasks.deliver = queue_callback
futures.host = waiter
progress.disable()
