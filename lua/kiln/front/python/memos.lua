-- Runs a Python function under kiln.memo. core/python/kiln/_memos.py makes the digests and pickles
-- the value, so what is stored here is a text and a list of artifacts.
local digests = require "kiln.memo.digests"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local memo = require "kiln.memo"
local reducers = require "kiln.pickle.reducers"
local replays = require "kiln.memo.replays"
local scopes = require "kiln.base.scopes"

local M = {}

--- What Python's function gave.
---@class kiln.PythonComputed
---@field stored? { text: string, artifacts: kiln.Artifact[] } its value, if that can be pickled
---@field mistake? string or else why it cannot
---@field guard? kiln.Guard
---@field objects any[] the Lua objects that the function and its arguments hold

--- Returns a value that kiln.memo cannot store, and for which it reports `mistake` as the reason.
---@param mistake string
---@return kiln.Future
local function unstorable(mistake)
  events.warn("%s", mistake)
  local failed = futures.new()
  futures.settle(failed, false, errors.new("usage", "%s", mistake))
  return failed
end

--- Makes the running memo depend on the variants of any kernels that some objects hold.
---@param objects any[]
local function depend_on_variants(objects)
  local _, kernels = digests.digest(function()
    return objects
  end)
  replays.add_variants(scopes.current().used, kernels)
end

--- Looks a value up, and on a miss has Python compute it.
---@param get_scope fun(): table returns the verbs through which Python's requests join the memo
---@param key string the digest of the function's arguments
---@param sizes kiln.Sizes
---@param code string the digest of the function
---@param compute fun(scope: table): kiln.PythonComputed
---@return table? stored nil if the value was computed, and so Python has it
function M.run(get_scope, key, sizes, code, compute)
  local function compute_in_scope()
    local computed = compute(get_scope())
    depend_on_variants(computed.objects)
    return computed.stored or unstorable(assert(computed.mistake)), computed.guard
  end
  reducers.add_foreign(compute_in_scope, function()
    return code
  end)
  local stored, report = memo({ "python", key }, sizes, compute_in_scope)
  return report.outcome == "hit" and stored or nil
end

return M
