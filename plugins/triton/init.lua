-- The backend for Triton. Triton's own compiler runs in a warm Python worker, and kiln launches the
-- binary with no Python at all. docs/backends/triton.md is the user's guide.
--
--   jobs.lua, kiln_triton*.py                  build a request, or interpret a kernel
--   preloads.lua, variables.lua                have a module imported once, with its variables
--   launcher.lua, arguments.lua, scratch.lua   launch a compiled kernel
--   interpreter.lua                            launches a kernel on the CPU
--   variants.lua, dialect.lua                  serve kiln.jit and kiln.template
--   live.lua                                   serves Python's kiln.jit of a Triton function
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"
local preloads = require "kiln.plugins.triton.preloads"
local python = require "kiln.plugins.lib.python"
local variables = require "kiln.plugins.triton.variables"

local OUTPUTS = {
  cuda = { "kernel.cubin", "kernel.ptx", "kernel.json" },
  rocm = { "kernel.hsaco", "kernel.amdgcn", "kernel.json" },
}
-- These options are for the front end, so they mean nothing once it has run.
local FRONT_END_OPTIONS = {
  "source",
  "file",
  "signature",
  "constants",
  "globals",
  "helpers",
  "options",
  "num_warps",
  "num_stages",
  "num_ctas",
  "debug",
  "interpret",
}
local EXAMPLE = [[
@triton.jit
def clear(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), %s)
]]

--- Returns the architecture of the current CUDA device, or else of the current ROCm device.
---@return string? arch
---@return string reasons why there is none
local function native_arch()
  local reasons = {}
  for i, kind in ipairs { "cuda", "rocm" } do
    local found, device = pcall(kiln.device.current, kind)
    if found then return device.arch, "" end
    reasons[i] = tostring(device)
  end
  return nil, table.concat(reasons, "\n")
end

--- Returns the kind of device that has an architecture.
---@param arch string?
---@return "cuda"|"rocm"
local function kind_of(arch)
  return arch and arch:find "^gfx" and "rocm" or "cuda"
end

--- Returns the architecture to build for. Triton itself chooses the "a" form of an NVIDIA
--- architecture that has one, so sm_90a and sm_90 are the same request.
---@param request kiln.Request
---@return string
local function arch_of(request)
  local arch = request.arch
  local reasons
  if not arch then
    arch, reasons = native_arch()
  end
  if not arch then
    local remedy = 'To build without a device, give arch = "sm_90" or the like, or interpret = true'
    return kiln.fail("device", "%s\n%s", reasons, remedy)
  end
  return arch:match "^(sm_%d%d+)a?$"
    or arch:match "^gfx%d%d?%x%x$"
    or kiln.fail("usage", "triton: 'arch' is like sm_90 or gfx942, not '%s'", arch)
end

---@param text string
---@param pattern string matches one item
---@return string[]
local function split(text, pattern)
  local items = {}
  for item in text:gmatch(pattern) do
    table.insert(items, item)
  end
  return items
end

--- Plans the rest of a compile whose front end has run in a Python host (kiln_triton_front.py).
---@param request kiln.Request
---@return kiln.Plan
local function plan_lowered(request)
  local lowered = request.lowered
  for _, name in ipairs(FRONT_END_OPTIONS) do
    if request[name] then kiln.fail("usage", "triton: 'lowered' cannot go with '%s'", name) end
  end
  for _, name in ipairs { "ir", "context", "stages", "words", "variables" } do
    if type(lowered[name]) ~= "string" then
      kiln.fail("usage", "triton: 'lowered' lacks %s", name)
    end
  end
  local stages = split(lowered.stages, "%S+")
  local outputs = { "kernel." .. stages[#stages], "kernel.json", "triton.json", "kernel.source" }
  for i = 1, #stages - 1 do
    table.insert(outputs, "kernel." .. stages[i])
  end
  local env = jobs.variables(request, false)
  for _, name in ipairs(split(lowered.variables, "%S+")) do
    if env[name] == nil then env[name] = os.getenv(name) end
  end
  return {
    worker = jobs.worker(arch_of(request)),
    files = { ["lowered.mlir"] = lowered.ir, ["lowered.json"] = lowered.context },
    steps = { { "finish", split(lowered.words, "[^\n]+"), warm = true } },
    outputs = outputs,
    env = env,
  }
end

--- Plans a build. For the interpreter, a build only checks the source against the signature, and
--- the artifact holds the source and its helpers.
---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  if request.lowered then return plan_lowered(request) end
  local arch = request.interpret and "interpreter" or arch_of(request)
  if request.survey then return variables.plan_survey(request, arch) end
  local source = python.source(request, "triton")
  local files = { ["kernel.py"] = source }
  local labels = {}
  for i, helper in ipairs(request.helpers or {}) do
    files[helper.label] = helper.source
    labels[i] = helper.label
  end
  local words = jobs.words(request)
  local module = preloads.module_of(request, source)
  local env, keyed = variables.find(request, arch, module)
  files.variables = keyed
  return {
    worker = jobs.worker(arch),
    preloads = function()
      return preloads.all(module)
    end,
    files = files,
    steps = { { "build", words, warm = true } },
    outputs = request.interpret and { "kernel.py", "kernel.json", unpack(labels) }
      or OUTPUTS[kind_of(arch)],
    env = env,
  }
end

---@param artifact kiln.Artifact
---@return kiln.TritonMetadata
local function read_metadata(artifact)
  return (kiln.util.json.decode(artifact:read "kernel.json"))
end

---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function load(artifact, request)
  local metadata = read_metadata(artifact)
  if request.interpret then
    return require("kiln.plugins.triton.interpreter").load(artifact, request, metadata)
  end
  if metadata.unfit then kiln.fail("load", "%s", metadata.unfit) end
  local binary = artifact:read()
  return require("kiln.plugins.triton.launcher").load(kind_of(metadata.arch), binary, metadata)
end

--- Returns the backend's line for `kiln doctor`, or raises an error that says what to install.
---@return string
local function probe()
  local program = kiln.config.python
  local ran = kiln.run { program, "-B", "-c", "import triton; print(triton.__version__, end='')" }
  if ran.status ~= 0 then
    local format = "%s cannot import triton: run `%s -m pip install triton`, or set KILN_PYTHON"
    kiln.fail("toolchain", format, program, program)
  end
  return ("Triton %s in %s; %s"):format(ran.stdout, program, native_arch() or "no GPU to run on")
end

---@param value string what the example stores
---@return table
local function example(value)
  return {
    source = EXAMPLE:format(value),
    kernel = "clear",
    signature = { x = "*fp32:16" },
    constants = { BLOCK = 128 },
    arch = "sm_90",
  }
end

return {
  name = "triton",
  options = {
    source = { type = "text", doc = "a Python module" },
    file = { type = "path", doc = "the same, in a file" },
    kernel = { type = "string", required = true, doc = "the name of a function under @triton.jit" },
    signature = { type = "table", doc = 'types by name, such as "*fp32:16"' },
    constants = { type = "table", doc = "values by name, which are compiled in" },
    arch = { type = "string", doc = "by default the current device's" },
    num_warps = { type = "number" },
    num_stages = { type = "number" },
    num_ctas = { type = "number" },
    options = { type = "table", doc = "Triton's other options, such as maxnreg" },
    debug = { type = "boolean", doc = "whether to keep assertions and line information" },
    interpret = { type = "boolean", doc = "whether to run on the CPU, in Triton's interpreter" },
    globals = { type = "table", doc = "values that the module has as tl.constexpr" },
    helpers = { type = "table", doc = "for kiln.jit: labelled sources that run first" },
    parameters = { type = "list", doc = "for kiln.jit: the names that the kernel must take" },
    lowered = { type = "table", doc = "for Python: the front end's result, in place of a module" },
    survey = { type = "table", doc = "for the backend itself: a module whose variables to list" },
  },
  settings = {
    path = { type = "paths", doc = "folders to import from; in Python, sys.path" },
  },
  env = jobs.env,
  bundle = {
    cpu = false,
    target = function(request)
      return not request.interpret and arch_of(request) or nil
    end,
  },
  plan = plan,
  retry = variables.retry,
  metadata = read_metadata,
  load = load,
  probe = probe,
  examples = { good = example "0", bad = example "undefined" },
  dialect = function(spec)
    return require("kiln.plugins.triton.dialect").new(spec)
  end,
  jit = {
    keywords = { "num_warps", "num_stages", "num_ctas" },
    target = function(request)
      return {
        device = not request.interpret and kind_of(request.arch or native_arch()) or nil,
        tensors = request.interpret or nil,
        divides_truly = true,
        has_tuples = true,
      }
    end,
    request = function(variant)
      return require("kiln.plugins.triton.variants").request(variant)
    end,
    load = function(artifact, variant)
      return require("kiln.plugins.triton.variants").load(artifact, variant)
    end,
  },
}
