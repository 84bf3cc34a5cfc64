-- A bundle's members (docs/internals/formats.md): in a tar file, or in a folder while it is being recorded.
--
-- Each is named KIND/DIGEST/LABEL and never changes. So processes record side by side with no lock,
-- a merge is a union, and a member is checked when it is read and not before.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local records = require "kiln.bundle.records"

local M = {}

local FORMAT, HEAD = 1, "format"
local MEMBER_MAX, LABEL_MAX = 2 ^ 30, 100
local TAR_BLOCK = 512
local CLOSED_ON_EXEC = "rbe" ---@type any
local NAME = "^(%l+)/(" .. ("%x"):rep(32) .. ")/(%w[%w_.-]*)$"

---@class kiln.Archive
---@field path string
---@field fetch fun(name: string): string? a member, unchecked
---@field has table<string, any> by name
---@field by_kind table<string, string[]> names
---@field by_key table<string, string[]> names, by "KIND/KEY"
---@field decoded table<string, any> by name
local Archive = {}
Archive.__index = Archive

---@param path string
---@param format string
---@return any never
local function refuse(path, format, ...)
  local cause = format:format(...):gsub("%c", "?")
  return errors.raise("system", "the bundle %s is damaged, or no bundle: %s", path, cause)
end

--- A record's label lists the keys that find it.
---@param path string
---@param has table<string, any>
---@param fetch fun(name: string): string?
---@return kiln.Archive
local function new(path, has, fetch)
  local self = { path = path, has = has, fetch = fetch, by_kind = {}, by_key = {}, decoded = {} }
  local function add(index, key, name)
    index[key] = index[key] or {}
    table.insert(index[key], name)
  end
  for name in pairs(has) do
    local kind, _, label = name:match(NAME)
    add(self.by_kind, kind, name)
    for key in (kind ~= "files" and label or ""):gmatch "%x+" do
      add(self.by_key, kind .. "/" .. key, name)
    end
  end
  return setmetatable(self, Archive)
end

---@param name string
---@return string
function Archive:read(name)
  local bytes = self.has[name] and self.fetch(name) or refuse(self.path, "it lacks %s", name)
  if core.hex(core.hash(bytes)) == select(2, name:match(NAME)) then return bytes end
  return refuse(self.path, "%s does not match its digest", name)
end

---@param kind string as for kiln.bundle.records
---@param name string
---@return any
function Archive:decode(kind, name)
  self.decoded[kind .. name] = self.decoded[kind .. name]
    or records.decode(kind, self:read(name))
    or refuse(self.path, "%s is malformed", name)
  return self.decoded[kind .. name]
end

--- The records of a kind, or those of them with a key; the last recorded first.
---@param kind string
---@param key? string
---@return any[]
function Archive:records(kind, key)
  local list, names = {}, self.by_kind[kind]
  if key then names = self.by_key[kind .. "/" .. key] end
  for i, name in ipairs(names or {}) do
    list[i] = self:decode(kind, name)
  end
  table.sort(list, function(a, b)
    return a.recorded > b.recorded
  end)
  return list
end

--- Raises an error unless all that it holds is sound.
function Archive:verify()
  for name in pairs(self.has) do
    self:read(name)
  end
  for _, kind in ipairs(records.KINDS) do
    for _, record in ipairs(self:records(kind)) do
      for _, name in ipairs(record.members) do
        if not self.has[name] then refuse(self.path, "it lacks %s", name) end
      end
    end
  end
end

--- The records that share this are of one request on one machine.
---@param name string
---@param record kiln.BundleRecord
---@return string
local function slot_of(name, record)
  return name:match "[^/]*$" .. record.slot
end

--- Forgets the requests that came out in two ways, since either would be wrong for the other.
---@return kiln.SealedRequest[] one of each
function Archive:drop_ambiguous()
  local names, first, ambiguous, kept, dropped = self.by_kind.requests or {}, {}, {}, {}, {}
  for _, name in ipairs(names) do
    local record = self:decode("requests", name)
    local slot, entry = slot_of(name, record), record.entries[1]
    first[slot] = first[slot] or entry and record
    local other = entry and first[slot].entries[1]
    local has_cause = other and (other.key ~= entry.key or first[slot].sources ~= record.sources)
    if has_cause and other.digest ~= entry.digest and not ambiguous[slot] then
      ambiguous[slot], dropped[#dropped + 1] = true, record
    end
  end
  for _, name in ipairs(names) do
    kept[#kept + 1] = not ambiguous[slot_of(name, self:decode("requests", name))] and name or nil
  end
  self.by_kind.requests = kept
  return dropped
end

--- The digest of the names shows that none has been lost or changed.
---@param has table<string, any>
---@return string
local function head_for(has)
  local names = table.concat(plain.sorted_keys(has), "\n")
  return ("kiln bundle %d\n%s\n"):format(FORMAT, core.hex(core.hash(names)))
end

---@param path string
---@param file file*
---@return table<string, kiln.TarMember>
local function members_of(path, file)
  local list, reason = require("kiln.bundle.tar").list(file)
  local by_name, length = {}, file:seek "end"
  for _, member in ipairs(list or refuse(path, "%s", reason)) do
    local name = member.name:gsub("^%./", "")
    if member.size < 0 or member.size > math.min(MEMBER_MAX, length - member.offset) then
      refuse(path, "%s claims %.0f bytes", name, member.size)
    elseif not member.is_file then
      refuse(path, "%s is not a plain file", name)
    end
    by_name[name] = member
  end
  return by_name
end

--- The version is read first, since another may have other names.
---@param path string
---@return kiln.Archive
function M.open(path)
  local tar = require "kiln.bundle.tar"
  local file, reason = io.open(path, CLOSED_ON_EXEC)
  if not file then return errors.raise("system", "cannot read the bundle %s", reason) end
  local members = members_of(path, file)
  local head = members[HEAD] and tar.read(file, members[HEAD]) or ""
  local version = head:match "^kiln bundle (%d%d?%d?%d?)\n" or refuse(path, "it has no '%s'", HEAD)
  if tonumber(version) ~= FORMAT then
    local format = "the bundle %s has format %s, and this kiln reads %d: upgrade it, or record anew"
    errors.raise("system", format, path, version, FORMAT)
  end
  members[HEAD] = nil
  for name in pairs(members) do
    if not name:find(NAME) then refuse(path, "no member may be called '%s'", name) end
  end
  if head ~= head_for(members) then refuse(path, "members have been lost, added or renamed") end
  return new(path, members, function(name)
    return tar.read(file, members[name])
  end)
end

---@param folder string
---@return string[]
local function names_in(folder)
  return core.decode(core.list(folder) or "")
end

--- What `add` has put in a folder. A file that a dying process left half written ends in ".new".
---@param folder string
---@return kiln.Archive
function M.open_folder(folder)
  local has = {}
  for _, kind in ipairs(names_in(folder)) do
    for _, digest in ipairs(names_in(folder .. "/" .. kind)) do
      for _, label in ipairs(names_in(("%s/%s/%s"):format(folder, kind, digest))) do
        local name = ("%s/%s/%s"):format(kind, digest, label)
        has[name] = name:find(NAME) and not name:find "%.new$" or nil
      end
    end
  end
  return new(folder, has, function(name)
    return (files.read(folder .. "/" .. name))
  end)
end

---@param kind string
---@param label string
---@param bytes string
---@return string
function M.name_of(kind, label, bytes)
  label = label:sub(-LABEL_MAX):gsub("[^%w_.-]", "_"):gsub("^%W", "x"):gsub("%.new$", "_new")
  return ("%s/%s/%s"):format(kind, core.hex(core.hash(bytes)), label)
end

--- Puts a member in a folder, and gives its name.
---@param folder string
---@param kind string "files", or a kind of record
---@param label string a file's name, or a record's keys with "-" between them
---@param bytes string
---@return string
function M.add(folder, kind, label, bytes)
  if #bytes > MEMBER_MAX then errors.raise("limit", "%s is over the limit of 1 GB", label) end
  local name = M.name_of(kind, label, bytes)
  if not core.kind(folder .. "/" .. name) then files.write(folder .. "/" .. name, bytes) end
  return name
end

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

--- Whether there is a bundle at a path, be it damaged or not. Raises an error if writing one there
--- would destroy a file of another kind.
---@param path string
---@return boolean
function M.is_at(path)
  local kind = core.kind(path)
  local start = (kind == "file" or kind == "program") and files.read(path, 2 * TAR_BLOCK)
  if not kind or start == "" then return false end
  if start and start:find("^" .. HEAD .. "%z") and start:find("^kiln bundle ", TAR_BLOCK + 1) then
    return true
  end
  return errors.raise("usage", "%s is no bundle, so it is not replaced", path)
end

--- Writes a tar file of the records that nothing has replaced, and the files that they need.
---@param path string
---@param sources kiln.Archive[]
function M.write(path, sources)
  M.is_at(path)
  local holders = {}
  for _, kind in ipairs(records.KINDS) do
    for _, kept in pairs(latest_by_slot(sources, kind)) do
      for _, name in ipairs(core.flatten { kept.name, kept.record.members }) do
        holders[name] = kept.source
      end
    end
  end
  local names = core.flatten { HEAD, plain.sorted_keys(holders) }
  require("kiln.bundle.tar").write(path, names, function(name)
    return holders[name] and holders[name]:read(name) or head_for(holders)
  end)
end

--- The same, but what the file holds already is kept.
---@param path string
---@param sources kiln.Archive[]
function M.add_to(path, sources)
  M.write(path, M.is_at(path) and { M.open(path), unpack(sources) } or sources)
end

return M
