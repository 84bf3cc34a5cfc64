-- Writes events as a Chrome trace, which Perfetto opens. The file is whole after each event, so a
-- crash loses nothing.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local events = require "kiln.base.events"
local json = require "kiln.base.json"

local CLOSING, HOST_LANE = "\n]}\n", 0

---@class kiln.Trace
---@field file file*?
---@field lanes number[] when each lane's last compile ended
---@field pid integer

local traces = {} ---@type table<string, kiln.Trace>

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
  append(trace, { ph = "M", name = "thread_name", tid = lane, args = { name = name } })
end

---@param path string
---@param pid integer
---@return kiln.Trace
local function start(path, pid)
  local file, reason = io.open(path, "wb")
  local trace = { file = file, lanes = {}, pid = pid }
  if not file then events.warn("cannot write the trace: %s", reason) end
  if not file then return trace end
  local first =
    { ph = "M", name = "process_name", pid = pid, tid = HOST_LANE, args = { name = "kiln" } }
  file:write('{"traceEvents":[\n', json.encode(first), CLOSING)
  name_lane(trace, HOST_LANE, "host")
  return trace
end

--- Slices in one lane must not overlap.
---@param trace kiln.Trace
---@param from number
---@param to number
---@return integer
local function free_lane(trace, from, to)
  local lane = 1
  while trace.lanes[lane] and trace.lanes[lane] > from do
    lane = lane + 1
  end
  if not trace.lanes[lane] then name_lane(trace, lane, "compiles " .. lane) end
  trace.lanes[lane] = to
  return lane
end

---@param event string
---@param details table
local function record(event, details)
  local pid = core.pid()
  local path = config.values.trace and config.values.trace:gsub("%%p", pid)
  if not path then return end
  traces[path] = traces[path] or start(path, pid)
  local trace, ended =
    traces[path], details.outcome == "compiled" and event ~= "load" and details.finished
  if not trace.file then return end
  local began = ended and ended - details.seconds or core.now()
  append(trace, {
    name = ended and (details.name or details.backend)
      or event .. " " .. (details.name or details.backend or details.outcome),
    cat = event,
    ph = ended and "X" or "i",
    ts = math.floor(began * 1e6),
    dur = ended and math.floor(details.seconds * 1e6) or nil,
    tid = ended and free_lane(trace, began, ended) or HOST_LANE,
    args = { key = details.key, backend = details.backend, outcome = details.outcome },
  })
end

for _, event in ipairs { "hit", "miss", "compile", "failure", "load", "memo" } do
  events.on(event, function(details)
    record(event, details)
  end)
end
