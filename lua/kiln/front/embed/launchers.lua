-- The Lua side of kiln_bind and kiln_launch. It makes each launch that core/embed/launchers.c has
-- no route for, and gives libkiln the route that the launch took.
local callers = require "kiln.kernel.device.callers"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local jobs = require "kiln.front.embed.jobs"
local routes = require "kiln.front.embed.routes"
local tasks = require "kiln.async.tasks"

local M = {}

---@param value any
---@return boolean
local function is_jit(value)
  local class = type(value) == "table" and getmetatable(value)
  return type(class) == "table" and (class.state or class.tuned) ~= nil
end

--- Adds a kernel to those that a job keeps, and returns what libkiln needs to read its launches.
---@param id number the job's
---@param member string the path of fields that leads to the kernel
---@return table
function M.bind(id, member)
  local job = jobs.get(id)
  local kernel = jobs.member(job, member)
  if not (is_jit(kernel) or routes.is_kernel(kernel)) then
    errors.raise("usage", "kiln_bind needs a kernel, not a %s", errors.type_of(kernel))
  end
  local kernels = job.kernels or {}
  job.kernels = kernels
  local number = 1
  while kernels[number] and not rawequal(kernels[number], kernel) do
    number = number + 1
  end
  kernels[number] = kernel
  if not is_jit(kernel) then return { number = number } end
  local state, tuned = routes.behind(kernel)
  local is_hooked = ffi.cast("void *", state.is_hooked)
  return { number = number, is_hooked = is_hooked, is_exact = routes.exactness(state, tuned) }
end

--- A launch that is under way. One that has had to wait may be on any thread, but a per-thread
--- stream needs the host's. So the launch pauses by ending the host's job with true, and the host
--- resumes it with another job.
---@class kiln.HostLaunch
---@field reply kiln.Future that of the job which the host is waiting for
---@field id number that job's
---@field resumption? kiln.Future
local Launch = {}
Launch.__index = Launch

local paused = {} ---@type table<number, kiln.HostLaunch> by the id of the job that has ended

---@param id number
---@param address lightuserdata
function Launch:reply_to(id, address)
  self.id = id
  self.reply = futures.new()
  jobs.start(id, address, self.reply)
end

function Launch:pause()
  if not core.can_yield() then return end
  self.resumption = futures.new()
  paused[self.id] = self
  futures.settle(self.reply, true, true)
  self.resumption:wait()
end

--- Passes on the result of the launch's task, which calls this on its subscribers.
---@param task kiln.Future
function Launch:notify(task)
  futures.settle(self.reply, pcall(task.wait, task))
end

--- Returns the options that are not zero, as Lua's launches take them.
---@param block integer[]
---@param shared integer
---@param stream ffi.cdata*
---@return table
local function options_of(block, shared, stream)
  local options = {}
  if math.max(unpack(block)) > 0 then options.block = block end
  if shared > 0 then options.shared = shared end
  if stream ~= nil then options.stream = stream end -- A null pointer equals nil.
  return options
end

---@param launch kiln.HostLaunch
---@param kernel table
---@param wants_route boolean
---@param grid integer[]
---@param options table
---@return string|false route
local function run(launch, kernel, wants_route, grid, options, ...)
  callers.set_way_back(function()
    launch:pause()
  end)
  if is_jit(kernel) then
    options[1], options[2], options[3] = unpack(grid)
    local variant = kernel[options](...)
    return wants_route and routes.of_jit_call(kernel, variant) or false
  end
  options.grid = grid
  kernel:launch(options, ...)
  return wants_route and routes.of_launch(kernel, options) or false
end

--- Starts a launch, with the arguments that core/embed/launchers.c sends.
function M.launch(id, address, owner_id, number, wants_route, grid, ...)
  local block, shared, stream, arguments, count = ...
  local kernel = assert(jobs.get(owner_id).kernels)[number]
  local options = options_of(block, shared, stream)
  local launch = setmetatable({}, Launch)
  launch:reply_to(id, address)
  local task =
    tasks.start(run, launch, kernel, wants_route, grid, options, unpack(arguments, 1, count))
  futures.subscribe(task, launch)
end

--- Lets a launch go on, on the thread that delivers this message.
---@param id number
---@param address lightuserdata
---@param paused_id number that of the job which the launch has ended by pausing
function M.resume(id, address, paused_id)
  local launch = paused[paused_id]
  paused[paused_id] = nil
  launch:reply_to(id, address)
  futures.settle(assert(launch.resumption), true)
end

return M
