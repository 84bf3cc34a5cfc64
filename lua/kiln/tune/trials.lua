-- The host's side of trials: starts processes until each candidate has a verdict.
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dkjson = require "dkjson"
local errands = require "kiln.engine.commands"
local files = require "kiln.base.files"
local parcels = require "kiln.pickle"
local plain = require "kiln.base.plain"

local M = {}

-- Loading kiln registers bundles and remote caches, which a trial's requests may need.
local START = 'require "kiln"; require("kiln.tune.trial").main(...)'
local SIGNALS = { [4] = "SIGILL", [6] = "SIGABRT", [7] = "SIGBUS", [8] = "SIGFPE", [9] = "SIGKILL" }
SIGNALS[11] = "SIGSEGV"
local SIGNALLED, SIGKILL, SIGALRM = 128, 9, 14
local RUNS_MAX = 50 -- of any length in one candidate's trial, for when its own alarm fails
local START_SECONDS = 60
local LAST_WORDS = 300

---@class kiln.Verdict
---@field status "timed"|"dropped"|"wrong"|"failed"|"crashed"|"hung"|"unbuilt"
---@field seconds? number
---@field spread? number
---@field samples? integer
---@field reason? string
---@field timeout? number that it hung for
---@field is_chance? boolean whether the machine may have been at fault
---@field changed? boolean[] of a reference
---@field family? string with no reference: the same for candidates that are known to agree
---@field uses? kiln.Uses
---@field is_stored? boolean

local order_count = 0

--- The settings that a new process would not find for itself. They go in a file, so no secret does.
---@return table<string, any>
local function settings()
  local values = {}
  for _, setting in ipairs(config.values.describe()) do
    if (setting.source == "patch" or setting.source == "code") and not setting.is_secret then
      values[setting.name] = setting.value
    end
  end
  values.trace, values.progress = false, false
  return values
end

--- The backends that scripts have registered, of those that can travel or must.
---@param entry kiln.TrialEntry
---@return kiln.Backend[]
local function scripted_backends(entry)
  local needed = entry.backend
    or entry.kernel and require("kiln.kernel.jit").state_of(entry.kernel).spec.backend
  local list = {}
  for _, backend in ipairs(backends.scripted()) do
    if backend.name == needed or pcall(parcels.pack, backend) then list[#list + 1] = backend end
  end
  return list
end

--- Runs one process. Gives its lines, and how it ended.
---@param order kiln.TrialOrder
---@param batch kiln.Candidate[]
---@param alone boolean
---@return table[]
---@return kiln.Ran
local function run_process(order, batch, alone)
  order_count, order = order_count + 1, plain.copy(order)
  local path, lines = ("%s/order-%d"):format(order.folder, order_count), {}
  order.report, order.own = path .. ".report", {}
  order.has_functions = batch[1].entry.call ~= nil
  local entries = {}
  for i, candidate in ipairs(batch) do
    entries[i], order.own[candidate.entry.digest or ""] = candidate.entry, true
  end
  order.path, order.cpath, order.settings = package.path, package.cpath, settings()
  local cargo = { backends = scripted_backends(entries[1]), entries = parcels.pack(entries) }
  files.write(path, core.encode { parcels.pack(order), parcels.pack(cargo) })
  local timeout = (order.timeout * RUNS_MAX + START_SECONDS) * #entries
  local ran = errands.run {
    core.prefix .. "/bin/kiln",
    "run",
    "-",
    path,
    stdin = START,
    alone = alone,
    timeout = timeout,
  }
  for line in (files.read(order.report) or ""):gmatch "([^\n]*)\n" do
    lines[#lines + 1] = dkjson.decode(line)
  end
  return lines, ran
end

---@param ran kiln.Ran
---@param timeout number
---@return kiln.Verdict
local function cause_of_death(ran, timeout)
  local signal, words = ran.status - SIGNALLED, ran.stderr:sub(-LAST_WORDS):match "^%s*(.-)%s*$"
  if signal == SIGALRM then
    return { status = "hung", timeout = timeout, reason = ("it ran for over %g s"):format(timeout) }
  end
  local reason = signal > 0 and "it died of " .. (SIGNALS[signal] or ("signal " .. signal))
    or "it ended the process, with status " .. ran.status
  return {
    status = "crashed",
    is_chance = signal == SIGKILL or nil,
    reason = reason .. (words ~= "" and ": " .. words or ""),
  }
end

--- How far a trial process came.
---@class kiln.TrialProgress
---@field current? integer the candidate that was running last
---@field reached integer how many had started
---@field last? table the line that says that it is done

--- Gives verdicts from one process's lines.
---@param batch kiln.Candidate[]
---@param lines table[]
---@param judge fun(candidate: kiln.Candidate, verdict: kiln.Verdict)
---@return kiln.TrialProgress
local function read_lines(batch, lines, judge)
  local progress, uses = { reached = 0 }, nil
  for _, line in ipairs(lines) do
    uses = line.uses or uses
    if line.start then
      progress.current, progress.reached = line.start, math.max(progress.reached, line.start)
    elseif line.verdict then
      line.verdict.uses = uses
      judge(batch[line.index], line.verdict)
    elseif line.is_done then
      progress.last = line
    end
  end
  return progress
end

--- The next process's batch. The suspect goes first, in case others were the cause. Those that have
--- started go last, or they would run again for every crash.
---@param batch kiln.Candidate[]
---@param progress kiln.TrialProgress
---@param judged table<kiln.Candidate, true>
---@return kiln.Candidate[]
local function still_to_run(batch, progress, judged)
  local suspect, rest = batch[progress.current], {}
  if not judged[suspect] then rest[1] = suspect end
  for i = 1, #batch do
    local candidate = batch[(progress.reached + i - 1) % #batch + 1]
    if not judged[candidate] and candidate ~= suspect then rest[#rest + 1] = candidate end
  end
  return rest
end

--- Judges some built candidates of one entrant, but for those that the deadline leaves out.
---@param order kiln.TrialOrder
---@param batch kiln.Candidate[]
---@param alone boolean
---@param judge fun(candidate: kiln.Candidate, verdict: kiln.Verdict)
function M.run(order, batch, alone, judge)
  local judged, suspected = {}, {}
  local function give(candidate, verdict)
    if judged[candidate] then return end
    judged[candidate], order.leader = true, math.min(order.leader, verdict.seconds or math.huge)
    judge(candidate, verdict)
  end
  while batch[1] do
    local lines, ran = run_process(order, batch, alone)
    local progress = read_lines(batch, lines, give)
    local last = progress.last
    if last and not last.failure then return end
    local verdict = last and { status = "failed", reason = last.failure, is_chance = true }
      or cause_of_death(ran, order.timeout)
    local suspect = batch[progress.current]
    if not suspect then -- None could start.
      for _, candidate in ipairs(batch) do
        give(candidate, plain.copy(verdict))
      end
      return
    end
    if progress.reached == 1 or suspected[suspect] or verdict.status ~= "crashed" then
      give(suspect, verdict)
    end
    suspected[suspect], batch = true, still_to_run(batch, progress, judged)
  end
end

return M
