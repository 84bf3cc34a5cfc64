-- Checks the layout that a user gives for one of a template's arguments. A layout is a type and,
-- unless the argument is a scalar, a shape, with perhaps strides and an offset in elements.
local captures = require "kiln.kernel.jit.captures"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ranges = require "kiln.base.ranges"

local M = {}

local FIELDS = { type = true, shape = true, strides = true, offset = true }

--- A size is a number that is compiled in, or the name of a number that comes with each call.
---@alias kiln.TemplateSize integer|string

---@class kiln.TemplateLayout
---@field name string the argument's
---@field type string
---@field shape? kiln.TemplateSize[] nil for a scalar
---@field strides? kiln.TemplateSize[] nil if the elements are dense, in row-major order
---@field offset? kiln.TemplateSize nil for 0

--- Checks a layout's `shape`, `strides` or `offset`, and returns it as a list.
---@param name string the argument's
---@param field string
---@param given any a size, or a list of sizes
---@return kiln.TemplateSize[]
local function read_sizes(name, field, given)
  local least = field == "shape" and 0 or nil
  local sizes = {}
  for i, size in ipairs(type(given) == "table" and given or { given }) do
    if not (ranges.is_integer(size, least) or captures.is_name(size)) then
      errors.raise("usage", "the %s of '%s' cannot hold %s", field, name, tostring(size))
    end
    sizes[i] = size == 0 and 0 or size -- An integer has no -0.
  end
  return sizes
end

--- Checks an argument's layout, and returns it in its usual form.
---@param name string the argument's
---@param given any a table of a layout's fields, or a tensor to take them from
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
  }
  if given.offset and given.offset ~= 0 then
    layout.offset = read_sizes(name, "offset", given.offset)[1]
  end
  if layout.strides and #layout.strides ~= #(layout.shape or {}) then
    errors.raise("usage", "'%s' needs a shape, and one stride for each of its dimensions", name)
  end
  return layout
end

--- Returns the sizes whose product is a dimension's stride.
---@param layout kiln.TemplateLayout
---@param dimension integer counted from 1
---@return kiln.TemplateSize[]
function M.stride_factors(layout, dimension)
  if layout.strides then return { layout.strides[dimension] } end
  return { unpack(layout.shape, dimension + 1) }
end

--- Returns the type that arithmetic on a type is done in. Not every language has the narrow types.
---@param name string a type
---@return string
function M.working_type(name)
  local dtype = dtypes.get(name)
  if dtype.size >= 4 then return name end
  return dtype.class == "float" and "fp32" or "i32"
end

return M
