-- kiln.serve: turns a Lua script into a warm worker, which loads a compiler once and then forks
-- for each step. core/lua/worker.c speaks the protocol, and docs/guides/workers.md describes it.
local core = require "kiln.base.core"

--- Runs a step, and exits unless the job says that its fork is fit for another.
---@param job fun(...: string): integer?, boolean?
---@param arguments string[]
local function run(job, arguments)
  local ok, result, is_fit = pcall(job, unpack(arguments))
  if not ok then
    io.stderr:write(tostring(result), "\n")
    core.exit_step(1)
  end
  local status = tonumber(result) or 0
  if status ~= 0 or is_fit ~= true then core.exit_step(status) end
end

--- Call this once the compiler is loaded; it does not return. If the script was given `--once`, it
--- runs one step with the arguments that follow, which is how a failed step is repeated by hand.
---@param job fun(...: string): integer?, boolean? is called in a fork with each warm step's
---arguments. The step fails if it raises an error or returns a status other than 0. A second result
---of true says that it has left nothing behind that could affect another job.
---@param jobs_per_fork? integer how many such jobs one fork may do; 1 by default
return function(job, jobs_per_fork)
  for i, word in ipairs(_G.arg or {}) do
    if word == "--once" then
      run(job, { unpack(_G.arg, i + 1) })
      core.exit_step(0)
    end
  end
  local most = jobs_per_fork or 1
  run(job, core.fork_for_steps(most > 1))
  for _ = 2, most do
    local arguments = core.next_step()
    if not arguments then break end
    run(job, arguments)
  end
  core.exit_step(0)
end
