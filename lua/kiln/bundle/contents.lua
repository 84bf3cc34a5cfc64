-- Takes the digests by which a bundle notices that the user's files, or the code of the user's
-- backend, have changed since an entry was recorded. It keeps its own digest cache in memory,
-- because a machine that serves a bundle may have no store.
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local HEAD_SIZE = 2 ^ 20
local CHUNK_SIZE = 2 ^ 16
-- Under the installation's prefix, kiln's own files begin with these.
local OWN_PATHS = { "/bin/kiln", "/lib/kiln/", "/libexec/kiln/", "/share/lua/5.1/kiln" }

--- A file's digest has two parts, because the first release recorded only the first.
---@class kiln.FileDigest
---@field digest string of the file's size and its first megabyte
---@field rest? string of all that follows, if anything does

---@type table<string, { stat_hash: string, digest: kiln.FileDigest }> by path
local file_digests = {}
---@type table<kiln.Backend, string|false> false if a backend has no digest
local backend_digests = setmetatable({}, { __mode = "k" })

---@param path string
---@return kiln.FileDigest?
local function hash_file(path)
  local file = io.open(path, "rb")
  if not file then return nil end
  local size = file:seek "end" or 0
  file:seek "set"
  local result = { digest = plain.hash { size, file:read(math.min(size, HEAD_SIZE)) } }
  for chunk in file:lines(CHUNK_SIZE) do
    result.rest = core.digest(result.rest or "", chunk)
  end
  file:close()
  return result
end

--- A symbolic link has no stat hash. Few paths end in one, so a path is resolved only on failure.
---@param path string
---@param will_read? boolean
---@return string?
local function stat_hash_of(path, will_read)
  return core.stat_hash(path, will_read) or core.stat_hash(core.real_path(path) or path, will_read)
end

--- Returns a file's digest. The file is read again only when its stat hash has changed.
---@param path string
---@return kiln.FileDigest? digest nil if there is no readable file
function M.of_file(path)
  local kind = core.kind(path)
  if kind ~= "file" and kind ~= "program" then return nil end
  local known = file_digests[path]
  if known and known.stat_hash == stat_hash_of(path) then return known.digest end
  local stat_hash = stat_hash_of(path, true)
  local digest = hash_file(path)
  file_digests[path] = stat_hash and digest and { stat_hash = stat_hash, digest = digest }
  return digest
end

--- Tells whether bundles ignore changes to a path. A bundle must survive an upgrade of kiln's own
--- files, and Python rewrites its bytecode at every installation.
---@param path string
---@return boolean
function M.is_exempt(path)
  for _, own in ipairs(OWN_PATHS) do
    if path:find(core.prefix .. own, 1, true) == 1 then return true end
  end
  return (path .. "/"):find("/__pycache__/", 1, true) ~= nil
end

--- Returns the file that defines a backend, unless the backend is one of kiln's own.
---@param backend kiln.Backend
---@return string? path
function M.backend_file(backend)
  local path = core.real_path(debug.getinfo(backend.plan, "S").source:sub(2))
  if path and not M.is_exempt(path) then return path end
  return nil
end

--- Lists the helper modules and data files that a backend has used, unless they are kiln's own.
---@param backend kiln.Backend
---@return string[] paths
function M.helper_files(backend)
  local paths = {}
  for _, path in ipairs(backends.files_used(backend.name)) do
    local real_path = core.real_path(path)
    if real_path and not M.is_exempt(real_path) then table.insert(paths, real_path) end
  end
  return paths
end

--- Returns a digest of the code that plans a backend's requests, as it was at the first call.
---@param backend kiln.Backend
---@return string? digest nil if the code captures something that cannot be pickled
function M.of_backend(backend)
  if backend_digests[backend] == nil then
    local parts = { plan = backend.plan, key = backend.key, env = backend.env }
    local ok, digest = pcall(require("kiln.pickle.pickler").digest, parts, backend.plan)
    errors.pass_interrupt(digest)
    backend_digests[backend] = ok and digest
  end
  return backend_digests[backend] or nil
end

return M
