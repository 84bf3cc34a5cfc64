-- The host's environment. Work keeps the one that it was asked for in, however long it waits, and
-- never reads the process's, which another thread may be changing.
local core = require "kiln.base.core"
local scopes = require "kiln.base.scopes"

local M = {}

---@class kiln.Variables
---@field text string as from core.environment
---@field values table<string, string>

local read_newest = core.environment

--- Gives the work that starts from now on libkiln's newest copy.
function M.refresh()
  local text, values = read_newest(), {}
  for name, value in text:gmatch "([^=%z]*)=(%Z*)" do
    values[name] = values[name] or value
  end
  scopes.set_outermost { variables = { text = text, values = values } }
end

function M.install()
  M.refresh()
  rawset(core, "environment", function()
    return scopes.current().variables.text
  end)
  rawset(os, "getenv", function(name)
    return scopes.current().variables.values[name]
  end)
end

return M
