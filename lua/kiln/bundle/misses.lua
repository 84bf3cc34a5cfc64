-- Handles a request that the bundle lacks and that this machine cannot build. The error says how
-- the request differs from the nearest one in the bundle. The whole request is also noted in a
-- folder beside the cache, so that the next `kiln bundle record`, here or elsewhere, can make it
-- again.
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
local nearest = require "kiln.engine.explain.nearest"
local plain = require "kiln.base.plain"
local records = require "kiln.bundle.records"

local M = {}

local FOLDER = "misses"
local NOTES_MAX = 10000
-- A text with no line in common counts as this many further differences, as it is another kernel's.
local WHOLE_TEXT_WEIGHT = 3
local NOT_GIVEN = { shown = "not given" }

-- In a noted request, a table with this key stands for a value that is not plain data:
--   { [TAG] = "number", type, bytes }      an FFI number
--   { [TAG] = "artifact", miss, output }   an artifact or one of its outputs, by its own request
local TAG = "\0"

--- A request as it is noted.
---@class kiln.Miss
---@field backend string
---@field name? string
---@field request table
---@field texts table<string, string> the content of its source files, by the option that names each

--- Adds the difference in one option or setting.
---@param difference kiln.Difference
---@param name string
---@param bundled kiln.RequestPart?
---@param wanted kiln.RequestPart?
---@param file string? the file that the wanted text was read from
local function add_part(difference, name, bundled, wanted, file)
  if bundled and wanted and bundled.lines and wanted.lines then
    local edit = nearest.find_edit(bundled.lines, wanted.lines)
    local from_line = bundled.lines ~= wanted.lines and " from line " .. edit.first or ""
    local in_file = file and " in " .. file or ""
    difference:add(1 + WHOLE_TEXT_WEIGHT * edit.share, "%s differs%s%s", name, from_line, in_file)
    return
  end
  local here = (wanted or NOT_GIVEN).shown
  local there = (bundled or NOT_GIVEN).shown
  if here or there then
    difference:add(1, "%s is %s here, and %s there", name, here or "given", there or "given")
  else
    difference:add(1, "%s differs", name)
  end
end

--- Says how a request differs from the most similar request to its backend in a bundle.
---@param archive kiln.Archive
---@param captured kiln.CapturedRequest
---@return string[] lines
local function compare_with_nearest(archive, captured)
  local parts = identities.parts(captured)
  local function compare(record)
    if record.backend ~= captured.backend.name then return nil end
    local difference = nearest.new_difference()
    for _, name in ipairs(nearest.names_in(record.parts, parts)) do
      local bundled, wanted = record.parts[name], parts[name]
      if (bundled or {}).digest ~= (wanted or {}).digest then
        add_part(difference, name, bundled, wanted, captured.texts[name] and captured.request[name])
      end
    end
    return difference
  end
  local record, difference = nearest.find(archive:records "requests", compare)
  if not (record and difference) then
    return { ("it has no %s request"):format(captured.backend.name) }
  end
  local name = record.name and (", '%s',"):format(record.name) or ""
  return { ("the nearest request in it%s is not the same:"):format(name), unpack(difference.lines) }
end

local as_miss

--- Returns the tagged table for an FFI number or an artifact. Any other leaf is unchanged.
---@param leaf any
---@return any
local function encode_leaf(leaf)
  if type(leaf) == "cdata" then
    local type_name = ctypes.name(leaf)
    local bytes = ffi.string(ffi.new(type_name .. "[1]", leaf), ffi.sizeof(leaf))
    return { [TAG] = "number", type = type_name, bytes = bytes }
  end
  local artifact, output = artifacts.behind(leaf)
  if not artifact then return leaf end
  local origin = artifacts.origin(artifact)
  local miss = as_miss(identities.capture(origin.backend, origin.request))
  return { [TAG] = "artifact", miss = miss, output = output }
end

--- A request that gives a variable a value is not noted, because the value may be a secret.
---@param captured kiln.CapturedRequest
---@return kiln.Miss
function as_miss(captured)
  if environment.gives_values(captured.request.env) then error("it gives variables values", 0) end
  local request = { cwd = captured.request.cwd }
  for name, value in pairs(captured.request) do
    if not identities.is_ignored(captured.backend, name) then
      request[name] = plain.map(value, encode_leaf)
    end
  end
  return {
    backend = captured.backend.name,
    name = request.name,
    request = request,
    texts = captured.texts,
  }
end

--- Notes a request, or raises an error that says why it cannot be noted. A note has no time, so
--- that the same miss always makes the same member.
---@param captured kiln.CapturedRequest
local function note(captured)
  if not config.values.cache then error("the setting cache is false", 0) end
  if not caches.can_keep() then error("nothing here can be written", 0) end
  local folder = caches.for_misses().logs .. FOLDER
  local key = identities.keys(captured)[1]
  if #files.list(folder .. "/misses") >= NOTES_MAX then
    error(("%d are noted already"):format(NOTES_MAX), 0)
  end
  local record = as_miss(captured) --[[@as table]]
  record.slot = ""
  record.recorded = 0
  record.members = {}
  archives.add(folder, "misses", key, records.encode(record))
end

--- Notes a miss, and raises its error.
---@param archive kiln.Archive
---@param captured kiln.CapturedRequest
---@param reasons string[] why the bundle's records of this request were rejected, if it has any
---@param failure kiln.Error what came of looking in the cache, or of trying to build
function M.raise(archive, captured, reasons, failure)
  if not reasons[1] then reasons = compare_with_nearest(archive, captured) end
  local is_noted, obstacle = pcall(note, captured)
  local last_line = "It is noted for the next `kiln bundle record`."
  if not is_noted then last_line = ("It is not noted for the next bundle: %s"):format(obstacle) end
  local kind, cause = "miss", require("kiln.engine.misses").prohibition()
  if config.values.compile ~= "never" then
    kind, cause = failure.kind, "cannot be built: " .. failure.message
  end
  local miss = errors.new(
    kind,
    "%s is not in the bundle %s, and %s:\n  %s\n%s",
    captured.request.name or captured.backend.name .. " kernel",
    archive.path,
    cause,
    table.concat(reasons, "\n  "),
    last_line
  )
  miss.reasons = reasons
  error(miss)
end

--- Opens a folder of notes. A damaged note is skipped, or it would stop every later recording.
---@param folder string
---@return kiln.Archive
local function open_notes(folder)
  local archive = archives.open_folder(folder)
  local intact = {}
  for _, name in ipairs(archive.by_kind.misses or {}) do
    local ok, failure = pcall(archive.decode, archive, "misses", name)
    errors.pass_interrupt(failure)
    if ok then
      table.insert(intact, name)
    else
      events.warn("a note of a miss in %s is damaged, and is passed over", folder)
    end
  end
  archive.by_kind.misses = intact
  return archive
end

--- Returns the misses that this machine has noted, as an archive for each of its caches.
---@return kiln.Archive[]
function M.archives()
  local list = {}
  for i, cache in ipairs(caches.readable()) do
    list[i] = open_notes(cache.logs .. FOLDER)
  end
  return list
end

--- Removes some notes from the writable cache. Notes that were made since they were listed stay.
---@param list kiln.Archive[] what `archives` returned
function M.forget(list)
  local folder = caches.for_misses().logs .. FOLDER
  for _, archive in ipairs(list) do
    local names = archive.path == folder and archive.has or {}
    for name in pairs(names) do
      local ok, reason = core.remove(folder .. "/" .. name)
      if not ok then errors.raise("system", "cannot clear the misses: %s", reason) end
      os.remove(folder .. "/" .. name:match "^(.*)/") -- This removes its folder, if that is empty.
    end
  end
end

--- Undoes `encode_leaf` throughout a value, which means building any artifacts. Paths inside the
--- folder where the request missed are moved into the current folder.
---@param value any
---@param old_cwd string? that folder, if the value may hold paths
---@param scratch string
---@param submit fun(backend: string, request: table): kiln.Future
---@return any
local function decode_value(value, old_cwd, scratch, submit)
  if type(value) == "string" and old_cwd then
    local root, rest = identities.split({ old_cwd }, value)
    return root ~= identities.NO_ROOT and files.absolute(rest) or value
  elseif type(value) ~= "table" then
    return value
  elseif value[TAG] == "number" then
    return ffi.new(value.type, ffi.cast(value.type .. " *", value.bytes)[0])
  elseif value[TAG] then
    local artifact = M.submit(value.miss, scratch, submit):wait()
    return value.output and artifact:file(value.output) or artifact
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = decode_value(item, old_cwd, scratch, submit)
  end
  return copy
end

--- Makes a noted request again on this machine.
---@param miss kiln.Miss
---@param scratch string a folder for the source files that this machine lacks, or has otherwise
---@param submit fun(backend: string, request: table): kiln.Future
---@return kiln.Future
function M.submit(miss, scratch, submit)
  local backend = backends.get(miss.backend)
  local request = {}
  for name, value in pairs(miss.request) do
    local old_cwd = identities.holds_paths(backend, name) and miss.request.cwd or nil
    if name ~= "cwd" then request[name] = decode_value(value, old_cwd, scratch, submit) end
  end
  for name, text in pairs(miss.texts) do
    local path = request[name]
    if core.kind(path) ~= "file" or files.read(path) ~= text then
      request[name] = ("%s/%s/%s"):format(scratch, plain.hash(text), path:match "[^/]*$")
      files.write(request[name], text)
    end
  end
  return submit(miss.backend, request)
end

return M
