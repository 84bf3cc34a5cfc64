-- What a memo's function rests on: its code, and all that it captures, in modules too.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local makers = require "kiln.pickle.reducers"
local packer = require "kiln.pickle.pickler"
local tasks = require "kiln.async.tasks"

local M = {}

local BUILT_IN = " kiln _G bit coroutine debug ffi io jit math os package string table "

--- kiln's modules and LuaJIT's count by their names, and any other by what it holds.
---@param module any
---@return boolean
local function is_opened(module)
  if backends.find_helper(module) then return true end
  return not BUILT_IN:find((" %s "):format(tostring(module):match "^[^.]*"), 1, true)
end

local named, named_of = {}, 0

--- Naming every function takes far longer than a hit, so it is done again only for a new module.
---@return table<any, string[]>
local function names()
  local count = 0
  for _ in pairs(package.loaded) do
    count = count + 1
  end
  if count ~= named_of then
    named, named_of = makers.modules(is_opened), count
  end
  return named
end

local contents = setmetatable({}, { __mode = "k" }) ---@type table<kiln.LibraryState, string>

--- A library's path would differ between caches, and stay the same if it were rebuilt in place.
---@param state kiln.LibraryState
---@return string
local function content_of(state)
  if not contents[state] then
    local path = state.path
    contents[state] = core.hash(path:find "/" and files.read(path) or path)
  end
  return contents[state]
end

--- A structure or an array counts by its bytes, and an enum or a complex number by its text.
--- Pointers and types do not count, since their addresses and numbers differ between processes.
---@param value any
---@return any[]?
local function content_of_cdata(value)
  local size = type(value) == "cdata" and ffi.sizeof(value)
  if not size or dtypes.c_type(value):find "%*" or tostring(value):find "^ctype<" then
    return nil
  end
  local is_memory, bytes = pcall(ffi.string, value, size)
  return { "cdata", is_memory and bytes or tostring(value) }
end

--- A tuned kernel counts by its definition and its winners so far. Its dispatcher holds addresses.
---@param value any
---@return any[]?
local function content_of_tuned(value)
  local class = type(value) == "table" and debug.getmetatable(value)
  local tuned = class and rawget(class, "tuned") ---@type kiln.Tuned?
  if type(tuned) ~= "table" or not rawget(tuned, "kernel") then return nil end
  local winners = {}
  for i, result in ipairs(tuned.results) do
    winners[i] = result.winner.name
  end
  return { "tuned", tuned.kernel, tuned.spec, winners }
end

---@param value any
---@return any[]?
local function recipe_of(value)
  if futures.is_future(value) then
    local result, failure = value:try()
    return { "future", failure == nil, result }
  end
  local artifact, output = artifacts.behind(value)
  if artifact then return { "artifact", artifact.digest, output } end
  local state, name = library.behind(value)
  if state then return { "library", content_of(state), state.functions, name } end
  return makers.recipe(value) or content_of_cdata(value) or content_of_tuned(value)
end

--- A module is not run for the sake of a digest: until it is loaded, its file's code stands for it.
---@param name string
---@return any
local function module_of(name)
  if not is_opened(name) then return name end
  if package.loaded[name] then return package.loaded[name] end
  if package.preload[name] then return package.preload[name] end
  local path = backends.find_helper(name) or package.searchpath(name, package.path)
  return path and loadfile(path) or name
end

---@param compute function
---@return string
local function digest_now(compute)
  local modules, required = nil, {}
  local is_lua = debug.getinfo(compute, "S").what ~= "C"
  return packer.fingerprint(compute, function(value)
    if is_lua and rawequal(value, compute) then return nil end -- Most need no names at all.
    modules = modules or names()
    return modules[value] or recipe_of(value)
  end, function(name)
    required[name] = required[name] or module_of(name)
    return required[name]
  end)
end

local origins = {} ---@type table<string, string> by the digest that a computation left behind

--- Raises an error that says why, if there is none.
---@param compute function
---@return string
function M.digest(compute)
  local digest = digest_now(compute)
  return origins[digest] or digest
end

--- To be called before a computation; what it gives, after. A counter or a table that the function
--- has changed by itself does not make it another. If other tasks ran, the change may be theirs.
---@param compute function
---@param digest string
---@return fun()
function M.watch(compute, digest)
  local is_alone, resumed = next(futures.waiters) == nil, tasks.resumed
  return function()
    if not (is_alone or tasks.resumed == resumed) then return end
    local after = digest_now(compute)
    if after ~= digest then origins[after] = digest end
  end
end

return M
