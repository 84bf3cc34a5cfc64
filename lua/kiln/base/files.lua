-- Paths and small files. This module resolves paths, finds programs, replaces files atomically, and
-- reads text as editors save it, which may be with a byte-order mark.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = { kind = core.kind }

--- The size of the largest text file that kiln reads. A device such as /dev/zero never ends.
M.TEXT_MAX = 256 * 2 ^ 20

local SLASH = ("/"):byte()
local UTF8_MARK = "\239\187\191"

--- Makes a path absolute. Links and ".." are not resolved.
---@param path string an absolute or relative path
---@param folder? string what a relative path is relative to; by default, the current folder
---@return string
function M.absolute(path, folder)
  if path:byte() == SLASH then return path end
  folder = folder or core.cwd()
  if not folder then
    errors.raise("system", "cannot find '%s': the current folder is gone", path)
  end
  if path == "" or path == "." then
    return folder --[[@as string]]
  end
  return folder .. "/" .. path:gsub("^%./+", "")
end

local SYSTEM = { usr = true, lib = true, lib64 = true, bin = true, sbin = true, etc = true }

--- Whether a path belongs to the distribution. /usr/local and /usr/src belong to the administrator.
---@param path string an absolute path
---@return boolean
function M.is_system(path)
  local top, second = path:match "^/([^/]*)/?([^/]*)"
  return SYSTEM[top] ~= nil and second ~= "local" and second ~= "src"
end

--- Returns kiln's folder within one of the user's XDG folders, or nil if the user has no home.
---@param variable string such as "XDG_CACHE_HOME"
---@param default string the folder to use if that variable is unset, relative to the home folder
---@return string?
function M.user_folder(variable, default)
  local base = os.getenv(variable) or ""
  if base:find "^/" then return base .. "/kiln" end
  local home = os.getenv "HOME" or ""
  return home:find "^/" and ("%s/%s/kiln"):format(home, default) or nil
end

--- Returns the absolute path of a program, or nil if there is no such program.
---@param name string a name to search PATH for, or a path with a slash
---@return string?
function M.which(name)
  if name:find("/", 1, true) then
    return core.kind(name) == "program" and M.absolute(name) or nil
  end
  for folder in ((os.getenv "PATH" or "") .. ":"):gmatch "([^:]*):" do
    local path = M.absolute(folder) .. "/" .. name
    if core.kind(path) == "program" then return path end
  end
  return nil
end

--- Returns the names in a folder. The list is empty if the folder cannot be read.
---@param folder string
---@return string[]
function M.list(folder)
  return core.decode(core.list(folder) or "")
end

--- Returns a file's bytes, or nil and the reason.
---@param path string
---@param limit? integer the most bytes to read
---@return string?
---@return string?
function M.read(path, limit)
  local text, reason = core.read(path, limit)
  if not text then return nil, reason end
  return text
end

--- Replaces a file atomically. A failure or an interruption leaves the old file whole, and leaves
--- no temporary file behind.
---@param path string
---@param write fun(draft: string): string? writes the new file at a temporary path; if it fails,
---it returns or raises the reason
function M.replace(path, write)
  local draft = ("%s.%d.new"):format(path, core.pid())
  core.make_parents(path)
  local _, reason = pcall(write, draft)
  if not reason then reason = select(2, os.rename(draft, path)) end
  if not reason then return end
  os.remove(draft)
  errors.pass_interrupt(reason)
  errors.raise("system", "cannot write %s: %s", path, reason)
end

--- Replaces a file's content atomically. If the path is a symbolic link, its target is replaced.
---@param path string
---@param text string
---@param is_private? boolean whether only its owner may read it
function M.write(path, text, is_private)
  M.replace(core.real_path(path) or path, function(draft)
    if is_private then
      local ok, reason = core.make_private_file(draft)
      if not ok then return reason end
    end
    local file, reason = io.open(draft, "wb")
    if not file then return reason end
    local _, write_failure = file:write(text)
    local _, close_failure = file:close()
    return close_failure or write_failure
  end)
end

--- Returns text without its byte-order mark. Raises an error for UTF-16, which compilers reject.
---@param text string
---@param what string what the error calls the text
---@return string
function M.as_text(text, what)
  if (text:byte() or 0) < 0xEF then return text end -- No mark begins with a lower byte.
  if text:find "^\255\254" or text:find "^\254\255" then
    errors.raise("usage", "%s is UTF-16: save it as UTF-8", what)
  end
  return text:sub(1, #UTF8_MARK) == UTF8_MARK and text:sub(#UTF8_MARK + 1) or text
end

--- Returns a text file's content without its byte-order mark, or raises an error.
---@param path string
---@return string
function M.read_text(path)
  local text, reason = core.read(path, M.TEXT_MAX + 1)
  if not text then return errors.raise("usage", "cannot read %s", reason) end
  if #text > M.TEXT_MAX then errors.raise("limit", "%s is over the limit of 256 MB", path) end
  return M.as_text(text, path)
end

return M
