-- Digests of the files and code that bundled entries were built from. They need no cache.
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local HEAD_SIZE, CHUNK = 2 ^ 20, 2 ^ 16
local OWN = { "/bin/kiln", "/lib/kiln/", "/libexec/kiln/", "/share/lua/5.1/kiln" }

---@class kiln.Content
---@field digest string of a file's size and first megabyte
---@field rest? string of what follows that

local remembered = {} ---@type table<string, { stamp: string, content: kiln.Content }> by path
local codes = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Backend, string|false>

---@param path string
---@return kiln.Content?
local function read(path)
  local file = io.open(path, "rb")
  if not file then return nil end
  local size = file:seek "end" or 0
  file:seek "set"
  local content = { digest = plain.hash { size, file:read(math.min(size, HEAD_SIZE)) } }
  for chunk in file:lines(CHUNK) do
    content.rest = core.digest(content.rest or "", chunk)
  end
  file:close()
  return content
end

--- Few paths end in a link, so it is resolved only if need be.
---@param path string
---@param will_read? boolean
---@return string?
local function stamp_of(path, will_read)
  return core.stat_hash(path, will_read) or core.stat_hash(core.real_path(path) or path, will_read)
end

--- What a file holds, if one is there. It is read again only when its stamp has moved.
---@param path string
---@return kiln.Content?
function M.of_file(path)
  local kind = core.kind(path)
  if kind ~= "file" and kind ~= "program" then return nil end
  local known = remembered[path]
  if known and known.stamp == stamp_of(path) then return known.content end
  local stamp = stamp_of(path, true)
  local content = read(path)
  remembered[path] = stamp and content and { stamp = stamp, content = content }
  return content
end

--- Whether a path has no say in a bundle. Bundles outlast kiln's own files, and Python rewrites
--- its bytecode at every install.
---@param path string
---@return boolean
function M.is_exempt(path)
  for _, part in ipairs(OWN) do
    if path:find(core.prefix .. part, 1, true) == 1 then return true end
  end
  return (path .. "/"):find("/__pycache__/", 1, true) ~= nil
end

--- The file that a backend is in, unless it is kiln's own.
---@param backend kiln.Backend
---@return string?
function M.backend_file(backend)
  local path = core.real_path(debug.getinfo(backend.plan, "S").source:sub(2))
  return path and not M.is_exempt(path) and path or nil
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

--- A digest of what plans a backend's requests, as that was when first asked for.
---@param backend kiln.Backend
---@return string?
function M.of_backend(backend)
  if codes[backend] == nil then
    local parts = { plan = backend.plan, key = backend.key, env = backend.env }
    local ok, digest = pcall(require("kiln.pickle.pickler").digest, parts, backend.plan)
    errors.pass_interrupt(digest)
    codes[backend] = ok and digest
  end
  return codes[backend] or nil
end

return M
