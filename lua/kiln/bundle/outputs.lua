-- The source of a bundled artifact's files. A machine that serves a bundle may have no disk to
-- write to, so an output that needs a path is copied into a memfd, and its path is /proc/PID/fd/N.
--
-- Each such path takes a descriptor for as long as its artifact is in use. When descriptors run
-- short, outputs are unpacked into the cache's scratch folder instead, if there is one. So is
-- anything that must be a real file or folder.
local archives = require "kiln.bundle.archives"
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

local SCARCE_SHARE = 3 / 4 -- Descriptors are scarce once this share of the limit is in use.
local SPARE_DESCRIPTORS = 2 -- Whoever gets a path needs a descriptor to open it with.
-- A memfd is closed when it is collected, so the collector is told that each is worth this much.
local MEMFD_KILOBYTES = 64
local ENFILE, EMFILE = 23, 24

--- An output that has been given a path.
---@class kiln.OutputCopy
---@field path string
---@field memfd? kiln.Memfd nil if the copy is on disk
---@field pid? integer the process that the memfd's path names

--- The copies that have been made of one entry's outputs.
---@class kiln.EntryCopies
---@field by_name table<string, kiln.OutputCopy>
---@field folder? string where the outputs have been unpacked, if they have
---@field users integer how many kiln.BundledOutputs have them

---@class kiln.BundledOutputs: kiln.ArtifactSource
---@field archive kiln.Archive
---@field entry kiln.BundledEntry
---@field links table<string, kiln.Artifact> the artifacts that the entry was linked to, by the path
---that each had when the entry was built
---@field copies kiln.EntryCopies
---@field finalizer userdata releases the copies
---@field members? table<string, string> the archive's member for each file, once one is needed
local Outputs = {}
Outputs.__index = Outputs

-- Artifacts of one entry share its copies, so that they share its libraries' static variables, as
-- artifacts from a cache do.
local copies_of = {} ---@type table<string, kiln.EntryCopies>

-- These memfds are kept open only so that their numbers are not used again.
local set_aside = {} ---@type kiln.Memfd[]

--- Closes an entry's memfds once nothing uses them. A library that could not be unloaded keeps its
--- memfd, and a folder is kept too, so that using the entry again takes no further copy.
---@param id string
local function release(id)
  local copies = copies_of[id]
  copies.users = copies.users - 1
  if copies.users > 0 then return end
  for name, copy in pairs(copies.by_name) do
    if copy.memfd and not core.is_library_loaded(copy.path) then
      copy.memfd:close()
      copies.by_name[name] = nil
    end
  end
  if not (copies.folder or next(copies.by_name)) then copies_of[id] = nil end
end

--- Returns the source of a bundled entry's files.
---@param archive kiln.Archive
---@param entry kiln.BundledEntry
---@param links table<string, kiln.Artifact> by the path that each had when the entry was built
---@return kiln.BundledOutputs
function M.of(archive, entry, links)
  local id = entry.key .. entry.digest
  local copies = copies_of[id] or { by_name = {}, users = 0 }
  copies.users = copies.users + 1
  copies_of[id] = copies
  local self = { archive = archive, entry = entry, links = links, copies = copies }
  self.finalizer = newproxy(true)
  getmetatable(self.finalizer).__gc = function()
    release(id)
  end
  return setmetatable(self, Outputs)
end

function Outputs:peek()
  local entry = self.entry
  return core.hex(entry.key), core.hex(entry.digest), entry.log, entry.seconds
end

function Outputs:describe()
  local entry = plain.copy(self.entry) ---@type any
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

---@param name string
---@return string? bytes nil if the output is a folder
function Outputs:read(name)
  if not self.members then
    self.members = {}
    for _, node in ipairs(self.entry.tree) do
      self.members[node.path] = node.member
    end
  end
  local member = self.members[name]
  return member and self.archive:read(member)
end

--- Writes all the outputs into a folder.
---@param folder string
function Outputs:save(folder)
  for _, node in ipairs(self.entry.tree) do
    local path = folder .. "/" .. node.path
    if not node.member then
      core.make_parents(path .. "/.")
    elseif node.path ~= artifacts.SIDE_OUTPUTS then
      files.write(path, self.archive:read(node.member))
    end
    if node.is_program then core.make_executable(path) end
  end
end

--- Returns the path of an output as a real file or folder. A damaged copy is unpacked again.
---@param name string
---@param digest string
---@return string
function Outputs:on_disk(name, digest)
  local copies = self.copies
  if not (copies.folder and core.output_matches(copies.folder .. "/" .. name, digest)) then
    local scratch, reason = caches.for_misses().store:scratch()
    local folder = scratch and core.temporary_folder(scratch .. "/bundled-")
    if not folder then
      return errors.raise("system", "cannot unpack %s from the bundle: %s", name, reason)
    end
    self:save(folder)
    copies.folder = folder
  end
  return copies.folder .. "/" .. name
end

--- Copies some bytes into a memfd. The path names this process, so that other processes can open
--- it.
---
--- The dynamic loader knows a library by its path, so a path that still names a loaded library
--- would give the old code. Such a number is set aside.
---@param bytes string
---@return kiln.OutputCopy? copy nil if there is no free descriptor
local function copy_to_memory(bytes)
  collectgarbage("step", MEMFD_KILOBYTES)
  local memfd, reason, code = core.sealed_memfd("kiln", bytes)
  if code == EMFILE or code == ENFILE then return nil end
  if not memfd then
    return errors.raise("system", "cannot copy a bundled file to memory: %s", reason)
  end
  local path = ("%s/fd/%d"):format(core.real_path "/proc/self" or "/proc/self", memfd:descriptor())
  if not core.is_library_loaded(path) then
    return { path = path, memfd = memfd, pid = core.pid() }
  end
  table.insert(set_aside, memfd)
  return copy_to_memory(bytes)
end

--- A new descriptor has the lowest free number, so its number tells how many are in use.
---@param copy kiln.OutputCopy?
---@param count number
---@return boolean
local function has_descriptor_below(copy, count)
  return copy ~= nil and copy.memfd:descriptor() < count
end

---@param copy kiln.OutputCopy?
local function discard(copy)
  if copy then copy.memfd:close() end
end

--- Tells whether the entry is linked to another artifact, or another entry to this one. Such a file
--- stays in memory, because `relinked` needs its copy and a short path.
---@return boolean
function Outputs:is_linked()
  local marker = archives.name_of("files", "linked", core.hex(self.entry.digest))
  return next(self.links) ~= nil or self.archive.has[marker] ~= nil
end

--- A library or program that was linked to an artifact needs it by its path in the recording
--- machine's cache. Returns the file with that artifact's present path in its place. An output that
--- does not need the artifact, such as one that is no ELF file, stays as it is.
---@param bytes string
---@return string
function Outputs:relinked(bytes)
  for recorded_path, artifact in pairs(self.links) do
    bytes = core.replace_needed(bytes, recorded_path, artifact:path()) or bytes
  end
  return bytes
end

---@param name string
---@param digest string
---@param bytes string
---@return kiln.OutputCopy
function Outputs:new_copy(name, digest, bytes)
  local limit = core.descriptor_limit()
  local copy = copy_to_memory(bytes)
  local is_scarce = not has_descriptor_below(copy, limit * SCARCE_SHARE)
  if is_scarce and not self:is_linked() and caches.can_keep() then
    discard(copy)
    return { path = self:on_disk(name, digest) }
  end
  if not has_descriptor_below(copy, limit - SPARE_DESCRIPTORS) then
    discard(copy)
    collectgarbage() -- The first cycle may only unload the libraries that keep memfds alive.
    collectgarbage()
    copy = copy_to_memory(bytes)
  end
  if copy and has_descriptor_below(copy, limit - SPARE_DESCRIPTORS) then return copy end
  discard(copy)
  local message = "cannot make a file in memory: each bundled path in use takes a descriptor, "
    .. "so raise `ulimit -n`, keep fewer artifacts, or give kiln a cache that it can write"
  return errors.raise("limit", message)
end

--- Returns the path of an output, which stays valid while this object is alive.
---@param name string
---@param digest string
---@return string
function Outputs:path(name, digest)
  local by_name = self.copies.by_name
  if not by_name[name] then
    local bytes = self:read(name)
    if not bytes then return self:on_disk(name, digest) end
    by_name[name] = self:new_copy(name, digest, self:relinked(bytes))
  end
  local copy = by_name[name]
  if not copy.memfd then return self:on_disk(name, digest) end
  local is_inherited = copy.pid ~= core.pid() -- The parent of a fork may have ended.
  if is_inherited then return "/proc/self/fd/" .. copy.memfd:descriptor() end
  return copy.path
end

return M
