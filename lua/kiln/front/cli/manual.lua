-- kiln manual: prints the man page. The page is generated from the command line's parser and
-- the declarations of the settings, so it cannot fall out of date. argparse has no way to list a
-- parser's contents, so this module reads its private fields.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"
local settings = require "kiln.base.config.builtin"

local M = {}

---@param command table
function M.declare(command)
  command:description "Print the man page, for man -l - to show."
end

--- Escapes text so that roff shows it as it is. A line that begins with . or ' would be a request.
---@param text string
---@return string
local function escape(text)
  text = text:gsub("\\", "\\e")
  text = text:gsub("%-", "\\-")
  text = text:gsub("%f[^\n%z][.']", "\\&%0")
  return text
end

---@param term string
---@param meaning string
---@return string
local function definition(term, meaning)
  return (".TP\n\\fB%s\\fR\n%s"):format(escape(term), escape(meaning))
end

---@param command table
---@return string
local function synopsis(command)
  local usage = command:usage_max_width(76):get_usage():gsub("^Usage: ", ""):gsub("\n       ", "\n")
  return (".nf\n%s\n.fi"):format(escape(usage))
end

--- Adds a command's arguments and options to the page. Those without a description are left out,
--- and so is --help.
---@param page string[]
---@param command table
local function add_parameters(page, command)
  for _, parameters in ipairs { command._arguments, command._options } do
    for _, each in ipairs(parameters) do
      local label = table.concat(each:_get_label_lines(), " "):gsub("%s+", " "):match "%S.*"
      if each._description and not label:find "%-%-help$" then
        page[#page + 1] = definition(label, each:_get_description())
      end
    end
  end
end

--- Adds a subsection for each subcommand, at every depth.
---@param page string[]
---@param parent table
local function add_commands(page, parent)
  for _, command in ipairs(parent._commands) do
    page[#page + 1] = (".SS %s\n%s"):format(command:_get_fullname(), escape(command._description))
    page[#page + 1] = ".PP\n" .. synopsis(command)
    add_parameters(page, command)
    if command._epilog then page[#page + 1] = ".PP\n" .. escape(command._epilog) end
    add_commands(page, command)
  end
end

---@param parser table
function M.run(_, parser)
  local page = {
    ('.TH KILN 1 "" "kiln %s"\n.nh\n.ad l'):format(core.version),
    ".SH NAME\nkiln \\- " .. escape(parser._description:lower():sub(1, -2)),
    ".SH SYNOPSIS\n" .. synopsis(parser),
    ".SH OPTIONS\n" .. definition("-h, --help", "Show the help for kiln, or for any command."),
  }
  add_parameters(page, parser)
  page[#page + 1] = ".SH COMMANDS"
  add_commands(page, parser)
  page[#page + 1] = ".SH ENVIRONMENT\nBackends have more settings; kiln config shows them all."
  for _, name in ipairs(plain.sorted_keys(settings)) do
    page[#page + 1] = definition("KILN_" .. name:upper(), settings[name].doc)
  end
  page[#page + 1] = ".SH EXIT STATUS\n" .. escape(parser._epilog)
  print(table.concat(page, "\n"))
end

return M
