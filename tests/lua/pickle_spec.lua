-- Pickling sends functions, with what they capture, to another process, and gives them digests.
local core = require "kiln.base.core"
local ffi = require "ffi"
local kiln = require "kiln"
local pickle = require "kiln.pickle"

local box = require "support.sandbox"(before_each, after_each)

local function elsewhere(action)
  box:write("pickle", pickle.pack(action))
  return box:run [[print(require("kiln.pickle").unpack(disk.read "pickle")())]]
end

describe("a pickle", function()
  it("carries tables with cycles and classes, and upvalues that functions share", function()
    local Counter = {}
    Counter.__index = Counter
    local total, counter = 0, setmetatable({ step = 2, [true] = false }, Counter)
    counter.self = counter
    function Counter:add()
      total = total + self.step
    end
    assert.equal(
      "4\tfalse",
      elsewhere(function()
        counter.self:add()
        counter:add()
        return total, counter[true]
      end)
    )
    assert.equal(0, total)
  end)

  it("carries globals, each function's from its own environment", function()
    local function reader(value)
      return setfenv(loadstring "return math.max(SIZE, 1)", { SIZE = value, math = math })
    end
    local first, second = reader(3), reader(4)
    assert.equal(
      "3\t4",
      elsewhere(function()
        return first(), second()
      end)
    )
  end)

  it("carries FFI numbers, arrays and types", function()
    local wide, list = ffi.new("uint64_t") - 1, ffi.new("float[?]", 3, 1, 2, 3)
    local grid, pointer, cast =
      ffi.new("int[2][2]", { { 1, 2 }, { 3, 4 } }), ffi.typeof "float *", ffi.cast
    assert.equal(
      "18446744073709551615ULL\t3\t4",
      elsewhere(function()
        return wide, cast(pointer, list)[2], grid[1][1]
      end)
    )
  end)

  it("carries libraries, their functions, artifacts and kernels", function()
    local request =
      { source = "int next(int n) { return n + 1; }", functions = { next = "int (int)" } }
    local library, artifact, lone =
      kiln.load("c", request), kiln.build("c", request), kiln.load("c", request).next
    local kernel =
      kiln.jit { backend = "c", name = "set", parameters = { "x" }, source = "*x = 7;" }
    assert.equal(
      "3\t7",
      elsewhere(function()
        local x = ffi.new "int[1]"
        kernel[1](x)
        return library.next(lone(artifact:load().next(0))), x[0]
      end)
    )
  end)

  it("names the part that cannot be pickled", function()
    local settings = { memory = ffi.cast("float *", 16), file = io.stdout }
    local failure = box.failure(pickle.pack, function()
      return settings
    end)
    assert.matches("'settings.memory' is a cdata<float %*>, which cannot be sent", failure.message)
  end)
end)

describe("a digest", function()
  local TEXT = [[
    local limit, names = %s, { a = 1, b = 2, c = 3, d = 4, e = 5 }
    return function(n)
      local t = { p = 1, q = 2, r = 3, s = 4, u = function() return %s end }
      for i = 1, n do t.p = t.p + names.a * limit end
      return t
    end]]

  local function digest(...)
    return pickle.digest(loadstring(TEXT:format(...))())
  end

  it("is the same in other processes, on other lines, and once the code is hot", function()
    local hot = loadstring("\n\n" .. TEXT:format(1, 2))()
    hot(1000)
    assert.equal(digest(1, 2), pickle.digest(hot))
    box:write("text.lua", TEXT:format(1, 2))
    for _ = 1, 4 do
      assert.equal(
        digest(1, 2),
        box:run [[print(require("kiln.pickle").digest(dofile "text.lua"))]]
      )
    end
  end)

  it("names kiln's functions as the first release did, wherever their modules now are", function()
    local RELEASED = {
      ["device.open"] = { "kiln.device", "open" },
      ["files.absolute"] = { "kiln.files", "absolute" },
      ["files.kind"] = { "kiln.core", "kind" },
      ["files.read"] = { "kiln.files", "read_text" },
      ["lines.map"] = { "kiln.lines", "map" },
      ["store.get"] = { "kiln.texts", "get" },
    }
    for path, name in pairs(RELEASED) do
      local group, field = path:match "(.*)%.(.*)"
      local nodes = { { "made", "module", unpack(name) } }
      assert.equal(core.hex(core.digest({ 1 }, nodes)), pickle.digest(kiln[group][field]), path)
    end
  end)

  it("gives a value that has several names the shortest module, and then field", function()
    local function shared() end
    local module = { longer = shared, f = shared }
    package.loaded["pickled.long"] = module
    package.loaded["pickled.b"] = module
    package.loaded["pickled.a.long"] = { a = shared }
    local digests = { pickle.digest(module), pickle.digest(shared) }
    for _, name in ipairs { "long", "b", "a.long" } do
      package.loaded["pickled." .. name] = nil
    end
    assert.same({
      core.hex(core.digest({ 1 }, { { "made", "module", "pickled.b" } })),
      core.hex(core.digest({ 1 }, { { "made", "module", "pickled.b", "f" } })),
    }, digests)
  end)

  it("covers the fields that a constructor computes, alike in every release of LuaJIT", function()
    local function digest_of(fields)
      return pickle.digest(loadstring("local a = ... return { " .. fields .. " }"))
    end
    assert.equal("1cde1d64aad5d8110661536ea01343ed", digest_of "grid = a.n, size = 1")
    assert.are_not.equal(digest_of "grid = a.n, size = 1", digest_of "grid = a.n, size = 2")
    assert.are_not.equal(digest_of "grid = a.n", digest_of "block = a.n")
  end)

  it("changes with what is captured, and with an inner function", function()
    assert.are_not.equal(digest(1, 2), digest(2, 2))
    assert.are_not.equal(digest(1, 2), digest(1, 2.5))
    assert.are_not.equal(digest(1, "'a'"), digest(1, "'b'"))
  end)
end)
