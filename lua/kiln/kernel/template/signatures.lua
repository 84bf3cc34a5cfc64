-- What an instance takes: the arguments and sizes that its template and its epilogue use.
local captures = require "kiln.kernel.jit.captures"
local classes = require "kiln.kernel.jit.classes"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.TemplateSignature
---@field name string
---@field offered table<string, any> the caller's layouts, used or not
---@field constants table<string, any> the parameters, and the sizes that are known
---@field used table<string, kiln.TemplateLayout>
---@field arguments kiln.TemplateLayout[] the same, in order
---@field sizes table<string, true> the name of each, known or not
---@field declared table<string, true> the arguments and sizes that the template names
---@field equal { [integer]: kiln.TemplateSize, subject: string }[] pairs for a call to check
---@field written table<string, true>
local Signature = {}
Signature.__index = Signature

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
    equal = {},
    written = {},
  }, Signature)
end

--- A name in the kernel's code. One that the template does not know of has a prefix, so that none
--- of the template's own variables can hide it.
---@param name string
---@return string
function Signature:variable(name)
  return self.declared[name] and name or "given_" .. name
end

--- A number if a size is known, and else its variable.
---@param size kiln.TemplateSize
---@return integer|string
function Signature:resolve(size)
  return type(size) == "string" and (self.constants[size] or self:variable(size)) or size
end

---@param self kiln.TemplateSignature
---@param size? kiln.TemplateSize
local function add_size(self, size)
  if type(size) ~= "string" then return end
  local known = self.constants[size]
  if self.used[size] then
    errors.raise("usage", "'%s' names both an argument and a size", size)
  elseif known ~= nil and (type(known) ~= "number" or known % 1 ~= 0) then
    errors.raise("usage", "the size '%s' cannot be %s", size, tostring(known))
  end
  self.sizes[size] = true
end

--- Makes one of the caller's arguments the kernel's.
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
  self.used[name], self.arguments[#self.arguments + 1] = layout, layout
  for i, size in ipairs(layout.shape or {}) do
    add_size(self, size)
    add_size(self, (layout.strides or {})[i])
  end
  add_size(self, layout.offset)
  return layout
end

--- Has a dimension of an argument be of a size: now if both are known, and else at each call.
---@param layout kiln.TemplateLayout
---@param dimension integer
---@param size kiln.TemplateSize
function Signature:require_size(layout, dimension, size)
  local own, subject =
    layout.shape[dimension], ("dimension %d of '%s'"):format(dimension, layout.name)
  local actual, wanted = self:resolve(own), self:resolve(size)
  if actual == wanted then return end
  if type(actual) == "number" and type(wanted) == "number" then
    local named = type(size) == "string" and size .. " = " or ""
    errors.raise("usage", "%s is %d, and must be %s%d", subject, actual, named, wanted)
  end
  table.insert(self.equal, { size, own, subject = subject })
end

--- Adds an argument as the template writes it: "alpha", or "A[M, K]" to name its sizes.
---@param declaration any
function Signature:declare(declaration)
  local name, list = tostring(declaration):match "^([%a_][%w_]*)%s*(.*)$"
  if not name or list ~= "" and not list:find "^%[[%w_, ]*%]$" then
    errors.raise("usage", 'an argument is declared as "x" or "x[M, N]", not as %s', declaration)
  end
  local layout, rank = self:use(name), select(2, list:gsub("[%w_]+", ""))
  self.declared[name] = true
  if list == "" then return end
  if not layout.shape or #layout.shape ~= rank then
    local has = layout.shape and #layout.shape .. " dimensions" or "no shape"
    errors.raise("usage", "the template takes %s, but its layout has %s", declaration, has)
  end
  local dimension = 0
  for word in list:gmatch "[%w_]+" do
    local size = tonumber(word) or word
    dimension = dimension + 1
    add_size(self, size)
    if size == word then
      local actual = self:resolve(layout.shape[dimension])
      self.declared[word] = true
      self.constants[word] = self.constants[word] or type(actual) == "number" and actual or nil
    end
    self:require_size(layout, dimension, size)
  end
end

--- The kernel's, as kiln.jit takes them. Memory that is only read has no declared type, so that it
--- may be read-only or not.
---@return table[]
function Signature:jit_parameters()
  local list = {}
  for _, layout in ipairs(self.arguments) do
    local kind = not layout.shape and layouts.working_type(layout.type)
      or self.written[layout.name] and "*" .. layout.type
    list[#list + 1] = { self:variable(layout.name), type = kind or nil }
    list[#list + 1] = layout.offset and { "offset_of_" .. layout.name, type = "i64" } or nil
  end
  for _, name in ipairs(plain.sorted_keys(self.sizes)) do
    list[#list + 1] = not self.constants[name] and { self:variable(name), type = "i64" } or nil
  end
  for _, name in ipairs(plain.sorted_keys(self.constants)) do
    local value, kind = self.constants[name], self.sizes[name] and "i64" or nil
    if classes.is_constant(value) then
      list[#list + 1] = { name, type = kind, constant = true, default = value }
    end
  end
  return list
end

return M
