-- Generates the Lua functions that check and pass a kernel's arguments. The JIT cannot compile a
-- loop over `...` into its caller, but it compiles a function with one named parameter for each
-- argument to a few stores. So such functions are written as templates, and filled in for each
-- signature. By convention the parameters are named a1, a2 and so on.
local errors = require "kiln.base.errors"

---@class kiln.util.Codegen
local M = {}

--- Repeats a piece of code for each number from 1 to `count`, with that number in place of "@".
---@param count integer
---@param piece string|fun(i: integer): string? the code, or a function that gives it or nil to skip
---@param separator? string what goes between the pieces; the default is a newline
---@return string
function M.each(count, piece, separator)
  local pieces = {}
  for i = 1, count do
    local code = piece ---@type any
    if type(piece) == "function" then code = piece(i) end
    if code then pieces[#pieces + 1] = code:gsub("@", i) end
  end
  return table.concat(pieces, separator or "\n")
end

--- Replaces each "$name" in a template with `parts[name]`. The parts are not searched for names.
---@param template string
---@param parts table<string, string|number>
---@return string
function M.fill(template, parts)
  local code = template:gsub("%$([%w_]+)", function(name)
    return parts[name] or error("the template's $" .. name .. " has no part")
  end)
  return code
end

--- Fills a template and compiles it. The chunk receives whatever it needs as `...`. Each call
--- compiles afresh, since the JIT specialises a function's traces to what it has seen.
---@param name string what tracebacks call the code
---@param template string
---@param parts? table<string, string|number> as for `fill`; without them the code is taken as it is
---@return function chunk
function M.compile(name, template, parts)
  local code = parts and M.fill(template, parts) or template
  local chunk, reason = loadstring(code, "=" .. name)
  -- These are LuaJIT's words for a function that has run out of registers.
  if reason and (reason:find "too complex" or reason:find "local variables") then
    local advice = "about 120 are the most, so pass some of them in memory"
    errors.raise("limit", "the kernel has too many parameters for LuaJIT: %s", advice)
  end
  return assert(chunk, reason)
end

--- Returns the parts for a `launch` method, whose arguments come after its table of options or else
--- are listed in that table. The table must be named `launch`.
---
--- * `$parameters` names the arguments, and one more so that an extra argument is noticed.
--- * `$take_listed` is a statement that takes the arguments from `launch` if none came after it.
--- * `$is_miscounted` is true if there are too few arguments or too many.
---@param count integer how many arguments the kernel takes
---@return table<string, string> parts
function M.launch_parts(count)
  local parameters = M.each(count + 1, "a@", ", ")
  local listed = M.each(count + 1, "launch[@]", ", ")
  -- A null pointer equals nil, so these tests use `type`.
  local is_miscounted = ('type(a%d) ~= "nil"'):format(count + 1)
  if count > 0 then is_miscounted = ('type(a%d) == "nil" or %s'):format(count, is_miscounted) end
  return {
    parameters = parameters,
    take_listed = ('if type(a1) == "nil" then %s = %s end'):format(parameters, listed),
    is_miscounted = is_miscounted,
  }
end

return M
