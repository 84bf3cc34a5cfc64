-- A bar on standard error, for a long wait on a terminal.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local loop = require "kiln.async.loop"

local M = {}

local DELAY, INTERVAL, WIDTH, STDERR = 0.3, 0.1, 30, 2
local CLEAR_LINE = "\r\27[K"

local is_showing = false

--- Shows how much is done until the function returned is called. Does nothing if there
--- is no terminal, or a bar already.
---@param count fun(): integer, integer how many are done, and of how many
---@return fun()?
function M.start(count)
  if is_showing or not core.is_terminal(STDERR) or os.getenv "TERM" == "dumb" then return nil end
  if not config.values.progress then return nil end
  local call_off, has_drawn
  local function draw()
    local done, total = count()
    local filled = math.floor(WIDTH * done / total)
    local bar = ("#"):rep(filled) .. ("."):rep(WIDTH - filled)
    io.stderr:write(CLEAR_LINE, ("kiln [%s] %d/%d"):format(bar, done, total))
    call_off, has_drawn = loop.after(INTERVAL, draw, true), true
  end
  is_showing, call_off = true, loop.after(DELAY, draw, true)
  return function()
    call_off()
    is_showing = false
    if has_drawn then io.stderr:write(CLEAR_LINE) end
  end
end

return M
