-- Runs test files, each in a process of its own, and reads their results from TAP.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local M = {}

-- A process that is stuck in a GPU's driver may outlive SIGKILL.
local SECONDS_TO_DIE = 3

---@class test.Suite
---@field name string
---@field argv string[]
---@field env? table<string, string>
---@field cwd? string
---@field is_group? boolean whether it gets a process group, so that its children die with it
---@field is_late? boolean whether it was killed for taking too long
---@field status? integer nil if it has not ended
---@field stdout? string
---@field stderr? string
---@field seconds? number how long it ran

--- The paths of the test files. The slower kinds come first.
function M.files()
  local paths = {}
  for _, folder in ipairs { "python", "system", "lua" } do
    for _, path in ipairs(disk.list(disk.root .. "/tests/" .. folder)) do
      if path:find "/test_[^/]*%.py$" or path:find "_spec%.lua$" then table.insert(paths, path) end
    end
  end
  return paths
end

--- The name of a test file, such as "lua/plans_spec".
function M.name_of(path)
  return path:match "([^/]*/[^/]*)%.%a+$"
end

--- Whether a name holds one of the words, or there are none.
function M.is_wanted(name, words)
  for _, word in ipairs(words) do
    if name:find(word, 1, true) then return true end
  end
  return #words == 0
end

--- The command and the variables that run a spec against a built tree.
---@param ... string further arguments for busted
function M.busted(name, tree, ...)
  local path = ("%s/tests/%s.lua"):format(disk.root, name)
  local busted = kiln.which "busted"
  local argv = { tree .. "/bin/kiln", "run", busted, "-o", "TAP", "--no-auto-insulate", path, ... }
  local modules = ("%s/tests/?.lua;%s"):format(disk.root, os.getenv "LUA_PATH" or ";")
  return argv, { KILN_TEST_TREE = tree, LUA_PATH = modules }
end

--- The command and the variables that run a file of Python tests.
---@param folder string a new folder for the tests' files
---@param ... string further arguments for pytest
function M.pytest(python, path, folder, ...)
  local argv = { python, "-B", "-m", "pytest", path, "--basetemp", folder, ... }
  return argv, { PYTHONPATH = ("@/build/python:@/tests/bench/inductor"):gsub("@", disk.root) }
end

--- The lines of TAP for the tests that passed, failed and were skipped.
function M.results(output)
  local results = { passed = {}, failed = {}, skipped = {} }
  for line in output:gmatch "[^\n]+" do
    if line:find "^not ok %d" then
      table.insert(results.failed, line)
    elseif line:find "^ok %d" then
      table.insert(line:find "# SKIP" and results.skipped or results.passed, line)
    end
  end
  return results
end

--- Ends a suite that is late. Returns whether the suite is over, and has its outcome.
local function is_over(suite, run)
  local child, now = run.process, process.now()
  if now >= run.deadline and not child:has_ended() then
    suite.is_late = true
    child:signal "KILL"
    if now < run.deadline + SECONDS_TO_DIE then return false end
  elseif not child:has_ended() then
    return false
  end
  suite.status, suite.seconds = child.status, now - run.start
  suite.stdout, suite.stderr = child:printed(), child.stderr or ""
  return true
end

--- Runs suites in order, several at once.
---@param suites test.Suite[]
---@param lanes integer how many may run at once
---@param limit fun(index: integer): number gives the seconds that a suite may take, as it starts
---@param conclude fun(suite: test.Suite, index: integer) is called as each suite ends
function M.run(suites, lanes, limit, conclude)
  local running, started = {}, 0
  while started < #suites or next(running) do
    for lane = 1, lanes do
      local run = running[lane]
      if run and is_over(suites[run.index], run) then
        conclude(suites[run.index], run.index)
        running[lane] = nil
      elseif not run and started < #suites then
        started = started + 1
        run = { index = started, start = process.now() }
        run.deadline = run.start + limit(started)
        run.process = process.start(suites[started].argv, suites[started])
        running[lane] = run
      end
    end
    process.sleep(0.02)
  end
end

return M
