-- Judges the parts that main.lua has run, and writes its report. The report is written again after
-- each part, so it also lists the parts that have not run.
local disk = require "support.disk"
local kiln = require "kiln"
local runner = require "support.suites"

local M = {}

local MOCK = [[
THIS RUN USED THE MOCK DRIVER, AND NO GPU. No kernel ran, no result was compared, and the figures
say nothing about a GPU.
]]
local MISSED_GOALS = 3 -- This is the exit status of tests/bench/run.lua.
local OUTPUT_MAX = 100000

local function contains(list, item)
  for _, each in ipairs(list) do
    if each == item then return true end
  end
  return false
end

--- A machine with a GPU should lack nothing, unless the test says that it may.
local function is_excused(check, skip)
  return check.is_mock or skip:find "optional:" and not skip:find "needs a GPU"
end

--- A benchmark is one test, and it prints what it has skipped among its figures.
local function benchmark_results(part)
  local results = { passed = {}, failed = {}, skipped = {} }
  for line in part.stdout:gmatch "[^\n]+" do
    if line:find "skipped" or line:find "there is no" then table.insert(results.skipped, line) end
  end
  local has_finished = part.status == 0 or part.status == MISSED_GOALS
  if has_finished and not results.skipped[1] then results.passed[1] = part.name end
  return results, has_finished
end

--- busted gives a skip's reason in place of its name, but names each test in a comment before it.
local function test_results(part)
  local named = part.stdout:gsub("# %S+ @ %d+: ([^\n]*)\n(ok %d+ %- # SKIP [^\n]*)", "%2 (%1)")
  local results = runner.results((named:gsub("# SKIP %S+:%d+:", "# SKIP")))
  local is_explained = part.status and part.status < 128 and results.failed[1]
  return results, part.status == 0 or is_explained
end

--- Gives the lines for what passed, failed and was skipped in a test file or a benchmark.
local function judge(check, part)
  if not part.stdout then return { passed = {}, failed = { "has not run" }, skipped = {} } end
  local read = contains(check.benchmarks, part) and benchmark_results or test_results
  local results, has_finished = read(part)
  local skips = results.skipped
  results.skipped = {}
  for _, skip in ipairs(skips) do
    table.insert(is_excused(check, skip) and results.skipped or results.failed, skip)
  end
  if part.is_late then
    table.insert(results.failed, ("was stopped after %.0f s"):format(part.seconds))
  elseif not has_finished then
    table.insert(results.failed, ("ended with status %d"):format(part.status))
  end
  return results
end

local function each_part(check, visit)
  for _, list in ipairs { check.tests, check.benchmarks } do
    for _, part in ipairs(list) do
      visit(part, judge(check, part))
    end
  end
end

local function counts(passed, failed, skipped)
  return ("%d passed, %d failed, %d skipped"):format(passed, failed, skipped)
end

--- Sums up a part in one line.
function M.line(check, part)
  local name = ("%-34s %4.0f s"):format(part.name, part.seconds or 0)
  if contains(check.probes, part) then return name end
  local results = judge(check, part)
  return name .. "  " .. counts(#results.passed, #results.failed, #results.skipped)
end

--- Sums up the whole check in one line, and says whether it has succeeded.
function M.verdict(check)
  local passed, failed, skipped = 0, 0, 0
  each_part(check, function(_, results)
    passed = passed + #results.passed
    failed = failed + #results.failed
    skipped = skipped + #results.skipped
  end)
  local line = ("%s, in %.0f s"):format(counts(passed, failed, skipped), check.seconds)
  return line, failed == 0 and passed > 0
end

local function output_of(part)
  local text = (part.stdout or "") .. (part.stderr or "")
  if #text <= OUTPUT_MAX then return text end
  return text:sub(1, OUTPUT_MAX / 2) .. "\n[...]\n" .. text:sub(-OUTPUT_MAX / 2)
end

--- Lists each part's failures or skips, on a line each.
local function listed(check, kind)
  local lines = {}
  each_part(check, function(part, results)
    for _, line in ipairs(results[kind]) do
      local words = line:gsub("^[not ]*ok %d+ %- ", ""):gsub("^# SKIP", "skipped:"):gsub("^ +", "")
      table.insert(lines, part.name .. ": " .. words)
    end
  end)
  return lines[1] and table.concat(lines, "\n") or "Nothing."
end

function M.text(check)
  local commit = (disk.read(disk.root .. "/commit") or "unknown"):match "%S*"
  local title = "The GPU check of kiln %s (commit %s), %s\n%s"
  local texts = { title:format(kiln.version, commit, os.date "!%F %R UTC", (M.verdict(check))) }
  if check.is_mock then table.insert(texts, 1, MOCK) end
  local function add(level, heading, text)
    table.insert(texts, ("\n%s %s\n%s"):format(level, heading, text and "\n" .. text or ""))
  end

  add("#", "What failed", listed(check, "failed"))
  add("#", "What was skipped", listed(check, "skipped"))
  add("#", "The machine")
  for _, part in ipairs(check.probes) do
    add("##", part.name .. (part.is_late and " (was stopped)" or ""), output_of(part))
  end
  add("#", "Figures")
  for _, part in ipairs(check.benchmarks) do
    add("##", M.line(check, part), output_of(part))
  end
  add("#", "Tests")
  for _, part in ipairs(check.tests) do
    local results = judge(check, part)
    local text = results.failed[1] and output_of(part) or table.concat(results.passed, "\n")
    add("##", M.line(check, part), text)
  end
  return (table.concat(texts, "\n"):gsub("\n\n\n+", "\n\n")) .. "\n"
end

return M
