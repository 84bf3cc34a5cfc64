-- Takes a call from `kernel[grid](...)` to the launch of the right variant. The code is generated
-- for each kernel, with one named parameter for each argument and no `...`, so that LuaJIT compiles
-- it to a few tests that allocate nothing.
--
-- Variants are kept in a tree with a level for each parameter. The edges are the arguments' classes
-- (see classes.lua), or for a constant its value, and each leaf has a `variant`.
--
-- By default a trace of LuaJIT's may hold 500 constants, and each call that it inlines takes two or
-- more. A GPU launch uses about 400, so a call with many arguments does not fit in one trace. The
-- lookup and the launch are therefore separate functions, each of which fits in a trace of its own.
local classes = require "kiln.kernel.jit.classes"
local codegen = require "kiln.base.codegen"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

jit.on(true, true)

local M = {}

local GRID_FIELDS = { stream = true, device = true }
local is_integer = ranges.is_integer

-- The generated code tests for nil with `type`, because a null pointer equals nil. It stores a
-- stream or a device only if that has changed, because storing nil calls C even in compiled code.
local CALL = [[
local kernel, slow, of_argument, of_constant, extents, is_same, NONE = ...
local parameters, captured = kernel.definition.parameters, kernel.definition.captures.fields
local named, type, p1, p2, p3 = {}, type, unpack(parameters)
local function find_variant(place, $all)
  local node = place.tree
  $descend
  return node.variant
end
local function run(launcher, $all)
  local grid = launcher.grid
  $check_captures
  $defaults
  if kernel.hooks.before_run then slow.before_run(kernel, { $all }) end
  local place = kernel.host or slow.locate(kernel, grid)
  local variant = find_variant(place, $all) or slow.specialize(kernel, place, { $all })
  local launch, size, x, y, z = variant.launch, grid, nil, nil, nil
  if type(grid) == "table" and type(grid[1]) == "function" and not grid[2] then size = grid[1] end
  if type(size) == "function" then
    $name_arguments
    x, y, z = extents(kernel, size(named))
    $forget_arguments
  else
    x, y, z = extents(kernel, size)
  end
  launch.grid[1], launch.grid[2], launch.grid[3] = x, y, z
  local where = type(grid) == "table" and grid or NONE
  if not rawequal(launch.stream, where.stream) then launch.stream = where.stream end
  if launch.device ~= where.device then launch.device = where.device end
  if kernel.hooks.before_launch then slow.call_hooks(kernel, "before_launch", variant, { $all }) end
  variant.run(launch, $own nil)
  if kernel.hooks.after_launch then slow.call_hooks(kernel, "after_launch", variant, { $all }) end
  return variant
end
]]

-- These test that a constant which was compiled into the kernel still has its value in the user's
-- table. In each template, codegen.each puts a position in place of "@". Only `is_same` can tell 0
-- from -0.
local CHECK_CAPTURE = [[
if captured[@].owner[captured[@].key] ~= captured[@].value then slow.check_captures(kernel) end]]
local CHECK_CAPTURED_ZERO = [[
if not is_same(captured[@].owner[captured[@].key], captured[@].value) then
  slow.check_captures(kernel)
end]]

-- This follows any template that defines `run`. Its function is what `kernel[grid]` calls, and
-- takes the arguments by position, or in one table with keywords.
local ENTRY = [[
return function(launcher, $own extra)
  local variant
  if type($first) == "table" and not getmetatable($first) or type(extra) ~= "nil" then
    variant = run(launcher, unpack(slow.bind(kernel, $own extra), 1, #parameters))
  else
    variant = run(launcher, $own nil)
  end
  return variant
end, run]]

local RUN_VARIANT = [[
local loaded, convert = ...
return function(launch, $all) loaded:launch(launch$passed) end]]

-- How each kind of argument is passed. The commonest case is inline, since LuaJIT would otherwise
-- have one more function call to compile for each argument.
local PASS = {
  memory = ', type(a@) == "table" and (a@.data or a@.handle) or convert.memory(a@)',
  number = ', type(a@) == "number" and a@ or convert.number(a@)',
  wide = ', type(a@) == "number" and a@ or convert.wide(a@)',
  complex = ", convert.complex(a@)",
  flag = ", convert.flag(a@)",
  as_given = ", a@",
}

--- Returns the statement that gives parameter "@" its default, or "" if it has no default.
---@param parameter kiln.JitParameter
---@return string
function M.defaulting(parameter)
  if type(parameter.default) == "nil" then return "" end
  return 'if type(a@) == "nil" then a@ = parameters[@].default end'
end

--- Compiles a template that defines `run`, as CALL does. The chunk returns the function that
--- `kernel[grid]` calls, and `run`.
---@param template string
---@param definition kiln.JitDefinition
---@param parts table<string, string> the code for each "$name". This function adds `$all`, a name
---for each parameter and each of the backend's keywords, and `$own`, which lacks the keywords.
---@return function chunk
function M.generate(template, definition, parts)
  -- One more name than there are parameters catches a surplus argument.
  parts.all = codegen.each(#definition.parameters + 1, "a@", ", ")
  parts.own = codegen.each(definition.count, "a@,", " ")
  parts.first = definition.count > 0 and "a1" or "extra"
  -- Each call writes grid[1] to grid[3]. LuaJIT cannot prove that `parameters` is another table, so
  -- it would load parameters[1] to parameters[3] again each time. The locals p1 to p3 avoid that.
  local code = codegen.fill(template .. ENTRY, parts):gsub("parameters%[([123])%]", "p%1")
  return codegen.compile("dispatch", code)
end

--- Returns the parts of CALL for one kernel.
---@param definition kiln.JitDefinition
---@return table<string, string>
local function call_parts(definition)
  local parameters = definition.parameters
  local captured = definition.captures.fields
  return {
    check_captures = codegen.each(#captured, function(i)
      return captured[i].value == 0 and CHECK_CAPTURED_ZERO or CHECK_CAPTURE
    end),
    defaults = codegen.each(#parameters, function(i)
      return M.defaulting(parameters[i])
    end),
    descend = codegen.each(#parameters, function(i)
      if parameters[i].constant then
        return "node = node[of_constant(parameters[@], a@)] or NONE"
      end
      return "node = node[of_argument(parameters[@], a@, place)] or NONE"
    end),
    name_arguments = codegen.each(definition.count, function(i)
      return ("named[%q] = a@"):format(parameters[i].name)
    end),
    -- The table is reused, and would keep the caller's buffers alive.
    forget_arguments = codegen.each(definition.count, function(i)
      if parameters[i].constant then return nil end
      return ("named[%q] = false"):format(parameters[i].name)
    end),
  }
end

--- Checks one of a grid's sizes, and returns it as a Lua number.
---@param kernel kiln.JitState
---@param size any
---@return number
local function extent(kernel, size)
  local number = size
  if type(size) == "cdata" and not ranges.is_complex(size) then number = tonumber(size) end
  if not is_integer(number, 0, 2 ^ 32 - 1) then
    local format = "%s: a grid is one to three whole numbers, or a function that gives them, not %s"
    errors.raise("usage", format, kernel.definition.name, tostring(size))
  end
  return number
end

--- Checks a grid's sizes, which are given one by one or in a list. A missing size is 1.
---@param kernel kiln.JitState
---@param x any
---@param y any
---@param z any
---@param fourth any an error, if it is there
---@return number x
---@return number y
---@return number z
local function extents(kernel, x, y, z, fourth)
  if type(x) == "table" then
    x, y, z, fourth = x[1], x[2], x[3], x[4]
  end
  if fourth then extent(kernel, "four") end
  return extent(kernel, x), y and extent(kernel, y) or 1, z and extent(kernel, z) or 1
end

--- Returns a call's arguments by name, as a grid function or a hook gets them.
---@param definition kiln.JitDefinition
---@param values any[] the arguments by position
---@return table<string, any>
function M.by_name(definition, values)
  local named = {}
  for i = 1, definition.count do
    named[definition.parameters[i].name] = values[i]
  end
  return named
end

--- Returns the three sizes that a call would launch over.
---@param kernel kiln.JitState
---@param grid any what the kernel is indexed with
---@param values any[] the arguments by position
---@return number[]
function M.sizes(kernel, grid, values)
  if type(grid) == "table" and type(grid[1]) == "function" and not grid[2] then grid = grid[1] end
  if type(grid) ~= "function" then return { extents(kernel, grid) } end
  return { extents(kernel, grid(M.by_name(kernel.definition, values))) }
end

--- Raises an error for a misspelt field of a grid. This runs in each call with a new table for its
--- grid, which `errors.check_fields` would make a third slower.
---@param grid any
function M.check_grid(grid)
  if type(grid) ~= "table" then return end
  for field in pairs(grid) do
    if type(field) ~= "number" and not GRID_FIELDS[field] then
      errors.unknown("a grid has no field", field, GRID_FIELDS)
    end
  end
end

--- Generates a kernel's dispatcher.
---@param kernel kiln.JitState
---@param slow table<string, function> the functions that the generated code calls: see init.lua
---@return function call what `kernel[grid]` calls
---@return function run the same, but it takes a value for each parameter and each keyword
function M.new(kernel, slow)
  local chunk = M.generate(CALL, kernel.definition, call_parts(kernel.definition))
  return chunk(kernel, slow, classes.of_argument, classes.of_constant, extents, plain.is_same, {})
end

--- Puts a variant in the tree, where any call with arguments of the same classes will find it.
---@param definition kiln.JitDefinition
---@param place kiln.JitPlace
---@param values any[] the arguments by position
---@param variant kiln.JitVariant
function M.insert(definition, place, values, variant)
  local node = place.tree ---@type table
  for i, parameter in ipairs(definition.parameters) do
    local classify = parameter.constant and classes.of_constant or classes.of_argument
    local class = classify(parameter, values[i], place)
    node[class] = node[class] or {}
    node = node[class]
  end
  node.variant = variant
end

--- Generates a variant's `run`, which launches it with the arguments that are not compiled in.
---@param parameters kiln.JitArgument[]
---@param loaded { launch: function } what the backend loaded
---@param wants_tensors? boolean whether memory is passed as it was given, and not as an address
---@return function
function M.variant_runner(parameters, loaded, wants_tensors)
  local passed = codegen.each(#parameters, function(i)
    if not parameters[i].passed then return nil end
    local kind = classes.conversion_for(parameters[i].type)
    if not kind or kind == "memory" and wants_tensors then return PASS.as_given end
    return PASS[kind]
  end, "")
  local parts = { all = codegen.each(#parameters + 1, "a@", ", "), passed = passed }
  return codegen.compile("dispatch", RUN_VARIANT, parts)(loaded, classes.convert)
end

return M
