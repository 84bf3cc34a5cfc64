-- Where a C or C++ build cannot be watched, its check finds out again what the build depends on.
--
-- The source is preprocessed, which settles headers, __has_include and the time. The driver is
-- asked for its commands. Then an empty source is built with the same flags, which settles the
-- libraries that are linked, while the dynamic loader reports each tool and library that runs.
local kiln = require "kiln"

local M = {}

local SCRIPT = kiln.plugin_file "lib/cc/checks/fingerprint.lua"
-- What the source would define is missing from the empty one.
local LINKS_ANYWAY = "-Wl,-v,--unresolved-symbols=ignore-all"

--- The check for a plan that is one command of a gcc-style driver.
---@param step kiln.Step that command
---@param source string? the staged source, if there is one
---@param output string
---@param links boolean
---@return kiln.Check
function M.of(step, source, output, links)
  local command = table.move(step, 1, table.maxn(step), 1, {})
  local preprocess = { command, "-E", "-fpch-preprocess", stderr = "preprocessed.log" }
  local build = { command, "-w", "-frandom-seed=1", links and LINKS_ANYWAY }
  build.stdout, build.stderr, build.depfile = "empty.log", "empty.log", links and "link.d" or nil
  return {
    steps = {
      source and preprocess,
      source and { "mv", output, "preprocessed" },
      source and { "true", stdout = source },
      { command, "-###", stderr = "commands.log" },
      build,
      { kiln.program, "run", SCRIPT, depfile = "fingerprint.d" },
    },
    outputs = { "fingerprint", output },
    -- With PWD so, compilers give every scratch folder the same name.
    env = { LD_DEBUG = "libs", PWD = "/proc/self/cwd" },
  }
end

return M
