-- Caches any plan as given. A staged file may also be an artifact, or a future of one.
local kiln = require "kiln"

---@param content any
---@return string|kiln.File
local function staged(content)
  if type(content) == "table" and content.wait then content = content:wait() end
  return type(content) == "table" and content.outcome and content:file() or content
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
    elsewhere = { type = "table", doc = "for steps that hand their work to other machines" },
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
    local files, ok, steps = {}, pcall(kiln.steps, request.steps)
    if not ok then kiln.fail("usage", "command: %s", steps) end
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
      elsewhere = request.elsewhere,
    }
  end,
}
