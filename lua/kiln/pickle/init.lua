-- Parcels: Lua values, functions and what they capture included, as text for another process.
--
-- A parcel is a reference and a list of nodes. A string or number stands for itself; anything else
-- is a list of its constant's name, or of its node's index. A node is one of:
--   "table", metatable, key, value, ...
--   "function", bytecode, the nodes of its upvalues, its environment's node, name, value, ...
--   "shared", value        an upvalue, or an environment
--   "made", maker, argument, ...
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local ffi = require "ffi"
local library = require "kiln.load.library"
local packer = require "kiln.pickle.pickler"

local M = { pack = packer.pack, digest = packer.digest }

--- By name, the makers that the recipes of kiln.parcels.makers call for.
local make = {}

function make.module(name, field)
  if field then return require(name)[field] end
  return require(name)
end

function make.library(path, functions, name)
  local opened = library.open(path, functions)
  return name and opened[name] or opened
end

function make.artifact(backend, request, _digest, output)
  local artifact = engine.start(backends.get(backend), request):wait()
  return output and artifact:file(output) or artifact
end

function make.kernel(spec, cwd)
  local kernels = require "kiln.kernel.jit"
  local kernel = kernels.define(spec)
  kernels.state_of(kernel).definition.cwd = cwd or nil
  return kernel
end

function make.device(kind, index)
  return require("kiln.kernel.device").open(kind, index)
end

make.ctype = ffi.typeof

function make.array(name, bytes)
  local element = name:match "^(.*) %[%?%]$"
  local array = element and ffi.new(name, #bytes / ffi.sizeof(element)) or ffi.new(name)
  ffi.copy(array, bytes, #bytes)
  return array
end

function make.number(name, bytes)
  return ffi.new(name, make.array(name .. " [1]", bytes)[0])
end

---@class kiln.Unpacker
---@field nodes table[]
---@field made table<integer, any>

local CONSTANTS = { ["true"] = true, ["false"] = false }
local BUILDERS = {} ---@type table<string, fun(self: kiln.Unpacker, node: table, index: integer)>

---@param self kiln.Unpacker
---@param item any
---@return any
local function resolve(self, item)
  if type(item) ~= "table" then return item end
  local index = item[1]
  if type(index) == "string" then return CONSTANTS[index] end
  local node = self.nodes[index]
  if type(self.made[index]) == "nil" then BUILDERS[node[1]](self, node, index) end
  return self.made[index]
end

function BUILDERS.table(self, node, index)
  local value = {}
  self.made[index] = value
  for i = 3, #node, 2 do
    value[resolve(self, node[i])] = resolve(self, node[i + 1])
  end
  setmetatable(value, resolve(self, node[2]))
end

BUILDERS["function"] = function(self, node, index)
  local value, made = assert(loadstring(node[2])), self.made
  made[index], made[node[4]] = value, made[node[4]] or setmetatable({}, { __index = _G })
  setfenv(value, made[node[4]])
  for i, shared in ipairs(node[3]) do
    if made[shared] then
      debug.upvaluejoin(value, i, unpack(made[shared]))
    else
      made[shared] = { value, i }
      debug.setupvalue(value, i, resolve(self, self.nodes[shared][2]))
    end
  end
  for i = 5, #node, 2 do
    made[node[4]][node[i]] = resolve(self, node[i + 1])
  end
end

function BUILDERS.made(self, node, index)
  local arguments = {}
  for i = 3, #node do
    arguments[i - 2] = resolve(self, node[i])
  end
  self.made[index] = make[node[2]](unpack(arguments))
end

---@param parcel string
---@return any
function M.unpack(parcel)
  local root, nodes = unpack(core.decode(parcel))
  return resolve({ nodes = nodes, made = {} }, root)
end

return M
