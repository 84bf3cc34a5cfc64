-- Collects what an instance takes, while its template is rendered. The template *declares* some
-- arguments and names their sizes, as in "A[M, K]"; the epilogue may use other arguments. The
-- result gives the kernel its parameters, and tells calls.lua what to check in each call.
local captures = require "kiln.kernel.jit.captures"
local classes = require "kiln.kernel.jit.classes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

local INT64 = ranges.integer(64, true)
local UINT64 = ranges.integer(64, false)

--- Two sizes that each call must give the same value.
---@class kiln.SizeEquation
---@field wanted kiln.TemplateSize
---@field actual kiln.TemplateSize the size in an argument's layout
---@field subject string what an error calls that dimension

---@class kiln.TemplateSignature
---@field name string the template's
---@field offered table<string, any> the layouts that the caller gave, whether used or not
---@field constants table<string, any> the parameters, and the sizes that are known already
---@field used table<string, kiln.TemplateLayout> the kernel's arguments, by name
---@field arguments kiln.TemplateLayout[] the kernel's arguments, in order
---@field sizes table<string, true> the name of each size, whether known or not
---@field declared table<string, true> the arguments and sizes that the template names
---@field equations kiln.SizeEquation[]
---@field written table<string, true> the arguments that the template stores to
local Signature = {}
Signature.__index = Signature

--- Returns a signature that has no arguments yet.
---@param spec kiln.InstanceSpec
---@return kiln.TemplateSignature
function M.new(spec)
  for name, value in pairs(spec.parameters) do
    if not captures.is_name(name) then
      errors.raise("usage", "%s: 'parameters' maps names to values, unlike '%s'", spec.name, name)
    elseif value ~= value then
      errors.raise("usage", "%s: the parameter '%s' is not a number", spec.name, name)
    end
  end
  return setmetatable({
    name = spec.name,
    offered = spec.arguments,
    constants = plain.copy(spec.parameters),
    used = {},
    arguments = {},
    sizes = {},
    declared = {},
    equations = {},
    written = {},
  }, Signature)
end

--- Returns the variable for an argument or a size in the kernel's code. A name that the template
--- did not declare gets a prefix, so that none of the template's own variables can hide it.
---@param name string
---@return string
function Signature:variable(name)
  return self.declared[name] and name or "given_" .. name
end

--- Returns a size's value if that is known, and otherwise its variable.
---@param size kiln.TemplateSize
---@return integer|string
function Signature:resolve(size)
  if type(size) ~= "string" then return size end
  return self.constants[size] or self:variable(size)
end

--- Registers a size, if it is a name.
---@param self kiln.TemplateSignature
---@param size? kiln.TemplateSize
local function add_size(self, size)
  if type(size) ~= "string" then return end
  local known = self.constants[size]
  if self.used[size] then
    errors.raise("usage", "'%s' names both an argument and a size", size)
  elseif known ~= nil and not ranges.is_integer(known) then
    errors.raise("usage", "the size '%s' cannot be %s", size, tostring(known))
  end
  self.sizes[size] = true
end

--- Makes one of the offered arguments the kernel's, unless it is already, and returns its layout.
---@param name string
---@return kiln.TemplateLayout
function Signature:use(name)
  if self.used[name] then return self.used[name] end
  if self.offered[name] == nil then
    errors.unknown("'arguments' has no", name, self.offered)
  elseif self.constants[name] ~= nil or self.sizes[name] then
    errors.raise("usage", "'%s' names both an argument and a parameter or size", name)
  end
  local layout = layouts.read(name, self.offered[name])
  self.used[name] = layout
  table.insert(self.arguments, layout)
  for i, size in ipairs(layout.shape or {}) do
    add_size(self, size)
    add_size(self, layout.strides and layout.strides[i])
  end
  add_size(self, layout.offset)
  return layout
end

--- Requires a dimension of an argument to have a size. That is checked now if both are known, and
--- otherwise in each call.
---@param layout kiln.TemplateLayout
---@param dimension integer counted from 1
---@param size kiln.TemplateSize
function Signature:require_size(layout, dimension, size)
  local own = layout.shape[dimension]
  local actual = self:resolve(own)
  local wanted = self:resolve(size)
  if actual == wanted then return end
  local subject = ("dimension %d of '%s'"):format(dimension, layout.name)
  if type(actual) == "number" and type(wanted) == "number" then
    local named = type(size) == "string" and size .. " = " or ""
    errors.raise("usage", "%s is %d, and must be %s%d", subject, actual, named, wanted)
  end
  table.insert(self.equations, { wanted = size, actual = own, subject = subject })
end

--- Declares the size of one dimension. A named size becomes a constant if the layout has a number.
---@param self kiln.TemplateSignature
---@param layout kiln.TemplateLayout
---@param dimension integer
---@param size kiln.TemplateSize
local function declare_size(self, layout, dimension, size)
  add_size(self, size)
  if type(size) == "string" then
    local actual = self:resolve(layout.shape[dimension])
    self.declared[size] = true
    if not self.constants[size] and type(actual) == "number" then self.constants[size] = actual end
  end
  self:require_size(layout, dimension, size)
end

--- Declares an argument.
---@param declaration any as the template writes it: "alpha", or "A[M, K]" to name its sizes
function Signature:declare(declaration)
  local name, list = tostring(declaration):match "^([%a_][%w_]*)%s*(.*)$"
  if not name or list ~= "" and not list:find "^%[[%w_, ]*%]$" then
    errors.raise("usage", 'an argument is declared as "x" or "x[M, N]", not as %s', declaration)
  end
  local layout = self:use(name)
  self.declared[name] = true
  if list == "" then return end
  local sizes = {}
  for word in list:gmatch "[%w_]+" do
    table.insert(sizes, tonumber(word) or word)
  end
  if not layout.shape or #layout.shape ~= #sizes then
    local has = layout.shape and #layout.shape .. " dimensions" or "no shape"
    errors.raise("usage", "the template takes %s, but its layout has %s", declaration, has)
  end
  for dimension, size in ipairs(sizes) do
    declare_size(self, layout, dimension, size)
  end
end

--- Returns the type that kiln.jit is told for an argument. Memory that is only read has none, so
--- that a call may pass memory that is read-only or memory that is not.
---@param self kiln.TemplateSignature
---@param layout kiln.TemplateLayout
---@return string?
local function declared_type(self, layout)
  if not layout.shape then return layouts.working_type(layout.type) end
  if self.written[layout.name] then return "*" .. layout.type end
  return nil
end

--- Makes a double of a Lua number that no integer type holds. kiln.jit would ask for the type of
--- such a constant, which a template has no way to declare.
---@param value any
---@return any
local function with_type(value)
  if type(value) ~= "number" then return value end
  local is_integer = ranges.holds(INT64, value) or ranges.holds(UINT64, value)
  if is_integer and not plain.is_negative_zero(value) then return value end
  return ffi.new("double", value)
end

--- Returns the kernel's parameters as kiln.jit takes them: the arguments with their offsets, then
--- the sizes that come with a call, and then the constants.
---@param target kiln.JitTarget
---@return table[]
function Signature:jit_parameters(target)
  local list = {}
  for _, layout in ipairs(self.arguments) do
    table.insert(list, { self:variable(layout.name), type = declared_type(self, layout) })
    if layout.offset then table.insert(list, { "offset_of_" .. layout.name, type = "i64" }) end
  end
  for _, name in ipairs(plain.sorted_keys(self.sizes)) do
    if not self.constants[name] then table.insert(list, { self:variable(name), type = "i64" }) end
  end
  for _, name in ipairs(plain.sorted_keys(self.constants)) do
    local value = self.constants[name]
    if classes.is_constant(value) then
      local kind = self.sizes[name] and "i64" or nil
      if not (kind or target.divides_truly) then value = with_type(value) end
      table.insert(list, { name, type = kind, constant = true, default = value })
    end
  end
  return list
end

return M
