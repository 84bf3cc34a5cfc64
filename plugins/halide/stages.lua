-- The builds that a pipeline's rests on. Each is an entry of its own, which pipelines share.
local cfamily = require "kiln.plugins.lib.cc"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local M = {}

--- Where this backend's C, C++ and Python files are.
M.folder = kiln.plugin_file "halide/"

--- What Halide's compiler and the tools around it honour. HL_TARGET is not among them.
M.env = {
  "HL_LLVM_ARGS",
  "HL_NUM_PASSES",
  "HL_PERMIT_FAILED_UNROLL",
  "HL_COMPILER_STACK_SIZE",
  "HL_DEBUG_CODEGEN",
  "HL_DEBUG_AUTOSCHEDULE",
}
for _, names in ipairs { python.env, cfamily.env } do
  for _, name in ipairs(names) do
    M.env[#M.env + 1] = name
  end
end

local texts = {} ---@type table<string, string>

--- The text of one of those files.
---@param name string
---@return string
function M.text(name)
  texts[name] = texts[name] or kiln.files.read(M.folder .. name)
  return texts[name]
end

--- Submits a stage on a request's behalf. It gets the variables that the pipeline's own steps do,
--- so that they can share a worker.
---@param request kiln.Request
---@param backend string
---@param stage table a request, whose `env` is as a plan's
---@return kiln.Future
function M.submit(request, backend, stage)
  local env = { unpack(M.env) }
  for _, given in ipairs { stage.env or {}, request.env or {} } do
    for key, value in pairs(given) do
      env[type(key) == "number" and #env + 1 or key] = value
    end
  end
  stage.env, stage.timeout, stage.priority = env, request.timeout, request.priority
  return kiln.submit(backend, stage)
end

return M
