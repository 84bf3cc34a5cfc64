-- A guard for whoever edits a header and forgets that a bundle is set: the files outside the system
-- that an entry was built from. A machine that only serves lacks them, which counts as no edit.
local artifacts = require "kiln.artifacts"
local caches = require "kiln.cache"
local core = require "kiln.core"
local identities = require "kiln.bundle.identities"
local plain = require "kiln.plain"

local M = {}

local SYSTEM =
  { usr = 1, lib = 1, lib64 = 1, bin = 1, sbin = 1, etc = 1, proc = 1, sys = 1, dev = 1 }
local READ_MAX = 2 ^ 20 -- A toolchain may be among them, so larger files count only in part.

---@alias kiln.Sources { root: integer, path: string, digest: string }[] "" is for what was absent

---@param path string
---@return string?
local function digest_of(path)
  local kind = core.kind(path)
  local file = (kind == "file" or kind == "program") and io.open(path, "rb")
  if not file then return nil end
  local size = file:seek "end" or 0
  file:seek "set"
  local digest = plain.hash { size, file:read(math.min(size, READ_MAX)) }
  file:close()
  return digest
end

--- What some artifacts were built from, and the file of the backend that planned them.
---@param asked kiln.Asked
---@param built kiln.Artifact[]
---@return kiln.Sources
function M.sources(asked, built)
  local claims, sources = {}, {}
  claims[core.real_path(debug.getinfo(asked.backend.plan, "S").source:sub(2)) or "/"] = "f"
  for _, artifact in ipairs(built) do
    local origin = artifacts.origin(artifact)
    for _, fact in ipairs(core.decode(origin.store:facts(origin.record))) do
      claims[fact[1]] = fact[2]
    end
  end
  for _, path in ipairs(plain.sorted_keys(claims)) do
    local root, rest = identities.split(asked.roots, path)
    local is_own = (root > 0 or not SYSTEM[path:match "^/([^/]*)" or ""])
      and not caches.holds_path(path)
      and not path:find(core.prefix .. "/share/lua/5.1/kiln/", 1, true)
    local digest = is_own
      and (claims[path] == "a" and "" or claims[path] ~= "p" and digest_of(path))
    sources[#sources + 1] = digest and { root = root, path = rest, digest = digest } or nil
  end
  return sources
end

--- One of them that is here and is not as it was.
---@param asked kiln.Asked
---@param sources kiln.Sources
---@return string?
function M.find(asked, sources)
  for _, source in ipairs(sources) do
    local root = asked.roots[source.root]
    local path = root and root .. "/" .. source.path or source.path
    if (digest_of(path) or source.digest) ~= source.digest then return path end
  end
  return nil
end

--- The same file in another folder is the same kernel only if what it read beside it is there too.
---@param asked kiln.Asked
---@param sources kiln.Sources
---@return string? path of one that is missing or differs
function M.find_beside(asked, sources)
  for _, source in ipairs(sources) do
    local path = source.root == 2 and ("%s/%s"):format(asked.roots[2], source.path)
    if path and (digest_of(path) or "") ~= source.digest then return path end
  end
  return nil
end

return M
