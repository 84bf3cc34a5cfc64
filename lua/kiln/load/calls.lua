-- Makes the Lua functions through which a loaded library's C functions are called. A bare FFI call
-- would crash once its library is closed, wrap a number that does not fit, and let a C++ exception
-- end the process. A wrapper prevents all three, and the JIT compiles it to the bare call and a
-- few tests.
--
-- No wrapper ends in a tail call, which would let its library be collected during a callback.
local codegen = require "kiln.base.codegen"
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local signatures = require "kiln.base.signatures"

jit.on(true, true)

local M = {}

-- The library and the name behind each wrapper. A wrapper itself keeps its library's state alive.
local states = setmetatable({}, { __mode = "kv" }) ---@type table<function, kiln.LibraryState>
local names = setmetatable({}, { __mode = "k" }) ---@type table<function, string>

---@param name string
local function raise_closed(name)
  errors.raise("usage", "cannot call %s: its library has been closed", name)
end

---@param name string
---@param what string the exception's message
local function raise_exception(name, what)
  errors.raise("exception", "%s threw a C++ exception: %s", name, what)
end

--- Raises an error if an argument is, or holds, a number that does not fit its parameter.
---@param name string
---@param signature kiln.Signature
---@param position integer
---@param bounds kiln.Bounds
---@param value any
local function check_argument(name, signature, position, bounds, value)
  local misfit = ctypes.misfit(bounds, value)
  if not misfit then return end
  local format = "argument %d of %s cannot hold %s: its signature is '%s'"
  errors.raise("usage", format, position, name, plain.show(misfit), signature.text)
end

-- The JIT compiles these tests into their caller, and lifts them out of a loop if it can.
local CHECKER = [[
local signature, bounds, holds, check = ...
return function(name$parameters)
  $tests
end]]
local TEST_TABLE = 'if type(a@) ~= "cdata" then check(name, signature, @, bounds[@], a@) end'
local TEST_NUMBER =
  "if not holds(bounds[@].range, a@) then check(name, signature, @, bounds[@], a@) end"
local CHECKED_MAX = 128 -- The FFI passes far fewer arguments, and Lua allows 200 locals.

local chunks = {} ---@type table<string, function> by their tests, which many signatures share

--- Generates the function that checks the arguments of a call with some signature.
---@param signature kiln.Signature
---@return fun(name: string, ...)
local function new_checker(signature)
  local bounds = ctypes.parameter_bounds(signature.pointer)
  local count = math.min(table.maxn(bounds), CHECKED_MAX)
  local tests = codegen.each(count, function(i)
    if not bounds[i] then return nil end
    if not (bounds[i].fields or bounds[i].element) then return TEST_NUMBER end
    return bounds[i].range and TEST_NUMBER .. "\n" .. TEST_TABLE or TEST_TABLE
  end)
  if not chunks[tests] then
    local parts = { parameters = codegen.each(count, ", a@", ""), tests = tests }
    chunks[tests] = codegen.compile("check", CHECKER, parts)
  end
  return chunks[tests](signature, bounds, ranges.holds, check_argument)
end

--- Wraps a function that cannot throw.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function wrap_direct(state, name, signature, address)
  local target = ffi.cast(signature.pointer, address)
  local check = assert(signature.check)
  return function(...)
    if not state.handle then raise_closed(name) end
    check(name, ...)
    local result = target(...)
    return result
  end
end

--- Wraps a function so that the JIT never compiles its call. LuaJIT catches C++ exceptions, and
--- allows callbacks into Lua, only while it is interpreting.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function wrap_interpreted(state, name, signature, address)
  local target = ffi.cast(signature.pointer, address) ---@type any
  local check = assert(signature.check)
  local function call(...)
    if not state.handle then raise_closed(name) end
    check(name, ...)
    local ok, result = pcall(target, ...)
    if ok then return result end
    if result == "C++ exception" then
      raise_exception(name, "its message is lost with this signature")
    end
    error(result, 0)
  end
  jit.off(call)
  return call
end

--- The library built from core/loader/catch.cpp. Its thunks forward a call inside a try block.
---@class kiln.Catcher
---@field handle kiln.Handle
---@field thunk_for fun(integers: integer, returns_float: boolean): ffi.cdata* null if there is none
---@field Call ffi.ctype* a thunk's first argument: what to call, and where to report an exception

local catcher ---@type kiln.Catcher?

--- A host that calls functions by their addresses may set this to a `void **`. It gets the address
--- of kiln_catch before any function that can throw is loaded.
M.catcher_slot = nil ---@type any
--- The address of kiln_catch, once any function that can throw has been loaded.
M.catch_address = nil ---@type lightuserdata?

---@return kiln.Catcher
local function load_catcher()
  local handle, _, reason = core.open_library(core.prefix .. "/lib/kiln/libkiln-guard.so", false)
  if not handle then error(errors.new("load", reason)) end
  M.catch_address = handle:symbol "kiln_catch"
  if M.catcher_slot then M.catcher_slot[0] = M.catch_address end
  return {
    handle = handle,
    thunk_for = ffi.cast("void *(*)(int, bool)", handle:symbol "kiln_guard") --[[@as any]],
    Call = ffi.typeof "struct { void *target; int threw; char what[500]; }",
  }
end

--- Wraps a function that may throw, so that an exception becomes a Lua error.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function wrap_catching(state, name, signature, address)
  local loaded = assert(catcher)
  local shape = signatures.shape(signature)
  local entry = shape and loaded.thunk_for(shape.integers, shape.returns_float)
  if not shape or entry == nil then return wrap_interpreted(state, name, signature, address) end
  local thunk = ffi.cast(shape.pointer, entry) ---@type any
  local call = loaded.Call(address) ---@type any
  local check = assert(signature.check)
  return function(...)
    if not state.handle then raise_closed(name) end
    check(name, ...)
    local result = thunk(call, ...)
    if call.threw ~= 0 then
      call.threw = 0
      raise_exception(name, ffi.string(call.what))
    end
    return result
  end
end

--- Returns a Lua function that calls one of a library's functions.
---@param state kiln.LibraryState
---@param name string the function's name, for errors
---@param signature kiln.Signature
---@param address lightuserdata the function's address
---@param may_throw boolean whether the library can throw a C++ exception
---@return function
function M.wrap(state, name, signature, address, may_throw)
  signature.check = signature.check or new_checker(signature)
  if may_throw and not catcher then catcher = load_catcher() end
  local wrap = may_throw and wrap_catching or wrap_direct
  -- A library that is handed a callback may keep it, and call it from any of its functions. The
  -- callback may throw, and if it is written in Lua then a compiled call would end the process.
  if state.calls_back then wrap = wrap_interpreted end
  local wrapper = wrap(state, name, signature, address)
  states[wrapper] = state
  names[wrapper] = name
  return wrapper
end

-- The JIT compiles the wrappers, but it cannot compile the making of a closure.
jit.off(M.wrap)
jit.off(new_checker, true)
jit.off(wrap_direct)
jit.off(wrap_catching)

--- Returns the state and the name that `wrap` was given, or nil if it did not make this function.
---@param wrapper function
---@return kiln.LibraryState?
---@return string?
function M.behind(wrapper)
  return states[wrapper], names[wrapper]
end

return M
