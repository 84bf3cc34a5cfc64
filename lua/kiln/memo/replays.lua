-- Stores a memo's value together with the requests that its computation made, and replays those
-- requests on a cache hit. The replay restores the artifacts in the value. It also shows that each
-- request still has the same result, which a changed header or compiler would upset.
--
-- A request is stored as its caller wrote it, with only the settings that were patched inside the
-- computation. So it is checked and planned afresh, under the folder, settings and device of
-- whoever replays it. The stored text is in the wire encoding:
--
--   text      = { recorded... }, value, [the only folder that it serves]
--   recorded  = { request, the other fields of a kiln.Recorded }
--
-- The value and both parts of a recorded request are in canonical form (see kiln.base.plain). In
-- those, an artifact is the position of its request, followed for an output by the output's name.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

local FAILED = "failed"

--- The working folder and the patched settings with which a computation was called.
---@class kiln.Caller
---@field cwd? string
---@field patch? table

--- A request as it is stored.
---@class kiln.Recorded
---@field backend string
---@field request any in canonical form
---@field patch table<string, any> the settings that the computation had patched
---@field result string the artifact's digest, or FAILED for a compile error
---@field cwd? string where it was made, if not in the caller's folder
---@field is_checked? boolean whether it is in checked form, because it predates the computation

--- The requests that are being collected for one value.
---@class kiln.Replay
---@field caller kiln.Caller
---@field list kiln.Recorded[] in which each request follows those that it refers to
---@field positions table<kiln.Request, integer> of the requests in `list`
---@field folder? string the only working folder in which all the requests mean the same

---@param env table?
local function reject_secrets(env)
  for name, value in pairs(env or {}) do
    if value and type(name) == "string" and environment.is_secret(name) then
      errors.raise("usage", "a request gives a value to the secret %s", name)
    end
  end
end

--- Returns a request as its caller wrote it. An object such as a device cannot be stored, so the
--- plain value that the backend's `plan` put in its place is used.
---@param made kiln.Made
---@return table
local function as_written(made)
  if not made.given then return made.request end
  local given = plain.copy(made.given) --[[@as table]]
  for name, value in pairs(given) do
    local is_object = type(value) == "table" and plain.is_object(value)
    if is_object and type(made.request[name]) ~= "table" then given[name] = made.request[name] end
  end
  return given
end

local by_position

--- Adds a request, after any that it refers to, unless it has been added already.
---@param replay kiln.Replay
---@param made kiln.Made
---@param result string a digest, or FAILED
---@return integer position
local function add_request(replay, made, result)
  if replay.positions[made.request] then return replay.positions[made.request] end
  if not made.backend.plan then
    errors.raise("usage", "an artifact from kiln.find has no request to make again")
  end
  local request = as_written(made)
  local caller = replay.caller
  scopes.with("patch", made.patch, reject_secrets, request.env)
  local needs_folder = not made.given or made.request.cwd ~= caller.cwd
  if needs_folder then replay.folder = caller.cwd or "" end
  local recorded = {
    backend = made.backend.name,
    request = plain.canonical(request, by_position(replay)),
    patch = config.patched_since(made.patch, caller.patch),
    result = result,
    cwd = needs_folder and made.request.cwd or nil,
    is_checked = not made.given or nil,
  }
  table.insert(replay.list, recorded)
  replay.positions[made.request] = #replay.list
  return #replay.list
end

--- Returns the hook for `plain.canonical` that replaces an artifact by the position of its request.
---@param replay kiln.Replay
---@return fun(value: any): table?
function by_position(replay)
  return function(value)
    local artifact, output = artifacts.behind(value)
    if not artifact then return nil end
    local origin = artifacts.origin(artifact) --[[@as kiln.Made]]
    return { add_request(replay, origin, artifact.digest), output }
  end
end

--- Adds the requests of some kernels' variants to those that a computation made. A call to a
--- variant that is already loaded makes no request, so the computation may have used any of them.
---@param used kiln.Made[]
---@param kernels kiln.JitState[]
function M.add_variants(used, kernels)
  for _, kernel in ipairs(kernels) do
    for _, variant in ipairs(kernel.variants) do
      local origin = artifacts.origin(assert(variant.artifact))
      local future = futures.new()
      futures.settle(future, true, variant.artifact)
      table.insert(used, {
        future = future,
        backend = origin.backend,
        request = origin.request,
        patch = origin.patch,
      })
    end
  end
end

---@param recorded kiln.Recorded
---@return table
local function to_list(recorded)
  local rest = plain.copy(recorded)
  rest.request = nil
  return { recorded.request, plain.canonical(rest) }
end

---@param item table
---@return kiln.Recorded
local function from_list(item)
  local recorded = plain.restore(item[2])
  recorded.request = item[1]
  return recorded
end

--- Returns the text to store, or raises an error that says why there is none. A compile error
--- counts as a request's result. Any other failure says nothing of what would happen next time.
---@param value any the computation's value
---@param used kiln.Made[] the requests that the computation made
---@param caller kiln.Caller
---@return string
function M.pack(value, used, caller)
  local replay = { caller = caller, list = {}, positions = {} }
  for _, made in ipairs(used) do
    local artifact, failure = made.future:try()
    if artifact or (failure and failure.kind == "compile") then
      add_request(replay, made, artifact and artifact.digest or FAILED)
    elseif failure and failure.kind ~= "cancelled" then
      errors.raise("usage", "a request failed in a way that may not repeat (%s)", failure.kind)
    end
  end
  local packed = plain.canonical(value, by_position(replay))
  local items = {}
  for i, recorded in ipairs(replay.list) do
    items[i] = to_list(recorded)
  end
  return core.encode { items, packed, replay.folder }
end

--- Whether any of the requests sets variables, whose values must not leave this machine.
---@param text string from `pack`
---@return boolean
function M.has_variables(text)
  for _, item in ipairs(core.decode(text)[1]) do
    if environment.gives_values(plain.restore(item[1]).env) then return true end
  end
  return false
end

---@param recorded kiln.Recorded
---@param revive fun(reference: table): any
---@return kiln.Future
local function resubmit(recorded, revive)
  local backend = backends.get(recorded.backend)
  local request = plain.restore(recorded.request, revive)
  if recorded.is_checked then return engine.start(backend, request) end
  return engine.start(backend, options.check(backend, request, recorded.cwd), request)
end

--- Waits for a replayed request, and raises an error unless it has the recorded result.
---@param recorded kiln.Recorded
---@param future kiln.Future
---@return kiln.Artifact? artifact nil if the result is a compile error
local function confirm(recorded, future)
  local artifact, failure = future:try()
  local result = artifact and artifact.digest
  if failure and failure.kind == "compile" then result = FAILED end
  if result == recorded.result then return artifact end
  local change = result and "has another result" or "fails: " .. tostring(failure)
  error(errors.new("usage", "a %s request that it made now %s", recorded.backend, change))
end

--- Replays the requests, all at once, and returns the value. If the text is stale, this raises an
--- error that says why.
---@param text string from `pack`
---@return any value
---@return kiln.Artifact[] artifacts those of the replayed requests
function M.unpack(text)
  local list, packed, folder = unpack(core.decode(text))
  if folder and folder ~= core.cwd() then errors.raise("usage", "it was computed in %s", folder) end
  local made = {}
  local function revive(reference)
    local position, output = unpack(reference)
    local artifact = made[position]:wait()
    return output and artifact:file(output) or artifact
  end
  for i, item in ipairs(list) do
    list[i] = from_list(item)
    made[i] = config.overlay(list[i].patch, resubmit, list[i], revive)
  end
  local restored = {}
  for i, future in ipairs(made) do
    restored[#restored + 1] = confirm(list[i], future)
  end
  return plain.restore(packed, revive), restored
end

return M
