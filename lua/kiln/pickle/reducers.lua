-- What cannot be copied to another process, but can be made again there. A recipe is a maker's name
-- and its arguments; kiln.parcels carries it out.
local artifacts = require "kiln.engine.artifacts"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"

local M = {}

--- Numbers and arrays of them. Other types rest on declarations that the other process lacks.
---@param value any
---@return any[]?
local function of_cdata(value)
  local name = dtypes.c_type(value)
  local dtype = dtypes.find(name:gsub("^const ", ""):match "^([%w_ ]-)%f[%W] ?[^%w_ ]" or name)
  if not (dtype and dtype.is_native) then return nil end
  if tostring(value):find "^ctype<" then return { "ctype", name } end
  if name:find "[*(&]" then return nil end
  if name:find "%]$" then return { "array", name, ffi.string(value, ffi.sizeof(value)) } end
  return { "number", name, ffi.string(ffi.new(name .. "[1]", value), dtype.size) }
end

---@param value any
---@return any[]?
local function of_object(value)
  local artifact, output = artifacts.behind(value)
  if artifact then
    local request = artifacts.origin(artifact).request
    return { "artifact", artifact.backend, request, artifact.digest, output }
  end
  local class = type(value) == "table" and getmetatable(value)
  if type(class) ~= "table" then return nil end
  local state = rawget(class, "state") ---@type kiln.JitState?
  if type(state) == "table" and state.definition then
    local spec = plain.copy(state.spec)
    spec.file = state.definition.request.file
    return { "kernel", spec, state.definition.cwd or false, state.definition.text }
  end
  return rawget(value, "driver")
    and rawget(value, "context")
    and { "device", value.kind, value.index }
end

---@param value any
---@return any[]?
function M.recipe(value)
  if type(value) == "cdata" then return of_cdata(value) end
  local state, name = library.behind(value)
  if state then return { "library", state.path, state.functions, name } end
  return type(value) == "table" and of_object(value) or nil
end

---@param a string
---@param b string
---@return boolean
local function is_shorter(a, b)
  return #a < #b or #a == #b and a < b
end

---@param module string
---@param value any
---@param is_c_only? boolean
---@return boolean
local function is_known_by_name(module, value, is_c_only)
  local kind = type(value)
  if module == "_G" or is_c_only then
    return kind == "function" and debug.getinfo(value, "S").what == "C"
  end
  return kind == "function" or kind == "userdata" or kind == "table" and module == "kiln"
end

--- A recipe for each loaded module and its functions. Of several names, the shortest is taken.
--- Where any are opened, only kiln's Lua functions get one, since a program may add to LuaJIT's.
---@param opens? fun(module: string): boolean picks those that get none themselves
---@return table<any, string[]>
function M.modules(opens)
  local recipes, names = {}, plain.sorted_keys(package.loaded)
  table.sort(names, is_shorter)
  for _, name in ipairs(names) do
    local module, is_opened = package.loaded[name], opens and opens(name)
    if not is_opened then recipes[module] = recipes[module] or { "module", name } end
    local is_c_only = is_opened or opens and not tostring(name):find "^kiln%f[.%z]"
    for field, value in next, type(module) == "table" and module or {} do
      local is_named = type(field) == "string" and is_known_by_name(name, value, is_c_only)
      local earlier = is_named and recipes[value]
      if
        earlier == nil or earlier and earlier[2] == name and is_shorter(field, earlier[3] or "")
      then
        recipes[value] = { "module", name, field }
      end
    end
  end
  return recipes
end

return M
