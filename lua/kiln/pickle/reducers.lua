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

--- Whether a module's member is reduced to its name, and not copied.
---@param module string the module's name
---@param member any
---@param is_c_only boolean whether only functions written in C are
---@return boolean
local function is_known_by_name(module, member, is_c_only)
  local kind = type(member)
  if module == "_G" or is_c_only then
    return kind == "function" and debug.getinfo(member, "S").what == "C"
  end
  return kind == "function" or kind == "userdata" or kind == "table" and module == "kiln"
end

--- Adds the members of one module, except those that an earlier module has already named.
---@param reductions table<any, kiln.Reduction>
---@param name string
---@param module table
---@param is_c_only boolean
local function name_members(reductions, name, module, is_c_only)
  for field, member in next, module do
    if type(field) == "string" and is_known_by_name(name, member, is_c_only) then
      local earlier = reductions[member]
      if not earlier or earlier[2] == name and is_shorter(field, earlier[3] or "") then
        reductions[member] = { "module", name, field }
      end
    end
  end
end

---@param modules table<string, any> by name
---@param is_transparent? fun(name: string): boolean
---@return table<any, kiln.Reduction>
local function name_modules(modules, is_transparent)
  local reductions = {}
  local names = plain.sorted_keys(modules)
  table.sort(names, is_shorter)
  for _, name in ipairs(names) do
    local module = modules[name]
    local is_named = not (is_transparent and is_transparent(name))
    if is_named and not reductions[module] then reductions[module] = { "module", name } end
    -- A program may add Lua functions of its own to LuaJIT's modules, such as `string`.
    local is_kilns = is_named and tostring(name):find "^kiln%f[.%z]"
    local is_c_only = is_transparent ~= nil and not is_kilns
    if type(module) == "table" then name_members(reductions, name, module, is_c_only) end
  end
  return reductions
end

--- Returns a reduction for each loaded module and each of its functions: { "module", name, field }.
--- A value with several names gets the shortest, so that the order of loading does not matter.
---@return table<any, kiln.Reduction>
function M.modules()
  return name_modules(package.loaded)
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

--- Like `modules`, but with names that are fit to be stored, and not to be required.
---@param is_transparent? fun(name: string): boolean picks the modules that count by their content,
---and so get no reduction. If it is given, only kiln's own Lua functions are reduced to names.
---@return table<any, kiln.Reduction>
function M.modules_for_digest(is_transparent)
  local modules = plain.copy(package.loaded)
  if type(modules.kiln) == "table" then add_first_names(modules, modules.kiln) end
  return name_modules(modules, is_transparent)
end

return M
