-- The layout of one of a template's arguments: its type, and where its elements are.
local captures = require "kiln.kernel.jit.captures"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"

local M = {}

local FIELDS = { type = true, shape = true, strides = true, offset = true }

---@alias kiln.TemplateSize integer|string a constant, or the name of one that comes with the call

---@class kiln.TemplateLayout
---@field name string
---@field type string
---@field shape? kiln.TemplateSize[] none for a scalar
---@field strides? kiln.TemplateSize[] none if it is dense
---@field offset? kiln.TemplateSize

---@param name string
---@param field string
---@param given any
---@return kiln.TemplateSize[]
local function read_sizes(name, field, given)
  local sizes, least = {}, field == "shape" and 0 or -2 ^ 53
  for i, size in ipairs(type(given) == "table" and given or { given }) do
    local is_whole = type(size) == "number" and size % 1 == 0 and size >= least and size <= 2 ^ 53
    if size == 0 then size = 0 end -- An integer has no -0.
    sizes[i] = (is_whole or captures.is_name(size)) and size
      or errors.raise("usage", "the %s of '%s' cannot hold %s", field, name, tostring(size))
  end
  return sizes
end

---@param name string
---@param given any a table of a layout's fields, or a tensor
---@return kiln.TemplateLayout
function M.read(name, given)
  if type(given) ~= "table" or not given.type then
    errors.raise("usage", '\'%s\' needs a layout like { type = "fp32", shape = { 8, "N" } }', name)
  elseif given.what == "tensor" and not given.shape then
    errors.raise("usage", "the tensor '%s' has no shape to take a layout from", name)
  elseif given.what ~= "tensor" then
    errors.check_fields(("the layout of '%s'"):format(name), given, FIELDS)
  end
  local layout = {
    name = name,
    type = dtypes.get(given.type).name,
    shape = given.shape and read_sizes(name, "shape", given.shape),
    strides = given.strides and read_sizes(name, "strides", given.strides),
    offset = given.offset and given.offset ~= 0 and read_sizes(name, "offset", given.offset)[1]
      or nil,
  }
  if layout.strides and #layout.strides ~= #(layout.shape or {}) then
    errors.raise("usage", "'%s' needs a shape, and one stride for each of its dimensions", name)
  end
  return layout
end

--- The sizes whose product is a dimension's stride.
---@param layout kiln.TemplateLayout
---@param dimension integer
---@return kiln.TemplateSize[]
function M.stride_factors(layout, dimension)
  return layout.strides and { layout.strides[dimension] } or { unpack(layout.shape, dimension + 1) }
end

--- The type that arithmetic on a type's numbers is done in, which every language has.
---@param name string
---@return string
function M.working_type(name)
  local dtype = dtypes.get(name)
  return dtype.size >= 4 and name or dtype.class == "float" and "fp32" or "i32"
end

return M
