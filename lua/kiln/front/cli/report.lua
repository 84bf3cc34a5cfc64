-- Prints the subcommands' reports. A subcommand makes its report both as data and as lines of text,
-- and the option --json chooses between them.
local core = require "kiln.base.core"

local M = {}

local KEY_DIGITS = 6
local LINE_WIDTH = 100
local STANDARD_OUTPUT = 1
local COLOURS = { ok = "32", FAIL = "31", warn = "33", skip = "2" } -- ANSI codes, by mark.

--- The result of one check by `kiln doctor` or `kiln plugin check`.
---@class kiln.Finding
---@field mark "ok"|"FAIL"|"warn"|"skip"
---@field subject string what was checked
---@field detail string
---@field remedy? string how to mend a failure

--- Gives a subcommand the option --json.
---@param command table
function M.declare(command)
  command:flag("--json", "Report as JSON.")
end

--- Formats a size for people, as in "1.5 MB".
---@param bytes number
---@return string
function M.size(bytes)
  for _, unit in ipairs { "B", "KB", "MB", "GB" } do
    if bytes < 1024 then return ("%.4g %s"):format(bytes, unit) end
    bytes = bytes / 1024
  end
  return ("%.4g TB"):format(bytes)
end

--- Whether a word is an entry's name, or the start of its key. A shorter word than KEY_DIGITS
--- counts only as a name, because it could begin many keys by chance.
---@param word string
---@param entry kiln.Entry
---@return boolean
function M.matches(word, entry)
  return entry.name == word
    or #word >= KEY_DIGITS and core.hex(entry.key):sub(1, #word) == word:lower()
end

---@return boolean
local function wants_colour()
  if (os.getenv "NO_COLOR" or "") ~= "" or os.getenv "TERM" == "dumb" then return false end
  return core.is_terminal(STANDARD_OUTPUT)
end

--- Breaks a sentence into indented lines, each of which begins with a newline.
---@param text string
---@return string
local function wrapped(text)
  local lines = { "" }
  for word in text:gmatch "%S+" do
    if #lines == 1 or #lines[#lines] + #word >= LINE_WIDTH then table.insert(lines, "     ") end
    lines[#lines] = lines[#lines] .. " " .. word
  end
  return table.concat(lines, "\n")
end

---@param finding kiln.Finding
---@return string
local function line_of(finding)
  local mark = ("%-4s"):format(finding.mark)
  if wants_colour() then mark = ("\27[%sm%s\27[0m"):format(COLOURS[finding.mark], mark) end
  local line = ("%s  %-22s %s"):format(mark, finding.subject, finding.detail:gsub("\n", "\n      "))
  line = line:gsub("%s+$", "")
  if not finding.remedy then return line end
  return line .. wrapped("to mend it: " .. finding.remedy)
end

--- Prints findings, and returns the exit status: 1 if any check failed.
---@param arguments table the parsed command line
---@param findings kiln.Finding[]
---@return integer
function M.findings(arguments, findings)
  local lines = {}
  local status = 0
  for i, finding in ipairs(findings) do
    lines[i] = line_of(finding)
    if finding.mark == "FAIL" then status = 1 end
  end
  M.print(arguments, findings, lines)
  return status
end

--- Prints a report.
---@param arguments table the parsed command line
---@param data table what to print for --json
---@param lines string[] what to print otherwise
function M.print(arguments, data, lines)
  if arguments.json then lines = { require("kiln.base.json").encode(data) } end
  for _, line in ipairs(lines) do
    io.stdout:write(line, "\n")
  end
end

return M
