-- kiln build: compiles files in parallel, through the cache.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local kiln = require "kiln"
local report = require "kiln.front.cli.report"
local requests = require "kiln.front.cli.requests"

local M = {}

local NOT_KEPT = "(not kept, as the setting cache is false: give -o FOLDER)"

---@param command table
function M.declare(command)
  command:description "Build files with a backend, and print where the results are."
  command:epilog "For example: kiln build cpp a.cpp b.cpp -s flags=-g -s defines=N=4 -o out"
  command:argument("backend", "Such as c or cpp.")
  command:argument("files", "Each is built by itself."):args "+"
  command:option("-o --output", "A folder to copy the results to, named after the files.")
  requests.declare(command)
  report.declare(command)
end

---@param path string
---@return string
local function stem(path)
  return (path:match("[^/]*$"):gsub("(.)%.[^.]*$", "%1"))
end

---@param paths string[]
local function refuse_clashes(paths)
  local owners = {}
  for _, path in ipairs(paths) do
    local owner = owners[stem(path)] or path
    if owner ~= path then
      errors.raise("usage", "the results of %s and %s would have one name", owner, path)
    end
    owners[stem(path)] = path
  end
end

--- One output takes the file's name and its own extension; several go in a folder of that name.
---@param artifact kiln.Artifact
---@param path string
---@param folder string
---@return string
local function save(artifact, path, folder)
  local names, target = artifact:outputs(), files.absolute(folder) .. "/" .. stem(path)
  if #names ~= 1 then return artifact:save(target) end
  target = target .. (names[1]:match "%.[^./]*$" or "")
  if core.real_path(target) == core.real_path(path) then
    errors.raise("usage", "the result would overwrite %s: choose another folder", path)
  end
  local ok, reason = core.copy(artifact:file().path, target)
  return ok and target or errors.raise("system", "cannot write %s: %s", target, reason)
end

---@param arguments table
---@param path string
---@return table
local function build(arguments, path)
  local artifact =
    kiln.build(arguments.backend, requests.for_file(arguments.backend, path, arguments.set))
  local place = arguments.output and save(artifact, path, arguments.output)
    or kiln.config.cache and artifact:path()
    or nil
  return {
    file = path,
    outcome = artifact.outcome,
    key = artifact.key,
    path = place,
    log = artifact.log,
  }
end

---@param arguments table
---@return integer
function M.run(arguments)
  local builds, results, lines, status = {}, {}, {}, 0
  if arguments.output then refuse_clashes(arguments.files) end
  for i, path in ipairs(arguments.files) do
    builds[i] = kiln.task(build, arguments, path)
  end
  pcall(kiln.wait, builds)
  local said = {}
  for i, future in ipairs(builds) do
    local result, failure = future:try()
    local text = failure and tostring(failure) .. "\n" or result.log
    results[i] = result or { file = arguments.files[i], outcome = "failed", error = failure }
    lines[#lines + 1] = result and ("%-8s  %s"):format(result.outcome, result.path or NOT_KEPT)
    status = math.max(status, not failure and 0 or failure.kind == "usage" and 2 or 1)
    if not (arguments.json or said[text]) then io.stderr:write(text) end
    said[text] = true
  end
  report.print(arguments, results, lines)
  return status
end

return M
