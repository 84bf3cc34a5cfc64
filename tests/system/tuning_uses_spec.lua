-- Tests that stored results and winners go stale when a file that a candidate uses is edited.
local disk = require "support.disk"
local dlpack = require "support.dlpack"
local ffi = require "ffi"
local kiln = require "kiln"
local process = require "support.process"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)

-- The only candidate multiplies by an expression, and is right while that is 2.
local CONTEST = [[
  local tuning = require "support.tuning"
  local function call(a)
    local by, x, y = %s, a.x:pointer(), a.y:pointer()
    for i = 0, a.n - 1 do y[i] = by * x[i] end
  end
  local ok, result = pcall(tuning.run, nil, { candidates = { call } })
  print(ok and result.outcome or result.kind)]]

local function tune(expression, env)
  return box:run(CONTEST:format(expression), { env = env })
end

local function write_number(number)
  box:write("by.txt", number .. "\n")
  box:write("by.lua", "return " .. number)
  box:write("by.c", ("int by(void) { return %d; }"):format(number))
  process.run { "gcc", "-shared", "-fPIC", box:path "by.c", "-o", box:path "by.so" }
end

local MODULE = 'require "by"'

describe("a stored winner", function()
  for way, expression in pairs {
    ["io.open"] = 'io.open("by.txt"):read "*n"',
    ["io.lines"] = 'tonumber(io.lines "by.txt"())',
    ["dofile"] = 'dofile "by.lua"',
    ["kiln.files.read"] = 'tonumber(kiln.files.read "by.txt")',
    ["kiln.library"] = 'kiln.library("./by.so", { by = "int (void)" }).by()',
    ["ffi.load"] = '(require("ffi").cdef "int by(void);" or require("ffi").load "./by.so").by()',
  } do
    it("goes stale with an edit to what it reads through " .. way, function()
      write_number(2)
      assert.same({ "tuned", "recalled" }, { tune(expression), tune(expression) })
      write_number(3)
      assert.equal("miss", tune(expression, { KILN_TUNE = "never" }))
      assert.equal("tune", tune(expression))
    end)
  end

  it("stays valid though its function keeps a file of its own", function()
    local expression = 'io.open("notes", "a"):close() and #io.open("notes"):read "*a" * 0 + 2'
    assert.equal("tuned", tune(expression))
    box:write("notes", "more")
    assert.equal("recalled", tune(expression))
  end)

  it("goes stale when its module's name finds another file", function()
    write_number(2)
    assert.equal("tuned", tune(MODULE))
    box:write("first/by.lua", "return 3")
    local script = 'package.path = "first/?.lua;" .. package.path ' .. CONTEST:format(MODULE)
    assert.equal("tune", box:run(script))
  end)

  it("is imported only to where its modules are the same", function()
    write_number(2)
    tune(MODULE)
    local exported = kiln.winners.export()
    box:setenv("KILN_CACHE_DIR", box:path "other")
    kiln.winners.import(exported)
    disk.remove(box:path "by.lua")
    box:write("moved/by.lua", "return 2")
    local script = 'package.path = "moved/?.lua;" .. package.path ' .. CONTEST:format(MODULE)
    assert.equal("recalled", box:run(script))
    box:write("moved/by.lua", "return 3")
    assert.equal("tune", box:run(script))
  end)
end)

describe("a winning kernel that is given all its arguments", function()
  it("refuses a tensor that it would misread", function()
    local result, y = tuning.run { NAP = { 0 } }, kiln.tensor("fp32", { shape = 4 })
    local numbers = ffi.new("float[8]", 1, 2, 3, 4, 5, 6, 7, 8)
    for message, x in pairs {
      ["the strides %[2%]"] = kiln.tensor(numbers, { shape = { 4 }, strides = { 2 } }),
      ["has the shape %[3%]"] = kiln.tensor(numbers, { shape = { 3 } }),
      ["has 2 dimensions"] = kiln.tensor(numbers, { shape = { 2, 2 } }),
      ["holds i32"] = kiln.tensor("i32", { shape = 4 }),
      ["the strides %[0%]"] = dlpack.floats("DLTensor", numbers, { 4 }, { 0 }),
    } do
      assert.matches(message, box.failure(result, { x = x, y = y, n = 4 }).message)
    end
    result { x = dlpack.floats("DLTensor", numbers, { 4 }), y = y, n = 4 }
    assert.equal(8, y:pointer()[3])
  end)

  it("makes no garbage in checking them", function()
    local script = [[
      local result = require("support.tuning").run { NAP = { 0 } }
      local named = { x = kiln.tensor("fp32", { shape = 4 }), y = require("ffi").new "float[4]", n = 4 }
      local function loop() for _ = 1, 20000 do result(named) end end
      loop()
      collectgarbage "stop"
      local before = collectgarbage "count"
      loop()
      print(collectgarbage "count" - before < 50)]]
    assert.equal("true", box:run(script))
  end)
end)
