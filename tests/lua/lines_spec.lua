-- Tests that a generated module's line map lasts as long as its functions, and no longer.
local kiln = require "kiln"

require "support.sandbox"(before_each, after_each)

local function collect()
  for _ = 1, 4 do
    collectgarbage()
  end
end

it("a module's line map goes with the last of its functions", function()
  local request = { source = "return function() error 'no' end", lines = { "maker.lua:7" } }
  request.values = {}
  local functions = { kiln.load("lua", request), (kiln.load("lua", request)) }
  local _, message = pcall(functions[1])
  functions[2] = nil
  collect()
  assert.matches("^maker.lua:7", kiln.lines.translate(message))
  functions[1] = nil
  collect()
  assert.equal(message, kiln.lines.translate(message))
end)

it("a line map with no owner is kept", function()
  kiln.lines.map("unowned", { { 1, "maker.lua:9" } })
  collect()
  assert.matches("^maker.lua:9", kiln.lines.translate "unowned:1: no")
end)
