-- Computes the digest of a memo's function, so that a stored value is not reused after the function
-- has changed. The digest covers the function's code, everything that it captures, and the modules
-- that it requires. kiln.pickle.pickler does the walk, and this module says how kiln's own objects
-- and modules count.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local ffi = require "ffi"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local pickler = require "kiln.pickle.pickler"
local reducers = require "kiln.pickle.reducers"
local tasks = require "kiln.async.tasks"

local M = {}

local BUILT_IN = " kiln _G bit coroutine debug ffi io jit math os package string table "

--- Whether a module counts by its content. kiln's modules and LuaJIT's count by their names, but
--- the helpers of a user's backend are the user's code.
---@param module any its name
---@return boolean
local function is_transparent(module)
  if backends.find_helper(module) then return true end
  return not BUILT_IN:find((" %s "):format(tostring(module):match "^[^.]*"), 1, true)
end

local cached_namer ---@type kiln.Namer
local cached_count = 0 -- how many modules were loaded when `cached_namer` was made

--- Returns the namer of the values that count by their names. Finding those takes far longer than a
--- cache hit does, so it is done again only after another module has been loaded.
---@return kiln.Namer
local function namer()
  local count = 0
  for _ in pairs(package.loaded) do
    count = count + 1
  end
  if count ~= cached_count then
    cached_namer = reducers.namer_for_digest(is_transparent)
    cached_count = count
  end
  return cached_namer
end

local contents = setmetatable({}, { __mode = "k" }) ---@type table<kiln.LibraryState, string>

--- A library counts by its content. Its path would differ between caches, and would stay the same
--- if the library were rebuilt in place. A system library, which has no path, counts by its name.
---@param state kiln.LibraryState
---@return string
local function content_of(state)
  if not contents[state] then
    local path = state.path
    contents[state] = core.hash(path:find "/" and files.read(path) or path)
  end
  return contents[state]
end

--- A structure or an array counts by its bytes, and an enum by its text.
--- Pointers and types do not count, since their addresses and numbers differ between processes.
---@param value any
---@return kiln.Reduction?
local function content_of_cdata(value)
  local size = type(value) == "cdata" and ffi.sizeof(value)
  if not size or ctypes.is_type(value) then return nil end
  local described = ctypes.describe(value)
  local _, pointers =
    ctypes.innermost(described.kind == "reference" and described.element or described)
  if pointers > 0 then return nil end
  local is_memory, bytes = pcall(ffi.string, value, size)
  return { "cdata", is_memory and bytes or tostring(value) }
end

--- A tuned kernel counts by its definition and its winners so far. Its dispatcher cannot count,
--- because that holds addresses.
---@param value any
---@return kiln.Reduction?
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

--- The result of `kernel[grid]` counts as that kernel and that grid.
---@param value any
---@return kiln.Reduction?
local function content_of_launcher(value)
  local class = type(value) == "table" and debug.getmetatable(value)
  local kernel = class and rawget(class, "launches")
  return kernel and { "launcher", kernel, rawget(value, "grid") } or nil
end

--- Returns what stands for a value in the digest, or nil if the pickler should walk the value.
---@param value any
---@return kiln.Reduction?
local function reduce(value)
  if futures.is_future(value) then
    local result, failure = value:try()
    return { "future", failure == nil, result }
  end
  local artifact, output = artifacts.behind(value)
  if artifact then return { "artifact", artifact.digest, output } end
  local state, name = library.behind(value)
  if state then return { "library", content_of(state), state.functions, name } end
  return reducers.reduce(value)
    or content_of_cdata(value)
    or content_of_tuned(value)
    or content_of_launcher(value)
end

--- Returns what stands for a required module. A digest must not run a module, so until the module
--- is loaded, the code of its file stands for it.
---@param name string
---@return any
local function module_of(name)
  if not is_transparent(name) then return name end
  if package.loaded[name] then return package.loaded[name] end
  if package.preload[name] then return package.preload[name] end
  local path = backends.find_helper(name) or package.searchpath(name, package.path)
  return path and loadfile(path) or name
end

---@param compute function
---@return string digest
---@return kiln.JitState[] kernels those that the function can reach
local function digest_now(compute)
  local kernels = {}
  local is_lua = debug.getinfo(compute, "S").what ~= "C"
  local name_of -- This is fetched late, because most functions capture nothing that needs it.
  local function reduce_or_name(value)
    if is_lua and rawequal(value, compute) then return reducers.reduce_foreign(value) end
    name_of = name_of or namer()
    local reduction = name_of(value) or reduce(value)
    if reduction and reduction[1] == "kernel" then
      table.insert(kernels, getmetatable(value).state)
    end
    return reduction
  end
  local required = {}
  local function module_once(name)
    required[name] = required[name] or module_of(name)
    return required[name]
  end
  return pickler.fingerprint(compute, reduce_or_name, module_once), kernels
end

--- Maps the digest that a function had after a computation to the digest that it had before.
local originals = {} ---@type table<string, string>

--- Returns a function's digest, or raises an error that says why it has none.
---@param compute function
---@return string digest 16 raw bytes
---@return kiln.JitState[] kernels those that the function can reach. The digest has their
---definitions, but not the headers or compilers that their variants depend on.
function M.digest(compute)
  local digest, kernels = digest_now(compute)
  return originals[digest] or digest, kernels
end

--- Lets a function keep its digest when it changes what it captures, such as a counter or a table
--- of its own. If other tasks ran meanwhile, the change may be theirs, and so it counts. It always
--- counts where a host may run other code at any yield.
---@param compute function a function that is about to be called
---@param digest string its digest now
---@return fun() finish to be called when `compute` has returned
function M.ignore_own_changes(compute, digest)
  local is_alone = next(futures.waiters) == nil
  local resumed = tasks.resumed
  return function()
    if futures.host and futures.host.can_suspend() then return end
    if not (is_alone or tasks.resumed == resumed) then return end
    local after = digest_now(compute)
    if after ~= digest then originals[after] = digest end
  end
end

return M
