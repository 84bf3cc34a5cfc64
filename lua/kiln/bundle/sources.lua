-- Lists the user's files that a request was built from, for a bundle to record. edits.lua checks
-- the list before the request is served. It comes from the cache entries' manifests, less the
-- system's files, which are expected to differ or be missing on a machine that serves the bundle.
local caches = require "kiln.store"
local contents = require "kiln.bundle.contents"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"
local plain = require "kiln.base.plain"

local M = {}

local PSEUDO_FILE_SYSTEMS = { proc = true, sys = true }
-- These are kinds of dependency, as in core/deps/manifest.h.
local ABSENT, FILE, LINK, LISTING = "a", "f", "l", "n"
local MATCHES_NOTHING = { digest = "?" }

--- One path that a bundled request depends on.
---@class kiln.BundledSource
---@field root integer the root that `path` is relative to, as identities.split gives it
---@field path string
---@field digest string as in a kiln.FileDigest, or "" if no file was there
---@field rest? string as in a kiln.FileDigest
---@field names? table<string, true> the names that were in a folder, if a new name is an edit
---@field code? string for the file that defines the backend, a digest of the backend's code

--- An entry in a store.
---@alias kiln.StoredEntry { store: kiln.Store, record: string }

--- The files that plans looked at for themselves. No step saw these, so no manifest has them.
---@class kiln.PlanFiles
---@field read table<string, kiln.FileDigest> by path
---@field absent table<string, true> by path

---@param path string
---@param roots string[]
---@return boolean
local function is_in_root(path, roots)
  return identities.split(roots, path) ~= identities.NO_ROOT
end

--- Tells whether a path is one of the user's files. Anything in one of the request's roots is, even
--- among the system's files.
---@param path string
---@param roots string[]
---@return boolean
local function is_user_file(path, roots)
  local top_folder = path:match "^/([^/]*)"
  if not top_folder or contents.is_exempt(path) or caches.holds_path(path) then return false end
  return is_in_root(path, roots) or not (files.is_system(path) or PSEUDO_FILE_SYSTEMS[top_folder])
end

--- Merges the manifests of some entries.
---@param entries kiln.StoredEntry[]
---@param search_path? string if this is given, only the dependencies that are stale under this PATH
---@return table<string, string> kinds the kind of each dependency, by its path
local function dependency_kinds(entries, search_path)
  local kinds = {}
  for _, entry in ipairs(entries) do
    for _, dependency in ipairs(core.decode(entry.store:dependencies(entry.record, search_path))) do
      local path, kind = unpack(dependency)
      kinds[path] = kind
    end
  end
  return kinds
end

---@param path string
---@return string[] folders all those above the path, except "/"
local function folders_above(path)
  local folders = {}
  local folder = path:match "^(.+)/"
  while folder do
    table.insert(folders, folder)
    folder = folder:match "^(.+)/"
  end
  return folders
end

--- A manifest has each file under its real path. This adds the paths that reach it through the
--- user's links to folders, so that pointing such a link elsewhere is seen as an edit.
---@param kinds table<string, string>
---@param roots string[]
local function add_linked_paths(kinds, roots)
  local links_to = {} ---@type table<string, string[]> by the folder that they lead to
  for path, kind in pairs(kinds) do
    local is_user_link = kind == LINK and is_user_file(path, roots)
    local target = is_user_link and core.kind(path) == "folder" and core.real_path(path)
    if target then
      links_to[target] = links_to[target] or {}
      table.insert(links_to[target], path)
    end
  end
  if not next(links_to) then return end
  for path, kind in pairs(plain.copy(kinds)) do
    for _, folder in ipairs(folders_above(path)) do
      for _, link in ipairs(links_to[folder] or {}) do
        kinds[link .. path:sub(#folder + 1)] = kind
      end
    end
  end
end

--- Finds the absolute paths that a request mentions, whole or inside a flag or a command. For a
--- shell pattern, the folder that it searches is taken.
---@param captured kiln.CapturedRequest
---@return table<string, true>
local function mentioned_paths(captured)
  local paths = {}
  for _, word in ipairs(identities.words(captured, {})) do
    for path in (" " .. word):gmatch "[%s=:'\"](/[^%s:'\";]*)" do
      local before_pattern = path:gsub("/[^/]*[*?].*", "")
      paths[core.real_path(before_pattern) or path] = true
    end
    if word:find "^/" then paths[core.real_path(word) or word] = true end
  end
  return paths
end

--- Tells whether a set has a path, or a folder above it.
---@param paths table<string, true>
---@param path string
---@return boolean
local function is_within(paths, path)
  for _, folder in ipairs(folders_above(path)) do
    if paths[folder] then return true end
  end
  return paths[path] or false
end

---@param folder string
---@return table<string, true>
local function names_in(folder)
  local names = {}
  for _, name in ipairs(files.list(folder)) do
    names[name] = true
  end
  return names
end

--- Describes what is at the path of one of the user's dependencies.
---@param path string
---@param kind string the kind of dependency
---@param is_near boolean whether the path is in one of the request's roots
---@param is_mentioned boolean whether the request mentions the path, or a folder above it
---@return table? state some fields of a kiln.BundledSource, or nil if the path is not to be checked
local function describe(path, kind, is_near, is_mentioned)
  if kind == FILE or kind == LINK then return contents.of_file(path) end
  -- Toolchains also list folders that the request does not mention, such as a script's own. Their
  -- names differ between machines that would build the same code.
  if kind == LISTING and is_mentioned then return { digest = "", names = names_in(path) } end
  if kind ~= ABSENT then return nil end
  if is_near or is_mentioned then return { digest = "", names = {} } end
  -- Compilers look for every system header in /usr/local first, and each check costs a system call.
  if path:find "^/usr/" then return nil end
  return { digest = "" }
end

--- Describes the user's files in some entries' manifests, and those that their plans looked at.
---@param captured kiln.CapturedRequest
---@param entries kiln.StoredEntry[]
---@param plan_files kiln.PlanFiles
---@return table<string, table> states as `describe` gives them, by path
local function describe_dependencies(captured, entries, plan_files)
  local roots = captured.roots
  local kinds = dependency_kinds(entries)
  for path in pairs(plan_files.absent) do
    kinds[path] = kinds[path] or ABSENT
  end
  add_linked_paths(kinds, roots)
  local mentioned = mentioned_paths(captured)
  local states = {}
  for path, kind in pairs(kinds) do
    if is_user_file(path, roots) then
      states[path] = describe(path, kind, is_in_root(path, roots), is_within(mentioned, path))
    end
  end
  -- A file that has changed since the build is not what the entry was built from.
  for path, kind in pairs(dependency_kinds(entries, os.getenv "PATH" or "")) do
    if states[path] and kind == FILE then states[path] = MATCHES_NOTHING end
  end
  for path, digest in pairs(plan_files.read) do
    if is_user_file(path, roots) then states[path] = digest end
  end
  return states
end

--- Lists a request's sources in the order of their paths. The files of the user's own backend are
--- among them.
---@param captured kiln.CapturedRequest
---@param entries kiln.StoredEntry[] the request's own entry, and those of its stages
---@param plan_files kiln.PlanFiles
---@return kiln.BundledSource[]
function M.of(captured, entries, plan_files)
  local backend = captured.backend
  local states = describe_dependencies(captured, entries, plan_files)
  for _, path in ipairs(contents.helper_files(backend)) do
    states[path] = states[path] or contents.of_file(path)
  end
  -- Only the backend's code matters in its file, unless the build has read that file too.
  local backend_file = contents.backend_file(backend)
  local backend_digest = backend_file
    and not states[backend_file]
    and contents.of_file(backend_file)
  if backend_file and backend_digest then
    states[backend_file] = plain.copy(backend_digest)
    states[backend_file].code = contents.of_backend(backend)
  end
  local list = {}
  for i, path in ipairs(plain.sorted_keys(states)) do
    list[i] = plain.copy(states[path])
    list[i].root, list[i].path = identities.split(captured.roots, path)
  end
  return list
end

return M
