-- Keeps kiln-cc from waiting for a remote cache that is down. A build is hundreds of short
-- processes, and each would wait in turn. So the first that finds the remote dead or slow notes
-- that in the local cache, and the others leave it alone for a while. The trouble is also counted,
-- since kiln-cc must print nothing of its own.
local addresses = require "kiln.remote.addresses"
local core = require "kiln.base.core"
local counters = require "kiln.store.counters"
local plain = require "kiln.base.plain"

local M = {}

local PAUSE_SECONDS = 60

--- Names a remote as one user reaches it, since a wrong password is an outage only for those who
--- have it. The name keeps too little of the credentials to help in guessing them.
---@param settings table
---@return string digits
function M.identity(settings)
  local place = core.digest(addresses.parse(settings.remote).label, core.user())
  local credentials = core.digest(
    settings.remote,
    settings.remote_token or "",
    settings.remote_secret or "",
    settings.remote_ca or ""
  )
  if settings.remote_cert then
    credentials = core.digest(credentials, settings.remote_cert, settings.remote_key or "")
  end
  if settings.aws then credentials = core.digest(credentials, plain.canonical(settings.aws)) end
  return core.hex(place):sub(1, 16) .. core.hex(credentials):sub(1, 4)
end

---@param settings table
---@return string
local function key_of(settings)
  return core.digest("outage", M.identity(settings))
end

--- Says whether the remote is to be left alone for now.
---@param cache kiln.Cache
---@param settings table
---@return boolean
function M.is_paused(cache, settings)
  local start = tonumber(cache.store:get(key_of(settings)) or "")
  return start ~= nil and math.abs(core.time() - start) < PAUSE_SECONDS
end

--- Has all processes leave the remote alone for a while.
---@param cache kiln.Cache
---@param settings table
function M.pause(cache, settings)
  cache.store:put(key_of(settings), ("%d"):format(core.time()))
end

--- Ends a pause early.
---@param cache kiln.Cache
---@param settings table
function M.resume(cache, settings)
  if M.is_paused(cache, settings) then cache.store:put(key_of(settings), "0") end
end

--- Returns a connection's warning without its last clause, which says what happens to kernels and
--- does not apply to kiln-cc.
---@param message string
---@return string
function M.cause(message)
  return (message:gsub("%), so [^()]*$", ")"))
end

--- Counts a remote's trouble.
---@param cache kiln.Cache
---@param message string a connection's warning
---@return string trouble its cause
function M.count(cache, message)
  local trouble = M.cause(message)
  counters.remote_error(cache, trouble)
  return trouble
end

return M
