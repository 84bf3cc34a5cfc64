-- Loads a shared library as a Lua table of typed functions, and unloads it when nothing reaches it
-- any more. `ffi.load` will not do: its declarations are global, so two kernels could not give one
-- name two signatures, and it does not notice an older build that is still loaded.
-- core/loader does the loading and its checks, and calls.lua wraps each function.
local caches = require "kiln.store"
local calls = require "kiln.load.calls"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local signatures = require "kiln.base.signatures"

local M = {}

--- Is called when a kernel has loaded an OpenMP runtime that takes locks of its own before a fork.
M.on_fork_locks = nil ---@type fun()?

--- What a library's table and its functions share. Any of them keeps the library loaded.
---@class kiln.LibraryState
---@field path string
---@field functions table<string, string> the signatures, by name
---@field handle? kiln.Handle nil once it is closed
---@field calls_back? boolean whether any of its functions takes a function
---@field kept? any what `keep_with` was given

local states = setmetatable({}, { __mode = "k" }) ---@type table<table, kiln.LibraryState>
local open_states = setmetatable({}, { __mode = "k" }) ---@type table<kiln.LibraryState, true>
local loaded_at_most = 0 -- An upper bound on the libraries that are loaded; counting them is slow.

-- What to advise for each problem that `core.open_library` reports.
local ADVICE = {
  shadowed = ": rename it, or link it in among `objects`",
  shared = ": if the compiler links in an archive by itself, name that in the request too,"
    .. ' as with flags = { "-static-libstdc++" }',
}

local Library = {}

--- A library's table has only the declared functions, so any other name is a mistake.
function Library.__index(library, name)
  if not states[library].handle then
    errors.raise("usage", "cannot use %s: its library has been closed", name)
  end
  local hint = next(library) and errors.suggest(name, library) or "it declares none"
  errors.raise("usage", "'%s' is not among the request's `functions`; %s", name, hint)
end

function Library.__tostring(library)
  return "kiln library " .. states[library].path
end

---@return integer count the number of distinct libraries that are open
local function count_loaded()
  local is_counted = {}
  local count = 0
  for state in pairs(open_states) do
    if not is_counted[state.path] then count = count + 1 end
    is_counted[state.path] = true
  end
  return count
end

--- Enforces the setting max_libraries. Each library takes about five of the process's 65,530 memory
--- mappings, and a host that has none left fails in ways that it cannot report.
local function make_room()
  local limit = config.values.max_libraries
  if loaded_at_most >= limit then
    collectgarbage()
    loaded_at_most = count_loaded()
  end
  if loaded_at_most >= limit then
    errors.raise("limit", "%d libraries are loaded: kiln.close some, or raise max_libraries", limit)
  end
  loaded_at_most = loaded_at_most + 1
end

---@param path string
---@return kiln.Handle
---@return boolean stands_alone whether it needs no other library
local function open_handle(path)
  local may_have_changed = not caches.holds_path(path)
  local handle, problem, subject = core.open_library(path, may_have_changed)
  if problem == "outdated" then
    -- What keeps the old build loaded may be garbage, which can take two cycles to finalise.
    collectgarbage()
    collectgarbage()
    handle, problem, subject = core.open_library(path, may_have_changed)
  end
  if handle then return handle, problem end
  if problem == "outdated" then
    local advice = "kiln.close the libraries that use that one, or start a new process"
    errors.raise("load", "cannot load %s: an older or other build is loaded; %s", subject, advice)
  end
  local advice = ADVICE[problem] or ""
  if subject:find "noexec$" then advice = ": set KILN_CACHE_DIR to a folder on another" end
  error(errors.new("load", "cannot load a library: %s%s", subject, advice))
end

--- Raises the error for a missing symbol. The usual cause is that C++ has mangled its name.
---@param path string
---@param name string
---@return any never
local function raise_missing(path, name)
  local mangled = "%z_Z" .. #name .. name:gsub("%p", "%%%0")
  local advice = "check its spelling, and that it is not static, inline or of hidden visibility"
  if (files.read(path) or ""):find(mangled) then advice = 'declare it extern "C"' end
  errors.raise("load", "the library has no function '%s': %s", name, advice)
end

--- Whether a library can throw. An unwinder that is linked in statically may be hidden, but it
--- still asks the C library where each frame's tables are.
---@param handle kiln.Handle
---@return boolean
local function has_unwinder(handle)
  return handle:reaches "_Unwind_RaiseException"
    or handle:mentions "_dl_find_object"
    or handle:mentions "dl_iterate_phdr"
end

--- Raises an error unless `functions` maps names to C signatures.
---@param functions table<string, string>
---@return boolean calls_back whether any takes a function
function M.check(functions)
  local calls_back = false
  if type(functions) ~= "table" then errors.raise("usage", "functions must be a table") end
  for name, text in pairs(functions) do
    if type(name) ~= "string" then
      errors.raise("usage", 'functions maps names to signatures: { add = "int (int, int)" }')
    end
    calls_back = signatures.parse(name, text).takes_function or calls_back
  end
  return calls_back
end

--- Loads a shared library. It is unloaded by `close`, or when neither it nor any of its functions
--- is reachable.
---@param path string the library's file, or a bare name for the dynamic loader to search for
---@param functions? table<string, string> the signatures, such as { add = "int (int, int)" }
---@return table<string, function>
function M.open(path, functions)
  if type(path) ~= "string" then errors.raise("usage", "kiln.library needs a path") end
  functions = functions or {}
  local calls_back = M.check(functions)
  make_room()
  local handle, stands_alone = open_handle(path)
  local library = {}
  -- The rare field is added separately, because a fifth field would double the table's size.
  local state = { path = path, functions = functions, handle = handle, kept = nil }
  if calls_back then state.calls_back = true end
  if not stands_alone then
    if handle:adopt_openmp() and M.on_fork_locks then M.on_fork_locks() end
    -- A shared C++ runtime leaks memory each time that it is unloaded, so it is kept loaded.
    if not handle:symbol "__cxa_throw" then handle:pin "__cxa_throw" end
  end
  local may_throw = not stands_alone and has_unwinder(handle)
  for name, text in pairs(functions) do
    local address = handle:symbol(name) or raise_missing(path, name)
    library[name] = calls.wrap(state, name, signatures.parse(name, text), address, may_throw)
  end
  states[library] = state
  open_states[state] = true
  return setmetatable(library, Library)
end

---@param library any
---@return kiln.LibraryState
local function state_of(library)
  return states[library] or error(errors.new("usage", "expected a library that kiln loaded"))
end

--- Returns the address of one of a library's own symbols, to hand to C. The address is valid for as
--- long as the library stays loaded.
---@param library table what `kiln.load` or `kiln.library` returned
---@param name string the symbol's name, which need not be among the declared functions
---@return ffi.cdata*
function M.address(library, name)
  local state = state_of(library)
  if not state.handle then errors.raise("usage", "cannot find %s: the library is closed", name) end
  return ffi.cast("void *", state.handle:symbol(name) or raise_missing(state.path, name))
end

--- If a value is a library or one of its functions, returns the library's state and the function's
--- name.
---@param value any
---@return kiln.LibraryState?
---@return string?
function M.behind(value)
  if type(value) == "function" then return calls.behind(value) end
  return states[value]
end

--- Keeps a value alive for as long as a library is loaded.
---@param library any a library; anything else is ignored
---@param value any
function M.keep_with(library, value)
  local state = library ~= nil and states[library]
  if state then state.kept = value end
end

--- Whether the caller of `close` is a callback from the library, which would then return into
--- unmapped code.
---@param state kiln.LibraryState
---@return boolean
local function is_running(state)
  for level = 1, math.huge do
    local frame = debug.getinfo(level, "f")
    if not frame then break end
    if calls.behind(frame.func) == state then return true end
  end
  return false
end

--- Unloads a library. Any later use of it, or of a function taken from it, is an error.
---@param library table what `kiln.load` or `kiln.library` returned
function M.close(library)
  local state = state_of(library)
  if is_running(state) then
    errors.raise("usage", "cannot close a library from a callback that it is running")
  end
  if state.handle then state.handle:close() end
  state.handle = nil
  state.kept = nil
  open_states[state] = nil
  for name in pairs(library) do
    library[name] = nil
  end
end

return M
