-- Checks whether any of the user's files that a bundled entry was built from has been edited, so
-- that a bundle never serves old code in place of a change. sources.lua recorded those files. A
-- missing file is no edit, because a machine that only serves the bundle has none of them.
local config = require "kiln.base.config"
local contents = require "kiln.bundle.contents"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"

local M = {}

local FILE_ROOT = identities.FILE_ROOT
local NO_FILE = { digest = "" }

---@param source kiln.BundledSource
---@param actual kiln.FileDigest
---@return boolean
local function matches(source, actual)
  -- The first release recorded no `rest`.
  return actual.digest == source.digest and (not source.rest or actual.rest == source.rest)
end

--- Finds a name that a folder did not have when it was recorded. The bundle itself may be new
--- there.
---@param source kiln.BundledSource
---@param folder string
---@return string? path
local function find_new_name(source, folder)
  for _, name in ipairs(files.list(folder)) do
    local path = folder .. "/" .. name
    local is_new = not (source.names[name] or contents.is_exempt(path))
    if is_new and core.real_path(path) ~= core.real_path(config.values.bundle) then return path end
  end
  return nil
end

---@param captured kiln.CapturedRequest
---@param source kiln.BundledSource
---@param path string where the source would be on this machine
---@return string? changed the path that has changed
local function find_change(captured, source, path)
  if contents.is_exempt(path) then return nil end
  local actual = contents.of_file(path)
  if not actual then return source.names and find_new_name(source, path) end
  if matches(source, actual) then return nil end
  -- A backend may be defined in a program's own file, and then only the backend's code matters.
  if source.code and source.code == contents.of_backend(captured.backend) then return nil end
  return path
end

--- Tells whether a request refers to a folder by its full path, and so would use that folder from
--- wherever the request is made. A path that moves with a root inside the folder does not count.
---@param captured kiln.CapturedRequest
---@param folder string
---@return boolean
local function mentions_folder(captured, folder)
  local roots_inside = {}
  for i, root in ipairs(captured.roots) do
    local is_inside = identities.split({ folder }, root) ~= identities.NO_ROOT
    roots_inside[i] = is_inside and root or ""
  end
  local words = identities.words(captured, roots_inside)
  for _, name in ipairs(captured.backend.env or {}) do
    words[#words + 1] = os.getenv(name)
  end
  local pattern = folder:gsub("%p", "%%%0") .. "%f[^%w_.-]"
  return table.concat(words, " "):find(pattern) ~= nil
end

--- Returns the recording's roots that differ from this request's, but that the request still uses.
---@param captured kiln.CapturedRequest
---@param record kiln.BundledRequest
---@return table<integer, string> by the root's index
local function old_roots_in_use(captured, record)
  local has_same_file = captured.roots[FILE_ROOT] and captured.place == record.place
  local roots = {}
  for i, root in ipairs(record.roots or {}) do
    if root ~= captured.roots[i] and (has_same_file or mentions_folder(captured, root)) then
      roots[i] = root
    end
  end
  return roots
end

--- Finds a source that exists on this machine, and differs from what was recorded.
---@param captured kiln.CapturedRequest
---@param record kiln.BundledRequest
---@param sources kiln.BundledSource[] the record's
---@return string? path
function M.find(captured, record, sources)
  if not sources[1] then return nil end
  local old_roots = old_roots_in_use(captured, record)
  for _, source in ipairs(sources) do
    local root = captured.roots[source.root]
    local changed =
      find_change(captured, source, root and root .. "/" .. source.path or source.path)
    local old_root = old_roots[source.root]
    if old_root and not changed then
      changed = find_change(captured, source, old_root .. "/" .. source.path)
    end
    if changed then return changed end
  end
  return nil
end

--- Checks a request whose source file has moved. An equal file in another folder is the same kernel
--- only if the headers that it read beside it have moved with it, so here a missing file counts.
---@param captured kiln.CapturedRequest
---@param sources kiln.BundledSource[]
---@return string? path of a file that is missing or differs
function M.find_beside(captured, sources)
  for _, source in ipairs(sources) do
    if source.root == FILE_ROOT and not source.code then
      local path = ("%s/%s"):format(captured.roots[FILE_ROOT], source.path)
      local is_same = contents.is_exempt(path) or matches(source, contents.of_file(path) or NO_FILE)
      if not is_same then return path end
    end
  end
  return nil
end

return M
