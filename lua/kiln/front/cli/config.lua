-- kiln config: shows each setting's value and where that value came from. It loads every backend
-- first, so that their settings are shown too. Secrets are hidden.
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
  command:argument("name", "Show only this setting, and what it means."):args "?"
  report.declare(command)
end

---@param setting table
---@return string
local function line_of(setting)
  local value = setting.type == "size" and report.size(setting.value) or file.literal(setting.value)
  return ("%-16s %-32s %s"):format(setting.name, value, setting.source)
end

--- Returns what may be shown of a secret setting. For the remote, that is its URL less any login.
---@param setting table
---@return string
local function redact(setting)
  if setting.name == "remote" and setting.value:find "^%a%w*://" then
    return require("kiln.remote.addresses").parse(setting.value).label
  end
  return "(hidden)"
end

---@param arguments table
function M.run(arguments)
  for name in pairs(backends.names()) do
    local ok, failure = pcall(backends.get, name)
    if not ok then events.warn("%s", failure) end
  end
  local settings = config.values.describe()
  local by_name, lines = {}, {}
  for i, setting in ipairs(settings) do
    if setting.is_secret and setting.value then setting.value = redact(setting) end
    by_name[setting.name] = setting
    lines[i] = line_of(setting)
  end
  for _, complaint in ipairs(config.misspelt_variables()) do
    events.warn("%s", complaint)
  end
  if not arguments.name then return report.print(arguments, settings, lines) end
  local named = by_name[arguments.name]
  if not named then errors.unknown("kiln has no setting", arguments.name, by_name) end
  local meaning = ("  %s, %s: %s"):format(named.type, named.variable, named.doc or "")
  report.print(arguments, named, { line_of(named), meaning })
end

return M
