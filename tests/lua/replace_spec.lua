-- Tests the atomic replacement of the files that kiln writes for a user.
local files = require "kiln.base.files"

local box = require "support.sandbox"(before_each, after_each)

it("a file that cannot be written is reported without a position in kiln's source", function()
  local path = box:write("plain", "") .. "/inner"
  for _, is_private in ipairs { false, true } do
    local failure = box.failure(files.write, path, "text", is_private)
    assert.matches("^cannot write .*/inner: .*Not a directory$", failure.message)
    assert.is_nil(failure.message:find "files%.lua")
  end
end)
