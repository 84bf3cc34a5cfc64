-- The path of a call, from `kernel[grid](...)` to a launch. It is generated for each kernel, as
-- straight-line code with no `...`, which the JIT compiles to a few tests and allocates nothing in.
local classes = require "kiln.kernel.jit.classes"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

jit.on(true, true)
-- By default the JIT gives up on a call of a dozen arguments. These only raise its limits.
require("jit.opt").start("maxirconst=2000", "maxsnap=2000", "maxrecord=8000")

local M = {}

local GRID_FIELDS = { stream = true, device = true }

-- Variants stand in a tree, with a level for each parameter. A null pointer equals nil, hence
-- `type`. Storing nil in a table calls C even in compiled code, so it is done only if it must be.
local CALL = [[
local kernel, slow, of_argument, of_constant, extents, is_same, NONE = ...
local parameters, watched = kernel.definition.parameters, kernel.definition.captures.watched
local named, type, p1, p2, p3 = {}, type, unpack(parameters)
local function run(launcher, $all)
  local grid = launcher.grid
  $watch
  $defaults
  if kernel.hooks.before_run then slow.before_run(kernel, { $all }) end
  local place = kernel.host or slow.locate(kernel, grid)
  local node = place.tree
  $classify
  local variant = node.variant or slow.specialize(kernel, place, { $all })
  local launch, size, x, y, z = variant.launch, grid, nil, nil, nil
  if type(grid) == "table" and type(grid[1]) == "function" and not grid[2] then size = grid[1] end
  if type(size) == "function" then
    $name
    x, y, z = extents(kernel, size(named))
    $forget
  else
    x, y, z = extents(kernel, size)
  end
  launch.grid[1], launch.grid[2], launch.grid[3] = x, y, z
  local where = type(grid) == "table" and grid or NONE
  if not rawequal(launch.stream, where.stream) then launch.stream = where.stream end
  if launch.device ~= where.device then launch.device = where.device end
  if kernel.hooks.before_launch then slow.tell(kernel, "before_launch", variant, { $all }) end
  variant.run(launch, $own nil)
  if kernel.hooks.after_launch then slow.tell(kernel, "after_launch", variant, { $all }) end
  return variant
end
]]

local WATCH = "if watched[@].owner[watched[@].key] ~= watched[@].value then slow.check(kernel) end"
local WATCH_ZERO =
  "if not is_same(watched[@].owner[watched[@].key], watched[@].value) then slow.check(kernel) end"

-- Ends any text that defines `run`.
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

--- A line for each of some numbers, with that number for each "@".
---@param count integer
---@param pattern string|fun(i: integer): string
---@param separator? string
---@return string
function M.each(count, pattern, separator)
  local list = {}
  for i = 1, count do
    list[i] = (type(pattern) == "string" and pattern or pattern(i)):gsub("@", i)
  end
  return table.concat(list, separator or "\n")
end

--- The line that gives a parameter its default, if it has one.
---@param parameter kiln.JitParameter
---@return string
function M.defaulting(parameter)
  local line = 'if type(a@) == "nil" then a@ = parameters[@].default end'
  return type(parameter.default) ~= "nil" and line or ""
end

--- Compiles the text of a `run`, as a chunk that gives what `kernel[grid]` calls, and `run`.
---@param text string
---@param definition kiln.JitDefinition
---@param parts table<string, string> for its "$name"s
---@return function
function M.generate(text, definition, parts)
  parts.all = M.each(#definition.parameters + 1, "a@", ", ")
  parts.own = M.each(definition.count, "a@,", " ")
  parts.first = definition.count > 0 and "a1" or "extra"
  -- The JIT cannot tell that storing the grid leaves another list's first three items alone.
  local code = (text .. ENTRY):gsub("%$(%l+)", parts):gsub("parameters%[([123])%]", "p%1")
  return assert(loadstring(code, "=dispatch"))
end

---@param definition kiln.JitDefinition
---@return table<string, string>
local function parts_of(definition)
  local parameters, own, each = definition.parameters, definition.count, M.each
  return {
    watch = each(#definition.captures.watched, function(i)
      return definition.captures.watched[i].value == 0 and WATCH_ZERO or WATCH
    end),
    defaults = each(#parameters, function(i)
      return M.defaulting(parameters[i])
    end),
    classify = each(#parameters, function(i)
      return parameters[i].constant and "node = node[of_constant(parameters[@], a@)] or NONE"
        or "node = node[of_argument(parameters[@], a@, place)] or NONE"
    end),
    name = each(own, function(i)
      return ("named[%q] = a@"):format(parameters[i].name)
    end),
    forget = each(own, function(i) -- It would keep the caller's buffers alive.
      return parameters[i].constant and "" or ("named[%q] = false"):format(parameters[i].name)
    end),
  }
end

---@param kernel kiln.JitState
---@param size any
---@return number
local function extent(kernel, size)
  local number = size
  if type(size) == "cdata" then number = tonumber(size) end
  if type(number) ~= "number" or not (number >= 0 and number < 2 ^ 32 and number % 1 == 0) then
    local format = "%s: a grid is one to three whole numbers, or a function that gives them, not %s"
    errors.raise("usage", format, kernel.definition.name, tostring(size))
  end
  return number
end

---@param kernel kiln.JitState
---@param x any
---@param y any
---@param z any
---@param w any
---@return number
---@return number
---@return number
local function extents(kernel, x, y, z, w)
  if type(x) == "table" then
    x, y, z, w = x[1], x[2], x[3], x[4]
  end
  if w then extent(kernel, "four") end
  return extent(kernel, x), y and extent(kernel, y) or 1, z and extent(kernel, z) or 1
end

---@param definition kiln.JitDefinition
---@param values any[]
---@return table<string, any>
function M.by_name(definition, values)
  local named = {}
  for i = 1, definition.count do
    named[definition.parameters[i].name] = values[i]
  end
  return named
end

--- The three numbers that a call with this grid and these values would launch over.
---@param kernel kiln.JitState
---@param grid any
---@param values any[]
---@return number[]
function M.sizes(kernel, grid, values)
  if type(grid) == "table" and type(grid[1]) == "function" and not grid[2] then grid = grid[1] end
  if type(grid) ~= "function" then return { extents(kernel, grid) } end
  return { extents(kernel, grid(M.by_name(kernel.definition, values))) }
end

--- Raises an error for a misspelt field of a grid.
---@param grid any
function M.check_grid(grid)
  for field in pairs(type(grid) == "table" and grid or GRID_FIELDS) do
    if type(field) ~= "number" and not GRID_FIELDS[field] then
      errors.unknown("a grid has no field", field, GRID_FIELDS)
    end
  end
end

--- The function that `kernel[grid]` calls, and the same for a value of each parameter and keyword.
---@param kernel kiln.JitState
---@param slow table<string, function> what is done only now and then
---@return function
---@return function
function M.caller(kernel, slow)
  local chunk = M.generate(CALL, kernel.definition, parts_of(kernel.definition))
  return chunk(kernel, slow, classes.of_argument, classes.of_constant, extents, plain.is_same, {})
end

--- Files a variant where a call with these values will find it.
---@param definition kiln.JitDefinition
---@param place kiln.JitPlace
---@param values any[]
---@param variant kiln.JitVariant
function M.plant(definition, place, values, variant)
  local node = place.tree ---@type table
  for i, parameter in ipairs(definition.parameters) do
    local class = (parameter.constant and classes.of_constant or classes.of_argument)(
      parameter,
      values[i],
      place
    )
    node[class] = node[class] or {}
    node = node[class]
  end
  node.variant = variant
end

local RUN = "local loaded, passes = ... return function(launch, %s) loaded:launch(launch%s) end"

--- A function that launches a loaded variant with those of its arguments that it does not know.
---@param parameters kiln.JitArgument[]
---@param loaded { launch: function }
---@param as_given? boolean whether memory is passed so
---@return function
function M.runner(parameters, loaded, as_given)
  local passed = M.each(#parameters, function(i)
    if not parameters[i].passed then return "" end
    local sort = classes.sort_of(parameters[i].type)
    return sort and not (as_given and sort == "memory") and ", passes." .. sort .. "(a@)" or ", a@"
  end, "")
  return assert(loadstring(RUN:format(M.each(#parameters + 1, "a@", ", "), passed), "=dispatch"))(
    loaded,
    classes.passes
  )
end

return M
