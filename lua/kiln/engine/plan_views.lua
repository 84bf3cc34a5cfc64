-- Turns a job into the plain data and the text that kiln.plan returns.
local core = require "kiln.base.core"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"
local shell = require "kiln.engine.shell"

local M = {}

--- What a request would do. docs/reference/lua.md describes the fields.
---@class kiln.PlanView
---@field backend string
---@field name? string
---@field key string
---@field cached boolean
---@field reasons string[]
---@field stage_of? string
---@field files table<string, string>
---@field artifacts table<string, string>
---@field env string[]
---@field steps string[][]
---@field commands string[]
---@field outputs string[]
---@field inputs string[]
---@field text string

-- A view has these fields of a plan under names of its own. The text shows any other as it is.
local VIEWED =
  { files = true, steps = true, outputs = true, env = true, inputs = true, worker = true }

---@param view kiln.PlanView
---@return string[]
local function file_lines(view)
  local lines = {}
  for _, name in ipairs(plain.sorted_keys(view.files)) do
    table.insert(lines, ("%s (%d bytes)"):format(name, #view.files[name]))
  end
  for _, name in ipairs(plain.sorted_keys(view.artifacts)) do
    table.insert(lines, ("%s (an artifact's output, %.12s)"):format(name, view.artifacts[name]))
  end
  return lines
end

---@param value any
---@return string?
local function name_function(value)
  return type(value) == "function" and "function" or nil
end

--- Describes the rest of a plan. Its functions are called only on a miss, so they are just named.
---@param plan kiln.Plan
---@return string[]
local function other_lines(plan)
  local lines, functions = {}, {}
  for _, field in ipairs(plain.sorted_keys(plan)) do
    local value = plan[field]
    if type(value) == "function" then
      table.insert(functions, field)
    elseif value and not VIEWED[field] then
      table.insert(lines, field .. " = " .. json.encode(value, { format = name_function }))
    end
  end
  if functions[1] then table.insert(lines, "on a miss: " .. table.concat(functions, ", ")) end
  return lines
end

---@param view kiln.PlanView
---@param plan kiln.Plan
---@return string
local function text_of(view, plan)
  local subject = view.name and ("%s '%s'"):format(view.backend, view.name) or view.backend
  local lines =
    { ("%s, key %s, would %s"):format(subject, view.key, view.cached and "hit" or "miss") }
  local function add(label, items)
    for i, item in ipairs(items) do
      table.insert(lines, ("  %-8s %s"):format(i == 1 and label or "", item))
    end
  end
  if view.stage_of then
    add("stage", {
      ("%s's plan waits for this request, and can be seen once it is built"):format(view.stage_of),
    })
  end
  add("because", view.reasons)
  add("files", file_lines(view))
  add("inputs", view.inputs)
  add("env", view.env)
  add("steps", view.commands)
  add("outputs", view.outputs)
  add("also", other_lines(plan))
  return table.concat(lines, "\n")
end

--- Describes a job.
---@param job kiln.Job one that has not been sent to the runner
---@param reasons string[] why it would miss; empty for a hit
---@param stage_of? string the backend whose plan made the job's request, and waits for it
---@return kiln.PlanView
function M.of(job, reasons, stage_of)
  local _, _, outputs, _, inputs = unpack(core.decode(job.encoded))
  local view = {
    backend = job.backend.name,
    name = job.request.name,
    key = core.hex(job.key),
    cached = not reasons[1],
    reasons = reasons,
    stage_of = stage_of,
    files = {},
    artifacts = {},
    env = shell.variables(job.environment),
    steps = {},
    commands = shell.commands(job.steps.list, job.worker),
    outputs = outputs,
    inputs = inputs,
    text = "",
  }
  for _, file in ipairs(job.files) do
    local name, text, digest = unpack(file)
    if digest then
      view.artifacts[name] = core.hex(digest)
    else
      view.files[name] = text
    end
  end
  for i, step in ipairs(job.steps.list) do
    view.steps[i] = plain.copy(step.argv)
  end
  view.text = text_of(view, job.plan)
  return view
end

return M
