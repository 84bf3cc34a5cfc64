-- The `command` backend caches any commands: its request is a plan, with files to stage, steps to
-- run and outputs to keep. A staged file may be the result of another build, so that requests can
-- form a pipeline.
local kiln = require "kiln"

--- Turns an entry of `files` into what a plan can stage, and waits for it if it is a future.
---@param content any text, an artifact's file, an artifact, or a future of an artifact
---@return string|kiln.File
local function staged(content)
  if type(content) == "table" and content.wait then content = content:wait() end
  if type(content) == "table" and content.outcome then return content:file() end
  return content
end

return {
  name = "command",
  options = {
    files = { type = "table", default = {}, doc = "what to stage: names and contents" },
    steps = { type = "table", required = true, doc = "argument lists to run" },
    outputs = { type = "items", required = true, doc = "the files or folders to keep" },
    inputs = { type = "paths", doc = "files and folders that matter even if no step uses them" },
    search = { type = "paths", doc = "folders where a file could shadow one in a depfile" },
    worker = { type = "items", doc = "a warm worker, for the steps marked warm" },
    check = { type = "table", doc = "steps that validate a result where steps are not traced" },
    elsewhere = { type = "table", doc = "for steps that hand their work to other machines" },
    caches = { type = "table", doc = "folders that the tools keep from build to build, by name" },
    noise = { type = "paths", doc = "paths that the tools use, and that do not affect the result" },
    side_outputs = { type = "boolean", doc = "whether to work as if in the caller's folder" },
  },
  examples = {
    good = {
      files = { text = "b\na\n" },
      steps = { { "sort", "text", stdout = "sorted" } },
      outputs = { "sorted" },
      inputs = { "/bin/sh" },
    },
    bad = { steps = { { "sort", "nothing", stdout = "sorted" } }, outputs = { "sorted" } },
  },
  plan = function(request)
    local ok, steps = pcall(kiln.steps, request.steps)
    if not ok then kiln.fail("usage", "command: %s", steps) end
    local files = {}
    for name, content in pairs(request.files) do
      files[name] = staged(content)
    end
    return {
      files = files,
      steps = steps,
      outputs = request.outputs,
      inputs = request.inputs,
      search = request.search,
      worker = request.worker,
      check = request.check and function()
        return request.check
      end,
      elsewhere = request.elsewhere,
      side_outputs = request.side_outputs or nil,
      caches = request.caches,
      noise = request.noise,
    }
  end,
}
