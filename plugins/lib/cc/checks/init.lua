-- Finds the dependencies of a C or C++ build where steps cannot be traced. The plan's `check` runs
-- these steps before each lookup, and an entry is valid only while their results are the same.
--
-- The source is preprocessed, which covers headers, __has_include and the time macros. The driver
-- is asked for its commands. Then an empty source is built with the same flags, which shows the
-- libraries that are linked, while the dynamic loader reports each tool and library that runs.
local kiln = require "kiln"

local M = {}

local SCRIPT = kiln.plugin_file "lib/cc/checks/fingerprint.lua"
-- The empty source lacks what the real one would define, and must link nevertheless.
local LINKS_ANYWAY = "-Wl,-v,--unresolved-symbols=ignore-all"

--- Gives the check for a plan that is one command of a gcc-style driver.
---@param step kiln.Step the plan's command
---@param source string? the staged source's name, if there is a source
---@param output string the file that the command writes
---@param links boolean whether the command runs the linker
---@return kiln.Check
function M.of(step, source, output, links)
  local command = table.move(step, 1, table.maxn(step), 1, {})
  local preprocess = { command, "-E", "-fpch-preprocess", stderr = "preprocessed.log" }
  local build = {
    command,
    "-w",
    "-frandom-seed=1",
    links and LINKS_ANYWAY,
    stdout = "empty.log",
    stderr = "empty.log",
    depfile = links and "link.d" or nil,
  }
  return {
    steps = {
      source and preprocess,
      source and { "mv", output, "preprocessed" },
      source and { "true", stdout = source }, -- This empties the source.
      { command, "-###", stderr = "commands.log" },
      build,
      { kiln.program, "run", SCRIPT, depfile = "fingerprint.d" },
    },
    outputs = { "fingerprint", output },
    -- This PWD makes compilers give every scratch folder the same name.
    env = { LD_DEBUG = "libs", PWD = "/proc/self/cwd" },
  }
end

return M
