-- Builds the command line of Halide's generator driver from a request. Both C++ and Python
-- generators take this command line. Halide 14 passes options to autoschedulers differently from
-- later versions, so a request's options are translated for it.
local installs = require "kiln.plugins.halide.installs"
local kiln = require "kiln"

local M = {}

--- Maps each choice of the option `emit` to the file that Halide writes for it.
M.EMITTED = {
  schedule = "pipeline.schedule.h",
  stmt = "pipeline.stmt",
  assembly = "pipeline.s",
  c_header = "pipeline.h",
  object = "pipeline.o",
}

-- kiln sets these parameters itself.
local RESERVED = { target = true, autoscheduler = true, auto_schedule = true }

-- Halide 14 takes these three options as `machine_params`. The values are its defaults.
local MACHINE_IN_14 = { parallelism = "16", last_level_cache_size = "16777216", balance = "40" }
-- It takes the other options, which are all for Adams2019, as environment variables.
local VARIABLES_IN_14 = {
  beam_size = "HL_BEAM_SIZE",
  random_dropout = "HL_RANDOM_DROPOUT",
  random_dropout_seed = "HL_SEED",
  weights_path = "HL_WEIGHTS_DIR",
  disable_subtiling = "HL_NO_SUBTILING",
  disable_memoized_features = "HL_DISABLE_MEMOIZED_FEATURES",
  disable_memoized_blocks = "HL_DISABLE_MEMOIZED_BLOCKS",
  memory_limit = "HL_AUTOSCHEDULE_MEMORY_LIMIT",
}

--- Returns a value as text, with all its digits, or nil if Halide takes no such value.
---@param value any
---@return string?
local function to_text(value)
  if type(value) == "string" or type(value) == "boolean" then return tostring(value) end
  if kiln.util.ranges.is_int64(value) then return tostring(value):match "^%-?%d+" end
  local is_finite = type(value) == "number" and math.abs(value) < math.huge
  if not is_finite then return nil end
  if value == 0 and 1 / value < 0 then return "-0.0" end
  return (value % 1 == 0 and "%.0f" or "%.17g"):format(value)
end

--- Returns the text of one item in a request's table, or raises a usage error.
---@param option string the table's name in the request
---@param name any
---@param value any
---@return string
local function checked_text(option, name, value)
  if type(name) ~= "string" or not name:find "^[%a_][%w_.]*$" or RESERVED[name] then
    kiln.fail("usage", "halide: '%s' cannot have the key '%s'", option, name)
  end
  local format = "halide: %s.%s must be a string, a finite number or a boolean"
  return to_text(value) or kiln.fail("usage", format, option, name)
end

--- Calls `write` for each item in a request's table. The results are sorted, as they go into a key.
---@param request kiln.Request
---@param option string the table's name in the request
---@param write fun(name: string, text: string, value: any): string?
---@return string[]
local function map_option(request, option, write)
  local words = {}
  for name, value in pairs(request[option] or {}) do
    local word = write(name, checked_text(option, name, value), value)
    if word then table.insert(words, word) end
  end
  table.sort(words)
  return words
end

--- Returns a C++ generator's parameters, as NAME=VALUE.
---@param request kiln.Request
---@return string[]
function M.params(request)
  return map_option(request, "params", function(name, text)
    if not text:find "^[^=]+$" then
      kiln.fail("usage", "halide: params.%s is empty or holds '=', which Halide refuses", name)
    end
    return name .. "=" .. text
  end)
end

--- JSON's own way of writing numbers would give other keys, and it has none for 64-bit integers.
---@param value any
---@return string?
local function json_number(value)
  if type(value) ~= "number" and type(value) ~= "cdata" then return nil end
  return to_text(value)
end

--- Returns a Python generator's parameters as a JSON object, which preserves their types.
---@param request kiln.Request
---@return string
function M.params_as_json(request)
  local json = kiln.util.json
  local params = json.object {}
  for name, value in pairs(request.params or {}) do
    checked_text("params", name, value)
    params[name] = value
  end
  return json.encode(params, { format = json_number, keep_bytes = true })
end

--- The path is checked here, because Halide would go on with random weights if it did not exist.
---@param request kiln.Request
---@param path string
---@return string
local function weights_path(request, path)
  path = kiln.files.absolute(path, request.cwd)
  if not kiln.files.kind(path) then kiln.fail("usage", "halide: %s does not exist", path) end
  return path
end

---@param request kiln.Request
---@param write fun(name: string, text: string): string?
---@return string[]
local function map_autoscheduler_options(request, write)
  return map_option(request, "autoscheduler_options", function(name, text, value)
    if type(value) == "boolean" then text = value and "1" or "0" end
    if name == "weights_path" then text = weights_path(request, text) end
    return write(name, text)
  end)
end

---@param request kiln.Request
---@return table words
---@return table<string, string> variables
local function autoscheduling_in_14(request)
  local machine = setmetatable({}, { __index = MACHINE_IN_14 })
  local variables = {}
  map_autoscheduler_options(request, function(name, text)
    if MACHINE_IN_14[name] then
      machine[name] = text
    elseif VARIABLES_IN_14[name] and request.autoscheduler == "Adams2019" then
      variables[VARIABLES_IN_14[name]] = text
    else
      kiln.fail("usage", "halide: %s has no option '%s' in Halide 14", request.autoscheduler, name)
    end
  end)
  local numbers = { machine.parallelism, machine.last_level_cache_size, machine.balance }
  local params = "machine_params=" .. table.concat(numbers, ",")
  return { "-s", request.autoscheduler, "auto_schedule=true", params }, variables
end

---@param request kiln.Request
---@param target kiln.HalideTarget
---@return table words
---@return table<string, string> variables
local function autoscheduling(request, target)
  if target.is_14 then return autoscheduling_in_14(request) end
  local options = map_autoscheduler_options(request, function(name, text)
    return ("autoscheduler.%s=%s"):format(name, text)
  end)
  return { "autoscheduler=" .. request.autoscheduler, options }, {}
end

--- Returns the command line that makes a pipeline, without the generator's name and parameters. The
--- flags come before any NAME=VALUE, which halide_worker.py relies on.
---@param request kiln.Request
---@param target kiln.HalideTarget
---@return table words as nested lists
---@return table<string, string> variables that the step needs
function M.generate(request, target)
  local kinds = table.concat({ "object", unpack(request.emit or {}) }, ",")
  local words = { "-f", "pipeline", "-o", ".", "-t", "0", "-e", kinds }
  if not request.autoscheduler then
    if request.autoscheduler_options then
      kiln.fail("usage", "halide: 'autoscheduler_options' needs an 'autoscheduler'")
    end
    return { words, "target=" .. target.pipeline }, {}
  end
  local plugin = installs.plugin(target.library, request.autoscheduler)
  local choice, variables = autoscheduling(request, target)
  return { words, "-p", plugin, choice, "target=" .. target.pipeline }, variables
end

return M
