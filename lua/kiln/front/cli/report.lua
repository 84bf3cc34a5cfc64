-- What the commands' reports share: --json, marks, and sizes for people.
local core = require "kiln.base.core"

local M = {}

local KEY_DIGITS = 6
local MARKS = { ok = "32", FAIL = "31", warn = "33", skip = "2" }

---@param command table
function M.declare(command)
  command:flag("--json", "Report as JSON.")
end

---@param bytes number
---@return string
function M.size(bytes)
  for _, unit in ipairs { "B", "KB", "MB", "GB" } do
    if bytes < 1024 then return ("%.4g %s"):format(bytes, unit) end
    bytes = bytes / 1024
  end
  return ("%.4g TB"):format(bytes)
end

--- Whether a user's word picks out an entry. A short name could begin any key.
---@param word string
---@param entry kiln.Entry
---@return boolean
function M.names(word, entry)
  return entry.name == word
    or #word >= KEY_DIGITS and core.hex(entry.key):sub(1, #word) == word:lower()
end

--- A finding as a line, its mark in colour on a terminal unless NO_COLOR is set.
---@param finding { mark: "ok"|"FAIL"|"warn"|"skip", subject: string, detail: string }
---@return string
function M.finding(finding)
  local mark = ("%-4s"):format(finding.mark)
  if core.is_terminal(1) and (os.getenv "NO_COLOR" or "") == "" and os.getenv "TERM" ~= "dumb" then
    mark = ("\27[%sm%s\27[0m"):format(MARKS[finding.mark], mark)
  end
  local line = ("%s  %-22s %s"):format(mark, finding.subject, finding.detail:gsub("\n", "\n      "))
  return (line:gsub("%s+$", ""))
end

--- Prints findings, and returns the exit status that they call for.
---@param arguments table
---@param findings table[]
---@return integer
function M.findings(arguments, findings)
  local lines, status = {}, 0
  for i, finding in ipairs(findings) do
    lines[i], status = M.finding(finding), finding.mark == "FAIL" and 1 or status
  end
  M.print(arguments, findings, lines)
  return status
end

---@param arguments table
---@param data table
---@param lines string[]
function M.print(arguments, data, lines)
  if arguments.json then lines = { require("kiln.base.json").encode(data) } end
  for _, line in ipairs(lines) do
    io.stdout:write(line, "\n")
  end
end

return M
