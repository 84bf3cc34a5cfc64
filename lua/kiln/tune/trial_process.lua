-- The main program of a trial process, which verifies and times some candidates of one family.
-- Candidates run here rather than in the host, because they may crash or hang.
--
-- trials.lua starts the process, with a file that holds a pickled request and the pickled
-- candidates. The process writes its report as lines of JSON, each flushed at once, so that the
-- host can tell which candidate was running if the process dies:
--
--   { start }                 The candidate with the index `start` is running from now on.
--   { index, result, uses }   This is a candidate's result. `uses` is all the process's
--                             dependencies so far, and is present only when they have grown.
--   { is_done, failure }      This line is the last. `failure` is the Lua error, if there was one,
--                             and `lacks_device` is set if that came from opening the device.
local backends = require "kiln.engine.backends"
local benchmark = require "kiln.tune.benchmark"
local codegen = require "kiln.base.codegen"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dependencies = require "kiln.tune.dependencies"
local devices = require "kiln.kernel.device"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local families = require "kiln.tune.families"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local kernels = require "kiln.kernel.jit"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"
local workspaces = require "kiln.tune.workspaces"

local M = {}

local LOAD_SECONDS = 60 -- Loading a candidate may have to compile, or to start an interpreter.
local FLUSH_BYTES_MAX = 256 * 2 ^ 20 -- This is more than any GPU's L2 cache holds.
local FLUSH_SHARE_MAX = 1 / 16 -- Flushing takes at most this much of a device's memory.
local LOOP_UPVALUES_MAX = 50 -- LuaJIT allows a function 60 upvalues.

--- What a trial process is sent, beside its candidates. The session sets the first group of fields,
--- and trials.lua adds the second.
---@class kiln.TrialRequest
---@field problem kiln.Problem
---@field folder string holds the initial arguments and the golden output
---@field device? { kind: string, index: integer }
---@field is_reference? boolean whether to save the first candidate's output as the golden output,
---in place of timing anything
---@field changed? boolean[] which blocks the reference changed; nil if nothing is to be verified
---@field tolerance table
---@field timeout number the seconds that one sample may take
---@field best_seconds number the best time so far in the session
---@field deadline number after this time on the steady clock, no further candidate is started
---@field first_round_only? boolean
---
---@field report string the path of the file to report to
---@field computed? string[] for a reference that has run in the host, the files of its blocks
---@field own_artifacts table<string, true> the digests of the candidates' own artifacts
---@field has_functions boolean whether the candidates run Lua code of the caller's
---@field path string the host's package.path
---@field cpath string the host's package.cpath
---@field settings table<string, any>

---@class kiln.Trial: kiln.TrialRequest
---@field report_file file*
---@field gpu? kiln.Device
---@field lacks_device? boolean set while the device is being opened
---@field flush? { from: kiln.Buffer, to: kiln.Buffer } a copy between these empties the GPU's cache
---@field workspace kiln.Workspace
---@field running? integer the index that the last `start` line gave
---@field poll_dependencies fun(): kiln.TrialDependencies?
local Trial = {}
Trial.__index = Trial

---@param line table
function Trial:write_line(line)
  assert(self.report_file:write(json.encode(line), "\n"))
  assert(self.report_file:flush())
end

--- Tells the host which candidate is to blame if the process dies.
---@param index integer
function Trial:report_start(index)
  if index ~= self.running then self:write_line { start = index } end
  self.running = index
end

---@param index integer
---@param result kiln.TrialResult
function Trial:report_result(index, result)
  self:write_line { index = index, result = result, uses = self.poll_dependencies() }
end

--- The result will be stored under the code that the host built, so this process must run the same.
---@param entry kiln.TrialEntry
---@param artifact kiln.Artifact
local function check_same_code(entry, artifact)
  if artifact.digest == entry.digest then return end
  errors.raise("usage", "it built differently for its trial: what it is made from has changed")
end

-- Each candidate gets a loop of its own, so that the JIT compiles the call as it would in the
-- user's code.
local LOOP = [[
local run, $arguments = ...
return function(calls)
  for _ = 1, calls do run($arguments) end
end]]

--- Makes a function that calls `run` with fixed arguments, as many times as it is told.
---@param run function
---@param arguments any[]
---@param count integer the number of arguments, some of which may be nil
---@return fun(calls: integer)
local function new_loop(run, arguments, count)
  if count > LOOP_UPVALUES_MAX then
    local function run_list(list)
      return (run(unpack(list, 1, count)))
    end
    return new_loop(run_list, { arguments }, 1)
  end
  local chunk = codegen.compile("trial", LOOP, { arguments = codegen.each(count, "a@", ", ") })
  return chunk(run, unpack(arguments, 1, count))
end

--- Loads a candidate, and returns its loop.
---@param entry kiln.TrialEntry
---@return fun(calls: integer)
function Trial:load(entry)
  local named = plain.copy(self.workspace.arguments)
  if entry.backend then
    local artifact = engine.submit(entry.backend, entry.request):wait()
    check_same_code(entry, artifact)
    return new_loop(entry.call, { artifact:load(), named, entry.parameters, entry.grid }, 4)
  end
  if entry.call then return new_loop(entry.call, { named, entry.parameters }, 2) end
  local state = kernels.state_of(entry.kernel)
  local grid = { device = self.gpu, unpack(entry.grid) }
  local values = families.values_for(entry, named)
  local place = state.host or kernels.slow.locate(state, grid)
  check_same_code(entry, kernels.slow.specialize(state, place, values).artifact)
  local count = #state.definition.parameters
  return new_loop(state.run, { { grid = grid }, unpack(values, 1, count) }, count + 1)
end

---@param loop fun(calls: integer)
---@param calls integer
---@return number seconds
local function time_on_host(loop, calls)
  local start = core.now()
  loop(calls)
  return core.now() - start
end

---@param gpu kiln.Device
---@param loop fun(calls: integer)
---@param calls integer
---@return number seconds
local function time_on_device(gpu, loop, calls)
  local start = gpu:event()
  loop(calls)
  local seconds = gpu:event():since(start)
  gpu:sync() -- The candidate may have used other streams too.
  return seconds
end

--- Times some calls. An alarm ends the process if they take longer than the timeout.
---@param loop fun(calls: integer)
---@param calls integer
---@return number seconds per call
function Trial:time(loop, calls)
  core.set_alarm(self.timeout)
  if self.flush then self.flush.to:copy(self.flush.from) end
  local seconds = self.gpu and time_on_device(self.gpu, loop, calls) or time_on_host(loop, calls)
  core.set_alarm(0)
  return seconds / calls
end

--- Loads a candidate, and runs it once on fresh arguments.
---@param index integer
---@param entry kiln.TrialEntry
---@return kiln.TimedCandidate
function Trial:first_run(index, entry)
  self:report_start(index)
  core.set_alarm(math.max(self.timeout, LOAD_SECONDS))
  local loop = self:load(entry)
  self.workspace:reset()
  local cpu_start = os.clock()
  local candidate = { first = self:time(loop, 1), index = index }
  -- A run that mostly waited, for a disk or for another process, says little about the candidate.
  -- Nor does a first run on a device, or of Lua code, which may have included setting up.
  local has_waited = os.clock() - cpu_start < candidate.first / 2
  candidate.is_cold = has_waited or self.gpu ~= nil or not entry.digest
  function candidate.sample(calls)
    self:report_start(index)
    self.workspace:restore_inputs()
    return self:time(loop, calls)
  end
  return candidate
end

--- Verifies a timed candidate a second time, because one that keeps state, such as sums that it
--- never clears, is right only on its first run.
---@param candidate kiln.TimedCandidate
---@return kiln.TrialResult
function Trial:final_result(candidate)
  if candidate.is_dropped or not self.changed then return benchmark.result(candidate) end
  self.workspace:reset()
  candidate.sample(1)
  local fault = self.workspace:find_fault()
  if not fault then return benchmark.result(candidate) end
  return { status = "wrong", reason = "it is right at first, but on a later run " .. fault }
end

---@param entry kiln.TrialEntry
function Trial:run_reference(entry)
  if self.computed then
    self.workspace:load(self.computed)
  else
    self:first_run(1, entry)
  end
  local changed, fault = self.workspace:save_as_golden()
  local status = changed and "timed" or "wrong"
  self:report_result(1, { status = status, reason = fault, changed = changed })
end

---@param entries kiln.TrialEntry[]
function Trial:run_benchmark(entries)
  if self.changed then self.workspace:load_golden(self.changed, self.tolerance) end
  local can_repeat = not (self.gpu or self.workspace:has_overwritten_inputs())
  local timing = benchmark.new(self.best_seconds, can_repeat)
  for index, entry in ipairs(entries) do
    local has_any_passed = (timing.best_first_run or self.best_seconds) < math.huge
    if has_any_passed and core.now() > self.deadline then break end
    local candidate = self:first_run(index, entry)
    local fault = self.changed and self.workspace:find_fault()
    if fault then
      self:report_result(index, { status = "wrong", reason = fault })
    else
      timing:add(candidate)
      if candidate.is_dropped then self:report_result(index, benchmark.result(candidate)) end
    end
  end
  timing:run(self.first_round_only)
  for _, candidate in ipairs(timing.candidates) do
    self:report_result(candidate.index, self:final_result(candidate))
  end
end

--- The entries are pickled apart from the backends, because unpickling a kernel needs its backend.
---@param pickled string the backends that the host's scripts registered, and the pickled entries
function Trial:run(pickled)
  self.poll_dependencies = dependencies.track(self)
  local payload = pickle.unpack(pickled)
  for _, backend in ipairs(payload.backends) do
    backends.register(backend)
  end
  self.lacks_device = true
  self.gpu = self.device and devices.open(self.device.kind, self.device.index)
  self.lacks_device = nil
  if self.gpu then self.gpu.driver.enter(self.gpu.context) end -- Candidates use the current device.
  self.workspace = workspaces.open(self.problem, self.folder, self.gpu)
  if self.gpu and not self.is_reference then
    local half = math.floor(math.min(FLUSH_BYTES_MAX, self.gpu.memory * FLUSH_SHARE_MAX) / 2)
    self.flush = { to = self.gpu:buffer("char", half), from = self.gpu:buffer("char", half) }
  end
  local entries = pickle.unpack(payload.entries)
  if self.is_reference then return self:run_reference(entries[1]) end
  self:run_benchmark(entries)
end

--- Runs the trials, and exits. An error may leave the process in any state, so the first error ends
--- it, and the host starts another process for the remaining candidates.
---@param path string the file that trials.lua wrote
function M.main(path)
  local pickled_request, pickled_payload = unpack(core.decode(assert(files.read(path))))
  local self = setmetatable(pickle.unpack(pickled_request), Trial) --[[@as kiln.Trial]]
  core.disable_core_dumps()
  core.discard_stdout() -- The host would otherwise read all that a candidate prints.
  package.path = self.path
  package.cpath = self.cpath
  self.report_file = assert(io.open(self.report, "wb"))
  local ok, failure = pcall(config.overlay, self.settings, self.run, self, pickled_payload)
  local last_line = { is_done = true, lacks_device = self.lacks_device }
  if not ok then last_line.failure = tostring(failure):gsub("\nstack traceback:.*", "") end
  self:write_line(last_line)
  os.exit(0)
end

return M
