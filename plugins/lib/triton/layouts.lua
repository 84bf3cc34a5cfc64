-- How a Triton kernel's arguments become those of its binary: their C types, and straight-line code
-- that passes them, in which the JIT allocates nothing.
local arguments = require "kiln.plugins.lib.triton.arguments"
local kiln = require "kiln"
local types = require "kiln.plugins.lib.triton.types"

local M = {}

-- A null pointer equals nil, hence `type`.
local LAUNCH = [[
local convert, prepare = ...
return function(kernel, launch, $names)
  local parameters, options = kernel.metadata.parameters, kernel.options
  local device, global_scratch, profile_scratch = prepare(kernel, launch)
  if type(a1) == "nil" then $names = $listed end
  if $is_short or type($extra) ~= "nil" then convert.refuse_count(kernel) end
  $checks
  kernel.binary:launch(options, $values)
end]]

---@class kiln.TritonLayout
---@field types string[] in C
---@field values string[] the code for each
---@field checks string[] statements that come first
---@field trusts? boolean

---@param layout kiln.TritonLayout
---@param c_type string
---@param value string
local function add(layout, c_type, value)
  table.insert(layout.types, c_type)
  table.insert(layout.values, value)
end

--- It is a tensor map, or else all that makes one; and after either, the shape and strides.
---@param layout kiln.TritonLayout
---@param name string
---@param subject string
---@param parameter kiln.TritonParameter
---@param rounds boolean
local function add_descriptor(layout, name, subject, parameter, rounds)
  local function add_each(c_type, field)
    for i = 1, types.parse(parameter.type).rank do
      add(layout, c_type, ("%s.tensor.%s[%d]"):format(name, field, i))
    end
  end
  table.insert(layout.checks, ("convert.descriptor(%s)"):format(subject))
  if parameter.tensor_map then
    add(layout, "struct kiln_tensor_map", ("convert.map(%s, device)"):format(subject))
  else
    add(layout, "const void *", name .. ".tensor")
    add_each("int64_t", "shape")
    add_each("int64_t", "strides")
    add(layout, "bool", name .. '.padding == "nan"')
    if rounds then add(layout, "bool", name .. ".round_f32_to_tf32") end
  end
  add_each("int32_t", "shape")
  add_each("int64_t", "strides")
end

---@param layout kiln.TritonLayout
---@param name string the code for the argument
---@param index integer
---@param facts kiln.TritonMetadata
local function add_parameter(layout, name, index, facts)
  local parameter = facts.parameters[index]
  local kind, subject =
    types.parse(parameter.type), ("kernel, parameters[%d], %s"):format(index, name)
  if parameter.multiple_of > 1 and not layout.trusts then
    table.insert(layout.checks, ("convert.multiple(%s, %d)"):format(subject, parameter.multiple_of))
  end
  if kind.form == "descriptor" then
    add_descriptor(layout, name, subject, parameter, facts.rounds_descriptors)
  elseif kind.form == "pointer" then
    add(layout, (kind.read_only and "const " or "") .. kind.dtype.c .. " *", name)
  elseif kind.dtype.is_native then
    add(layout, kind.dtype.c, name)
  else
    table.insert(layout.checks, ("convert.narrow(%s)"):format(subject))
    add(layout, "uint16_t", ("convert.%s(%s)"):format(kind.dtype.name, subject))
  end
end

---@param layout kiln.TritonLayout
---@param names string[] of the arguments
---@return string
local function launch_code(layout, names)
  local last, listed = names[#names], {}
  names[#names + 1] = "a" .. #names + 1
  for i = 1, #names do
    listed[i] = ("launch[%d]"):format(i)
  end
  return (
    LAUNCH:gsub("%$([%w_]+)", {
      names = table.concat(names, ", "),
      listed = table.concat(listed, ", "),
      is_short = last and ('type(%s) == "nil"'):format(last) or "false",
      extra = names[#names],
      checks = table.concat(layout.checks, "\n"),
      values = table.concat(layout.values, ", "),
    })
  )
end

--- A later Triton may pass what this one does not, and a driver takes any bytes that it is given.
---@param facts kiln.TritonMetadata
---@param kernel kiln.Kernel
function M.check(facts, kernel)
  local sizes = {}
  for i, parameter in ipairs(kernel.parameters) do
    sizes[i] = parameter.size
  end
  local ours, theirs = table.concat(sizes, " "), table.concat(facts.sizes, " ")
  if ours == theirs then return end
  local format = "%s takes arguments of %s bytes from Triton %s, and kiln would pass %s"
  kiln.fail("load", format, facts.name, theirs, facts.triton, ours)
end

local launches = {} ---@type table<string, function> by their code

---@param facts kiln.TritonMetadata
---@param prepare function fills in `kernel.options`, and gives the device and both scratches
---@param trusts? boolean whether the caller has checked what must be multiples
---@return string signature
---@return function launch
function M.of(facts, prepare, trusts)
  local layout, names = { types = {}, values = {}, checks = {}, trusts = trusts }, {}
  for i, parameter in ipairs(facts.parameters) do
    local is_known = parameter.value ~= nil
    if not is_known then names[#names + 1] = "a" .. #names + 1 end
    add_parameter(
      layout,
      is_known and ("parameters[%d].value"):format(i) or names[#names],
      i,
      facts
    )
  end
  add(layout, "void *", "global_scratch")
  add(layout, "void *", "profile_scratch")
  local code = launch_code(layout, names)
  launches[code] = launches[code] or assert(loadstring(code, "=launch"))(arguments, prepare)
  return ("void (%s)"):format(table.concat(layout.types, ", ")), launches[code]
end

return M
