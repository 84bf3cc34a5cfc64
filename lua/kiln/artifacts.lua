-- Artifacts: the outputs of a plan, held in the cache for as long as they are reachable.
local core = require "kiln.core"
local errors = require "kiln.errors"
local events = require "kiln.events"
local files = require "kiln.files"
local futures = require "kiln.futures"
local library = require "kiln.library"
local plain = require "kiln.plain"

local M = {}

--- Where an artifact came from; not for users.
---@class kiln.Origin
---@field store kiln.Store
---@field record string
---@field intact_at? number its files were checked after this time
---@field hold kiln.Hold
---@field first_path? string
---@field entry? kiln.Entry once it has been needed
---@field backend kiln.Backend
---@field request kiln.Request
---@field patch? table the settings that were patched when it was asked for
---@field inner? kiln.Artifact what the backend handed back, if it made no plan
---@field sealed? kiln.SealedOutputs if it is from a bundle, in place of a store and a hold
---@field rebuild? fun(origin: kiln.Origin): kiln.Artifact

---@class kiln.Artifact
---@field key string
---@field digest string of the outputs
---@field outcome "compiled"|"cached"|"remote"|"bundled"
---@field log string what the steps printed
---@field name? string
---@field backend string
---@field seconds number how long it took to build
---@field finished? number when it was compiled, on a steady clock
---@field package origin kiln.Origin
local Artifact = {}
Artifact.__index = Artifact

--- One output, to be staged in another plan.
---@class kiln.File
---@field name string
---@field path string
---@field digest string
---@field artifact kiln.Artifact
local File = {}

--- Staging takes a real file, which a bundled output is not until then.
---@param file kiln.File
---@param field string
---@return string?
function File.__index(file, field)
  if field ~= "path" then return nil end
  local sealed = M.origin(file.artifact).sealed
  return sealed and sealed:on_disk(file.name) or file.artifact:path(file.name)
end

---@param outcome string
---@param origin kiln.Origin
---@param key? string
---@param digest string
---@param log string
---@param seconds number
---@param first_path? string
---@return kiln.Artifact
local function new(outcome, origin, key, digest, log, seconds, first_path)
  origin.first_path = first_path
  return setmetatable({
    key = key,
    digest = digest,
    outcome = outcome,
    log = log,
    name = origin.request.name,
    backend = origin.backend.name,
    seconds = seconds,
    origin = origin,
  }, Artifact)
end

--- The artifact that an origin's record is of, unless that is a failure's.
---@param outcome string
---@param origin kiln.Origin
---@return kiln.Artifact?
function M.stored(outcome, origin)
  local artifact = new(outcome, origin, origin.store:glance(origin.record))
  return artifact.key and artifact
end

---@param entry kiln.Entry
---@param outcome string
---@param origin kiln.Origin
---@return kiln.Artifact
function M.new(entry, outcome, origin)
  return new(outcome, origin, core.hex(entry.key), core.hex(entry.digest), entry.log, entry.seconds)
end

---@param artifact kiln.Artifact
---@return kiln.Entry
function M.entry(artifact)
  local origin = artifact.origin
  origin.entry = origin.entry or origin.store:describe(origin.record)
  return origin.entry
end

--- The same outputs, as the result of a backend that handed its request over to another.
---@param artifact kiln.Artifact
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact
function M.handed_back(artifact, backend, request)
  local copy = plain.copy(artifact)
  local origin = plain.copy(artifact.origin)
  copy.backend, copy.name, copy.origin = backend.name, request.name or artifact.name, origin
  origin.backend, origin.request, origin.inner = backend, request, artifact
  return copy
end

---@param artifact kiln.Artifact
---@return kiln.Origin
function M.origin(artifact)
  return artifact.origin
end

---@param value any
---@return boolean
function M.is_artifact(value)
  return getmetatable(value) == Artifact
end

---@param value any
---@return boolean
function M.is_file(value)
  return getmetatable(value) == File
end

--- The artifact that a value stands for. A future is waited for.
---@param value any
---@return kiln.Artifact? artifact
---@return string? output
function M.behind(value)
  if futures.is_future(value) then value = value:wait() end
  if M.is_file(value) then return value.artifact, value.name end
  return M.is_artifact(value) and value or nil
end

function Artifact:__tostring()
  return ("kiln artifact %s (%s)"):format(self.name or self.key, self.outcome)
end

--- The outputs' names, in the plan's order.
---@return string[]
function Artifact:outputs()
  local names = {}
  for i, output in ipairs(core.decode(M.entry(self).outputs)) do
    names[i] = output[1]
  end
  return names
end

---@param artifact kiln.Artifact
---@param name? string
---@return string name
---@return string digest
local function find_output(artifact, name)
  for _, output in ipairs(core.decode(M.entry(artifact).outputs)) do
    if name == nil or output[1] == name then return output[1], output[2] end
  end
  local hint = errors.suggest(name, artifact:outputs())
  error(errors.new("usage", "this artifact has no output '%s'; %s", name or "", hint))
end

--- Where an output is; the first, if none is named. The file is read-only.
---@param name? string
---@return string
function Artifact:path(name)
  if self.origin.sealed then return self.origin.sealed:path((find_output(self, name))) end
  return name == nil and self.origin.first_path
    or M.entry(self).folder .. "/" .. find_output(self, name)
end

--- An output's bytes; the first's, if none is named.
---@param name? string
---@return string
function Artifact:read(name)
  local sealed = self.origin.sealed
  local bytes, reason = sealed and sealed:read((find_output(self, name))), nil
  if not bytes then
    bytes, reason = files.read(self:path(name))
  end
  return bytes or errors.raise("system", "cannot read %s", reason)
end

--- Builds it again if its files have been damaged or deleted since it was found.
---@param artifact kiln.Artifact
local function ensure_intact(artifact)
  local origin = artifact.origin
  if origin.sealed or origin.store:stands(origin.record, origin.intact_at) then return end
  if not origin.rebuild then
    errors.raise("system", "%s is damaged: build it again", artifact.key)
  end
  local fresh = origin:rebuild()
  artifact.origin, artifact.digest = fresh.origin, fresh.digest
end

--- An output, for the `files` of another plan, whose key then holds only its digest.
---@param name? string
---@return kiln.File
function Artifact:file(name)
  ensure_intact(self)
  local found, digest = find_output(self, name)
  local file = { name = found, digest = digest, artifact = self }
  return setmetatable(file, File)
end

--- Copies the outputs into a folder, which is made if need be.
---@param folder string
---@return string path of the first output's copy
function Artifact:save(folder)
  if type(folder) ~= "string" then errors.raise("usage", "artifact:save needs a folder's path") end
  ensure_intact(self)
  folder = files.absolute(folder)
  if self.origin.sealed then self.origin.sealed:save(folder) end
  for _, name in ipairs(self.origin.sealed and {} or self:outputs()) do
    local ok, reason = core.copy(self:path(name), folder .. "/" .. name)
    if not ok then errors.raise("system", "cannot save %s in %s: %s", name, folder, reason) end
  end
  return folder .. "/" .. (self:outputs()[1] or "")
end

--- What the backend makes of the outputs: for C and C++, a library of functions.
---@return any
function Artifact:load()
  if not self.origin.backend.load then
    if self.origin.inner then return self.origin.inner:load() end
    errors.raise("usage", "%s artifacts cannot be loaded: use :path() or :save()", self.backend)
  end
  ensure_intact(self)
  local origin = self.origin
  local asked_for = origin.sealed and plain.copy(origin.sealed.copies)
  local loaded = origin.backend.load(self, origin.request)
  if asked_for then origin.sealed:release_libraries(asked_for) end
  library.keep_with(loaded, origin)
  events.emit("load", self)
  return loaded
end

--- What the backend can tell of the outputs: for a GPU, each kernel's registers, say.
---@return table
function Artifact:metadata()
  local origin = self.origin
  if origin.backend.metadata then return origin.backend.metadata(self, origin.request) end
  return origin.inner and origin.inner:metadata() or {}
end

--- Why it had to be built, whenever that was: a line for each thing that had changed.
---@return string[]
function Artifact:explain()
  if self.origin.sealed then return { "it was built for a bundle" } end
  return require("kiln.explain").entry(self.origin.store, self.origin.record)
end

return M
