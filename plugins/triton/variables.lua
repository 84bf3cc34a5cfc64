-- Finds the environment variables that a Triton request's module reads, so that its job can be
-- given them. kiln_triton_variables.py is the other half of this file.
--
-- A job has only the variables that are in its key, and reading one takes no system call that could
-- be traced. So a *survey*, which is a cached job, imports the module and lists what that read. If
-- this process has any of those, the survey is repeated with them, until no new one turns up.
--
-- A function may read a variable later, as the kernel is compiled. The job then fails with the
-- variable's name, and the request is tried again with that in its `env`.
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"
local preloads = require "kiln.plugins.triton.preloads"

local M = {}

local ALL = "*" -- A survey gives this name if the module has listed the environment.

-- A step has its own HOME, TMPDIR, PATH and LC_ALL. The shell changes the others all the time.
local NEVER_PASSED = { "HOME", "TMPDIR", "PATH", "LC_ALL", "_", "OLDPWD", "SHLVL" }

-- These packages read no variable but those that the backend declares.
local DECLARED = { triton = true, math = true, typing = true, __future__ = true }

--- Says whether a module may import anything else. One that cannot needs no survey. If it reads a
--- variable after all, its job fails with that variable's name, and is tried again.
---@param module kiln.TritonModule
---@return boolean
local function needs_survey(module)
  if module.origin ~= "" and select(2, preloads.locate(module.origin))[1] then return true end
  local statements, rest = preloads.leading_imports(preloads.text_of(module))
  for _, statement in ipairs(statements) do
    if not DECLARED[statement.package] or statement.text:find "^import .*," then return true end
  end
  return rest:find("import", 1, true) ~= nil
end

--- Returns a plan's `env` for a module that reads some variables.
---@param request kiln.Request
---@param names string[]
---@return table
local function env_for(request, names)
  local own = jobs.variables(request, true)
  local passes_all = names[1] == ALL
  local env = passes_all and { ALL } or {}
  local verbatim = {}
  for _, name in ipairs(names) do
    local value = os.getenv(name)
    env[name] = value
    -- kiln takes such a variable for a list of paths, and would make "1" absolute.
    local is_altered = value and name:find "PATH$" and not value:find "^/"
    if is_altered and own[name] == nil and not kiln.files.kind(value or "") then
      verbatim[name] = value
    end
  end
  for _, name in ipairs(NEVER_PASSED) do
    env[name] = nil
    verbatim[name] = nil
    if passes_all and name ~= "PATH" and name ~= "LC_ALL" then env[name] = false end
  end
  for name, value in pairs(own) do
    env[name] = value
  end
  env.KILN_WORKER_VARIABLES = next(verbatim) ~= nil and jobs.json(verbatim)
  return env
end

--- Returns the plan of a survey.
---@param request kiln.Request
---@param arch string
---@return kiln.Plan
function M.plan_survey(request, arch)
  local survey = request.survey
  return {
    worker = jobs.worker(arch),
    preloads = function()
      return survey.preloads
    end,
    files = { preloads = table.concat(survey.preloads, "\n") },
    steps = { { "survey", warm = true } },
    outputs = { "variables" },
    env = env_for(request, survey.names),
  }
end

--- Adds to `names` each variable that some preloads read and this process has.
---@param request kiln.Request
---@param arch string
---@param list string[] the preloads
---@param names string[]
---@return string read the names of all that they read, each ended by a NUL
local function add_names(request, arch, list, names)
  local env = env_for(request, names)
  local artifact = kiln.build("triton", {
    survey = { preloads = list, names = names },
    name = "the import of " .. (request.file or request.name or "a source"),
    kernel = "",
    arch = not request.interpret and arch or nil,
    interpret = request.interpret,
    debug = request.debug,
    env = request.env,
    timeout = request.timeout,
    priority = request.priority,
  })
  local read = artifact:read()
  for name in read:gmatch "%Z+" do
    if name == ALL and not env[1] then
      table.insert(names, 1, ALL)
    elseif env[name] == nil and os.getenv(name) then
      table.insert(names, name)
    end
  end
  for name in pairs(env_for(request, names)) do
    if env[name] == nil then return add_names(request, arch, list, names) end
  end
  return read
end

--- Returns the names in a request's `env`, each ended by a NUL.
---@param request kiln.Request
---@return string
local function declared_names(request)
  local names = {}
  for key, value in pairs(request.env or {}) do
    table.insert(names, tostring(type(key) == "number" and value or key) .. "\0")
  end
  table.sort(names)
  return table.concat(names)
end

--- Finds the variables that a module reads. The imports that it starts with are surveyed first,
--- because that survey outlasts an edit to the module, and serves other modules.
---@param request kiln.Request
---@param arch string an architecture, or "interpreter"
---@param module kiln.TritonModule
---@return table env for the plan
---@return string keyed the names that the plan's key covers, set or not, each ended by a NUL
function M.find(request, arch, module)
  local declared = declared_names(request)
  if not needs_survey(module) then return jobs.variables(request, false), declared end
  local names = {}
  local imports = preloads.before(module)
  if imports[2] then add_names(request, arch, imports, names) end
  local read = add_names(request, arch, preloads.all(module), names)
  return env_for(request, names), read .. declared
end

--- Is the backend's `retry`: it adds the variables that a job lacked to the request's `env`.
---@param request kiln.Request
---@param failure kiln.Error
---@return table? changes
function M.retry(request, failure)
  local list = (failure.log or ""):match "the job lacks these variables: (%[[^\n]*)"
  local names = list and kiln.util.json.decode(list)
  if not names then return nil end
  local env = {}
  for key, value in pairs(request.env or {}) do
    if value == names[1] then return nil end -- The message is the module's own.
    env[key] = value
  end
  for _, name in ipairs(names) do
    table.insert(env, name)
  end
  return { env = env }
end

return M
