-- Computes the keys that a bundle finds a request by. A key covers all that the request says, but
-- not where its files happen to be, so that a bundle still serves a program that has been moved.
--
-- A request has up to two roots, which are the folders that may move: the caller's folder, and the
-- folder of its source file. A path inside a root is made relative to that root. Source files count
-- by their content, and artifacts by their digests. All that is hashed here is a stored format.
local artifacts = require "kiln.engine.artifacts"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

-- These are the indexes of a request's roots. A path that is in neither has NO_ROOT.
M.NO_ROOT, M.CALLER_ROOT, M.FILE_ROOT = 0, 1, 2

local ROOT_PREFIXES = { [M.CALLER_ROOT] = "./", [M.FILE_ROOT] = "<its folder>/" }
local IGNORED_OPTIONS = { "cwd", "timeout", "priority" }
local TYPES_WITH_PATHS = { path = true, paths = true, items = true }
-- This captures the start of a #line directive, and the folder of the file that it names.
local LINE_FOLDER = '(#line %d+ ")(/[^"\n]*)/'
local SHOWN_BYTES_MAX = 100
local LINES_MAX = 2000
local LINE_DIGITS = 4 -- kiln.engine.explain.nearest compares digests of this length.

--- One option or setting of a recorded request, kept to say how a miss differs from it. It gives
--- away no source text and no variable's value.
---@class kiln.RequestPart
---@field digest string
---@field shown? string the value, if it is short
---@field lines? string for a text, a short digest of each line

--- A copy of a request as it was submitted, before planning could change it.
---@class kiln.CapturedRequest
---@field backend kiln.Backend
---@field request kiln.Request
---@field texts table<string, string> for each option of type "path", the content of its file
---@field roots string[] the caller's folder, and then the source file's if there is one
---@field place string the path of the source file, or else the last of the roots
---@field artifacts table<string, kiln.Artifact> those that the request holds, by digest; this is
---filled in when a key is computed

--- Returns the type that a backend declares for an option, if it declares the option.
---@param backend kiln.Backend
---@param name string
---@return string?
function M.type_of(backend, name)
  return (backend.options[name] or {}).type
end

--- Tells whether the strings in an option may be paths.
---@param backend kiln.Backend
---@param name string
---@return boolean
function M.holds_paths(backend, name)
  return TYPES_WITH_PATHS[M.type_of(backend, name) or ""] or false
end

--- Tells whether an option or a setting is left out of a request's keys.
---@param backend kiln.Backend
---@param name string
---@return boolean
function M.is_ignored(backend, name)
  local ignored_by_backend = (backend.bundle or {}).ignores or {}
  return plain.contains(IGNORED_OPTIONS, name) or plain.contains(ignored_by_backend, name)
end

--- Copies a request, and reads its source files. This never yields, because a generator may reuse a
--- file's name for its next kernel. Source text with no file counts as being in the folder that its
--- first #line directive names.
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.CapturedRequest
function M.capture(backend, request)
  local texts = {}
  local first_file, line_folder
  for _, name in ipairs(plain.sorted_keys(request)) do
    local kind = M.type_of(backend, name)
    local value = request[name]
    if kind == "path" and plain.contains({ "file", "program" }, core.kind(value)) then
      texts[name] = files.read(value)
      first_file = first_file or value
    elseif kind == "text" and value and not line_folder then
      line_folder = select(2, value:match(LINE_FOLDER))
    end
  end
  local caller_folder = request.cwd or ""
  return {
    backend = backend,
    request = plain.deep_copy(request),
    texts = texts,
    roots = { caller_folder, first_file and first_file:match "^(.*)/" or line_folder },
    place = first_file or line_folder or caller_folder,
    artifacts = {},
  }
end

--- Splits a path into a root and the rest. If the path is in both roots, the source file's wins.
---@param roots string[] an empty string is skipped
---@param path string
---@return integer root the root's index, or NO_ROOT
---@return string rest the path relative to that root, or else the whole path
function M.split(roots, path)
  for i = #roots, 1, -1 do
    local root = roots[i]
    if root ~= "" and (path .. "/"):sub(1, #root + 1) == root .. "/" then
      return i, path:sub(#root + 2)
    end
  end
  return M.NO_ROOT, path
end

--- Returns a request's place relative to the caller's folder, or in full if it is outside that.
---@param captured kiln.CapturedRequest
---@return string
function M.relative_place(captured)
  local _, rest = M.split({ captured.roots[M.CALLER_ROOT] }, captured.place)
  return rest
end

--- Returns the text that stands for an FFI number or an artifact in a key.
---@param value any
---@param captured kiln.CapturedRequest
---@return string
local function placeholder_for(value, captured)
  if type(value) == "cdata" and tonumber(value) then
    local digits = tostring(value):match "^%-?%d+U?LL$" or plain.digits(tonumber(value) or 0)
    return ("<%s %s>"):format(ffi.typeof(value), digits)
  end
  local artifact, output = artifacts.behind(value)
  if not artifact then
    return errors.raise("usage", "it holds a %s that is not plain data", type(value))
  end
  captured.artifacts[artifact.digest] = artifact
  return ("<artifact %s%s>"):format(artifact.digest, output and " " .. output or "")
end

--- Copies a value as plain data, passing each of its strings through `rewrite`.
---@param value any
---@param captured kiln.CapturedRequest
---@param rewrite fun(text: string): string
---@return any
local function as_plain(value, captured, rewrite)
  return plain.map(value, function(leaf)
    local kind = type(leaf)
    if kind == "string" then return rewrite(leaf) end
    if kind == "number" or kind == "boolean" then return leaf end
    return placeholder_for(leaf, captured)
  end)
end

---@param text string
---@return string
local function without_line_folders(text)
  return (text:gsub(LINE_FOLDER, "%1"))
end

--- Replaces each secret's value by true. Even a digest of the value would let it be guessed at.
---@param env table
---@return table
local function without_secrets(env)
  local copy = {}
  for name, value in pairs(env) do
    local is_secret = type(name) == "string" and environment.is_secret(name)
    copy[name] = is_secret or value
  end
  return copy
end

--- Returns all the options and settings that a key covers, as plain data. Their names appear in the
--- explanation of a miss.
---@param captured kiln.CapturedRequest
---@param roots string[] what paths are made relative to
---@return table<string, any>
local function keyed_values(captured, roots)
  local backend = captured.backend
  local function relative(path)
    local root, rest = M.split(roots, path)
    if root == M.NO_ROOT then return path end
    return ROOT_PREFIXES[root] .. rest
  end
  local values = { ["the setting salt"] = config.values.salt }
  for name, value in pairs(captured.request) do
    if captured.texts[name] then
      values[name] = captured.texts[name]
      values[name .. "'s name"] = value:match "[^/]*$"
    elseif not M.is_ignored(backend, name) then
      if name == "env" then value = without_secrets(value) end
      local rewrite = M.holds_paths(backend, name) and relative or without_line_folders
      values[name] = as_plain(value, captured, rewrite)
    end
  end
  for name, setting in pairs(backend.settings or {}) do
    if not (setting.type:find "^path" or setting.is_secret or M.is_ignored(backend, name)) then
      values["the setting " .. name] = config.values[backend.name:gsub("%-", "_")][name]
    end
  end
  return values
end

--- Returns a request's distinct keys: with its paths relative to both roots, relative to only the
--- caller's folder, and as they are. There are several because a path may be inside a root on only
--- one of two machines. Raises an error if the request holds anything that cannot be keyed.
---@param captured kiln.CapturedRequest
---@return string[] keys in hexadecimal
function M.keys(captured)
  local keys = {}
  for count = #captured.roots, 0, -1 do
    local roots = { unpack(captured.roots, 1, count) }
    local key = plain.hash { captured.backend.name, keyed_values(captured, roots) }
    if not plain.contains(keys, key) then table.insert(keys, key) end
  end
  return keys
end

---@param words string[]
---@param value any
local function add_words(words, value)
  if type(value) == "string" then
    table.insert(words, value)
  elseif type(value) == "table" then
    for _, item in pairs(value) do
      add_words(words, item)
    end
  end
end

--- Lists every string that a request's key covers, in no order.
---@param captured kiln.CapturedRequest
---@param roots string[] what paths are made relative to
---@return string[]
function M.words(captured, roots)
  local words = {}
  add_words(words, keyed_values(captured, roots))
  return words
end

---@param value any
---@return string
local function show(value)
  if type(value) ~= "table" then return tostring(value) end
  local items = {}
  for i, key in ipairs(plain.sorted_keys(value)) do
    local prefix = key == i and "" or tostring(key) .. " = "
    items[i] = prefix .. show(value[key])
  end
  return "{ " .. table.concat(items, ", ") .. " }"
end

---@param text string
---@return string
local function line_digests(text)
  local list = {}
  for line in text:gmatch "([^\n]*)\n?" do
    if #list == LINES_MAX then break end
    table.insert(list, core.hex(core.hash(line)):sub(1, LINE_DIGITS))
  end
  return table.concat(list)
end

--- Describes each option and setting that a request's key covers.
---@param captured kiln.CapturedRequest
---@return table<string, kiln.RequestPart> by name
function M.parts(captured)
  local parts = {}
  for name, value in pairs(keyed_values(captured, captured.roots)) do
    local part = { digest = plain.hash(value) }
    if captured.texts[name] or M.type_of(captured.backend, name) == "text" then
      part.lines = line_digests(value)
    elseif name ~= "env" and name ~= "files" then
      local shown = show(value)
      if #shown <= SHOWN_BYTES_MAX and not shown:find "\n" then part.shown = shown end
    end
    parts[name] = part
  end
  return parts
end

return M
