-- Defines the backend "shell", whose jobs a test can pause at gates, count, and find the processes
-- of. The gates and the jobs' log are in the current folder, which a test shares with its hosts.
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

ffi.cdef "int flock(int fd, int operation);"
local LOCK_EX, LOCK_UN = 2, 8

local M = {}

-- A gate is a lock, because a file that appeared during a step would keep it out of the cache.
local SCRIPT = [[
  note() { echo "$1 $name ${2:-$$} $PPID" >> "$0/log"; }
  pass() { flock -s "$0/$1.gate" true; }
  name=$1; note start; eval "$2"; note end; printf %s "$name"]]

kiln.backend {
  name = "shell",
  options = { script = { type = "string", default = "" } },
  plan = function(request)
    local folder = posix.unistd.getcwd()
    return {
      steps = { { "sh", "-c", SCRIPT, folder, request.name, request.script, stdout = "out" } },
      outputs = { "out" },
    }
  end,
}

--- Submits shell text, in which `pass GATE` waits and `note EVENT [PID]` adds to the log.
function M.submit(name, script, request)
  request = request or {}
  request.name, request.script = name, script
  return kiln.submit("shell", request)
end

--- Submits NAME1 to NAMEcount.
function M.batch(name, count, script)
  local futures = {}
  for i = 1, count do
    futures[i] = M.submit(name .. i, script)
  end
  return futures
end

--- Waits for a job, and returns its outcome or the kind of its error.
function M.fate(future)
  local artifact, failure = future:try()
  return artifact and artifact.outcome or failure.kind
end

--- This script waits at the gate "never", with a child and a grandchild that has left its session
--- and parent.
M.TREE = [[
  flock -s "$0/never.gate" true & note child $!
  (setsid flock -s "$0/never.gate" true & note escapee $!)
  note grown; pass never]]

local gates = {}

function M.close(...)
  for _, name in ipairs { ... } do
    local flags = posix.fcntl.O_CREAT + posix.fcntl.O_CLOEXEC
    gates[name] = assert(posix.fcntl.open(name .. ".gate", flags, tonumber("644", 8)))
    assert(ffi.C.flock(gates[name], LOCK_EX) == 0)
  end
end

function M.open(name)
  ffi.C.flock(gates[name], LOCK_UN)
  posix.unistd.close(gates[name])
  gates[name] = nil
end

--- Makes a host wait at a gate, outside kiln.
function M.pass(name)
  process.run { "flock", "-s", name .. ".gate", "true" }
end

--- Returns the log's lines for one event or for all. Each has `event`, `name`, `pid` and the `job`
--- process.
function M.log(wanted)
  local lines = {}
  for event, name, pid, job in (disk.read "log" or ""):gmatch "(%S+) (%S+) (%d+) (%d+)\n" do
    if event == (wanted or event) then
      lines[#lines + 1] = { event = event, name = name, pid = tonumber(pid), job = tonumber(job) }
    end
  end
  return lines
end

--- Waits for the nth line of an event.
function M.await(event, n)
  return process.eventually(function()
    return M.log(event)[n or 1]
  end, ("%s number %d"):format(event, n or 1), 30)
end

--- Returns the names of the jobs that have started, in order.
function M.started()
  local names = {}
  for i, line in ipairs(M.log "start") do
    names[i] = line.name
  end
  return table.concat(names, " ")
end

--- Returns the most jobs that ran at once.
function M.peak()
  local running, peak = 0, 0
  for _, line in ipairs(M.log()) do
    running = running + (({ start = 1, ["end"] = -1 })[line.event] or 0)
    peak = math.max(peak, running)
  end
  return peak
end

--- Waits for a process to end, whether or not it is reaped.
function M.await_death(pid)
  process.eventually(function()
    return not process.is_alive(pid)
  end, "the end of process " .. pid, 30)
end

--- Returns the processes in the log that still exist, if only as zombies.
function M.survivors()
  local list = {}
  for _, line in ipairs(M.log()) do
    if disk.exists("/proc/" .. line.pid) then list[#list + 1] = line.event end
  end
  return list
end

function M.runner_of(pid)
  return process.eventually(function()
    for _, child in ipairs(process.children(pid)) do
      if disk.read("/proc/" .. child .. "/comm") == "kiln-runner\n" then return child end
    end
  end, "a runner")
end

function M.await_text(host, text)
  process.eventually(function()
    return host:printed():find(text, 1, true) or (host:has_ended() and error(host.stderr))
  end, text, 30)
end

local stopped = {}

--- Stops a process until the test ends.
function M.stop(pid)
  stopped[#stopped + 1] = pid
  process.signal(pid, "STOP")
end

function M.resume()
  for _, pid in ipairs(stopped) do
    if (disk.read("/proc/" .. pid .. "/stat") or ""):find "%) [Tt]" then
      process.signal(pid, "CONT")
    end
  end
  stopped = {}
end

M.PRELUDE = [[jobs = require "support.jobs" io.stdout:setvbuf "no" ]]

--- Returns a sandbox with room for four jobs. Its method `host` is like `start`, and gives the
--- script this module as `jobs`.
function M.sandbox(before_each, after_each)
  after_each(function()
    M.resume()
    for name in pairs(gates) do
      M.open(name)
    end
  end)
  local box = require "support.sandbox"(before_each, after_each)
  before_each(function()
    box:setenv("KILN_JOBS", 4)
    box:setenv("KILN_MEMORY", "100G")
    M.close("never", "go")
  end)
  function box.host(_, script, options)
    return box:start(M.PRELUDE .. script, options)
  end
  return box
end

return M
