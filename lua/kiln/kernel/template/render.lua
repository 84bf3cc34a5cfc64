-- Renders a template with Penlight, and keeps track of the line that each piece came from.
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local lines = require "kiln.base.lines"
local penlight = require "pl.template"
local plain = require "kiln.base.plain"

ffi.cdef [[
int kiln_template_clear(int) __asm__("feclearexcept");
int kiln_template_test(int) __asm__("fetestexcept");
]]

local M = {}

local CHUNK = "kiln_template"
local SYNTAX = { chunk_name = "=" .. CHUNK, escape = "[ \t]*%%", debug = true }
local TURNS_MAX = 1e6
local FE_DIVBYZERO = ({ x64 = 4, arm64 = 2 })[ffi.arch] or 0

-- Each line gets a mark. As a comment to Lua, it shows in both Penlight's code and its output.
local MARK, MARK_PATTERN = "--[[@%d]]", "%-%-%[%[@(%d+)%]%]"

---@class kiln.TemplateText
---@field name string
---@field source string
---@field file? string
---@field script? string that holds it, if it has no file
---@field marked string

---@param text kiln.TemplateText
---@param line integer
---@return string
function M.place_of(text, line)
  local first = text.file and 1 or lines.find(text.script, text.source)
  if not first then return ("template %s:%d"):format(text.name, line) end
  return ("%s:%d"):format(text.file or text.script, first + line - 1)
end

---@param expression string in its brackets
---@return string
local function shown(expression)
  local is_literal = plain.is_negative_zero(tonumber(expression:sub(2, -2)))
  return is_literal and "(-0.0)" or "$(kiln_show" .. expression .. ")"
end

--- Penlight would render nil as nothing, and run a loop up to 1 / 0 until memory ran out.
---@param source string
---@return string
local function mark(source)
  local marked = {}
  for line in source:gsub("%$(%b())", shown):gsub("\n?$", "\n", 1):gmatch "(.-)\n" do
    local code, tag = line:match "^[ \t]*%%(.*)", MARK:format(#marked + 1)
    marked[#marked + 1] = code and "%" .. tag .. code:gsub("%f[%w_]do%s*$", "do kiln_turn();")
      or tag .. line
  end
  return table.concat(marked, "\n") .. "\n"
end

--- For each line of marked text, the template's line.
---@param marked string
---@return integer[]
local function origins_of(marked)
  local origins = {}
  for line in (marked .. "\n"):gmatch "(.-)\n" do
    origins[#origins + 1] = tonumber(line:match(".*" .. MARK_PATTERN)) or origins[#origins] or 1
  end
  return origins
end

---@param text kiln.TemplateText
---@param failure any what Lua said, with a traceback if the template ran
---@param code string Penlight's
---@return any never
local function refuse(text, failure, code)
  errors.pass_interrupt(failure)
  local origins, said = origins_of(code), tostring(failure)
  local function place_of(line)
    return M.place_of(text, origins[tonumber(line)] or 1)
  end
  local message = said:gsub("\nstack traceback:.*", ""):gsub("^" .. CHUNK .. ":%d+: ", "")
  message = message:gsub("at line (%d+)%)", function(line)
    return "at " .. place_of(line) .. ")"
  end)
  return errors.raise("usage", "%s: %s", place_of(said:match(CHUNK .. ":(%d+):") or 1), message)
end

---@param text kiln.TemplateText
---@return table
local function compile(text)
  local compiled, failure, code = penlight.compile(text.marked, SYNTAX)
  return compiled or refuse(text, failure, code)
end

---@param spec kiln.TemplateSpec
---@param script? string
---@return kiln.TemplateText
function M.read(spec, script)
  local file = spec.file and files.absolute(spec.file)
  local source = file and files.read_text(file) or files.as_text(spec.source, "the source")
  source = source:gsub("\r\n", "\n")
  local text =
    { name = spec.name, source = source, file = file, script = script, marked = mark(source) }
  compile(text)
  return text
end

--- Since rendering began. Lua does not say, and the result may go no further than a condition.
---@return boolean
local function has_divided_by_zero()
  return ffi.C.kiln_template_test(FE_DIVBYZERO) ~= 0
end

--- A Lua value as code.
---@param dialect kiln.TemplateDialect
---@param value any
---@return string
function M.show(dialect, value)
  local kind = type(value)
  if kind == "string" then return value end
  if kind == "boolean" then return dialect.booleans[value] end
  if kind ~= "number" then
    errors.raise("usage", "expected a number, a string or a boolean, not %s", kind)
  elseif value ~= value or math.abs(value) == math.huge and has_divided_by_zero() then
    errors.raise("usage", "division by zero: a value is %s", tostring(value))
  elseif math.abs(value) == math.huge then
    return ("(%s%s)"):format(value < 0 and "-" or "", dialect.infinity)
  elseif plain.is_negative_zero(value) then
    return "(-0.0)"
  end
  local digits = value % 1 == 0 and math.abs(value) < 2 ^ 63 and ("%.0f"):format(value)
    or plain.digits(value)
  return value < 0 and "(" .. digits .. ")" or digits
end

--- Only an error that is a string gets a traceback, in which to find the template's line.
---@param action function
---@return function
local function traced(action)
  local function finish(ok, ...)
    if not ok then error(tostring((...)), 0) end
    return ...
  end
  return function(...)
    return finish(pcall(action, ...))
  end
end

---@param value any
---@param seen table<table, true>
---@return boolean
local function has_negative_zero(value, seen)
  if type(value) ~= "table" then return plain.is_negative_zero(value) end
  if seen[value] then return false end
  seen[value] = true
  for _, item in pairs(value) do
    if has_negative_zero(item, seen) then return true end
  end
  return false
end

--- In Lua, `-i` and `i * -4` are -0 when `i` is 0. Those may be indexes, so they are written as the
--- integer, unless the template has read a -0.
---@param lookup fun(name: string): any
---@param dialect kiln.TemplateDialect
---@return table
local function new_scope(lookup, dialect)
  local scope, turns, find, read = {}, 0, traced(lookup), {}
  scope.kiln_show = traced(function(value)
    local is_integer = plain.is_negative_zero(value) and not has_negative_zero(read, {})
    return M.show(dialect, is_integer and 0 or value)
  end)
  function scope.kiln_turn()
    turns = turns + 1
    if turns > TURNS_MAX then error("this loop does not end: is there a division by zero?", 0) end
  end
  return setmetatable(scope, {
    __index = function(_, name)
      local value = find(name)
      read[name] = value
      return type(value) == "function" and traced(value) or value
    end,
  })
end

--- The lines of output that are not blank, and the template's line for each. The later lines of an
--- expansion are indented like its first, and the margin of the whole is removed.
---@param output string
---@return string
---@return integer[]
local function unmark(output)
  local kept, origins, all_origins, indent, count = {}, {}, origins_of(output), "", 0
  for marked in output:gmatch "(.-)\n" do
    local line, marks = marked:gsub(MARK_PATTERN, "")
    count, indent = count + 1, marks > 0 and line:match "^%s*" or indent
    if line:find "%S" then
      kept[#kept + 1] = (marks > 0 and "" or indent) .. line
      origins[#kept] = all_origins[count]
    end
  end
  local body = "\n" .. table.concat(kept, "\n")
  return body:gsub(body:match "^\n[ \t]*", "\n"):sub(2), origins[1] and origins or { 1 }
end

---@param text kiln.TemplateText
---@param lookup fun(name: string): any
---@param dialect kiln.TemplateDialect
---@return string
---@return integer[] origins the template's line for each of its lines
function M.render(text, lookup, dialect)
  -- Compiled afresh, since Penlight keeps the globals that a template sets.
  local compiled = compile(text)
  ffi.C.kiln_template_clear(FE_DIVBYZERO)
  local output, failure, code = compiled:render(new_scope(lookup, dialect))
  if not output then refuse(text, failure, code) end
  if has_divided_by_zero() then
    errors.raise("usage", "division by zero in the template %s", text.name)
  end
  return unmark(output)
end

return M
