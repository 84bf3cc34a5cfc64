-- kiln tune: manages stored autotuning results from the command line. Each action is a function of
-- kiln.winners.
local files = require "kiln.base.files"
local report = require "kiln.front.cli.report"

local M = {}

local WHICH = "A tuning spec's name, or the start of a winner's key."

---@param command table
function M.declare(command)
  command:description "List, export, import and pin the winners of tuning."
  command:command_target "action"
  local list = command:command("list", "Show the stored winners.")
  list:argument("which", WHICH):args "?"
  report.declare(list)
  local export = command:command("export", "Print winners as JSON, to import elsewhere.")
  export:argument("which", WHICH):args "?"
  command:command("import", "Store exported winners."):argument "file"
  local pin = command:command("pin", "Use a winner, or another candidate, with no trial.")
  pin:argument("which", WHICH)
  pin:argument("candidate"):args "?"
  command:command("unpin", "Undo pin."):argument("which", WHICH)
  command
    :command("forget", "Drop a winner, so that tuning searches again.")
    :argument("which", WHICH)
  command:command("clear", "Remove all winners and timings.")
end

---@param arguments table
---@param list kiln.Winner[]
local function print_list(arguments, list)
  local lines = {}
  for i, each in ipairs(list) do
    local time = each.seconds and require("kiln.tune.reports").duration(each.seconds) or "untimed"
    local format = "%s  %s (%s on %s): %s, %s%s"
    lines[i] = format:format(
      each.key:sub(1, 12),
      each.name,
      each.problem,
      each.device,
      each.winner,
      time,
      each.pinned and ", pinned" or ""
    )
  end
  report.print(arguments, list, lines)
end

---@param arguments table
function M.run(arguments)
  local winners = require "kiln.tune.winners"
  local action = arguments.action
  if action == "list" then return print_list(arguments, winners.list(arguments.which)) end
  if action == "export" then return print(winners.export(arguments.which)) end
  if action == "clear" then return winners.clear() end
  local subject = action == "import" and files.read_text(arguments.file) or arguments.which
  local count = winners[action](subject, arguments.candidate)
  print(("%s: %d winner%s"):format(action, count, count == 1 and "" or "s"))
end

return M
