-- kiln package: builds a package's description with the `package` backend, and copies the outputs
-- to a folder of the user's. That folder may hold the user's own files, so the command keeps a
-- ledger there, .NAME.kiln, and replaces a file only if the ledger shows that the command wrote it.
--
--   ledger = { DIGEST " " FILE "\n" }, sorted
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local report = require "kiln.front.cli.report"

local M = {}

---@param command table
function M.declare(command)
  command:description "Build kernels and constants into a library that needs no kiln."
  command:epilog "For example: kiln package model.lua -o out"
  command:argument("manifest", "A Lua file that returns what to package.")
  command:option("-o --output", "The folder to write to."):count(1)
  command:flag("--force", "Replace files that this command did not write, or that were edited.")
  report.declare(command)
end

--- Builds the package that a file describes. Relative paths in the file start from its own folder.
---@param path string
---@return kiln.Artifact
local function build(path)
  local folder = files.absolute(path):match "^(.*/)":gsub("(.)/$", "%1")
  local chunk, reason = load(files.read_text(path), "@" .. path, "t")
  if not chunk then return errors.raise("usage", "%s", reason) end
  local given = chunk(folder)
  if type(given) ~= "table" then
    errors.raise("usage", '%s must end with: return { name = "...", kernels = { ... } }', path)
  end
  local backend = backends.get "package"
  return engine.start(backend, options.check(backend, given, folder), given):wait()
end

--- Returns a file's digest, or "other" for what is not a regular file, or nil if nothing is there.
---@param path string
---@return string?
local function digest_at(path)
  local digest = caches.current().store:digest(path)
  if digest then return core.hex(digest) end
  return core.kind(path) and "other" or nil
end

--- Copies a file over another atomically, so that a running program keeps the old file.
---@param from string
---@param to string
local function replace(from, to)
  files.replace(to, function(draft)
    local ok, reason = core.copy(from, draft)
    return not ok and reason or nil
  end)
end

--- Returns the set of a ledger's lines. It is empty if there is no ledger.
---@param path string
---@return table<string, true>
local function read_ledger(path)
  local lines = {}
  for line in (files.read(path) or ""):gmatch "%x+ [^\n]+" do
    lines[line] = true
  end
  return lines
end

---@param path string
---@param lines table<string, true>
local function write_ledger(path, lines)
  files.write(path, table.concat(plain.sorted_keys(lines), "\n") .. "\n")
end

--- Returns the names of the outputs that must be copied, and adds every output to the ledger.
--- Raises an error if a copy would replace a file that the ledger does not list.
---@param digests table<string, string> the digest of each output, by name
---@param folder string
---@param ledger table<string, true>
---@param may_replace_any boolean
---@return string[]
local function changes(digests, folder, ledger, may_replace_any)
  local names = {}
  for _, name in ipairs(plain.sorted_keys(digests)) do
    local old = digest_at(folder .. "/" .. name)
    ledger[digests[name] .. " " .. name] = true
    if old and not (may_replace_any or ledger[old .. " " .. name]) then
      local format = "%s/%s is not as kiln package left it: move it, or give --force"
      errors.raise("usage", format, folder, name)
    end
    if old ~= digests[name] then names[#names + 1] = name end
  end
  return names
end

--- Drops from the ledger each file that has gone or changed. A package that is written as sources
--- has a folder NAME-parts, where an old header could shadow a new one. So this also removes the
--- files there that an earlier run wrote and this run did not, unless they have been edited.
---@param digests table<string, string> the digest of each output, by name
---@param folder string
---@param ledger table<string, true>
local function tidy(digests, folder, ledger)
  for line in pairs(ledger) do
    local digest, name = line:match "^(%x+) (.*)$"
    local is_there = digest == (digests[name] or digest_at(folder .. "/" .. name))
    local is_part = name:find "^[%w_]+%-parts/" and not name:find "/%.%./"
    if is_there and is_part and digests["CMakeLists.txt"] and not digests[name] then
      is_there = not os.remove(folder .. "/" .. name)
    end
    ledger[line] = is_there or nil
  end
end

--- Copies a package's outputs to a folder. The ledger is written before the copies as well as after
--- them, so that a run that is interrupted can be repeated.
---@param artifact kiln.Artifact
---@param folder string
---@param may_replace_any boolean
local function deliver(artifact, folder, may_replace_any)
  local path = ("%s/.%s.kiln"):format(folder, artifact.name)
  local digests = {}
  for _, output in ipairs(artifacts.outputs_of(artifacts.entry(artifact))) do
    local name, digest = unpack(output)
    digests[name] = core.hex(digest)
  end
  local ledger = read_ledger(path)
  local names = changes(digests, folder, ledger, may_replace_any)
  write_ledger(path, ledger)
  for _, name in ipairs(names) do
    replace(artifact:path(name), folder .. "/" .. name)
  end
  tidy(digests, folder, ledger)
  write_ledger(path, ledger)
end

---@param arguments table
function M.run(arguments)
  local folder = files.absolute(arguments.output):gsub("(.)/+$", "%1")
  if (core.kind(folder) or "folder") ~= "folder" then
    errors.raise("usage", "%s is not a folder", folder)
  end
  local artifact = build(arguments.manifest)
  deliver(artifact, folder, arguments.force)
  local result = { outcome = artifact.outcome, key = artifact.key, files = artifact:outputs() }
  result.path = folder .. "/" .. result.files[1]
  local shared = result.path:gsub("%.a$", ".so")
  if shared ~= result.path and core.kind(shared) then
    events.warn("%s is there too, and -l%s will link that one", shared, artifact.name)
  end
  report.print(arguments, result, { ("%-8s  %s"):format(result.outcome, result.path) })
end

return M
