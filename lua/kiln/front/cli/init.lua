-- The kiln command. Each subcommand is a module in kiln/cli/.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

---@class kiln.Command
---@field declare fun(command: table) describes it to argparse
---@field run fun(arguments: table, parser: table): integer?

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
local FAILURE, MISUSE = 1, 2

local is_script = false

---@param message string
local function misuse(message)
  io.stderr:write(message, "\n")
  os.exit(MISUSE, true)
end

--- Gives the script its arguments as the standalone interpreter would.
---@param argv string[]
local function run_script(argv)
  local script, reason = loadfile(argv[2] ~= "-" and argv[2] or nil)
  if not script then error(errors.new("usage", reason or "")) end
  local arguments = {}
  for i = 0, #argv do
    arguments[i - 2] = argv[i]
  end
  _G.arg, is_script = arguments, true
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
  local help = (argv[1] == "run" or require("kiln.base.plain").contains(COMMANDS, argv[1]))
      and " " .. argv[1]
    or ""
  if not ok then misuse(("kiln: %s\nTry 'kiln%s --help'."):format(arguments, help)) end
  if arguments.command == "run" then
    return run_script { [0] = argv[0], "run", arguments.script, unpack(arguments.arguments) }
  end
  return require("kiln.front.cli." .. arguments.command).run(arguments, parser)
end

--- A compiler's words need no traceback; a mistake in a script does.
---@param failure any
---@return { text: string, status: integer }
local function report(failure)
  local is_mistake = not errors.is_error(failure) or failure.kind == "usage"
  local trace = debug.traceback("", 2):gsub("\n[^\n]*[/\t]kiln[%w_/]*%.lua:[^\n]*", "")
  trace = trace:gsub("\n\t%[C%][^\n]*", ""):gsub("\n\t%[builtin[^\n]*", "")
  local lines = require "kiln.base.lines"
  local needs_trace = is_mistake and is_script and not lines.is_traced(failure)
  local text = tostring(failure) .. (needs_trace and trace:find "\n\t" and trace or "")
  return {
    text = lines.translate(text),
    status = is_mistake and not is_script and MISUSE or FAILURE,
  }
end

---@param argv string[]
---@return integer status
function M.main(argv)
  local ok, result = xpcall(dispatch, report, argv) ---@type boolean, any
  if ok then return result or 0 end
  io.stdout:flush()
  io.stderr:write(result.text, "\n")
  return result.status
end

return M
