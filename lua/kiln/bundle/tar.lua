-- Tar files, through libarchive. It is reached by the FFI, so that nothing of kiln links to it.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"

ffi.cdef [[
void *kiln_tar_reader(void) __asm__("archive_read_new");
int kiln_tar_accept_tar(void *) __asm__("archive_read_support_format_tar");
int kiln_tar_read_from(void *, int, size_t) __asm__("archive_read_open_fd");
int kiln_tar_next(void *, void **) __asm__("archive_read_next_header");
int64_t kiln_tar_position(void *, int) __asm__("archive_filter_bytes");
void *kiln_tar_writer(void) __asm__("archive_write_new");
int kiln_tar_use_ustar(void *) __asm__("archive_write_set_format_ustar");
int kiln_tar_write_to(void *, const char *) __asm__("archive_write_open_filename");
int kiln_tar_put_header(void *, void *) __asm__("archive_write_header");
ssize_t kiln_tar_put_data(void *, const char *, size_t) __asm__("archive_write_data");
int kiln_tar_finish(void *) __asm__("archive_write_close");
const char *kiln_tar_error(void *) __asm__("archive_error_string");
int kiln_tar_free(void *) __asm__("archive_free");
void *kiln_tar_header(void) __asm__("archive_entry_new");
void kiln_tar_free_header(void *) __asm__("archive_entry_free");
const char *kiln_tar_name(void *) __asm__("archive_entry_pathname");
int64_t kiln_tar_size(void *) __asm__("archive_entry_size");
unsigned kiln_tar_type(void *) __asm__("archive_entry_filetype");
void kiln_tar_set_name(void *, const char *) __asm__("archive_entry_set_pathname");
void kiln_tar_set_size(void *, int64_t) __asm__("archive_entry_set_size");
void kiln_tar_set_mode(void *, unsigned) __asm__("archive_entry_set_mode");
void kiln_tar_set_time(void *, long, long) __asm__("archive_entry_set_mtime");
int kiln_tar_descriptor(void *) __asm__("fileno");
ssize_t kiln_tar_pread(int, void *, size_t, int64_t) __asm__("pread");
]]

local M = {}

local OK, END, BLOCK = 0, 1, 512
local FILE, FOLDER, READABLE = 0x8000, 0x4000, tonumber("644", 8)

local loaded

---@return any
local function libarchive()
  if loaded then return loaded end
  local ok, result = pcall(ffi.load, "libarchive.so.13")
  if not ok then errors.raise("system", "bundles need libarchive: install it (%s)", result) end
  loaded = result
  return loaded
end

---@param archive ffi.cdata*
---@return string
local function complaint(archive)
  local text = libarchive().kiln_tar_error(archive)
  return text ~= nil and ffi.string(text) or "libarchive cannot say why"
end

---@class kiln.Member
---@field name string
---@field offset number
---@field size number
---@field is_file boolean

--- All members but folders; or nil, and why the file is no tar.
---@param file file*
---@return kiln.Member[]?
---@return string?
function M.list(file)
  local C, header, members = libarchive(), ffi.new "void *[1]", {}
  local reader = ffi.gc(C.kiln_tar_reader(), C.kiln_tar_free)
  C.kiln_tar_accept_tar(reader)
  local status = C.kiln_tar_read_from(reader, ffi.C.kiln_tar_descriptor(file), BLOCK)
  while status == OK do
    status = C.kiln_tar_next(reader, header)
    if status == OK and C.kiln_tar_type(header[0]) ~= FOLDER then
      local name = C.kiln_tar_name(header[0])
      members[#members + 1] = {
        name = name ~= nil and ffi.string(name) or "",
        offset = tonumber(C.kiln_tar_position(reader, 0)),
        size = tonumber(C.kiln_tar_size(header[0])),
        is_file = C.kiln_tar_type(header[0]) == FILE,
      }
    end
  end
  if status == END then return members end
  return nil, complaint(reader)
end

--- As much of a member as can be read. It does not seek, as forks of the host share the position.
---@param file file*
---@param member kiln.Member
---@return string
function M.read(file, member)
  local buffer, descriptor = ffi.new("char[?]", member.size), ffi.C.kiln_tar_descriptor(file)
  local count = tonumber(ffi.C.kiln_tar_pread(descriptor, buffer, member.size, member.offset))
  return ffi.string(buffer, math.max(count or 0, 0))
end

---@param path string
---@param names string[]
---@param content_of fun(name: string): string
local function write_members(path, names, content_of)
  local C = libarchive()
  local writer = ffi.gc(C.kiln_tar_writer(), C.kiln_tar_free)
  local header = ffi.gc(C.kiln_tar_header(), C.kiln_tar_free_header)
  local function check(ok)
    if not ok then error(complaint(writer), 0) end
  end
  check(C.kiln_tar_use_ustar(writer) == OK and C.kiln_tar_write_to(writer, path) == OK)
  C.kiln_tar_set_mode(header, FILE + READABLE)
  C.kiln_tar_set_time(header, os.time(), 0)
  for _, name in ipairs(names) do
    local content = content_of(name)
    C.kiln_tar_set_name(header, name)
    C.kiln_tar_set_size(header, #content)
    check(C.kiln_tar_put_header(writer, header) == OK)
    check(C.kiln_tar_put_data(writer, content, #content) == #content)
  end
  check(C.kiln_tar_finish(writer) == OK)
end

--- Replaces a file in one step. A link to it stays one.
---@param path string
---@param names string[]
---@param content_of fun(name: string): string
function M.write(path, names, content_of)
  files.replace(core.real_path(path) or path, function(draft)
    write_members(draft, names, content_of)
  end)
end

return M
