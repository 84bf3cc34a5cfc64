-- Judges the effects of a command (core/cc/effects.h) that come from a remote cache. Nothing from a
-- remote can be trusted to say which paths the command would write, so they are checked against the
-- command itself. A change must be either:
--
--   - in or below the command's folder, with no hidden name on the way, as .git is; or
--   - beside a path that an argument names, with the same name up to its first dot, as the
--     debug file /out/a.dwo is for -o /out/a.o.
local core = require "kiln.base.core"
local files = require "kiln.base.files"

local M = {}

local FOLDER, LINK = "d", "l"

--- Resolves the links in all of a path but its last name.
---@param path string an absolute path
---@param new_folders table<string, string> the real paths of folders that are yet to be made
---@return string? folder
---@return string name
local function split_real(path, new_folders)
  local folder, name = path:match "^(.*)/(.*)$"
  return new_folders[folder] or core.real_path(folder .. "/"), name
end

---@param folder string
---@param name string
---@return string
local function stem_of(folder, name)
  return folder .. "/" .. name:match "^%.*[^.]*"
end

--- Lists the stems of the paths that the arguments may name, alone or as in -oPATH, -MFPATH,
--- --output=PATH and -Wl,-Map,PATH.
---@param invocation kiln.Invocation
---@return table<string, true>
local function named_stems(invocation)
  local stems = {}
  local function add(word)
    local folder, name = split_real(files.absolute(word, invocation.folder), {})
    if folder then stems[stem_of(folder, name)] = true end
  end
  for i = 2, #invocation.argv do
    add(invocation.argv[i])
    for word in invocation.argv[i]:gmatch "[^=,]+" do
      add((word:gsub("^%-%a*", "")))
    end
  end
  return stems
end

---@param path string
---@param folder string
---@return boolean
local function is_visible_in(path, folder)
  local start = folder:gsub("/$", "") .. "/"
  return path:sub(1, #start) == start and not path:find("/.", #start, true)
end

--- A link must lead only to a neighbour, and must not redirect a path that has been resolved.
---@param path string
---@param target string
---@return boolean
local function is_harmless_link(path, target)
  return target:find "^[^./%z][^/]*$" ~= nil and core.kind(path) ~= "folder"
end

--- Returns the first path in some effects that breaks the rules at the top of this file.
---@param invocation kiln.Invocation
---@param effects string
---@return string?
local function find_stray_path(invocation, effects)
  local new_folders = {}
  local stems ---@type table<string, true>?
  local _, _, changes = unpack(core.decode(effects))
  for _, change in ipairs(changes) do
    local given, kind, _, content = unpack(change)
    local path = files.absolute(given, invocation.folder)
    local folder, name = split_real(path, new_folders)
    if not folder or name:find "^%.?%.?$" or given:find "%z" or #kind ~= 1 then return given end
    local real = folder:gsub("/$", "") .. "/" .. name
    if not is_visible_in(real, invocation.folder) then
      stems = stems or named_stems(invocation)
      if not stems[stem_of(folder, name)] then return given end
    end
    if kind == LINK and not is_harmless_link(real, content) then return given end
    if kind == FOLDER and not core.kind(real) then new_folders[path] = real end
  end
  return nil
end

--- Says why a result archive (core/store/archive.h) must not enter the local cache, if it must not.
--- An archive whose one file is empty has no effects, and only lists another checkout's build.
---@param invocation kiln.Invocation
---@param archive string
---@return string? reason completes the sentence "the remote cache URL ..."
function M.reject_reason(invocation, archive)
  local ok, stray = pcall(function()
    local _, node, other = unpack(core.decode(archive))
    local _, _, content = unpack(node)
    assert(type(content) == "string" and not other)
    return content ~= "" and find_stray_path(invocation, content)
  end)
  if not ok then return "holds junk, which is passed over" end
  if not stray then return nil end
  return ("has a result that changes %s, which the command does not name"):format(stray)
end

return M
