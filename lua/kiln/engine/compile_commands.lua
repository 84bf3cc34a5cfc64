-- Implements the setting `compile_commands`: writes Clang's JSON Compilation Database, from which
-- editors and analysers learn how each source is compiled. A backend says what the command is. It
-- is asked when a request is planned, so a cache hit is listed too.
--
-- A source or a header that is not a file of the user's is copied into a folder beside the
-- database, since the tools must be able to open it after the run. The folder is named by its
-- contents, so equal runs write equal databases.
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local json_lists = require "kiln.base.json_lists"
local parts = require "kiln.engine.plan.parts"

local M = {}

local COPIES = ".files/" -- This follows the database's path, to name the folder of the copies.

---@class kiln.CompileCommand
---@field file string the source's absolute path
---@field arguments table a command that compiles it in the request's folder, as nested lists

local databases = {} ---@type table<string, { list: kiln.JsonList, has: table<string, true> }>

--- Copies some files into a folder that lasts.
---@param database string the database's path
---@param contents table<string, string|kiln.File> as in a plan's `files`
---@return string folder with a closing slash
local function keep(database, contents)
  local folder = database .. COPIES .. core.hex(core.digest((parts.files(contents)))) .. "/"
  for name, content in pairs(contents) do
    local path = folder .. name
    if type(content) == "string" then
      if files.read(path) ~= content then files.write(path, content) end
    elseif not core.kind(path) then
      files.replace(path, function(draft)
        return select(2, core.copy(content.path, draft))
      end)
    end
  end
  return folder
end

---@param job kiln.Job
---@param path string the database's
---@return string? entry as JSON, or nil if the request compiles nothing
local function entry_of(job, path)
  local function keep_files(contents)
    return keep(path, contents)
  end
  local command = job.backend.compile_command(job.request, keep_files) ---@type kiln.CompileCommand?
  if not command then return nil end
  if type(command.file) ~= "string" then
    errors.raise("plugin", "compile_command must return a table with a file and arguments")
  end
  local entry = {
    directory = job.request.cwd or "/",
    file = command.file,
    arguments = parts.arguments(command.arguments, "compile_command"),
  }
  return json.encode(entry, { order = { "directory", "file" }, keep_bytes = true })
end

--- Adds a job's command to the database, unless that has it already.
---@param job kiln.Job
---@param setting string the database's path, as the setting gives it
function M.add(job, setting)
  if not job.backend.compile_command then return end
  local path = json_lists.path(setting)
  local entry = backends.call(job.backend, entry_of, job, path)
  if not entry then return end
  if not databases[path] then
    core.make_parents(path)
    databases[path] = { list = json_lists.create(path, "[", "]"), has = {} }
  end
  local database = databases[path]
  if not database.has[entry] then database.list:append(entry) end
  database.has[entry] = true
end

return M
