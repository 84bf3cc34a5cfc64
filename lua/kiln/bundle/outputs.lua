-- The outputs of a bundled entry, as files in memory: serving needs no disk.
local archives = require "kiln.bundle.archives"
local bit = require "bit"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"

ffi.cdef [[
int kiln_bundle_memfd(const char *, unsigned) __asm__("memfd_create");
int kiln_bundle_fcntl(int, int, ...) __asm__("fcntl");
int kiln_bundle_close(int) __asm__("close");
int kiln_bundle_dup(int, int, int) __asm__("dup3");
int kiln_bundle_chmod(const char *, unsigned) __asm__("chmod");
void *kiln_bundle_dlopen(const char *, int) __asm__("dlopen");
int kiln_bundle_dlclose(void *) __asm__("dlclose");
]]

local M = {}

local CLOSE_ON_EXEC, SEALABLE, ADD_SEALS, ALL_SEALS = 1, 2, 1033, 15
local LAZY, IF_LOADED, O_CLOEXEC = 1, 4, 0x80000
local HELD_MAX = 128 -- Until then, a debugger finds each library by its path.
local EXECUTABLE, DESCRIPTOR_KILOBYTES = tonumber("755", 8), 64

---@class kiln.MemoryFile
---@field descriptor ffi.cdata*
---@field path string
---@field pid integer
---@field alias? function see kiln.library
---@field is_aliased? boolean whether it has been loaded by another name

---@class kiln.SealedOutputs: kiln.ArtifactSource
---@field archive kiln.Archive
---@field entry kiln.SealedEntry
---@field links table<string, kiln.Artifact> by the path that each had when this was built
---@field copies table<string, kiln.MemoryFile> by name
---@field members? table<string, string> of the archive by path, once they have been needed
---@field has_aliases? boolean whether its libraries do without descriptors, once one is loaded
---@field folder? string where they are on disk, if that has been needed
local Outputs = {}
Outputs.__index = Outputs

--- An entry has one copy at a time, so that its libraries share their statics, as from a cache.
---@type table<string, kiln.SealedOutputs>
local in_use = setmetatable({}, { __mode = "v" })
local held, held_before = 0, 0
local shared ---@type ffi.cdata*? the descriptor that aliases lead to

---@param archive kiln.Archive
---@param entry kiln.SealedEntry
---@param links table<string, kiln.Artifact>
---@return kiln.SealedOutputs
function M.of(archive, entry, links)
  local self = in_use[entry.key .. entry.digest]
    or setmetatable({ archive = archive, entry = entry, links = links, copies = {} }, Outputs)
  in_use[entry.key .. entry.digest] = self
  return self
end

function Outputs:peek()
  local entry = self.entry
  return core.hex(entry.key), core.hex(entry.digest), entry.log, entry.seconds
end

function Outputs:describe()
  local entry = plain.copy(self.entry)
  entry.outputs = core.encode(self.entry.outputs)
  return entry
end

--- A bundle checks each of its members as it is read, so there is nothing to verify beforehand.
function Outputs:verify()
  return true
end

Outputs.verify_output = Outputs.verify

function Outputs:explain()
  return { "it was built for a bundle" }
end

function Outputs:begin_load()
  local asked_for = plain.copy(self.copies)
  return function()
    self:release_libraries(asked_for)
  end
end

---@param descriptor ffi.cdata*
local function close(descriptor)
  ffi.C.kiln_bundle_close(descriptor[0])
  held = held - 1
end

--- Closed when it is collected, so while they mount up the collector is told that they are scarce.
---@return ffi.cdata*
local function new_descriptor()
  if held > held_before then collectgarbage("step", DESCRIPTOR_KILOBYTES) end
  held_before = held
  for _ = 1, 3 do
    local number = ffi.C.kiln_bundle_memfd("kiln", CLOSE_ON_EXEC + SEALABLE)
    if number >= 0 then
      held = held + 1
      return ffi.gc(ffi.new("int[1]", number), close)
    end
    collectgarbage()
  end
  local format = "cannot make a file in memory: each bundled path in use takes a descriptor, %s"
  return errors.raise("limit", format, "so raise `ulimit -n`, or keep fewer artifacts")
end

---@return string
local function descriptors_folder()
  return (core.real_path "/proc/self" or "/proc/self") .. "/fd/"
end

--- The dynamic loader knows a library by its path, and one that cannot be unloaded outlives its
--- descriptor. So the path of the next with that number is spelt in another way.
---@param descriptor ffi.cdata*
---@return string
local function unused_path(descriptor)
  local folder = descriptors_folder()
  while true do
    local namesake = ffi.C.kiln_bundle_dlopen(folder .. descriptor[0], LAZY + IF_LOADED)
    if namesake == nil then return folder .. descriptor[0] end
    ffi.C.kiln_bundle_dlclose(namesake)
    folder = folder .. "/"
  end
end

---@param bytes string
---@return kiln.MemoryFile
local function copy_in_memory(bytes)
  local descriptor = new_descriptor()
  local path = unused_path(descriptor)
  local file, reason = io.open(path, "wb")
  if not (file and file:write(bytes) and file:close()) then
    errors.raise("system", "cannot copy a bundled file to memory: %s", reason or "there is no room")
  end
  ffi.C.kiln_bundle_fcntl(descriptor[0], ADD_SEALS, ffi.new("int", ALL_SEALS))
  return { descriptor = descriptor, path = path, pid = core.pid() }
end

--- A path that leads to a copy until the next call, and that spells out a digest. So the loader
--- tells libraries apart by their names, though all were loaded through one descriptor.
---@param copy kiln.MemoryFile
---@param digest string
---@return string?
local function alias_of(copy, digest)
  shared = shared or new_descriptor()
  if ffi.C.kiln_bundle_dup(copy.descriptor[0], shared[0], O_CLOEXEC) < 0 then return nil end
  local steps = {}
  for i = 0, 63 do
    steps[i + 1] = bit.band(digest:byte(1 + bit.rshift(i, 3)), 2 ^ (i % 8)) == 0 and "/" or "./"
  end
  return descriptors_folder() .. table.concat(steps) .. shared[0]
end

--- What another library is linked to keeps its path, so that both mean the same one.
---@param name string
---@return string?
---@return function?
function Outputs:alias(name)
  local entry, copy = self.entry, self.copies[name]
  if self.has_aliases == nil then
    local marker = archives.name_of("files", "linked", core.hex(entry.digest))
    self.has_aliases = held > HELD_MAX and not self.archive.has[marker]
  end
  local alias = self.has_aliases and alias_of(copy, core.hash(entry.key .. entry.digest .. name))
  if not alias then return nil end
  copy.is_aliased = true
  return alias, function()
    return self:path(name)
  end
end

--- Closes the copies that were made only to be loaded by an alias.
---@param asked_for table<string, kiln.MemoryFile> those that there were before
function Outputs:release_libraries(asked_for)
  for name, copy in pairs(self.copies) do
    if copy.is_aliased and not asked_for[name] then
      self.copies[name], library.aliases[copy.path] = nil, nil
      close(ffi.gc(copy.descriptor, nil))
    end
  end
end

--- A library that was linked to another artifact names it by its path in the recorder's cache. That
--- is longer than the path in memory, which is written over it.
---@param bytes string
---@return string
function Outputs:relinked(bytes)
  for old, artifact in pairs(self.links) do
    local new = artifact:path()
    if #new <= #old then
      local padded = new:gsub("%%", "%%%%") .. ("\0"):rep(#old - #new + 1)
      bytes = bytes:gsub(old:gsub("%p", "%%%0") .. "%z", padded)
    end
  end
  return bytes
end

--- Writes them all into a folder.
---@param folder string
function Outputs:save(folder)
  for _, node in ipairs(self.entry.tree) do
    local path = folder .. "/" .. node.path
    if node.member then
      files.write(path, self.archive:read(node.member))
    else
      core.make_parents(path .. "/.")
    end
    if node.is_program then ffi.C.kiln_bundle_chmod(path, EXECUTABLE) end
  end
end

--- For what only a real file will do for: a folder, or a file to stage. A copy that has been
--- damaged is unpacked again.
---@param name string
---@param digest string
---@return string
function Outputs:on_disk(name, digest)
  if not (self.folder and core.output_matches(self.folder .. "/" .. name, digest)) then
    local scratch, reason = caches.for_misses().store:scratch()
    local folder = scratch and core.temporary_folder(scratch .. "/bundled-")
      or errors.raise("system", "cannot unpack %s from the bundle: %s", name, reason)
    self:save(folder)
    self.folder = folder
  end
  return self.folder .. "/" .. name
end

--- Nil if it is a folder.
---@param name string
---@return string?
function Outputs:read(name)
  if not self.members then
    self.members = {}
    for _, node in ipairs(self.entry.tree) do
      self.members[node.path] = node.member
    end
  end
  return self.members[name] and self.archive:read(self.members[name]) or nil
end

---@param name string
---@param digest? string needed for a folder
---@return string
function Outputs:path(name, digest)
  local copy = self.copies[name]
  if copy and copy.pid ~= core.pid() then return "/proc/self/" .. copy.path:match "fd/.*" end
  if copy then return copy.path end
  local bytes = self:read(name)
  if not bytes then return self:on_disk(name, assert(digest)) end
  copy = copy_in_memory(self:relinked(bytes))
  function copy.alias()
    return self:alias(name)
  end
  self.copies[name], library.aliases[copy.path] = copy, copy.alias
  return copy.path
end

return M
