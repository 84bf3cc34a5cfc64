-- Tells core/python/kiln/_templates.py what it needs to launch and to pickle a template's instance.
local calls = require "kiln.kernel.template.calls"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local ATTRIBUTES = { dimension = "shape", stride = "strides" }

--- Calls a function, and rewords its error for Python, which counts dimensions from 0.
---@param body function
---@return any first
---@return any second
local function in_python_terms(body, ...)
  local ok, first, second = pcall(body, ...)
  if ok then return first, second end
  if not errors.is_error(first) then error(first, 0) end
  local failure = plain.copy(first)
  failure.message = failure.message:gsub("(%l+) (%d+) of '([%w_]+)'", function(what, number, name)
    return ATTRIBUTES[what] and ("%s.%s[%d]"):format(name, ATTRIBUTES[what], number - 1)
  end)
  error(failure, 0)
end

--- Returns the layout of each argument that an instance was offered, as plain data.
---@param instance kiln.Instance
---@return table<string, table>
local function layouts_of(instance)
  local signature = instance.signature
  local layouts = {}
  for name in pairs(signature.offered) do
    -- An argument that nothing uses is never read, and only its name counts.
    layouts[name] = plain.copy(signature.used[name] or {})
    layouts[name].name = nil
  end
  return layouts
end

--- An instance, with all that Python would otherwise ask about it.
---@class kiln.PythonInstance
---@field instance kiln.Instance
---@field source string
---@field kernel kiln.JitKernel
---@field layouts table<string, table>
---@field sizes string[] the names of the sizes that a call may give

---@param template kiln.Template
---@param spec kiln.InstanceSpec
---@return kiln.PythonInstance
function M.instantiate(template, spec)
  local instance = in_python_terms(template.instantiate, template, spec)
  return {
    instance = instance,
    source = instance.source,
    kernel = instance.kernel,
    layouts = layouts_of(instance),
    sizes = plain.sorted_keys(instance.signature.sizes),
  }
end

--- A checked call. Python passes its own values for the arguments, so they are only named here.
---@class kiln.PythonBinding
---@field sizes table<string, integer> the value of each size, by its name
---@field keywords table<string, integer> the kernel's other arguments, which are sizes and offsets
---@field scalars table<string, string> the kernel's name for each argument that is a scalar
---@field memories table<string, string> the same for each argument that is memory

--- Checks a call of an instance. Unlike in Lua, a name that means nothing is an error.
---@param instance kiln.Instance
---@param named table<string, any> the arguments and sizes
---@return kiln.PythonBinding
function M.bind(instance, named)
  local signature = instance.signature
  local known = plain.copy(signature.sizes)
  for name in pairs(signature.offered) do
    known[name] = true
  end
  for name in pairs(named) do
    if not known[name] then errors.unknown(signature.name .. " has no argument", name, known) end
  end
  local keywords, values = in_python_terms(calls.bind, signature, named)
  local binding = { sizes = {}, keywords = keywords, scalars = {}, memories = {} }
  for name in pairs(signature.sizes) do
    binding.sizes[name] = values[name]
  end
  for name, layout in pairs(signature.used) do
    local variable = signature:variable(name)
    local group = layout.shape and binding.memories or binding.scalars
    group[name] = variable
    keywords[variable] = nil
  end
  return binding
end

return M
