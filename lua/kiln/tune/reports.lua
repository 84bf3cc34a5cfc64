-- A contest's rows as a ranking, as CSV and as JSON.
local core = require "kiln.base.core"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"
local spaces = require "kiln.tune.spaces"

local M = {}

local COLUMNS = { "name", "device", "status", "seconds", "spread", "samples", "stored", "reason" }

---@param seconds number
---@return string
function M.duration(seconds)
  for _, unit in ipairs { "s", "ms", "us" } do
    if seconds >= 0.9995 then
      return (seconds < 999.5 and "%.3g %s" or "%.0f %s"):format(seconds, unit)
    end
    seconds = seconds * 1000
  end
  return ("%.3g ns"):format(seconds)
end

--- How a contest went, in a line.
---@param result kiln.Tuning
---@return string
function M.summary(result)
  if result.trials == 0 then return ("%s, with no trial"):format(result.outcome) end
  return ("%d of %d candidates run, in %s"):format(
    result.trials,
    #result.rows,
    M.duration(result.seconds)
  )
end

--- A compiler's first complaint says more than its first line does.
---@param reason string
---@return string
local function gist(reason)
  return reason:match "[^\n]*error[^\n]*" or reason:match "[^\n]*"
end

---@param result kiln.Tuning
---@param count integer
---@return string
function M.ranking(result, count)
  local lines = { ("%s: %s on %s"):format(result.name, result.problem, result.device) }
  local timed, lost = 0, 0
  for _, row in ipairs(result.rows) do
    timed, lost = timed + (row.reason and 0 or 1), lost + (row.reason and 1 or 0)
    if row.reason and lost <= count then
      lines[#lines + 1] = ("  %16s  %s: %s"):format(row.status, row.name, gist(row.reason))
    elseif not row.reason and timed <= count then
      local share = row.seconds and ("%.0f%%"):format(100 * result.winner.seconds / row.seconds)
        or ""
      lines[#lines + 1] = ("  %9s %6s  %s"):format(
        row.seconds and M.duration(row.seconds) or "",
        share,
        row.name
      )
    end
  end
  lines[#lines + 1] = M.summary(result)
  return (table.concat(lines, "\n"):gsub("[%z\1-\9\11-\31\127]", "?"))
end

--- A spreadsheet would run text that begins like a formula.
---@param value any
---@return string
local function cell(value)
  if type(value) ~= "string" then return value == nil and "" or spaces.show(value) end
  local text = (value:find "^%s*[=+@-]" or value:find "^[\t\r]") and "'" .. value or value
  return text:find '[",;\t\r\n]' and '"' .. text:gsub('"', '""') .. '"' or text
end

--- The names of all the rows' parameters.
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

---@param result kiln.Tuning
---@return string
function M.csv(result)
  local names, lines = M.parameter_names(result.rows), {}
  for i = 0, #result.rows do
    local row, cells = result.rows[i], {}
    for j, column in ipairs(COLUMNS) do
      cells[j] = row and cell(row[column]) or column
    end
    for _, name in ipairs(names) do
      local heading = plain.contains(COLUMNS, name) and "parameter " .. name or name
      cells[#cells + 1] = row and cell(row.parameters[name]) or cell(heading)
    end
    lines[i + 1] = table.concat(cells, ",") .. "\r\n"
  end
  return core.as_utf8(table.concat(lines))
end

---@param result kiln.Tuning
---@return string
function M.json(result)
  local report = { winner = result.winner.name, rows = plain.deep_copy(result.rows) }
  for _, field in ipairs { "name", "problem", "device", "outcome", "trials", "seconds" } do
    report[field] = result[field]
  end
  for _, row in ipairs(report.rows) do
    for name, value in pairs(row.parameters) do
      if type(value) == "cdata" then row.parameters[name] = tostring(value) end
    end
    setmetatable(row.parameters, { __jsontype = "object" })
  end
  return json.encode(report)
end

return M
