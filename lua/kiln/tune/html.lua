-- A contest as one page that needs nothing else: time against each parameter, and every row.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"
local reports = require "kiln.tune.reports"
local spaces = require "kiln.tune.spaces"

local M = {}

local WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 230, 62, 10, 12, 26
local ENTITIES =
  { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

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
<table><tr><th>Candidate<th class="number">Time<th class="number">Spread<th class="number">Speed
<th class="number">Samples<th>Verdict
$rows</table></body></html>
]]

---@param value any
---@return string
local function escaped(value)
  return (core.as_utf8(spaces.show(value)):gsub("[&<>\"']", ENTITIES))
end

--- A logarithmic scale for some rows' times, and its grid lines.
---@param rows kiln.Row[]
---@return fun(seconds: number): number
---@return string
local function time_axis(rows)
  local low, high, lines = math.huge, -math.huge, {}
  for _, row in ipairs(rows) do
    low, high = math.min(low, math.log(row.seconds)), math.max(high, math.log(row.seconds))
  end
  low, high = low - 0.05, high + 0.05
  local function y_of(seconds)
    return TOP + (HEIGHT - TOP - BOTTOM) * (high - math.log(seconds)) / (high - low)
  end
  for i = 0, 4 do
    local seconds = math.exp(low + (high - low) * i / 4)
    local y = y_of(seconds)
    lines[i + 1] = ('<line x1="%d" x2="%d" y1="%.1f" y2="%.1f"/>'):format(LEFT, WIDTH - RIGHT, y, y)
      .. ('<text x="%d" y="%.1f" text-anchor="end">%s</text>'):format(
        LEFT - 6,
        y + 4,
        reports.duration(seconds)
      )
  end
  return y_of, table.concat(lines)
end

--- A dot for each row, and a line through the best at each value.
---@param rows kiln.Row[]
---@param name string
---@param winner kiln.Row
---@return string? none if the parameter has one value
local function plot(rows, name, winner)
  local groups, shown = {}, {}
  for _, row in ipairs(rows) do
    local value = row.parameters[name]
    if value ~= nil and type(value) ~= "cdata" then
      groups[value], shown[#shown + 1] = groups[value] or {}, row
      table.insert(groups[value], row)
    end
  end
  local values = plain.sorted_keys(groups)
  if #values < 2 then return nil end
  local y_of, grid = time_axis(shown)
  local marks, best, step = { grid }, {}, (WIDTH - LEFT - RIGHT) / #values
  for i, value in ipairs(values) do
    local x, least = LEFT + step * (i - 0.5), math.huge
    if i % math.ceil(#values / 8) == 0 then
      marks[#marks + 1] = ('<text x="%.1f" y="%d" text-anchor="middle">%s</text>'):format(
        x,
        HEIGHT - 8,
        escaped(value)
      )
    end
    for j = #groups[value], 1, -1 do
      local row, aside = groups[value][j], ((j + 2) % 7 - 3) * math.min(step / 14, 3)
      local format = '<circle cx="%.1f" cy="%.1f" r="%d"%s><title>%s: %s</title></circle>'
      local radius, class = row == winner and 5 or 3, row == winner and ' class="winner"' or ""
      marks[#marks + 1] = format:format(
        x + aside,
        y_of(row.seconds),
        radius,
        class,
        escaped(row.name),
        reports.duration(row.seconds)
      )
      least = math.min(least, row.seconds)
    end
    best[i] = ("%.1f,%.1f"):format(x, y_of(least))
  end
  local format = '<figure><svg width="%d" height="%d" role="img"><polyline points="%s"/>%s</svg>'
    .. "<figcaption>%s: %s</figcaption></figure>"
  local line, entrant = table.concat(best, " "), escaped(rows[1].entrant)
  return format:format(WIDTH, HEIGHT, line, table.concat(marks), entrant, escaped(name))
end

--- A plot for each parameter that varies within an entrant.
---@param result kiln.Tuning
---@return string
local function plots(result)
  local by_entrant, figures = {}, {}
  for _, row in ipairs(result.rows) do
    by_entrant[row.entrant] = by_entrant[row.entrant] or {}
    if (row.seconds or 0) > 0 then table.insert(by_entrant[row.entrant], row) end
  end
  for _, entrant in ipairs(plain.sorted_keys(by_entrant)) do
    for _, name in ipairs(reports.parameter_names(by_entrant[entrant])) do
      figures[#figures + 1] = plot(by_entrant[entrant], name, result.winner)
    end
  end
  return table.concat(figures, "\n")
end

---@param row kiln.Row
---@param winner kiln.Row
---@return string
local function table_row(row, winner)
  local time, spread = row.seconds and reports.duration(row.seconds) or "", ""
  local speed = row.seconds and ("%.0f%%"):format(100 * winner.seconds / row.seconds) or ""
  if (row.samples or 0) > 1 then spread = ("±%.1f%%"):format(100 * row.spread / row.seconds) end
  local numbers =
    table.concat({ "", time, spread, speed, row.samples or "" }, '<td class="number">')
  local reason = row.reason and "<pre>" .. escaped(row.reason) .. "</pre>" or ""
  return ("<tr><td>%s%s<td>%s%s"):format(escaped(row.name), numbers, escaped(row.status), reason)
end

---@param result kiln.Tuning
---@return string
function M.page(result)
  local rows = {}
  for i, row in ipairs(result.rows) do
    rows[i] = table_row(row, result.winner)
  end
  return (
    PAGE:gsub("%$(%l+)", {
      name = escaped(result.name),
      problem = escaped(result.problem),
      device = escaped(result.device),
      summary = reports.summary(result),
      winner = escaped(result.winner.name),
      plots = plots(result),
      rows = table.concat(rows, "\n"),
    })
  )
end

return M
