-- Files, for tests and benchmarks.
local posix = require "support.posix"
local process = require "support.process"

local M = {}

--- The checkout.
M.root = posix.stdlib.realpath(debug.getinfo(1, "S").source:match "^@(.*)support/" .. "..")
--- The built tree under test.
M.tree = os.getenv "KILN_TEST_TREE" or M.root .. "/build"
M.kiln = M.tree .. "/bin/kiln"

function M.temporary_folder()
  local base = posix.stdlib.realpath(os.getenv "TMPDIR" or "/tmp")
  return assert(posix.stdlib.mkdtemp(base .. "/kiln-test-XXXXXX"))
end

function M.make_folder(path)
  for stop in (path .. "/"):gmatch ".()/" do
    posix.sys.stat.mkdir(path:sub(1, stop - 1), tonumber("755", 8))
  end
  return path
end

--- Writes in place, making the folders on the way. Scripts are made executable.
function M.write(path, text)
  M.make_folder(path:match "^(.*)/")
  local file = assert(io.open(path, "wb"))
  assert(file:write(text))
  assert(file:close())
  if text:find "^#!" then posix.sys.stat.chmod(path, tonumber("755", 8)) end
  return path
end

function M.read(path)
  local file = io.open(path, "rb")
  local text = file and file:read "*a"
  if file then file:close() end
  return text
end

function M.exists(path)
  return posix.sys.stat.lstat(path) ~= nil
end

--- The paths in a folder, sorted; none if there is no folder.
function M.list(folder)
  local paths = {}
  local ok, names = pcall(posix.dirent.dir, folder)
  for _, name in ipairs(ok and names or {}) do
    if name ~= "." and name ~= ".." then paths[#paths + 1] = folder .. "/" .. name end
  end
  table.sort(paths)
  return paths
end

function M.remove(path)
  process.start({ "chmod", "-R", "u+w", path }):wait()
  process.run { "rm", "-rf", path }
end

return M
