-- Lets Lua call Python's functions, as though they were its own.
--
-- Python is never called while the engine's lock is held: it would need the GIL, which a forking
-- thread holds while it waits for that lock, and it could not use kiln itself. Instead the calling
-- task posts a request to a mailbox and waits, and core/python/kiln/_callables.py fetches the
-- request and sends the reply. Each call that a Python thread is waiting for has a mailbox, so that
-- a function runs on the thread that led to it. All other work shares the background mailbox.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local tasks = require "kiln.async.tasks"

local M = {}

---@class kiln.PythonRequest
---@field id integer the number of the request
---@field callable? integer the number under which Python keeps the function
---@field action "call"|"digest"|"rejoin"
---@field arguments any[]
---@field count integer the number of arguments, some of which may be nil

---@class kiln.PythonMailbox
---@field requests kiln.PythonRequest[]
---@field arrival? kiln.Future what Python is waiting for, while there is no request
---@field is_closed? boolean whether its call has ended
local Mailbox = {}
Mailbox.__index = Mailbox

local background = setmetatable({ requests = {} }, Mailbox)

--- Maps the task of each call from Python to its mailbox, or to true until it needs one.
local mailboxes = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Future, any>
local replies = {} ---@type table<integer, kiln.Future> by the number of the request
local last_id = 0

function Mailbox:wake()
  local arrival = self.arrival
  self.arrival = nil
  if arrival then futures.settle(arrival, true, nil) end
end

---@param request kiln.PythonRequest
function Mailbox:post(request)
  table.insert(self.requests, request)
  self:wake()
end

--- The call has ended. Tasks that it started may live on, so their requests are passed on.
function Mailbox:notify()
  self.is_closed = true
  for _, request in ipairs(self.requests) do
    background:post(request)
  end
  self.requests = {}
  self:wake()
end

--- Returns the mailbox of the call that a task is part of.
---@param task kiln.Future?
---@return kiln.PythonMailbox
local function mailbox_of(task)
  while task and not mailboxes[task] do
    task = task.starter
  end
  if not task then return background end
  if mailboxes[task] == true then
    mailboxes[task] = setmetatable({ requests = {} }, Mailbox)
    futures.subscribe(task, mailboxes[task])
  end
  return mailboxes[task]
end

--- Notes that a Python thread is waiting for the running task, and will serve its requests.
function M.begin_call()
  mailboxes[tasks.current() or background] = true
end

--- Waits for the next request of a call. Returns nil once the call has ended.
---@param call kiln.Future? the call's task, or nil for the background mailbox
---@return kiln.PythonRequest?
function M.next_request(call)
  if call and not mailboxes[call] then mailboxes[call] = true end
  local mailbox = mailbox_of(call)
  while not mailbox.is_closed do
    local request = table.remove(mailbox.requests, 1)
    if not request then
      local arrival = futures.new()
      mailbox.arrival = arrival
      arrival:wait()
    elseif replies[request.id] then -- Otherwise its task has been cancelled.
      return request
    end
  end
  return nil
end

--- Resumes the task that made a request.
---@param id integer the number of the request
---@param ok boolean whether Python returned
---@param value any its result, or else the text of its exception
function M.reply(id, ok, value)
  local reply = replies[id]
  replies[id] = nil
  if not ok then value = errors.new("python", value) end
  if reply then futures.settle(reply, ok, value) end
end

---@param callable integer?
---@param action "call"|"digest"|"rejoin"
---@return any
local function ask(callable, action, ...)
  local task = tasks.current()
  if not (task and core.can_yield()) then
    errors.raise("usage", "a Python function cannot be called here, where Lua is unable to wait")
  end
  last_id = last_id + 1
  local id = last_id
  local reply = futures.new()
  reply.starter = task
  function reply.on_cancel()
    replies[id] = nil
  end
  replies[id] = reply
  local mailbox = mailbox_of(task)
  if mailbox.is_closed then mailbox = background end
  local count = select("#", ...)
  mailbox:post {
    id = id,
    callable = callable,
    action = action,
    arguments = { ... },
    count = count,
  }
  return (reply:wait())
end

--- Moves a launch back to its own thread, which fetches requests even if it has passed Lua no
--- function. The request asks for nothing, but the thread that replies also runs the task that the
--- reply resumes.
function M.rejoin()
  if core.can_yield() then ask(nil, "rejoin") end
end

-- The numbers of the functions that Lua has dropped wait here for Python, which reads the flag
-- through its address.
local dropped = {}
M.has_dropped = ffi.new "bool[1]"

---@return integer[]
function M.take_dropped()
  local taken = dropped
  dropped = {}
  M.has_dropped[0] = false
  return taken
end

local numbers = setmetatable({}, { __mode = "k" }) ---@type table<function, integer>

--- Returns the number of a function that stands for one of Python's, and nil for any other value.
---@param value any
---@return integer?
function M.number_of(value)
  return numbers[value]
end

--- Returns a digest of a Python function as it is now, which changes when the function or anything
--- that it uses is edited. This waits for Python, as a call does.
---@param callable function what `wrap` returned
---@return string digest in hexadecimal
function M.digest(callable)
  return ask(numbers[callable], "digest")
end

--- Makes the Lua function that stands for a Python function, with one result. An exception becomes
--- an error of the kind "python", which is that exception again if it reaches Python.
---@param number integer the number under which Python keeps the function
---@return function
function M.wrap(number)
  local lifetime = newproxy(true)
  getmetatable(lifetime).__gc = function()
    table.insert(dropped, number)
    M.has_dropped[0] = true
  end
  local function callable(...)
    return lifetime and ask(number, "call", ...)
  end
  numbers[callable] = number
  require("kiln.pickle.reducers").add_foreign(callable, M.digest)
  return callable
end

return M
