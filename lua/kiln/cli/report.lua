-- What the commands' reports share: --json, and sizes for people.
local M = {}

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

---@param arguments table
---@param data table
---@param lines string[]
function M.print(arguments, data, lines)
  if arguments.json then lines = { require("dkjson").encode(data) } end
  for _, line in ipairs(lines) do
    io.stdout:write(line, "\n")
  end
end

return M
