-- A request may hold the results of other requests, which makes it a later stage of a pipeline.
-- This file reads the artifacts that are given in place of text, and reports the inputs that fail.
local artifacts = require "kiln.engine.artifacts"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local plain = require "kiln.base.plain"

local M = {}

--- Raises the error that planning a request ended with. If that is the error of an input, the other
--- inputs are waited for first, so that their errors are reported too.
---@param request kiln.Request
---@param failure any
---@return any never
function M.raise(request, failure)
  errors.pass_interrupt(failure)
  if futures.has_failed_with(request, failure) then
    local _, combined = pcall(futures.wait, request)
    errors.pass_interrupt(combined)
    if combined.all then error(combined) end
  end
  error(failure, 0)
end

---@param request kiln.Request
---@param option string
local function read_text(request, option)
  local given = request.made_from[option]
  local artifact, output = artifacts.behind(given)
  if not artifact then
    return errors.raise("usage", "'%s' is a future whose result is not an artifact", option)
  end
  local file = artifact:file(output)
  request[option] = files.as_text(artifact:read(file.name), file.name)
  request.made_from[option] = file
  if option == "source" then request.name = request.name or file.name:match "[^/]*$" end
end

--- Replaces each artifact that was given for an option of type "text" by that artifact's text. A
--- backend therefore sees only text, and the key depends on nothing else about the earlier stage.
---@param request kiln.Request
function M.read_texts(request)
  for _, option in ipairs(plain.sorted_keys(request.made_from or {})) do
    if type(request[option]) ~= "string" then
      local ok, failure = pcall(read_text, request, option)
      if not ok then M.raise(request, failure) end
    end
  end
end

--- Lists the keys of the artifacts that a job's request holds or its plan stages.
---@param job kiln.Job
---@return string[] keys in hexadecimal, sorted
function M.keys(job)
  local keys = {}
  local seen = {}
  local function visit(value)
    if type(value) ~= "table" or seen[value] then return end
    seen[value] = true
    if futures.is_future(value) then return visit(futures.result(value)) end
    local artifact = artifacts.behind(value)
    if artifact then keys[artifact.key] = true end
    if plain.is_object(value) then return end
    for _, item in pairs(value) do
      visit(item)
    end
  end
  visit(job.request)
  visit(job.plan.files)
  return plain.sorted_keys(keys)
end

return M
