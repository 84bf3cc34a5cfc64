-- kiln plugin: helps the author of a backend. `new` writes a working backend to start from, and
-- `check` runs the conformance suite in conformance.lua.
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local report = require "kiln.front.cli.report"
local shell = require "kiln.engine.shell"

local M = {}

-- NAME, GROUP and VARIABLE stand for the backend's name, as it is spelt in each place.
local TEMPLATE = [==[
-- A start for the NAME backend: it builds C. Put your own toolchain's command in `steps`.
local kiln = require "kiln"

return {
  name = "NAME",
  options = {
    source = { type = "text", required = true },
    flags = { type = "list", default = { "-O2" } },
    functions = { type = "functions", default = {} },
  },
  -- This is kiln.config.GROUP.compiler, and the variable KILN_VARIABLE_COMPILER.
  settings = { compiler = { type = "string", default = "cc", doc = "the program to run" } },
  plan = function(request)
    local compiler = kiln.config.GROUP.compiler
    return {
      files = { ["kernel.c"] = request.source },
      steps = { { compiler, request.flags, "-shared", "-fPIC", "kernel.c", "-o", "kernel.so" } },
      outputs = { "kernel.so" },
    }
  end,
  load = function(artifact, request)
    return kiln.library(artifact:path "kernel.so", request.functions)
  end,
  -- For kiln doctor.
  probe = function()
    return kiln.run({ kiln.config.GROUP.compiler, "--version" }).stdout:match "[^\n]*"
  end,
  -- For kiln plugin check.
  examples = {
    good = { source = "int one(void) { return 1; }", functions = { one = "int (void)" } },
    bad = { source = "this is not C" },
  },
}
]==]

---@param command table
function M.declare(command)
  command:description("Start a backend of your own, or check one."):command_target "action"
  local new = command:command("new", "Write NAME.lua, a working backend to start from.")
  new:argument "name"
  new:option("-o --output", "The folder to write it in.", ".")
  local check = command:command("check", "Run the conformance suite on a backend.")
  check:argument("name", "A backend, or the path of its file or folder. One here is tried first.")
  check:option("--good", "A source file that builds, in place of the backend's example.")
  check:option("--bad", "A source file that does not.")
  report.declare(check)
end

--- Raises an error unless a new backend can have a name. A Lua keyword will not do, because
--- kiln.config.GROUP would not parse.
---@param name string
---@param group string the name of its group of settings
local function check_name(name, group)
  if not name:find "^%a[%w_-]*$" or not load("return _." .. group) then
    local format = "a backend's name is a letter, then letters, digits, - and _; not '%s'"
    errors.raise("usage", format, name)
  elseif backends.is_built_in(name) then
    errors.raise("usage", "'%s' is a built-in backend: choose another name", name)
  elseif config.is_reserved(group) then
    errors.raise("usage", "kiln.config.%s is taken: choose another name", group)
  end
end

---@param arguments table
local function new(arguments)
  local name = arguments.name:gsub("%.lua$", "")
  local group = name:gsub("%-", "_")
  local path = files.absolute(arguments.output) .. "/" .. name .. ".lua"
  check_name(name, group)
  if core.kind(path) then errors.raise("usage", "%s is there already", path) end
  local source = TEMPLATE:gsub("%u%u+", { NAME = name, GROUP = group, VARIABLE = group:upper() })
  files.write(path, source)
  print("wrote " .. path)
  print(("check it with: kiln plugin check %s"):format(shell.quote(path)))
  print(("use it with:   export KILN_PLUGIN_PATH=%s"):format(shell.quote(path:match "^(.*)/")))
end

---@param arguments table
---@return integer?
function M.run(arguments)
  if arguments.action == "new" then return new(arguments) end
  return report.findings(arguments, require("kiln.front.cli.conformance").check(arguments))
end

return M
