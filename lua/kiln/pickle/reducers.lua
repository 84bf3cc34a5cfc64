-- Some values cannot be copied to another process, but can be made again there: modules, loaded
-- libraries, artifacts, kernels, devices and FFI values. A reducer turns such a value into a
-- "reduction", which is the name of one of kiln.pickle's constructors followed by its arguments.
--
-- Reductions are also hashed into the digests that tuning results and memos are stored under, so
-- their spelling is a stored format.
local artifacts = require "kiln.engine.artifacts"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"

local M = {}

---@alias kiln.Reduction any[]

--- Reduces numbers, arrays of numbers, and their types. Other FFI types depend on declarations that
--- the other process lacks.
---@param value ffi.cdata*
---@return kiln.Reduction?
local function reduce_cdata(value)
  local name = ctypes.name(value)
  local described = ctypes.describe(value)
  local element, pointers = ctypes.innermost(described)
  local dtype = dtypes.of_ctype(element)
  if not (dtype and (dtype.is_native or element == described and dtype.part)) then return nil end
  if ctypes.is_type(value) then return { "ctype", name } end
  if pointers > 0 then return nil end
  if described.kind == "array" then
    return { "array", name, ffi.string(value, ffi.sizeof(value)) }
  end
  return { "number", name, ffi.string(ffi.new(name .. "[1]", value), dtype.size) }
end

--- Reduces artifacts, kiln.jit kernels and devices.
---@param value table
---@return kiln.Reduction?
local function reduce_object(value)
  local artifact, output = artifacts.behind(value)
  if artifact then
    local request = artifacts.origin(artifact).request
    return { "artifact", artifact.backend, request, artifact.digest, output }
  end
  local class = getmetatable(value)
  if type(class) ~= "table" then return nil end
  local state = rawget(class, "state") ---@type kiln.JitState?
  if type(state) == "table" and state.definition then
    local spec = plain.copy(state.spec)
    spec.file = state.definition.request.file
    return { "kernel", spec, state.definition.cwd or false, state.definition.text }
  end
  if rawget(value, "driver") and rawget(value, "context") then
    return { "device", value.kind, value.index }
  end
  return nil
end

---@type table<function, fun(wrapper: function): string>
local foreign = setmetatable({}, { __mode = "k" })

--- Registers a function that only calls one of the host's. It has a digest, but no pickle.
---@param wrapper function
---@param digest_of fun(wrapper: function): string returns the digest of the host's function
function M.add_foreign(wrapper, digest_of)
  foreign[wrapper] = digest_of
end

--- Returns the reduction of a function that `add_foreign` has registered, and nil for any other.
---@param value any
---@return kiln.Reduction?
function M.reduce_foreign(value)
  return foreign[value] and { "foreign", foreign[value](value) }
end

--- Returns the reduction of a value other than a module or its members, or nil if it has none.
---@param value any
---@return kiln.Reduction?
function M.reduce(value)
  if type(value) == "cdata" then return reduce_cdata(value) end
  local state, name = library.behind(value)
  if state then return { "library", state.path, state.functions, name } end
  if type(value) == "table" then return reduce_object(value) end
  return M.reduce_foreign(value)
end

---@param a string
---@param b string
---@return boolean
local function is_shorter(a, b)
  if #a ~= #b then return #a < #b end
  return a < b
end

--- The names of values, in two maps so that naming a value allocates nothing.
---@class kiln.ModuleNames
---@field modules table<any, string>
---@field fields table<any, string?> nil for a module itself

--- Gives a value a name, unless it has a better one. The module with the shorter name is better,
--- and then the shorter field, so that the order of loading does not matter.
---@param names kiln.ModuleNames
---@param value any
---@param name string a module's name
---@param field? string nil for the module itself
local function offer_name(names, value, name, field)
  local earlier = names.modules[value]
  local is_better = not earlier
    or is_shorter(name, earlier)
    or name == earlier and is_shorter(field or "", names.fields[value] or "")
  if not is_better then return end
  names.modules[value] = name
  names.fields[value] = field
end

--- Names each module, and the tables that the public module exports.
---@param names kiln.ModuleNames
---@param modules table<string, any> by name
---@param is_transparent? fun(name: string): boolean
local function name_tables(names, modules, is_transparent)
  for name, module in next, modules do
    if not (is_transparent and is_transparent(name)) then offer_name(names, module, name) end
  end
  for field, member in next, modules.kiln or {} do
    if type(member) == "table" then offer_name(names, member, "kiln", field) end
  end
end

--- Names the functions and userdata that one module exports.
---@param names kiln.ModuleNames
---@param name string
---@param module table
---@param is_transparent? fun(name: string): boolean
local function name_functions(names, name, module, is_transparent)
  -- A program may add Lua functions of its own to LuaJIT's modules, such as `string`.
  local is_c_only = name == "_G"
    or is_transparent and (is_transparent(name) or not name:find "^kiln%f[.%z]")
  for field, member in next, module do
    local is_named = type(member) == "function" or type(member) == "userdata"
    if is_named and is_c_only then
      is_named = type(member) == "function" and debug.getinfo(member, "S").what == "C"
    end
    if is_named and type(field) == "string" then offer_name(names, member, name, field) end
  end
end

--- Gives { "module", name, field } for a module or one of its members, and nil for other values.
---@alias kiln.Namer fun(value: any): kiln.Reduction?

--- Modules export thousands of functions and most values hold none, so the functions are listed
--- only when the first one is met.
---@param modules table<string, any> by name
---@param is_transparent? fun(name: string): boolean
---@return kiln.Namer
local function new_namer(modules, is_transparent)
  local names = { modules = {}, fields = {} }
  local has_functions = false
  name_tables(names, modules, is_transparent)
  return function(value)
    if not has_functions and (type(value) == "function" or type(value) == "userdata") then
      has_functions = true
      for name, module in next, modules do
        if type(module) == "table" then name_functions(names, name, module, is_transparent) end
      end
    end
    return names.modules[value] and { "module", names.modules[value], names.fields[value] }
  end
end

--- Returns a namer of the modules that are loaded now.
---@return kiln.Namer
function M.namer()
  return new_namer(plain.copy(package.loaded))
end

--- Adds the modules that defined kiln's public functions in the first release. A stored digest
--- names a function such as kiln.device.open after its module, and must still match wherever the
--- function is defined now. These names are shorter than the present ones, so they are preferred.
---@param modules table<string, any>
---@param kiln table the public module
local function add_first_names(modules, kiln)
  modules["kiln.device"] = kiln.device
  modules["kiln.lines"] = kiln.lines
  modules["kiln.texts"] = kiln.store
  modules["kiln.files"] = { absolute = kiln.files.absolute, read_text = kiln.files.read }
  modules["kiln.core"] = { kind = kiln.files.kind }
end

--- Like `namer`, but with names that are fit to be stored, and not to be required.
---@param is_transparent? fun(name: string): boolean picks the modules that count by their content,
---and so get no reduction. If it is given, only kiln's own Lua functions are reduced to names.
---@return kiln.Namer
function M.namer_for_digest(is_transparent)
  local modules = plain.copy(package.loaded)
  if type(modules.kiln) == "table" then add_first_names(modules, modules.kiln) end
  return new_namer(modules, is_transparent)
end

return M
