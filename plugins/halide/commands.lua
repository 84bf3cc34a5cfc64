-- The command line of Halide's generator driver.
local ffi = require "ffi"
local installs = require "kiln.plugins.halide.installs"
local json = require "dkjson"
local kiln = require "kiln"

local M = {}

--- What can be kept beside the library, and the file that each is.
M.EMITTED = {
  schedule = "pipeline.schedule.h",
  stmt = "pipeline.stmt",
  assembly = "pipeline.s",
  c_header = "pipeline.h",
  object = "pipeline.o",
}

local RESERVED = { target = true, autoscheduler = true, auto_schedule = true }

-- Halide 14 takes autoschedulers' options as variables, but for these three.
local MACHINE_IN_14 = { parallelism = "16", last_level_cache_size = "16777216", balance = "40" }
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

--- A value with all its digits; nil if it is not one that Halide takes.
---@param value any
---@return string?
local function spelt(value)
  if type(value) == "string" or type(value) == "boolean" then return tostring(value) end
  if ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then
    return (tostring(value):gsub("%a", ""))
  end
  if type(value) ~= "number" or value - value ~= 0 then return nil end
  if value == 0 and 1 / value < 0 then return "-0.0" end
  return (value % 1 == 0 and "%.0f" or "%.17g"):format(value)
end

--- What `write` makes of each name and value in one of a request's tables, in order.
---@param request kiln.Request
---@param option string
---@param write fun(name: string, text: string, value: any): string?
---@return string[]
local function each_in(request, option, write)
  local words = {}
  for name, value in pairs(request[option] or {}) do
    if type(name) ~= "string" or not name:find "^[%a_][%w_.]*$" or RESERVED[name] then
      kiln.fail("usage", "halide: '%s' cannot have the key '%s'", option, name)
    end
    local format = "halide: %s.%s must be a string, a finite number or a boolean"
    words[#words + 1] = write(name, spelt(value) or kiln.fail("usage", format, option, name), value)
  end
  table.sort(words)
  return words
end

--- A C++ generator's parameters, as NAME=VALUE.
---@param request kiln.Request
---@return string[]
function M.params(request)
  return each_in(request, "params", function(name, text)
    if not text:find "^[^=]+$" then
      kiln.fail("usage", "halide: params.%s is empty or holds '=', which Halide refuses", name)
    end
    return name .. "=" .. text
  end)
end

--- The same, with their types.
---@param request kiln.Request
---@return string
function M.params_as_json(request)
  local members = each_in(request, "params", function(name, text, value)
    return ('"%s":%s'):format(name, type(value) == "string" and json.quotestring(text) or text)
  end)
  return "{" .. table.concat(members, ",") .. "}"
end

--- If they were missing, Halide would go on with random ones.
---@param request kiln.Request
---@param path string
---@return string
local function weights(request, path)
  path = kiln.files.absolute(path, request.cwd)
  return kiln.files.kind(path) and path or kiln.fail("usage", "halide: %s does not exist", path)
end

---@param request kiln.Request
---@param write fun(name: string, text: string): string?
---@return string[]
local function each_autoscheduler_option(request, write)
  return each_in(request, "autoscheduler_options", function(name, text, value)
    if type(value) == "boolean" then text = value and "1" or "0" end
    return write(name, name == "weights_path" and weights(request, text) or text)
  end)
end

---@param request kiln.Request
---@return table words
---@return table<string, string> variables
local function autoscheduling_in_14(request)
  local machine, variables = setmetatable({}, { __index = MACHINE_IN_14 }), {}
  each_autoscheduler_option(request, function(name, text)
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
  local options = each_autoscheduler_option(request, function(name, text)
    return ("autoscheduler.%s=%s"):format(name, text)
  end)
  return { "autoscheduler=" .. request.autoscheduler, options }, {}
end

--- All but the generator's name and parameters. The flags come first.
---@param request kiln.Request
---@param target kiln.HalideTarget
---@return table words
---@return table<string, string> variables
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
