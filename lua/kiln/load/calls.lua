-- The Lua functions that stand for loaded ones. Each compiles to the bare call and a few tests.
-- None ends in a tail call, which would let its library be collected during a callback.
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local signatures = require "kiln.base.signatures"

jit.on(true, true)

local M = {}

local guards ---@type { handle: kiln.Handle, pick: function, Call: ffi.ctype* }?

---@param name string
local function refuse(name)
  errors.raise("usage", "cannot call %s: its library has been closed", name)
end

---@param name string
---@param what string
local function rethrow(name, what)
  errors.raise("exception", "%s threw a C++ exception: %s", name, what)
end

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

-- Straight-line code, which the JIT compiles into its caller, and lifts out of a loop if it can.
local CHECK = [[
local signature, bounds, holds, check = ...
return function(name%s)
  %s
end]]
local CHECK_TABLE = 'if type(a@) ~= "cdata" then check(name, signature, @, bounds[@], a@) end'
local CHECK_NUMBER =
  "if not holds(bounds[@].range, a@) then check(name, signature, @, bounds[@], a@) end"
local CHECKED_MAX = 128 -- The FFI passes far fewer, and Lua has 200 locals.

local chunks = {} ---@type table<string, function> by the tests in each

---@param signature kiln.Signature
---@return fun(name: string, ...)
local function checker(signature)
  local bounds, names, tests = ctypes.parameter_bounds(signature.pointer), {}, {}
  for i = 1, math.min(table.maxn(bounds), CHECKED_MAX) do
    local each = bounds[i]
    names[i] = ", a" .. i
    if each and each.range then tests[#tests + 1] = CHECK_NUMBER:gsub("@", i) end
    if each and (each.fields or each.element) then tests[#tests + 1] = CHECK_TABLE:gsub("@", i) end
  end
  local body = table.concat(tests, "\n")
  chunks[body] = chunks[body]
    or assert(loadstring(CHECK:format(table.concat(names), body), "=check"))
  return chunks[body](signature, bounds, ranges.holds, check_argument)
end

--- For a library that cannot throw.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function direct(state, name, signature, address)
  local target, check = ffi.cast(signature.pointer, address), assert(signature.check)
  return function(...)
    if not state.handle then refuse(name) end
    check(name, ...)
    local result = target(...)
    return result
  end
end

--- LuaJIT's interpreter catches exceptions itself, but only its interpreter.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function interpreted(state, name, signature, address)
  local target, check = ffi.cast(signature.pointer, address), assert(signature.check) ---@type any
  local function call(...)
    if not state.handle then refuse(name) end
    check(name, ...)
    local ok, result = pcall(target, ...)
    if ok then return result end
    if result == "C++ exception" then rethrow(name, "its message is lost with this signature") end
    error(result, 0)
  end
  jit.off(call)
  return call
end

local function load_guards()
  local handle, _, reason = core.open_library(core.prefix .. "/lib/kiln/libkiln-guard.so", false)
  if not handle then error(errors.new("load", reason)) end
  return {
    handle = handle,
    pick = ffi.cast("void *(*)(int, bool)", handle:symbol "kiln_guard"),
    Call = ffi.typeof "struct { void *target; int threw; char what[500]; }",
  }
end

--- For a library that can: an exception becomes a Lua error.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@return function
local function guarded(state, name, signature, address)
  guards = guards or load_guards()
  local shape = signatures.shape(signature)
  local entry = shape and guards.pick(shape.integers, shape.returns_float)
  if not shape or entry == nil then return interpreted(state, name, signature, address) end
  local guard, call = ffi.cast(shape.pointer, entry), guards.Call(address) ---@type any, any
  local check = assert(signature.check)
  return function(...)
    if not state.handle then refuse(name) end
    check(name, ...)
    local result = guard(call, ...)
    if call.threw ~= 0 then
      call.threw = 0
      rethrow(name, ffi.string(call.what))
    end
    return result
  end
end

--- A library that is handed a function may keep it, and call it from any of its own. That may throw
--- whatever the library is; and if it is Lua's, LuaJIT ends the process unless it is interpreting.
---@param state kiln.LibraryState
---@param name string
---@param signature kiln.Signature
---@param address lightuserdata
---@param may_throw boolean
---@return function
function M.wrap(state, name, signature, address, may_throw)
  signature.check = signature.check or checker(signature)
  if state.calls_back then return interpreted(state, name, signature, address) end
  return (may_throw and guarded or direct)(state, name, signature, address)
end

-- What they make is traced, but making a closure cannot be.
jit.off(M.wrap)
jit.off(checker)
jit.off(direct)
jit.off(guarded)

--- The state and name that `wrap` was given, if it made this function.
---@param wrapper function
---@return kiln.LibraryState?
---@return string?
function M.behind(wrapper)
  local info, held = debug.getinfo(wrapper, "Su"), {}
  if info.source ~= debug.getinfo(1, "S").source then return nil end
  for i = 1, info.nups do
    local name, value = debug.getupvalue(wrapper, i)
    held[name] = value
  end
  return held.state, held.name
end

return M
