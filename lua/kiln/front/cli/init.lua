-- The `kiln` command: parses the command line, runs a subcommand, and turns an error into a message
-- and an exit status. Each subcommand but `run` is a module in this folder, of the class
-- kiln.Command. To add one, write its module and list it in COMMANDS.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

---@class kiln.Command
---@field declare fun(command: table) describes the subcommand to argparse
---@field run fun(arguments: table, parser: table): integer? returns the exit status, or nil for 0

local COMMANDS = {
  "build",
  "explain",
  "cache",
  "tune",
  "bundle",
  "package",
  "config",
  "doctor",
  "plugin",
  "completion",
  "manual",
}
local FAILURE, MISUSE = 1, 2 -- Exit statuses.

local is_script = false -- Whether a user's script has been started.

--- Reports a mistaken command line, and exits.
---@param message string argparse's description of the mistake
---@param subcommand string? the first argument
local function exit_for_misuse(message, subcommand)
  local help = "kiln --help"
  if subcommand == "run" or require("kiln.base.plain").contains(COMMANDS, subcommand) then
    help = ("kiln %s --help"):format(subcommand)
  end
  io.stderr:write(("kiln: %s\nTry '%s'.\n"):format(message, help))
  os.exit(MISUSE, true)
end

--- Runs a script, with its arguments in `...` and in `arg`, as the standalone interpreter would.
---@param argv string[] "run", the script's path, and its arguments
local function run_script(argv)
  local script, reason = loadfile(argv[2] ~= "-" and argv[2] or nil)
  if not script then error(errors.new("usage", reason or "")) end
  local arguments = {}
  for i = 0, #argv do
    arguments[i - 2] = argv[i]
  end
  _G.arg = arguments
  is_script = true
  script(unpack(arguments))
end

---@return table
local function make_parser()
  local parser = require "argparse"("kiln", "Compiles kernels in parallel, caches and loads them.")
  parser:command_target "command"
  parser:epilog "The exit status is 0 on success, 1 on failure, and 2 for a mistaken command line."
  parser:help_max_width(100)
  parser:flag("--version", "Show the version and exit."):action(function()
    print("kiln " .. core.version)
    os.exit(0, true)
  end)
  local run = parser:command("run", "Run a Lua script, or - for standard input.")
  run:argument "script"
  run:argument("arguments", "These go to the script."):args "*"
  for _, name in ipairs(COMMANDS) do
    require("kiln.front.cli." .. name).declare(parser:command(name))
  end
  return parser
end

---@param argv string[]
---@return integer?
local function dispatch(argv)
  -- Scripts skip the parser, which is slow to load and would take their options for its own.
  if argv[1] == "run" and argv[2] and not argv[2]:find "^%-." then return run_script(argv) end
  package.path = package.path:gsub(";%./%?%.lua", "") -- The current folder may be anyone's.
  local parser = make_parser()
  local ok, arguments = parser:pparse(argv)
  if not ok then exit_for_misuse(arguments, argv[1]) end
  if arguments.command == "run" then
    return run_script { [0] = argv[0], "run", arguments.script, unpack(arguments.arguments) }
  end
  return require("kiln.front.cli." .. arguments.command).run(arguments, parser)
end

--- Drops the frames of kiln's own files, of C functions and of built-in functions from a traceback.
---@param trace string
---@return string
local function user_frames(trace)
  trace = trace:gsub("\n[^\n]*[/\t]kiln[%w_/]*%.lua:[^\n]*", "")
  trace = trace:gsub("\n\t%[C%][^\n]*", "")
  trace = trace:gsub("\n\t%[builtin[^\n]*", "")
  return trace
end

--- The message handler, which decides what to print for an error and how to exit. A mistake in a
--- script gets a traceback. A failure such as a compile error does not need one.
---@param failure any
---@return { text: string, status: integer }
local function report(failure)
  local lines = require "kiln.base.lines"
  local is_mistake = not errors.is_error(failure) or failure.kind == "usage"
  local text = tostring(failure)
  if is_mistake and is_script and not lines.is_traced(failure) then
    local trace = user_frames(debug.traceback("", 2))
    if trace:find "\n\t" then text = text .. trace end
  end
  local is_misuse = is_mistake and not is_script
  return { text = lines.translate(text), status = is_misuse and MISUSE or FAILURE }
end

--- Runs the command. core/cli calls this.
---@param argv string[] the command line, with the program's name at index 0
---@return integer status
function M.main(argv)
  local ok, result = xpcall(dispatch, report, argv) ---@type boolean, any
  if ok then return result or 0 end
  io.stdout:flush()
  io.stderr:write(result.text, "\n")
  return result.status
end

return M
