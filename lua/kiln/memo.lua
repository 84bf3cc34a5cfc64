-- The guarded cache: any computation under a key, with a variant for each guard.
--
-- A variant is its guard, its value, and the requests that the computation made. A hit makes those
-- again, which restores their artifacts and shows that each would still come out the same.
local artifacts = require "kiln.artifacts"
local backends = require "kiln.backends"
local caches = require "kiln.cache"
local config = require "kiln.config"
local core = require "kiln.core"
local engine = require "kiln.engine"
local errors = require "kiln.errors"
local events = require "kiln.events"
local futures = require "kiln.futures"
local guards = require "kiln.guards"
local plain = require "kiln.plain"
local scopes = require "kiln.scopes"
local texts = require "kiln.texts"

---@class kiln.MemoReport
---@field outcome "hit"|"guard miss"|"miss"|"bypass"
---@field reason? string why it was bypassed, or a variant was out of date
---@field key? string
---@field guard? kiln.Guard
---@field artifacts kiln.Artifact[] those that the computation used
---@field seconds number how long the computation took, now or when it was stored
---@field time_saved number

local NO_SIZES, FAILED = {}, "failed"

--- The requests behind a variant, each after those that it refers to.
---@class kiln.Replay
---@field list table[] backend, request, patched settings, and a digest or FAILED
---@field places table<kiln.Request, integer>

---@param value any
---@return kiln.Artifact? artifact
---@return string? output
local function artifact_in(value)
  if futures.is_future(value) and value:ready() then value = value:try() end
  if artifacts.is_file(value) then return value.artifact, value.name end
  return artifacts.is_artifact(value) and value or nil
end

--- In a key, an artifact is its content.
---@param value any
---@return table?
local function by_digest(value)
  local artifact, output = artifact_in(value)
  return artifact and { output and value.digest or artifact.digest }
end

local by_place

---@param replay kiln.Replay
---@param made { backend: kiln.Backend, request: kiln.Request, patch: table? }
---@param result string
---@return integer
local function add_request(replay, made, result)
  if not replay.places[made.request] then
    local request = plain.canonical(made.request, by_place(replay))
    table.insert(replay.list, { made.backend.name, request, plain.canonical(made.patch), result })
    replay.places[made.request] = #replay.list
  end
  return replay.places[made.request]
end

--- In a value or a request, an artifact is the place of its own request.
---@param replay kiln.Replay
---@return fun(value: any): table?
function by_place(replay)
  return function(value)
    local artifact, output = artifact_in(value)
    return artifact and { add_request(replay, artifacts.origin(artifact), artifact.digest), output }
  end
end

--- Only a refusal is a result; other failures say nothing of what would happen next time.
---@param value any
---@param used kiln.Made[]
---@return string
local function pack(value, used)
  local replay = { list = {}, places = {} }
  for _, made in ipairs(used) do
    local artifact, failure = made.future:try()
    if artifact or (failure and failure.kind == "compile") then
      add_request(replay, made, artifact and artifact.digest or FAILED)
    elseif failure and failure.kind ~= "cancelled" then
      errors.raise("usage", "a request failed in a way that may not repeat (%s)", failure.kind)
    end
  end
  local packed = plain.canonical(value, by_place(replay))
  return core.encode { replay.list, packed }
end

--- Makes a variant's requests again, all at once.
---@param list table[]
---@return fun(reference: table): any revive
---@return kiln.Future[]
local function resubmit(list)
  local made = {}
  local function revive(reference)
    local artifact = made[reference[1]]:wait()
    return reference[2] and artifact:file(reference[2]) or artifact
  end
  for i, item in ipairs(list) do
    local backend, request = backends.get(item[1]), plain.restore(item[2], revive)
    made[i] = scopes.with("patch", plain.restore(item[3]), engine.start, backend, request)
  end
  return revive, made
end

---@param text string?
---@param report kiln.MemoReport
---@return any
local function restore(text, report)
  local list, packed = unpack(core.decode(text or errors.raise("system", "its entry is damaged")))
  local revive, made = resubmit(list)
  local restored = {}
  for i, future in ipairs(made) do
    local artifact, failure = future:try()
    if
      (artifact and artifact.digest or failure and failure.kind == "compile" and FAILED)
      ~= list[i][4]
    then
      errors.raise("usage", "a %s request that it made now has another result", list[i][1])
    end
    restored[#restored + 1] = artifact
  end
  report.artifacts = restored
  return plain.restore(packed, revive)
end

---@param cache kiln.Cache
---@param key string
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return any value if the outcome is now "hit"
local function recall(cache, key, sizes, report)
  local store, start = cache.store, core.now()
  for _, record in ipairs(core.decode(store:records(key))) do
    local entry = store:describe(record)
    local guard = plain.restore(core.decode(entry.log)[1])
    if guards.holds(guard, sizes) then
      local ok, result = pcall(restore, texts.read(store, record, entry), report)
      if ok then
        report.outcome, report.guard, report.seconds, report.reason =
          "hit", guard, entry.seconds, nil
        report.time_saved = math.max(0, entry.seconds - (core.now() - start))
        return result
      end
      errors.pass_interrupt(result)
      report.outcome, report.reason = "miss", tostring(result)
    elseif not report.reason then
      report.outcome = "guard miss"
    end
  end
  return nil
end

---@param report kiln.MemoReport
---@param what string
---@param failure any
local function bypass(report, what, failure)
  report.outcome, report.reason = "bypass", ("%s: %s"):format(what, failure)
end

---@param key string?
---@param sizes kiln.Sizes
---@param compute function
---@param report kiln.MemoReport
---@return any
local function compute_and_keep(key, sizes, compute, report)
  local used, start = {}, core.now()
  local value, guard = scopes.with("used", used, compute, plain.copy(sizes))
  report.seconds, report.guard = core.now() - start, guard == nil and plain.copy(sizes) or guard
  guards.check(report.guard, sizes)
  for _, made in ipairs(used) do
    table.insert(scopes.current().used or {}, made)
    report.artifacts[#report.artifacts + 1] = made.future:try()
  end
  if not key then return value end
  local ok, packed = pcall(pack, value, used)
  if not ok then bypass(report, "its result cannot be kept", packed) end
  local log = core.encode { plain.canonical(report.guard) }
  if ok then
    texts.keep(
      key,
      core.hash(log),
      { backend = "memo", log = log, seconds = report.seconds },
      packed
    )
  end
  return value
end

---@param key any
---@param sizes kiln.Sizes
---@param report kiln.MemoReport
---@return string?
local function key_of(key, sizes, report)
  local settings = config.values
  if not settings.cache then
    return bypass(report, "caching is off", "the setting cache is false")
  end
  local ok, canonical = pcall(plain.canonical, key, by_digest)
  if not ok then return bypass(report, "its key cannot be hashed", canonical) end
  return core.hash(core.encode { "memo", canonical, plain.sorted_keys(sizes), settings.salt })
end

--- The value of `compute(sizes)`, from the cache if a variant's guard holds for these sizes.
--- `compute` may return a guard too; without one, its value serves these sizes only.
---@param key any plain data and artifacts: all else that the value depends on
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
  if config.values.trace then require "kiln.trace" end
  local report, value = { outcome = "miss", artifacts = {}, seconds = 0, time_saved = 0 }, nil
  local digest = key_of(key, sizes, report)
  report.key = digest and core.hex(digest)
  for _, cache in ipairs(digest and caches.readable() or NO_SIZES) do
    if report.outcome ~= "hit" then
      value = recall(cache, digest --[[@as string]], sizes, report)
    end
  end
  if report.outcome ~= "hit" then value = compute_and_keep(digest, sizes, compute, report) end
  events.emit("memo", report)
  return value, report
end
