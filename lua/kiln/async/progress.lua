-- Draws a progress bar on standard error during a long wait, if that is a terminal.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local loop = require "kiln.async.loop"

local M = {}

local DELAY_SECONDS = 0.3 -- A shorter wait shows no bar.
local REDRAW_SECONDS = 0.1
local WIDTH = 30
local STDERR = 2
local CLEAR_LINE = "\r\27[K"

local is_showing = false

--- Where a bar is drawn. A host that has a screen of its own replaces this.
---@class kiln.ProgressDisplay
---@field is_watched fun(): boolean whether a person would see a bar
---@field draw fun(text: string) replaces the bar's text; an empty text erases the bar
M.display = {
  is_watched = function()
    return core.is_terminal(STDERR) and os.getenv "TERM" ~= "dumb"
  end,
  draw = function(text)
    io.stderr:write(CLEAR_LINE, text)
  end,
}

--- Starts a progress bar, unless there is no terminal, the setting is off or a bar is showing.
---@param count fun(): integer, integer returns how many things are done, and out of how many
---@return fun()? stop erases the bar
function M.start(count)
  if is_showing or not M.display.is_watched() then return nil end
  if not config.values.progress then return nil end
  local cancel_timer
  local has_drawn = false
  local function draw()
    local done, total = count()
    local filled = math.floor(WIDTH * done / total)
    local bar = ("#"):rep(filled) .. ("."):rep(WIDTH - filled)
    M.display.draw(("kiln [%s] %d/%d"):format(bar, done, total))
    has_drawn = true
    cancel_timer = loop.after(REDRAW_SECONDS, draw, true)
  end
  is_showing = true
  cancel_timer = loop.after(DELAY_SECONDS, draw, true)
  return function()
    cancel_timer()
    is_showing = false
    if has_drawn then M.display.draw "" end
  end
end

return M
