-- A bundle (docs/guides/bundles.md) is one file that holds all that a run of a program built, for
-- machines that have no toolchain and perhaps no disk. It is looked up by the request itself and
-- not by a plan's key, because planning needs the toolchain.
--
-- This file is what the engine calls for each request while the setting `bundle` or `record` is
-- set. It serves the request from the bundle, or else has it built and recorded. Beside it:
--   archives, tar, records     the file format
--   identities                 the keys that a request is found by
--   needs                      whether an entry can run on this machine
--   sources, edits, contents   whether the user's files have changed since it was recorded
--   outputs                    a bundled entry's files, in memory
--   recorder, misses, imports  recording, requests that the bundle lacks, and `kiln bundle import`
local archives = require "kiln.bundle.archives"
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local edits = require "kiln.bundle.edits"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local identities = require "kiln.bundle.identities"
local needs = require "kiln.bundle.needs"
local outputs = require "kiln.bundle.outputs"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"

local M = {}

-- A correct request fails with one of these kinds of error on a machine that cannot build it.
local UNBUILDABLE = { miss = true, toolchain = true, system = true, device = true }

local opened = {} ---@type table<string, kiln.Archive> by path

--- Returns the bundle to serve from. There is none while everything is to be built afresh: during a
--- recording, or with the cache off and compiling allowed.
---@return kiln.Archive?
local function current_archive()
  local settings = config.values
  local path = settings.bundle
  if not path or settings.record then return nil end
  if not settings.cache and settings.compile ~= "never" then return nil end
  opened[path] = opened[path] or archives.open(path)
  return opened[path]
end

--- Rebuilds the chain of backends that a request was handed through when it was recorded.
---@param record kiln.BundledRequest
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.RequestChain
local function chain_of(record, backend, request)
  local chain = { { backend = backend, request = request } }
  for i, inner in ipairs(record.handed) do
    chain[i + 1] = { backend = backends.get(inner.backend), request = plain.copy(inner.request) }
  end
  return chain
end

--- Says why a record cannot serve a request whose key it has, or returns nil if it can.
---@param archive kiln.Archive
---@param record kiln.BundledRequest
---@param captured kiln.CapturedRequest
---@return string?
local function reject_reason(archive, record, captured)
  local unmet = needs.unmet(record.needs, chain_of(record, captured.backend, captured.request))
  if unmet then return unmet end
  local may_compile = config.values.compile ~= "never"
  local has_moved = record.place ~= captured.place
    and record.near ~= identities.relative_place(captured)
  if record.refusal and (has_moved or may_compile) then
    return "it did not compile when it was recorded"
  end
  local sources = archive:decode("sources", record.sources)
  local left_behind = has_moved and edits.find_beside(captured, sources)
  if left_behind then
    local format = "it was recorded as %s, and %s is not as it was there"
    return format:format(record.place, left_behind)
  end
  local edited = edits.find(captured, record, sources)
  if not edited then return nil end
  if may_compile then
    local format = "%s is not as it was when %s was recorded, so what uses it is built"
    events.warn(format, edited, archive.path)
  end
  return edited .. " has changed"
end

--- Counts the whole names that two paths have in common at their ends.
---@param a string
---@param b string
---@return integer
local function common_trailing_names(a, b)
  local count = 0
  for back = 1, #a do
    if a:byte(-back) ~= b:byte(-back) then break end
    if a:sub(-back, -back) == "/" then count = count + 1 end
  end
  return count
end

--- Ranks two records that can both serve. Equal files in two folders may have had other headers
--- beside them, so the record whose path ends most like the request's wins. After that, the code
--- that uses the most features of the CPU wins.
---@param record kiln.BundledRequest
---@param other kiln.BundledRequest
---@param place string the request's
---@return boolean
local function is_better(record, other, place)
  local names = common_trailing_names(place, record.place)
  local other_names = common_trailing_names(place, other.place)
  if names ~= other_names then return names > other_names end
  return #record.needs.features > #other.needs.features
end

--- Finds the best record for a request.
---@param archive kiln.Archive
---@param captured kiln.CapturedRequest
---@return kiln.BundledRequest?
---@return string[] reasons why the request's other records were rejected
local function find_record(archive, captured)
  local ok, keys = pcall(identities.keys, captured)
  if not ok then
    errors.pass_interrupt(keys)
    return nil, { ("no bundle can have it: %s"):format(keys) }
  end
  local best
  local reasons = {}
  for _, key in ipairs(keys) do
    for _, record in ipairs(archive:records("requests", key)) do
      local reason = reject_reason(archive, record, captured)
      if reason then
        reasons[reason] = true
      elseif not best or is_better(record, best, captured.place) then
        best = record
      end
    end
  end
  return best, plain.sorted_keys(reasons)
end

--- Makes the artifact that a record stands for, or raises the compile error that it recorded.
---@param archive kiln.Archive
---@param record kiln.BundledRequest
---@param captured kiln.CapturedRequest
---@param request kiln.Request gets the edits that planning would have made, which loading may need
---@return kiln.Artifact
local function serve(archive, record, captured, request)
  if record.refusal then
    errors.raise("compile", "%s\n(replayed from the bundle %s)", record.refusal, archive.path)
  end
  for name, value in pairs(record.amendments) do
    request[name] = value
  end
  local links = {}
  for digest, path in pairs(record.links) do
    links[path] = captured.artifacts[digest]
  end
  local chain = chain_of(record, captured.backend, request)
  local origin = chain[#chain] ---@type any
  origin.source = outputs.of(archive, record.entries[1], links)
  origin.patch = scopes.current().patch
  local artifact = assert(artifacts.new("bundled", origin))
  local kept = record.entries[1].outputs
  if kept[1] and kept[#kept][1] == artifacts.SIDE_OUTPUTS then
    artifact.side_outputs = require("kiln.engine.side_outputs").serve(origin.source, request)
  end
  for i = #chain - 1, 1, -1 do
    artifact = artifacts.handed_back(artifact, chain[i].backend, chain[i].request)
  end
  events.emit("hit", artifact)
  return artifact
end

--- Tells whether a request that the bundle did not serve failed only because this machine cannot
--- build it. A usage error counts if the bundle has the request, whose files may be missing here.
---@param failure any
---@param reasons string[] why the bundle's records were rejected
---@return boolean
local function is_unbuildable(failure, reasons)
  if not errors.is_error(failure) then return false end
  return UNBUILDABLE[failure.kind] or (failure.kind == "usage" and reasons[1] ~= nil)
end

--- Serves a request from the bundle, or else builds it, and records it if a recording is under way.
--- The requests that its plan makes in turn are its stages, and are not looked up by themselves.
---@param backend kiln.Backend
---@param request kiln.Request
---@param build fun(backend: kiln.Backend, request: kiln.Request): kiln.Artifact? the engine's usual
---way, to be run as a task
---@return kiln.Artifact
function M.request(backend, request, build)
  local outer_stages = scopes.current().stages
  if outer_stages then
    local artifact = tasks.start(build, backend, request):wait()
    table.insert(outer_stages, artifact)
    return artifact
  end

  local archive = current_archive()
  local captured = identities.capture(backend, request)
  local reasons = {}
  if archive then
    local record
    record, reasons = find_record(archive, captured)
    if record then return serve(archive, record, captured, request) end
  end

  local function attempt()
    local stages = {}
    local task = scopes.with("stages", stages, tasks.start, build, backend, request)
    local artifact, failure = task:try()
    return artifact, failure, stages
  end
  local artifact, failure
  if config.values.record then
    artifact, failure = require("kiln.bundle.recorder").request(captured, attempt, request)
  else
    artifact, failure = attempt()
  end
  if artifact then return artifact end
  if archive and is_unbuildable(failure, reasons) then
    require("kiln.bundle.misses").raise(archive, captured, reasons, failure)
  end
  error(failure, 0)
end

--- Tells whether the bundle would serve a request.
---@param backend kiln.Backend
---@param request kiln.Request
---@return boolean
function M.has(backend, request)
  local archive = current_archive()
  return archive ~= nil and find_record(archive, identities.capture(backend, request)) ~= nil
end

--- Tells whether requests are meant to be served from a bundle.
---@return boolean
function M.is_serving()
  return config.values.bundle ~= nil
end

--- Lists the bundled variants of a memo, the last recorded first.
---@param key string the memo's 16-byte key
---@return kiln.BundledMemo[]
function M.memos(key)
  local archive = current_archive()
  if not archive then return {} end
  return archive:records("memos", core.hex(key))
end

--- Lists the bundled winners for a tuning spec's name and a problem, on any device.
---@param wanted { name: string, problem: string }
---@return kiln.Winner[]
function M.winners(wanted)
  local archive = current_archive()
  if not archive then return {} end
  local list = {}
  for i, record in ipairs(archive:records("winners", plain.hash { wanted.name, wanted.problem })) do
    list[i] = record.winner
  end
  return list
end

return M
