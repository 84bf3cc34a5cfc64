-- The names that a template sees: its helpers, parameters and sizes, and a little of Lua.
local accesses = require "kiln.kernel.template.accesses"
local captures = require "kiln.kernel.jit.captures"
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local epilogues = require "kiln.kernel.template.epilogues"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local texts = require "kiln.kernel.template.render"

local M = {}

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

--- What a backend's `dialect` gives. docs/guides/templates.md describes it.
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

---@alias kiln.Tile { name: string, size: integer }[]

---@class kiln.Rendering
---@field dialect kiln.TemplateDialect
---@field signature kiln.TemplateSignature
---@field epilogue? kiln.Epilogue
---@field types table<string, string> of the variables and code that helpers have made
---@field open (kiln.Tile|"loop")[]
---@field outer_types table<string, string>[] what `types` was before each of those
---@field tile? kiln.Tile
---@field variables integer
---@field is_declared? boolean
---@field is_fused? boolean

--- Each takes the state of the rendering, and then the template's arguments.
local helpers = {} ---@type table<string, fun(state: kiln.Rendering, ...): any>

---@param state kiln.Rendering
---@param name any
---@return kiln.TemplateLayout
local function argument(state, name)
  local signature = state.signature
  if signature.declared[name] and signature.used[name] then return signature.used[name] end
  local hint = state.is_declared and errors.suggest(name, signature.used) or "call signature first"
  return errors.raise("usage", "the signature has no argument '%s'; %s", name, hint)
end

---@param state kiln.Rendering
---@param name any
---@param dimension? any
---@return kiln.TemplateLayout
local function memory(state, name, dimension)
  local layout = argument(state, name)
  if not layout.shape then
    errors.raise("usage", "'%s' is a scalar: its layout has no shape", name)
  elseif dimension ~= nil and not layout.shape[dimension] then
    local format = "'%s' has dimensions 1 to %d, and no %s"
    errors.raise("usage", format, name, #layout.shape, dimension or "dimension was given")
  end
  return layout
end

---@param options any
---@param known string[]
---@return table
local function checked(options, known)
  if type(options or {}) ~= "table" then
    errors.raise("usage", 'indices go in one list, as in load("A", { "i", "j" })')
  end
  for field in pairs(options or {}) do
    if not plain.contains(known, field) then errors.unknown("there is no option", field, known) end
  end
  return options or {}
end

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

--- In C, a variable's type is forgotten at the end of its block, after which its name is free.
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
  return state.signature:resolve(memory(state, name, dimension or false).shape[dimension])
end

function helpers.stride(state, name, dimension)
  return accesses.stride(state, memory(state, name, dimension or false), dimension)
end

function helpers.rank(state, name)
  return #(argument(state, name).shape or {})
end

function helpers.dtype(state, name)
  return argument(state, name).type
end

function helpers.working(state, name)
  return layouts.working_type(argument(state, name).type)
end

function helpers.typename(state, kind)
  return state.dialect.type(dtypes.get(kind).name)
end

function helpers.cast(state, value, kind)
  local code = state.dialect.cast(texts.show(state.dialect, value), dtypes.get(kind).name)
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
  options = checked(options, { "masked", "other", "type" })
  return accesses.load(state, memory(state, name), indices, options)
end

function helpers.store(state, name, indices, value, options)
  options = checked(options, { "masked", "epilogue", "type" })
  value = texts.show(state.dialect, value)
  return accesses.store(state, memory(state, name), indices, value, options)
end

function helpers.let(state, name, kind, value)
  local dialect, canonical = state.dialect, dtypes.get(kind).name
  local is_finite = type(value) == "number" and value - value == 0
  local code = is_finite and dialect.number(texts.show(dialect, value):match "[^()]+", canonical)
    or dialect.cast(texts.show(dialect, value), canonical)
  return dialect.let(new_variable(state, name, canonical), canonical, code, state.tile)
end

function helpers.loop(state, name, from, before, step)
  local dialect = state.dialect
  step = step or 1
  if type(step) ~= "number" or step == 0 or step % 1 ~= 0 then
    errors.raise("usage", "a loop's step is a whole number other than 0, not %s", step)
  end
  from = texts.show(dialect, from == 0 and 0 or from) -- An integer has no -0.
  before = texts.show(dialect, before == 0 and 0 or before)
  open_block(state, "loop")
  return dialect.loop(new_variable(state, name, "i64"), from, before, step)
end

function helpers.tile(state, ...)
  local given, tile = { ... }, {}
  if state.tile then errors.raise("usage", "a tile cannot be within another") end
  open_block(state, tile)
  for i = 1, math.max(#given, 1), 2 do
    local size = given[i + 1]
    if i > 5 or type(size) ~= "number" or size < 1 or size % 1 ~= 0 then
      errors.raise("usage", 'a tile has one to three names with sizes, as in tile("i", 64, "j", 8)')
    end
    tile[#tile + 1] = { name = new_variable(state, given[i], "i64"), size = size }
  end
  state.tile = tile
  return state.dialect.tile(tile)
end

function helpers.done(state)
  local closed = table.remove(state.open) or errors.raise("usage", "no loop or tile is open")
  if closed == state.tile then state.tile = nil end
  local outer, has_scopes = table.remove(state.outer_types), state.dialect.language == "c"
  for name in pairs(state.types) do
    if captures.is_name(name) and has_scopes then state.types[name] = outer[name] end
  end
  return state.dialect.done
end

---@param state kiln.Rendering
---@param facts table<string, string>
---@param name string
---@return any
local function lookup(state, facts, name)
  local signature = state.signature
  if signature.constants[name] ~= nil then return signature.constants[name] end
  if signature.declared[name] then return name end
  if helpers[name] then
    return function(...)
      return helpers[name](state, ...)
    end
  end
  if facts[name] or FROM_LUA[name] then return facts[name] or FROM_LUA[name] end
  local keys = plain.sorted_keys
  local names = core.flatten { keys(signature.constants), keys(signature.declared), keys(helpers) }
  return errors.raise("usage", "'%s' is not defined; %s", name, errors.suggest(name, names))
end

---@param state kiln.Rendering
local function check_complete(state)
  local lack = not state.is_declared and 'a signature, such as $(signature("x[N]"))'
    or state.open[1] and "a $(done()) for each loop and tile"
    or state.epilogue and not state.is_fused and "a store, to fuse the epilogue with"
  if lack then errors.raise("usage", "the template %s needs %s", state.signature.name, lack) end
end

--- The names for one rendering, and a check to make after it.
---@param dialect kiln.TemplateDialect
---@param signature kiln.TemplateSignature
---@param spec kiln.InstanceSpec
---@return fun(name: string): any
---@return fun()
function M.new(dialect, signature, spec)
  local state = { dialect = dialect, signature = signature, types = {}, open = {}, variables = 0 }
  state.outer_types = {}
  local facts = { backend = spec.backend, language = dialect.language }
  state.epilogue = spec.epilogue and epilogues.read(spec.epilogue) or nil
  return function(name)
    return lookup(state, facts, name)
  end, function()
    check_complete(state)
  end
end

return M
