-- Records the helpers and constants that a kernel captures, as they were when it was defined. They
-- are compiled into each variant, so a later change to the caller's tables would have no effect.
-- Each call therefore compares those tables with this record, and reports a change as an error.
local classes = require "kiln.kernel.jit.classes"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local HELPER_FIELDS = { name = true, source = true, helpers = true, constants = true }

--- Source text that kernels share, with whatever it uses in turn.
---@class kiln.JitHelper
---@field name? string what compilers' messages call the text
---@field source string
---@field helpers? (string|kiln.JitHelper)[]
---@field constants? table<string, any>

--- A field of one of the caller's tables, and the value that it must keep.
---@class kiln.CapturedField
---@field owner table
---@field key any
---@field value any
---@field subject string what an error calls the field

---@class kiln.Captures
---@field kernel string the kernel's name
---@field helpers { label: string, source: string }[] each comes after the helpers that it uses
---@field constants table<string, any>
---@field fields kiln.CapturedField[]
---@field visits table<any, "open"|"done"> by helper and by text, to find cycles and repeats

--- Says whether a value is an identifier.
---@param name any
---@return boolean
function M.is_name(name)
  return type(name) == "string" and name:find "^[%a_][%w_]*$" ~= nil
end

--- Returns `owner[key]`, and records that it must not change.
---@param self kiln.Captures
---@param owner table
---@param key any
---@param subject string
---@return any
local function capture(self, owner, key, subject)
  table.insert(self.fields, { owner = owner, key = key, value = owner[key], subject = subject })
  return owner[key]
end

---@param self kiln.Captures
---@param constants any
local function add_constants(self, constants)
  if type(constants) ~= "table" then
    errors.raise("usage", "%s: 'constants' must be a table", self.kernel)
  end
  for _, name in ipairs(plain.sorted_keys(constants)) do
    local value = constants[name]
    local earlier = self.constants[name]
    if not (M.is_name(name) and classes.is_constant(value)) then
      local format = "%s: 'constants' maps names to numbers, strings and booleans; '%s' is %s"
      errors.raise("usage", format, self.kernel, name, tostring(value))
    elseif earlier ~= nil and not plain.is_same(earlier, value) then
      local format = "%s: the constant %s is %s in one of its parts, and %s in another"
      errors.raise("usage", format, self.kernel, name, tostring(earlier), tostring(value))
    end
    self.constants[name] = capture(self, constants, name, "the constant " .. name)
  end
end

local add_uses

--- Adds a helper after all that it uses. A text is added only once, however it is reached.
---@param self kiln.Captures
---@param helper any a text, or a kiln.JitHelper
local function add_helper(self, helper)
  if self.visits[helper] == "open" then
    errors.raise("cycle", "%s: its helpers use each other", self.kernel)
  end
  if self.visits[helper] then return end
  local is_table = type(helper) == "table"
  local given = is_table and helper or { source = helper }
  errors.check_fields("a helper", given, HELPER_FIELDS)
  if type(given.source) ~= "string" then
    errors.raise("usage", "%s: a helper needs a source", self.kernel)
  end
  self.visits[helper] = "open"
  add_uses(self, given)
  capture(self, given, "helpers", "a helper's helpers")
  capture(self, given, "constants", "a helper's constants")
  self.visits[helper] = "done"
  if is_table and self.visits[given.source] then return end
  self.visits[given.source] = "done"
  local label = "helper." .. (M.is_name(given.name) and given.name or #self.helpers + 1)
  table.insert(self.helpers, { label = label, source = capture(self, given, "source", label) })
end

--- Adds the helpers and the constants that a kernel or a helper uses.
---@param self kiln.Captures
---@param user table
function add_uses(self, user)
  local helpers = user.helpers or {}
  if type(helpers) ~= "table" or #plain.sorted_keys(helpers) ~= #helpers then
    errors.raise("usage", "%s: 'helpers' must be a list", self.kernel)
  end
  for i = 1, #helpers do
    add_helper(self, capture(self, helpers, i, "a helper"))
  end
  add_constants(self, user.constants or {})
end

--- Checks and records what a kernel captures.
---@param spec kiln.JitSpec
---@return kiln.Captures
function M.record(spec)
  local self = { kernel = spec.name, helpers = {}, constants = {}, fields = {}, visits = {} }
  add_uses(self, spec)
  return self
end

--- Raises an error if any captured field has changed.
---@param self kiln.Captures
function M.check(self)
  for _, field in ipairs(self.fields) do
    if not plain.is_same(field.owner[field.key], field.value) then
      local format = "%s has changed since %s was defined: "
        .. "define the kernel again, or make it a constant parameter"
      errors.raise("usage", format, field.subject, self.kernel)
    end
  end
end

return M
