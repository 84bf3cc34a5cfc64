-- Checks the parts of a plan, and puts each in the form that is hashed and run
-- (core/runner/messages.h).
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Step
---@field [integer] string|number|table|false the program and its arguments
---@field stdin? string a file to read from
---@field stdout? string a file to write to
---@field stderr? string a file to write its messages to, in place of the log
---@field status? string a file to write its exit status to; then any status will do
---@field cwd? string where to run it, in place of the scratch folder itself
---@field warm? boolean whether the plan's worker runs it; then all its words are arguments
---@field depfile? string|string[]

local STEP_FIELDS =
  { stdin = 1, stdout = 1, stderr = 1, status = 1, cwd = 1, depfile = 1, warm = 1 }
local NONE = {}

---@param format string
local function mistake(format, ...)
  errors.raise("plugin", format, ...)
end

---@param what string
---@param value table
---@param fields table<string, any>
function M.check_fields(what, value, fields)
  if type(value) ~= "table" then mistake("%s must be a table, not %s", what, type(value)) end
  for field in pairs(value) do
    if not fields[field] and (type(field) ~= "number" or fields ~= STEP_FIELDS) then
      mistake("%s has no field '%s'; %s", what, field, errors.suggest(field, fields))
    end
  end
end

---@param name any
---@param field string
---@return string
local function inner_name(name, field)
  if type(name) ~= "string" or name:find "%z" or ("/" .. name .. "/"):find "/%.?%.?/" then
    mistake("%s: '%s' must be a plain name inside the scratch folder", field, name)
  end
  return name
end

--- Nested lists as one. A table with names in it is refused, since they would be lost.
---@param nested any
---@param field string
---@return any[] list
---@return boolean all_words
local function flatten(nested, field)
  local list, all_words, key = core.flatten(nested)
  if key ~= nil then mistake("%s: expected a list, not a table with the key '%s'", field, key) end
  return list, all_words
end

---@param names any
---@param field string
---@return string[]
function M.names(names, field)
  local list = flatten(names, field)
  for i = 1, #list do
    inner_name(list[i], field)
  end
  return list
end

---@param staged table<string, string|kiln.File>
---@param origins? string[][] gains the digest and path of each that is an artifact's
---@return table list
---@return string[][] origins
function M.files(staged, origins)
  if type(staged) ~= "table" then mistake "files must be a table of names and contents" end
  local list, size = plain.sorted_keys(staged), 0 ---@type any[], integer
  for i = 1, #list do
    local name = inner_name(list[i], "files")
    local content = staged[name]
    if type(content) == "string" then
      list[i], size = { name, content }, size + #content
    elseif artifacts.is_file(content) then
      local path = content.path -- This comes first, as a rebuild may change the digest.
      list[i], origins = { name, "", content.digest }, origins or {}
      origins[#origins + 1] = { content.digest, path }
    else
      mistake("files: '%s' must be a string or an artifact:file(), not %s", name, type(content))
    end
  end
  if size > files.TEXT_MAX then errors.raise("limit", "the source is over the limit of 256 MB") end
  return list, origins or NONE
end

---@param words table nested lists
---@param field string
---@return string[]
local function arguments(words, field)
  local argv, all_words = flatten(words, field)
  for i = 1, all_words and 0 or #argv do
    local kind = type(argv[i])
    if kind == "number" then
      argv[i] = plain.digits(argv[i])
    elseif kind ~= "string" then
      mistake("%s: argument %d must be a string, not a %s", field, i, kind)
    elseif argv[i]:find("\0", 1, true) then
      errors.raise("usage", "an argument holds a NUL byte: %q", argv[i])
    end
  end
  return argv
end

---@param step kiln.Step
---@return table
local function step_fields(step)
  local function name(field)
    return step[field] and inner_name(step[field], field) or ""
  end
  local cwd = type(step.cwd) == "string" and step.cwd:match "^/%Z*$" or name "cwd"
  local words = {}
  for key, value in pairs(step) do
    if not STEP_FIELDS[key] then words[key] = value end
  end
  local argv = arguments(words, "steps")
  if not (argv[1] or step.warm) then mistake "steps: a step names no program" end
  local depfiles = M.names(step.depfile, "depfile")
  return {
    argv,
    name "stdout",
    depfiles,
    name "stdin",
    name "status",
    cwd,
    step.warm and "warm" or "",
    step.stderr and name "stderr" or nil,
  }
end

---@param steps kiln.Step[]
---@return table
local function step_list(steps)
  if type(steps) ~= "table" then mistake "steps must be a list of argument lists" end
  for key in pairs(steps) do
    local is_index = type(key) == "number" and key >= 1 and key % 1 == 0
    if not is_index then mistake("steps: expected a list, not a table with the key '%s'", key) end
  end
  local list = {}
  for i = 1, table.maxn(steps) do
    local step = steps[i]
    if step then
      M.check_fields("a step", step, STEP_FIELDS)
      list[#list + 1] = step_fields(step)
    end
  end
  return list
end

--- Steps that have been checked and encoded.
---@class kiln.Steps
---@field list table[] as in core/runner/messages.h
---@field is_warm? boolean whether any needs a worker
---@field encoded string
local Steps = {}

--- Prepares a list of steps once, for a backend to use in many plans.
---@param steps kiln.Step[]|kiln.Steps
---@return kiln.Steps
function M.steps(steps)
  if getmetatable(steps) == Steps then return steps end
  local list = step_list(steps)
  local prepared = setmetatable({ list = list, encoded = core.encode(list) }, Steps)
  for _, step in ipairs(list) do
    prepared.is_warm = prepared.is_warm or step[7] ~= ""
  end
  return prepared
end

---@param paths any
---@param cwd string?
---@return string[]
function M.paths(paths, cwd)
  local list = paths and flatten(paths, "inputs and search") or NONE
  for i, path in ipairs(list) do
    if type(path) ~= "string" then mistake("inputs and search hold paths, not a %s", type(path)) end
    list[i] = files.absolute(path, cwd)
  end
  return list
end

--- A worker runs in a folder of its own, where no relative path could name its program.
---@param words string[]
---@param cwd string?
---@return string[]
function M.worker(words, cwd)
  local argv = arguments(words, "worker")
  if argv[1] and argv[1]:find("/", 1, true) then argv[1] = files.absolute(argv[1], cwd) end
  return argv
end

return M
