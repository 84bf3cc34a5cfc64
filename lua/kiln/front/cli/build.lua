-- kiln build: compiles files from the command line, in parallel and through the cache. Each file is
-- one request. The command prints where each result is, or copies the results to a folder.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local kiln = require "kiln"
local report = require "kiln.front.cli.report"
local requests = require "kiln.front.cli.requests"

local M = {}

local NOT_KEPT = "(not kept, as the setting cache is false: give -o FOLDER)"
local FAILURE, MISUSE = 1, 2 -- Exit statuses.

---@param command table
function M.declare(command)
  command:description "Build files with a backend, and print where the results are."
  command:epilog "For example: kiln build cpp a.cpp b.cpp -s flags=-g -s defines=N=4 -o out"
  command:argument("backend", "Such as c or cpp.")
  command:argument("files", "Each is built by itself."):args "+"
  command:option("-o --output", "A folder to copy the results to, named after the files.")
  command:flag("-n --dry-run", "Print each file's plan, and build nothing.")
  command:flag("-v --verbose", "Show each command and its output as it runs.")
  command
    :option("--keep-scratch", "Build anew, and copy the scratch folders here.")
    :argname "<folder>"
  requests.declare(command)
  report.declare(command)
end

--- Returns a file's name without its folder and its extension.
---@param path string
---@return string
local function stem(path)
  return (path:match("[^/]*$"):gsub("(.)%.[^.]*$", "%1"))
end

--- Raises an error if the results of two files would be copied to the same name.
---@param paths string[]
local function check_distinct_stems(paths)
  local owners = {}
  for _, path in ipairs(paths) do
    local owner = owners[stem(path)] or path
    if owner ~= path then
      errors.raise("usage", "the results of %s and %s would have one name", owner, path)
    end
    owners[stem(path)] = path
  end
end

--- Copies an artifact's outputs to a folder. A lone output takes the source's name, with its own
--- extension. Several outputs go in a subfolder of that name.
---@param artifact kiln.Artifact
---@param path string the source file
---@param folder string
---@return string target the file or subfolder that was written
local function save(artifact, path, folder)
  local names = artifact:outputs()
  local target = files.absolute(folder) .. "/" .. stem(path)
  if #names ~= 1 then return artifact:save(target) end
  local is_stem_alone = #names[1] == #stem(path) and stem(path):find(".", 1, true)
  target = target .. (not is_stem_alone and names[1]:match "%.[^./]*$" or "")
  if core.real_path(target) == core.real_path(path) then
    errors.raise("usage", "the result would overwrite %s: choose another folder", path)
  end
  local ok, reason = core.copy(artifact:file().path, target)
  if not ok then errors.raise("system", "cannot write %s: %s", target, reason) end
  return target
end

--- Builds one file.
---@param arguments table
---@param path string
---@return table result what --json reports for the file
local function build(arguments, path)
  local request = requests.for_file(arguments.backend, path, arguments.set)
  local artifact = kiln.build(arguments.backend, request)
  local place
  if arguments.output then
    place = save(artifact, path, arguments.output)
  elseif kiln.config.cache then
    place = artifact:path()
  end
  return {
    file = path,
    outcome = artifact.outcome,
    key = artifact.key,
    path = place,
    log = artifact.log,
    scratch = artifact.scratch,
    side_outputs = artifact.side_outputs,
  }
end

---@param arguments table
local function print_plans(arguments)
  local plans, texts = {}, {}
  for i, path in ipairs(arguments.files) do
    local plan =
      kiln.plan(arguments.backend, requests.for_file(arguments.backend, path, arguments.set))
    json.object(plan.files)
    json.object(plan.artifacts)
    plans[i] = plan
    texts[i] = plan.text
  end
  report.print(arguments, plans, texts)
end

---@param arguments table
---@return integer?
function M.run(arguments)
  if arguments.dry_run then return print_plans(arguments) end
  kiln.config.verbose = arguments.verbose
  kiln.config.keep_scratch = arguments.keep_scratch
  if arguments.output then check_distinct_stems(arguments.files) end
  local builds = {}
  for i, path in ipairs(arguments.files) do
    builds[i] = kiln.task(build, arguments, path)
  end
  pcall(kiln.wait, builds) -- Each failure is reported below.

  local results, lines = {}, {}
  local status = 0
  local is_printed = {} -- A mistaken option gives the same message for every file.
  for i, future in ipairs(builds) do
    local result, failure = future:try()
    local message
    if failure then
      results[i] = { file = arguments.files[i], outcome = "failed", error = failure }
      message = tostring(failure) .. "\n"
      status = math.max(status, failure.kind == "usage" and MISUSE or FAILURE)
    else
      results[i] = result
      local was_shown = kiln.config.verbose and result.outcome == "compiled"
      message = was_shown and "" or result.log
      lines[#lines + 1] = ("%-8s  %s"):format(result.outcome, result.path or NOT_KEPT)
    end
    if not (arguments.json or is_printed[message]) then io.stderr:write(message) end
    is_printed[message] = true
  end
  report.print(arguments, results, lines)
  return status
end

return M
