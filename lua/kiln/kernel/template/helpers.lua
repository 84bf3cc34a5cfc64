-- Supplies the names that a template's Lua sees: its parameters, sizes and arguments, a little of
-- Lua's library, and the helpers such as `load`, `store` and `tile`. A helper checks its arguments,
-- and returns code that the backend's dialect writes. docs/reference/templates.md lists them all.
local accesses = require "kiln.kernel.template.accesses"
local captures = require "kiln.kernel.jit.captures"
local classes = require "kiln.kernel.jit.classes"
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local epilogues = require "kiln.kernel.template.epilogues"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local render = require "kiln.kernel.template.render"

local M = {}

local LOAD_OPTIONS = { masked = true, other = true, type = true }
local STORE_OPTIONS = { masked = true, epilogue = true, type = true }
local TILE_AXES_MAX = 3

local function pack(...)
  return { n = select("#", ...), ... }
end

-- The part of Lua that a template may use. `table` has Lua 5.2's `pack` and `unpack` too.
local FROM_LUA = {
  assert = assert,
  error = error,
  ipairs = ipairs,
  math = math,
  select = select,
  string = string,
  table = setmetatable({ pack = pack, unpack = unpack }, { __index = table }),
  tonumber = tonumber,
  tostring = tostring,
  type = type,
  unpack = unpack,
}

--- How a backend writes its language, as its `dialect` returns. The guide describes each field.
---@class kiln.TemplateDialect
---@field language string
---@field booleans table<boolean, string>
---@field logic { and: string, or: string }
---@field infinity string
---@field helpers? string
---@field kernel fun(name: string, parameters: table[], body: string): string, integer
---@field type fun(type: string): string
---@field number fun(digits: string, type: string): string
---@field cast fun(code: string, type: string): string
---@field select fun(condition: string, yes: string, no: string): string
---@field divide fun(type: string, a: string, b: string): string
---@field call fun(name: string, type: string, operand: string): string
---@field program fun(axis: integer): string
---@field load fun(access: kiln.Access, type: string, other: string): string
---@field store fun(access: kiln.Access, value: string): string
---@field let fun(name: string, type: string, value: string, tile?: kiln.Tile): string
---@field block fun(statements: string[]): string
---@field by_type? fun(name: string, value: string, i64: string, fp64: string, rest: string): string
---@field loop fun(name: string, from: string, before: string, step: integer): string
---@field tile fun(tile: kiln.Tile): string
---@field done string

--- The part of the grid that one program works on: an index variable and a size for each axis.
---@alias kiln.Tile { name: string, size: integer }[]

--- The state of one rendering, which the helpers share.
---@class kiln.Rendering
---@field dialect kiln.TemplateDialect
---@field signature kiln.TemplateSignature
---@field epilogue? kiln.Epilogue
---@field types table<string, string> the type of each variable and expression that a helper made
---@field open (kiln.Tile|"loop")[] the blocks that `done` has yet to close, outermost first
---@field outer_types table<string, string>[] what `types` was before each of those blocks
---@field tile? kiln.Tile the tile that is open
---@field temporaries integer how many variables kiln has made up
---@field is_declared? boolean whether the template has called `signature`
---@field is_fused? boolean whether a store has applied the epilogue

--- Each helper takes the state of the rendering, and then what the template passed.
local helpers = {} ---@type table<string, fun(state: kiln.Rendering, ...): any>

--- Returns the layout of an argument that the template has declared.
---@param state kiln.Rendering
---@param name any
---@return kiln.TemplateLayout
local function declared_argument(state, name)
  local signature = state.signature
  if signature.declared[name] and signature.used[name] then return signature.used[name] end
  local hint = state.is_declared and errors.suggest(name, signature.used) or "call signature first"
  return errors.raise("usage", "the signature has no argument '%s'; %s", name, hint)
end

--- Returns the layout of a declared argument that is memory.
---@param state kiln.Rendering
---@param name any
---@param dimension? any a dimension that it must have; false is a dimension that was left out
---@return kiln.TemplateLayout
local function declared_memory(state, name, dimension)
  local layout = declared_argument(state, name)
  if not layout.shape then
    errors.raise("usage", "'%s' is a scalar: its layout has no shape", name)
  elseif dimension ~= nil and not layout.shape[dimension] then
    local format = "'%s' has dimensions 1 to %d, and no %s"
    errors.raise("usage", format, name, #layout.shape, dimension or "dimension was given")
  end
  return layout
end

--- Checks the options of a load or a store. A value that is no table is most likely a stray index.
---@param subject string
---@param options any
---@param known table<string, true>
---@return table
local function read_options(subject, options, known)
  options = options or {}
  if type(options) ~= "table" then
    errors.raise("usage", 'indices go in one list, as in load("A", { "i", "j" })')
  end
  errors.check_fields(subject, options, known)
  return options
end

--- Checks the name of a template's new variable, records its type, and returns the name.
---@param state kiln.Rendering
---@param name any
---@param kind string
---@return string
local function new_variable(state, name, kind)
  local signature = state.signature
  if not captures.is_name(name) or signature.declared[name] or signature.constants[name] ~= nil then
    errors.raise("usage", "a variable needs a name of its own, not '%s'", name)
  end
  state.types[name] = kind
  return name
end

--- Opens a block for `done` to close, and saves the types of the variables outside it.
---@param state kiln.Rendering
---@param block kiln.Tile|"loop"
local function open_block(state, block)
  table.insert(state.open, block)
  table.insert(state.outer_types, plain.copy(state.types))
end

function helpers.signature(state, ...)
  if state.is_declared then errors.raise("usage", "a template has only one signature") end
  state.is_declared = true
  for _, declaration in ipairs { ... } do
    state.signature:declare(declaration)
  end
  return ""
end

function helpers.size(state, name, dimension)
  return state.signature:resolve(declared_memory(state, name, dimension or false).shape[dimension])
end

function helpers.stride(state, name, dimension)
  return accesses.stride(state, declared_memory(state, name, dimension or false), dimension)
end

function helpers.rank(state, name)
  return #(declared_argument(state, name).shape or {})
end

function helpers.dtype(state, name)
  return declared_argument(state, name).type
end

function helpers.working(state, name)
  return layouts.working_type(declared_argument(state, name).type)
end

function helpers.typename(state, kind)
  return state.dialect.type(dtypes.get(kind).name)
end

function helpers.cast(state, value, kind)
  local code = state.dialect.cast(render.show(state.dialect, value), dtypes.get(kind).name)
  state.types[code] = kind
  return code
end

function helpers.program(state, axis)
  if axis ~= 0 and axis ~= 1 and axis ~= 2 then
    errors.raise("usage", "a grid's axis is 0, 1 or 2, not %s", axis)
  end
  return state.dialect.program(axis)
end

function helpers.load(state, name, indices, options)
  options = read_options("a load", options, LOAD_OPTIONS)
  return accesses.load(state, declared_memory(state, name), indices, options)
end

function helpers.store(state, name, indices, value, options)
  options = read_options("a store", options, STORE_OPTIONS)
  value = render.show(state.dialect, value)
  return accesses.store(state, declared_memory(state, name), indices, value, options)
end

function helpers.let(state, name, kind, value)
  local dialect = state.dialect
  kind = dtypes.get(kind).name
  local code = render.show(dialect, value)
  if type(value) == "number" and math.abs(value) < math.huge then
    local digits = code:match "[^()]+" -- A negative number was put in brackets.
    code = dialect.number(digits, kind)
  else
    code = dialect.cast(code, kind)
  end
  return dialect.let(new_variable(state, name, kind), kind, code, state.tile)
end

function helpers.loop(state, name, from, before, step)
  local dialect = state.dialect
  step = step or 1
  if not ranges.is_integer(step) or step == 0 then
    errors.raise("usage", "a loop's step is a whole number other than 0, not %s", step)
  end
  from = render.show(dialect, from == 0 and 0 or from) -- An integer has no -0.
  before = render.show(dialect, before == 0 and 0 or before)
  open_block(state, "loop")
  return dialect.loop(new_variable(state, name, "i64"), from, before, step)
end

function helpers.tile(state, ...)
  local given = { ... }
  local tile = {}
  if state.tile then errors.raise("usage", "a tile cannot be within another") end
  open_block(state, tile)
  for i = 1, math.max(#given, 1), 2 do
    local size = given[i + 1]
    if #tile == TILE_AXES_MAX or not ranges.is_integer(size, 1) then
      errors.raise("usage", 'a tile has one to three names with sizes, as in tile("i", 64, "j", 8)')
    end
    table.insert(tile, { name = new_variable(state, given[i], "i64"), size = size })
  end
  state.tile = tile
  return state.dialect.tile(tile)
end

function helpers.done(state)
  if not state.open[1] then errors.raise("usage", "no loop or tile is open") end
  local closed = table.remove(state.open)
  local outer_types = table.remove(state.outer_types)
  if closed == state.tile then state.tile = nil end
  -- In C a variable ends with its block, and uncovers any outer one. In Python it lives on.
  if state.dialect.language == "c" then
    for code in pairs(state.types) do
      if captures.is_name(code) then state.types[code] = outer_types[code] end
    end
  end
  return state.dialect.done
end

--- Returns the value of a global name in a template. A declared argument or size stands for its
--- own name, which is code.
---@param state kiln.Rendering
---@param target table<string, string> the values of `backend` and `language`
---@param name string
---@return any
---@return boolean? is_float whether it was given as an FFI float, on which Lua has no arithmetic
local function lookup(state, target, name)
  local signature = state.signature
  local constant = signature.constants[name]
  if classes.float_type(constant) then return tonumber(constant), true end
  if constant ~= nil then return constant end
  if signature.declared[name] then return name end
  if helpers[name] then
    return function(...)
      return helpers[name](state, ...)
    end
  end
  if target[name] then return target[name] end
  if FROM_LUA[name] then return FROM_LUA[name] end
  local keys = plain.sorted_keys
  local names = core.flatten { keys(signature.constants), keys(signature.declared), keys(helpers) }
  return errors.raise("usage", "'%s' is not defined; %s", name, errors.suggest(name, names))
end

--- Raises an error if a rendered template left out a call that it needs.
---@param state kiln.Rendering
local function check_complete(state)
  local lack
  if not state.is_declared then
    lack = 'a signature, such as $(signature("x[N]"))'
  elseif state.open[1] then
    lack = "a $(done()) for each loop and tile"
  elseif state.epilogue and not state.is_fused then
    lack = "a store, to fuse the epilogue with"
  end
  if lack then errors.raise("usage", "the template %s needs %s", state.signature.name, lack) end
end

--- Begins one rendering of a template.
---@param dialect kiln.TemplateDialect
---@param signature kiln.TemplateSignature gets the arguments that the template uses
---@param spec kiln.InstanceSpec
---@return fun(name: string): any, boolean? lookup gives the value of each global name
---@return fun() check_complete is to be called once the template has run
function M.new(dialect, signature, spec)
  local state = {
    dialect = dialect,
    signature = signature,
    epilogue = spec.epilogue and epilogues.read(spec.epilogue) or nil,
    types = {},
    open = {},
    outer_types = {},
    temporaries = 0,
  }
  local target = { backend = spec.backend, language = dialect.language }
  return function(name)
    return lookup(state, target, name)
  end, function()
    check_complete(state)
  end
end

return M
