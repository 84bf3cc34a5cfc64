-- Renders a template by running the chunk that compiler.lua makes of it. Each line of the output
-- remembers the template line that it came from, so that any error can name that line.
local compiler = require "kiln.kernel.template.compiler"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local lines = require "kiln.base.lines"
local plain = require "kiln.base.plain"

local M = {}

local CHUNK = "kiln_template"

-- A loop that never ends is reported at this many lines, before it uses all memory.
local OUTPUT_LINES_MAX = 1e6

--- A template's text, and where it came from.
---@class kiln.TemplateText
---@field name string
---@field source string
---@field file? string the file that the source was read from
---@field script? string the script that defined the template
---@field code string the Lua that renders the source

--- Names a line of a template for a message: by its file or its script, if that can be found.
---@param text kiln.TemplateText
---@param line integer counted from the template's first
---@return string
function M.place_of(text, line)
  local first = text.file and 1 or lines.find(text.script, text.source)
  if not first then return ("template %s:%d"):format(text.name, line) end
  return ("%s:%d"):format(text.file or text.script, first + line - 1)
end

--- Raises a usage error for a mistake in a template, in which Lua's places become the template's.
---@param text kiln.TemplateText
---@param failure any the error that compiling or running the chunk gave
---@param line? integer where it happened, if the error itself does not say
---@return any never
local function raise_at(text, failure, line)
  errors.pass_interrupt(failure)
  local own_line, message = tostring(failure):match("^" .. CHUNK .. ":(%d+): (.*)")
  message = (message or tostring(failure)):gsub("at line (%d+)%)", function(opened)
    return "at " .. M.place_of(text, tonumber(opened) --[[@as integer]]) .. ")"
  end)
  local place = M.place_of(text, tonumber(own_line or line or 1) --[[@as integer]])
  return errors.raise("usage", "%s: %s", place, message)
end

---@param text kiln.TemplateText
---@return function
local function load_chunk(text)
  local chunk, failure = loadstring(text.code, "=" .. CHUNK)
  return chunk or raise_at(text, failure)
end

--- Reads a template's source, and raises an error if its Lua has a syntax error.
---@param spec kiln.TemplateSpec
---@param script? string the file that called `kiln.template`
---@return kiln.TemplateText
function M.read(spec, script)
  local file = spec.file and files.absolute(spec.file)
  local source = file and files.read_text(file) or files.as_text(spec.source, "the source")
  source = source:gsub("\r\n", "\n")
  local code = compiler.translate(source)
  local text = { name = spec.name, source = source, file = file, script = script, code = code }
  load_chunk(text)
  return text
end

--- Writes a Lua value as code. A negative number is put in brackets, and a string is code already.
---@param dialect kiln.TemplateDialect
---@param value any
---@return string
function M.show(dialect, value)
  local kind = type(value)
  if kind == "string" then return value end
  if kind == "boolean" then return dialect.booleans[value] end
  if kind ~= "number" then
    errors.raise("usage", "expected a number, a string or a boolean, not %s", kind)
  elseif value ~= value then
    errors.raise("usage", "a value is NaN: is there a division by zero?")
  elseif math.abs(value) == math.huge then
    return ("(%s%s)"):format(value < 0 and "-" or "", dialect.infinity)
  elseif plain.is_negative_zero(value) then
    return "(-0.0)"
  end
  local is_whole = value % 1 == 0 and math.abs(value) < 2 ^ 63
  local digits = is_whole and ("%.0f"):format(value) or plain.digits(value)
  return value < 0 and "(" .. digits .. ")" or digits
end

-- `DIVISOR ^ b` is `b`, unless that is zero. compiler.lua puts it after each "/" and "%".
local DIVISOR = setmetatable({}, {
  __pow = function(_, divisor)
    if tonumber(divisor) == 0 then errors.raise("usage", "division by zero") end
    return divisor
  end,
})

--- Says whether a value is -0, or is a table that holds -0 at any depth.
---@param value any
---@param seen table<table, true> the tables that have been searched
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

--- The rendered lines that are not blank.
---@class kiln.TemplateOutput
---@field lines string[]
---@field origins integer[] the template line that each came from

--- Adds the expansion of one template line. Its later lines are indented like its first.
---@param output kiln.TemplateOutput
---@param origin integer the template line
---@param expansion string
local function add_expansion(output, origin, expansion)
  local indent ---@type string?
  for line in (expansion .. "\n"):gmatch "(.-)\n" do
    if line:find "%S" then
      table.insert(output.lines, (indent or "") .. line)
      table.insert(output.origins, origin)
    end
    indent = indent or line:match "^%s*"
  end
end

--- Joins lines, and removes the first line's indentation from every line that has it.
---@param list string[]
---@return string
local function join_without_margin(list)
  local body = "\n" .. table.concat(list, "\n")
  local margin = body:match "^\n[ \t]*"
  return body:gsub(margin, "\n"):sub(2)
end

--- Finds the line that the innermost call of a template's code has reached.
---@return integer?
local function running_line()
  for level = 1, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then return nil end
    if frame.source == "=" .. CHUNK then return frame.currentline end
  end
end

--- Renders a template. The globals that it sets last for this rendering only.
---@param text kiln.TemplateText
---@param lookup fun(name: string): any, boolean? gives the value of each global that the template
---reads, and whether that is a float even if it is whole
---@param dialect kiln.TemplateDialect
---@return string body
---@return integer[] origins the template line for each line of the body
function M.render(text, lookup, dialect)
  local values_read = {}
  local is_float = {}
  local globals = setmetatable({}, {
    __index = function(_, name)
      values_read[name], is_float[name] = lookup(name)
      return values_read[name]
    end,
  })

  -- In Lua, `-i` and `i * -4` are -0 when `i` is 0. Such a result may be an index, so it is written
  -- as the integer 0, unless the template has read a -0 from which it could have come.
  local function show(value, name)
    if plain.is_negative_zero(value) and not has_negative_zero(values_read, {}) then value = 0 end
    local code = M.show(dialect, value)
    if is_float[name] and value == values_read[name] then
      code = code:gsub("^(%(?%-?%d+)(%)?)$", "%1.0%2")
    end
    return code
  end

  local output = { lines = {}, origins = {} }
  local function add_line(origin, pieces)
    if #output.lines >= OUTPUT_LINES_MAX then
      errors.raise("usage", "this loop does not end: is there a division by zero?")
    end
    add_expansion(output, origin, table.concat(pieces))
  end

  local failed_line
  local function note_line(failure)
    failed_line = running_line()
    return failure
  end

  local chunk = setfenv(load_chunk(text), globals)
  local ok, failure = xpcall(chunk, note_line, add_line, show, DIVISOR)
  if not ok then raise_at(text, failure, failed_line) end
  return join_without_margin(output.lines), output.origins[1] and output.origins or { 1 }
end

return M
