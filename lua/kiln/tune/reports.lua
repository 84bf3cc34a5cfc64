-- Formats the rows of a tuning result as a ranking for a terminal, as CSV, and as JSON.
local core = require "kiln.base.core"
local json = require "kiln.base.json"
local parameters = require "kiln.tune.parameters"
local plain = require "kiln.base.plain"

local M = {}

local COLUMNS = { "name", "device", "status", "seconds", "spread", "samples", "stored", "reason" }
local CONTROL_CHARACTERS = "[%z\1-\9\11-\31\127]" -- These are all but the newline.

--- Formats a time to three significant digits, such as "1.25 ms".
---@param seconds number
---@return string
function M.duration(seconds)
  local amount = seconds
  for _, unit in ipairs { "s", "ms", "us" } do
    if amount >= 999.5 then return ("%.0f %s"):format(amount, unit) end
    if amount >= 0.9995 then return ("%.3g %s"):format(amount, unit) end
    amount = amount * 1000
  end
  return ("%.3g ns"):format(amount)
end

--- Formats a row's time, and its speed as a percentage of the winner's. Both are empty if the row
--- has no time.
---@param row kiln.Row
---@param winner kiln.Row
---@return string time
---@return string speed
function M.time_and_speed(row, winner)
  if not row.seconds then return "", "" end
  return M.duration(row.seconds), ("%.0f%%"):format(100 * winner.seconds / row.seconds)
end

--- Says in one line how much work the tuning took.
---@param tuning kiln.Tuning
---@return string
function M.summary(tuning)
  if tuning.trials == 0 then return ("%s, with no trial"):format(tuning.outcome) end
  local format = "%d of %d candidates run, in %s"
  return format:format(tuning.trials, #tuning.rows, M.duration(tuning.seconds))
end

--- Picks one line of a reason. A compiler's first error says more than its first line does.
---@param reason string
---@return string
local function main_line(reason)
  return reason:match "[^\n]*error[^\n]*" or reason:match "[^\n]*"
end

---@param tuning kiln.Tuning
---@param count integer how many of the fastest to show, and how many of those that failed
---@return string
function M.ranking(tuning, count)
  local lines = { ("%s: %s on %s"):format(tuning.name, tuning.problem, tuning.device) }
  local timed_count, failed_count = 0, 0
  for _, row in ipairs(tuning.rows) do
    if row.reason and failed_count + 1 <= count then
      failed_count = failed_count + 1
      table.insert(lines, ("  %16s  %s: %s"):format(row.status, row.name, main_line(row.reason)))
    elseif not row.reason and timed_count + 1 <= count then
      timed_count = timed_count + 1
      local time, speed = M.time_and_speed(row, tuning.winner)
      table.insert(lines, ("  %9s %6s  %s"):format(time, speed, row.name))
    end
  end
  table.insert(lines, M.summary(tuning))
  return (table.concat(lines, "\n"):gsub(CONTROL_CHARACTERS, "?"))
end

--- Formats a cell of CSV. Text that begins like a formula gets an apostrophe, because a spreadsheet
--- would otherwise run it.
---@param value any
---@return string
local function cell(value)
  if value == nil then return "" end
  if type(value) ~= "string" then return parameters.show(value) end
  if value:find "^%s*[=+@-]" or value:find "^[\t\r]" then value = "'" .. value end
  if value:find '[",;\t\r\n]' then return '"' .. value:gsub('"', '""') .. '"' end
  return value
end

--- Lists the names of the parameters that any of the rows has, in order.
---@param rows kiln.Row[]
---@return string[]
function M.parameter_names(rows)
  local names = {}
  for _, row in ipairs(rows) do
    for name in pairs(row.parameters) do
      names[name] = true
    end
  end
  return plain.sorted_keys(names)
end

---@param tuning kiln.Tuning
---@return string
function M.csv(tuning)
  local names = M.parameter_names(tuning.rows)
  local headings = plain.copy(COLUMNS)
  for _, name in ipairs(names) do
    table.insert(headings, cell(plain.contains(COLUMNS, name) and "parameter " .. name or name))
  end
  local lines = { table.concat(headings, ",") }
  for _, row in ipairs(tuning.rows) do
    local cells = {}
    for _, column in ipairs(COLUMNS) do
      table.insert(cells, cell(row[column]))
    end
    for _, name in ipairs(names) do
      table.insert(cells, cell(row.parameters[name]))
    end
    table.insert(lines, table.concat(cells, ","))
  end
  return core.as_utf8(table.concat(lines, "\r\n") .. "\r\n")
end

---@param tuning kiln.Tuning
---@return string
function M.json(tuning)
  local report = { winner = tuning.winner.name, rows = plain.deep_copy(tuning.rows) }
  for _, field in ipairs { "name", "problem", "device", "outcome", "trials", "seconds" } do
    report[field] = tuning[field]
  end
  for _, row in ipairs(report.rows) do
    for name, value in pairs(row.parameters) do
      row.parameters[name] = parameters.as_plain(value)
    end
    json.object(row.parameters)
  end
  return json.encode(report)
end

return M
