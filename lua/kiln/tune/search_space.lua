-- The search space of a tuning session: every candidate that a spec gives for one problem. This
-- file finds the candidates' devices, and builds the candidates on demand. It opens no device, as a
-- GPU in exclusive-process mode would then refuse the trial processes.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local blobs = require "kiln.store.blobs"
local callers = require "kiln.kernel.device.callers"
local candidate_sets = require "kiln.tune.candidates"
local config = require "kiln.base.config"
local cpu = require "kiln.base.cpu"
local devices = require "kiln.kernel.device"
local errors = require "kiln.base.errors"
local families = require "kiln.tune.families"
local futures = require "kiln.async.futures"
local grouping = require "kiln.engine.grouping"
local machine = require "kiln.base.machine"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"

local M = {}

local SUGGESTIONS_MAX = 200 -- A misspelt name is compared with this many candidates.

-- Under these settings, a request is always compiled by its plan's own steps, and its output
-- names no file in the cache.
local ALONE = { cache = false, bundle = false, record = false, keep_sources = false }

--- Where a family's candidates run: the host, or some devices that are alike.
---@class kiln.DeviceGroup
---@field label string for people
---@field identity any plain data that is equal where timings are comparable; part of stored keys
---@field devices kiln.Device[] empty for the host; each may lack its context and its methods
---@field failure? any why the devices cannot be opened

---@class kiln.SearchSpace
---@field spec kiln.CheckedSpec
---@field problem kiln.Problem
---@field mocks table<string, any> the arguments by name, with no memory behind their tensors
---@field candidates kiln.CandidateSet
---@field reference? kiln.Candidate
---@field groups table<string, kiln.DeviceGroup> by the kind of device, or "host"
---@field lacks_grid? boolean set if the spec's grids are meant for another problem than this
local SearchSpace = {}
SearchSpace.__index = SearchSpace

---@return kiln.DeviceGroup
local function host_group()
  return {
    label = ("%s, %d cores"):format(cpu.model, machine.cores()),
    identity = { cpu.signature, cpu.model, machine.cores(), os.getenv "OMP_NUM_THREADS" },
    devices = {},
  }
end

--- Returns a device, unopened if its driver can build for a device without a context.
---@param kind string
---@param index? integer by default, the current device's
---@return kiln.Device
local function find_device(kind, index)
  local current = devices.current(kind)
  local driver = backends.get(kind).driver()
  local device = index == nil and current or devices.list(kind)[(tonumber(index) or -1) + 1]
  if not (device and driver.identity) then return devices.open(kind, index) end
  local unopened = device --[[@as kiln.Device]]
  unopened.kind = kind
  unopened.driver = driver
  return unopened
end

---@param kind string a kind of device, or "host"
---@param wanted any[]? devices or their indexes; by default the current device
---@return kiln.DeviceGroup
local function open_group(kind, wanted)
  if kind == "host" then return host_group() end
  if not (wanted and wanted[1]) then wanted = { find_device(kind) } end
  local list = {}
  for i, each in ipairs(wanted) do
    list[i] = type(each) == "table" and each or find_device(kind, each or nil)
    if list[i].name ~= list[1].name then
      local format = "`devices` must be alike, not a %s and a %s"
      errors.raise("usage", format, list[1].name, list[i].name)
    end
  end
  return { label = list[1].name, identity = { kind, list[1].name, list[1].arch }, devices = list }
end

--- Returns where a family's candidates run. A missing device is not an error here: it only makes
--- those candidates lose.
---@param family kiln.CandidateFamily
---@return kiln.DeviceGroup
function SearchSpace:devices_for(family)
  local kind = family.device or "host"
  if self.groups[kind] then return self.groups[kind] end
  local ok, result = pcall(open_group, kind, self.spec.devices) ---@type boolean, any
  if ok then
    self.groups[kind] = result
  elseif errors.is_error(result) and result.kind == "device" then
    self.groups[kind] = { label = "no " .. kind, identity = kind, devices = {}, failure = result }
  else
    error(result, 0)
  end
  return self.groups[kind]
end

--- Describes all the devices that the candidates run on.
---@return any identities for the winner's key
---@return string label for people
function SearchSpace:describe_devices()
  local identities, labels = {}, {}
  for _, family in ipairs(self.spec.families) do
    local group = self:devices_for(family)
    identities[family.device or "host"] = group.identity
    labels[group.label] = true
  end
  return identities, table.concat(plain.sorted_keys(labels), "; ")
end

--- Returns the candidate with a name, or raises an error that suggests another name.
---@param name string
---@param role string what the error calls the candidate, such as "reference"
---@return kiln.Candidate
function SearchSpace:named(name, role)
  local found = self.candidates:find(name)
  if found then return found end
  local names = {}
  for i, candidate in ipairs(self.candidates:in_order()(SUGGESTIONS_MAX)) do
    names[i] = candidate.name
  end
  if not names[1] then self.candidates:raise_empty() end
  local suggestion = errors.nearest(name, names) or names[1]
  local format = "%s: its %s '%s' is no candidate, as '%s' is"
  return errors.raise("usage", format, self.spec.name, role, name, suggestion)
end

--- Makes the search space for a problem. Nothing is built yet.
---@param spec kiln.CheckedSpec
---@param problem kiln.Problem
---@param must_list? boolean whether to list all the candidates, however many points there are
---@return kiln.SearchSpace
function M.new(spec, problem, must_list)
  local mocks = problems.mocks(problem)
  local self = setmetatable({
    spec = spec,
    problem = problem,
    mocks = mocks,
    candidates = candidate_sets.new(spec, mocks, must_list),
    groups = {},
  }, SearchSpace)
  for _, family in ipairs(spec.families) do
    self:devices_for(family)
  end
  if spec.reference_family then
    self.reference = candidate_sets.first_of(spec.reference_family, mocks)
  elseif spec.reference then
    self.reference = self:named(spec.reference --[[@as string]], "reference")
  end
  return self
end

---@param space kiln.SearchSpace
---@param candidate kiln.Candidate
local function build_or_raise(space, candidate)
  local group = space:devices_for(candidate.entrant)
  if group.failure then error(group.failure, 0) end
  callers.on(group.devices[1], families.build, candidate, {
    problem = space.problem,
    mocks = space.mocks,
    device = group.devices[1],
    lacks_grid = space.lacks_grid,
  })
end

--- A cache miss where nothing may be compiled is no fault of the candidate's, so it is raised.
---@param space kiln.SearchSpace
---@param candidate kiln.Candidate
local function build_or_lose(space, candidate)
  local ok, failure = pcall(build_or_raise, space, candidate) ---@type boolean, any
  if ok then return end
  errors.pass_interrupt(failure)
  local is_error = errors.is_error(failure)
  if is_error and failure.kind == "miss" then error(failure, 0) end
  local reason = is_error and failure.message or tostring(failure)
  candidate.result = { status = "unbuilt", reason = reason }
end

--- Returns a copy of a candidate that has been compiled again, with no group and no cache. Its
--- `code` is then the same on any machine. If it cannot be compiled here, the candidate itself is
--- returned.
---@param candidate kiln.Candidate one that has been built
---@return kiln.Candidate
function SearchSpace:rebuilt_alone(candidate)
  local artifact = candidate.artifact
  if not artifact then return candidate end
  local names_cache = blobs.has_files(artifacts.origin(artifact).request)
  if not (names_cache or grouping.may_be_grouped(artifact)) then return candidate end
  if config.values.compile == "never" then return candidate end
  local alone = plain.copy(candidate)
  local again = plain.copy(candidate)
  -- A memo must not collect these requests.
  local ok, failure = pcall(scopes.with, "used", false, function()
    config.overlay(ALONE, build_or_raise, self, alone)
    build_or_raise(self, again) -- This shows whether a header has been edited in the meantime.
  end)
  if not ok then errors.pass_interrupt(failure) end
  return ok and again.code == candidate.code and alone or candidate
end

--- Builds candidates in parallel. A candidate that does not build gets the result "unbuilt".
---@param candidates kiln.Candidate[]
function SearchSpace:build(candidates)
  local builds = {}
  for _, candidate in ipairs(candidates) do
    if not (candidate.code or candidate.result) then
      table.insert(builds, tasks.start(build_or_lose, self, candidate))
    end
  end
  futures.wait(builds)
end

return M
