-- Reads and writes the container of a bundle (docs/internals/formats.md). A finished bundle is a
-- tar file. While it is being recorded, it is a folder with a file for each member.
--
--   bundle = head member*
--   head   = a member named "format": "kiln bundle 1\n", the digest of the other names, and "\n"
--   name   = KIND "/" DIGEST "/" LABEL
--
-- KIND is "files", or a kind of record (records.lua). DIGEST is that of the member's content. LABEL
-- is a file's own name, or the keys that find a record, with "-" between them.
--
-- A name thus fixes its content. So processes can record side by side with no lock, merging bundles
-- is taking a union, and a member need not be checked until it is read.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local records = require "kiln.bundle.records"

local M = {}

local FORMAT = 1
local HEAD = "format"
local NAME_PATTERN = "^(%l+)/(" .. ("%x"):rep(32) .. ")/(%w[%w_.-]*)$"
local MEMBER_BYTES_MAX = 2 ^ 30
local LABEL_MAX = 100 -- A ustar header has room for no longer a name.
local TAR_BLOCK = 512
local READ_CLOSE_ON_EXEC = "rbe" ---@type any

--- An open bundle, or the folder of one that is being recorded.
---@class kiln.Archive
---@field path string
---@field fetch fun(name: string): string? returns a member's content, unchecked
---@field has table<string, any> has a key for the name of each member
---@field by_kind table<string, string[]> the members' names, by their kind
---@field by_key table<string, string[]> the records' names, by "KIND/KEY"
---@field decoded table<string, any> what `decode` has returned
local Archive = {}
Archive.__index = Archive

--- The cause may quote the damaged file, so its control characters are replaced.
---@param path string
---@param format string
---@return any never
local function raise_damaged(path, format, ...)
  local cause = format:format(...):gsub("%c", "?")
  return errors.raise("system", "the bundle %s is damaged, or no bundle: %s", path, cause)
end

---@param index table<string, string[]>
---@param key string
---@param name string
local function add_to_index(index, key, name)
  index[key] = index[key] or {}
  table.insert(index[key], name)
end

---@param path string
---@param has table<string, any>
---@param fetch fun(name: string): string?
---@return kiln.Archive
local function new(path, has, fetch)
  local self = { path = path, has = has, fetch = fetch, by_kind = {}, by_key = {}, decoded = {} }
  for name in pairs(has) do
    local kind, _, label = name:match(NAME_PATTERN)
    add_to_index(self.by_kind, kind, name)
    if kind ~= "files" then
      for key in label:gmatch "%x+" do
        add_to_index(self.by_key, kind .. "/" .. key, name)
      end
    end
  end
  return setmetatable(self, Archive)
end

--- Returns a member's content, after checking it against the digest in its name.
---@param name string
---@return string
function Archive:read(name)
  local bytes = self.has[name] and self.fetch(name)
  if not bytes then return raise_damaged(self.path, "it lacks %s", name) end
  local _, digest = name:match(NAME_PATTERN)
  if core.hex(core.hash(bytes)) ~= digest then
    raise_damaged(self.path, "%s does not match its digest", name)
  end
  return bytes
end

--- Returns the record in a member, after checking its shape.
---@param kind string as for `decode` in records.lua
---@param name string
---@return any
function Archive:decode(kind, name)
  local id = kind .. name
  if not self.decoded[id] then
    local record = records.decode(kind, self:read(name))
    if not record then raise_damaged(self.path, "%s is malformed", name) end
    self.decoded[id] = record
  end
  return self.decoded[id]
end

--- Lists the records of a kind, the last recorded first.
---@param kind string
---@param key? string in hexadecimal; lists only the records that have this key
---@return any[]
function Archive:records(kind, key)
  local names = self.by_kind[kind]
  if key then names = self.by_key[kind .. "/" .. key] end
  local list = {}
  for i, name in ipairs(names or {}) do
    list[i] = self:decode(kind, name)
  end
  table.sort(list, function(a, b)
    return a.recorded > b.recorded
  end)
  return list
end

--- Raises an error unless every member is intact, and every record has the files that it needs.
function Archive:verify()
  for name in pairs(self.has) do
    self:read(name)
  end
  for _, kind in ipairs(records.KINDS) do
    for _, record in ipairs(self:records(kind)) do
      for _, name in ipairs(record.members) do
        if not self.has[name] then raise_damaged(self.path, "it lacks %s", name) end
      end
    end
  end
end

--- Returns a text that is equal for the records of one request on one kind of machine. Of those, a
--- bundle keeps only the last recorded.
---@param name string
---@param record kiln.BundleRecord
---@return string
local function slot_of(name, record)
  local label = name:match "[^/]*$"
  return label .. record.slot
end

--- Tells whether two records of one request have different outputs, for a reason. A compiler that
--- is merely not reproducible gives different outputs too, but either of those is right.
---@param a kiln.BundledRequest
---@param b kiln.BundledRequest
---@return boolean
local function conflict(a, b)
  local has_other_inputs = a.entries[1].key ~= b.entries[1].key or a.sources ~= b.sources
  return has_other_inputs and a.entries[1].digest ~= b.entries[1].digest
end

--- Drops each request that gave two results during a recording, because either result would be
--- wrong for the other occasion.
---@return kiln.BundledRequest[] dropped one record for each such request
function Archive:drop_ambiguous()
  local names = self.by_kind.requests or {}
  local first_in_slot, is_ambiguous, dropped = {}, {}, {}
  for _, name in ipairs(names) do
    local record = self:decode("requests", name)
    local slot = slot_of(name, record)
    if record.entries[1] and not is_ambiguous[slot] then
      first_in_slot[slot] = first_in_slot[slot] or record
      if conflict(first_in_slot[slot], record) then
        is_ambiguous[slot] = true
        table.insert(dropped, record)
      end
    end
  end
  local kept = {}
  for _, name in ipairs(names) do
    local slot = slot_of(name, self:decode("requests", name))
    if not is_ambiguous[slot] then table.insert(kept, name) end
  end
  self.by_kind.requests = kept
  return dropped
end

--- Makes the content of the head. Its digest shows that no member has been lost, added or renamed.
---@param has table<string, any> has a key for the name of each other member
---@return string
local function head_for(has)
  local names = table.concat(plain.sorted_keys(has), "\n")
  return ("kiln bundle %d\n%s\n"):format(FORMAT, core.hex(core.hash(names)))
end

--- Lists a tar file's members, and checks that each can be read safely.
---@param path string
---@param file file*
---@return table<string, kiln.TarMember> by name
local function list_members(path, file)
  local list, reason = require("kiln.bundle.tar").list(file)
  if not list then return raise_damaged(path, "%s", reason) end
  local file_size = file:seek "end"
  local by_name = {}
  for _, member in ipairs(list) do
    local name = member.name:gsub("^%./", "")
    if member.size < 0 or member.size > math.min(MEMBER_BYTES_MAX, file_size - member.offset) then
      raise_damaged(path, "%s claims %.0f bytes", name, member.size)
    elseif not member.is_file then
      raise_damaged(path, "%s is not a plain file", name)
    end
    by_name[name] = member
  end
  return by_name
end

---@param path string
---@param head string
local function check_version(path, head)
  local version = head:match "^kiln bundle (%d%d?%d?%d?)\n"
  if not version then raise_damaged(path, "it has no '%s'", HEAD) end
  if tonumber(version) ~= FORMAT then
    local format = "the bundle %s has format %s, and this kiln reads %d: upgrade it, or record anew"
    errors.raise("system", format, path, version, FORMAT)
  end
end

--- Opens a bundle, and checks its members' names and sizes.
---@param path string
---@return kiln.Archive
function M.open(path)
  local tar = require "kiln.bundle.tar"
  local file, reason = io.open(path, READ_CLOSE_ON_EXEC)
  if not file then return errors.raise("system", "cannot read the bundle %s", reason) end
  local members = list_members(path, file)
  local head = members[HEAD] and tar.read(file, members[HEAD]) or ""
  members[HEAD] = nil
  check_version(path, head) -- This comes first, because another version may have other names.
  for name in pairs(members) do
    if not name:find(NAME_PATTERN) then
      raise_damaged(path, "no member may be called '%s'", name)
    end
  end
  if head ~= head_for(members) then
    raise_damaged(path, "members have been lost, added or renamed")
  end
  return new(path, members, function(name)
    return tar.read(file, members[name])
  end)
end

---@param folder string
---@return string[]
local function names_in(folder)
  return core.decode(core.list(folder) or "")
end

--- Opens a folder that `add` has put members in. A file whose name ends in ".new" is skipped,
--- because a process died while writing it.
---@param folder string
---@return kiln.Archive
function M.open_folder(folder)
  local has = {}
  for _, kind in ipairs(names_in(folder)) do
    for _, digest in ipairs(names_in(folder .. "/" .. kind)) do
      for _, label in ipairs(names_in(("%s/%s/%s"):format(folder, kind, digest))) do
        local name = ("%s/%s/%s"):format(kind, digest, label)
        if name:find(NAME_PATTERN) and not name:find "%.new$" then has[name] = true end
      end
    end
  end
  return new(folder, has, function(name)
    return (files.read(folder .. "/" .. name))
  end)
end

--- Returns the name that a member gets.
---@param kind string "files", or a kind of record
---@param label string is shortened, and its unusual characters are replaced
---@param bytes string the member's content
---@return string
function M.name_of(kind, label, bytes)
  label = label:sub(-LABEL_MAX):gsub("[^%w_.-]", "_"):gsub("^%W", "x"):gsub("%.new$", "_new")
  return ("%s/%s/%s"):format(kind, core.hex(core.hash(bytes)), label)
end

--- Puts a member in a folder, unless it is there already.
---@param folder string
---@param kind string "files", or a kind of record
---@param label string a file's name, or a record's keys with "-" between them
---@param bytes string the member's content
---@return string name
function M.add(folder, kind, label, bytes)
  if #bytes > MEMBER_BYTES_MAX then errors.raise("limit", "%s is over the limit of 1 GB", label) end
  local name = M.name_of(kind, label, bytes)
  if not core.kind(folder .. "/" .. name) then files.write(folder .. "/" .. name, bytes) end
  return name
end

--- Picks the last recorded record in each slot. At a tie, the later archive wins.
---@param sources kiln.Archive[]
---@param kind string
---@return table<string, { name: string, record: kiln.BundleRecord, source: kiln.Archive }>
local function latest_by_slot(sources, kind)
  local latest = {}
  for _, source in ipairs(sources) do
    for _, name in ipairs(source.by_kind[kind] or {}) do
      local record = source:decode(kind, name)
      local slot = slot_of(name, record)
      if not latest[slot] or latest[slot].record.recorded <= record.recorded then
        latest[slot] = { name = name, record = record, source = source }
      end
    end
  end
  return latest
end

--- Tells whether there is a bundle at a path, damaged or not. Raises an error if something else is
--- there, which writing a bundle would destroy.
---@param path string
---@return boolean
function M.is_at(path)
  local kind = core.kind(path)
  if not kind then return false end
  local start = (kind == "file" or kind == "program") and files.read(path, 2 * TAR_BLOCK)
  if start == "" then return false end
  -- A tar file begins with its first member's name, and that member's content is one block on.
  if start and start:find("^" .. HEAD .. "%z") and start:find("^kiln bundle ", TAR_BLOCK + 1) then
    return true
  end
  return errors.raise("usage", "%s is no bundle, so it is not replaced", path)
end

--- Writes a bundle of the latest records in some archives, and of the files that those need.
---@param path string may hold an earlier bundle, which is replaced
---@param sources kiln.Archive[]
function M.write(path, sources)
  M.is_at(path) -- This raises an error for a file that must not be replaced.
  local source_of = {} ---@type table<string, kiln.Archive> by the name of each member to write
  for _, kind in ipairs(records.KINDS) do
    for _, kept in pairs(latest_by_slot(sources, kind)) do
      for _, name in ipairs(core.flatten { kept.name, kept.record.members }) do
        source_of[name] = kept.source
      end
    end
  end
  local names = core.flatten { HEAD, plain.sorted_keys(source_of) }
  require("kiln.bundle.tar").write(path, names, function(name)
    if not source_of[name] then return head_for(source_of) end
    return source_of[name]:read(name)
  end)
end

--- Merges some archives into the bundle at a path, or into a new one.
---@param path string
---@param sources kiln.Archive[]
function M.add_to(path, sources)
  if M.is_at(path) then sources = { M.open(path), unpack(sources) } end
  M.write(path, sources)
end

return M
