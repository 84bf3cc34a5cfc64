-- What a request is known by in a bundle: all that it says, but for where its files happen to be.
local artifacts = require "kiln.engine.artifacts"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

local IGNORED = { "cwd", "timeout", "priority" }
local HOLD_PATHS = { path = true, paths = true, items = true }
local LINE_FOLDER = '(#line %d+ ")(/[^"\n]*)/'
local SHOWN_MAX, LINES_MAX = 100, 2000

M.LINE_DIGITS = 4

--- One option or setting, in a form that can be compared, and gives no source or variable away.
---@class kiln.RequestPart
---@field digest string
---@field shown? string its value, if that is short
---@field lines? string of a text, a short digest of each line

--- A request as it was at submit, before a plan could change it.
---@class kiln.Asked
---@field backend kiln.Backend
---@field request kiln.Request
---@field texts table<string, string> the files that its `path` options name
---@field roots string[] the folders that may move: the caller's, and its source file's
---@field place string
---@field artifacts table<string, kiln.Artifact> those in it, by digest, once it has a key

---@param backend kiln.Backend
---@param name string
---@return string?
function M.type_of(backend, name)
  return (backend.options[name] or {}).type
end

---@param backend kiln.Backend
---@param name string
---@return boolean
function M.holds_paths(backend, name)
  return HOLD_PATHS[M.type_of(backend, name) or ""] or false
end

---@param backend kiln.Backend
---@param name string
---@return boolean
function M.is_ignored(backend, name)
  return plain.contains(IGNORED, name) or plain.contains((backend.bundle or {}).ignores or {}, name)
end

--- Waits for nothing, since a generator may reuse a file's name for the next kernel.
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Asked
function M.capture(backend, request)
  local asked =
    { backend = backend, request = plain.deep_copy(request), texts = {}, artifacts = {} }
  local file, named_folder
  for _, name in ipairs(plain.sorted_keys(request)) do
    local kind, value = M.type_of(backend, name), request[name]
    if kind == "path" and plain.contains({ "file", "program" }, core.kind(value)) then
      asked.texts[name], file = files.read(value), file or value
    end
    for _, folder in (kind == "text" and value or ""):gmatch(LINE_FOLDER) do
      named_folder = named_folder or folder
    end
  end
  asked.roots = { request.cwd or "", file and file:match "^(.*)/" or named_folder }
  asked.place = file or named_folder or asked.roots[1]
  return asked
end

--- Which root a path is in, the source file's for choice, and the rest of it; or 0, and all of it.
---@param roots string[]
---@param path string
---@return integer
---@return string
function M.split(roots, path)
  for i = #roots, 1, -1 do
    local root = roots[i]
    if root ~= "" and (path .. "/"):sub(1, #root + 1) == root .. "/" then
      return i, path:sub(#root + 2)
    end
  end
  return 0, path
end

--- Its place, as seen from the caller's folder.
---@param asked kiln.Asked
---@return string
function M.near(asked)
  return (select(2, M.split({ asked.roots[1] }, asked.place)))
end

---@param value any
---@param asked kiln.Asked
---@return string
local function stand_in(value, asked)
  if type(value) == "cdata" and tonumber(value) then
    local digits = tostring(value):match "^%-?%d+U?LL$" or plain.digits(tonumber(value) or 0)
    return ("<%s %s>"):format(ffi.typeof(value), digits)
  end
  local artifact, output = artifacts.behind(value)
  if not artifact then
    return errors.raise("usage", "it holds a %s that is not plain data", type(value))
  end
  asked.artifacts[artifact.digest] = artifact
  return ("<artifact %s%s>"):format(artifact.digest, output and " " .. output or "")
end

--- Returns a value as plain data, with each of its strings passed through `rewrite`.
---@param value any
---@param asked kiln.Asked
---@param rewrite fun(text: string): string
---@return any
local function as_plain(value, asked, rewrite)
  return plain.map(value, function(leaf)
    local kind = type(leaf)
    if kind == "string" then return rewrite(leaf) end
    if kind == "number" or kind == "boolean" then return leaf end
    return stand_in(leaf, asked)
  end)
end

---@param text string
---@return string
local function without_line_folders(text)
  return (text:gsub(LINE_FOLDER, "%1"))
end

--- A secret's value is left out even of a digest, which would let it be guessed at.
---@param env table
---@return table
local function without_secrets(env)
  local rest = {}
  for name, value in pairs(env) do
    rest[name] = type(name) == "string" and environment.is_secret(name) or value
  end
  return rest
end

--- All that counts, as plain data by name. Paths are taken from `roots`.
---@param asked kiln.Asked
---@param roots string[]
---@return table<string, any>
local function values_of(asked, roots)
  local backend, values = asked.backend, { ["the setting salt"] = config.values.salt }
  local function moved(path)
    local root, rest = M.split(roots, path)
    return root == 0 and path or (root == 1 and "./" or "<its folder>/") .. rest
  end
  for name, value in pairs(asked.request) do
    if asked.texts[name] then
      values[name], values[name .. "'s name"] = asked.texts[name], value:match "[^/]*$"
    elseif not M.is_ignored(backend, name) then
      local rewrite = M.holds_paths(backend, name) and moved or without_line_folders
      values[name] = as_plain(name == "env" and without_secrets(value) or value, asked, rewrite)
    end
  end
  for name, setting in pairs(backend.settings or {}) do
    if not (setting.type:find "^path" or setting.is_secret or M.is_ignored(backend, name)) then
      values["the setting " .. name] = config.values[backend.name:gsub("%-", "_")][name]
    end
  end
  return values
end

--- Its keys: with its paths taken from both roots, from the caller's folder, and as they are. A
--- path may lie in a root on only one of two machines.
---@param asked kiln.Asked
---@return string[]
function M.keys(asked)
  local keys = {}
  for count = #asked.roots, 0, -1 do
    local key =
      plain.hash { asked.backend.name, values_of(asked, { unpack(asked.roots, 1, count) }) }
    keys[#keys + 1] = not plain.contains(keys, key) and key or nil
  end
  return keys
end

---@param words string[]
---@param value any
local function add_words(words, value)
  if type(value) == "string" then words[#words + 1] = value end
  for _, item in pairs(type(value) == "table" and value or {}) do
    add_words(words, item)
  end
end

--- Every string in it that counts. Paths are taken from `roots`.
---@param asked kiln.Asked
---@param roots string[]
---@return string[]
function M.words(asked, roots)
  local words = {}
  add_words(words, values_of(asked, roots))
  return words
end

---@param value any
---@return string
local function show(value)
  if type(value) ~= "table" then return tostring(value) end
  local items = {}
  for i, key in ipairs(plain.sorted_keys(value)) do
    items[i] = (key == i and "" or tostring(key) .. " = ") .. show(value[key])
  end
  return "{ " .. table.concat(items, ", ") .. " }"
end

---@param text string
---@return string
local function line_digests(text)
  local list = {}
  for line in text:gmatch "([^\n]*)\n?" do
    if #list == LINES_MAX then break end
    list[#list + 1] = core.hex(core.hash(line)):sub(1, M.LINE_DIGITS)
  end
  return table.concat(list)
end

---@param asked kiln.Asked
---@return table<string, kiln.RequestPart>
function M.parts(asked)
  local parts = {}
  for name, value in pairs(values_of(asked, asked.roots)) do
    local is_text = asked.texts[name] or M.type_of(asked.backend, name) == "text"
    local shown = not is_text and name ~= "env" and name ~= "files" and show(value)
    parts[name] = {
      digest = plain.hash(value),
      shown = shown and #shown <= SHOWN_MAX and not shown:find "\n" and shown or nil,
      lines = is_text and line_digests(value) or nil,
    }
  end
  return parts
end

return M
