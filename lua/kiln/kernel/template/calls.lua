-- Binds an instance's sizes to a call's arguments, and checks those against their layouts.
local classes = require "kiln.kernel.jit.classes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local tensors = require "kiln.kernel.tensors"

local M = {}

---@class kiln.TemplateCall
---@field signature kiln.TemplateSignature
---@field values table<string, any> the parameters, and the sizes found so far

---@param call kiln.TemplateCall
---@param format string
---@return any never
local function refuse(call, format, ...)
  return errors.raise("usage", "%s: %s", call.signature.name, format:format(...))
end

---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@return integer?
local function value_of(call, size)
  return type(size) == "number" and size or call.values[size]
end

--- Binds a size, or checks it if it is known.
---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@param actual? integer
---@param subject string
local function agree(call, size, actual, subject)
  local wanted = value_of(call, size)
  if not wanted then
    call.values[size] = actual
  elseif actual and actual ~= wanted then
    local named = type(size) == "string" and size .. " = " or ""
    refuse(call, "%s is %d, and must be %s%d", subject, actual, named, wanted)
  end
end

---@param call kiln.TemplateCall
---@param named table<string, any>
local function take_sizes(call, named)
  for name in pairs(call.signature.sizes) do
    local given = named[name]
    local number = type(given) ~= "string" and tonumber(given) or nil
    if given ~= nil and not (number and number % 1 == 0 and math.abs(number) <= 2 ^ 53) then
      refuse(call, "the size '%s' cannot be %s", name, tostring(given))
    end
    agree(call, name, number, ("the call's '%s'"):format(name))
  end
end

---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param tensor kiln.Tensor
local function take_shape(call, layout, tensor)
  if #tensor.shape ~= #layout.shape then
    local format = "'%s' has %d dimensions, and its layout has %d"
    refuse(call, format, layout.name, #tensor.shape, #layout.shape)
  end
  for i, size in ipairs(layout.shape) do
    agree(call, size, tensor.shape[i], ("dimension %d of '%s'"):format(i, layout.name))
  end
end

---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param given any
---@return kiln.Tensor? none for a type's name, which stands for memory in `warm`
---@return boolean is_view whether it has a layout of its own, as plain memory has not
local function take_memory(call, layout, given)
  local tensor = type(given) ~= "string" and tensors.new(given) or nil
  local element = tensor and tensor.type or not tensor and (classes.family(given).dtype or {}).name
  if element and element ~= layout.type then
    refuse(call, "'%s' holds %s, and its layout has %s", layout.name, element, layout.type)
  end
  if not tensor then return nil, false end
  local is_view = element
    and tensor.shape
    and (tensor == given or #tensor.shape ~= 1 or not tensor.bounds)
  if is_view then take_shape(call, layout, tensor) end
  return element and tensor or tensors.new(tensor, { type = layout.type }), is_view or false
end

--- What nothing else has said: a view's strides, or the length of plain memory that is one row.
---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param tensor kiln.Tensor
---@param is_view boolean
local function take_defaults(call, layout, tensor, is_view)
  local is_row = tensor.shape and #layout.shape == 1 and not (layout.strides or layout.offset)
  local sizes = is_view and layout.strides or is_row and layout.shape or {}
  for i, size in ipairs(sizes) do
    local actual = sizes == layout.strides and tensor.strides[i] or tensor.shape[i]
    if not value_of(call, size) then call.values[size] = actual end
  end
end

--- Twice, since what one pair binds may be what an earlier one lacked.
---@param call kiln.TemplateCall
local function equate(call)
  for _ = 1, 2 do
    for _, pair in ipairs(call.signature.equal) do
      agree(call, pair[1], value_of(call, pair[2]), pair.subject)
      agree(call, pair[2], value_of(call, pair[1]), pair.subject)
    end
  end
end

---@param call kiln.TemplateCall
---@param size kiln.TemplateSize
---@return integer
local function need(call, size)
  return value_of(call, size)
    or refuse(call, "the size '%s' is missing: give it, or a tensor that has it", size)
end

--- A layout in numbers, with the first and last element that it reaches unless it is empty.
---@class kiln.TemplateSpan
---@field shape integer[]
---@field strides integer[]
---@field first integer
---@field last integer
---@field is_empty boolean

---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@return kiln.TemplateSpan
local function measure(call, layout)
  local span = { shape = {}, strides = {}, first = 0, last = 0, is_empty = false }
  for i, size in ipairs(layout.shape) do
    local count, stride = need(call, size), 1
    if count < 0 then refuse(call, "the size '%s' cannot be %d", size, count) end
    for _, factor in ipairs(layouts.stride_factors(layout, i)) do
      stride = stride * need(call, factor)
    end
    span.shape[i], span.strides[i], span.is_empty = count, stride, span.is_empty or count == 0
    span.first = span.first + math.min((count - 1) * stride, 0)
    span.last = span.last + math.max((count - 1) * stride, 0)
  end
  return span
end

--- Checks that memory has the elements that its layout reaches. Returns the offset of the first.
---@param call kiln.TemplateCall
---@param layout kiln.TemplateLayout
---@param tensor? kiln.Tensor
---@param is_view boolean
---@return integer
local function check_reach(call, layout, tensor, is_view)
  local span, offset = measure(call, layout), is_view and 0 or need(call, layout.offset or 0)
  if not tensor or span.is_empty then return offset end
  for i, stride in ipairs(is_view and span.strides or {}) do
    if span.shape[i] > 1 and tensor.strides[i] ~= stride then
      local format = "stride %d of '%s' is %d, and must be %d"
      refuse(call, format, i, layout.name, tensor.strides[i], stride)
    end
  end
  local count = not is_view and tensor.bounds and tensor.bounds[2] / dtypes.get(layout.type).size
  if count and (offset + span.first < 0 or offset + span.last >= count) then
    local format = "'%s' has %d elements, and its layout reaches from %d to %d"
    refuse(call, format, layout.name, count, offset + span.first, offset + span.last)
  end
  return offset
end

---@param signature kiln.TemplateSignature
---@param named table<string, any>
---@return table keywords for the kernel
---@return table values for the grid: parameters, sizes and scalars
function M.bind(signature, named)
  local call = { signature = signature, values = plain.copy(signature.constants) }
  local keywords, memories = {}, {}
  take_sizes(call, named)
  for _, layout in ipairs(signature.arguments) do
    local given = named[layout.name]
    if type(given) == "nil" then refuse(call, "the argument '%s' is missing", layout.name) end
    if layout.shape then
      local tensor, is_view = take_memory(call, layout, given)
      memories[#memories + 1] = { layout, tensor, is_view }
      given = tensor or given
    else
      call.values[layout.name] = given
    end
    keywords[signature:variable(layout.name)] = given
  end
  equate(call)
  for _, memory in ipairs(memories) do
    if memory[2] then take_defaults(call, unpack(memory, 1, 3)) end
    equate(call)
  end
  for _, memory in ipairs(memories) do
    local layout, offset = memory[1], check_reach(call, unpack(memory, 1, 3))
    if layout.offset then keywords["offset_of_" .. layout.name] = offset end
  end
  for name in pairs(signature.sizes) do
    if not signature.constants[name] then
      keywords[signature:variable(name)] = call.values[name] or 0
    end
  end
  return keywords, call.values
end

return M
