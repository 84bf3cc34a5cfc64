-- Runs commands through kiln-cc, and describes what came of them.
local disk = require "support.disk"
local json = require "dkjson"
local posix = require "support.posix"
local process = require "support.process"

local M = {}

M.program = disk.tree .. "/bin/kiln-cc"

--- Runs a command through kiln-cc, and returns the ended process.
function M.run(box, argv, options)
  return box:spawn({ M.program, unpack(argv) }, options):wait()
end

--- What `kiln cache stats --json` reports.
function M.stats(box)
  return json.decode(box:kiln("cache", "stats", "--json"):output())
end

--- Calls a function, and returns how its runs of kiln-cc were counted, such as "hit", or
--- "uncached: " and the reason.
function M.outcome(box, action)
  box:kiln("cache", "stats", "--zero"):output()
  action()
  local stats = M.stats(box)
  local words = {}
  for _ = 1, stats.misses do
    table.insert(words, "miss")
  end
  for _ = 1, stats.hits do
    table.insert(words, "hit")
  end
  for _, each in ipairs(stats.reasons) do
    table.insert(words, "uncached: " .. each.reason)
  end
  return table.concat(words, ", ")
end

--- Waits for the processes that kiln-cc has left to build headers, for commands below a folder.
function M.await_headers(folder)
  local function is_builder(pid_folder)
    local cwd = posix.unistd.readlink(pid_folder .. "/cwd") or ""
    if cwd:find(folder, 1, true) ~= 1 then return false end
    local is_read, command = pcall(disk.read, pid_folder .. "/cmdline")
    return is_read and command:find "builder%.lua" ~= nil
  end
  for _, pid_folder in ipairs(disk.list "/proc") do
    process.eventually(function()
      return not is_builder(pid_folder)
    end, "a header to be built", 600)
  end
end

--- Maps each path below a folder to its kind, mode and content.
function M.tree(folder)
  local tree = {}
  local function visit(parent)
    for _, path in ipairs(disk.list(parent)) do
      local mode = posix.sys.stat.lstat(path).st_mode
      local content = ""
      if posix.sys.stat.S_ISLNK(mode) ~= 0 then content = posix.unistd.readlink(path) end
      if posix.sys.stat.S_ISREG(mode) ~= 0 then content = disk.read(path) end
      if posix.sys.stat.S_ISDIR(mode) ~= 0 then visit(path) end
      tree[path:sub(#folder + 2)] = ("%o "):format(mode) .. content
    end
  end
  visit(folder)
  return tree
end

return M
