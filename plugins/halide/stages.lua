-- Submits the stages that come before a pipeline, such as its generator and its runtime. Each stage
-- is a request to another backend, so it is cached separately and many pipelines can share it.
local cfamily = require "kiln.plugins.lib.cc"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local M = {}

--- The folder of this backend's C, C++ and Python files.
M.folder = kiln.plugin_file "halide/"

--- The environment variables that every stage gets. HL_TARGET is left out, because only the request
--- chooses the target.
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

--- Returns the text of a file in this backend's folder.
---@param name string
---@return string
function M.text(name)
  texts[name] = texts[name] or kiln.files.read(M.folder .. name)
  return texts[name]
end

--- Submits a stage. It gets the same variables as the pipeline's own steps, so that the two can
--- share a worker.
---@param request kiln.Request the pipeline's request
---@param backend string the backend that builds the stage
---@param stage table the stage's request, whose `env` has the form of a plan's
---@return kiln.Future future of the stage's artifact
function M.submit(request, backend, stage)
  local env = { unpack(M.env) }
  for _, given in ipairs { stage.env or {}, request.env or {} } do
    for key, value in pairs(given) do
      if type(key) == "number" then
        table.insert(env, value)
      else
        env[key] = value
      end
    end
  end
  stage.env = env
  stage.timeout = request.timeout
  stage.priority = request.priority
  return kiln.submit(backend, stage)
end

return M
