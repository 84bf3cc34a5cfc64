-- Paths, and text files as people save them.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = { kind = core.kind }

M.TEXT_MAX = 256 * 2 ^ 20

--- A path as seen from `folder`, or from the current one.
---@param path string
---@param folder? string
---@return string
function M.absolute(path, folder)
  if path:byte() == 47 then return path end
  folder = folder or core.cwd()
  if not folder then
    errors.raise("system", "cannot find '%s': the current folder is gone", path)
  end
  return (path == "" or path == ".") and folder or folder .. "/" .. path:gsub("^%./+", "")
end

local SYSTEM = { usr = true, lib = true, lib64 = true, bin = true, sbin = true, etc = true }

--- Whether a path is the distribution's. /usr/local and /usr/src are the administrator's.
---@param path string
---@return boolean
function M.is_system(path)
  local top, second = path:match "^/([^/]*)/?([^/]*)"
  return SYSTEM[top] ~= nil and second ~= "local" and second ~= "src"
end

--- kiln's folder within one of the user's XDG folders.
---@param variable string
---@param default string from the home folder
---@return string?
function M.user_folder(variable, default)
  local base, home = os.getenv(variable) or "", os.getenv "HOME" or ""
  if base:find "^/" then return base .. "/kiln" end
  return home:find "^/" and ("%s/%s/kiln"):format(home, default) or nil
end

--- Where PATH finds a program, or nil.
---@param name string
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

--- The names in a folder; none if it cannot be read.
---@param folder string
---@return string[]
function M.list(folder)
  return core.decode(core.list(folder) or "")
end

--- A file's bytes, or nil and the reason.
---@param path string
---@param limit? integer how much to read at most
---@return string?
---@return string?
function M.read(path, limit)
  local file, reason = io.open(path, "rb")
  if not file then return nil, reason end
  local text, failure = file:read(limit or "*a")
  file:close()
  if failure then return nil, path .. ": " .. failure end
  return text or ""
end

--- Replaces what is at a path in one step, so that a failure or an interruption leaves the old file
--- whole and no other behind.
---@param path string
---@param write fun(draft: string): string? makes the new file, or gives or raises why it cannot
function M.replace(path, write)
  local draft = ("%s.%d.new"):format(path, core.pid())
  core.make_parents(path)
  local _, reason = pcall(write, draft)
  reason = reason or select(2, os.rename(draft, path))
  if not reason then return end
  os.remove(draft)
  errors.pass_interrupt(reason)
  errors.raise("system", "cannot write %s: %s", path, reason)
end

--- Replaces a file's text in one step. A link to it stays one.
---@param path string
---@param text string
---@param is_private? boolean whether only its owner may read it
function M.write(path, text, is_private)
  M.replace(core.real_path(path) or path, function(draft)
    local refusal = is_private and select(2, core.make_private_file(draft))
    if refusal then return refusal end
    local file, reason = io.open(draft, "wb")
    if not file then return reason end
    reason = select(2, file:write(text))
    return select(2, file:close()) or reason
  end)
end

--- Text without its byte-order mark. `what` names it if it is in an encoding that tools refuse.
---@param text string
---@param what string
---@return string
function M.as_text(text, what)
  if (text:byte() or 0) < 0xEF then return text end
  if text:find "^\255\254" or text:find "^\254\255" then
    errors.raise("usage", "%s is UTF-16: save it as UTF-8", what)
  end
  return text:find "^\239\187\191" and text:sub(4) or text
end

--- A text file's content, without its byte-order mark. Raises an error if it cannot be read.
---@param path string
---@return string
function M.read_text(path)
  local file, reason = io.open(path, "rb")
  if not file then errors.raise("usage", "cannot read %s", reason) end
  ---@cast file -?
  local chunks, size = {}, 0
  repeat
    local chunk, failure = file:read(2 ^ 16)
    chunks[#chunks + 1], size, reason = chunk, size + #(chunk or ""), failure
  until not chunk or size > M.TEXT_MAX
  file:close()
  if reason then errors.raise("usage", "cannot read %s: %s", path, reason) end
  if size > M.TEXT_MAX then errors.raise("limit", "%s is over the limit of 256 MB", path) end
  return M.as_text(table.concat(chunks), path)
end

return M
