-- Child processes, for tests and benchmarks.
local posix = require "support.posix"

local M = {}

local Process = {}
Process.__index = Process

function M.now()
  local time = posix.time.clock_gettime(posix.time.CLOCK_MONOTONIC)
  return time.tv_sec + time.tv_nsec / 1e9
end

function M.sleep(seconds)
  posix.time.nanosleep { tv_sec = math.floor(seconds), tv_nsec = math.floor(seconds % 1 * 1e9) }
end

--- Polls until `condition` gives a value. The bound is only there to turn a hang into a failure.
function M.eventually(condition, what, seconds)
  local deadline = M.now() + (seconds or 60)
  repeat
    local value = condition()
    if value then return value end
    M.sleep(0.002)
  until M.now() > deadline
  error("gave up waiting for " .. (what or "a condition"), 2)
end

--- Makes a file for a child's output, which the children that start later do not inherit.
local function output_file()
  local file = assert(io.tmpfile())
  posix.fcntl.fcntl(posix.stdio.fileno(file), posix.fcntl.F_SETFD, posix.fcntl.FD_CLOEXEC)
  return file
end

local function become(argv, options, stdout, stderr)
  if options.is_group then posix.leave_group() end
  -- These are ignored if the tests were started in the background, or by nohup.
  for _, name in ipairs { "SIGINT", "SIGQUIT", "SIGHUP" } do
    posix.signal.signal(posix.signal[name], posix.signal.SIG_DFL)
  end
  posix.unistd.close(0)
  posix.fcntl.open("/dev/null", posix.fcntl.O_RDONLY) -- This takes the lowest free descriptor.
  posix.unistd.dup2(posix.stdio.fileno(stdout), 1)
  posix.unistd.dup2(posix.stdio.fileno(stderr), 2)
  for name, value in pairs(options.env or {}) do
    posix.stdlib.setenv(name, value and tostring(value) or nil)
  end
  if options.cwd then assert(posix.unistd.chdir(options.cwd)) end
  local arguments = {}
  for i = 2, #argv do
    arguments[i - 1] = tostring(argv[i])
  end
  error(select(2, posix.unistd.execp(argv[1], arguments)))
end

--- Options are `cwd`; `env`, in which false unsets a variable; and `is_group`, which gives the
--- process a group of its own, so that a signal reaches its children too.
function M.start(argv, options)
  local process = setmetatable({ out = output_file(), err = output_file(), argv = argv }, Process)
  process.is_group = options and options.is_group
  process.pid = assert(posix.unistd.fork())
  if process.pid == 0 then
    local _, failure = pcall(become, argv, options or {}, process.out, process.err)
    posix.unistd.write(2, tostring(failure))
    posix.unistd._exit(127)
  end
  return process
end

local function content(file)
  local copy = assert(io.open("/proc/self/fd/" .. posix.stdio.fileno(file)))
  local text = copy:read "*a"
  copy:close()
  return text
end

--- What it has printed so far.
function Process:printed()
  return self.stdout or content(self.out)
end

function Process:has_ended()
  if self.status then return true end
  local pid, how, code = posix.sys.wait.wait(self.pid, posix.sys.wait.WNOHANG)
  if pid ~= self.pid then return false end
  self.status = how == "exited" and code or 128 + code
  self.stdout, self.stderr = content(self.out), content(self.err)
  self.out:close()
  self.err:close()
  return true
end

function Process:signal(name)
  if not self.status then M.signal(self.is_group and -self.pid or self.pid, name) end
end

--- Returns itself, with `status`, `stdout` and `stderr`.
function Process:wait(seconds)
  local ended, failure = pcall(M.eventually, function()
    return self:has_ended()
  end, table.concat(self.argv, " "), seconds or 180)
  if ended then return self end
  self:signal "KILL"
  error(failure .. "\n" .. content(self.out) .. content(self.err), 2)
end

--- Its standard output, without the last newline. Raises an error unless it succeeded.
function Process:output(seconds)
  if self:wait(seconds).status ~= 0 then
    error(
      ("%s ended with %d:\n%s%s"):format(self.argv[1], self.status, self.stdout, self.stderr),
      2
    )
  end
  return (self.stdout:gsub("\n$", ""))
end

function M.run(argv, options)
  return M.start(argv, options):output(options and options.seconds)
end

function M.signal(pid, name)
  posix.signal.kill(pid, posix.signal["SIG" .. name])
end

local function read_proc(pid, name)
  local file = io.open(("/proc/%d/%s"):format(pid, name))
  local text = file and file:read "*a"
  if file then file:close() end
  return text or ""
end

--- The children of a process that the caller started.
function M.children(pid)
  local list = {}
  for child in read_proc(pid, ("task/%d/children"):format(pid)):gmatch "%d+" do
    list[#list + 1] = tonumber(child)
  end
  return list
end

function M.is_alive(pid)
  return read_proc(pid, "stat"):find "%) [^ZX]" ~= nil
end

return M
