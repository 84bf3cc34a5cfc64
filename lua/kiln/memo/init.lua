-- kiln.memo caches the value of any Lua computation, such as one that chooses and builds kernels.
--
-- A value is stored under a digest of the caller's key and of the function (kiln.memo.digests). The
-- sizes are not in that digest, because one value often serves many sizes. Instead a key has a
-- "variant" for each guard (kiln.base.guards), and a lookup takes a variant whose guard the sizes
-- satisfy. A variant also holds the requests that the computation made, and is valid only while
-- those have the same results (kiln.memo.replays).
--
-- A lookup tries the bundle, then the local caches, and then the remote cache.
local artifacts = require "kiln.engine.artifacts"
local blobs = require "kiln.store.blobs"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local digests = require "kiln.memo.digests"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local guards = require "kiln.base.guards"
local plain = require "kiln.base.plain"
local replays = require "kiln.memo.replays"
local scopes = require "kiln.base.scopes"

---@class kiln.MemoReport
---@field outcome "hit"|"guard miss"|"miss"|"bypass"
---@field reason? string why the cache was bypassed, or why a variant was stale
---@field key? string in hexadecimal
---@field guard? kiln.Guard
---@field artifacts kiln.Artifact[] the artifacts that the computation used
---@field seconds number how long the computation took, now or when it was stored
---@field time_saved number in seconds

--- A variant as it is stored.
---@class kiln.Variant
---@field log string its encoded guard, which is stored in the `log` of a cache entry
---@field seconds number how long the computation took
---@field text? string its value and requests, from `replays.pack`

--- The digests that a memo is stored under.
---@class kiln.MemoKeys
---@field key string
---@field code string the digest of its function
---@field kernels kiln.JitState[] the kernels that its function can reach
---@field codeless string its key in a bundle that was recorded without digests of functions

local NO_SIZES = {}
local FORMAT = "memo 2" -- This is in every key, so that variants in an older form are not read.

--- Gives some requests to the memo that encloses this one, if any, since it depends on them too.
---@param used kiln.Made[]
local function pass_outwards(used)
  local outer = scopes.current().used
  if not outer then return end
  for _, made in ipairs(used) do
    table.insert(outer, made)
  end
end

--- Returns a variant's value, or raises an error if the variant is stale. An enclosing memo gets
--- the replayed requests only if the variant proves valid.
---@param text string? nil if it could not be read
---@param report kiln.MemoReport
---@return any
local function restore(text, report)
  if not text then errors.raise("system", "its entry is damaged") end
  local used = {}
  local value, restored = scopes.with("used", scopes.current().used and used, replays.unpack, text)
  pass_outwards(used)
  report.artifacts = restored
  return value
end

--- Adds a variant to the bundle that is being recorded, if there is one. A variant whose requests
--- set variables is left out, because it would give their values away.
---@param key string
---@param variant kiln.Variant
local function record(key, variant)
  if not config.values.record or replays.has_variables(variant.text) then return end
  require("kiln.bundle.recorder").memo(key, variant)
end

--- Tries one variant. Like the `find` functions below, it says in the report whether it succeeded.
---@param key string
---@param variant kiln.Variant
---@param read fun(): string? reads the variant's text, which is needed only if its guard is met
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function try_variant(key, variant, read, sizes, report)
  local guard = plain.restore(core.decode(variant.log)[1])
  local start = core.now()
  if not guards.holds(guard, sizes) then
    -- If an earlier variant was stale, the outcome stays "miss", with that reason.
    if not report.reason then report.outcome = "guard miss" end
    return nil
  end
  variant.text = read()
  local ok, result = pcall(restore, variant.text, report)
  if not ok then
    errors.pass_interrupt(result)
    report.outcome = "miss"
    report.reason = tostring(result)
    return nil
  end
  report.outcome = "hit"
  report.reason = nil
  report.guard = guard
  report.seconds = variant.seconds
  report.time_saved = math.max(0, variant.seconds - (core.now() - start))
  record(key, variant)
  return result
end

---@param key string
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function find_in_bundle(key, sizes, report)
  for _, variant in ipairs(require("kiln.bundle").memos(key)) do
    local function read()
      return variant.text
    end
    local value = try_variant(key, variant --[[@as kiln.Variant]], read, sizes, report)
    if report.outcome == "hit" then return value end
  end
  return nil
end

---@param cache kiln.Cache
---@param key string
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function find_in_cache(cache, key, sizes, report)
  for _, encoded in ipairs(core.decode(cache.store:records(key))) do
    local entry = cache.store:describe(encoded)
    local function read()
      return blobs.read(cache.store, encoded, entry)
    end
    local value = try_variant(key, entry --[[@as kiln.Variant]], read, sizes, report)
    if report.outcome == "hit" then return value end
  end
  return nil
end

---@param keys kiln.MemoKeys
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function find(keys, sizes, report)
  if config.values.bundle then
    for _, key in ipairs { keys.key, keys.codeless } do
      local value = find_in_bundle(key, sizes, report)
      if report.outcome == "hit" then return value end
    end
  end
  for _, cache in ipairs(caches.readable()) do
    local value = find_in_cache(cache, keys.key, sizes, report)
    if report.outcome == "hit" then return value end
  end
  if not caches.can_keep() then return nil end
  local is_fetched = require("kiln.remote").fetch(keys.key)
  if not is_fetched then return nil end
  return find_in_cache(caches.for_misses(), keys.key, sizes, report)
end

--- Says in the report why the value is not cached.
---@param report kiln.MemoReport
---@param what string
---@param failure any
local function bypass(report, what, failure)
  errors.pass_interrupt(failure)
  report.outcome = "bypass"
  report.reason = ("%s: %s"):format(what, failure)
end

--- Calls the function, and collects the requests that it makes.
---@param compute function
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value
---@return kiln.Made[] used
local function run(compute, sizes, report)
  local used = {}
  local start = core.now()
  local value, guard = scopes.with("used", used, compute, plain.copy(sizes))
  report.seconds = core.now() - start
  if guard == nil then guard = plain.copy(sizes) end
  guards.check(guard, sizes)
  report.guard = guard
  pass_outwards(used)
  for _, made in ipairs(used) do
    report.artifacts[#report.artifacts + 1] = made.future:try()
  end
  return value, used
end

--- Stores a new variant in the bundle that is being recorded, the cache and the remote cache.
---@param key string
---@param text string from `replays.pack`
---@param report kiln.MemoReport
local function store(key, text, report)
  local log = core.encode { plain.canonical(report.guard) }
  record(key, { log = log, seconds = report.seconds, text = text })
  if not caches.can_keep() then return end
  local guard_digest = core.hash(log)
  local details = { backend = "memo", log = log, seconds = report.seconds }
  local is_stored = blobs.keep(key, guard_digest, details, text)
  if is_stored and not replays.has_variables(text) then
    require("kiln.remote").share(key, guard_digest)
  end
end

---@param keys kiln.MemoKeys
---@param compute function
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value
local function run_and_store(keys, compute, sizes, report)
  local finish = digests.ignore_own_changes(compute, keys.code)
  local caller = { cwd = core.cwd(), patch = scopes.current().patch }
  local value, used = run(compute, sizes, report)
  local _, failure = pcall(finish)
  errors.pass_interrupt(failure)
  replays.add_variants(used, keys.kernels)
  local ok, text = pcall(replays.pack, value, used, caller)
  if ok then
    store(keys.key, text, report)
  else
    bypass(report, "its result cannot be kept", text)
  end
  return value
end

--- This hook for `plain.canonical` replaces an artifact in a key, or one of its outputs, by the
--- digest of its content.
---@param value any
---@return table?
local function by_digest(value)
  local artifact, output = artifacts.behind(value)
  return artifact and { output and value.digest or artifact.digest }
end

---@param key any
---@param sizes kiln.Sizes
---@param compute function
---@param report kiln.MemoReport
---@return kiln.MemoKeys? keys nil if the cache must be bypassed
local function keys_of(key, sizes, compute, report)
  local settings = config.values
  if not settings.cache then
    return bypass(report, "caching is off", "the setting cache is false")
  end
  local ok, canonical = pcall(plain.canonical, key, by_digest)
  if not ok then return bypass(report, "its key cannot be hashed", canonical) end
  local has_code, code, kernels = pcall(digests.digest, compute)
  if not has_code then return bypass(report, "its function cannot be hashed", code) end
  local codeless = core.digest(FORMAT, canonical, plain.sorted_keys(sizes), settings.salt)
  return { key = core.digest(codeless, code), code = code, kernels = kernels, codeless = codeless }
end

--- Returns the value of `compute(sizes)`, from the cache if the sizes satisfy a variant's guard.
---@param key any plain data and artifacts: all that the value depends on, apart from `compute`
---@param sizes kiln.Sizes the integers that a guard may test, by name
---@param compute fun(sizes: kiln.Sizes): any, kiln.Guard? returns the value, and perhaps a guard.
---Without a guard, the value serves only these sizes.
---@return any value
---@return kiln.MemoReport
---@overload fun(key: any, compute: fun(): any): any, kiln.MemoReport
return function(key, sizes, compute)
  if compute == nil then
    compute = sizes --[[@as function]]
    sizes = NO_SIZES
  end
  if type(compute) ~= "function" then
    errors.raise("usage", "kiln.memo needs a function to call")
  end
  guards.check_sizes(sizes)
  if config.values.trace then require "kiln.base.chrome_trace" end
  local report = { outcome = "miss", artifacts = {}, seconds = 0, time_saved = 0 }
  local keys = keys_of(key, sizes, compute, report)
  local value
  if keys then
    report.key = core.hex(keys.key)
    value = find(keys, sizes, report)
    if report.outcome ~= "hit" then value = run_and_store(keys, compute, sizes, report) end
  else
    value = run(compute, sizes, report)
  end
  events.emit("memo", report)
  return value, report
end
