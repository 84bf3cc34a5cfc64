-- kiln manual: the man page, made from the parser and the settings' declarations.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"
local settings = require "kiln.base.config.builtin"

local M = {}

---@param command table
function M.declare(command)
  command:description "Print the man page, for man -l - to show."
end

--- Text that roff will show as it is.
---@param text string
---@return string
local function escape(text)
  return (("\n" .. text):gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("\n([.'])", "\n\\&%1"):sub(2))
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

--- Its arguments and options, but for those that their names explain, and --help.
---@param page string[]
---@param command table
local function add_parameters(page, command)
  for _, parameters in ipairs { command._arguments, command._options } do
    for _, each in ipairs(parameters) do
      local label = table.concat(each:_get_label_lines(), " "):gsub("%s+", " "):match "%S.*"
      local is_notable = each._description and not label:find "%-%-help$"
      page[#page + 1] = is_notable and definition(label, each:_get_description()) or nil
    end
  end
end

---@param page string[]
---@param parent table
local function add_commands(page, parent)
  for _, command in ipairs(parent._commands) do
    page[#page + 1] = (".SS %s\n%s"):format(command:_get_fullname(), escape(command._description))
    page[#page + 1] = ".PP\n" .. synopsis(command)
    add_parameters(page, command)
    page[#page + 1] = command._epilog and ".PP\n" .. escape(command._epilog)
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
