-- Makes what each block of a problem holds at first, as a file that trials read.
local devices = require "kiln.kernel.device"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local images = require "kiln.tune.buffers"
local numbers = require "kiln.tune.numbers"
local plain = require "kiln.base.plain"

jit.on(true, true)

local M = {}

local INTEGERS = 8 -- Small, since they may be indexes or be multiplied.

--- Calls `set(index, generate(count, random))` for each element, with the last dimension fastest.
---@param argument kiln.Argument
---@param set function
---@param generate function
local function generate_all(argument, set, generate)
  local shape, strides, count = argument.shape or {}, argument.strides or {}, 0
  local random = numbers.random(plain.hash(argument.name))
  local function visit(dimension, index)
    local stride, is_last = strides[dimension] or 0, dimension >= #shape
    for i = 0, (shape[dimension] or 1) - 1 do
      if is_last then
        set(index + i * stride, generate(count + i, random))
      else
        visit(dimension + 1, index + i * stride)
      end
    end
    count = is_last and count + (shape[dimension] or 1) or count
  end
  visit(1, 0)
end

---@param argument kiln.Argument
---@param fill any
---@return function
local function generator_for(argument, fill)
  local dtype = dtypes.get(argument.type)
  local class = dtype.class
  if fill == "random" then
    return function(_, random)
      if class == "float" then return random() * 2 - 1 end
      return math.floor(random() * (class == "bool" and 2 or INTEGERS))
    end
  end
  return function(index, random)
    local value = fill
    if type(fill) == "function" then value = fill(index, random) end
    if type(value) == "boolean" then return value and 1 or 0 end
    if not dtype.holds(value) then
      local format = "the `fill` of '%s' gives %s, which %s cannot hold"
      errors.raise("usage", format, argument.name, plain.show(value), dtype.name)
    end
    return (type(value) == "number" or type(value) == "cdata") and value
      or errors.raise(
        "usage",
        "the `fill` of '%s' must be \"random\", a number or a function that gives one, not %s",
        argument.name,
        tostring(value)
      )
  end
end

--- Copies the caller's memory, wherever it is.
---@param tensor kiln.Tensor
---@param to any where its first element goes
---@param device? kiln.Device where a bare pointer points
local function copy_in(tensor, to, device)
  local from, before = tensor:extent()
  local start = ffi.cast("char *", tensor.data) + from
  local kind = not tensor.places.host and next(tensor.places)
  device = tensor.device
    or kind and devices.open(kind, tensor.index)
    or not tensor.places.host and device
    or nil
  if not device then return ffi.copy(to + from, start, before - from) end
  device:sync()
  device:buffer("char", before - from, start):read(to + from)
end

---@param argument kiln.Argument
---@param filling kiln.Filling
---@param address any of its first element
---@param device? kiln.Device
local function fill(argument, filling, address, device)
  local given = filling.fill
  if given == nil and not argument.output and filling.tensor then
    return copy_in(filling.tensor, address, device)
  end
  -- The filler that an image starts with is as unlikely an integer as any.
  if given == nil and argument.output and dtypes.get(argument.type).class ~= "float" then return end
  if given == nil then given = argument.output and 0 / 0 or "random" end
  generate_all(
    argument,
    select(2, numbers.access(argument.type, address)),
    generator_for(argument, given)
  )
end

---@param problem kiln.Problem
---@param fillings table<string, kiln.Filling>
---@param folder string
---@param device? kiln.Device where the caller's bare pointers point
function M.write(problem, fillings, folder, device)
  for index, block in ipairs(problem.blocks) do
    local image = images.new(block)
    for _, outputs_turn in ipairs { true, false } do -- Where they overlap, an input's content wins.
      for _, argument in ipairs(problem.arguments) do
        if argument.block == index and (argument.output or false) == outputs_turn then
          fill(argument, fillings[argument.name], image.start + images.GUARD + argument.at, device)
        end
      end
    end
    images.save(image, folder .. "/initial-" .. index)
  end
end

return M
