-- The guarded cache: any computation under a key, with a variant for each guard.
--
-- A variant is its guard, and its value with the requests behind that (kiln.replays).
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local computations = require "kiln.memo.digests"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local guards = require "kiln.base.guards"
local plain = require "kiln.base.plain"
local replays = require "kiln.memo.replays"
local scopes = require "kiln.base.scopes"
local texts = require "kiln.store.blobs"

---@class kiln.MemoReport
---@field outcome "hit"|"guard miss"|"miss"|"bypass"
---@field reason? string why it was bypassed, or a variant was out of date
---@field key? string
---@field guard? kiln.Guard
---@field artifacts kiln.Artifact[] those that the computation used
---@field seconds number how long the computation took, now or when it was stored
---@field time_saved number

local NO_SIZES = {}
local FORMAT = "memo 2" -- in every key, so that variants in an older form are not read

--- In a key, an artifact is its content.
---@param value any
---@return table?
local function by_digest(value)
  local artifact, output = artifacts.behind(value)
  return artifact and { output and value.digest or artifact.digest }
end

--- A memo around this one rests on the same requests.
---@param used kiln.Made[]
local function pass_outwards(used)
  local outer = scopes.current().used
  for i = 1, outer and #used or 0 do
    table.insert(outer --[[@as table]], used[i])
  end
end

--- The requests of a variant that proves out of date are nothing to a memo around this one.
---@param text string?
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

--- A variant as it is kept.
---@class kiln.Variant
---@field log string its guard, encoded
---@field seconds number
---@field text? string

--- One whose requests set variables would give their values away, so no bundle gets it.
---@param key string
---@param variant kiln.Variant
local function note_use(key, variant)
  if not config.values.record or replays.has_variables(variant.text) then return end
  require("kiln.bundle.recorder").memo(key, variant)
end

---@param key string
---@param variant kiln.Variant
---@param read fun(): string? gives its text
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function try_variant(key, variant, read, sizes, report)
  local guard, start = plain.restore(core.decode(variant.log)[1]), core.now()
  if not guards.holds(guard, sizes) then
    report.outcome = report.reason and report.outcome or "guard miss"
    return nil
  end
  variant.text = read()
  local ok, result = pcall(restore, variant.text, report)
  if not ok then
    errors.pass_interrupt(result)
    report.outcome, report.reason = "miss", tostring(result)
    return nil
  end
  report.outcome, report.guard, report.seconds, report.reason = "hit", guard, variant.seconds, nil
  report.time_saved = math.max(0, variant.seconds - (core.now() - start))
  note_use(key, variant)
  return result
end

---@param key string
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function recall_bundled(key, sizes, report)
  for _, variant in ipairs(require("kiln.bundle").memos(key)) do
    local value = try_variant(key, variant --[[@as kiln.Variant]], function()
      return variant.text
    end, sizes, report)
    if report.outcome == "hit" then return value end
  end
  return nil
end

---@param cache kiln.Cache
---@param key string
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function recall(cache, key, sizes, report)
  for _, record in ipairs(core.decode(cache.store:records(key))) do
    local entry = cache.store:describe(record)
    local value = try_variant(key, entry --[[@as kiln.Variant]], function()
      return texts.read(cache.store, record, entry)
    end, sizes, report)
    if report.outcome == "hit" then return value end
  end
  return nil
end

---@param report kiln.MemoReport
---@param what string
---@param failure any
local function bypass(report, what, failure)
  errors.pass_interrupt(failure)
  report.outcome, report.reason = "bypass", ("%s: %s"):format(what, failure)
end

--- The digests that a memo is kept under.
---@class kiln.MemoKeys
---@field key string
---@field code string of its function
---@field codeless string its key in a bundle that was recorded without functions' digests

---@param keys kiln.MemoKeys?
---@param sizes kiln.Sizes
---@param compute function
---@param report kiln.MemoReport
---@return any
local function compute_and_keep(keys, sizes, compute, report)
  local key, note_changes = keys and keys.key, keys and computations.watch(compute, keys.code)
  local used, start = {}, core.now()
  local caller = { cwd = core.cwd(), patch = scopes.current().patch }
  local value, guard = scopes.with("used", used, compute, plain.copy(sizes))
  report.seconds, report.guard = core.now() - start, guard == nil and plain.copy(sizes) or guard
  guards.check(report.guard, sizes)
  pass_outwards(used)
  for _, made in ipairs(used) do
    report.artifacts[#report.artifacts + 1] = made.future:try()
  end
  if not key then return value end
  errors.pass_interrupt(select(2, pcall(note_changes --[[@as function]])))
  local ok, packed = pcall(replays.pack, value, used, caller)
  if not ok then bypass(report, "its result cannot be kept", packed) end
  local log = core.encode { plain.canonical(report.guard) }
  local details = { backend = "memo", log = log, seconds = report.seconds }
  if ok then note_use(key, { log = log, seconds = report.seconds, text = packed }) end
  local is_kept = ok and caches.can_keep() and texts.keep(key, core.hash(log), details, packed)
  if is_kept and not replays.has_variables(packed) then
    require("kiln.remote").share(key, core.hash(log))
  end
  return value
end

---@param key any
---@param sizes kiln.Sizes
---@param compute function
---@param report kiln.MemoReport
---@return kiln.MemoKeys?
local function keys_of(key, sizes, compute, report)
  local settings = config.values
  if not settings.cache then
    return bypass(report, "caching is off", "the setting cache is false")
  end
  local ok, canonical = pcall(plain.canonical, key, by_digest)
  if not ok then return bypass(report, "its key cannot be hashed", canonical) end
  local has_code, code = pcall(computations.digest, compute)
  if not has_code then return bypass(report, "its function cannot be hashed", code) end
  local codeless = core.digest(FORMAT, canonical, plain.sorted_keys(sizes), settings.salt)
  return { key = core.digest(codeless, code), code = code, codeless = codeless }
end

--- The value of `compute(sizes)`, from the cache if a variant's guard holds for these sizes.
--- `compute` may return a guard too; without one, its value serves these sizes only.
---@param key any plain data and artifacts: what the value depends on, beside `compute` itself
---@param sizes kiln.Sizes
---@param compute fun(sizes: kiln.Sizes): any, kiln.Guard?
---@return any
---@return kiln.MemoReport
---@overload fun(key: any, compute: fun(): any): any, kiln.MemoReport
return function(key, sizes, compute)
  if compute == nil then
    sizes, compute = NO_SIZES, sizes --[[@as function]]
  end
  if type(compute) ~= "function" then
    errors.raise("usage", "kiln.memo needs a function to call")
  end
  guards.check_sizes(sizes)
  if config.values.trace then require "kiln.base.chrome_trace" end
  local report, value = { outcome = "miss", artifacts = {}, seconds = 0, time_saved = 0 }, nil
  local keys = keys_of(key, sizes, compute, report)
  local digest = keys and keys.key
  report.key = digest and core.hex(digest)
  for _, each in ipairs(keys and config.values.bundle and { digest, keys.codeless } or NO_SIZES) do
    if report.outcome ~= "hit" then value = recall_bundled(each, sizes, report) end
  end
  for _, cache in ipairs(digest and report.outcome ~= "hit" and caches.readable() or NO_SIZES) do
    if report.outcome ~= "hit" then
      value = recall(cache, digest --[[@as string]], sizes, report)
    end
  end
  if
    digest
    and report.outcome ~= "hit"
    and caches.can_keep()
    and require("kiln.remote").fetch(digest)
  then
    value = recall(caches.for_misses(), digest, sizes, report)
  end
  if report.outcome ~= "hit" then value = compute_and_keep(keys, sizes, compute, report) end
  events.emit("memo", report)
  return value, report
end
