-- The files outside the system that an entry was built from, as a bundle records them.
local caches = require "kiln.store"
local contents = require "kiln.bundle.contents"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"
local plain = require "kiln.base.plain"

local M = {}

local MACHINE = { proc = true, sys = true }
local ABSENT, FILE, LINK, LISTING = "a", "f", "l", "n" -- claims, as in core/deps/manifest.h
local UNKNOWN = { digest = "?" } -- No file matches it.

---@class kiln.Source
---@field root integer as kiln.bundle.identities splits a path
---@field path string
---@field digest string as in a kiln.Content, or "" if no file was there
---@field rest? string the same
---@field names? table<string, true> of a folder in which a new name counts, those that it had
---@field code? string of the backend's file, a digest of the backend in it

--- An entry of a cache, which has facts.
---@alias kiln.Witness { store: kiln.Store, record: string }

--- What plans have looked at for themselves, which no fact records.
---@class kiln.PlanFiles
---@field read table<string, kiln.Content> by path
---@field absent table<string, true>

--- All that is in one of a request's roots is the user's, even among the system's files.
---@param path string
---@param root integer
---@return boolean
local function is_users(path, root)
  local top = path:match "^/([^/]*)"
  return top ~= nil
    and (root > 0 or not (files.is_system(path) or MACHINE[top]))
    and not contents.is_exempt(path)
    and not caches.holds_path(path)
end

---@param witnesses kiln.Witness[]
---@param search_path? string if given, only those that no longer hold
---@return table<string, string> by path
local function claims_of(witnesses, search_path)
  local claims = {}
  for _, each in ipairs(witnesses) do
    for _, fact in ipairs(core.decode(each.store:dependencies(each.record, search_path))) do
      claims[fact[1]] = fact[2]
    end
  end
  return claims
end

---@param path string
---@return string[] # all but the root
local function folders_above(path)
  local folders = {}
  local folder = path:match "^(.+)/"
  while folder do
    table.insert(folders, folder)
    folder = folder:match "^(.+)/"
  end
  return folders
end

--- Facts name a file by its real path. It gets its other names too, so that it is seen to change
--- when a link on the way to it is pointed elsewhere.
---@param claims table<string, string>
---@param roots string[]
local function add_linked_names(claims, roots)
  local links = {} ---@type table<string, string[]> by the folder that they lead to
  for path, claim in pairs(claims) do
    local is_wanted = claim == LINK and is_users(path, (identities.split(roots, path)))
    local target = is_wanted and core.kind(path) == "folder" and core.real_path(path)
    if target then links[target] = { path, unpack(links[target] or {}) } end
  end
  for path, claim in pairs(next(links) and plain.copy(claims) or {}) do
    for _, folder in ipairs(folders_above(path)) do
      for _, link in ipairs(links[folder] or {}) do
        claims[link .. path:sub(#folder + 1)] = claim
      end
    end
  end
end

--- The folders that a request names. Toolchains list others, such as a script's own, whose names
--- differ between machines that would build the same.
---@param asked kiln.Asked
---@return table<string, true>
local function named_folders(asked)
  local folders = {}
  for _, word in ipairs(identities.words(asked, {})) do
    for path in (" " .. word):gmatch "[%s=:'\"](/[^%s:'\";]*)" do
      folders[core.real_path((path:gsub("/[^/]*[*?].*", ""))) or path] = true
    end
    if word:find "^/" then folders[core.real_path(word) or word] = true end
  end
  return folders
end

---@param folders table<string, true>
---@param path string
---@return boolean
local function is_within(folders, path)
  for _, folder in ipairs(folders_above(path)) do
    if folders[folder] then return true end
  end
  return folders[path] or false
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

---@param path string
---@param claim string
---@param is_near boolean whether it is in one of the request's roots
---@param is_named boolean whether the request names it, or a folder above it
---@return table? # the fields of a kiln.Source that say what is there
local function describe(path, claim, is_near, is_named)
  if claim == ABSENT and (is_near or is_named) then return { digest = "", names = {} } end
  -- Compilers seek every system header in /usr/local first, and each check would cost a call.
  if claim == ABSENT then return not path:find "^/usr/" and { digest = "" } or nil end
  if claim == LISTING then return is_named and { digest = "", names = names_in(path) } or nil end
  return (claim == FILE or claim == LINK) and contents.of_file(path) or nil
end

--- What some entries were built from, the files that their plans saw, and the backend's own.
---@param asked kiln.Asked
---@param witnesses kiln.Witness[]
---@param seen kiln.PlanFiles
---@return kiln.Source[]
function M.of(asked, witnesses, seen)
  local claims, found, named = claims_of(witnesses), {}, named_folders(asked)
  for path in pairs(seen.absent) do
    claims[path] = claims[path] or ABSENT
  end
  add_linked_names(claims, asked.roots)
  for path, claim in pairs(claims) do
    local root = identities.split(asked.roots, path)
    if is_users(path, root) then
      found[path] = describe(path, claim, root > 0, is_within(named, path))
    end
  end
  -- A file that has changed since the build is not what the entry was built from.
  for path, claim in pairs(claims_of(witnesses, os.getenv "PATH" or "")) do
    if found[path] and claim == FILE then found[path] = UNKNOWN end
  end
  for path, content in pairs(seen.read) do
    if is_users(path, (identities.split(asked.roots, path))) then found[path] = content end
  end
  for _, path in ipairs(contents.helper_files(asked.backend)) do
    found[path] = found[path] or contents.of_file(path)
  end
  local backend_file, list = contents.backend_file(asked.backend), {}
  local is_source = backend_file and found[backend_file]
  if backend_file and not is_source then found[backend_file] = contents.of_file(backend_file) end
  for i, path in ipairs(plain.sorted_keys(found)) do
    list[i] = plain.copy(found[path])
    list[i].root, list[i].path = identities.split(asked.roots, path)
    if path == backend_file and not is_source then
      list[i].code = contents.of_backend(asked.backend)
    end
  end
  return list
end

return M
