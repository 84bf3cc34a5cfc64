-- Says which device is "the current one". A driver keeps that for each thread, which is enough for
-- a Lua program. But a host's work may run on any thread, so libkiln notes the caller's device with
-- each request (core/embed/callers.h). The note is kept in the scope, which tasks inherit.
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"

local M = {}

--- The device that some work is for. With no fields, its caller had yet to choose one.
---@class kiln.GpuNote
---@field index? integer
---@field address? number that of the caller's context, if the driver has contexts to adopt
---@field context? kiln.GpuContext filled in when it is first needed, as opening one may create it

--- Returns the running work's notes, with one driver's replaced.
---@param driver kiln.Driver
---@param index integer
---@param context? kiln.GpuContext
---@return table<any, kiln.GpuNote>
local function notes_with(driver, index, context)
  local notes = plain.copy(scopes.of_task().gpus or {})
  notes[driver.identity or driver] = { index = index, context = context }
  return notes
end

--- Gives the running task a context if its caller had none, as the driver would give a thread.
--- If the driver was not loaded at the call, the thread that runs the task is asked, but only once.
---@param driver kiln.Driver
---@param opened? kiln.GpuContext the context that the task has just opened
---@return kiln.GpuContext? chosen
function M.choose(driver, opened)
  local notes = scopes.of_task().gpus
  if not (notes and driver.identity) then return nil end
  local note = notes[driver.identity]
  if note and note.index then return nil end
  local context = note and (opened or driver.open(0)) or driver.current()
  scopes.set("gpus", notes_with(driver, context.index, context))
  return context
end

---@param driver kiln.Driver
---@param note kiln.GpuNote?
---@return kiln.GpuContext
local function open_noted(driver, note)
  if driver.count() == 0 then return driver.current() end -- That raises the driver's error.
  if not (note and note.index) then return M.choose(driver) or driver.current() end
  if note.address then
    note.context = driver.adopt(ffi.cast("void *", note.address))
  else
    note.context = driver.open(note.index)
  end
  return note.context
end

--- Returns the current context, and creates device 0's if there is none.
---@param driver kiln.Driver
---@return kiln.GpuContext
---@return boolean must_enter whether the running thread may have another context
function M.context(driver)
  local notes = scopes.of_task().gpus
  if not notes then return driver.current(), false end
  local note = notes[driver.identity or driver]
  return note and note.context or open_noted(driver, note), true
end
jit.on(M.context)

--- Returns the index of the current device, without creating a context if the driver can.
---@param driver kiln.Driver
---@return integer
function M.index(driver)
  if driver.count() == 0 then return driver.current().index end -- That raises the driver's error.
  local note = (scopes.of_task().gpus or {})[driver.identity or driver]
  if note then return note.index or 0 end
  return driver.current_index and driver.current_index() or driver.current().index
end

--- Calls `body(...)` with a device as the current one, for the requests that it makes.
---@param device? kiln.Device it need not be open; nil leaves the current device as it is
---@param body function
---@return any ...
function M.on(device, body, ...)
  if not device then return body(...) end
  return scopes.with("gpus", notes_with(device.driver, device.index, device.context), body, ...)
end

local ways_back = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Task, fun()>

--- Says how the running task gets back to the thread that called for it, if its host has a way.
---@param go_back fun() returns on that thread
function M.set_way_back(go_back)
  ways_back[assert(tasks.current())] = go_back
end

--- Brings a task that has waited back to the thread that called for it, since a launch on a
--- per-thread stream must be made there.
function M.rejoin()
  local go_back = ways_back[tasks.current()]
  if go_back then go_back() end
end

return M
