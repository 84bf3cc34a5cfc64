-- Draws a progress bar on standard error during a long wait, if that is a terminal. The bar counts
-- the jobs that the runner has been given, and names the oldest that are unfinished. It is erased
-- when the wait ends, because the program may then print.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local loop = require "kiln.async.loop"

local M = {}

local REDRAW_SECONDS = 0.1
local DELAY_TICKS = 3 -- Work that is waited for during fewer redraws shows no bar.
local BAR_WIDTH = 20
local LINE_WIDTH = 70 -- A line that wraps cannot be erased.
local STDERR = 2
local CLEAR_LINE = "\r\27[K"

local function never()
  return false
end

--- Turns the bar off for good, in a host that would be harmed by one.
function M.disable()
  M.display.is_watched = never
end

--- Where a bar is drawn. A host that has a screen of its own replaces this.
---@class kiln.ProgressDisplay
---@field is_watched fun(): boolean whether a person would see a bar
---@field draw fun(text: string) replaces the bar's text; an empty text erases the bar
---@field host_waits? boolean whether the host waits by itself, and shows the text only meanwhile
M.display = {
  is_watched = function()
    return core.is_terminal(STDERR) and os.getenv "TERM" ~= "dumb"
  end,
  draw = function(text)
    io.stderr:write(CLEAR_LINE, text)
  end,
}

local labels = {} ---@type table<integer, string> of the unfinished jobs, by their numbers
local oldest = 1 -- No job with a lower number is unfinished.
local done, total = 0, 0
local own_count ---@type (fun(): integer, integer)? replaces the count of jobs
local waits = 0 -- This many blocking waits are in progress, one inside another.
local ticks = 0
local has_drawn = false
local cancel_timer ---@type fun()?

--- Erases the bar, so that a line can be printed. The bar returns at its next redraw.
function M.erase()
  if has_drawn then M.display.draw "" end
  has_drawn = false
end

--- Lists the oldest unfinished jobs.
---@param room integer how many bytes the list may take
---@return string
local function list_jobs(room)
  local text = ""
  for number = oldest, total do
    local label = labels[number]
    if label then text = text .. (text == "" and " " or ", ") .. label end
    if #text > room then
      local whole_characters = text:sub(1, room - 3):gsub("[\192-\255][\128-\191]*$", "")
      text = whole_characters .. "..."
      break
    end
  end
  return (text:gsub("%c", " "))
end

local function draw()
  local finished, all = done, total
  if own_count then
    finished, all = own_count()
  end
  local filled = math.floor(BAR_WIDTH * math.min(finished / math.max(all, 1), 1))
  local bar = ("#"):rep(filled) .. ("."):rep(BAR_WIDTH - filled)
  local line = ("kiln [%s] %d/%d"):format(bar, finished, all)
  M.display.draw(line .. list_jobs(LINE_WIDTH - #line))
  has_drawn = true
end

local function tick()
  cancel_timer = loop.after(REDRAW_SECONDS, tick, true)
  if waits == 0 and not M.display.host_waits then return end
  ticks = ticks + 1
  if ticks >= DELAY_TICKS then draw() end
end

--- Starts the redrawing, unless nobody would see a bar.
---@return boolean is_wanted
local function start()
  if not (config.values.progress and M.display.is_watched()) then return false end
  cancel_timer = cancel_timer or loop.after(REDRAW_SECONDS, tick, true)
  return true
end

--- Forgets the counts if no work is left. During a wait, a pipeline's next stage may yet add some.
local function stop_if_idle()
  if done < total or own_count or waits > 0 or not cancel_timer then return end
  cancel_timer()
  cancel_timer = nil
  M.erase()
  oldest = 1
  done, total = 0, 0
  ticks = 0
end

--- Adds a job to the bar.
---@param label string what the bar calls the job
---@return kiln.Subscriber? subscriber to be notified when the job ends; nil if there is no bar
function M.add(label)
  if not start() then return nil end
  total = total + 1
  local number = total
  labels[number] = label
  local function notify()
    labels[number] = nil
    done = done + 1
    while oldest <= total and not labels[oldest] do
      oldest = oldest + 1
    end
    stop_if_idle()
  end
  return { notify = notify }
end

--- Makes the bar count something other than jobs, unless it does already.
---@param count fun(): integer, integer returns how many things are done, and out of how many
---@return fun()? stop
function M.count(count)
  if own_count or not start() then return nil end
  own_count = count
  return function()
    own_count = nil
    stop_if_idle()
  end
end

---@param ok boolean
---@return any ...
local function end_wait(ok, ...)
  waits = waits - 1
  if cancel_timer and waits == 0 then
    M.erase()
    stop_if_idle()
  end
  if not ok then error(..., 0) end
  return ...
end

--- Calls a function that blocks the program. The bar is shown only during such a call.
---@param wait function
---@return any ... what `wait(...)` returns
function M.during(wait, ...)
  waits = waits + 1
  return end_wait(pcall(wait, ...))
end

return M
