-- kiln package: builds a manifest with the package backend, and copies the result out.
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

--- Relative paths in a manifest are taken from its own folder.
---@param path string
---@return kiln.Artifact
local function build(path)
  local folder = files.absolute(path):match "^(.*/)":gsub("(.)/$", "%1")
  local chunk, reason = load(files.read_text(path), "@" .. path, "t")
  local given = (chunk or errors.raise("usage", "%s", reason))(folder)
  if type(given) ~= "table" then
    errors.raise("usage", '%s must end with: return { name = "...", kernels = { ... } }', path)
  end
  local backend = backends.get "package"
  return engine.start(backend, options.check(backend, given, folder), given):wait()
end

--- The digest of what is at a path; "other" if that is no plain file, and nil if there is nothing.
---@param path string
---@return string?
local function digest_at(path)
  local digest = caches.current().store:digest(path)
  return digest and core.hex(digest) or core.kind(path) and "other" or nil
end

--- A program that is running keeps the old file.
---@param from string
---@param to string
local function replace(from, to)
  files.replace(to, function(draft)
    local ok, reason = core.copy(from, draft)
    return not ok and reason or nil
  end)
end

--- What was written before, and so may be replaced: a set of lines of a digest and a name.
---@param path string
---@return table<string, true>
local function read_receipt(path)
  local lines = {}
  for line in (files.read(path) or ""):gmatch "%x+ [^\n]+" do
    lines[line] = true
  end
  return lines
end

---@param path string
---@param lines table<string, true>
local function write_receipt(path, lines)
  files.write(path, table.concat(plain.sorted_keys(lines), "\n") .. "\n")
end

--- The outputs that the folder lacks. They are added to the receipt.
---@param digests table<string, string> of the outputs
---@param folder string
---@param receipt table<string, true>
---@param may_replace_any boolean
---@return string[]
local function changes(digests, folder, receipt, may_replace_any)
  local names = {}
  for _, name in ipairs(plain.sorted_keys(digests)) do
    local old = digest_at(folder .. "/" .. name)
    receipt[digests[name] .. " " .. name] = true
    if old and not (may_replace_any or receipt[old .. " " .. name]) then
      local format = "%s/%s is not as kiln package left it: move it, or give --force"
      errors.raise("usage", format, folder, name)
    end
    names[#names + 1] = old ~= digests[name] and name or nil
  end
  return names
end

--- Removes the untouched parts of earlier sources, since an old header could shadow a new one, and
--- strikes from the receipt what is no longer there.
---@param digests table<string, string> of the outputs
---@param folder string
---@param receipt table<string, true>
local function tidy(digests, folder, receipt)
  for line in pairs(receipt) do
    local digest, name = line:match "^(%x+) (.*)$"
    local is_there = digest == (digests[name] or digest_at(folder .. "/" .. name))
    local is_part = name:find "^[%w_]+%-parts/" and not name:find "/%.%./"
    if is_there and is_part and digests["CMakeLists.txt"] and not digests[name] then
      is_there = not os.remove(folder .. "/" .. name)
    end
    receipt[line] = is_there or nil
  end
end

--- The receipt is written first too, so that a run that is cut short can be repeated.
---@param artifact kiln.Artifact
---@param folder string
---@param may_replace_any boolean
local function deliver(artifact, folder, may_replace_any)
  local path, digests = ("%s/.%s.kiln"):format(folder, artifact.name), {}
  for _, output in ipairs(core.decode(artifacts.entry(artifact).outputs)) do
    digests[output[1]] = core.hex(output[2])
  end
  local receipt = read_receipt(path)
  local names = changes(digests, folder, receipt, may_replace_any)
  write_receipt(path, receipt)
  for _, name in ipairs(names) do
    replace(artifact:path(name), folder .. "/" .. name)
  end
  tidy(digests, folder, receipt)
  write_receipt(path, receipt)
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
  local rival = result.path:gsub("%.a$", ".so")
  if rival ~= result.path and core.kind(rival) then
    events.warn("%s is there too, and -l%s will link that one", rival, artifact.name)
  end
  report.print(arguments, result, { ("%-8s  %s"):format(result.outcome, result.path) })
end

return M
