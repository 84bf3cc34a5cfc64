-- A spec's functions are usually Lua's, but a host such as Python may give its own. Those cost far
-- more to call, and cannot be sent to a trial process. So the host registers a *callback* in place
-- of such a function, and tuning calls that in this process and in bulk:
--
--   where      callback(indexes, arguments) gives those of the indexes of points that it accepts.
--   fill       callback(first, count) gives the values of so many elements, from the index `first`.
--   reference  callback(problem, paths) changes the files, which hold the problem's blocks between
--              their red zones, to what the right answer leaves there.
local M = {}

local registered = setmetatable({}, { __mode = "k" }) ---@type table<function, true>

---@param callback function
---@return function callback
function M.register(callback)
  registered[callback] = true
  return callback
end

---@param value any
---@return boolean
function M.is_callback(value)
  return registered[value] == true
end

return M
