-- Renders a tuning result as one self-contained HTML page: an SVG plot of time against each
-- parameter, and a table of every candidate. A notebook shows only the start of that table.
local core = require "kiln.base.core"
local parameters = require "kiln.tune.parameters"
local plain = require "kiln.base.plain"
local reports = require "kiln.tune.reports"

local M = {}

-- These are a plot's size and margins, in pixels.
local WIDTH, HEIGHT = 340, 230
local LEFT, RIGHT, TOP, BOTTOM = 62, 10, 12, 26

local TIME_INTERVALS = 4 -- The grid lines divide the axis of time into this many parts.
local TIME_PADDING = 0.05 -- The axis reaches this far past the times, in natural logarithms.
local VALUE_LABELS_MAX = 8

local ENTITIES =
  { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

local GRID_LINE = '<line x1="%d" x2="%d" y1="%.1f" y2="%.1f"/>'
local TIME_LABEL = '<text x="%d" y="%.1f" text-anchor="end">%s</text>'
local VALUE_LABEL = '<text x="%.1f" y="%d" text-anchor="middle">%s</text>'
local DOT = '<circle cx="%.1f" cy="%.1f" %s><title>%s: %s</title></circle>'
local FIGURE = '<figure><svg width="%d" height="%d" role="img"><polyline points="%s"/>%s</svg>'
  .. "<figcaption>%s: %s</figcaption></figure>"

local PAGE = [[
<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>$name</title>
<style>
:root { color-scheme: light dark; --accent: #d9480f; --dot: #1c7ed6; --faint: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } p { margin: .3rem 0 } b { color: var(--accent) }
section { display: flex; flex-wrap: wrap; gap: 1rem; margin: 1.5rem 0 }
figure { margin: 0 } figcaption { text-align: center; font-weight: 600 }
svg text { font-size: 11px; fill: currentColor } svg line { stroke: var(--faint) }
circle { fill: var(--dot); opacity: .55 } circle.winner { fill: var(--accent); opacity: 1 }
polyline { fill: none; stroke: var(--dot) }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2rem .6rem }
tr + tr { border-top: 1px solid var(--faint) }
.number { text-align: right; white-space: nowrap }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px }
</style></head><body>
<h1>$name</h1><p>$problem on $device; $summary.</p><p>The winner is <b>$winner</b>.</p>
<section>$plots</section>
$table</body></html>
]]

local TABLE = [[
<table><tr><th>Candidate<th class="number">Time<th class="number">Spread<th class="number">Speed
<th class="number">Samples<th>Status
$rows</table>]]

-- An excerpt goes inside another page, such as a notebook, and so it has no styles.
local EXCERPT = "<p><b>$name</b>: $problem on $device; $summary.</p>\n$table"

---@param value any
---@return string
local function escaped(value)
  return (core.as_utf8(parameters.show(value)):gsub("[&<>\"']", ENTITIES))
end

--- Makes a logarithmic axis that spans the times of some rows.
---@param rows kiln.Row[]
---@return fun(seconds: number): number y_of
---@return string svg its grid lines and labels
local function time_axis(rows)
  local low, high = math.huge, -math.huge
  for _, row in ipairs(rows) do
    low = math.min(low, math.log(row.seconds) - TIME_PADDING)
    high = math.max(high, math.log(row.seconds) + TIME_PADDING)
  end
  local function y_of(seconds)
    return TOP + (HEIGHT - TOP - BOTTOM) * (high - math.log(seconds)) / (high - low)
  end
  local marks = {}
  for i = 0, TIME_INTERVALS do
    local seconds = math.exp(low + (high - low) * i / TIME_INTERVALS)
    local y = y_of(seconds)
    table.insert(marks, GRID_LINE:format(LEFT, WIDTH - RIGHT, y, y))
    table.insert(marks, TIME_LABEL:format(LEFT - 6, y + 4, reports.duration(seconds)))
  end
  return y_of, table.concat(marks)
end

--- Spreads the dots of one column over seven positions, so that they do not hide each other.
---@param index integer which of the column's dots; the first is in the middle
---@param column_width number
---@return number pixels
local function jitter(index, column_width)
  return ((index + 2) % 7 - 3) * math.min(column_width / 14, 3)
end

--- Plots a dot for each row, and a line through the best time at each value of a parameter.
---@param rows kiln.Row[] of one family, the fastest first
---@param name string the parameter
---@param winner kiln.Row
---@return string? figure nil if the parameter has only one value
local function plot(rows, name, winner)
  local columns, plotted = {}, {}
  for _, row in ipairs(rows) do
    local value = parameters.as_plain(row.parameters[name])
    if value ~= nil then
      columns[value] = columns[value] or {}
      table.insert(columns[value], row)
      table.insert(plotted, row)
    end
  end
  local values = plain.sorted_keys(columns)
  if #values < 2 then return nil end

  local y_of, grid = time_axis(plotted)
  local column_width = (WIDTH - LEFT - RIGHT) / #values
  local marks = { grid }
  local best_points = {}
  for i, value in ipairs(values) do
    local x = LEFT + column_width * (i - 0.5)
    if i % math.ceil(#values / VALUE_LABELS_MAX) == 0 then
      table.insert(marks, VALUE_LABEL:format(x, HEIGHT - 8, escaped(value)))
    end
    local best = math.huge
    for j = #columns[value], 1, -1 do -- The fastest dot is drawn last, on top.
      local row = columns[value][j]
      local style = row == winner and 'r="5" class="winner"' or 'r="3"'
      local dot_x, dot_y = x + jitter(j, column_width), y_of(row.seconds)
      local time = reports.duration(row.seconds)
      table.insert(marks, DOT:format(dot_x, dot_y, style, escaped(row.name), time))
      best = math.min(best, row.seconds)
    end
    best_points[i] = ("%.1f,%.1f"):format(x, y_of(best))
  end
  local line = table.concat(best_points, " ")
  local family = escaped(rows[1].entrant)
  return FIGURE:format(WIDTH, HEIGHT, line, table.concat(marks), family, escaped(name))
end

--- Makes a plot for each parameter that varies within a family.
---@param tuning kiln.Tuning
---@return string
local function plots(tuning)
  local by_family = {}
  for _, row in ipairs(tuning.rows) do
    by_family[row.entrant] = by_family[row.entrant] or {}
    if (row.seconds or 0) > 0 then table.insert(by_family[row.entrant], row) end
  end
  local figures = {}
  for _, family in ipairs(plain.sorted_keys(by_family)) do
    for _, name in ipairs(reports.parameter_names(by_family[family])) do
      local figure = plot(by_family[family], name, tuning.winner)
      if figure then table.insert(figures, figure) end
    end
  end
  return table.concat(figures, "\n")
end

---@param row kiln.Row
---@param winner kiln.Row
---@return string
local function table_row(row, winner)
  local time, speed = reports.time_and_speed(row, winner)
  local spread = ""
  if (row.samples or 0) > 1 then spread = ("±%.1f%%"):format(100 * row.spread / row.seconds) end
  local numbers =
    table.concat({ "", time, spread, speed, row.samples or "" }, '<td class="number">')
  local reason = row.reason and "<pre>" .. escaped(row.reason) .. "</pre>" or ""
  return ("<tr><td>%s%s<td>%s%s"):format(escaped(row.name), numbers, escaped(row.status), reason)
end

--- Returns the parts that both a page and an excerpt have.
---@param tuning kiln.Tuning
---@param count integer how many rows to show
---@return table<string, string>
local function common_parts(tuning, count)
  local rows = {}
  for i = 1, math.min(count, #tuning.rows) do
    rows[i] = table_row(tuning.rows[i], tuning.winner)
  end
  if #tuning.rows > count then
    table.insert(rows, ('<tr><td colspan="6">and %d more'):format(#tuning.rows - count))
  end
  return {
    name = escaped(tuning.name),
    problem = escaped(tuning.problem),
    device = escaped(tuning.device),
    summary = reports.summary(tuning),
    table = TABLE:gsub("%$(%l+)", { rows = table.concat(rows, "\n") }),
    winner = escaped(tuning.winner.name),
  }
end

---@param tuning kiln.Tuning
---@return string html
function M.page(tuning)
  local parts = common_parts(tuning, #tuning.rows)
  parts.plots = plots(tuning)
  return (PAGE:gsub("%$(%l+)", parts))
end

--- Returns a heading and a table of the first rows.
---@param tuning kiln.Tuning
---@param count integer how many rows to show
---@return string html
function M.excerpt(tuning, count)
  return (EXCERPT:gsub("%$(%l+)", common_parts(tuning, count)))
end

return M
