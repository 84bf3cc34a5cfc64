-- Makes the initial content of a problem's memory, and writes each block to a file that the trial
-- processes map. A tensor's elements are random, come from its `fill`, or are copied from the
-- caller's memory.
local buffers = require "kiln.tune.buffers"
local callbacks = require "kiln.tune.callbacks"
local devices = require "kiln.kernel.device"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local numbers = require "kiln.tune.numbers"
local plain = require "kiln.base.plain"

jit.on(true, true)

local M = {}

local COMPLEX = ffi.typeof "complex double"

-- Random integers stay below this, because a kernel may use them as indexes or multiply them.
local RANDOM_INTEGER_LIMIT = 8
local NAN = 0 / 0
local CALLBACK_CHUNK = 2 ^ 14 -- A callback is asked for this many elements at once.

--- Returns the value of the element with an index, counted from 0 in row-major order.
---@alias kiln.ElementGenerator fun(index: integer, random: fun(): number): any

--- Sets every element of a tensor. The random numbers depend only on the argument's name.
---@param argument kiln.Argument
---@param set fun(offset: integer, value: any)
---@param generate kiln.ElementGenerator
local function generate_all(argument, set, generate)
  local shape = argument.shape or {}
  local strides = argument.strides or {}
  local random = numbers.random(plain.hash(argument.name))
  local count = 0
  local function visit(dimension, offset)
    local length = shape[dimension] or 1
    local stride = strides[dimension] or 0
    if dimension < #shape then
      for i = 0, length - 1 do
        visit(dimension + 1, offset + i * stride)
      end
      return
    end
    for i = 0, length - 1 do
      set(offset + i * stride, generate(count + i, random))
    end
    count = count + length
  end
  visit(1, 0)
end

---@param class string the class of the element type
---@return kiln.ElementGenerator
local function random_generator(class)
  local limit = class == "bool" and 2 or RANDOM_INTEGER_LIMIT
  return function(_, random)
    if class == "float" then return random() * 2 - 1 end
    if class == "complex" then return COMPLEX(random() * 2 - 1, random() * 2 - 1) end
    return math.floor(random() * limit)
  end
end

--- Makes a generator of a `fill` that is a callback. It must be asked for the elements in order.
---@param argument kiln.Argument
---@param callback function
---@return kiln.ElementGenerator
local function callback_generator(argument, callback)
  local count = 1
  for _, size in ipairs(argument.shape or {}) do
    count = count * size
  end
  local values = {}
  return function(index)
    local offset = index % CALLBACK_CHUNK
    if offset == 0 then values = callback(index, math.min(CALLBACK_CHUNK, count - index)) end
    return values[offset + 1]
  end
end

---@param argument kiln.Argument
---@param fill any "random", a value, or a function like a kiln.ElementGenerator
---@return kiln.ElementGenerator
local function generator_for(argument, fill)
  local dtype = dtypes.get(argument.type)
  if fill == "random" then return random_generator(dtype.class) end
  if callbacks.is_callback(fill) then fill = callback_generator(argument, fill) end
  return function(index, random)
    local value = fill
    if type(fill) == "function" then value = fill(index, random) end
    if type(value) == "boolean" then return value and 1 or 0 end
    if not dtype.holds(value) then
      local format = "the `fill` of '%s' gives %s, which %s cannot hold"
      errors.raise("usage", format, argument.name, plain.show(value), dtype.name)
    end
    if type(value) ~= "number" and type(value) ~= "cdata" then
      local format =
        "the `fill` of '%s' must be \"random\", a number or a function that gives one, not %s"
      errors.raise("usage", format, argument.name, tostring(value))
    end
    return value
  end
end

---@param tensor kiln.Tensor
---@param pointers_on? kiln.Device where a bare pointer points
---@return kiln.Device? device nil if the tensor is in the host's memory
local function device_of(tensor, pointers_on)
  if tensor.device then return tensor.device end
  if tensor.places.host then return nil end
  local kind = next(tensor.places)
  if kind then return devices.open(kind, tensor.index) end
  return pointers_on
end

--- Copies the caller's memory to the host, wherever it is.
---@param tensor kiln.Tensor
---@param address any where its first element goes
---@param pointers_on? kiln.Device
local function copy_to_host(tensor, address, pointers_on)
  local low, high = tensor:extent()
  local start = ffi.cast("char *", tensor.data) + low
  local device = device_of(tensor, pointers_on)
  if not device then return ffi.copy(address + low, start, high - low) end
  device:sync()
  device:buffer("char", high - low, start):read(address + low)
end

---@param argument kiln.Argument
---@param initializer kiln.Initializer
---@param address any where its first element goes
---@param pointers_on? kiln.Device
local function initialize(argument, initializer, address, pointers_on)
  local fill = initializer.fill
  if fill == nil and argument.output then
    -- An integer has no NaN, but the filler that a buffer starts with is as unlikely as any value.
    if dtypes.get(argument.type).is_integer then return end
    fill = NAN
  elseif fill == nil and initializer.tensor then
    return copy_to_host(initializer.tensor, address, pointers_on)
  elseif fill == nil then
    fill = "random"
  end
  local _, set = numbers.access(argument.type, address)
  generate_all(argument, set, generator_for(argument, fill))
end

--- Writes the file initial-N for each block N of a problem.
---@param problem kiln.Problem
---@param initializers table<string, kiln.Initializer> by the name of each tensor
---@param folder string
---@param pointers_on? kiln.Device where the caller's bare pointers point
function M.write(problem, initializers, folder, pointers_on)
  for index, block in ipairs(problem.blocks) do
    local buffer = buffers.new(block)
    -- Outputs go first, so that an input keeps its content where the two overlap.
    for _, is_output in ipairs { true, false } do
      for _, argument in ipairs(problem.arguments) do
        if argument.block == index and (argument.output or false) == is_output then
          local address = buffer.start + buffers.RED_ZONE + argument.at
          initialize(argument, initializers[argument.name], address, pointers_on)
        end
      end
    end
    buffers.save(buffer, folder .. "/initial-" .. index)
  end
end

return M
