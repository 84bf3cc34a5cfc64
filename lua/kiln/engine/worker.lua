-- kiln.worker: turns a Lua script into a warm worker, which loads a compiler once and then forks
-- for each step. core/lua/worker.c speaks the protocol, and docs/guides/workers.md describes it.
local core = require "kiln.base.core"

---@param job fun(...: string): integer?
---@param arguments string[]
local function run_and_exit(job, arguments)
  local ok, result = pcall(job, unpack(arguments))
  if not ok then
    io.stderr:write(tostring(result), "\n")
    core.exit_step(1)
  end
  core.exit_step(tonumber(result) or 0)
end

--- Call this once the compiler is loaded; it does not return. If the script was given `--once`, it
--- runs one step with the arguments that follow, which is how a failed step is repeated by hand.
---@param job fun(...: string): integer? is called in a fork with each warm step's arguments. The
---step fails if it raises an error or returns a status other than 0.
return function(job)
  for i, word in ipairs(_G.arg or {}) do
    if word == "--once" then run_and_exit(job, { unpack(_G.arg, i + 1) }) end
  end
  run_and_exit(job, core.fork_for_steps())
end
