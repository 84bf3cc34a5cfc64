-- This is kiln's public interface, which docs/reference/lua.md describes. It gathers functions from
-- the layers below, and joins the optional features to the engine. Every process loads this file,
-- so a feature that a cache hit does not need is loaded when it is first called.
require "kiln.base.loader"

local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local blobs = require "kiln.store.blobs"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local extensions = require "kiln.engine.extensions"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local lines = require "kiln.base.lines"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"

--- Implements kiln.files.read. Tracing cannot see what a plan reads for itself, so a bundle that is
--- being recorded is told of the file.
---@param path string
---@return string
local function read_text(path)
  local text = files.read_text(path)
  local on_read = scopes.current().on_read
  if on_read then on_read(files.absolute(path)) end
  return text
end

--- Implements kiln.files.kind. A bundle that is being recorded is told of a file that is absent.
---@param path string
---@return string? kind
---@return string? reason
local function kind_of(path)
  local kind, reason = files.kind(path)
  if kind then return kind end
  local on_absence = path ~= "" and scopes.current().on_absence
  if on_absence then on_absence(files.absolute(path)) end
  return nil, reason
end

extensions.add_resolver(function()
  if config.values.bundle or config.values.record then return require "kiln.bundle" end
end)
extensions.add_remote(function(cache)
  return require("kiln.remote").select(cache)
end)

-- These hosts' loops are joined unasked: nginx's coroutines are unsafe as tasks, and nothing else
-- would run the loop in an editor. Their threads have globals of the same names, but no loop.
local ngx, vim = rawget(_G, "ngx"), rawget(_G, "vim")
if type(ngx) == "table" and ngx.get_phase then require "kiln.async.hosts.nginx" end
if type(vim) == "table" and rawget(vim, "api") then require "kiln.async.hosts.neovim" end

---@class kiln
local kiln = {
  version = core.version,
  --- The path of the kiln command, to start workers written in Lua.
  program = core.prefix .. "/bin/kiln",

  submit = engine.submit,
  find = engine.find,
  wait = futures.wait,
  completed = futures.completed,
  task = tasks.start,

  backend = backends.register,
  options = backends.options,
  plugin_file = backends.file,
  has_relative_file = require("kiln.engine.options").has_relative_file,
  steps = require("kiln.engine.plan.parts").steps,
  fail = errors.raise,
  suggest = errors.suggest,
  warn = events.warn,
  library = library.open,
  address = library.address,
  close = library.close,

  hash = plain.hash,
  store = { get = blobs.get, put = blobs.put, file = blobs.file },
  which = files.which,
  files = { absolute = files.absolute, kind = kind_of, list = files.list, read = read_text },
  lines = { map = lines.map, translate = lines.translate },
  traceback = lines.traceback,
  cpu = require "kiln.base.cpu",
  device = require "kiln.kernel.device",

  config = config.values,
  stats = require "kiln.base.stats",
  on = events.on,
  --- The functions that a host has defined with kiln_define.
  host = {}, ---@type table<string, function>
}

--- Submits a request and waits for it.
---@param backend string the backend's name, such as "cpp"
---@param request table the backend's options, such as `source` and `flags`
---@return kiln.Artifact
function kiln.build(backend, request)
  return engine.submit(backend, request):wait()
end

--- Submits a request, waits for it and loads it.
---@param backend string the backend's name, such as "cpp"
---@param request table the backend's options, such as `source` and `functions`
---@return any loaded what the backend makes of the outputs, such as a table of functions
function kiln.load(backend, request)
  return artifacts.load_verified(kiln.build(backend, request))
end

--- Returns a descriptor for a host's event loop. It is readable whenever `kiln.poll` has work.
---@return integer
function kiln.fd()
  return require("kiln.async.polling").fd()
end

--- Lets requests, tasks and callbacks go on as far as they can without waiting.
---@return boolean is_busy whether any of them is unfinished
function kiln.poll()
  return require("kiln.async.polling").poll()
end

--- Says why a request would be a cache miss, and builds nothing.
---@param backend string the backend's name
---@param request table the backend's options
---@return string[] reasons a line for each thing that changed; empty for a cache hit
function kiln.explain(backend, request)
  return require("kiln.engine.dry_run").explain(backend, request)
end

--- Says what a request would stage, run and keep, and builds nothing.
---@param backend string the backend's name
---@param request table the backend's options
---@return kiln.PlanView plan plain data, whose field `text` is for printing
function kiln.plan(backend, request)
  return require("kiln.engine.dry_run").plan(backend, request)
end

--- Returns `compute(sizes)`, from the cache if a stored value's guard holds for these sizes.
---@param key any plain data and artifacts that cover all else that the value depends on
---@param sizes kiln.Sizes named numbers that guards may test
---@param compute fun(sizes: kiln.Sizes): any, kiln.Guard? returns the value, and when it is valid
---@return any value
---@return kiln.MemoReport report whether it was a hit, and the time that it saved
---@overload fun(key: any, compute: fun(): any): any, kiln.MemoReport
function kiln.memo(key, sizes, compute)
  return require "kiln.memo"(key, sizes, compute)
end

--- Implements `kernel:tune`, which docs/reference/tuning.md describes.
---@param kernel kiln.JitKernel
---@param spec kiln.TunedSpec the constants to choose, and how to benchmark them
---@return kiln.JitKernel tuned a kernel that chooses those constants itself
local function tune_kernel(kernel, spec)
  return require("kiln.tune.tuned_kernels").define(kernel, spec)
end

--- Gives kernels their `tune` method. Tuning is built on kernels, so they cannot import it.
local function add_tune_method()
  require("kiln.kernel.jit").methods.tune = tune_kernel
end

--- Defines a kernel that is called as `kernel[grid](...)`, and is specialised to its arguments.
---@param spec kiln.JitSpec the backend, the source and the parameters
---@return kiln.JitKernel
function kiln.jit(spec)
  add_tune_method()
  return require("kiln.kernel.jit").define(spec)
end

--- Defines kernel source with parameters, loops and conditions, for any layout of its arguments.
---@param spec kiln.TemplateSpec the backend, the template's text, and its inputs and outputs
---@return kiln.Template
function kiln.template(spec)
  add_tune_method()
  return require("kiln.kernel.template").define(spec)
end

--- Autotunes: finds the fastest candidate whose results are right.
---@param spec kiln.TuneSpec the candidates, the arguments to run them on, and a reference
---@return kiln.Tuning
function kiln.tune(spec)
  return require("kiln.tune").run(spec)
end

--- Returns a function that autotunes among equivalent candidates when it is first called.
---@param spec kiln.TuneSpec as for kiln.tune
---@return kiln.Multi
function kiln.multi(spec)
  return require("kiln.tune.dispatchers").multi(spec)
end

--- Returns a function that calls whichever choice was tuned for the shapes nearest its arguments'.
---@param choices (kiln.Tuning|kiln.Hinted)[] results of kiln.tune, or functions with their shapes
---@return kiln.Nearest
function kiln.nearest(choices)
  return require("kiln.tune.dispatchers").nearest(choices)
end

--- Manages the stored results of autotuning, with list, export, import, pin, unpin and forget.
---@type kiln.Winners
kiln.winners = setmetatable({}, {
  __index = function(_, name)
    return require("kiln.tune.winners")[name]
  end,
})

local UTIL_MODULES = { "codegen", "ctypes", "floats", "json", "ranges", "signatures" }

--- The helpers that kiln shares with backends. docs/reference/util.md describes them.
---@class kiln.Util
---@field codegen kiln.util.Codegen
---@field ctypes kiln.util.Ctypes
---@field floats kiln.util.Floats
---@field json kiln.util.Json
---@field ranges kiln.util.Ranges
---@field signatures kiln.util.Signatures
kiln.util = {
  check_fields = errors.check_fields,
  find_field_mistake = errors.find_field_mistake,
  sorted_keys = plain.sorted_keys,
  is_object = plain.is_object,
  join = core.join,
  ---@type fun(name: string, content: string): string?, string?
  memory_file = function(name, content)
    return require("kiln.base.memory_files").create(name, content)
  end,
}
setmetatable(kiln.util, {
  __index = function(_, name)
    return plain.contains(UTIL_MODULES, name) and require("kiln.base." .. name) or nil
  end,
})

--- Describes memory as a tensor, without copying it, or allocates a new tensor.
---@param memory ffi.cdata*|kiln.Buffer|kiln.Tensor|string an FFI array or pointer, a buffer or a
---DLPack tensor; or the name of a type, for new memory
---@param layout? kiln.TensorLayout the shape and strides, in place of the memory's own
---@return kiln.Tensor
function kiln.tensor(memory, layout)
  return require("kiln.kernel.tensors").new(memory, layout)
end

--- Returns the type of number that a name means.
---@param name string any usual spelling: "fp32", "float32" and "float" are the same type
---@return kiln.Dtype
function kiln.dtype(name)
  return require("kiln.kernel.dtypes").get(name)
end

--- Runs a program in one of the runner's slots, uncached, and waits for it.
---@param command table its argument list, and options such as stdin, cwd, env and timeout
---@return kiln.Ran
function kiln.run(command)
  return require("kiln.engine.commands").run(command)
end

--- Prepares what requests like this one will need: a worker, or a precompiled header.
---@param backend string the backend's name
---@param request table a request like the ones to come; it is not built
---@return kiln.Future future of whether anything is now ready
function kiln.warm(backend, request)
  return require("kiln.engine.commands").warm(backend, request)
end

--- Makes this process a warm worker, which forks for each step. It does not return.
---@param job fun(...: string): integer?, boolean? takes a step's arguments, and returns its exit
---status and whether its fork is fit for another job
---@param jobs_per_fork? integer how many jobs one fork may do; 1 by default
function kiln.serve(job, jobs_per_fork)
  require "kiln.engine.worker"(job, jobs_per_fork)
end

return kiln
