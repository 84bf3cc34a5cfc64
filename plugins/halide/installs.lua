-- Finding Halide's headers, library and autoschedulers.
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local stages = require "kiln.plugins.halide.stages"

local M = {}

local NEWEST, OLDEST = 30, 14 -- Debian's packages have the major version in their files' names.
local SYSTEM_HOMES = { "/usr/local", "/usr" }
local AUTOSCHEDULERS = { "Adams2019", "Anderson2021", "Li2018", "Mullapudi2016" }

---@class kiln.HalideInstall
---@field headers string a folder
---@field library string

---@param home string
---@param version string|integer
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

---@param homes string[]
---@return kiln.HalideInstall?
local function first_in(homes)
  for _, home in ipairs(homes) do
    local install = with_version(home, "")
    for version = NEWEST, OLDEST, -1 do
      install = install or with_version(home, version)
    end
    if install then return install end
  end
  return nil
end

--- Python is asked in a cached step, which sees a package come or go. Only one that the user
--- named has to work.
---@param request kiln.Request
---@return string[]
local function package_folders(request)
  local program, folders = tostring(kiln.config.python), {}
  local is_optional = program == "python3"
  if is_optional and not kiln.which(program) then return folders end
  local asked = stages.submit(request, "command", {
    name = "where Python has Halide",
    files = { ["locate.py"] = stages.text "halide_locate.py" },
    steps = {
      {
        program:find "/" and kiln.files.absolute(program) or program,
        "-B",
        "locate.py",
        stdout = "folders",
      },
    },
    outputs = { "folders" },
    env = python.variables(),
  })
  local answer, failure = asked:try()
  if failure and is_optional and failure.kind == "compile" then return folders end
  for folder in kiln.files.read((answer or error(failure)):path()):gmatch "[^\n]+" do
    folders[#folders + 1] = folder
  end
  return folders
end

--- The Halide for C++ generators: that of the setting, of Python's package, or of the system.
---@param request kiln.Request
---@return kiln.HalideInstall
function M.find(request)
  local home = kiln.config.halide.home --[[@as string?]]
  if home then
    local format = "there is no Halide in %s: KILN_HALIDE_HOME names the folder above Halide.h's"
    return first_in { home } or kiln.fail("toolchain", format, home)
  end
  local format = "Halide is not found: run `%s -m pip install halide`, install Debian's "
    .. "libhalide14-0-dev or later, or set KILN_HALIDE_HOME"
  return first_in(package_folders(request))
    or first_in(SYSTEM_HOMES)
    or kiln.fail("toolchain", format, kiln.config.python)
end

---@param library string
---@param name string
---@return string?
local function find_plugin(library, name)
  local folder, version = library:match "^(.*)/libHalide(%d*)"
  local below = version == "" and "" or "/halide" .. version
  local path = ("%s%s/libautoschedule_%s.so"):format(folder, below, name:lower())
  return kiln.files.kind(path) and path or nil
end

--- The names of the autoschedulers that came with a library.
---@param library string
---@return string[]
function M.autoschedulers(library)
  local names = {}
  for _, name in ipairs(AUTOSCHEDULERS) do
    names[#names + 1] = find_plugin(library, name) and name
  end
  return names
end

--- The plugin that holds an autoscheduler.
---@param library string
---@param name string
---@return string
function M.plugin(library, name)
  local format = "halide: %s has no autoscheduler '%s'; there are: %s"
  return find_plugin(library, name)
    or kiln.fail("usage", format, library, name, table.concat(M.autoschedulers(library), ", "))
end

return M
