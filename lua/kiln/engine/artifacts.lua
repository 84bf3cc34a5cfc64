-- Artifacts: the outputs of a plan, held in the cache for as long as they are reachable.
-- They are hashed when they are looked up, and again each time that they are handed out.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"

local M = {}

--- Where an artifact came from; not for users.
---@class kiln.Origin
---@field store kiln.Store
---@field record string
---@field hold kiln.Hold
---@field disposer? userdata deletes the outputs with the artifact, when caching is off
---@field first_path? string
---@field entry? kiln.Entry once it has been needed
---@field digests? table<string, string> of the outputs by name, once they have been needed
---@field first_name? string set with `digests`
---@field loading? thread|true the coroutine in which its backend is loading verified outputs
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
---@field not_kept? string why it was not kept in the cache, if it was not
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
local function index_outputs(artifact)
  local outputs, digests = core.decode(M.entry(artifact).outputs), {}
  for _, output in ipairs(outputs) do
    digests[output[1]] = output[2]
  end
  artifact.origin.digests, artifact.origin.first_name = digests, outputs[1] and outputs[1][1]
end

---@param artifact kiln.Artifact
---@param name? string
---@return string name
---@return string digest
local function find_output(artifact, name)
  local origin = artifact.origin
  if not origin.digests then index_outputs(artifact) end
  if name == nil then name = origin.first_name end
  if name and origin.digests[name] then return name, origin.digests[name] end
  local hint = errors.suggest(name, artifact:outputs())
  error(errors.new("usage", "this artifact has no output '%s'; %s", name or "", hint))
end

--- Where an output is in the store, whatever its state.
---@param artifact kiln.Artifact
---@param name? string
---@return string
local function locate(artifact, name)
  return name == nil and artifact.origin.first_path
    or M.entry(artifact).folder .. "/" .. find_output(artifact, name)
end

local ensure_intact

--- The dynamic loader opens the artifacts among a request's `libs` by their paths in the store.
---@param libs any
---@return boolean has_rebuilt
local function ensure_libs_intact(libs)
  if type(libs) ~= "table" then return false end
  local has_rebuilt = false
  for _, item in ipairs(libs) do
    local artifact = M.behind(item)
    if artifact and ensure_intact(artifact) then has_rebuilt = true end
  end
  return has_rebuilt
end

--- Builds it again if its files have been damaged or deleted since it was found.
---@param artifact kiln.Artifact
---@return boolean has_rebuilt
function ensure_intact(artifact)
  local origin = artifact.origin
  if origin.sealed then return false end
  local may_need_relinking = ensure_libs_intact(origin.request.libs)
  if not may_need_relinking and origin.store:verify(origin.record) then return false end
  if not origin.rebuild then
    errors.raise("system", "%s is damaged: build it again", artifact.key)
  end
  local fresh = origin:rebuild()
  artifact.origin, artifact.key, artifact.digest = fresh.origin, fresh.key, fresh.digest
  return true
end

--- The first output stands for all, since it may use those beside it. Any other is hashed alone, so
--- that to take each in turn is linear.
---@param artifact kiln.Artifact
---@param name? string
local function ensure_output_intact(artifact, name)
  local origin = artifact.origin
  if origin.sealed or origin.loading == (coroutine.running() or true) then return end
  if name ~= nil then
    local _, digest = find_output(artifact, name)
    if name ~= origin.first_name and core.output_matches(locate(artifact, name), digest) then
      return
    end
  end
  ensure_intact(artifact)
end

--- Where an output is; the first, if none is named. The file is read-only.
---@param name? string
---@return string
function Artifact:path(name)
  ensure_output_intact(self, name)
  local sealed = self.origin.sealed
  return sealed and sealed:path(find_output(self, name)) or locate(self, name)
end

--- Staging takes a real file, which a bundled output is not until then.
---@param file kiln.File
---@param field string
---@return string?
function File.__index(file, field)
  if field ~= "path" then return nil end
  local artifact = file.artifact
  local sealed = M.origin(artifact).sealed
  if sealed then return sealed:on_disk(file.name, file.digest) end
  local path = artifact:path(file.name)
  file.digest = select(2, find_output(artifact, file.name))
  return path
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

--- An output, for the `files` of another plan, whose key then holds only its digest.
---@param name? string
---@return kiln.File
function Artifact:file(name)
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
    local ok, reason = core.copy(locate(self, name), folder .. "/" .. name)
    if not ok then errors.raise("system", "cannot save %s in %s: %s", name, folder, reason) end
  end
  return folder .. "/" .. (self:outputs()[1] or "")
end

--- The backend's own uses of the outputs, while it loads them, do not hash them again.
---@param artifact kiln.Artifact
---@return any
local function load_by_backend(artifact)
  local origin = artifact.origin
  if not origin.backend.load then
    errors.raise("usage", "%s artifacts cannot be loaded: use :path() or :save()", artifact.backend)
  end
  local asked_for = origin.sealed and plain.copy(origin.sealed.copies)
  origin.loading = coroutine.running() or true
  local ok, loaded = pcall(origin.backend.load, artifact, origin.request)
  origin.loading = nil
  if not ok then error(loaded, 0) end
  if asked_for then origin.sealed:release_libraries(asked_for) end
  library.keep_with(loaded, origin)
  events.emit("load", artifact)
  return loaded
end

--- What the backend makes of the outputs: for C and C++, a library of functions.
---@return any
function Artifact:load()
  local origin = self.origin
  if origin.inner and not origin.backend.load then return origin.inner:load() end
  ensure_intact(self)
  return load_by_backend(self)
end

--- The same for one that has only just been found or built, and so hashed. What a backend has
--- handed back may be older.
---@param artifact kiln.Artifact
---@return any
function M.load_verified(artifact)
  if artifact.origin.inner then return artifact:load() end
  return load_by_backend(artifact)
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
  return require("kiln.engine.explain").entry(self.origin.store, self.origin.record)
end

return M
