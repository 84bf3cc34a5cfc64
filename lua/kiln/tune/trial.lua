-- The trial process: runs some candidates of one entrant, and writes down how each does.
-- kiln.tune.trials starts it, and reads its lines of JSON.
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local devices = require "kiln.kernel.device"
local engine = require "kiln.engine"
local entrants = require "kiln.tune.families"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local kernels = require "kiln.kernel.jit"
local parcels = require "kiln.pickle"
local plain = require "kiln.base.plain"
local races = require "kiln.tune.benchmark"
local uses = require "kiln.tune.dependencies"
local workspaces = require "kiln.tune.workspaces"

local M = {}

local LOAD_SECONDS = 60 -- It may have to compile, or to start an interpreter.
local FLUSH_MAX = 256 * 2 ^ 20 -- beyond any GPU's L2

--- What a trial process is sent, beside its entries.
---@class kiln.TrialOrder
---@field problem kiln.Problem
---@field folder string where the images are
---@field report string the file to write to
---@field device? { kind: string, index: integer }
---@field is_reference? boolean whether to keep the first entry's results, in place of timing it
---@field changed? boolean[] which blocks the reference changed; none if there is no verifying
---@field tolerance table
---@field timeout number
---@field leader number
---@field deadline number on the steady clock
---@field heats_only? boolean
---@field own table<string, true> the digests of the entries' artifacts
---@field has_functions boolean whether the entries run Lua of the caller's
---@field path string as package.path is
---@field cpath string
---@field settings table<string, any>

---@class kiln.Trial: kiln.TrialOrder
---@field out file*
---@field gpu? kiln.Device
---@field flush? kiln.Buffer[]
---@field workspace kiln.Workspace
---@field current? integer
---@field news fun(): kiln.Uses?
local Trial = {}
Trial.__index = Trial

---@param line table
function Trial:say(line)
  assert(self.out:write(json.encode(line), "\n"))
  assert(self.out:flush())
end

--- Says who is to blame if the process ends.
---@param index integer
function Trial:hand_over(index)
  if index ~= self.current then self:say { start = index } end
  self.current = index
end

---@param entry kiln.TrialEntry
---@param artifact kiln.Artifact
local function check_same(entry, artifact)
  if artifact.digest == entry.digest then return end
  errors.raise("usage", "it built differently for its trial: what it is made from has changed")
end

-- Each candidate has a loop of its own, so that the JIT compiles it as it would in the user's code.
local LOOP = "local run, %s = ... return function(calls) for _ = 1, calls do run(%s) end end"

---@param run function
---@param arguments any[]
---@param count integer
---@return fun(calls: integer)
local function loop_of(run, arguments, count)
  local names = require("kiln.kernel.jit.dispatch").each(count, "a@", ", ")
  if count > 50 then -- A function has at most 60 upvalues.
    return loop_of(function(list)
      return (run(unpack(list, 1, count)))
    end, { arguments }, 1)
  end
  return assert(loadstring(LOOP:format(names, names), "=trial"))(run, unpack(arguments, 1, count))
end

--- Loads a candidate, and gives a function that runs it some times.
---@param entry kiln.TrialEntry
---@return fun(calls: integer)
function Trial:load(entry)
  local named = plain.copy(self.workspace.arguments)
  if entry.backend then
    local artifact = engine.submit(entry.backend, entry.request):wait()
    check_same(entry, artifact)
    return loop_of(entry.call, { artifact:load(), named, entry.parameters }, 3)
  end
  if entry.call then return loop_of(entry.call, { named, entry.parameters }, 2) end
  local state, grid = kernels.state_of(entry.kernel), { device = self.gpu, unpack(entry.grid) }
  local values, count = entrants.values_for(entry, named), #state.definition.parameters
  check_same(
    entry,
    kernels.slow.specialize(state, state.host or kernels.slow.locate(state, grid), values).artifact
  )
  return loop_of(state.run, { { grid = grid }, unpack(values, 1, count) }, count + 1)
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
  gpu:sync() -- It may have used other streams too.
  return seconds
end

--- The seconds that each of some calls takes.
---@param loop fun(calls: integer)
---@param calls integer
---@return number
function Trial:time(loop, calls)
  local gpu, flush = self.gpu, self.flush
  core.set_alarm(self.timeout)
  if flush then flush[1]:copy(flush[2]) end
  local seconds = gpu and time_on_device(gpu, loop, calls) or time_on_host(loop, calls)
  core.set_alarm(0)
  return seconds / calls
end

--- Runs a candidate on fresh arguments.
---@param index integer
---@param entry kiln.TrialEntry
---@return kiln.Racer
function Trial:first_run(index, entry)
  self:hand_over(index)
  core.set_alarm(math.max(self.timeout, LOAD_SECONDS))
  local loop = self:load(entry)
  self.workspace:reset()
  local clock = os.clock()
  local racer = { first = self:time(loop, 1), index = index }
  local was_held_up = os.clock() - clock < racer.first / 2 -- by a disk, or another process
  racer.is_cold = was_held_up or self.gpu ~= nil or not entry.digest
  function racer.sample(calls)
    self:hand_over(index)
    self.workspace:replenish()
    return self:time(loop, calls)
  end
  return racer
end

--- A candidate that keeps state, such as sums that it never clears, is right only at first.
---@param racer kiln.Racer
---@return kiln.Verdict
function Trial:final_verdict(racer)
  if racer.is_dropped or not self.changed then return races.verdict(racer) end
  self.workspace:reset()
  racer.sample(1)
  local fault = self.workspace:find_fault()
  if not fault then return races.verdict(racer) end
  return { status = "wrong", reason = "it is right at first, but on a later run " .. fault }
end

---@param index integer
---@param verdict kiln.Verdict
function Trial:conclude(index, verdict)
  self:say { index = index, verdict = verdict, uses = self.news() }
end

---@param entry kiln.TrialEntry
function Trial:run_reference(entry)
  self:first_run(1, entry)
  local changed, fault = self.workspace:save_as_expected()
  self:conclude(1, { status = changed and "timed" or "wrong", reason = fault, changed = changed })
end

---@param entries kiln.TrialEntry[]
function Trial:run_race(entries)
  if self.changed then self.workspace:expect(self.changed, self.tolerance) end
  local race = races.new(self.leader, not (self.gpu or self.workspace:is_used_up()))
  for index, entry in ipairs(entries) do
    if core.now() > self.deadline and (race.quickest or self.leader) < math.huge then break end
    local racer = self:first_run(index, entry)
    local fault = self.changed and self.workspace:find_fault()
    if fault then
      self:conclude(index, { status = "wrong", reason = fault })
    elseif not race:enter(racer) then
      self:conclude(index, races.verdict(racer))
    end
  end
  race:run(self.heats_only)
  for _, racer in ipairs(race.entered) do
    self:conclude(racer.index, self:final_verdict(racer))
  end
end

---@param parcel string
function Trial:run(parcel)
  self.news = uses.watch(self)
  local cargo = parcels.unpack(parcel)
  for _, backend in ipairs(cargo.backends) do
    backends.register(backend)
  end
  self.gpu = self.device and devices.open(self.device.kind, self.device.index)
  self.workspace = workspaces.open(self.problem, self.folder, self.gpu)
  if self.gpu and not self.is_reference then
    local half = math.floor(math.min(FLUSH_MAX, self.gpu.memory / 16) / 2)
    self.flush = { self.gpu:buffer("char", half), self.gpu:buffer("char", half) }
  end
  local entries = parcels.unpack(cargo.entries)
  if self.is_reference then return self:run_reference(entries[1]) end
  self:run_race(entries)
end

--- After an error the process may be in any state, so it ends, and another takes the rest.
---@param path string of the parcel
function M.main(path)
  local text, cargo = unpack(core.decode(assert(files.read(path))))
  local order = parcels.unpack(text)
  local self = setmetatable(order, Trial) --[[@as kiln.Trial]]
  core.disable_core_dumps()
  core.discard_stdout() -- The host would read it all, however much.
  package.path, package.cpath = order.path, order.cpath
  self.out = assert(io.open(self.report, "wb"))
  local ok, failure = pcall(config.overlay, order.settings, self.run, self, cargo)
  self:say {
    failure = not ok and tostring(failure):gsub("\nstack traceback:.*", "") or nil,
    is_done = true,
  }
  os.exit(0)
end

return M
