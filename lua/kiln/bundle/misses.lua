-- Requests that a bundle lacked, kept whole beside the cache so that the next bundle can have them.
local archives = require "kiln.bundle.archives"
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local ffi = require "ffi"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"
local plain = require "kiln.base.plain"
local records = require "kiln.bundle.records"

local M = {}

local FOLDER, KEPT_MAX = "misses", 10000
local STAND_IN = "\0" -- a key that marks a table as standing for something else

---@class kiln.Miss
---@field backend string
---@field name? string
---@field request table
---@field texts table<string, string> the files that it names

local describe

--- Returns plain data that stands for an FFI number or an artifact. Any other leaf is unchanged.
---@param leaf any
---@return any
local function freeze(leaf)
  if type(leaf) == "cdata" then
    local name = ctypes.name(leaf)
    local bytes = ffi.string(ffi.new(name .. "[1]", leaf), ffi.sizeof(leaf))
    return { [STAND_IN] = "number", type = name, bytes = bytes }
  end
  local artifact, output = artifacts.behind(leaf)
  if not artifact then return leaf end
  local origin = artifacts.origin(artifact)
  local miss = describe(identities.capture(origin.backend, origin.request))
  return { [STAND_IN] = "artifact", miss = miss, output = output }
end

---@param asked kiln.Asked
---@return kiln.Miss
function describe(asked)
  local request = { cwd = asked.request.cwd }
  if environment.gives_values(asked.request.env) then error("it gives variables values", 0) end
  for name, value in pairs(asked.request) do
    if not identities.is_ignored(asked.backend, name) then
      request[name] = plain.map(value, freeze)
    end
  end
  return {
    backend = asked.backend.name,
    name = request.name,
    request = request,
    texts = asked.texts,
  }
end

--- Raises an error that says why, if it cannot be kept.
---@param asked kiln.Asked
function M.keep(asked)
  if not config.values.cache then error("the setting cache is false", 0) end
  if not caches.can_keep() then error("nothing here can be written", 0) end
  local folder, key = caches.for_misses().logs .. FOLDER, identities.keys(asked)[1]
  if #files.list(folder .. "/misses") >= KEPT_MAX then
    error(("%d are noted already"):format(KEPT_MAX), 0)
  end
  local record = describe(asked) --[[@as table]]
  record.slot, record.recorded, record.members = "", 0, {}
  archives.add(folder, "misses", key, records.encode(record))
end

--- A damaged note is passed over, or it would stop every recording on this machine.
---@param folder string
---@return kiln.Archive
local function open(folder)
  local archive, sound = archives.open_folder(folder), {}
  for _, name in ipairs(archive.by_kind.misses or {}) do
    local ok, failure = pcall(archive.decode, archive, "misses", name)
    errors.pass_interrupt(failure)
    if ok then
      table.insert(sound, name)
    else
      events.warn("a note of a miss in %s is damaged, and is passed over", folder)
    end
  end
  archive.by_kind.misses = sound
  return archive
end

--- Those that this machine has kept.
---@return kiln.Archive[]
function M.archives()
  local list = {}
  for i, cache in ipairs(caches.readable()) do
    list[i] = open(cache.logs .. FOLDER)
  end
  return list
end

--- Removes the notes in what `archives` gave, but not those that have been made since.
---@param list kiln.Archive[]
function M.forget(list)
  local folder = caches.for_misses().logs .. FOLDER
  for _, archive in ipairs(list) do
    for name in pairs(archive.path == folder and archive.has or {}) do
      local ok, reason = core.remove(folder .. "/" .. name)
      if not ok then errors.raise("system", "cannot clear the misses: %s", reason) end
      os.remove(folder .. "/" .. name:match "^(.*)/")
    end
  end
end

--- Paths in the folder where it missed are taken from this one.
---@param value any
---@param cwd string? that folder, if the value may hold paths
---@param scratch string
---@param submit fun(backend: string, request: table): kiln.Future
---@return any
local function thaw(value, cwd, scratch, submit)
  if type(value) == "string" and cwd then
    local root, rest = identities.split({ cwd }, value)
    return root > 0 and files.absolute(rest) or value
  elseif type(value) ~= "table" then
    return value
  elseif value[STAND_IN] == "number" then
    return ffi.new(value.type, ffi.cast(value.type .. " *", value.bytes)[0])
  elseif value[STAND_IN] then
    local artifact = M.submit(value.miss, scratch, submit):wait()
    return value.output and artifact:file(value.output) or artifact
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = thaw(item, cwd, scratch, submit)
  end
  return copy
end

--- Makes the request here. A file of its that this machine lacks is written into `scratch`.
---@param miss kiln.Miss
---@param scratch string
---@param submit fun(backend: string, request: table): kiln.Future
---@return kiln.Future
function M.submit(miss, scratch, submit)
  local backend, request = backends.get(miss.backend), {}
  for name, value in pairs(miss.request) do
    local cwd = identities.holds_paths(backend, name) and miss.request.cwd or nil
    if name ~= "cwd" then request[name] = thaw(value, cwd, scratch, submit) end
  end
  for name, text in pairs(miss.texts) do
    if core.kind(request[name]) ~= "file" or files.read(request[name]) ~= text then
      request[name] = ("%s/%s/%s"):format(scratch, plain.hash(text), request[name]:match "[^/]*$")
      files.write(request[name], text)
    end
  end
  return submit(miss.backend, request)
end

return M
