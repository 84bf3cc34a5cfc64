-- Builds the programs in tests/hosts.
local disk = require "support.disk"
local process = require "support.process"

local M = { folder = disk.root .. "/tests/hosts/" }

--- Compiles sources and flags against a tree's libkiln, as `path`.
function M.build(path, tree, ...)
  local argv =
    { "gcc", "-std=c11", "-D_GNU_SOURCE", "-O1", "-g", "-I", tree .. "/include", "-o", path }
  for _, word in ipairs { ... } do
    argv[#argv + 1] = word:find "^[%w_]+%.c$" and M.folder .. word or word
  end
  local folder = tree .. "/lib"
  for _, word in ipairs { "-L" .. folder, "-Wl,-rpath," .. folder, "-lkiln", "-lm" } do
    argv[#argv + 1] = word
  end
  process.run(argv)
  return path
end

return M
