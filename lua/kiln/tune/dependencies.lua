-- The files that a trial turns out to use: modules, shared libraries, what a function reads, and
-- what the kernels that it loads were built from. A verdict stands only while they are unchanged.
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local events = require "kiln.base.events"
local ffi = require "ffi"
local files = require "kiln.base.files"

local M = {}

--- Digests, or "" for what is absent, by the way in which a file is found: an absolute path, "./"
--- and a relative one, or "module " and a name.
---@alias kiln.Uses table<string, string>

local FILE_CLAIMS = { f = true, a = true, l = true }
local NOT_FILES = { proc = true, sys = true, dev = true }

---@param module string
---@return string?
local function find_module(module)
  return package.searchpath(module, package.path) or package.searchpath(module, package.cpath)
end

--- The store remembers digests, but one that goes to another machine cannot count on a store there.
---@param name string as in a kiln.Uses
---@return string
local function digest_of(name)
  local module = name:match "^module (.*)"
  local path = core.real_path(module and (find_module(module) or "") or name)
  local kind = path and core.kind(path)
  if not (path and (kind == "file" or kind == "program")) then return "" end
  local digest = name:find "^/" and caches.current().store:digest(path)
  return core.hex(digest or core.hash(files.read(path) or ""))
end

--- A device's driver maps code of its own making, which comes and goes, and is not named as a
--- library is.
---@param has_device boolean
---@return table<string, true>
local function loaded_files(has_device)
  local names = {}
  for path in (files.read "/proc/self/maps" or ""):gmatch " r%-xp [^/\n]*(/[^\n]*)" do
    names[path] = (not has_device or path:find "/lib[^/]*%.so[%.%d]*$") and true or nil
  end
  for module in pairs(package.loaded) do
    if type(module) == "string" and not module:find "^kiln%f[.%z]" and find_module(module) then
      names["module " .. module] = true
    end
  end
  return names
end

--- Has a function report its first two arguments before it runs.
---@param owner table
---@param field string
---@param report fun(first: any, second: any)
local function intercept(owner, field, report)
  local original = owner[field]
  owner[field] = function(...)
    report(...)
    return original(...)
  end
end

--- Takes note of the files that Lua reads or loads by their paths. One that it also writes is no
--- input, so it is marked false.
---@param names table<string, boolean>
local function note_reads(names)
  local function note(path, is_written)
    if type(path) ~= "string" or NOT_FILES[path:match "^/(%a+)/"] then return end
    local name = path:find "^%.?/" and path or "./" .. path
    names[name] = names[name] ~= false and not is_written
  end
  local function note_read(path)
    note(path, false)
  end
  intercept(io, "open", function(path, mode)
    note(path, type(mode) == "string" and mode:find "[wa+]")
  end)
  intercept(ffi, "load", function(name)
    if type(name) == "string" and name:find "/" then note_read(name) end
  end)
  for owner, fields in pairs {
    [_G] = { "dofile", "loadfile" },
    [io] = { "input", "lines" },
    [package] = { "loadlib" },
    [core] = { "open_library" },
  } do
    for _, field in ipairs(fields) do
      intercept(owner, field, note_read)
    end
  end
end

---@param artifact kiln.Artifact
---@param paths table<string, true>
local function add_inputs(artifact, paths)
  local origin = artifacts.origin(artifact)
  local source = origin.source --[[@as kiln.StoredOutputs]]
  for _, fact in
    ipairs(source.store and core.decode(source.store:dependencies(source.record)) or {})
  do
    paths[fact[1]] = paths[fact[1]]
      or FILE_CLAIMS[fact[2]] and core.kind(fact[1]) ~= "folder"
      or nil
  end
  if type(origin.request.file) == "string" then paths[origin.request.file] = true end
end

---@param path string
---@param prefixes string[]
---@return boolean
local function is_under(path, prefixes)
  for _, prefix in ipairs(prefixes) do
    if path:sub(1, #prefix) == prefix then return true end
  end
  return false
end

---@param path string
---@param trial kiln.TrialOrder
---@return boolean
local function is_kilns(path, trial)
  local folders =
    { core.prefix .. "/lib/kiln/", core.prefix .. "/share/lua/5.1/kiln/", trial.folder }
  for _, cache in ipairs(caches.readable()) do
    folders[#folders + 1] = cache.logs:match "^(.*/)logs/$"
  end
  return is_under(path, folders) or caches.holds_path(path)
end

--- Starts taking note. Gives a function that returns what has been used so far, if that is news.
---@param trial kiln.TrialOrder
---@return fun(): kiln.Uses?
function M.watch(trial)
  local before, names, uses = loaded_files(false), {}, {}
  events.on("load", function(artifact)
    if not trial.own[artifact.digest] then add_inputs(artifact, names) end
  end)
  if trial.has_functions then note_reads(names) end
  return function()
    local is_news = false
    for name in pairs(loaded_files(trial.device ~= nil)) do
      if not before[name] then names[name] = true end
    end
    for name, is_input in pairs(names) do
      if is_input and not (uses[name] or is_kilns(name, trial)) then
        is_news, uses[name] = true, digest_of(name)
      end
    end
    return is_news and uses or nil
  end
end

--- Those that another machine would find in the same way, if any.
---@param uses kiln.Uses
---@return kiln.Uses?
function M.portable(uses)
  local found = {}
  for name, digest in pairs(uses) do
    found[name] = not name:find "^/" and digest or nil
  end
  return next(found) and found or nil
end

--- All but the system's. An upgrade of those calls for new timings, but where there can be none it
--- leaves a winner as good as it is on another machine.
---@param uses kiln.Uses
---@return kiln.Uses
function M.without_system(uses)
  local found = {}
  for name, digest in pairs(uses) do
    found[name] = not files.is_system(tostring(name)) and digest or nil
  end
  return found
end

---@param uses kiln.Uses
---@return boolean
function M.stand(uses)
  for name, digest in pairs(uses) do
    if digest_of(tostring(name)) ~= digest then return false end
  end
  return true
end

return M
