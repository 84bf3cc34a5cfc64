-- An artifact is what a request gives: a plan's outputs, with ways to read, copy and load them.
-- Its files come from a source, which is usually a cache entry. They were hashed when the entry was
-- looked up, and are hashed again each time that they are handed out, since they may have been
-- damaged or deleted in between. An artifact with damaged files builds itself again.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

--- The name of an entry's last output, if that holds its side outputs. Users never see it.
M.SIDE_OUTPUTS = "kiln-side"

--- Where an artifact's files are. Outputs are identified by their names and digests.
---@class kiln.ArtifactSource
---@field peek fun(self: any): string?, string, string, number, string?
---Returns the key and digest in hexadecimal, the log, the seconds and perhaps the first output's
---path, which is all that a cache hit needs. It returns nothing if the entry records a failure.
---@field describe fun(self: any): kiln.Entry
---@field verify fun(self: any): boolean Says whether all outputs are intact.
---@field verify_output fun(self: any, name: string, digest: string): boolean
---@field path fun(self: any, name: string, digest: string): string
---@field on_disk fun(self: any, name: string, digest: string): string
---Returns a path that is a real file or folder, which another process can stage.
---@field read? fun(self: any, name: string): string? Returns an output's bytes without a path.
---@field save fun(self: any, folder: string)
---@field explain fun(self: any): string[]
---@field commands? fun(self: any): string[]? Returns the plan's commands, if it has kept them.

--- The private half of an artifact.
---@class kiln.Origin
---@field source kiln.ArtifactSource
---@field backend kiln.Backend
---@field request kiln.Request
---@field patch? table the settings that were patched when the request was made
---@field rebuild? fun(origin: kiln.Origin): kiln.Artifact repeats the request, if that is possible
---@field steps? kiln.Steps the plan's, if it was made
---@field worker? string[] the plan's, if it has one
---@field inner? kiln.Artifact what the backend handed back, if it made no plan
---@field first_path? string the first output's path, if the source gave it
---@field digests? table<string, string> the outputs' digests by name, once they have been needed
---@field first_name? string the first output's name, which is set with `digests`
---@field loading? any the coroutine in which the backend is loading the verified outputs

---@class kiln.Artifact
---@field key string the cache key, in hexadecimal
---@field digest string the hash of the outputs, in hexadecimal
---@field outcome "compiled"|"cached"|"remote"|"bundled"
---@field log string what the steps printed
---@field name? string the request's name
---@field backend string
---@field seconds number how long it took to build
---@field not_kept? string why it was not kept in the cache, if it was not
---@field scratch? string the copy of its scratch folder that the setting keep_scratch asked for
---@field side_outputs? string[] the paths at which its side outputs have been put, if it has any
---@field finished? number when it was compiled, on a steady clock
---@field group_size? integer how many requests it was compiled with, itself included, if any
---@field package origin kiln.Origin
local Artifact = {}
Artifact.__index = Artifact

--- One output of an artifact, to be staged in another plan.
---@class kiln.File
---@field name string
---@field path string
---@field digest string
---@field artifact kiln.Artifact
local File = {}

--- Makes an artifact, unless its source's entry records a failure.
---@param outcome string
---@param origin kiln.Origin
---@return kiln.Artifact?
function M.new(outcome, origin)
  local key, digest, log, seconds, first_path = origin.source:peek()
  if not key then return nil end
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

--- Presents an artifact as the result of a backend that handed its request over to another.
---@param artifact kiln.Artifact the other backend's result
---@param backend kiln.Backend the backend that handed the request over
---@param request kiln.Request the request that it was given
---@return kiln.Artifact
function M.handed_back(artifact, backend, request)
  local origin = plain.copy(artifact.origin)
  origin.backend = backend
  origin.request = request
  origin.inner = artifact
  local copy = plain.copy(artifact)
  copy.backend = backend.name
  copy.name = request.name or artifact.name
  copy.origin = origin
  return copy
end

---@param artifact kiln.Artifact
---@return kiln.Origin
function M.origin(artifact)
  return artifact.origin
end

---@param artifact kiln.Artifact
---@return kiln.Entry
function M.entry(artifact)
  return artifact.origin.source:describe()
end

--- Lists the name and digest of each output that an entry's plan names. A failure has the staged
--- files instead.
---@param entry kiln.Entry
---@return string[][]
function M.outputs_of(entry)
  local outputs = core.decode(entry.outputs)
  if outputs[1] and outputs[#outputs][1] == M.SIDE_OUTPUTS then table.remove(outputs) end
  return outputs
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

--- Returns the artifact that a value is, or is a file or a future of. It waits for a future.
---@param value any
---@return kiln.Artifact? artifact
---@return string? output the file's name, if the value is a file
function M.behind(value)
  if futures.is_future(value) then value = value:wait() end
  if M.is_file(value) then return value.artifact, value.name end
  return M.is_artifact(value) and value or nil
end

function Artifact:__tostring()
  return ("kiln artifact %s (%s)"):format(self.name or self.key, self.outcome)
end

--- Returns the outputs' names, in the plan's order.
---@return string[]
function Artifact:outputs()
  local names = {}
  for i, output in ipairs(M.outputs_of(M.entry(self))) do
    names[i] = output[1]
  end
  return names
end

---@param origin kiln.Origin
local function index_outputs(origin)
  origin.digests = {}
  for _, output in ipairs(M.outputs_of(origin.source:describe())) do
    local name, digest = unpack(output)
    origin.first_name = origin.first_name or name
    origin.digests[name] = digest
  end
end

--- Returns the other name that a backend gives to an artifact's first output.
---@param origin kiln.Origin
---@param first_name string
---@return string?
local function alias_of(origin, first_name)
  if origin.backend.alias then return origin.backend.alias(first_name, origin.request) end
  return origin.inner and alias_of(origin.inner.origin, first_name)
end

--- Returns an output's name and digest, or raises an error that suggests a name.
---@param artifact kiln.Artifact
---@param name? string the first output is meant if this is nil
---@return string name
---@return string digest
local function find_output(artifact, name)
  local origin = artifact.origin
  if not origin.digests then index_outputs(origin) end
  local first = origin.first_name
  if name == nil or first and not origin.digests[name] and name == alias_of(origin, first) then
    name = first
  end
  if name and origin.digests[name] then return name, origin.digests[name] end
  local hint = errors.suggest(name, artifact:outputs())
  error(errors.new("usage", "this artifact has no output '%s'; %s", name or "", hint))
end

local ensure_intact

--- The dynamic loader opens the artifacts among a request's `libs` by their paths in the cache, so
--- they must be intact too.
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

--- Builds an artifact again if its files have been damaged or deleted since it was found.
---@param artifact kiln.Artifact
---@return boolean has_rebuilt
function ensure_intact(artifact)
  local origin = artifact.origin
  local may_need_relinking = origin.rebuild and ensure_libs_intact(origin.request.libs)
  if not may_need_relinking and origin.source:verify() then return false end
  if not origin.rebuild then
    errors.raise("system", "%s is damaged: build it again", artifact.key)
  end
  local fresh = origin:rebuild()
  artifact.origin = fresh.origin
  artifact.key = fresh.key
  artifact.digest = fresh.digest
  return true
end

--- Verifies what a use of one output needs. The first output needs all of them, since it may use
--- those beside it. Any other is hashed alone, so that using each in turn takes linear time.
---@param artifact kiln.Artifact
---@param name? string
local function ensure_output_intact(artifact, name)
  local origin = artifact.origin
  local is_verified = origin.loading == (scopes.coroutines.running() or true)
  if is_verified then return end
  if name ~= nil then
    local found, digest = find_output(artifact, name)
    if found ~= origin.first_name and origin.source:verify_output(found, digest) then return end
  end
  ensure_intact(artifact)
end

--- Returns the path of an output. The file is read-only.
---@param name? string the output's name; the first output by default
---@return string
function Artifact:path(name)
  ensure_output_intact(self, name)
  local origin = self.origin
  if name == nil and origin.first_path then return origin.first_path end
  return origin.source:path(find_output(self, name))
end

--- Returns the bytes of an output.
---@param name? string the output's name; the first output by default
---@return string
function Artifact:read(name)
  local source = self.origin.source
  local bytes = source.read and source:read((find_output(self, name)))
  if bytes then return bytes end
  local reason
  bytes, reason = files.read(self:path(name))
  return bytes or errors.raise("system", "cannot read %s", reason)
end

--- Returns an output in the form that another plan's `files` takes. That plan's key then holds only
--- the output's digest.
---@param name? string the output's name; the first output by default
---@return kiln.File
function Artifact:file(name)
  local found, digest = find_output(self, name)
  local file = { name = found, digest = digest, artifact = self }
  return setmetatable(file, File)
end

--- A file's `path` is worked out when it is read, so that the output is verified then.
---@param file kiln.File
---@param field string
---@return string?
function File.__index(file, field)
  if field ~= "path" then return nil end
  ensure_output_intact(file.artifact, file.name)
  local _, digest = find_output(file.artifact, file.name)
  file.digest = digest -- A rebuild may have changed it.
  return M.origin(file.artifact).source:on_disk(file.name, digest)
end

---@param file kiln.File
---@return string
function File.__tostring(file)
  return ("kiln file %s of %s"):format(file.name, file.artifact.name or file.artifact.key)
end

--- Copies the outputs into a folder.
---@param folder string where the copies go; it is made if need be
---@return string path of the first output's copy
function Artifact:save(folder)
  if type(folder) ~= "string" then errors.raise("usage", "artifact:save needs a folder's path") end
  ensure_intact(self)
  folder = files.absolute(folder)
  self.origin.source:save(folder)
  return folder .. "/" .. (self:outputs()[1] or "")
end

--- Has the backend load outputs that have just been verified. The backend's own calls of `path` do
--- not hash them again. Outputs can still be lost meanwhile, as when a full disk has refused their
--- pin and another process evicts them. A failed load therefore verifies them once more.
---@param artifact kiln.Artifact
---@param is_retry? boolean
---@return any
local function load_by_backend(artifact, is_retry)
  local origin = artifact.origin
  if not origin.backend.load then
    errors.raise("usage", "%s artifacts cannot be loaded: use :path() or :save()", artifact.backend)
  end
  origin.loading = scopes.coroutines.running() or true
  local ok, loaded = pcall(origin.backend.load, artifact, origin.request)
  origin.loading = nil
  if not ok then
    errors.pass_interrupt(loaded)
    local has_rebuilt = not is_retry and ensure_intact(artifact)
    if has_rebuilt then return load_by_backend(artifact, true) end
    error(loaded, 0)
  end
  library.keep_with(loaded, origin)
  events.emit("load", artifact)
  return loaded
end

--- Returns what the backend makes of the outputs. For C and C++, that is a table of functions.
---@return any
function Artifact:load()
  local origin = self.origin
  if origin.inner and not origin.backend.load then return origin.inner:load() end
  ensure_intact(self)
  return load_by_backend(self)
end

--- Loads an artifact that has only just been found or built, and so was only just hashed. One that
--- a backend handed back may be older, and is verified as usual.
---@param artifact kiln.Artifact
---@return any
function M.load_verified(artifact)
  if artifact.origin.inner then return artifact:load() end
  return load_by_backend(artifact)
end

--- Returns what the backend can tell about the outputs, such as each GPU kernel's registers.
---@return table
function Artifact:metadata()
  local origin = self.origin
  if origin.backend.metadata then return origin.backend.metadata(self, origin.request) end
  return origin.inner and origin.inner:metadata() or {}
end

--- Returns the steps of the artifact's plan, each as a shell command for the scratch folder.
---@return string[]
function Artifact:commands()
  local origin = self.origin
  if origin.steps then
    return require("kiln.engine.shell").commands(origin.steps.list, origin.worker)
  end
  local commands = origin.source.commands and origin.source:commands()
  if commands then return commands end
  local format = "%s came from a bundle or another cache without its commands: use kiln.plan"
  return errors.raise("usage", format, self.name or self.key)
end

--- Says why the artifact had to be built, whenever that was.
---@return string[] reasons a line for each thing that had changed
function Artifact:explain()
  return self.origin.source:explain()
end

return M
