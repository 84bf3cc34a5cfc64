-- A line-up: the candidates that some rules give for a problem, and building them.
local devices = require "kiln.kernel.device"
local entrants = require "kiln.tune.families"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local cpu = require "kiln.base.cpu"
local machine = require "kiln.base.machine"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local spaces = require "kiln.tune.spaces"
local tasks = require "kiln.async.tasks"

local M = {}

--- Where some candidates run.
---@class kiln.Site
---@field label string
---@field identity any what makes its timings comparable
---@field devices kiln.Device[] none for the host
---@field failure? any why it cannot be used

---@class kiln.Lineup
---@field rules kiln.Rules
---@field problem kiln.Problem
---@field mocks table<string, any>
---@field candidates kiln.Candidate[] those that the filters leave
---@field by_name table<string, kiln.Candidate> all
---@field reference? kiln.Candidate
---@field sites table<string, kiln.Site> by kind of device, or "host"
---@field lacks_grid? boolean
local Lineup = {}
Lineup.__index = Lineup

---@param kind string
---@param which any[]? devices, or their indexes
---@return kiln.Site
local function open_site(kind, which)
  if kind == "host" then
    local identity = { cpu.signature, cpu.model, machine.cores(), os.getenv "OMP_NUM_THREADS" }
    return {
      label = ("%s, %d cores"):format(cpu.model, machine.cores()),
      identity = identity,
      devices = {},
    }
  end
  local list = {}
  for i, each in ipairs(which and which[1] and which or { false }) do
    list[i] = type(each) == "table" and each or devices.open(kind, each or nil)
    if list[i].name ~= list[1].name then
      errors.raise(
        "usage",
        "`devices` must be alike, not a %s and a %s",
        list[1].name,
        list[i].name
      )
    end
  end
  return { label = list[1].name, identity = { kind, list[1].name, list[1].arch }, devices = list }
end

--- A device that is missing is its candidates' loss.
---@param entrant kiln.Entrant
---@return kiln.Site
function Lineup:site_of(entrant)
  local kind = entrant.device or "host"
  if not self.sites[kind] then
    local ok, site = pcall(open_site, kind, self.rules.devices) ---@type boolean, any
    if not ok and not (errors.is_error(site) and site.kind == "device") then error(site, 0) end
    self.sites[kind] = ok and site
      or { label = "no " .. kind, identity = kind, devices = {}, failure = site }
  end
  return self.sites[kind]
end

---@param name string
---@param patterns any one, a list or none
---@return boolean
local function matches(name, patterns)
  for _, pattern in ipairs(type(patterns) == "table" and patterns or { patterns }) do
    local ok, found = pcall(string.find, name, pattern)
    if not ok then errors.raise("usage", "'%s' is no Lua pattern: %s", pattern, found) end
    if found then return true end
  end
  return false
end

--- A cap takes candidates evenly from all along the list.
---@param all kiln.Candidate[]
---@param rules kiln.Rules
---@return kiln.Candidate[]
local function filter(all, rules)
  local named, capped = {}, {}
  for _, candidate in ipairs(all) do
    local is_wanted = not rules.only or matches(candidate.name, rules.only)
    named[#named + 1] = is_wanted and not matches(candidate.name, rules.except) and candidate or nil
  end
  if not named[1] then
    local cause = all[1] and "`only` and `except` leave" or "`where` leaves"
    errors.raise("usage", "%s: %s no candidate", rules.name, cause)
  end
  local count = math.min(math.floor(rules.cap or #named), #named)
  for i = 1, count do
    capped[i] = named[1 + math.floor((i - 1) * (#named - 1) / math.max(count - 1, 1))]
  end
  return capped
end

---@param name string
---@param role string
---@return kiln.Candidate
function Lineup:named(name, role)
  if self.by_name[name] then return self.by_name[name] end
  local some = {}
  for i = 1, math.min(#self.candidates, 200) do
    some[i] = self.candidates[i].name
  end
  local hint = errors.nearest(name, some) or some[1]
  return errors.raise(
    "usage",
    "%s: its %s '%s' is no candidate, as '%s' is",
    self.rules.name,
    role,
    name,
    hint
  )
end

---@param rules kiln.Rules
---@param problem kiln.Problem
---@return kiln.Lineup
function M.new(rules, problem)
  local self =
    { rules = rules, problem = problem, mocks = problems.mocks(problem), by_name = {}, sites = {} }
  setmetatable(self, Lineup)
  local all, referees = {}, {}
  for _, entrant in ipairs(rules.entrants) do
    spaces.enumerate(all, entrant, self.mocks)
    self:site_of(entrant)
  end
  for _, candidate in ipairs(all) do
    if self.by_name[candidate.name] then
      errors.raise(
        "usage",
        "%s has two candidates called '%s': give one a `name`",
        rules.name,
        candidate.name
      )
    end
    self.by_name[candidate.name] = candidate
  end
  self.candidates = filter(all, rules)
  if rules.referee then spaces.enumerate(referees, rules.referee, self.mocks) end
  local reference = rules.reference
  self.reference = type(reference) == "string" and self:named(reference, "reference") or referees[1]
  return self
end

---@param candidate kiln.Candidate
function Lineup:build_one(candidate)
  local site = self:site_of(candidate.entrant)
  if site.failure then error(site.failure, 0) end
  local venue = { problem = self.problem, mocks = self.mocks, lacks_grid = self.lacks_grid }
  venue.device = site.devices[1]
  entrants.build(candidate, venue)
end

--- Builds candidates in parallel. One that does not build gets that for a verdict.
---@param candidates kiln.Candidate[]
function Lineup:build(candidates)
  local builds = {}
  for _, candidate in ipairs(candidates) do
    if not (candidate.code or candidate.verdict) then
      builds[#builds + 1] = tasks.start(function()
        local ok, failure = pcall(self.build_one, self, candidate) ---@type boolean, any
        if ok then return end
        errors.pass_interrupt(failure)
        if errors.is_error(failure) and failure.kind == "miss" then error(failure, 0) end
        candidate.verdict = {
          status = "unbuilt",
          reason = errors.is_error(failure) and failure.message or tostring(failure),
        }
      end)
    end
  end
  futures.wait(builds)
end

--- What the contest's devices are: for its key, and for people.
---@return any
---@return string
function Lineup:devices()
  local identities, labels = {}, {}
  for _, entrant in ipairs(self.rules.entrants) do
    local site = self:site_of(entrant)
    identities[entrant.device or "host"], labels[site.label] = site.identity, true
  end
  return identities, table.concat(plain.sorted_keys(labels), "; ")
end

return M
