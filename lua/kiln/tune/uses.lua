-- The files that a trial turns out to use: modules, shared libraries, and whatever kernels that a
-- function loads were built from. A verdict stands only while they are as they were.
local artifacts = require "kiln.artifacts"
local caches = require "kiln.cache"
local core = require "kiln.core"
local events = require "kiln.events"
local files = require "kiln.files"

local M = {}

---@alias kiln.Uses table<string, string> digests by path; "" for what is absent

local FILE_CLAIMS = { f = true, a = true, l = true }

---@param path string
---@return string
local function digest_of(path)
  local digest = caches.current().store:digest(core.real_path(path) or path)
  return digest and core.hex(digest) or ""
end

--- Drivers map files of their own too, which come and go.
---@return table<string, true>
local function loaded_files()
  local paths = {}
  for path in (files.read "/proc/self/maps" or ""):gmatch " (/[^\n]*)" do
    paths[path] = path:find "/lib[^/]*%.so[%.%d]*$" and true or nil
  end
  for name in pairs(package.loaded) do
    local path = type(name) == "string"
      and not name:find "^kiln%f[.%z]"
      and (package.searchpath(name, package.path) or package.searchpath(name, package.cpath))
    if path then paths[files.absolute(path)] = true end
  end
  return paths
end

---@param artifact kiln.Artifact
---@param paths table<string, true>
local function add_inputs(artifact, paths)
  local origin = artifacts.origin(artifact)
  for _, fact in ipairs(origin.sealed and {} or core.decode(origin.store:facts(origin.record))) do
    paths[fact[1]] = paths[fact[1]]
      or FILE_CLAIMS[fact[2]] and core.kind(fact[1]) ~= "folder"
      or nil
  end
  if type(origin.request.file) == "string" then paths[origin.request.file] = true end
end

--- Starts taking note. Gives a function that returns what has been used so far, if that is news.
---@param own table<string, true> the digests of artifacts that are accounted for otherwise
---@return fun(): kiln.Uses?
function M.watch(own)
  local before, paths, uses = loaded_files(), {}, {}
  events.on("load", function(artifact)
    if not own[artifact.digest] then add_inputs(artifact, paths) end
  end)
  return function()
    local is_news = false
    for path in pairs(loaded_files()) do
      local is_kilns = caches.holds_path(path)
        or path:find(core.prefix .. "/lib/kiln/", 1, true) == 1
      paths[path] = not (before[path] or is_kilns) or paths[path]
    end
    for path in pairs(paths) do
      is_news, uses[path] = is_news or not uses[path], uses[path] or digest_of(path)
    end
    return is_news and uses or nil
  end
end

---@param uses kiln.Uses
---@return boolean
function M.stand(uses)
  for path, digest in pairs(uses) do
    if digest_of(path) ~= digest then return false end
  end
  return true
end

return M
