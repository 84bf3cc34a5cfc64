-- kiln config: each setting, its value, and where that came from.
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local file = require "kiln.base.config.file"
local report = require "kiln.front.cli.report"

local M = {}

---@param command table
function M.declare(command)
  command:description "Show each setting's value, and where it came from."
  command:argument("name", "Show only this one, and what it means."):args "?"
  report.declare(command)
end

---@param setting table
---@return string
local function line_of(setting)
  local value = setting.type == "size" and report.size(setting.value) or file.literal(setting.value)
  return ("%-16s %-32s %s"):format(setting.name, value, setting.source)
end

---@param arguments table
function M.run(arguments)
  for name in pairs(backends.names()) do
    local ok, failure = pcall(backends.get, name)
    if not ok then events.warn("%s", failure) end
  end
  local settings, by_name, lines = config.values.describe(), {}, {}
  for i, setting in ipairs(settings) do
    if setting.is_secret and setting.value then
      local is_url = setting.name == "remote" and setting.value:find "^%a%w*://"
      setting.value = is_url and require("kiln.remote.addresses").parse(setting.value).label
        or "(hidden)"
    end
    by_name[setting.name], lines[i] = setting, line_of(setting)
  end
  for _, complaint in ipairs(config.misspelt_variables()) do
    events.warn("%s", complaint)
  end
  if not arguments.name then return report.print(arguments, settings, lines) end
  local one = by_name[arguments.name]
    or errors.unknown("kiln has no setting", arguments.name, by_name)
  report.print(
    arguments,
    one,
    { line_of(one), ("  %s, %s: %s"):format(one.type, one.variable, one.doc or "") }
  )
end

return M
