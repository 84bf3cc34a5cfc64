-- Implements the setting `trace`: writes the engine's events to a file in Chrome's Trace Event
-- Format, which Perfetto shows as a timeline. A compile is a slice in a lane of its own, and any
-- other event is an instant in the host's lane. Each event overwrites the file's closing brackets
-- and writes them again, so the file is always valid JSON and a crash loses nothing.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local events = require "kiln.base.events"
local json = require "kiln.base.json"

local CLOSING = "\n]}\n"
local HOST_LANE = 0 -- The format calls a lane a thread.
local METADATA, SLICE, INSTANT = "M", "X", "i" -- The format's types of event.

---@class kiln.Trace
---@field file file*? nil if the file could not be opened
---@field lanes number[] when each lane's last compile ended
---@field pid integer

local traces = {} ---@type table<string, kiln.Trace> by path

---@param trace kiln.Trace
---@param event table
local function append(trace, event)
  event.pid = trace.pid
  trace.file:seek("end", -#CLOSING)
  trace.file:write(",\n", json.encode(event), CLOSING)
  trace.file:flush()
end

---@param trace kiln.Trace
---@param lane integer
---@param name string
local function name_lane(trace, lane, name)
  append(trace, { ph = METADATA, name = "thread_name", tid = lane, args = { name = name } })
end

---@param path string
---@param pid integer
---@return kiln.Trace
local function start(path, pid)
  local file, reason = io.open(path, "wb")
  local trace = { file = file, lanes = {}, pid = pid }
  if not file then
    events.warn("cannot write the trace: %s", reason)
    return trace
  end
  local first =
    { ph = METADATA, name = "process_name", pid = pid, tid = HOST_LANE, args = { name = "kiln" } }
  file:write('{"traceEvents":[\n', json.encode(first), CLOSING)
  name_lane(trace, HOST_LANE, "host")
  return trace
end

--- Reserves the first lane that is free for a span of time. Slices in one lane must not overlap.
---@param trace kiln.Trace
---@param from number
---@param to number
---@return integer
local function reserve_lane(trace, from, to)
  local lane = 1
  while trace.lanes[lane] and trace.lanes[lane] > from do
    lane = lane + 1
  end
  if not trace.lanes[lane] then name_lane(trace, lane, "compiles " .. lane) end
  trace.lanes[lane] = to
  return lane
end

---@param seconds number
---@return integer
local function microseconds(seconds)
  return math.floor(seconds * 1e6)
end

--- Writes one of the engine's events, if the setting `trace` names a file.
---@param event string
---@param details table
local function record(event, details)
  local pid = core.pid()
  local path = config.values.trace and config.values.trace:gsub("%%p", pid)
  if not path then return end
  traces[path] = traces[path] or start(path, pid)
  local trace = traces[path]
  if not trace.file then return end
  local name = details.name or details.backend
  local item = {
    cat = event,
    args = { key = details.key, backend = details.backend, outcome = details.outcome },
  }
  if details.outcome == "compiled" and event ~= "load" and details.finished then
    local began = details.finished - details.seconds
    item.ph = SLICE
    item.name = name
    item.ts = microseconds(began)
    item.dur = microseconds(details.seconds)
    item.tid = reserve_lane(trace, began, details.finished)
  else
    item.ph = INSTANT
    item.name = event .. " " .. (name or details.outcome)
    item.ts = microseconds(core.now())
    item.tid = HOST_LANE
  end
  append(trace, item)
end

for _, event in ipairs { "hit", "miss", "compile", "failure", "load", "memo" } do
  events.on(event, function(details)
    record(event, details)
  end)
end
