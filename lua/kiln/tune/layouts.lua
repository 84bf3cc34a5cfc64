-- The layouts that a contest declares for its arguments, whose sizes may be other arguments' names.
local errors = require "kiln.errors"
local plain = require "kiln.plain"
local tensors = require "kiln.tensors"

local M = {}

---@param value any
---@return boolean
function M.is_memory(value)
  if type(value) == "table" then return value.what == "tensor" or value.what == "buffer" end
  return type(value) == "cdata" and value ~= nil and tensors.memory_of(value) ~= nil
end

---@param list any
---@return table?
local function as_list(list)
  return type(list) == "table" and { unpack(list) } or list and { list }
end

--- A descriptor's shape and strides, as lists.
---@param given table
---@return { shape: table?, strides: table? }
function M.declared(given)
  return { shape = as_list(given.shape), strides = as_list(given.strides) }
end

---@param name string
---@param size number|string
---@param scalars table<string, any>
---@return number
local function size_of(name, size, scalars)
  if type(size) ~= "string" then return size end
  return not M.is_memory(scalars[size]) and tonumber(scalars[size])
    or errors.raise("usage", "'%s' has the size %s, but no argument gives that", name, size)
end

--- A shape or strides, with each name replaced by that argument's value.
---@param name string
---@param list table?
---@param scalars table<string, any>
---@return integer[]?
local function resolve(name, list, scalars)
  if not list then return nil end
  local numbers = {}
  for i, size in ipairs(list) do
    numbers[i] = size_of(name, size, scalars)
  end
  return numbers
end

--- Adds the named sizes that a tensor's own shape tells.
---@param declared { shape: table?, strides: table? }
---@param value any
---@param scalars table<string, any>
function M.infer_sizes(declared, value, scalars)
  local tensor = declared.shape and M.is_memory(value) and tensors.new(value)
  if not (tensor and tensor.shape and #tensor.shape == #declared.shape) then return end
  for field, list in pairs(declared) do
    for i, size in ipairs(list) do
      if type(size) == "string" and scalars[size] == nil then scalars[size] = tensor[field][i] end
    end
  end
end

--- Some memory as it is declared to be laid out. What already has that shape keeps its strides.
---@param name string
---@param value any
---@param element? string its type
---@param declared { shape: table?, strides: table? }
---@param scalars table<string, any>
---@return kiln.Tensor
function M.apply(name, value, element, declared, scalars)
  local tensor, shape = tensors.new(value), resolve(name, declared.shape, scalars)
  if not (shape or tensor.shape) then
    local format =
      "the size of '%s' is not known: pass a kiln.tensor, or give a shape in `arguments`"
    errors.raise("usage", format, name)
  end
  local strides = resolve(name, declared.strides, scalars)
  if not strides and shape and tensor.shape then
    strides = table.concat(shape, " ") == table.concat(tensor.shape, " ") and tensor.strides or nil
  end
  return tensors.new(tensor, { type = element, shape = shape, strides = strides })
end

--- A call's arguments as a trial had them: with every named size, and memory as tensors.
---@param problem kiln.Problem
---@param given table<string, any>
---@return table<string, any>
function M.complete(problem, given)
  local named = plain.copy(given)
  for _, argument in ipairs(problem.arguments) do
    if argument.block then M.infer_sizes(argument.declared, given[argument.name], named) end
  end
  for _, argument in ipairs(problem.arguments) do
    local name, value = argument.name, named[argument.name]
    if type(value) == "nil" then errors.raise("usage", "the argument '%s' is missing", name) end
    if argument.block and not (type(value) == "table" and value.what == "tensor") then
      named[name] = M.apply(name, value, argument.type, argument.declared, named)
    end
  end
  return named
end

--- How a tensor differs from what the winner was verified on, in what no size accounts for.
---@param argument kiln.Argument
---@param tensor kiln.Tensor
---@param named table<string, any>
---@return string?
local function find_misfit(argument, tensor, named)
  if tensor.type and tensor.type ~= argument.type then
    return ("holds %s, not %s"):format(tensor.type, argument.type)
  end
  local declared, shape = argument.declared or {}, tensor.shape
  if not shape then return nil end
  if #shape ~= #argument.shape then
    return ("has %d dimensions, not %d"):format(#shape, #argument.shape)
  end
  for i, size in ipairs(declared.shape or {}) do
    if type(size) == "string" and shape[i] ~= size_of(argument.name, size, named) then
      return ("has %d in dimension %d, where %s is %s"):format(shape[i], i, size, named[size])
    end
  end
  local strides = resolve(argument.name, declared.strides, named)
    or argument.is_dense and tensors.row_major(shape)
  for i, stride in ipairs(strides or {}) do
    if shape[i] > 1 and tensor.strides[i] ~= stride then
      return ("has the stride %d in dimension %d, not %d"):format(tensor.strides[i], i, stride)
    end
  end
  return nil
end

--- The same as `complete`, but it refuses tensors that the winner might misread.
---@param problem kiln.Problem
---@param given table<string, any>
---@return table<string, any>
function M.admit(problem, given)
  local named = M.complete(problem, given)
  for _, argument in ipairs(problem.arguments) do
    local misfit = argument.block and find_misfit(argument, named[argument.name], named)
    if misfit then
      errors.raise("usage", "'%s' is not as it was tuned for: it %s", argument.name, misfit)
    end
  end
  return named
end

return M
