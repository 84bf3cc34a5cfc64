-- A problem describes the arguments that candidates run on, as plain data that can be hashed and
-- sent to a trial process. It has each scalar's value, and each tensor's type, layout and position
-- in a block of memory, but not the tensors' content.
--
-- A problem's digest is part of the keys of stored timings and winners, so the fields of a
-- kiln.Problem, and of all that it holds, must not change.
local classes = require "kiln.kernel.jit.classes"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local fields = require "kiln.tune.fields"
local plain = require "kiln.base.plain"
local shapes = require "kiln.tune.shapes"
local specializations = require "kiln.kernel.jit.specializations"
local tensors = require "kiln.kernel.tensors"

local M = {}

-- A descriptor is the table that a spec's `arguments` may give for one argument.
local DESCRIPTOR_FIELDS = {
  type = "string",
  shape = "number or string or table",
  strides = "any", -- A stride may be negative.
  value = "any",
  fill = "any",
  output = "boolean",
  scratch = "boolean",
}

-- Mock tensors start here. The address is as aligned as the memory that a trial will have.
local MOCK_ADDRESS = ffi.cast("char *", 2 ^ 46)

--- One argument. A tensor has a `block`, and a scalar has none.
---@class kiln.Argument
---@field name string
---@field type? string
---@field block? integer the index of the block that the tensor lies in
---@field at? integer the offset of the tensor's first element in that block, in bytes
---@field shape? integer[]
---@field strides? integer[]
---@field declared? kiln.DeclaredLayout
---@field is_dense? boolean whether the strides are the row-major ones for the shape
---@field read_only? boolean
---@field output? boolean whether candidates only write the tensor
---@field scratch? boolean whether candidates may leave anything in the tensor
---@field number? string a numeric scalar with all its digits, as in a kiln.Assumption
---@field is_cdata? boolean whether that number is passed as an FFI number
---@field value? boolean|string a scalar that is not a number
---@field null? boolean whether the scalar is a null pointer
---@field items? kiln.Assumption[] the items of a kernel's constant that is a list

--- A stretch of memory that holds one tensor, or several that overlap. Its type and name are those
--- of the tensor that starts first.
---@alias kiln.ProblemBlock { bytes: integer, type: string, name: string }

---@class kiln.Problem
---@field arguments kiln.Argument[] in the order of their names
---@field blocks kiln.ProblemBlock[]

--- Where a tensor's elements come from: the descriptor's `fill`, or else the caller's memory.
---@alias kiln.Initializer { fill: any, tensor: kiln.Tensor? }

--- The addresses that a tensor argument covers in the caller's memory.
---@class kiln.TensorSpan
---@field argument kiln.Argument
---@field address_space string equal for tensors whose addresses can be compared
---@field address number that of the first element
---@field low number the lowest address
---@field high number one past the highest address

---@param name string
---@param descriptor table
---@return kiln.Argument
local function read_scalar(name, descriptor)
  local value = descriptor.value
  local argument = { name = name }
  if descriptor.type then
    local dtype = dtypes.get(descriptor.type)
    argument.type = dtype.name
    if not dtype.holds(value) then
      local format = "the argument '%s' is of type %s, and cannot be %s"
      errors.raise("usage", format, name, dtype.name, plain.show(value))
    end
  end
  local kind = type(value)
  local cdata_type = kind == "cdata" and dtypes.of_ctype(ctypes.describe(value))
  if cdata_type then
    argument.type = cdata_type.name
    argument.is_cdata = true
  end
  if kind == "number" or cdata_type then
    argument.number = specializations.text_of(value)
  elseif kind == "cdata" and value == nil then
    argument.null = true
  elseif kind == "boolean" or kind == "string" then
    argument.value = value
  elseif classes.is_tuple(value) then
    argument.items = specializations.of_untyped(name, value).items
  else
    errors.raise("usage", "the argument '%s' needs a type and a shape, or a value", name)
  end
  return argument
end

--- Turns a scalar argument back into the value that it was read from.
---@param argument kiln.Argument
---@return any
local function scalar_value(argument)
  if argument.null then return ffi.new "void *" end
  local value = specializations.value(argument --[[@as kiln.Assumption]])
  if argument.is_cdata then return ffi.new(dtypes.get(argument.type or "").c, value) end
  return value
end

---@param name string
---@param descriptor table
---@param scalars table<string, any> the values of the named sizes
---@return kiln.TensorSpan
---@return kiln.Tensor? tensor the caller's memory, if the descriptor has any
local function read_tensor(name, descriptor, scalars)
  local has_memory = type(descriptor.value) ~= "nil"
  if not (has_memory or descriptor.type) then
    errors.raise("usage", "the argument '%s' needs a type", name)
  end
  local declared = shapes.declared(descriptor)
  local memory = has_memory and descriptor.value or ffi.cast("void *", 0)
  local tensor = shapes.view(name, memory, descriptor.type, declared, scalars)
  local dense_strides = tensors.row_major(tensor.shape)
  local argument = {
    name = name,
    type = tensor.type,
    shape = tensor.shape,
    strides = tensor.strides,
    declared = declared,
    is_dense = table.concat(tensor.strides, " ") == table.concat(dense_strides, " "),
    read_only = tensor.read_only or nil,
    output = descriptor.output or nil,
    scratch = descriptor.scratch or nil,
  }
  -- A tensor with no memory overlaps nothing, and an OpenCL buffer is a handle and no address.
  local address_space = ""
  if not has_memory then
    address_space = name
  elseif tensor.places.opencl then
    address_space = tostring(tensor.data)
  end
  local address = tonumber(ffi.cast("uintptr_t", tensor.data))
  local low, high = tensor:extent()
  local span = {
    argument = argument,
    address_space = address_space,
    address = address,
    low = address + low,
    high = address + high,
  }
  return span, has_memory and tensor or nil
end

---@param a kiln.TensorSpan
---@param b kiln.TensorSpan
---@return boolean
local function starts_before(a, b)
  if a.address_space ~= b.address_space then return a.address_space < b.address_space end
  if a.low ~= b.low then return a.low < b.low end
  return a.argument.name < b.argument.name
end

--- Puts each tensor in a block. Tensors that overlap in the caller's memory share a block, and
--- overlap there in the same way. Blocks are numbered in the order of the arguments' names, so that
--- the problem does not depend on addresses.
---@param problem kiln.Problem
---@param spans kiln.TensorSpan[]
local function assign_blocks(problem, spans)
  table.sort(spans, starts_before)
  local merged_spans = {} -- This maps each argument to the union of the spans that overlap it.
  local merged
  for _, span in ipairs(spans) do
    if not (merged and merged.address_space == span.address_space and span.low < merged.high) then
      merged = plain.copy(span)
    end
    merged.high = math.max(merged.high, span.high)
    merged_spans[span.argument] = merged
    span.argument.at = span.address - merged.low
  end
  local indexes = {}
  for _, argument in ipairs(problem.arguments) do
    local span = merged_spans[argument]
    if span and not indexes[span] then
      local first = span.argument
      local block = { bytes = span.high - span.low, type = first.type, name = first.name }
      table.insert(problem.blocks, block)
      indexes[span] = #problem.blocks
    end
    argument.block = span and indexes[span]
  end
end

---@param descriptor table
---@return boolean
local function describes_tensor(descriptor)
  return descriptor.shape ~= nil or shapes.is_memory(descriptor.value)
end

---@param name string
---@param descriptor any
local function check_descriptor(name, descriptor)
  fields.check(("the argument '%s'"):format(name), descriptor, DESCRIPTOR_FIELDS)
end

--- Makes a descriptor of each argument. A named size that is inferred becomes an argument too.
---@param arguments table<string, any>
---@return table<string, table> descriptors
---@return table<string, any> scalars the values of the arguments that are not tensors
local function read_descriptors(arguments)
  local descriptors, scalars = {}, {}
  for name, given in pairs(arguments) do
    if type(name) ~= "string" then
      errors.raise("usage", '`arguments` is like { n = 8, x = { type = "fp32", shape = { "n" } } }')
    end
    if type(given) ~= "table" or plain.is_object(given) then given = { value = given } end
    check_descriptor(name, given)
    descriptors[name] = given
    if not describes_tensor(given) then scalars[name] = given.value end
  end
  for _, name in ipairs(plain.sorted_keys(descriptors)) do
    shapes.infer_sizes(shapes.declared(descriptors[name]), descriptors[name].value, scalars)
  end
  for name, value in pairs(scalars) do
    descriptors[name] = descriptors[name] or { value = value }
  end
  return descriptors, scalars
end

--- Reads a spec's `arguments`.
---@param arguments table<string, any> a value or a descriptor for each name
---@return kiln.Problem
---@return table<string, kiln.Initializer> initializers by the name of each tensor
function M.read(arguments)
  local problem = { arguments = {}, blocks = {} }
  local initializers, spans = {}, {}
  local descriptors, scalars = read_descriptors(arguments)
  for i, name in ipairs(plain.sorted_keys(descriptors)) do
    local descriptor = descriptors[name]
    if describes_tensor(descriptor) then
      local span, tensor = read_tensor(name, descriptor, scalars)
      table.insert(spans, span)
      initializers[name] = { fill = descriptor.fill, tensor = tensor }
      problem.arguments[i] = span.argument
    else
      problem.arguments[i] = read_scalar(name, descriptor)
    end
  end
  assign_blocks(problem, spans)
  return problem, initializers
end

--- Makes descriptors for the arguments of a real call, for `read`. The call's buffers may hold
--- zeros or the right answer already, which would verify nothing. So floats are made random, unless
--- their `fill` is "given".
---@param named table<string, any> the call's arguments, by name
---@param declared table<string, table> the descriptors that the user gave for some of them
---@return table<string, table>
function M.of_call(named, declared)
  local descriptors = {}
  for name, value in pairs(named) do
    check_descriptor(name, declared[name] or {})
    local descriptor = plain.copy(declared[name] or {})
    local element_type = shapes.is_memory(value) and (descriptor.type or tensors.new(value).type)
    local is_float = element_type and not dtypes.get(element_type).is_integer
    if descriptor.fill == "given" then
      descriptor.fill = nil
    elseif descriptor.fill == nil and is_float and not descriptor.output then
      descriptor.fill = "random"
    end
    descriptor.value = value
    descriptors[name] = descriptor
  end
  return descriptors
end

--- Makes a problem's arguments as values, by name.
---@param problem kiln.Problem
---@param memory_at fun(block: integer, at: integer, type: string): kiln.Tensor
---gives the memory from an offset in a block, as elements of a type
---@return table<string, any>
function M.arguments(problem, memory_at)
  local named = {}
  for _, argument in ipairs(problem.arguments) do
    if argument.block then
      local memory = memory_at(argument.block, argument.at, argument.type)
      local tensor = tensors.new(memory, { shape = argument.shape, strides = argument.strides })
      tensor.read_only = argument.read_only or false
      named[argument.name] = tensor
    else
      named[argument.name] = scalar_value(argument)
    end
  end
  return named
end

--- Makes arguments for kernels to be specialised on. Their tensors have no memory behind them.
---@param problem kiln.Problem
---@return table<string, any>
function M.mocks(problem)
  return M.arguments(problem, function(_, at, type)
    return tensors.new(ffi.cast("void *", MOCK_ADDRESS + at), { type = type })
  end)
end

--- Describes a problem in a line, such as "n=8 x=fp32[2,4]". Bundles find winners by this text.
---@param problem kiln.Problem
---@return string
function M.describe(problem)
  local words = {}
  for i, argument in ipairs(problem.arguments) do
    local text = argument.number or tostring(argument.value)
    if argument.shape then
      text = ("%s[%s]"):format(argument.type, table.concat(argument.shape, ","))
    end
    words[i] = argument.name .. "=" .. text
  end
  return table.concat(words, " ")
end

return M
