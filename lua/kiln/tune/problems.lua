-- A problem: the arguments that candidates are tried on, as plain data.
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local fields = require "kiln.tune.fields"
local layouts = require "kiln.tune.layouts"
local plain = require "kiln.base.plain"
local specializations = require "kiln.kernel.jit.specializations"
local tensors = require "kiln.kernel.tensors"

local M = {}

local DESCRIPTOR = {
  type = "string",
  shape = "number or string or table",
  strides = "any", -- which may be below 0
  value = "any",
  fill = "any",
  output = "boolean",
  scratch = "boolean",
}
local BYTES = ffi.typeof "char *"
local MOCK_ADDRESS = ffi.cast(BYTES, 2 ^ 46)

--- A tensor has a `block`; the rest is for a scalar.
---@class kiln.Argument
---@field name string
---@field type? string
---@field block? integer which memory it lies in. Tensors that overlap share one.
---@field at? integer where its first element is in that, in bytes
---@field shape? integer[]
---@field strides? integer[]
---@field declared? { shape: table?, strides: table? } the same as written, with sizes' names
---@field is_dense? boolean whether the strides follow from the shape
---@field read_only? boolean
---@field output? boolean
---@field scratch? boolean
---@field number? string as in a kiln.Assumption
---@field is_cdata? boolean
---@field value? boolean|string
---@field null? boolean

---@class kiln.Problem
---@field arguments kiln.Argument[] by name
---@field blocks { bytes: integer, type: string, name: string }[]

--- Where a tensor's elements come from: a generator, or else the caller's memory.
---@alias kiln.Filling { fill: any, tensor: kiln.Tensor? }

---@param name string
---@param given table
---@return kiln.Argument
local function scalar_of(name, given)
  local value, argument =
    given.value, { name = name, type = given.type and dtypes.get(given.type).name }
  local kind = type(value)
  local dtype = kind == "cdata" and dtypes.find(dtypes.c_type(value))
  if argument.type and not dtypes.get(argument.type).holds(value) then
    local format = "the argument '%s' is of type %s, and cannot be %s"
    errors.raise("usage", format, name, argument.type, plain.show(value))
  elseif kind == "number" or dtype then
    local is_wide = tostring(value):find "LL$"
    argument.number = is_wide and tostring(value) or plain.digits(tonumber(value) or 0)
    argument.type, argument.is_cdata = dtype and dtype.name or argument.type, dtype and true or nil
  elseif kind == "cdata" and value == nil then
    argument.null = true
  elseif kind == "boolean" or kind == "string" then
    argument.value = value
  else
    errors.raise("usage", "the argument '%s' needs a type and a shape, or a value", name)
  end
  return argument
end

---@param argument kiln.Argument
---@return any
local function value_of(argument)
  if argument.null then return ffi.new "void *" end
  local value = specializations.value(argument --[[@as kiln.Assumption]])
  return argument.is_cdata and ffi.new(dtypes.get(argument.type or "").c, value) or value
end

--- Tensors that overlap in the caller's memory overlap in the same way in a block.
---@param problem kiln.Problem
---@param spans { argument: kiln.Argument, home: any, from: number, at: number, before: number }[]
local function assign_blocks(problem, spans)
  table.sort(spans, function(a, b)
    if a.home ~= b.home then return a.home < b.home end
    return a.from < b.from or a.from == b.from and a.argument.name < b.argument.name
  end)
  local open, by_name = nil, {}
  for _, span in ipairs(spans) do
    local argument = span.argument
    if not (open and open.home == span.home and span.from < open.before) then
      open = { home = span.home, from = span.from, before = span.from, argument = argument }
    end
    open.before, argument.at = math.max(open.before, span.before), span.at - open.from
    by_name[argument.name] = open
  end
  for _, argument in ipairs(problem.arguments) do
    local block = by_name[argument.name]
    if block and not block.index then
      block.index = #problem.blocks + 1
      local first, bytes = block.argument, block.before - block.from
      problem.blocks[block.index] = { bytes = bytes, type = first.type, name = first.name }
    end
    argument.block = block and block.index
  end
end

---@param name string
---@param given table
---@param scalars table<string, any>
---@return table span
---@return kiln.Tensor? the caller's
local function span_of(name, given, scalars)
  local is_given = type(given.value) ~= "nil"
  if not (is_given or given.type) then
    errors.raise("usage", "the argument '%s' needs a type", name)
  end
  local declared, memory =
    layouts.declared(given), is_given and given.value or ffi.cast("void *", 0)
  local tensor = layouts.apply(name, memory, given.type, declared, scalars)
  local argument = {
    name = name,
    type = tensor.type,
    shape = tensor.shape,
    strides = tensor.strides,
    declared = declared,
    is_dense = table.concat(tensor.strides, " ")
      == table.concat(tensors.row_major(tensor.shape), " "),
    read_only = tensor.read_only or nil,
    output = given.output or nil,
    scratch = given.scratch or nil,
  }
  local address, from, before = tonumber(ffi.cast("uintptr_t", tensor.data)), tensor:extent()
  local home = not is_given and name or tensor.places.opencl and tostring(tensor.data) or ""
  local span = { argument = argument, home = home, at = address }
  span.from, span.before = address + from, address + before
  return span, is_given and tensor or nil
end

--- Each argument as a descriptor, and the scalars among them, named sizes included.
---@param arguments table<string, any>
---@return table<string, table>
---@return table<string, any>
local function descriptors_of(arguments)
  local descriptors, scalars = {}, {}
  for name, given in pairs(arguments) do
    if type(name) ~= "string" then
      errors.raise("usage", '`arguments` is like { n = 8, x = { type = "fp32", shape = { "n" } } }')
    end
    if type(given) ~= "table" or plain.is_object(given) then given = { value = given } end
    fields.check(("the argument '%s'"):format(name), given, DESCRIPTOR)
    descriptors[name] = given
    if not (given.shape or layouts.is_memory(given.value)) then scalars[name] = given.value end
  end
  for _, name in ipairs(plain.sorted_keys(descriptors)) do
    layouts.infer_sizes(layouts.declared(descriptors[name]), descriptors[name].value, scalars)
  end
  for name, value in pairs(scalars) do
    descriptors[name] = descriptors[name] or { value = value }
  end
  return descriptors, scalars
end

--- The problem that some descriptors and values describe, and how each tensor is filled.
---@param arguments table<string, any>
---@return kiln.Problem
---@return table<string, kiln.Filling>
function M.read(arguments)
  local problem, fillings, spans = { arguments = {}, blocks = {} }, {}, {}
  local descriptors, scalars = descriptors_of(arguments)
  for i, name in ipairs(plain.sorted_keys(descriptors)) do
    local given = descriptors[name]
    if given.shape or layouts.is_memory(given.value) then
      local span, tensor = span_of(name, given, scalars)
      spans[#spans + 1], fillings[name] = span, { fill = given.fill, tensor = tensor }
      problem.arguments[i] = span.argument
    else
      problem.arguments[i] = scalar_of(name, given)
    end
  end
  assign_blocks(problem, spans)
  return problem, fillings
end

--- Descriptors for a call's arguments. What its buffers hold may be zeros, or the right answer
--- already, so floats are random unless their `fill` is "given".
---@param named table<string, any>
---@param declared table<string, table> what the caller says of some
---@return table<string, table>
function M.of_call(named, declared)
  local descriptors = {}
  for name, value in pairs(named) do
    fields.check(("the argument '%s'"):format(name), declared[name] or {}, DESCRIPTOR)
    local given = plain.copy(declared[name] or {})
    local element = layouts.is_memory(value) and (given.type or tensors.new(value).type)
    local is_float = element and dtypes.get(element).class == "float"
    if given.fill == "given" then
      given.fill = nil
    elseif given.fill == nil and is_float and not given.output then
      given.fill = "random"
    end
    given.value, descriptors[name] = value, given
  end
  return descriptors
end

--- The arguments by name, with their tensors in the memory that `block_at` gives.
---@param problem kiln.Problem
---@param block_at fun(index: integer, at: integer, type: string): kiln.Tensor
---@return table<string, any>
function M.arguments(problem, block_at)
  local named = {}
  for _, argument in ipairs(problem.arguments) do
    if argument.block then
      local layout = { shape = argument.shape, strides = argument.strides }
      local tensor = tensors.new(block_at(argument.block, argument.at, argument.type), layout)
      tensor.read_only, named[argument.name] = argument.read_only or false, tensor
    else
      named[argument.name] = value_of(argument)
    end
  end
  return named
end

--- The arguments by name, as they will be specialised on. Their memory does not exist.
---@param problem kiln.Problem
---@return table<string, any>
function M.mocks(problem)
  return M.arguments(problem, function(_, at, type)
    return tensors.new(ffi.cast("void *", MOCK_ADDRESS + at), { type = type })
  end)
end

--- For people: "n=8 x=fp32[2,4]".
---@param problem kiln.Problem
---@return string
function M.describe(problem)
  local words = {}
  for i, argument in ipairs(problem.arguments) do
    local shape = argument.shape
      and ("%s[%s]"):format(argument.type, table.concat(argument.shape, ","))
    words[i] = argument.name .. "=" .. (shape or argument.number or tostring(argument.value))
  end
  return table.concat(words, " ")
end

return M
