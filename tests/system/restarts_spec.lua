-- A request starts again when an artifact that it stages is deleted, but not for ever.
local kiln = require "kiln"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

it("a step that deletes the artifact that it was given fails with its own words", function()
  local script = 'chmod -R u+w "$0"; rm -rf "$0"; echo "the real cause" >&2; exit 1'
  local failure = box.failure(kiln.build, "command", {
    files = { ["in"] = store.text(1):file() },
    steps = { { "sh", "-c", script, box.cache .. "/v1/objects" } },
    outputs = {},
  })
  assert.matches("the real cause", failure.message)
end)
