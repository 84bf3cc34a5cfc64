-- Pickling turns a Lua value into a string from which another process can rebuild it. Autotuning
-- uses it to send a user's functions, with all that they capture, to the process that runs them.
--
-- The value is a graph, since tables can have cycles and functions can share upvalues. So a pickle
-- is a list of nodes that refer to one another by index, in the wire encoding:
--
--   pickle    = reference, { node... }
--   reference = string | number | { "nil" } | { "true" } | { "false" } | { a node's index }
--   node      = { "table", metatable, key, value, ... }
--             | { "function", bytecode, { an upvalue's index... }, its environment's index,
--                 a global's name, value, ... }
--             | { "shared", value }                  an upvalue, or an environment
--             | { "made", constructor, argument... }
--
-- A metatable, key, value or argument is a reference. A "made" node stands for what cannot be
-- copied, such as a loaded library: kiln.pickle.reducers picks the constructor that makes it again.
-- kiln.pickle.pickler writes pickles, and this module reads them.
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local ffi = require "ffi"
local library = require "kiln.load.library"
local pickler = require "kiln.pickle.pickler"
local plain = require "kiln.base.plain"

local M = { pack = pickler.pack, digest = pickler.digest }

--- The constructors of "made" nodes. A node may have more arguments, which only its digest needs.
local CONSTRUCTORS = { ctype = ffi.typeof }

function CONSTRUCTORS.module(name, field)
  if field then return require(name)[field] end
  return require(name)
end

function CONSTRUCTORS.library(path, functions, name)
  local opened = library.open(path, functions)
  return name and opened[name] or opened
end

function CONSTRUCTORS.artifact(backend, request, _digest, output)
  local artifact = engine.start(backends.get(backend), request):wait()
  return output and artifact:file(output) or artifact
end

function CONSTRUCTORS.kernel(spec, cwd)
  local kernels = require "kiln.kernel.jit"
  local kernel = kernels.define(spec)
  kernels.state_of(kernel).definition.cwd = cwd or nil
  return kernel
end

function CONSTRUCTORS.device(kind, index)
  return require("kiln.kernel.device").open(kind, index)
end

function CONSTRUCTORS.array(type_name, bytes)
  local element = type_name:match "^(.*) %[%?%]$"
  local array = element and ffi.new(type_name, #bytes / ffi.sizeof(element)) or ffi.new(type_name)
  ffi.copy(array, bytes, #bytes)
  return array
end

function CONSTRUCTORS.number(type_name, bytes)
  return ffi.new(type_name, CONSTRUCTORS.array(type_name .. " [1]", bytes)[0])
end

---@class kiln.Unpickler
---@field nodes table[]
---@field built table<integer, any> what each node has become, by its index

--- A table or function is stored in `built` before its references are followed, so that cycles end.
local BUILDERS = {} ---@type table<string, fun(self: kiln.Unpickler, node: table, index: integer)>

--- Returns the value that a reference stands for.
---@param self kiln.Unpickler
---@param reference any
---@return any
local function resolve(self, reference)
  local index = type(reference) == "table" and reference[1]
  if type(index) ~= "number" then return plain.restore(reference) end
  local node = self.nodes[index]
  if type(self.built[index]) == "nil" then BUILDERS[node[1]](self, node, index) end
  return self.built[index]
end

function BUILDERS.table(self, node, index)
  local value = {}
  self.built[index] = value
  for i = 3, #node, 2 do
    value[resolve(self, node[i])] = resolve(self, node[i + 1])
  end
  setmetatable(value, resolve(self, node[2]))
end

--- Gives a function one of its upvalues. The first function to need a "shared" node owns the
--- variable, and later functions are joined to that one.
---@param self kiln.Unpickler
---@param closure function
---@param upvalue integer the upvalue's number in the function
---@param index integer the index of the "shared" node
local function bind_upvalue(self, closure, upvalue, index)
  local owner = self.built[index]
  if owner then
    debug.upvaluejoin(closure, upvalue, owner.closure, owner.upvalue)
  else
    self.built[index] = { closure = closure, upvalue = upvalue }
    debug.setupvalue(closure, upvalue, resolve(self, self.nodes[index][2]))
  end
end

BUILDERS["function"] = function(self, node, index)
  local _, bytecode, upvalue_indexes, environment_index = unpack(node, 1, 4)
  local closure = assert(loadstring(bytecode))
  self.built[index] = closure
  local globals = self.built[environment_index] or setmetatable({}, { __index = _G })
  self.built[environment_index] = globals
  setfenv(closure, globals)
  for upvalue, shared_index in ipairs(upvalue_indexes) do
    bind_upvalue(self, closure, upvalue, shared_index)
  end
  for i = 5, #node, 2 do
    globals[node[i]] = resolve(self, node[i + 1])
  end
end

function BUILDERS.made(self, node, index)
  local arguments = {}
  for i = 3, #node do
    arguments[i - 2] = resolve(self, node[i])
  end
  self.built[index] = CONSTRUCTORS[node[2]](unpack(arguments))
end

--- Rebuilds a value.
---@param pickle string what `pack` returned. It holds bytecode, so it must be trusted.
---@return any
function M.unpack(pickle)
  local root, nodes = unpack(core.decode(pickle))
  return resolve({ nodes = nodes, built = {} }, root)
end

return M
