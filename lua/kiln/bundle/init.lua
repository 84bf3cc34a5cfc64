-- Bundles (docs/guides/bundles.md): a request is served from one before it is planned, or is recorded for
-- one once it has ended. Nothing loads this unless the setting `bundle` or `record` is set.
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

-- How a request that is right in itself fails where it cannot be built.
local UNBUILDABLE = { miss = true, toolchain = true, system = true, device = true }

local opened = {} ---@type table<string, kiln.Archive>

--- None is served while all is to be built afresh: for a recording, or with the cache off.
---@return kiln.Archive?
local function current()
  local settings = config.values
  local is_afresh = settings.record or not (settings.cache or settings.compile == "never")
  local path = not is_afresh and settings.bundle
  if not path then return nil end
  opened[path] = opened[path] or archives.open(path)
  return opened[path]
end

---@param record kiln.SealedRequest
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Layers
local function layers_of(record, backend, request)
  local layers = { { backend = backend, request = request } }
  for i, inner in ipairs(record.handed) do
    layers[i + 1] = { backend = backends.get(inner.backend), request = plain.copy(inner.request) }
  end
  return layers
end

--- Why a record of this very request does not serve, if it does not.
---@param archive kiln.Archive
---@param record kiln.SealedRequest
---@param asked kiln.Asked
---@return string?
local function objection(archive, record, asked)
  local unmet = needs.unmet(record.needs, layers_of(record, asked.backend, asked.request))
  if unmet then return unmet end
  local is_sealed = config.values.compile == "never"
  local is_moved = record.place ~= asked.place and record.near ~= identities.near(asked)
  if record.refusal and (is_moved or not is_sealed) then
    return "it did not compile when it was recorded"
  end
  local sources = archive:decode("sources", record.sources)
  local stray = is_moved and edits.find_beside(asked, sources)
  if stray then
    return ("it was recorded as %s, and %s is not as it was there"):format(record.place, stray)
  end
  local edited = edits.find(asked, record, sources)
  if not edited then return nil end
  if not is_sealed then
    local format = "%s is not as it was when %s was recorded, so what uses it is built"
    events.warn(format, edited, archive.path)
  end
  return edited .. " has changed"
end

--- Equal files in two folders may have had other headers beside them, so the place that ends most
--- like this one counts first. Then comes the code that makes the most of the CPU.
---@param record kiln.SealedRequest
---@param place string
---@return number
local function merit(record, place)
  local names, at = 0, 1
  while at <= #place and place:byte(-at) == record.place:byte(-at) do
    names, at = names + (place:sub(-at, -at) == "/" and 1 or 0), at + 1
  end
  return names + 1 - 1 / (1 + #record.needs.features)
end

--- The best record for a request; or nil, and what is wrong with each that it has.
---@param archive kiln.Archive
---@param asked kiln.Asked
---@return kiln.SealedRequest?
---@return string[]
local function choose(archive, asked)
  local ok, keys = pcall(identities.keys, asked)
  if not ok then
    errors.pass_interrupt(keys)
    return nil, { ("no bundle can have it: %s"):format(keys) }
  end
  local best, objections = nil, {}
  for _, key in ipairs(keys) do
    for _, record in ipairs(archive:records("requests", key)) do
      local reason = objection(archive, record, asked)
      if reason then
        objections[reason] = true
      elseif not best or merit(record, asked.place) > merit(best, asked.place) then
        best = record
      end
    end
  end
  return best, plain.sorted_keys(objections)
end

---@param archive kiln.Archive
---@param record kiln.SealedRequest
---@param asked kiln.Asked
---@param request kiln.Request
---@return kiln.Artifact
local function serve(archive, record, asked, request)
  if record.refusal then
    errors.raise("compile", "%s\n(replayed from the bundle %s)", record.refusal, archive.path)
  end
  for name, value in pairs(record.amendments) do
    request[name] = value
  end
  local sealed, links, layers = record.entries[1], {}, layers_of(record, asked.backend, request)
  for digest, path in pairs(record.links) do
    links[path] = asked.artifacts[digest]
  end
  local origin = layers[#layers] ---@type any
  origin.source = outputs.of(archive, sealed, links)
  origin.patch = scopes.current().patch
  local artifact = assert(artifacts.new("bundled", origin))
  for i = #layers - 1, 1, -1 do
    artifact = artifacts.handed_back(artifact, layers[i].backend, layers[i].request)
  end
  events.emit("hit", artifact)
  return artifact
end

---@param archive kiln.Archive
---@param asked kiln.Asked
---@param reasons string[]
---@param failure kiln.Error of the attempt to find it in the cache, or to build it
local function refuse_miss(archive, asked, reasons, failure)
  reasons = reasons[1] and reasons or require "kiln.bundle.nearest"(archive, asked)
  local is_kept, obstacle = pcall(require("kiln.bundle.misses").keep, asked)
  local is_sealed = config.values.compile == "never"
  local refusal = errors.new(
    is_sealed and "miss" or failure.kind,
    "%s is not in the bundle %s, and %s:\n  %s\n%s",
    asked.request.name or asked.backend.name .. " kernel",
    archive.path,
    is_sealed and "the setting compile is never" or "cannot be built: " .. failure.message,
    table.concat(reasons, "\n  "),
    is_kept and "It is noted for the next `kiln bundle record`."
      or ("It is not noted for the next bundle: %s"):format(obstacle)
  )
  refusal.reasons = reasons
  error(refusal)
end

--- Serves or records a request. Those that its plan makes in turn are only stages of it.
---@param backend kiln.Backend
---@param request kiln.Request
---@param build fun(backend: kiln.Backend, request: kiln.Request): kiln.Artifact? a task's body
---@return kiln.Artifact
function M.request(backend, request, build)
  local stages = scopes.current().stages
  if stages then
    local artifact = tasks.start(build, backend, request):wait()
    table.insert(stages, artifact)
    return artifact
  end
  local archive, asked, reasons = current(), identities.capture(backend, request), {}
  if archive then
    local record
    record, reasons = choose(archive, asked)
    if record then return serve(archive, record, asked, request) end
  end
  local function attempt()
    stages = {}
    local task = scopes.with("stages", stages, tasks.start, build, backend, request)
    local artifact, failure = task:try()
    return artifact, failure, stages
  end
  local artifact, failure
  if config.values.record then
    artifact, failure = require("kiln.bundle.recorder").request(asked, attempt, request)
  else
    artifact, failure = attempt()
  end
  local kind = errors.is_error(failure) and failure.kind
  local is_miss = UNBUILDABLE[kind] or kind == "usage" and reasons[1] -- Its files may not be here.
  if archive and is_miss then refuse_miss(archive, asked, reasons, failure) end
  return artifact or error(failure, 0)
end

--- Whether a request would be served.
---@param backend kiln.Backend
---@param request kiln.Request
---@return boolean
function M.has(backend, request)
  local archive = current()
  return archive ~= nil and choose(archive, identities.capture(backend, request)) ~= nil
end

--- Whether requests are meant to be served from a bundle.
---@return boolean
function M.is_serving()
  return config.values.bundle ~= nil
end

---@param key string
---@return kiln.SealedMemo[]
function M.memos(key)
  local archive = current()
  return archive and archive:records("memos", core.hex(key)) or {}
end

--- The winners of a contest, on whichever devices.
---@param contest { name: string, problem: string }
---@return kiln.Winner[]
function M.winners(contest)
  local archive, list = current(), {}
  local key = plain.hash { contest.name, contest.problem }
  for i, record in ipairs(archive and archive:records("winners", key) or {}) do
    list[i] = record.winner
  end
  return list
end

return M
