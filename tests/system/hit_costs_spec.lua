-- Tests that a cache hit does no more work than it needs, by counting and not by timing.
local disk = require "support.disk"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local function count(text, pattern)
  return select(2, text:gsub(pattern, ""))
end

--- Runs a script, and returns what it printed, and the system calls after it opened "/begin".
local function trace(script)
  local output = box:run(script, { wrapper = { "strace", "-v", "-o", "trace" } })
  return output, disk.read(box:path "trace"):match "/begin.*"
end

describe("a request that is made alone", function()
  local FILES = 40
  local SCRIPT = [[
    local build = require("support.probe").script "cat $BOX/inputs/* | wc -c"
    build()
    build()
    io.open "/begin"
    print(build())]]

  it("reads the index once, and examines each input once, mostly from its folder", function()
    for i = 1, FILES do
      box:write(("inputs/input-%02d"):format(i), "1")
    end
    probe.age()
    local output, calls = trace(SCRIPT)
    assert.equal(FILES .. " cached", output)
    assert.equal(1, count(calls, "LOCK_SH"))
    assert.equal(FILES, count(calls, 'statx%([^"]*"[^"]*input%-%d+"'))
    assert.is_true(count(calls, 'statx%(%d+, "input%-%d+"') > FILES / 2)
    local has_unique_mounts = calls:find "stx_mask=[^,]*0x4000" or calls:find "stx_mask=[^,]*UNIQUE"
    if has_unique_mounts then assert.equal(0, count(calls, "fstatfs")) end
  end)
end)
