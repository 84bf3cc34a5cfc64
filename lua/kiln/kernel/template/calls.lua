-- Checks a call of an instance against its arguments' layouts, and finds the value of each size.
-- A size comes from the call itself, from a tensor's shape, from another size that must equal it,
-- or last of all from a tensor's strides or an array's length.
--
-- Memory is either a *view*, such as a kiln.tensor, whose shape and strides must match the layout;
-- or it is plain memory, such as an FFI array, which the layout describes and must fit in.
local classes = require "kiln.kernel.jit.classes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local tensors = require "kiln.kernel.tensors"

local M = {}

---@class kiln.TemplateCall
---@field signature kiln.TemplateSignature
---@field values table<string, any> the parameters, the scalars, and the sizes found so far

--- A call's argument that is memory.
---@class kiln.TemplateMemory
---@field layout kiln.TemplateLayout
---@field tensor? kiln.Tensor nil for a type's name, which stands for memory in `warm`
---@field is_view boolean

--- Raises a usage error that names the template.
---@param call kiln.TemplateCall
---@param format string
---@return any never
local function reject(call, format, ...)
  return errors.raise("usage", "%s: %s", call.signature.name, format:format(...))
end

---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@return integer? value nil if it has not been found yet
local function value_of(call, size)
  return type(size) == "number" and size or call.values[size]
end

--- Gives a size a value, or checks the value if the size already has one.
---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@param actual? integer nil does nothing
---@param subject string what an error says has the value
local function bind_size(call, size, actual, subject)
  local wanted = value_of(call, size)
  if not wanted then
    call.values[size] = actual
  elseif actual and actual ~= wanted then
    local named = type(size) == "string" and size .. " = " or ""
    reject(call, "%s is %d, and must be %s%d", subject, actual, named, wanted)
  end
end

--- Binds the sizes that the call gives by name.
---@param call kiln.TemplateCall
---@param named table<string, any>
local function bind_given_sizes(call, named)
  for name in pairs(call.signature.sizes) do
    local given = named[name]
    local number = type(given) ~= "string" and tonumber(given) or nil
    if given ~= nil and not ranges.is_integer(number) then
      reject(call, "the size '%s' cannot be %s", name, tostring(given))
    end
    bind_size(call, name, number, ("the call's '%s'"):format(name))
  end
end

--- Binds a layout's shape to a view's.
---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param tensor kiln.Tensor
local function bind_shape(call, layout, tensor)
  if #tensor.shape ~= #layout.shape then
    local format = "'%s' has %d dimensions, and its layout has %d"
    reject(call, format, layout.name, #tensor.shape, #layout.shape)
  end
  for i, size in ipairs(layout.shape) do
    bind_size(call, size, tensor.shape[i], ("dimension %d of '%s'"):format(i, layout.name))
  end
end

---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param element? string the type of the argument's elements, if that is known
local function check_element(call, layout, element)
  if element and element ~= layout.type then
    reject(call, "'%s' holds %s, and its layout has %s", layout.name, element, layout.type)
  end
end

--- Checks the type of an argument that is memory, and binds its shape if it is a view.
---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param given any
---@return kiln.TemplateMemory
local function bind_memory(call, layout, given)
  if type(given) == "string" then
    local dtype = classes.family(given).dtype
    check_element(call, layout, dtype and dtype.name)
    return { layout = layout, is_view = false }
  end
  local tensor = tensors.new(given)
  check_element(call, layout, tensor.type)
  if not tensor.type then
    local typed = tensors.new(tensor, { type = layout.type })
    return { layout = layout, tensor = typed, is_view = false }
  end
  -- An array or a buffer has one dimension and known bounds, unless the user made a tensor of it.
  local is_plain = not tensor.shape or tensor ~= given and #tensor.shape == 1 and tensor.bounds
  if not is_plain then bind_shape(call, layout, tensor) end
  return { layout = layout, tensor = tensor, is_view = not is_plain }
end

--- Binds the sizes that nothing else has: a view's strides, or the length of one row of memory.
---@param call kiln.TemplateCall
---@param memory kiln.TemplateMemory
local function bind_defaults(call, memory)
  local layout = memory.layout
  local tensor = memory.tensor
  if not tensor then return end
  local sizes, actual = {}, {} ---@type any, any
  if memory.is_view and layout.strides then
    sizes, actual = layout.strides, tensor.strides
  elseif tensor.shape and #layout.shape == 1 and not (layout.strides or layout.offset) then
    sizes, actual = layout.shape, tensor.shape
  end
  for i, size in ipairs(sizes) do
    if not value_of(call, size) then call.values[size] = actual[i] end
  end
end

--- Binds or checks the sizes that must be equal. It makes two passes, since one equation may bind
--- a size that an earlier equation lacked.
---@param call kiln.TemplateCall
local function apply_equations(call)
  for _ = 1, 2 do
    for _, equation in ipairs(call.signature.equations) do
      bind_size(call, equation.wanted, value_of(call, equation.actual), equation.subject)
      bind_size(call, equation.actual, value_of(call, equation.wanted), equation.subject)
    end
  end
end

--- Returns a size's value, or raises an error if nothing has given it one.
---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@return integer
local function required_value(call, size)
  return value_of(call, size)
    or reject(call, "the size '%s' is missing: give it, or a tensor that has it", size)
end

--- A layout with a number for each size.
---@class kiln.TemplateSpan
---@field shape integer[]
---@field strides integer[]
---@field first integer the lowest element that the layout reaches, before its offset is added
---@field last integer the highest such element
---@field is_empty boolean whether it reaches none, so that `first` and `last` mean nothing

---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@return kiln.TemplateSpan
local function span_of(call, layout)
  local span = { shape = {}, strides = {}, first = 0, last = 0, is_empty = false }
  for i, size in ipairs(layout.shape) do
    local count = required_value(call, size)
    if count < 0 then reject(call, "the size '%s' cannot be %d", size, count) end
    if count == 0 then span.is_empty = true end
    local stride = 1
    for _, factor in ipairs(layouts.stride_factors(layout, i)) do
      stride = stride * required_value(call, factor)
    end
    span.shape[i] = count
    span.strides[i] = stride
    span.first = span.first + math.min((count - 1) * stride, 0)
    span.last = span.last + math.max((count - 1) * stride, 0)
  end
  return span
end

--- Checks that a view has its layout's strides. A dimension of one element may have any stride.
---@param call kiln.TemplateCall
---@param memory kiln.TemplateMemory
---@param span kiln.TemplateSpan
local function check_strides(call, memory, span)
  for i, stride in ipairs(span.strides) do
    local actual = memory.tensor.strides[i]
    if span.shape[i] > 1 and actual ~= stride then
      local format = "stride %d of '%s' is %d, and must be %d"
      reject(call, format, i, memory.layout.name, actual, stride)
    end
  end
end

--- Checks that memory has every element that its layout reaches. A bare pointer is trusted.
---@param call kiln.TemplateCall
---@param memory kiln.TemplateMemory
---@return integer offset what the kernel must add; 0 for a view, which begins at its first element
local function check_bounds(call, memory)
  local layout = memory.layout
  local tensor = memory.tensor
  local span = span_of(call, layout)
  local offset = memory.is_view and 0 or required_value(call, layout.offset or 0)
  if not tensor or span.is_empty then return offset end
  if memory.is_view then
    check_strides(call, memory, span)
  elseif tensor.bounds then
    local count = tensor.bounds[2] / dtypes.get(layout.type).size
    if offset + span.first < 0 or offset + span.last >= count then
      local format = "'%s' has %d elements, and its layout reaches from %d to %d"
      reject(call, format, layout.name, count, offset + span.first, offset + span.last)
    end
  end
  return offset
end

--- Checks a call, and returns what its kernel and its grid function are given.
---@param signature kiln.TemplateSignature
---@param named table<string, any> the call's arguments and sizes, by name
---@return table keywords the kernel's arguments, by the names of its variables
---@return table values the parameters, sizes and scalars, for the grid function
function M.bind(signature, named)
  local call = { signature = signature, values = plain.copy(signature.constants) }
  local keywords = {}
  local memories = {} ---@type kiln.TemplateMemory[]
  bind_given_sizes(call, named)
  for _, layout in ipairs(signature.arguments) do
    local given = named[layout.name]
    if type(given) == "nil" then reject(call, "the argument '%s' is missing", layout.name) end
    if layout.shape then
      local memory = bind_memory(call, layout, given)
      table.insert(memories, memory)
      given = memory.tensor or given
    else
      call.values[layout.name] = given
    end
    keywords[signature:variable(layout.name)] = given
  end
  apply_equations(call)
  for _, memory in ipairs(memories) do
    bind_defaults(call, memory)
    apply_equations(call)
  end
  for _, memory in ipairs(memories) do
    local offset = check_bounds(call, memory)
    if memory.layout.offset then keywords["offset_of_" .. memory.layout.name] = offset end
  end
  for name in pairs(signature.sizes) do
    if not signature.constants[name] then
      -- Only a view's offset can still be unknown, and the kernel does not use that size.
      keywords[signature:variable(name)] = call.values[name] or 0
    end
  end
  return keywords, call.values
end

return M
