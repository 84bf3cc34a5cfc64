-- Helps the layers that write sources, kiln.jit and tuning, to have them compiled in groups.
--
-- The bytes of a grouped output depend on the other members of its group, so two builds of one
-- request can have different digests. Such builds are compared by their keys and their dependencies
-- instead.
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

--- Maps the subject of each dependency to its kind and value, in hexadecimal.
---@alias kiln.DependencyValues table<string, string>

--- Tells whether a backend's requests can ask for a group.
---@param backend kiln.Backend
---@return boolean
function M.is_offered(backend)
  local option = backend.options.group
  return option ~= nil and option.type == "boolean"
end

--- Returns a request that asks for a group, unless it has made its own choice or cannot have one.
---@param backend kiln.Backend
---@param given table a request as a caller writes it, which is left as it is
---@return table
function M.by_default(backend, given)
  if type(given) ~= "table" or given.group ~= nil or not M.is_offered(backend) then return given end
  local request = plain.copy(given)
  request.group = true
  return request
end

--- Tells whether an artifact may have been built in a group. A cache hit does not say, so it may
--- if its request asked for a group.
---@param artifact kiln.Artifact
---@return boolean
function M.may_be_grouped(artifact)
  if artifact.outcome == "compiled" then return artifact.group_size ~= nil end
  return artifacts.origin(artifact).request.group == true
end

--- Adds what an artifact was built from to a table. A bundled artifact has no manifest here.
---@param values kiln.DependencyValues
---@param artifact kiln.Artifact
---@return kiln.DependencyValues values
function M.add_dependencies(values, artifact)
  local source = artifacts.origin(artifact).source --[[@as kiln.StoredOutputs]]
  if not source.store then return values end
  for _, dependency in ipairs(core.decode(source.store:dependencies(source.record))) do
    local subject, kind, value = unpack(dependency)
    values[subject] = kind .. core.hex(value)
  end
  return values
end

--- Tells whether two builds agree about every dependency that they both have. A group runs more
--- tools than a lone build does, but a change to a header shows at a path that both have tried.
---@param before kiln.DependencyValues
---@param now kiln.DependencyValues
---@return boolean
function M.have_same_inputs(before, now)
  for subject, value in pairs(before) do
    if now[subject] and now[subject] ~= value then return false end
  end
  return next(before) ~= nil and next(now) ~= nil
end

return M
