-- The JSON that kiln writes.
local json = require "kiln.base.json"

it(
  "a table that holds itself is named as the cause, and one that is only shared is written",
  function()
    local shared, cycle = { 0.1 + 0.2 }, {}
    cycle.inner = cycle
    assert.matches("reference cycle", select(2, pcall(json.encode, cycle)))
    assert.equal("[[0.30000000000000004],[0.30000000000000004]]", json.encode { shared, shared })
  end
)
