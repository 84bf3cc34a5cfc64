-- The outputs of an entry in a local cache, which are the usual source of an artifact's files. They
-- are pinned, so that eviction spares them for as long as this object is reachable.
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

---@class kiln.StoredOutputs: kiln.ArtifactSource
---@field cache kiln.Cache
---@field store kiln.Store the cache's store
---@field pin kiln.Pin
---@field record string the entry as the index has it; absent until one has been found or built
---@field private entry? kiln.Entry the decoded record, once that has been needed
---@field private deleter? userdata
local StoredOutputs = {}
StoredOutputs.__index = StoredOutputs

--- Pins a key whose entry is yet to be found or built. Pinning comes first, so that the entry
--- cannot be evicted in between.
---@param cache kiln.Cache
---@param key string
---@return kiln.StoredOutputs outputs with no `record`
function M.pin(cache, key)
  local outputs = { cache = cache, store = cache.store, pin = cache.store:pin(key) }
  return setmetatable(outputs, StoredOutputs)
end

--- Pins a key and looks it up.
---@param cache kiln.Cache
---@param key string
---@param search_path string the PATH that the steps would get
---@param context? kiln.Context the current context, if the caller has it at hand
---@return kiln.StoredOutputs outputs with a `record` on a cache hit
function M.find(cache, key, search_path, context)
  local outputs = M.pin(cache, key)
  outputs.record = caches.lookup(cache, key, search_path, context)
  if not outputs.record then caches.report_damage(cache) end
  return outputs
end

--- Arranges for the entry to be deleted with this object, as it must be when caching is off.
function StoredOutputs:delete_when_collected()
  local store, record = self.store, self.record
  local owner = core.pid()
  self.deleter = newproxy(true)
  getmetatable(self.deleter).__gc = function()
    local is_forked_child = core.pid() ~= owner
    if not is_forked_child then store:forget(record) end
  end
end

function StoredOutputs:peek()
  return self.store:peek(self.record)
end

function StoredOutputs:describe()
  self.entry = self.entry or self.store:describe(self.record)
  return self.entry
end

function StoredOutputs:verify()
  return self.store:verify(self.record)
end

function StoredOutputs:verify_output(name, digest)
  return core.output_matches(self:path(name), digest)
end

function StoredOutputs:path(name)
  return self:describe().folder .. "/" .. name
end

StoredOutputs.on_disk = StoredOutputs.path

function StoredOutputs:save(folder)
  for _, output in ipairs(artifacts.outputs_of(self:describe())) do
    local name = output[1]
    local ok, reason = core.copy(self:path(name), folder .. "/" .. name)
    if not ok then errors.raise("system", "cannot save %s in %s: %s", name, folder, reason) end
  end
end

function StoredOutputs:commands()
  return require("kiln.engine.explain.summaries").commands(self.store, self:describe().key)
end

function StoredOutputs:explain()
  return require("kiln.engine.explain").entry(self.store, self.record)
end

return M
