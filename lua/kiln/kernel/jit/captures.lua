-- A kernel's helpers and captured constants: what they were when it was defined.
local classes = require "kiln.kernel.jit.classes"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local HELPER_FIELDS = { name = true, source = true, helpers = true, constants = true }

--- Source text that kernels share.
---@class kiln.JitHelper
---@field name? string
---@field source string
---@field helpers? (string|kiln.JitHelper)[]
---@field constants? table<string, any>

--- A place in one of the caller's tables, which each call checks.
---@class kiln.Watched
---@field owner table
---@field key any
---@field value any
---@field subject string

---@class kiln.Captures
---@field kernel string
---@field helpers { label: string, source: string }[] each after those that it uses
---@field constants table<string, any>
---@field watched kiln.Watched[]
---@field states table<any, "open"|"done">

---@param name any
---@return boolean
function M.is_name(name)
  return type(name) == "string" and name:find "^[%a_][%w_]*$" ~= nil
end

---@param self kiln.Captures
---@param owner table
---@param key any
---@param subject string
---@return any
local function watch(self, owner, key, subject)
  table.insert(self.watched, { owner = owner, key = key, value = owner[key], subject = subject })
  return owner[key]
end

---@param self kiln.Captures
---@param constants any
local function add_constants(self, constants)
  if type(constants) ~= "table" then
    errors.raise("usage", "%s: 'constants' must be a table", self.kernel)
  end
  for _, name in ipairs(plain.sorted_keys(constants)) do
    local value, earlier = constants[name], self.constants[name]
    if not (M.is_name(name) and classes.is_constant(value)) then
      local format = "%s: 'constants' maps names to numbers, strings and booleans; '%s' is %s"
      errors.raise("usage", format, self.kernel, name, tostring(value))
    elseif earlier ~= nil and not plain.is_same(earlier, value) then
      local format = "%s: the constant %s is %s in one of its parts, and %s in another"
      errors.raise("usage", format, self.kernel, name, tostring(earlier), tostring(value))
    end
    self.constants[name] = watch(self, constants, name, "the constant " .. name)
  end
end

local add_parts

---@param self kiln.Captures
---@param helper any
local function add_helper(self, helper)
  if self.states[helper] == "open" then
    errors.raise("cycle", "%s: its helpers use each other", self.kernel)
  end
  if self.states[helper] then return end
  local given = type(helper) == "table" and helper or { source = helper }
  errors.check_fields("a helper", given, HELPER_FIELDS)
  if type(given.source) ~= "string" then
    errors.raise("usage", "%s: a helper needs a source", self.kernel)
  end
  self.states[helper] = "open"
  add_parts(self, given, true)
  self.states[helper] = "done"
  if self.states[given.source] and given == helper then return end
  local label = "helper." .. (M.is_name(given.name) and given.name or #self.helpers + 1)
  self.states[given.source] = "done"
  table.insert(self.helpers, { label = label, source = watch(self, given, "source", label) })
end

---@param self kiln.Captures
---@param owner table
---@param is_helper boolean
function add_parts(self, owner, is_helper)
  local helpers = owner.helpers or {}
  if type(helpers) ~= "table" or #plain.sorted_keys(helpers) ~= #helpers then
    errors.raise("usage", "%s: 'helpers' must be a list", self.kernel)
  end
  for i = 1, #helpers do
    add_helper(self, watch(self, helpers, i, "a helper"))
  end
  add_constants(self, owner.constants or {})
  for _, field in ipairs(is_helper and { "helpers", "constants" } or {}) do
    watch(self, owner, field, "a helper's " .. field)
  end
end

---@param spec kiln.JitSpec
---@return kiln.Captures
function M.take(spec)
  local self = { kernel = spec.name, helpers = {}, constants = {}, watched = {}, states = {} }
  add_parts(self, spec, false)
  return self
end

--- Raises an error if anything is not as it was.
---@param self kiln.Captures
function M.check(self)
  for _, each in ipairs(self.watched) do
    if not plain.is_same(each.owner[each.key], each.value) then
      local remedy = "define the kernel again, or make it a constant parameter"
      errors.raise(
        "usage",
        "%s has changed since %s was defined: %s",
        each.subject,
        self.kernel,
        remedy
      )
    end
  end
end

return M
