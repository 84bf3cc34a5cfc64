-- Lists, reads and writes the members of a tar file. The work is done by a small C library over
-- libarchive (core/lua/tar), which is loaded when the first tar file is used.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"

-- core/lua/tar/tar.h documents these.
ffi.cdef [[
typedef struct kiln__tar kiln__tar;
typedef struct { const char *name; int64_t offset, size; bool is_file; } kiln__tar_member;
kiln__tar *kiln__tar_open(void *file);
kiln__tar *kiln__tar_create(const char *path);
void kiln__tar_free(kiln__tar *tar);
const char *kiln__tar_error(const kiln__tar *tar);
bool kiln__tar_next(kiln__tar *reader, kiln__tar_member *member);
size_t kiln__tar_read(void *file, int64_t offset, char *buffer, size_t size);
bool kiln__tar_add(kiln__tar *writer, const char *name, const char *content, size_t size);
bool kiln__tar_finish(kiln__tar *writer);
]]

local M = {}

local C ---@type any the library, once it is loaded

local function load_library()
  if C then return end
  local ok, result = pcall(ffi.load, core.prefix .. "/lib/kiln/tar.so")
  if not ok then errors.raise("system", "bundles need libarchive: install it (%s)", result) end
  C = result
end

--- Has the collector free a new reader or writer.
---@param tar ffi.cdata*
---@return ffi.cdata*
local function owned(tar)
  if tar == nil then error("not enough memory", 0) end
  return ffi.gc(tar, C.kiln__tar_free)
end

---@class kiln.TarMember
---@field name string
---@field offset number where its content starts in the tar file
---@field size number
---@field is_file boolean false for a link, a device or a pipe

--- Lists every member that is not a folder.
---@param file file* a tar file that nothing has been read from
---@return kiln.TarMember[]?
---@return string? reason why the file is not a valid tar file
function M.list(file)
  load_library()
  local reader = owned(C.kiln__tar_open(file))
  local member = ffi.new "kiln__tar_member" ---@type any
  local members = {}
  while C.kiln__tar_next(reader, member) do
    table.insert(members, {
      name = ffi.string(member.name),
      offset = tonumber(member.offset),
      size = tonumber(member.size),
      is_file = member.is_file,
    })
  end
  local reason = C.kiln__tar_error(reader)
  if reason ~= nil then return nil, ffi.string(reason) end
  return members
end

--- Returns as much of a member's content as can be read.
---@param file file*
---@param member kiln.TarMember as `list` gave it for this file
---@return string
function M.read(file, member)
  local buffer = ffi.new("char[?]", member.size)
  local count = C.kiln__tar_read(file, member.offset, buffer, member.size)
  return ffi.string(buffer, count)
end

--- Writes a tar file, and replaces any earlier file atomically. A symbolic link is followed.
---@param path string
---@param names string[] the members, in order
---@param content_of fun(name: string): string
function M.write(path, names, content_of)
  load_library()
  files.replace(core.real_path(path) or path, function(draft)
    local writer = owned(C.kiln__tar_create(draft))
    for _, name in ipairs(names) do
      local content = content_of(name)
      if not C.kiln__tar_add(writer, name, content, #content) then break end
    end
    if not C.kiln__tar_finish(writer) then error(ffi.string(C.kiln__tar_error(writer)), 0) end
  end)
end

return M
