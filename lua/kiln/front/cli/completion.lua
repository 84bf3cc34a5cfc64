-- kiln completion: prints a completion script for a shell. argparse generates it from the parser.
local M = {}

---@param command table
function M.declare(command)
  command:description "Print a script that completes kiln's commands and options in a shell."
  command:argument("shell", "The shell that is to read it."):choices { "bash", "zsh", "fish" }
end

---@param arguments table
---@param parser table
function M.run(arguments, parser)
  io.write(parser["get_" .. arguments.shell .. "_complete"](parser))
end

return M
