-- A memo's value, with the requests that its computation made. Making those again restores their
-- artifacts, and shows that each would still come out the same.
--
-- A request is kept as its caller wrote it, with only the patches made inside the computation. So
-- it is checked and planned afresh, under the folder, settings and device of whoever replays it.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

local FAILED = "failed"

--- What a computation was called under.
---@class kiln.Caller
---@field cwd? string
---@field patch? table

--- A request as it is kept.
---@class kiln.Recorded
---@field backend string
---@field request any in canonical form
---@field patch table<string, any>
---@field result string a digest, or FAILED
---@field cwd? string where it was made, if not in the caller's folder
---@field is_checked? boolean it was made before the computation, and only this form of it is left

---@class kiln.Replay
---@field caller kiln.Caller
---@field list kiln.Recorded[] each after those that it refers to
---@field places table<kiln.Request, integer>
---@field folder? string the only one that it serves, if some request cannot be moved to another

---@param env table?
local function refuse_secrets(env)
  for name, value in pairs(env or {}) do
    if value and type(name) == "string" and environment.is_secret(name) then
      errors.raise("usage", "a request gives a value to the secret %s", name)
    end
  end
end

--- An object, such as a device, cannot be kept; what `plan` put in its place can.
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

local by_place

---@param replay kiln.Replay
---@param made kiln.Made
---@param result string
---@return integer
local function add_request(replay, made, result)
  if replay.places[made.request] then return replay.places[made.request] end
  if not made.backend.plan then
    errors.raise("usage", "an artifact from kiln.find has no request to make again")
  end
  local request, caller = as_written(made), replay.caller
  scopes.with("patch", made.patch, refuse_secrets, request.env)
  local is_rooted = not made.given or made.request.cwd ~= caller.cwd
  if is_rooted then replay.folder = caller.cwd or "" end
  local recorded = {
    backend = made.backend.name,
    request = plain.canonical(request, by_place(replay)),
    patch = config.patched_since(made.patch, caller.patch),
    result = result,
    cwd = is_rooted and made.request.cwd or nil,
    is_checked = not made.given or nil,
  }
  table.insert(replay.list, recorded)
  replay.places[made.request] = #replay.list
  return #replay.list
end

--- In a value or a request, an artifact is the place of its own request.
---@param replay kiln.Replay
---@return fun(value: any): table?
function by_place(replay)
  return function(value)
    local artifact, output = artifacts.behind(value)
    if not artifact then return nil end
    local origin = artifacts.origin(artifact) --[[@as kiln.Made]]
    return { add_request(replay, origin, artifact.digest), output }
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

--- Raises an error that says why, if these cannot be kept. Only a refusal is a result; other
--- failures say nothing of what would happen next time.
---@param value any
---@param used kiln.Made[]
---@param caller kiln.Caller
---@return string
function M.pack(value, used, caller)
  local replay, items = { caller = caller, list = {}, places = {} }, {}
  for _, made in ipairs(used) do
    local artifact, failure = made.future:try()
    if artifact or (failure and failure.kind == "compile") then
      add_request(replay, made, artifact and artifact.digest or FAILED)
    elseif failure and failure.kind ~= "cancelled" then
      errors.raise("usage", "a request failed in a way that may not repeat (%s)", failure.kind)
    end
  end
  local packed = plain.canonical(value, by_place(replay))
  for i, recorded in ipairs(replay.list) do
    items[i] = to_list(recorded)
  end
  return core.encode { items, packed, replay.folder }
end

--- Whether any of the requests sets variables, so that they must stay on this machine.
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
  local backend, request = backends.get(recorded.backend), plain.restore(recorded.request, revive)
  if recorded.is_checked then return engine.start(backend, request) end
  return engine.start(backend, options.check(backend, request, recorded.cwd), request)
end

---@param recorded kiln.Recorded
---@param future kiln.Future
---@return kiln.Artifact?
local function confirm(recorded, future)
  local artifact, failure = future:try()
  local result = artifact and artifact.digest or failure and failure.kind == "compile" and FAILED
  if result == recorded.result then return artifact end
  local change = result and "has another result" or "fails: " .. tostring(failure)
  error(errors.new("usage", "a %s request that it made now %s", recorded.backend, change))
end

--- Makes the requests again, all at once. Raises an error that says why, if it is out of date.
---@param text string from `pack`
---@return any value
---@return kiln.Artifact[]
function M.unpack(text)
  local list, packed, folder = unpack(core.decode(text))
  if folder and folder ~= core.cwd() then errors.raise("usage", "it was computed in %s", folder) end
  local made, restored = {}, {}
  local function revive(reference)
    local artifact = made[reference[1]]:wait()
    return reference[2] and artifact:file(reference[2]) or artifact
  end
  for i, item in ipairs(list) do
    list[i] = from_list(item)
    made[i] = config.overlay(list[i].patch, resubmit, list[i], revive)
  end
  for i, future in ipairs(made) do
    restored[#restored + 1] = confirm(list[i], future)
  end
  return plain.restore(packed, revive), restored
end

return M
