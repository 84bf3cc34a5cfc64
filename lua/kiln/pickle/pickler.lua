-- Walks a value and all that it refers to, and writes the nodes that kiln.pickle describes. The one
-- walk serves three purposes:
--
-- * `pack` makes a pickle, and fails on anything that cannot be rebuilt.
-- * `digest` hashes the nodes, with each function's bytecode replaced by a digest that ignores its
--   names and line numbers. Tuning results are stored under such digests.
-- * `fingerprint` is a digest for kiln.memo. It also follows the modules that a function requires,
--   and leaves out the parts of a captured table that the function cannot read.
local bytecode = require "kiln.pickle.bytecode"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"
local reducers = require "kiln.pickle.reducers"

local M = {}

---@class kiln.Pickler
---@field nodes table[]
---@field indexes table<any, integer> the node of each value that has been seen
---@field reduce fun(value: any): kiln.Reduction?
---@field for_digest boolean
---@field module_of? fun(name: string): any gives a module by name; only a fingerprint has this
---@field is_sort_key? boolean whether to describe only enough of a value to sort by

local SORT_KEY_NODES = 64

local reference

--- Sorts the keys of a table that are objects, by a digest of each key and its value. Lua's own
--- order follows their addresses, which differ between processes.
---@param pickler kiln.Pickler
---@param value table
---@param keys any[] its keys that are objects
local function sort_by_content(pickler, value, keys)
  local digests = {}
  for _, key in ipairs(keys) do
    local scratch = plain.copy(pickler)
    scratch.is_sort_key = true
    scratch.nodes = {}
    scratch.indexes = setmetatable({}, { __index = pickler.indexes })
    local entry = { reference(scratch, key, ""), reference(scratch, rawget(value, key), "") }
    digests[key] = core.digest(entry, scratch.nodes)
  end
  table.sort(keys, function(a, b)
    return digests[a] < digests[b]
  end)
end

--- Returns a table's keys in an order that gives equal tables equal digests. Plain keys come first.
---@param pickler kiln.Pickler
---@param value table
---@return any[]
local function keys_of(pickler, value)
  local simple = {}
  local others = {}
  for key in next, value do
    local is_simple = type(key) == "string" or type(key) == "number" or type(key) == "boolean"
    if is_simple then
      simple[key] = true
    else
      others[#others + 1] = key
    end
  end
  local keys = plain.sorted_keys(simple)
  if pickler.is_sort_key then return keys end
  if pickler.for_digest and others[2] then sort_by_content(pickler, value, others) end
  for _, key in ipairs(others) do
    keys[#keys + 1] = key
  end
  return keys
end

--- Returns the index of a node, and adds the node if it is new. The index is reserved before
--- `describe` is called, so that a cycle finds it.
---@param pickler kiln.Pickler
---@param identity any what the node stands for
---@param describe fun(): table
---@return integer
local function node_for(pickler, identity, describe)
  if pickler.indexes[identity] then return pickler.indexes[identity] end
  local index = #pickler.nodes + 1
  if pickler.is_sort_key and index > SORT_KEY_NODES then return 0 end
  pickler.indexes[identity] = index
  pickler.nodes[index] = {}
  pickler.nodes[index] = describe()
  return index
end

---@param pickler kiln.Pickler
---@param value table
---@param path string
---@return table
local function table_node(pickler, value, path)
  local node = { "table", reference(pickler, debug.getmetatable(value), path) }
  for _, key in ipairs(keys_of(pickler, value)) do
    node[#node + 1] = reference(pickler, key, path)
    local inner = type(key) == "string" and path .. "." .. key or path
    node[#node + 1] = reference(pickler, rawget(value, key), inner)
  end
  return node
end

--- In a fingerprint, returns only those fields of a table that a function reads. If a missing field
--- might come from a metatable, the whole table counts. An object of kiln's, such as a kernel,
--- always counts as its reduction, because its fields may be caches.
---@param pickler kiln.Pickler
---@param value any
---@param keys table<any, true>|false|nil the fields that it reads, if those are all known
---@return any
local function narrowed(pickler, value, keys)
  if not (pickler.module_of and keys and type(value) == "table") then return value end
  local reduction = debug.getmetatable(value) and pickler.reduce(value)
  if reduction and reduction[1] ~= "module" then return value end
  local fields = {}
  for key in pairs(keys) do
    fields[key] = rawget(value, key)
    if type(fields[key]) == "nil" and debug.getmetatable(value) then return value end
  end
  return fields
end

--- Returns the index of an upvalue's node. In a fingerprint that node says only which functions
--- share the upvalue, and it is paired with what this function reads of the value. A function reads
--- nothing of a counter or of a flag that it only sets.
---@param pickler kiln.Pickler
---@param value function
---@param code kiln.Code
---@param i integer the upvalue's number
---@return integer|table
local function upvalue_node(pickler, value, code, i)
  local name, held = debug.getupvalue(value, i)
  local shared = node_for(pickler, debug.upvalueid(value, i), function()
    if pickler.module_of then return { "shared" } end
    return { "shared", reference(pickler, held, name) }
  end)
  if not pickler.module_of or code.fields[i] == nil then return shared end
  return { shared, reference(pickler, narrowed(pickler, held, code.fields[i]), name) }
end

--- Returns references to the code that a function reaches by a name alone: the modules that it
--- requires, and the methods that a program has added to strings.
---@param pickler kiln.Pickler
---@param value function
---@param code kiln.Code
---@return any[]
local function reached_by_name(pickler, value, code)
  local found = {}
  local modules = plain.copy(code.modules)
  for i = 1, debug.getinfo(value, "u").nups do
    local _, held = debug.getupvalue(value, i)
    if rawequal(held, require) then
      table.move(code.passed, 1, #code.passed, #modules + 1, modules)
    end
  end
  for _, name in ipairs(modules) do
    found[#found + 1] = reference(pickler, pickler.module_of(name), name)
  end
  for _, name in ipairs(code.keys) do
    local method = rawget(string, name)
    if type(method) == "function" and debug.getinfo(method, "S").what ~= "C" then
      found[#found + 1] = reference(pickler, method, name)
    end
  end
  return found
end

---@param pickler kiln.Pickler
---@param value function
---@return table
local function function_node(pickler, value)
  local code = bytecode.inspect(value)
  local globals = getfenv(value)
  local upvalues = {}
  for i = 1, debug.getinfo(value, "u").nups do
    upvalues[i] = upvalue_node(pickler, value, code, i)
  end
  local environment = node_for(pickler, "environment " .. tostring(globals), function()
    return { "shared", plain.canonical(nil) }
  end)
  local text = pickler.for_digest and code.digest or string.dump(value)
  local node = { "function", text, upvalues, environment }
  for _, name in ipairs(code.globals) do
    node[#node + 1] = name
    node[#node + 1] = reference(pickler, narrowed(pickler, globals[name], code.fields[name]), name)
  end
  if not pickler.module_of then return node end
  node[#node + 1] = code.bindings
  node[#node + 1] = reached_by_name(pickler, value, code)
  return node
end

--- Returns the node for a value that is not a string, number, boolean or nil.
---@param pickler kiln.Pickler
---@param value any
---@param path string
---@return table
local function describe(pickler, value, path)
  local reduction = pickler.reduce(value)
  if reduction and reduction[1] == "foreign" and not pickler.for_digest then
    errors.raise("usage", "'%s' is the host's function, and cannot go to another process", path)
  end
  if reduction then
    local node = { "made" }
    for i, item in ipairs(reduction) do
      node[i + 1] = reference(pickler, item, path)
    end
    return node
  end
  if type(value) == "table" then return table_node(pickler, value, path) end
  if type(value) == "function" and debug.getinfo(value, "S").what ~= "C" then
    return function_node(pickler, value)
  end
  if pickler.for_digest then return { type(value) } end
  local format = "'%s' is a %s, which cannot be sent to another process: make it inside the "
    .. "function that uses it, or for a shared library, use kiln.library"
  return errors.raise("usage", format, path, tostring(value):gsub(": .*", ""))
end

--- Returns a reference to a value, and adds the nodes that the value needs.
---@param pickler kiln.Pickler
---@param value any
---@param path string how the user would name the value, for an error
---@return any
function reference(pickler, value, path)
  local kind = type(value)
  if kind == "string" or kind == "number" then return value end
  if kind == "nil" or kind == "boolean" then return plain.canonical(value) end
  local index = node_for(pickler, value, function()
    return describe(pickler, value, path)
  end)
  return { index }
end

---@param value any
---@param for_digest boolean
---@param reduce fun(value: any): kiln.Reduction?
---@param module_of? fun(name: string): any
---@return string
local function encode(value, for_digest, reduce, module_of)
  local pickler = {
    nodes = {},
    indexes = {},
    for_digest = for_digest,
    reduce = reduce,
    module_of = module_of,
  }
  return core.encode { reference(pickler, value, "a value"), pickler.nodes }
end

---@param name_of kiln.Namer
---@param copied? string a module whose members are not reduced to their names
---@return fun(value: any): kiln.Reduction?
local function reducer_with(name_of, copied)
  return function(value)
    local named = name_of(value)
    return named and named[2] ~= copied and named or reducers.reduce(value)
  end
end

--- Returns a value's pickle, or raises an error that names the part that cannot be pickled.
---@param value any
---@return string
function M.pack(value)
  return encode(value, false, reducer_with(reducers.namer()))
end

--- Returns a digest that is the same in any process for the same code and captured values, whatever
--- their names and line numbers. Of a value that cannot be pickled, only the type counts.
---@param value any
---@param by_content? any a part of the value. If a module exports it, that module counts by its
---code and not by its name.
---@return string digest in hexadecimal
function M.digest(value, by_content)
  local name_of = reducers.namer_for_digest()
  local exported = name_of(by_content)
  local reduce = reducer_with(name_of, exported and exported[2])
  return core.hex(core.hash(encode(value, true, reduce)))
end

--- Returns a digest that follows functions into the modules that they require.
---@param value any
---@param reduce fun(value: any): kiln.Reduction? gives what stands for a value, if anything does
---@param module_of fun(name: string): any gives what stands for a module
---@return string digest 16 raw bytes
function M.fingerprint(value, reduce, module_of)
  return core.hash(encode(value, true, reduce, module_of))
end

return M
