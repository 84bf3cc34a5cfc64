-- Loaded shared libraries: tables of typed functions.
local caches = require "kiln.store"
local calls = require "kiln.load.calls"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local signatures = require "kiln.base.signatures"

local M = {}

M.on_fork_locks = nil ---@type fun()? called when a kernel has brought in locks that a fork takes

--- Shared by a library and its functions, any of which keeps it loaded.
---@class kiln.LibraryState
---@field path string
---@field functions table<string, string>
---@field handle? kiln.Handle nil once closed
---@field calls_back? boolean whether any of its functions takes a function
---@field kept? any
---@field reopen? fun(): string gives a path, if `path` is only the loader's name for it

local states = setmetatable({}, { __mode = "k" }) ---@type table<table, kiln.LibraryState>
local open_states = setmetatable({}, { __mode = "k" }) ---@type table<kiln.LibraryState, true>
local loaded_at_most = 0

--- For a path that may soon go: gives the name to load it by now, and a `reopen`.
---@type table<string, fun(): string?, function?>
M.aliases = setmetatable({}, { __mode = "v" })

local ADVICE = {
  shadowed = ": rename it, or link it in among `objects`",
  shared = ": if the compiler links in an archive by itself, name that in the request too,"
    .. ' as with flags = { "-static-libstdc++" }',
}

local Library = {}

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

--- Each library takes about five of the process's 65,530 mappings, and a host with none left fails.
local function make_room()
  local limit = config.values.max_libraries
  if loaded_at_most >= limit then
    collectgarbage()
    local paths = {}
    loaded_at_most = 0
    for state in pairs(open_states) do
      loaded_at_most = loaded_at_most + (paths[state.path] and 0 or 1)
      paths[state.path] = true
    end
  end
  if loaded_at_most >= limit then
    errors.raise("limit", "%d libraries are loaded: kiln.close some, or raise max_libraries", limit)
  end
  loaded_at_most = loaded_at_most + 1
end

---@param path string
---@return kiln.Handle
---@return boolean stands_alone
local function open_handle(path)
  local may_have_changed = not caches.holds_path(path)
  local handle, problem, subject = core.open_library(path, may_have_changed)
  if problem == "outdated" then
    collectgarbage() -- What keeps the old one loaded may be garbage.
    collectgarbage()
    handle, problem, subject = core.open_library(path, may_have_changed)
  end
  if handle then return handle, problem end
  if problem == "outdated" then
    local advice = "kiln.close the libraries that use that one, or start a new process"
    errors.raise("load", "cannot load %s: an older or other build is loaded; %s", subject, advice)
  end
  local advice = ADVICE[problem]
    or subject:find "noexec$" and ": set KILN_CACHE_DIR to a folder on another"
    or ""
  error(errors.new("load", "cannot load a library: %s%s", subject, advice))
end

---@param path string
---@param name string
---@return any
local function refuse_missing(path, name)
  local mangled = "%z_Z" .. #name .. name:gsub("%p", "%%%0")
  local advice = (files.read(path) or ""):find(mangled) and 'declare it extern "C"'
    or "check its spelling, and that it is not static, inline or of hidden visibility"
  errors.raise("load", "the library has no function '%s': %s", name, advice)
end

--- One that is linked in and hidden still asks the C library where each frame's tables are.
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
---@param path string
---@param functions? table<string, string> such as { add = "int (int, int)" }
---@return table<string, function>
function M.open(path, functions)
  if type(path) ~= "string" then errors.raise("usage", "kiln.library needs a path") end
  functions = functions or {}
  local calls_back = M.check(functions)
  make_room()
  local alias, reopen
  if M.aliases[path] then
    alias, reopen = M.aliases[path]()
  end
  local handle, stands_alone = open_handle(alias or path)
  local library = {}
  -- The rarer fields are added apart, as a fifth would double every state's size.
  local state = { path = alias or path, functions = functions, handle = handle, kept = nil }
  if reopen then state.reopen = reopen end
  if calls_back then state.calls_back = true end
  if not stands_alone then
    if handle:adopt_openmp() and M.on_fork_locks then M.on_fork_locks() end
    if not handle:symbol "__cxa_throw" then handle:pin "__cxa_throw" end -- It leaks if unloaded.
  end
  local may_throw = not stands_alone and has_unwinder(handle)
  for name, text in pairs(functions) do
    local address = handle:symbol(name) or refuse_missing(path, name)
    library[name] = calls.wrap(state, name, signatures.parse(name, text), address, may_throw)
  end
  states[library], open_states[state] = state, true
  return setmetatable(library, Library)
end

---@param library any
---@return kiln.LibraryState
local function state_of(library)
  return states[library] or error(errors.new("usage", "expected a library that kiln loaded"))
end

--- The address of one of a library's own symbols, to hand to C. It is valid while the library is.
---@param library table
---@param name string
---@return ffi.cdata*
function M.address(library, name)
  local state = state_of(library)
  if not state.handle then errors.raise("usage", "cannot find %s: the library is closed", name) end
  return ffi.cast("void *", state.handle:symbol(name) or refuse_missing(state.path, name))
end

--- The state of the library that a value is, or is a function of; and that function's name.
---@param value any
---@return kiln.LibraryState?
---@return string?
function M.behind(value)
  if type(value) == "function" then return calls.behind(value) end
  return states[value]
end

--- Keeps a value alive for as long as `library` is loaded, if it is one of these.
---@param library any
---@param value any
function M.keep_with(library, value)
  local state = library ~= nil and states[library]
  if state then state.kept = value end
end

--- Whether one of its functions has called back to the caller, and so would return into nothing.
---@param state kiln.LibraryState
---@return boolean
local function is_running(state)
  local level, frame = 3, debug.getinfo(3, "f")
  while frame and calls.behind(frame.func) ~= state do
    level = level + 1
    frame = debug.getinfo(level, "f")
  end
  return frame ~= nil
end

--- Unloads a library. Any later use of it, or of a function taken from it, is an error.
---@param library table
function M.close(library)
  local state = state_of(library)
  if is_running(state) then
    errors.raise("usage", "cannot close a library from a callback that it is running")
  end
  if state.handle then state.handle:close() end
  state.handle, state.kept, open_states[state] = nil, nil, nil
  for name in pairs(library) do
    library[name] = nil
  end
end

return M
