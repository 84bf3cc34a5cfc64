-- Turns a value into a parcel (kiln.parcels), or into a digest of one.
local bytecode = require "kiln.pickle.bytecode"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local makers = require "kiln.pickle.reducers"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Packer
---@field nodes table[]
---@field indexes table<any, integer>
---@field recipe_of fun(value: any): any[]?
---@field for_digest boolean
---@field module_of? fun(name: string): any for a fingerprint
---@field is_sketch? boolean whether it takes only enough of a value to sort it by

local SKETCH_NODES = 64

local reference

--- Lua orders objects by their addresses, which differ between processes.
---@param packer kiln.Packer
---@param value table
---@param keys any[] those of it that are objects
local function sort_by_content(packer, value, keys)
  local sketches = {}
  for _, key in ipairs(keys) do
    local sketch = plain.copy(packer)
    sketch.is_sketch, sketch.nodes = true, {}
    sketch.indexes = setmetatable({}, { __index = packer.indexes })
    local entry = { reference(sketch, key, ""), reference(sketch, rawget(value, key), "") }
    sketches[key] = core.digest(entry, sketch.nodes)
  end
  table.sort(keys, function(a, b)
    return sketches[a] < sketches[b]
  end)
end

--- Plain keys come first, and all are in order, so that equal tables have one digest.
---@param packer kiln.Packer
---@param value table
---@return any[]
local function keys_of(packer, value)
  local simple, others = {}, {}
  for key in next, value do
    local is_simple = type(key) == "string" or type(key) == "number" or type(key) == "boolean"
    if is_simple then
      simple[key] = true
    else
      others[#others + 1] = key
    end
  end
  local keys = plain.sorted_keys(simple)
  if packer.is_sketch then return keys end
  if packer.for_digest and others[2] then sort_by_content(packer, value, others) end
  for _, key in ipairs(others) do
    keys[#keys + 1] = key
  end
  return keys
end

---@param packer kiln.Packer
---@param identity any
---@param describe fun(): table
---@return integer
local function node_for(packer, identity, describe)
  if packer.indexes[identity] then return packer.indexes[identity] end
  local index = #packer.nodes + 1
  if packer.is_sketch and index > SKETCH_NODES then return 0 end
  packer.indexes[identity], packer.nodes[index] = index, {}
  packer.nodes[index] = describe()
  return index
end

---@param packer kiln.Packer
---@param value table
---@param path string
---@return table
local function table_node(packer, value, path)
  local node = { "table", reference(packer, debug.getmetatable(value), path) }
  for _, key in ipairs(keys_of(packer, value)) do
    node[#node + 1] = reference(packer, key, path)
    local inner = type(key) == "string" and path .. "." .. key or path
    node[#node + 1] = reference(packer, rawget(value, key), inner)
  end
  return node
end

--- In a fingerprint, a table of which a function reads only certain fields is only those.
---@param packer kiln.Packer
---@param value any
---@param keys table<any, true>|false|nil
---@return any
local function narrowed(packer, value, keys)
  if not (packer.module_of and keys and type(value) == "table") then return value end
  local fields = {}
  for key in pairs(keys) do
    fields[key] = rawget(value, key)
    if type(fields[key]) == "nil" and debug.getmetatable(value) then return value end
  end
  return fields
end

--- An upvalue's node. In a fingerprint, which functions share it is apart from what this one reads
--- of it, which for a counter or a flag that it only sets is nothing.
---@param packer kiln.Packer
---@param value function
---@param code kiln.Code
---@param i integer
---@return integer|table
local function upvalue_node(packer, value, code, i)
  local name, held = debug.getupvalue(value, i)
  local shared = node_for(packer, debug.upvalueid(value, i), function()
    return { "shared", not packer.module_of and reference(packer, held, name) or nil }
  end)
  if not packer.module_of or code.fields[i] == nil then return shared end
  return { shared, reference(packer, narrowed(packer, held, code.fields[i]), name) }
end

--- The code that a function reaches by names alone: modules, and methods added to strings.
---@param packer kiln.Packer
---@param value function
---@param code kiln.Code
---@return any[]
local function reached_by_name(packer, value, code)
  local found, modules = {}, plain.copy(code.modules)
  for i = 1, debug.getinfo(value, "u").nups do
    local _, held = debug.getupvalue(value, i)
    if rawequal(held, require) then
      table.move(code.passed, 1, #code.passed, #modules + 1, modules)
    end
  end
  for _, name in ipairs(modules) do
    found[#found + 1] = reference(packer, packer.module_of(name), name)
  end
  for _, name in ipairs(code.keys) do
    local method = rawget(string, name)
    if type(method) == "function" and debug.getinfo(method, "S").what ~= "C" then
      found[#found + 1] = reference(packer, method, name)
    end
  end
  return found
end

---@param packer kiln.Packer
---@param value function
---@return table
local function function_node(packer, value)
  local code, upvalues, globals = bytecode.inspect(value), {}, getfenv(value)
  for i = 1, debug.getinfo(value, "u").nups do
    upvalues[i] = upvalue_node(packer, value, code, i)
  end
  local environment = node_for(packer, "environment " .. tostring(globals), function()
    return { "shared", { "nil" } }
  end)
  local text = packer.for_digest and code.digest or string.dump(value)
  local node = { "function", text, upvalues, environment }
  for _, name in ipairs(code.globals) do
    node[#node + 1] = name
    node[#node + 1] = reference(packer, narrowed(packer, globals[name], code.fields[name]), name)
  end
  if not packer.module_of then return node end
  node[#node + 1] = code.bindings
  node[#node + 1] = reached_by_name(packer, value, code)
  return node
end

---@param packer kiln.Packer
---@param value any
---@param path string
---@return table
local function describe(packer, value, path)
  local recipe = packer.recipe_of(value)
  if recipe then
    local node = { "made" }
    for i, item in ipairs(recipe) do
      node[i + 1] = reference(packer, item, path)
    end
    return node
  end
  if type(value) == "table" then return table_node(packer, value, path) end
  if type(value) == "function" and debug.getinfo(value, "S").what ~= "C" then
    return function_node(packer, value)
  end
  if packer.for_digest then return { type(value) } end
  local format = "'%s' is a %s, which cannot be sent to another process: make it inside the "
    .. "function that uses it, or for a shared library, use kiln.library"
  return errors.raise("usage", format, path, tostring(value):gsub(": .*", ""))
end

---@param packer kiln.Packer
---@param value any
---@param path string how the user would name it
---@return any
function reference(packer, value, path)
  local kind = type(value)
  if kind == "string" or kind == "number" then return value end
  if kind == "nil" or kind == "boolean" then return { tostring(value) } end
  return {
    node_for(packer, value, function()
      return describe(packer, value, path)
    end),
  }
end

---@param value any
---@param for_digest boolean
---@param recipe_of fun(value: any): any[]?
---@param module_of? fun(name: string): any
---@return string
local function encode(value, for_digest, recipe_of, module_of)
  local packer = {
    nodes = {},
    indexes = {},
    for_digest = for_digest,
    recipe_of = recipe_of,
    module_of = module_of,
  }
  return core.encode { reference(packer, value, "a value"), packer.nodes }
end

---@param modules table<any, string[]> what goes by its name
---@return fun(value: any): any[]?
local function recipes_with(modules)
  return function(value)
    return modules[value] or makers.recipe(value)
  end
end

--- Raises an error that names anything which cannot travel.
---@param value any
---@return string
function M.pack(value)
  return encode(value, false, recipes_with(makers.modules()))
end

--- The same in any process for the same code and captured values, whatever their names and lines.
--- Of what cannot travel, only the type counts.
---@param value any
---@param opened? any a part of it whose module, if it has one, counts by its code and not its name
---@return string
function M.digest(value, opened)
  local modules = makers.modules()
  local own = modules[opened]
  for member, recipe in pairs(own and modules or {}) do
    if recipe[2] == own[2] then modules[member] = nil end
  end
  return core.hex(core.hash(encode(value, true, recipes_with(modules))))
end

--- A digest that follows functions into the modules that they require, with the caller's recipes.
---@param value any
---@param recipe_of fun(value: any): any[]? gives what stands for a value, if not itself
---@param module_of fun(name: string): any gives what stands for a module
---@return string
function M.fingerprint(value, recipe_of, module_of)
  return core.hash(encode(value, true, recipe_of, module_of))
end

return M
