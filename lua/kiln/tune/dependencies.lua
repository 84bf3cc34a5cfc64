-- Finds the files that a trial depends on, so that its stored result goes stale when one changes.
--
-- A candidate's code digest does not cover what the candidate loads as it runs: Lua modules, shared
-- libraries, files that its Lua reads, and the sources of other kernels. The trial process records
-- those with `track`, and the host checks them with `are_valid` before it reuses a result.
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local events = require "kiln.base.events"
local ffi = require "ffi"
local files = require "kiln.base.files"

local M = {}

--- Maps the name of each file to its digest in hexadecimal, or to "" if it is absent. The name says
--- how the file is found: by an absolute path, by "./" and a relative path, or by "module " and the
--- name of a Lua module.
---@alias kiln.TrialDependencies table<string, string>

-- These kinds of dependency (core/deps/manifest.h) are a file, an absent path and a link.
local FILE_KINDS = { f = true, a = true, l = true }
local PSEUDO_FILE_SYSTEMS = { proc = true, sys = true, dev = true }

local read_untracked = core.read -- `track_lua_reads` replaces the field.

---@param module string
---@return string? path
local function find_module(module)
  return package.searchpath(module, package.path) or package.searchpath(module, package.cpath)
end

--- Only an absolute path goes through the store's digest cache. The other names are also checked on
--- machines that serve a bundle, which may have no store.
---@param name string a key of a kiln.TrialDependencies
---@return string digest
local function digest_of(name)
  local module = name:match "^module (.*)"
  local found = name ---@type string?
  if module then found = find_module(module) end
  local path = found and core.real_path(found)
  local kind = path and core.kind(path)
  if not path or kind ~= "file" and kind ~= "program" then return "" end
  local digest = name:find "^/" and caches.current().store:digest(path)
  return core.hex(digest or core.hash(read_untracked(path) or ""))
end

--- Lists the executable files and the Lua modules that this process has loaded.
---@param libraries_only boolean whether to skip files that are not named as libraries are; a
---device's driver maps code that it generates, which comes and goes
---@return table<string, true> names
local function loaded_files(libraries_only)
  local names = {}
  for path in (files.read "/proc/self/maps" or ""):gmatch " r%-xp [^/\n]*(/[^\n]*)" do
    if not libraries_only or path:find "/lib[^/]*%.so[%.%d]*$" then names[path] = true end
  end
  for module in pairs(package.loaded) do
    if type(module) == "string" and not module:find "^kiln%f[.%z]" and find_module(module) then
      names["module " .. module] = true
    end
  end
  return names
end

--- Wraps a function, so that `report` sees its arguments before it runs.
---@param owner table
---@param field string
---@param report function
local function intercept(owner, field, report)
  local original = owner[field]
  owner[field] = function(...)
    report(...)
    return original(...)
  end
end

--- Records the files that Lua code reads or loads by path, for the rest of the process's life.
---@param names table<string, boolean> gets true for a file that is read, and false for one that is
---also written and so is no input
local function track_lua_reads(names)
  local function note(path, is_written)
    if type(path) ~= "string" or PSEUDO_FILE_SYSTEMS[path:match "^/(%a+)/"] then return end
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
  intercept(_G, "dofile", note_read)
  intercept(_G, "loadfile", note_read)
  intercept(io, "input", note_read)
  intercept(io, "lines", note_read)
  intercept(package, "loadlib", note_read)
  intercept(core, "open_library", note_read)
  intercept(core, "read", note_read)
end

--- Adds the files that an artifact was built from. A bundled artifact has no manifest here.
---@param names table<string, boolean>
---@param artifact kiln.Artifact
local function add_sources(names, artifact)
  local origin = artifacts.origin(artifact)
  local source = origin.source --[[@as kiln.StoredOutputs]]
  local manifest = source.store and core.decode(source.store:dependencies(source.record)) or {}
  for _, dependency in ipairs(manifest) do
    local path, kind = unpack(dependency)
    local is_file = FILE_KINDS[kind] and core.kind(path) ~= "folder"
    names[path] = names[path] or is_file or nil
  end
  if type(origin.request.file) == "string" then names[origin.request.file] = true end
end

--- Tells whether a path is part of kiln's installation, of a cache, or of the trial's own folder.
---@param path string
---@param trial kiln.TrialRequest
---@return boolean
local function belongs_to_kiln(path, trial)
  local folders =
    { core.prefix .. "/lib/kiln/", core.prefix .. "/share/lua/5.1/kiln/", trial.folder }
  for _, cache in ipairs(caches.readable()) do
    folders[#folders + 1] = cache.logs:match "^(.*/)logs/$"
  end
  for _, folder in ipairs(folders) do
    if path:sub(1, #folder) == folder then return true end
  end
  return caches.holds_path(path)
end

--- Starts to record the dependencies of this process, which must be a trial process.
---@param trial kiln.TrialRequest
---@return fun(): kiln.TrialDependencies? poll returns all dependencies so far, if any of them is
---new since the last call
function M.track(trial)
  local loaded_at_start = loaded_files(false)
  local names = {} ---@type table<string, boolean>
  local digests = {}
  events.on("load", function(artifact)
    if not trial.own_artifacts[artifact.digest] then add_sources(names, artifact) end
  end)
  if trial.has_functions then track_lua_reads(names) end
  return function()
    for name in pairs(loaded_files(trial.device ~= nil)) do
      if not loaded_at_start[name] then names[name] = true end
    end
    local has_grown = false
    for name, is_input in pairs(names) do
      if is_input and not (digests[name] or belongs_to_kiln(name, trial)) then
        digests[name] = digest_of(name)
        has_grown = true
      end
    end
    return has_grown and digests or nil
  end
end

--- Keeps the dependencies that another machine would find in the same way: all but absolute paths.
---@param dependencies kiln.TrialDependencies
---@return kiln.TrialDependencies? portable nil if there are none
function M.portable(dependencies)
  local kept = {}
  for name, digest in pairs(dependencies) do
    if not name:find "^/" then kept[name] = digest end
  end
  return next(kept) and kept or nil
end

--- Leaves out the system's files. An upgrade of those calls for new timings. But where tuning is
--- forbidden, the winner is then still as good as one that was imported from another machine.
---@param dependencies kiln.TrialDependencies
---@return kiln.TrialDependencies
function M.without_system(dependencies)
  local kept = {}
  for name, digest in pairs(dependencies) do
    if not files.is_system(tostring(name)) then kept[name] = digest end
  end
  return kept
end

--- Tells whether every file is as it was when it was recorded.
---@param dependencies kiln.TrialDependencies
---@return boolean
function M.are_valid(dependencies)
  for name, digest in pairs(dependencies) do
    if digest_of(tostring(name)) ~= digest then return false end
  end
  return true
end

return M
