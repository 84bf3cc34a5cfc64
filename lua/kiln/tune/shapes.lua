-- The shapes and strides that a tuning spec declares for its tensors, in which a size may be the
-- name of another argument, as in `shape = { "m", "n" }`. This file resolves such named sizes,
-- infers them from a call's tensors, and checks that a call's tensors are laid out like those that
-- the winner was verified on.
local codegen = require "kiln.base.codegen"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local tensors = require "kiln.kernel.tensors"

local M = {}

--- A shape and strides as the user wrote them. Each item is a number or an argument's name.
---@alias kiln.DeclaredLayout { shape: table?, strides: table? }

--- Tells whether a value is a tensor, a device buffer, or FFI memory other than a null pointer.
---@param value any
---@return boolean
function M.is_memory(value)
  if type(value) == "table" then return value.what == "tensor" or value.what == "buffer" end
  return type(value) == "cdata" and value ~= nil and tensors.memory_of(value) ~= nil
end

---@param value any
---@return boolean
local function is_tensor(value)
  return type(value) == "table" and value.what == "tensor"
end

---@param sizes any a list, a single size, or nil
---@return table?
local function as_list(sizes)
  if type(sizes) == "table" then return { unpack(sizes) } end
  return sizes and { sizes }
end

--- Copies the shape and strides out of an argument's descriptor, as lists.
---@param descriptor table
---@return kiln.DeclaredLayout
function M.declared(descriptor)
  return { shape = as_list(descriptor.shape), strides = as_list(descriptor.strides) }
end

---@param name string the tensor's, for an error
---@param size number|string
---@param scalars table<string, any>
---@return number
local function resolve_size(name, size, scalars)
  if type(size) == "number" then return size end
  if type(size) ~= "string" then
    local format = "the sizes of '%s' are numbers and names, and cannot be a %s"
    errors.raise("usage", format, name, errors.type_of(size))
  end
  local number = not M.is_memory(scalars[size]) and tonumber(scalars[size])
  return number
    or errors.raise("usage", "'%s' has the size %s, but no argument gives that", name, size)
end

--- Replaces each name in a shape or in strides by the value of that argument.
---@param name string the tensor's, for an error
---@param sizes table?
---@param scalars table<string, any>
---@return integer[]?
local function resolve(name, sizes, scalars)
  if not sizes then return nil end
  local numbers = {}
  for i, size in ipairs(sizes) do
    numbers[i] = resolve_size(name, size, scalars)
  end
  return numbers
end

--- Takes from a tensor's own shape and strides the named sizes that no argument gives.
---@param declared kiln.DeclaredLayout
---@param value any the argument; nothing is inferred unless it is memory of the declared rank
---@param scalars table<string, any> gets the sizes, by name
function M.infer_sizes(declared, value, scalars)
  local tensor = declared.shape and M.is_memory(value) and tensors.new(value)
  if not (tensor and tensor.shape and #tensor.shape == #declared.shape) then return end
  for field, sizes in pairs(declared) do
    for i, size in ipairs(sizes) do
      if type(size) == "string" and scalars[size] == nil then scalars[size] = tensor[field][i] end
    end
  end
end

--- Views some memory as a tensor with the declared layout. If no strides are declared, a tensor
--- that already has the declared shape keeps its own.
---@param name string the argument's, for an error
---@param memory any
---@param element_type? string
---@param declared kiln.DeclaredLayout
---@param scalars table<string, any> the values of the named sizes
---@return kiln.Tensor
function M.view(name, memory, element_type, declared, scalars)
  local tensor = tensors.new(memory)
  local shape = resolve(name, declared.shape, scalars)
  if not (shape or tensor.shape) then
    local format =
      "the size of '%s' is not known: pass a kiln.tensor, or give a shape in `arguments`"
    errors.raise("usage", format, name)
  end
  local strides = resolve(name, declared.strides, scalars)
  local wanted_shape = shape and table.concat(shape, " ")
  if not strides and tensor.shape and table.concat(tensor.shape, " ") == wanted_shape then
    strides = tensor.strides
  end
  return tensors.new(tensor, { type = element_type, shape = shape, strides = strides })
end

--- Copies a call's arguments, and adds the named sizes that only their tensors tell.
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

--- Returns a call's arguments in the form that a trial had them: with every named size, and with
--- all memory as tensors.
---@param problem kiln.Problem
---@param given table<string, any> the call's arguments, by name
---@return table<string, any>
function M.complete(problem, given)
  local named = with_sizes(problem, given)
  for _, argument in ipairs(problem.arguments) do
    local name = argument.name
    local value = named[name]
    if type(value) == "nil" then errors.raise("usage", "the argument '%s' is missing", name) end
    if argument.block and not is_tensor(value) then
      named[name] = M.view(name, value, argument.type, argument.declared, named)
    end
  end
  return named
end

--- Returns the strides that an argument must have, or nil if it must be dense whatever its shape.
---@param argument kiln.Argument
---@return table? strides numbers, and the names of sizes
function M.required_strides(argument)
  local declared = argument.declared and argument.declared.strides
  if declared or argument.is_dense then return declared end
  return argument.strides
end

--- Says how a tensor differs from the one that the winner was verified on, other than in its sizes.
---@param argument kiln.Argument
---@param tensor kiln.Tensor
---@param named table<string, any>
---@return string?
local function find_mismatch(argument, tensor, named)
  if tensor.type and tensor.type ~= argument.type then
    return ("holds %s, not %s"):format(tensor.type, argument.type)
  end
  local shape = tensor.shape
  if not shape then return nil end
  if #shape ~= #argument.shape then
    return ("has %d dimensions, not %d"):format(#shape, #argument.shape)
  end
  local declared = argument.declared or {}
  for i, size in ipairs(declared.shape or {}) do
    if type(size) == "string" and shape[i] ~= resolve_size(argument.name, size, named) then
      local format = "has the shape [%s], where %s is %s"
      return format:format(table.concat(shape, ", "), size, plain.show(named[size]))
    end
  end
  local strides = resolve(argument.name, M.required_strides(argument), named)
    or tensors.row_major(shape)
  for i, stride in ipairs(strides) do
    if shape[i] > 1 and tensor.strides[i] ~= stride then
      local format = "has the strides [%s], not [%s]"
      return format:format(table.concat(tensor.strides, ", "), table.concat(strides, ", "))
    end
  end
  return nil
end

--- Raises an error for any tensor that the winner might misread.
---@param problem kiln.Problem
---@param named table<string, any>
local function check_tensors(problem, named)
  for _, argument in ipairs(problem.arguments) do
    local value = named[argument.name]
    local mismatch = argument.block and is_tensor(value) and find_mismatch(argument, value, named)
    if mismatch then
      errors.raise("usage", "'%s' is not as it was tuned for: it %s", argument.name, mismatch)
    end
  end
end

--- Does what `complete` does, and raises an error for any tensor that the winner might misread.
---@param problem kiln.Problem
---@param given table<string, any> the call's arguments, by name
---@return table<string, any>
function M.complete_and_check(problem, given)
  local named = M.complete(problem, given)
  check_tensors(problem, named)
  return named
end

--- Generates a Lua expression that is true whenever `find_mismatch` might find something. In it,
--- `t` is the tensor and `a` is the call's arguments.
---@param argument kiln.Argument
---@return string
local function mismatch_test(argument)
  local declared = argument.declared or {}
  local strides = M.required_strides(argument)
  local rank = #argument.shape
  local function code_of(size)
    return type(size) == "string" and ("a[%q]"):format(size) or ("%d"):format(size)
  end
  local tests = { ("#t.shape ~= %d"):format(rank) }
  local dense_stride = "1"
  for i = rank, 1, -1 do
    local size = (declared.shape or {})[i]
    if type(size) == "string" then
      table.insert(tests, ("t.shape[%d] ~= (%s or t.shape[%d])"):format(i, code_of(size), i))
    end
    local expected = strides and code_of(strides[i]) or dense_stride
    table.insert(tests, ("t.shape[%d] > 1 and t.strides[%d] ~= %s"):format(i, i, expected))
    dense_stride = ("%s * t.shape[%d]"):format(dense_stride, i)
  end
  local format = "t.type and t.type ~= %q or t.shape and (%s)"
  return format:format(argument.type, table.concat(tests, " or "))
end

local CHECKER = [[
local type, is_dlpack, check_fully = type, ...
return function(a)
  local t
$checks
end]]

local CHECK_ONE_TENSOR = [[
  t = a[%q]
  if type(t) == "table" and t.what == "tensor" and (%s) or is_dlpack(t) then check_fully(a) end]]

local dlpack_types = {} ---@type table<number, boolean> by the id of a C type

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

--- Makes a fast check for calls that leave out no argument. It rejects the same tensors as
--- `complete_and_check`, but it is generated with no loop, so the JIT compiles it into its caller.
---@param problem kiln.Problem
---@return fun(given: table<string, any>)
function M.checker(problem)
  local checks = {}
  for _, argument in ipairs(problem.arguments) do
    if argument.block then
      table.insert(checks, CHECK_ONE_TENSOR:format(argument.name, mismatch_test(argument)))
    end
  end
  local function check_fully(given)
    local named = with_sizes(problem, given)
    for name, value in pairs(given) do
      if is_dlpack(value) then named[name] = tensors.new(value) end
    end
    check_tensors(problem, named)
  end
  local chunk = codegen.compile("dispatch", CHECKER, { checks = table.concat(checks, "\n") })
  return chunk(is_dlpack, check_fully)
end

return M
