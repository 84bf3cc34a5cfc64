-- What the Python package asks of Lua. _bridge.py calls these verbs.
--
-- Python holds a Lua object as a job, so one arrives as a future. To give objects to Python, a verb
-- answers with marks in their places, and Python then has `take` make a job of each.
local kiln = require "kiln"

local artifacts = require "kiln.engine.artifacts"
local config = require "kiln.base.config"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local launches = require "kiln.front.python.launches"
local outlines = require "kiln.front.python.descriptors"
local plain = require "kiln.base.plain"

local VERBS = {}

function VERBS.run(text, ...)
  local script, reason = load(text, "=script", "t")
  return (script or kiln.fail("script", "%s", reason))(...)
end

function VERBS.call(subject, ...)
  return subject(...)
end

function VERBS.call_method(subject, name, ...)
  return subject[name](subject, ...)
end

--- True for a method; or else a list of the field, if there is one.
function VERBS.get(subject, name)
  local ok, value = pcall(function()
    return subject[name]
  end)
  return ok and (type(value) == "function" or { value })
end

function VERBS.path(artifact, output)
  return artifact:file(output).path
end

function VERBS.warm_for(backend, request)
  kiln.warm(backend, request)
end

function VERBS.configure(settings)
  config.assign_all(settings, "the engine's settings")
end

function VERBS.show(value)
  local what = type(value) == "table" and rawget(getmetatable(value) or {}, "what")
  return what and "kiln " .. what or tostring(value)
end

VERBS.address, VERBS.device, VERBS.explain = kiln.address, kiln.device.open, kiln.explain
VERBS.jit, VERBS.stats, VERBS.load_verified = kiln.jit, kiln.stats, artifacts.load_verified

for name, verb in pairs(launches) do
  VERBS[name] = verb
end

--- Puts each job's result in its place.
---@param value any
---@return any
local function resolve(value)
  if type(value) ~= "table" then return value end
  if futures.is_future(value) then return (value:wait()) end
  for key, item in pairs(plain.is_object(value) and {} or value) do
    value[key] = resolve(item)
  end
  return value
end

---@param verb function
---@return function
local function exported(verb)
  return function(...)
    local objects = {}
    local value = outlines.mark((verb(unpack(resolve { ... }, 1, select("#", ...)))), objects)
    if type(value) ~= "table" then return value end
    return {
      value = value,
      objects = function()
        return objects
      end,
    }
  end
end

local exports, warnings, has_warnings = {}, {}, ffi.new "bool[1]"
for name, verb in pairs(VERBS) do
  exports[name] = exported(verb)
end

exports.has_warnings = has_warnings

function exports.take(call, index)
  return call:wait().objects()[index]
end

function exports.take_warnings()
  local taken = warnings
  warnings, has_warnings[0] = {}, false
  return taken
end

---@param python string the default for its setting
---@param settings table
---@return table
return function(python, settings)
  kiln.on("warning", function(warning)
    warnings[#warnings + 1], has_warnings[0] = warning.message, true
  end)
  local setting = plain.copy(require("kiln.base.config.builtin").python)
  setting.default = python
  config.declare { python = setting }
  VERBS.configure(settings)
  return exports
end
