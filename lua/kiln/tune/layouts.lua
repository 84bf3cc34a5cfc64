-- The layouts that a contest declares for its arguments, whose sizes may be other arguments' names.
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local tensors = require "kiln.kernel.tensors"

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

--- A call's arguments, and the named sizes that only their tensors tell.
---@param problem kiln.Problem
---@param given table<string, any>
---@return table<string, any>
local function with_sizes(problem, given)
  local named = plain.copy(given)
  for _, argument in ipairs(problem.arguments) do
    if argument.block then M.infer_sizes(argument.declared, given[argument.name], named) end
  end
  return named
end

--- A call's arguments as a trial had them: with every named size, and memory as tensors.
---@param problem kiln.Problem
---@param given table<string, any>
---@return table<string, any>
function M.complete(problem, given)
  local named = with_sizes(problem, given)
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

--- Raises an error for a tensor that the winner might misread.
---@param problem kiln.Problem
---@param named table<string, any>
local function refuse_misfits(problem, named)
  for _, argument in ipairs(problem.arguments) do
    local value = named[argument.name]
    local is_tensor = argument.block and type(value) == "table" and value.what == "tensor"
    local misfit = is_tensor and find_misfit(argument, value, named)
    if misfit then
      errors.raise("usage", "'%s' is not as it was tuned for: it %s", argument.name, misfit)
    end
  end
end

--- The same as `complete`, but it refuses tensors that the winner might misread.
---@param problem kiln.Problem
---@param given table<string, any>
---@return table<string, any>
function M.admit(problem, given)
  local named = M.complete(problem, given)
  refuse_misfits(problem, named)
  return named
end

--- Lua that is true if the tensor `t` may be a misfit. It reads named sizes from `a`.
---@param argument kiln.Argument
---@return string
local function misfit_code(argument)
  local declared, rank = argument.declared or {}, #argument.shape
  local function code_of(size)
    return type(size) == "string" and ("a[%q]"):format(size) or ("%d"):format(size)
  end
  local tests, dense = { ("#t.shape ~= %d"):format(rank) }, "1"
  for i = rank, 1, -1 do
    local size, stride = (declared.shape or {})[i], (declared.strides or {})[i]
    stride = stride and code_of(stride) or argument.is_dense and dense
    if type(size) == "string" then
      tests[#tests + 1] = ("t.shape[%d] ~= (%s or t.shape[%d])"):format(i, code_of(size), i)
    end
    if stride then
      tests[#tests + 1] = ("t.shape[%d] > 1 and t.strides[%d] ~= %s"):format(i, i, stride)
    end
    dense = ("%s * t.shape[%d]"):format(dense, i)
  end
  local format = "t.type and t.type ~= %q or t.shape and (%s)"
  return format:format(argument.type, table.concat(tests, " or "))
end

local CHECK_ONE = [[
  t = a[%q]
  if type(t) == "table" and t.what == "tensor" and (%s) or is_dlpack(t) then look_closely(a) end]]

local dlpack_types = {} ---@type table<number, boolean> by a C type's id

---@param value any
---@return boolean
local function is_dlpack(value)
  if type(value) ~= "cdata" or value == nil then return false end
  local id = tonumber(ffi.typeof(value)) --[[@as number]]
  if dlpack_types[id] == nil then
    local form = (tensors.memory_of(value) or {}).form
    dlpack_types[id] = form ~= nil and form ~= "array" and form ~= "pointer"
  end
  return dlpack_types[id]
end
jit.on(is_dlpack)

--- Gives a function that refuses the same tensors, for a call that lacks nothing. It has no loop,
--- so that the JIT compiles it into its caller.
---@param problem kiln.Problem
---@return fun(given: table<string, any>)
function M.checker(problem)
  local lines = { "local type, is_dlpack, look_closely = type, ... return function(a) local t" }
  for _, argument in ipairs(problem.arguments) do
    if argument.block then
      lines[#lines + 1] = CHECK_ONE:format(argument.name, misfit_code(argument))
    end
  end
  local chunk = assert(loadstring(table.concat(lines, "\n") .. "\nend", "=dispatch"))
  return chunk(is_dlpack, function(given)
    local named = with_sizes(problem, given)
    for name, value in pairs(given) do
      if is_dlpack(value) then named[name] = tensors.new(value) end
    end
    refuse_misfits(problem, named)
  end)
end

return M
