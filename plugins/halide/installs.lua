-- Finds an installed Halide: its headers, its library and its autoschedulers. Halide may come from
-- the setting halide.home, from Python's halide package, or from the system, in that order.
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local stages = require "kiln.plugins.halide.stages"

local M = {}

-- Debian's packages have the major version in their file names, so each version is tried.
local NEWEST_VERSION = 30
local OLDEST_VERSION = 14
local SYSTEM_HOMES = { "/usr/local", "/usr" }
local AUTOSCHEDULERS = { "Adams2019", "Anderson2021", "Li2018", "Mullapudi2016" }

---@class kiln.HalideInstall
---@field headers string the folder of Halide.h
---@field library string the path of libHalide

---@param home string
---@param version string|integer the major version in the file names, or "" for none
---@return kiln.HalideInstall?
local function with_version(home, version)
  local headers = home .. "/include" .. (version == "" and "" or "/halide" .. version)
  if not kiln.files.kind(headers .. "/Halide.h") then return nil end
  for _, folder in ipairs { "lib64", "lib", "lib/" .. kiln.cpu.arch .. "-linux-gnu" } do
    local library = ("%s/%s/libHalide%s.so"):format(home, folder, version)
    if kiln.files.kind(library) then return { headers = headers, library = library } end
  end
  return nil
end

--- Returns the Halide in the first of some installation prefixes that has one.
---@param homes string[]
---@return kiln.HalideInstall?
local function first_in(homes)
  for _, home in ipairs(homes) do
    local install = with_version(home, "")
    for version = NEWEST_VERSION, OLDEST_VERSION, -1 do
      install = install or with_version(home, version)
    end
    if install then return install end
  end
  return nil
end

--- Returns the folders of Python's halide package. Python is asked in a cached step, which becomes
--- stale when the package is installed or removed. The default Python may be missing or broken, but
--- one that the user has named must work.
---@param request kiln.Request
---@return string[]
local function package_folders(request)
  local program = tostring(kiln.config.python)
  local is_optional = program == "python3"
  if is_optional and not kiln.which(program) then return {} end
  if program:find "/" then program = kiln.files.absolute(program) end
  local future = stages.submit(request, "command", {
    name = "where Python has Halide",
    files = { ["locate.py"] = stages.text "halide_locate.py" },
    steps = { { program, "-B", "locate.py", stdout = "folders" } },
    outputs = { "folders" },
    env = python.variables(),
  })
  local artifact, failure = future:try()
  if failure and is_optional and failure.kind == "compile" then return {} end
  if not artifact then error(failure) end
  local folders = {}
  for folder in kiln.files.read(artifact:path()):gmatch "[^\n]+" do
    folders[#folders + 1] = folder
  end
  return folders
end

--- Returns the Halide for C++ generators, or raises a toolchain error.
---@param request kiln.Request
---@return kiln.HalideInstall
function M.find(request)
  local home = kiln.config.halide.home --[[@as string?]]
  if home then
    local format = "there is no Halide in %s: KILN_HALIDE_HOME names the folder above Halide.h's"
    return first_in { home } or kiln.fail("toolchain", format, home)
  end
  local install = first_in(package_folders(request)) or first_in(SYSTEM_HOMES)
  if install then return install end
  local format = "Halide is not found: run `%s -m pip install halide`, install Debian's "
    .. "libhalide14-0-dev or later, or set KILN_HALIDE_HOME"
  return kiln.fail("toolchain", format, kiln.config.python)
end

---@param library string
---@param name string
---@return string?
local function find_plugin(library, name)
  local folder, version = library:match "^(.*)/libHalide(%d*)"
  local subfolder = version == "" and "" or "/halide" .. version
  local path = ("%s%s/libautoschedule_%s.so"):format(folder, subfolder, name:lower())
  return kiln.files.kind(path) and path or nil
end

--- Returns the names of the autoschedulers that came with a Halide.
---@param library string the path of libHalide
---@return string[]
function M.autoschedulers(library)
  local names = {}
  for _, name in ipairs(AUTOSCHEDULERS) do
    if find_plugin(library, name) then table.insert(names, name) end
  end
  return names
end

--- Returns the path of the plugin that holds an autoscheduler, or raises a usage error.
---@param library string the path of libHalide
---@param name string the autoscheduler
---@return string
function M.plugin(library, name)
  local path = find_plugin(library, name)
  if path then return path end
  local format = "halide: %s has no autoscheduler '%s'; there are: %s"
  return kiln.fail("usage", format, library, name, table.concat(M.autoschedulers(library), ", "))
end

return M
