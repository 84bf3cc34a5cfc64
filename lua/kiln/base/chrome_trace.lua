-- Implements the setting `trace`: writes the engine's events to a file in Chrome's Trace Event
-- Format, which Perfetto shows as a timeline. A compile is a slice in a lane of its own, and any
-- other event is an instant in the host's lane. An arrow leads to each request from those whose
-- artifacts it used.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local events = require "kiln.base.events"
local json = require "kiln.base.json"
local json_lists = require "kiln.base.json_lists"

local M = {}

local RESULTS = { hit = true, compile = true, failure = true } -- These events end a request.
local HOST_LANE = 0 -- The format calls a lane a thread.
local METADATA, SLICE, INSTANT = "M", "X", "i" -- The format's types of event.
local ARROW_TAIL, ARROW_HEAD = "s", "f" -- The format calls an arrow a flow.

---@class kiln.Trace
---@field list kiln.JsonList
---@field ends table<string, { ts: integer, tid: integer }> where each key's result appeared
---@field arrows integer how many have been drawn
---@field lanes number[] when each lane's last compile ended
---@field pid integer

local traces = {} ---@type table<string, kiln.Trace> by path
local labels = {} ---@type table<string, string> by key
local inputs = {} ---@type table<string, string[]> by the key of the job that uses them

---@param trace kiln.Trace
---@param event table
local function append(trace, event)
  event.pid = trace.pid
  trace.list:append(json.encode(event))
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
  local list = json_lists.create(path, '{"traceEvents":[', "]}")
  local trace = { list = list, lanes = {}, ends = {}, arrows = 0, pid = pid }
  append(trace, { ph = METADATA, name = "process_name", tid = HOST_LANE, args = { name = "kiln" } })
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

--- Draws an arrow to a job's result from each of its inputs.
---@param trace kiln.Trace
---@param key string the job's
---@param item table the slice or the instant that shows its result
local function draw_arrows(trace, key, item)
  local function draw(kind, place)
    -- With `bp`, an arrow ends in the slice that is at its time, and not in the next.
    local arrow = { name = "input", cat = "input", id = trace.arrows, bp = "e" }
    arrow.ph = kind
    arrow.ts = place.ts
    arrow.tid = place.tid
    append(trace, arrow)
  end
  for _, input in ipairs(inputs[key] or {}) do
    if trace.ends[input] then
      trace.arrows = trace.arrows + 1
      draw(ARROW_TAIL, trace.ends[input])
      draw(ARROW_HEAD, item)
    end
  end
  if item.dur then
    trace.ends[key] = { ts = item.ts + math.max(item.dur - 1, 0), tid = item.tid }
  else
    trace.ends[key] = trace.ends[key] or item
  end
end

--- Writes one of the engine's events, if the setting `trace` names a file.
---@param event string
---@param details table
local function record(event, details)
  local pid = core.pid()
  local path = config.values.trace and json_lists.path(config.values.trace)
  if not path then return end
  traces[path] = traces[path] or start(path, pid)
  local trace = traces[path]
  local name = details.name or labels[details.key] or details.backend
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
  local is_result = RESULTS[event] and details.key
  if is_result then item.args.inputs = inputs[details.key] end
  append(trace, item)
  if is_result then draw_arrows(trace, details.key, item) end
end

--- Notes what a job's events do not say.
---@param key string the job's key, in hexadecimal
---@param label string what to call it, if its request has no name
---@param keys string[] the keys of the artifacts that it uses
function M.describe(key, label, keys)
  labels[key] = label
  inputs[key] = keys[1] and keys or nil
end

for _, event in ipairs { "hit", "miss", "compile", "failure", "load", "memo" } do
  events.on(event, function(details)
    record(event, details)
  end)
end

return M
