-- Checks a request against the options that its backend declares, so that a mistake is reported
-- where the request is made. The backend gets a copy with defaults filled in, nested lists joined
-- and paths made absolute.
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Option
---@field type string one of the names in `TYPES` below
---@field required? boolean
---@field default? any
---@field choices? string[] the only values, or list items, that are allowed
---@field doc? string a line of help

--- A request that has been checked. It has the backend's own options beside these.
---@class kiln.Request
---@field name? string a label for messages and statistics
---@field env? table variables for the steps
---@field timeout? number in seconds
---@field priority? number a higher one is built sooner
---@field only_if_cached? boolean whether a miss is an error; it is removed before planning
---@field cwd? string the caller's folder when the request was made
---@field made_from? table<string, kiln.File> the outputs given in place of text, by option
---@field [string] any

--- Every backend has these options.
---@type table<string, kiln.Option>
M.COMMON = {
  name = { type = "string" },
  env = { type = "table" },
  timeout = { type = "number" },
  priority = { type = "number" },
  only_if_cached = { type = "boolean" },
}

---@param value any
---@return table?
---@return string?
local function read_items(value)
  local list, _, key = core.flatten(value)
  if key ~= nil then return nil, ("a list, not a table with the key '%s'"):format(key) end
  return list
end

---@param value any
---@return string[]?
---@return string?
local function read_strings(value)
  local list, expected = read_items(value)
  if not list then return nil, expected end
  for i, item in ipairs(list) do
    if type(item) == "number" then
      list[i] = plain.digits(item)
    elseif type(item) ~= "string" then
      return nil, "a list of strings, with no " .. errors.type_of(item)
    end
  end
  return list
end

---@param kind type
---@return fun(value: any): any, string?
local function exactly(kind)
  return function(value)
    if value ~= value then return nil, ("a %s, not NaN"):format(kind) end
    if type(value) ~= kind then
      return nil, ("a %s, not a %s"):format(kind, errors.type_of(value))
    end
    return value
  end
end

--- Has a reader for each type of option. A reader returns the value as the backend gets it, or else
--- nil and a description of what the value should have been.
---@type table<string, fun(value: any, cwd: string?): any, string?>
M.TYPES = {
  string = exactly "string",
  number = exactly "number",
  boolean = exactly "boolean",
  items = read_items,
  any = function(value)
    return value
  end,
}

--- Tells whether a value is the result of another request, or will be.
---@param value any
---@return boolean
local function is_result(value)
  if type(value) ~= "table" then return false end
  return futures.is_future(value) or artifacts.is_artifact(value) or artifacts.is_file(value)
end

--- engine/inputs.lua later replaces an artifact by its text.
function M.TYPES.text(value)
  if is_result(value) then return value end
  local text, expected = M.TYPES.string(value)
  return text and files.as_text(text, "the source"), expected
end

function M.TYPES.list(value)
  if type(value) == "string" and value:find "%s" then
    return nil, 'a list with one item for each argument, as in { "-O2", "-g" }'
  end
  return read_strings(value)
end

function M.TYPES.path(value, cwd)
  if is_result(value) then
    return nil, "a path; give an artifact as 'source', or give its :path()"
  end
  local path, expected = M.TYPES.string(value)
  return path and files.absolute(path, cwd), expected
end

function M.TYPES.paths(value, cwd)
  local list, expected = read_strings(value)
  if not list then return nil, expected end
  for i, path in ipairs(list) do
    list[i] = files.absolute(path, cwd)
  end
  return list
end

--- A table is copied, since the caller may change it before the artifact is loaded. A lone artifact
--- stands for a list of one, as it does among items.
function M.TYPES.table(value)
  if is_result(value) then return { value } end
  if type(value) ~= "table" then return nil, "a table, not a " .. errors.type_of(value) end
  return (plain.copy(value))
end

function M.TYPES.functions(value)
  library.check(value)
  return M.TYPES.table(value)
end

---@param backend kiln.Backend
---@param name any
local function refuse_unknown(backend, name)
  local known = core.flatten { plain.sorted_keys(backend.options), plain.sorted_keys(M.COMMON) }
  errors.unknown(backend.name .. " has no option", name, known)
end

--- Returns one option's value as the backend gets it, or raises an error.
---@param backend kiln.Backend
---@param name string
---@param value any
---@param cwd string?
---@return any
local function read(backend, name, value, cwd)
  local option = backend.options[name] or M.COMMON[name] or refuse_unknown(backend, name)
  local result, expected = M.TYPES[option.type](value, cwd)
  if result == nil then
    errors.raise("usage", "%s: '%s' must be %s", backend.name, name, expected)
  end
  if not option.choices then return result end
  for _, item in ipairs(type(result) == "table" and result or { result }) do
    if not plain.contains(option.choices, item) then
      local hint = errors.suggest(item, option.choices)
      errors.raise("usage", "%s: '%s' cannot be '%s'; %s", backend.name, name, item, hint)
    end
  end
  return result
end

local LISTS = { list = true, paths = true, items = true }
local BOOLEANS = { ["true"] = true, ["false"] = false }

--- Converts text to a number only if no spelling is lost, as for "4" but not "04" or "4.0".
---@param text string
---@return number|string
local function number_or_text(text)
  local number = text:find "^%-?%d" and tonumber(text)
  return number and plain.digits(number) == text and number or text
end

--- Sets an option from text, for callers that have no other type, such as the command line. A list
--- gains the text as an item, and a table gains "KEY=VALUE" as a field.
---@param given table the request that is being put together
---@param backend kiln.Backend
---@param name string
---@param text string
function M.add_text(given, backend, name, text)
  local kind = (backend.options[name] or M.COMMON[name] or {}).type
  if LISTS[kind] or kind == "table" or kind == "functions" then
    local key, value = text:match "^([^=]+)=(.*)$"
    if type(given[name]) ~= "table" then given[name] = { given[name] } end
    if LISTS[kind] or not key then
      table.insert(given[name], text)
    else
      given[name][key] = number_or_text(value)
    end
  elseif kind == "boolean" and BOOLEANS[text] ~= nil then
    given[name] = BOOLEANS[text]
  else
    given[name] = kind == "number" and tonumber(text) or text
  end
end

local SCALARS = { string = true, number = true, boolean = true }
local fallbacks = setmetatable({}, { __mode = "k" })

--- Lists what to do about each option that a request may lack, so that a request need not visit all
--- of a backend's options. A scalar default is given as its checked value. An option that is
--- required, or whose default must be read anew for each request, is given as its declaration.
---@param backend kiln.Backend
---@return table<string, any>
local function fallbacks_of(backend)
  local by_name = {}
  for name, option in pairs(backend.options) do
    if option.default ~= nil and SCALARS[option.type] and not option.required then
      by_name[name] = read(backend, name, option.default)
    elseif option.default ~= nil or option.required then
      by_name[name] = option
    end
  end
  fallbacks[backend] = by_name
  return by_name
end

---@param backend kiln.Backend
---@param name string
---@param fallback any
---@param cwd string?
---@return any
local function fill_in(backend, name, fallback, cwd)
  if type(fallback) ~= "table" then return fallback end
  if fallback.required then
    errors.raise("usage", "%s needs the option '%s'", backend.name, name)
  end
  return read(backend, name, fallback.default, cwd)
end

-- This is no field of a request, because backends and bundles go through all of its fields.
local has_relative_file = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Request, true>

--- Says whether the caller gave a request's option `file` as a relative path.
---@param request kiln.Request as the backend got it
---@return boolean
function M.has_relative_file(request)
  return has_relative_file[request] or false
end

--- Returns a checked copy of a request, or raises an error that names the option at fault.
---@param backend kiln.Backend
---@param given table the request as the caller wrote it
---@param cwd? string where relative paths start; the current folder by default
---@return kiln.Request
function M.check(backend, given, cwd)
  if type(given) ~= "table" then
    errors.raise("usage", "a %s request is a table, such as { source = ... }", backend.name)
  end
  local request = { cwd = cwd or core.cwd() }
  for name, value in pairs(given) do
    request[name] = read(backend, name, value, request.cwd)
    if is_result(value) and (backend.options[name] or M.COMMON[name]).type == "text" then
      request.made_from = request.made_from or {}
      request.made_from[name] = value
    end
    if name == "file" and request.file ~= value then has_relative_file[request] = true end
  end
  for name, fallback in pairs(fallbacks[backend] or fallbacks_of(backend)) do
    if request[name] == nil then request[name] = fill_in(backend, name, fallback, request.cwd) end
  end
  if request.timeout and request.timeout <= 0 then
    errors.raise("usage", "%s: 'timeout' must be above 0 seconds", backend.name)
  end
  return request
end

return M
