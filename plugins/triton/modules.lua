-- Decides where a Triton request's Python module is imported, and which variables it gets.
--
-- A module that only defines kernels costs nothing to run, so each job runs it in a worker that all
-- such modules share. Any other module has a worker of its own, which imports it once and forks for
-- each variant. kiln_triton_modules.py is the other half of this file.
--
-- A worker has only the variables that are in the key, and nobody knows beforehand which ones an
-- import reads. So a *survey*, which is a cached job, asks the worker. If this process has any of
-- them, they are passed to a new worker, and that is surveyed in turn, until no new one turns up.
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"

local M = {}

-- A module is described to its worker in one variable, and Linux limits that to 128 KiB.
local DESCRIPTION_MAX = 120000
local ALL = "*" -- A survey gives this name if the module has listed the environment.

-- A step has its own values for the first four. The shell changes the others all the time.
local NEVER_PASSED = { "HOME", "TMPDIR", "PATH", "LC_ALL", "_", "OLDPWD", "SHLVL" }

-- The shared worker has these modules already.
local LOADED = { triton = true, math = true, typing = true, __future__ = true }

-- A line at the left margin that matches one of these runs nothing but Triton and Python.
local INERT = {
  "^#",
  "^[%)%]}]",
  "^def ",
  "^@triton%.jit",
  '^""".*"""%s*$',
  "^[%w_]+[%w_:%. ]*= *tl%.constexpr%([^()]*%)%s*$",
  "^[%w_]+[%w_:%. ]*= *[^()%[{\\]*$",
}

--- Tells a worker which module to import, and with which variables.
---@class kiln.TritonImport
---@field module? table the module, without the text of a `file`; nil for the shared worker
---@field origin? string the module's file
---@field names string[] the variables to pass from this process

---@param line string
---@return boolean
local function is_inert(line)
  for _, pattern in ipairs(INERT) do
    if line:find(pattern) then return true end
  end
  return false
end

--- Returns the statements with which a text imports anything new, if it otherwise only defines
--- kernels and constants. This only guesses at Python's syntax, as a wrong guess costs only time.
---@param text string
---@return string? imports
local function imports_if_inert(text)
  if text:find "environ" or text:find "getenv" then return nil end
  local imports = ""
  local has_decorators = false
  for line in text:gmatch "[^\r\n]+" do
    local package = line:match "^%s*import ([%w_]+)" or line:match "^%s*from (%S+) import"
    if package then
      local is_loaded = LOADED[package:match "^[%w_]*"] and not line:find "^%s*import .*,"
      if not is_loaded and (line:find "^%s" or line:find "[(;\\]") then return nil end
      if not is_loaded then imports = imports .. line .. "\n" end
    elseif line:find "^%S" and not is_inert(line) then
      if not line:find "^@triton%." then return nil end
      has_decorators = true
    end
  end
  -- An autotuner's arguments could call what has been imported.
  if has_decorators and imports ~= "" then return nil end
  return imports
end

--- Returns what a worker should import for a request, or nil if the shared worker will do. Sources
--- that differ only in their kernels share a worker, which runs just their imports.
---@param request kiln.Request
---@param text string the module's source and its helpers'
---@return table?
local function module_of(request, text)
  local imports = imports_if_inert(text)
  local file = request.file
  if not file and imports and imports ~= "" then return { source = imports, helpers = {} } end
  local is_in_package = file and kiln.files.kind(file:match "^.*/" .. "__init__.py")
  if imports == "" and not is_in_package then return nil end
  local helpers = {}
  for i, helper in ipairs(request.helpers or {}) do
    helpers[i] = { label = helper.label, source = helper.source }
  end
  return { source = request.source, helpers = helpers, globals = request.globals }
end

--- Returns the names that a text seems to read from the environment. Passing them from the start
--- saves an import, and serves a function that reads one only when the kernel is compiled.
---@param text string
---@return string[]
local function quoted_names(text)
  if not (text:find "environ" or text:find "getenv") then return {} end
  local names = {}
  for name in text:gmatch "[\"'](%u[%u%d_]*)[\"']" do
    names[name] = true
  end
  return kiln.util.sorted_keys(names)
end

--- Returns a plan's `worker` and `env`.
---@param request kiln.Request
---@param arch string an architecture, or "interpreter"
---@param import kiln.TritonImport
---@return table worker
---@return table env
function M.worker(request, arch, import)
  local own = jobs.variables(request, import.module ~= nil)
  local env = { import.names[1] == ALL and ALL or nil }
  local verbatim = {}
  for _, name in ipairs(import.names) do
    local value = os.getenv(name)
    env[name] = value
    -- kiln takes such a variable for a list of paths, and would make "1" absolute.
    local is_altered = value and name:find "PATH$" and not value:find "^/"
    if is_altered and own[name] == nil and not kiln.files.kind(value) then
      verbatim[name] = value
    end
  end
  for _, name in ipairs(NEVER_PASSED) do
    env[name] = nil
    verbatim[name] = nil
    if env[1] and name ~= "PATH" and name ~= "LC_ALL" then env[name] = false end
  end
  for name, value in pairs(own) do
    env[name] = value
  end
  if not import.module then return jobs.worker(arch), env end
  import.module.verbatim = next(verbatim) and verbatim or nil
  env.KILN_WORKER_MODULE = jobs.json(import.module)
  return jobs.worker(arch, import.origin), env
end

--- Returns the names of the variables that a worker's import reads.
---@param request kiln.Request
---@param arch string
---@param import kiln.TritonImport
---@return string names each ended by a NUL
local function survey(request, arch, import)
  local artifact = kiln.build("triton", {
    survey = import,
    name = "the import of " .. (request.file or "a source"),
    kernel = "",
    arch = not request.interpret and arch or nil,
    interpret = request.interpret,
    debug = request.debug,
    env = request.env,
    timeout = request.timeout,
    priority = request.priority,
  })
  return artifact:read()
end

--- Adds to `import.names` each variable that the import reads and this process has.
---@param request kiln.Request
---@param arch string
---@param import kiln.TritonImport
local function find_variables(request, arch, import)
  local _, env = M.worker(request, arch, import)
  for name in survey(request, arch, import):gmatch "%Z+" do
    if name == ALL and not env[1] then
      table.insert(import.names, 1, ALL)
    elseif env[name] == nil and os.getenv(name) then
      table.insert(import.names, name)
    end
  end
  local _, wider = M.worker(request, arch, import)
  for name in pairs(wider) do
    if env[name] == nil then return find_variables(request, arch, import) end
  end
end

--- Decides how a request's module is imported. This may have to import it.
---@param request kiln.Request
---@param arch string an architecture, or "interpreter"
---@param source string the module's text
---@return kiln.TritonImport import
---@return string[] declared the variables that are in the key, whether or not an import reads them
function M.prepare(request, arch, source)
  local text = source
  for _, helper in ipairs(request.helpers or {}) do
    text = text .. "\n" .. helper.source
  end
  local declared = quoted_names(text)
  local import = { names = { unpack(declared) }, module = module_of(request, text) }
  for key, value in pairs(request.env or {}) do
    table.insert(declared, type(key) == "number" and value or key)
  end
  table.sort(declared)
  if not import.module then return import, declared end

  import.origin = request.file
  if #jobs.json(import.module) <= DESCRIPTION_MAX then
    local ok, failure = pcall(find_variables, request, arch, import)
    if ok then return import, declared end
    if type(failure) ~= "table" or failure.kind ~= "toolchain" then error(failure, 0) end
  end
  -- The module is too long, or has ended its worker. A job can still import it, or report why not.
  import.module = { source = "", helpers = {} }
  import.origin = nil
  return import, declared
end

return M
