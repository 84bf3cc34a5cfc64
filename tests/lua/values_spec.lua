-- How values are encoded: the canonical form that is stored, and the messages that a host exchanges.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local function object()
  return setmetatable({}, { __index = {} })
end

describe("the canonical form", function()
  it("is spelt as the first release spelt it", function()
    local value = { "x", name = false, [true] = {}, inner = object() }
    local form = plain.canonical(value, function()
      return { 7 }
    end)
    assert.same({ { "true" }, {}, 1, "x", "inner", { { 7 } }, "name", { "false" } }, form)
    assert.same({ { "false" }, 0, { "true" }, 1 }, plain.canonical { [true] = 1, [false] = 0 })
    assert.same({ "nil" }, plain.canonical(nil))
  end)

  it("has no spelling for a function, or for an object that the hook declines", function()
    assert.matches("a function is not plain", select(2, pcall(plain.canonical, { print })).message)
    local _, failure = pcall(plain.canonical, { object() }, function() end)
    assert.matches("an object with methods", failure.message)
  end)
end)

describe("plain.map", function()
  it("replaces objects and other leaves, but not keys", function()
    local mapped = plain.map({ a = { "s", object() }, [false] = print }, type)
    assert.same({ a = { "string", "table" }, [false] = "function" }, mapped)
  end)

  it("accepts 30 levels of tables, and no more", function()
    local value = {}
    for _ = 2, 30 do
      value = { value }
    end
    assert.same(value, plain.map(value, type))
    assert.equal("limit", select(2, pcall(plain.map, { value }, type)).kind)
  end)
end)

describe("a message", function()
  local function revive(...)
    return { ... }
  end

  it("carries every type of the wire encoding", function()
    local large = "\0\0\0\0\0\0\32\0" -- 2^53
    local encoded = core.encode_message {
      { wire = "nil" },
      { false, { wire = "integer", "\5\0\0\0\0\0\0\0" }, { wire = "integer", large } },
      { wire = "map", "key", true, 2, { wire = "nil" } },
      { wire = "extension", "point", 1, 2 },
    }
    local none, list, map, extension = core.decode_message(encoded, revive)
    assert.is_nil(none)
    assert.same({ false, 5, { "integer", large } }, list)
    assert.same({ key = true }, map)
    assert.same({ "point", 1, 2 }, extension)
  end)

  it("is not accepted where a stored format is expected", function()
    assert.is_false(pcall(core.encode, { true }))
    assert.is_false(pcall(core.digest, true))
    assert.matches("malformed", select(2, pcall(core.decode, core.encode_message { true })))
  end)

  it("is rejected if it is malformed", function()
    assert.is_false(pcall(core.encode_message, { { wire = "set" } }))
    assert.is_false(pcall(core.encode_message, { { wire = "integer", "short" } }))
    assert.is_false(pcall(core.decode_message, core.encode_message { { wire = "map", 1 } }, revive))
  end)
end)
