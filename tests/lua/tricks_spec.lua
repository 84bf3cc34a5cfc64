-- Keeps three fragile shortcuts out of the Lua sources.
--
-- * System calls belong in the core. An FFI declaration of one is checked by no header, and its
--   constants and structures differ between architectures.
-- * The JIT's settings belong to the host, which shares the Lua state with kiln.
-- * An upvalue's name is debugging information, which stripped bytecode lacks.
local disk = require "support.disk"
local plain = require "kiln.base.plain"
local process = require "support.process"

--- The only functions of the process that Lua may call through the FFI. None is a system call.
local ALLOWED = {
  dlerror = true,
  dlopen = true,
  dlsym = true,
  gnu_get_libc_version = true,
  mallopt = true,
  memcmp = true,
  pthread_self = true,
}

--- Returns the code of each Lua file without its comments, by its path from the root.
local function lua_sources()
  local texts = {}
  local found =
    process.run { "find", disk.root .. "/lua", disk.root .. "/plugins", "-name", "*.lua" }
  for path in found:gmatch "[^\n]+" do
    texts[path:sub(#disk.root + 2)] = disk.read(path):gsub("%-%-[^\n]*", "")
  end
  return texts
end

--- Returns the functions that some code takes from the C library and should not. A use of the whole
--- namespace could reach any function, so it counts too.
local function forbidden_functions(code)
  local found = {}
  local symbols = {}
  for alias, symbol in code:gmatch '([%w_]+)%b()%s*__asm__%s*%("([%w_]+)"%)' do
    symbols[alias] = symbol
    if not ALLOWED[symbol] then found[symbol] = true end
  end
  for use in code:gmatch "ffi%.C%f[^%w_]([.%[]?[%w_]*)" do
    local name = use:match "^%.(.*)"
    -- The C backend looks a user's own symbol up by index, and never calls it.
    local is_allowed = use == "[symbol" or symbols[name] or ALLOWED[name]
    if not is_allowed then found[name or "ffi.C"] = true end
  end
  if code:find "ffi%.load[%s(]*[\"']l?i?b?c[.\"']" then found.libc = true end
  return table.concat(plain.sorted_keys(found), " ")
end

describe("the Lua sources", function()
  local sources = lua_sources()

  it("make no system call through the FFI", function()
    assert.is_string(sources["lua/kiln.lua"])
    for path, code in pairs(sources) do
      assert.equal("", forbidden_functions(code), path)
    end
  end)

  it("would be caught making one", function()
    assert.equal("fork", forbidden_functions 'ffi.cdef [[int my_fork(void) __asm__("fork");]]')
    assert.equal("close", forbidden_functions "ffi.C.close(0) ffi.C.memcmp(a, b, 1)")
    assert.equal("ffi.C", forbidden_functions "local C = ffi.C\n")
    assert.equal("libc", forbidden_functions 'local C = ffi.load "libc.so.6"')
  end)

  it("leave the JIT's settings alone", function()
    for path, code in pairs(sources) do
      assert.is_nil(code:find "jit%.opt", path)
    end
  end)

  it("read upvalues only to pickle a closure or to digest it", function()
    for path, code in pairs(sources) do
      local may_read = path:find "^lua/kiln/pickle/" or path == "lua/kiln/memo/digests.lua"
      assert(may_read or not code:find "getupvalue", path)
    end
  end)
end)
