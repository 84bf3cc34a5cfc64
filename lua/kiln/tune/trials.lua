-- The host's side of trials. It starts a trial process (trial_process.lua) for a batch of
-- candidates, and reads the results from its report. If the process dies, this file works out which
-- candidate to blame, and starts another process for the rest.
local backends = require "kiln.engine.backends"
local callbacks = require "kiln.tune.callbacks"
local commands = require "kiln.engine.commands"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"

local M = {}

-- Loading kiln registers bundles and remote caches, which a trial's requests may need.
local MAIN = 'require "kiln"; require("kiln.tune.trial_process").main(...)'

local SIGNAL_STATUS_BASE = 128 -- A process that a signal ended has this status, plus the signal.
local SIGKILL, SIGALRM = 9, 14
local SIGNAL_NAMES = {
  [4] = "SIGILL",
  [6] = "SIGABRT",
  [7] = "SIGBUS",
  [8] = "SIGFPE",
  [SIGKILL] = "SIGKILL",
  [11] = "SIGSEGV",
}

-- In case a process's own alarm fails, the host allows each candidate this many timeouts, and this
-- long to start.
local RUNS_MAX = 50
local START_SECONDS = 60
local STDERR_BYTES_SHOWN = 300

-- This is no fault of the candidates', so it must not decide the winner.
local NO_DEVICE = "trials run in a process of their own, which cannot use the device: %s\n"
  .. "If this process is the one that has the device, tune before it first uses the GPU, "
  .. "or in an earlier run: a stored winner needs no trial"

--- How one candidate did. Results are stored, so the names of the fields must not change.
---@class kiln.TrialResult
---@field status "timed"|"dropped"|"wrong"|"failed"|"crashed"|"hung"|"unbuilt"
---@field seconds? number the median time of one call; only a candidate that passed has one
---@field spread? number half the distance between the quartiles of the samples
---@field samples? integer
---@field reason? string why the candidate failed
---@field timeout? number the timeout that a hung candidate exceeded
---@field is_chance? boolean whether the machine may have been at fault; the result is not reused
---@field changed? boolean[] for the run that made the golden output, which blocks it changed
---@field family? string with no reference, the agreement group: this is equal for candidates that
---are known to give the same output. It has nothing to do with a candidate family.
---@field uses? kiln.TrialDependencies
---@field is_stored? boolean whether the result comes from an earlier session

---@alias kiln.TrialResultHandler fun(candidate: kiln.Candidate, result: kiln.TrialResult)

local process_count = 0

--- Returns the settings that a new process would not find for itself. They travel in a file, so
--- secrets are left out.
---@return table<string, any>
local function settings_to_pass()
  local values = {}
  for _, setting in ipairs(config.values.describe()) do
    if (setting.source == "patch" or setting.source == "code") and not setting.is_secret then
      values[setting.name] = setting.value
    end
  end
  values.python = config.values.python -- A Python host makes itself the default.
  values.trace = false
  values.compile_commands = false
  values.progress = false
  return values
end

--- Lists the backends that scripts have registered and that can be pickled. The backend that the
--- candidate needs is always listed, so that a failure to pickle it is reported.
---@param entry kiln.TrialEntry
---@return kiln.Backend[]
local function scripted_backends(entry)
  local needed = entry.backend
  if entry.kernel then needed = require("kiln.kernel.jit").state_of(entry.kernel).spec.backend end
  local list = {}
  for _, backend in ipairs(backends.scripted()) do
    if backend.name == needed or pcall(pickle.pack, backend) then table.insert(list, backend) end
  end
  return list
end

--- Writes the file that a trial process starts from.
---@param path string
---@param request kiln.TrialRequest is completed here
---@param batch kiln.Candidate[]
local function write_request(path, request, batch)
  local entries = {}
  request.own_artifacts = {}
  for i, candidate in ipairs(batch) do
    entries[i] = request.computed and {} or candidate.entry
    if candidate.entry.digest then request.own_artifacts[candidate.entry.digest] = true end
  end
  request.report = path .. ".report"
  request.has_functions = entries[1].call ~= nil
  request.path = package.path
  request.cpath = package.cpath
  request.settings = settings_to_pass()
  local payload = { backends = scripted_backends(entries[1]), entries = pickle.pack(entries) }
  files.write(path, core.encode { pickle.pack(request), pickle.pack(payload) })
end

--- Runs a reference that is a callback, on copies of the arguments' files. The trial process then
--- only checks what the callback has left there, and saves that as the golden output.
---@param request kiln.TrialRequest
---@param callback function
local function run_callback(request, callback)
  request.computed = {}
  for index in ipairs(request.problem.blocks) do
    local path = ("%s/computed-%d"):format(request.folder, index)
    local ok, reason = core.copy(request.folder .. "/initial-" .. index, path)
    if not ok then errors.raise("system", "cannot copy the reference's arguments: %s", reason) end
    request.computed[index] = path
  end
  callback(request.problem, request.computed)
end

--- Runs one trial process to its end.
---@param request kiln.TrialRequest
---@param batch kiln.Candidate[]
---@param alone boolean
---@return table[] lines those of its report
---@return kiln.Ran ran how it ended
local function run_process(request, batch, alone)
  process_count = process_count + 1
  request = plain.copy(request)
  local path = ("%s/request-%d"):format(request.folder, process_count)
  write_request(path, request, batch)
  local ran = commands.run {
    core.prefix .. "/bin/kiln",
    "run",
    "-",
    path,
    stdin = MAIN,
    alone = alone,
    timeout = (request.timeout * RUNS_MAX + START_SECONDS) * #batch,
  }
  local lines = {}
  for line in (files.read(request.report) or ""):gmatch "([^\n]*)\n" do
    lines[#lines + 1] = json.decode(line)
  end
  return lines, ran
end

--- Makes the result for a candidate whose process ended without finishing its report.
---@param ran kiln.Ran
---@param timeout number
---@return kiln.TrialResult
local function result_of_death(ran, timeout)
  local signal = ran.status - SIGNAL_STATUS_BASE
  if signal == SIGALRM then
    return { status = "hung", timeout = timeout, reason = ("it ran for over %g s"):format(timeout) }
  end
  local reason = "it ended the process, with status " .. ran.status
  if signal > 0 then reason = "it died of " .. (SIGNAL_NAMES[signal] or ("signal " .. signal)) end
  local last_output = ran.stderr:sub(-STDERR_BYTES_SHOWN):match "^%s*(.-)%s*$"
  if last_output ~= "" then reason = reason .. ": " .. last_output end
  -- SIGKILL comes from outside, as when the machine runs out of memory.
  return { status = "crashed", is_chance = signal == SIGKILL or nil, reason = reason }
end

--- How far a trial process got.
---@class kiln.TrialProgress
---@field running? integer the index of the candidate that ran last
---@field started integer how many candidates had started
---@field is_done? boolean whether the process finished its report
---@field failure? string the Lua error that ended the process
---@field lacks_device? boolean whether that error came from opening the device

---@param batch kiln.Candidate[]
---@param lines table[]
---@param on_result kiln.TrialResultHandler
---@return kiln.TrialProgress
local function read_report(batch, lines, on_result)
  local progress = { started = 0 }
  local dependencies
  for _, line in ipairs(lines) do
    dependencies = line.uses or dependencies
    if line.start then
      progress.running = line.start
      progress.started = math.max(progress.started, line.start)
    elseif line.result then
      line.result.uses = dependencies
      on_result(batch[line.index], line.result)
    elseif line.is_done then
      progress.is_done = true
      progress.failure = line.failure
      progress.lacks_device = line.lacks_device
    end
  end
  return progress
end

--- Makes the batch for the next process. The suspect goes first, in case an earlier candidate was
--- the real cause. Those that had started go last, or they would run again before every crash.
---@param batch kiln.Candidate[]
---@param progress kiln.TrialProgress
---@param has_result table<kiln.Candidate, true>
---@return kiln.Candidate[]
local function next_batch(batch, progress, has_result)
  local suspect = batch[progress.running]
  local rest = {}
  if not has_result[suspect] then table.insert(rest, suspect) end
  for i = 1, #batch do
    local candidate = batch[(progress.started + i - 1) % #batch + 1]
    if not has_result[candidate] and candidate ~= suspect then table.insert(rest, candidate) end
  end
  return rest
end

--- Runs trials until each candidate has a result, apart from any that the deadline leaves out.
---@param request kiln.TrialRequest its `best_seconds` is kept up to date
---@param batch kiln.Candidate[] built candidates of one family
---@param alone boolean whether no other job may run meanwhile
---@param on_result kiln.TrialResultHandler is called at most once for each candidate
function M.run(request, batch, alone, on_result)
  local has_result, was_suspect = {}, {}
  local function add_result(candidate, result)
    if has_result[candidate] then return end
    has_result[candidate] = true
    request.best_seconds = math.min(request.best_seconds, result.seconds or math.huge)
    on_result(candidate, result)
  end
  if callbacks.is_callback(batch[1].entry.call) then run_callback(request, batch[1].entry.call) end
  while batch[1] do
    local lines, ran = run_process(request, batch, alone)
    local progress = read_report(batch, lines, add_result)
    if progress.is_done and not progress.failure then return end
    if progress.lacks_device then errors.raise("device", NO_DEVICE, progress.failure) end
    local result = { status = "failed", reason = progress.failure, is_chance = true }
    if not progress.is_done then result = result_of_death(ran, request.timeout) end
    local suspect = batch[progress.running]
    if not suspect then -- The process failed before any candidate started, so all lose.
      for _, candidate in ipairs(batch) do
        add_result(candidate, plain.copy(result))
      end
      return
    end
    -- An earlier candidate may have corrupted memory, so a crash counts against the suspect only if
    -- no other had started, or if the suspect has crashed before.
    if result.status ~= "crashed" or progress.started == 1 or was_suspect[suspect] then
      add_result(suspect, result)
    end
    was_suspect[suspect] = true
    batch = next_batch(batch, progress, has_result)
  end
end

return M
