-- For tests that run ./dev: building rewrites build/, which other tests are using.
local disk = require "support.disk"
local process = require "support.process"

local M = {}

--- Copies the checkout into a folder, and returns that. The objects come too, to save time.
function M.copy(folder)
  local build = disk.make_folder(folder .. "/build")
  for _, path in ipairs(disk.list(disk.root)) do
    local is_source = not path:find "/build$" and not path:find "/%.[^/]*$"
    if is_source then process.run { "cp", "-a", path, folder } end
  end
  for _, part in ipairs { "make", "bin", "lib", "libexec" } do
    process.run { "cp", "-a", disk.root .. "/build/" .. part, build }
  end
  return folder
end

return M
