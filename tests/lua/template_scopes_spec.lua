-- Tests that a template forgets a variable's type at the end of the variable's block.
local kiln = require "kiln"

require "support.sandbox"(before_each, after_each)

it("an epilogue takes its value's type from the variable that is in scope", function()
  local template = kiln.template {
    name = "shadowed",
    grid = function()
      return 1
    end,
    source = [[
      $(signature("out[N]"))
      $(let("x", "fp32", 0.75))
      $(loop("j", 0, 1))
        $(let("x", "i32", 0))
        $(let("y", "i32", 0))
      $(done())
      float y = 0.25;
      $(store("out", { 0 }, "x"))
      $(store("out", { 1 }, "y"))
    ]],
  }
  local arguments = { out = kiln.tensor("fp32", { shape = 2 }) }
  template:instantiate { backend = "c", arguments = arguments, epilogue = "2 * value" }(arguments)
  assert.same({ 1.5, 0.5 }, { arguments.out:pointer()[0], arguments.out:pointer()[1] })
end)
