-- Checks the parts of a plan, and puts each in the form that is hashed and sent to the runner.
-- core/runner/messages.h has the grammar of that form. A mistake here is the backend's, so most
-- errors have the kind "plugin".
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

--- A step as a backend writes it. Files are named relative to the scratch folder.
---@class kiln.Step
---@field [integer] string|number|table|false the program and its arguments, perhaps in nested lists
---@field stdin? string a file to read from
---@field stdout? string a file to write to
---@field stderr? string a file to write its messages to, in place of the log
---@field status? string a file to write its exit status to; then any status counts as success
---@field cwd? string where to run it, in place of the scratch folder itself
---@field warm? boolean whether the plan's worker runs it; then all its words are arguments
---@field depfile? string|string[] files in which it declares its dependencies, in make's syntax
---@field command? string a file whose lines are the step's first words; not for a plan's own steps
---@field replace? table<string, string> words to put in place of some of those lines
---@field fallback? boolean whether it runs only if the step before fails; not for those either

--- A step that has been checked.
---@class kiln.CheckedStep
---@field argv string[]
---@field stdin? string
---@field stdout? string
---@field stderr? string
---@field status? string
---@field cwd? string
---@field command? string
---@field replacements? string[] a line of `command` and the word to put in its place, and so on
---@field is_warm boolean
---@field is_fallback boolean
---@field depfiles string[]

--- A list of steps that has been checked and encoded.
---@class kiln.Steps
---@field list kiln.CheckedStep[]
---@field is_warm boolean whether any step needs a worker
---@field is_for_shortcut boolean whether any step has a field that a plan's own steps may not have
---@field encoded string
local Steps = {}

local STEP_FIELDS = {
  [1] = true,
  stdin = true,
  stdout = true,
  stderr = true,
  status = true,
  cwd = true,
  depfile = true,
  warm = true,
  command = true,
  replace = true,
  fallback = true,
}
local NONE = {}

---@param format string
local function mistake(format, ...)
  errors.raise("plugin", format, ...)
end

--- Raises an error if a part of a plan is not a table, or has an unknown field.
---@param subject string what the message calls the part
---@param part any
---@param known kiln.Fields
function M.check_fields(subject, part, known)
  local message = errors.find_field_mistake(subject, part, known)
  if message then mistake("%s", message) end
end

--- Returns a name, after checking that it cannot lead outside the scratch folder.
---@param name any
---@param field string the plan's field, for the message
---@return string
local function check_name(name, field)
  if type(name) ~= "string" or name:find "%z" or ("/" .. name .. "/"):find "/%.?%.?/" then
    mistake("%s: '%s' must be a plain name inside the scratch folder", field, name)
  end
  return name
end

--- Joins nested lists into one. A table with named fields is refused, since they would be lost.
---@param nested any
---@param field string the plan's field, for the message
---@return any[] list
---@return boolean are_all_words whether every item is a string without NULs
local function flatten(nested, field)
  local list, are_all_words, key = core.flatten(nested)
  if key ~= nil then mistake("%s: expected a list, not a table with the key '%s'", field, key) end
  return list, are_all_words
end

--- Checks the names of files in the scratch folder.
---@param names any a name, or nested lists of names
---@param field string the plan's field, for the message
---@return string[]
function M.names(names, field)
  local list = flatten(names, field)
  for i = 1, #list do
    check_name(list[i], field)
  end
  return list
end

--- Checks the files to stage. An artifact's file is listed by its digest, so that the key does not
--- depend on where the artifact is.
---@param staged table<string, string|kiln.File|kiln.Piece[]> contents by name
---@param origins? string[][] a list to add to
---@param takes_pieces? boolean whether a content may be a list of pieces, as a shortcut's may
---@return table list sorted by name, with {name, content} or {name, "", digest} for each file
---@return string[][] origins {digest, path} for each file that is an artifact's
function M.files(staged, origins, takes_pieces)
  if type(staged) ~= "table" then mistake "files must be a table of names and contents" end
  local list = plain.sorted_keys(staged) ---@type any[]
  local size = 0
  for i = 1, #list do
    local name = check_name(list[i], "files")
    local content = staged[name]
    if type(content) == "string" then
      list[i] = { name, content }
      size = size + #content
    elseif artifacts.is_file(content) then
      local path = content.path -- This comes first, as it may rebuild and so change the digest.
      list[i] = { name, "", content.digest }
      origins = origins or {}
      table.insert(origins, { content.digest, path })
    elseif takes_pieces and type(content) == "table" and content[1] then
      list[i] = { name, content }
      size = size + core.joined_size(content --[[@as table]])
    else
      mistake("files: '%s' must be a string or an artifact:file(), not %s", name, type(content))
    end
  end
  if size > files.TEXT_MAX then errors.raise("limit", "the source is over the limit of 256 MB") end
  return list, origins or NONE
end

--- Checks the words of a command, and returns them as one list of strings.
---@param words table nested lists of strings and numbers
---@param field string the plan's field, for the message
---@return string[]
function M.arguments(words, field)
  local argv, are_all_words = flatten(words, field)
  if are_all_words then return argv end
  for i, word in ipairs(argv) do
    if type(word) == "number" then
      argv[i] = plain.digits(word)
    elseif type(word) ~= "string" then
      mistake("%s: argument %d must be a string, not a %s", field, i, type(word))
    elseif word:find("\0", 1, true) then
      errors.raise("usage", "an argument holds a NUL byte: %q", word)
    end
  end
  return argv
end

---@param step kiln.Step one with a `replace`
---@return string[]
local function check_replacements(step)
  if not step.command or type(step.replace) ~= "table" then
    mistake "steps: 'replace' is a table of words, for a step with a 'command'"
  end
  local list = {}
  for line, word in pairs(step.replace) do
    if type(line) ~= "string" or type(word) ~= "string" then
      mistake "steps: 'replace' maps strings to strings"
    end
    table.insert(list, { line, word })
  end
  return M.arguments(list, "replace")
end

---@param step kiln.Step
---@return kiln.CheckedStep
local function check_step(step)
  M.check_fields("a step", step, STEP_FIELDS)
  local function optional_name(field)
    return step[field] and check_name(step[field], field) or nil
  end
  local absolute_cwd = type(step.cwd) == "string" and step.cwd:match "^/%Z*$"
  local cwd = absolute_cwd or optional_name "cwd"
  local words = {}
  for key, value in pairs(step) do
    if type(key) == "number" then words[key] = value end
  end
  local argv = M.arguments(words, "steps")
  if not (argv[1] or step.warm or step.command) then mistake "steps: a step names no program" end
  return {
    argv = argv,
    depfiles = M.names(step.depfile, "depfile"),
    stdin = optional_name "stdin",
    stdout = optional_name "stdout",
    stderr = optional_name "stderr",
    status = optional_name "status",
    cwd = cwd,
    command = optional_name "command",
    replacements = step.replace and check_replacements(step) or nil,
    is_warm = step.warm and true or false,
    is_fallback = step.fallback and true or false,
  }
end

--- Stored keys are hashes of this list, so its order must not change. The fields from `stderr` on
--- are left out when they are not set, since the first release's steps did not have them.
---@param step kiln.CheckedStep
---@return table
local function as_list(step)
  local list = {
    step.argv,
    step.stdout or "",
    step.depfiles,
    step.stdin or "",
    step.status or "",
    step.cwd or "",
    step.is_warm and "warm" or "",
    step.stderr,
  }
  if step.command or step.is_fallback then
    if not step.stderr then table.insert(list, "") end
    table.insert(list, step.command or "")
    table.insert(list, step.is_fallback and "fallback" or "")
    list[#list + 1] = step.replacements
  end
  return list
end

--- Checks and encodes a list of steps. A backend can do this once and use the result in many plans.
---@param steps kiln.Step[]|kiln.Steps nil and false items are skipped
---@return kiln.Steps
function M.steps(steps)
  if getmetatable(steps) == Steps then return steps end
  if type(steps) ~= "table" then mistake "steps must be a list of argument lists" end
  for key in pairs(steps) do
    local is_index = type(key) == "number" and key >= 1 and key % 1 == 0
    if not is_index then mistake("steps: expected a list, not a table with the key '%s'", key) end
  end
  local checked = { list = {}, is_warm = false, is_for_shortcut = false }
  local lists = {}
  for i = 1, table.maxn(steps) do
    if steps[i] then
      local step = check_step(steps[i])
      if step.is_fallback and not lists[1] then mistake "steps: the first cannot be a fallback" end
      if step.command or step.is_fallback then checked.is_for_shortcut = true end
      table.insert(checked.list, step)
      table.insert(lists, as_list(step))
      checked.is_warm = checked.is_warm or step.is_warm
    end
  end
  checked.encoded = core.encode(lists)
  return setmetatable(checked, Steps)
end

--- Gives the steps that run one list and then another.
---@param first kiln.Step[]|kiln.Steps
---@param second kiln.Step[]|kiln.Steps
---@return kiln.Steps
function M.joined_steps(first, second)
  local head = M.steps(first)
  local tail = M.steps(second)
  return setmetatable({
    list = table.move(tail.list, 1, #tail.list, #head.list + 1, { unpack(head.list) }),
    is_warm = head.is_warm or tail.is_warm,
    is_for_shortcut = head.is_for_shortcut or tail.is_for_shortcut,
    encoded = head.encoded .. tail.encoded,
  }, Steps)
end

--- Checks a plan's `inputs`, `search` or `noise`, and makes the paths absolute.
---@param paths any nested lists of paths, or nil
---@param cwd string? the folder that relative paths start from
---@param field? string the plan's field, for the message
---@return string[]
function M.paths(paths, cwd, field)
  if not paths then return NONE end
  field = field or "inputs and search"
  local list = flatten(paths, field)
  for i, path in ipairs(list) do
    if type(path) ~= "string" then mistake("%s: expected paths, not a %s", field, type(path)) end
    list[i] = files.absolute(path, cwd)
  end
  return list
end

--- Checks a worker's command. A worker runs in a folder of its own, so a relative path to its
--- program is made absolute.
---@param words string[]
---@param cwd string? the folder that a relative path starts from
---@return string[]
function M.worker(words, cwd)
  local argv = M.arguments(words, "worker")
  if argv[1] and argv[1]:find("/", 1, true) then argv[1] = files.absolute(argv[1], cwd) end
  return argv
end

return M
