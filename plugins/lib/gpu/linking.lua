-- What CUDA and ROCm share in linking device code: which options each output can honour, and the
-- files that a request's `objects` and `libs` stand for.
local kiln = require "kiln"
local source_names = require "kiln.plugins.lib.source.names"
local sources = require "kiln.plugins.lib.source"

local M = {}

local CHECK_SCRIPT = kiln.plugin_file "lib/gpu/check_inputs.lua"
local LINKS_HOST_CODE = { shared = true, executable = true }
local NONE = {}

--- Tells whether a request names anything to link.
---@param request kiln.Request
---@return boolean
function M.has_inputs(request)
  return ((request.objects or NONE)[1] or (request.libs or NONE)[1]) ~= nil
end

--- Raises an error for any option that an output would have to ignore.
---@param backend string
---@param request kiln.Request
---@param output string
---@param links_device_code boolean whether a link of device code alone can make that output
function M.check_options(backend, request, output, links_device_code)
  local links = LINKS_HOST_CODE[output] or links_device_code and not request.relocatable
  for _, name in ipairs(links and NONE or { "objects", "libs", "lib_dirs" }) do
    if (request[name] or NONE)[1] then
      local what = request.relocatable and "relocatable code" or "the output " .. output
      local remedy = "give it to the request that links this one"
      kiln.fail(
        "usage",
        "%s: %s is not linked, so cannot have '%s': %s",
        backend,
        what,
        name,
        remedy
      )
    end
  end
  for _, item in ipairs(request.objects or NONE) do
    -- A link would compile a source, and no depfile would name that source's headers.
    if type(item) == "string" and source_names.is_source(item) then
      local remedy = "build it with a request of its own, and give that artifact"
      kiln.fail("usage", "%s: 'objects' cannot have the source %s: %s", backend, item, remedy)
    end
  end
  if request.relocatable and LINKS_HOST_CODE[output] then
    local remedy = "to call device code in other objects, put its compiler's flag in 'flags'"
    kiln.fail("usage", "%s: the output %s cannot be relocatable: %s", backend, output, remedy)
  end
  if not next(request.functions or NONE) or output == "shared" then return end
  if output == "object" or output == "executable" then
    kiln.fail("usage", "%s: the output %s cannot be loaded, so has no 'functions'", backend, output)
  elseif not (request.source or request.file) and M.has_inputs(request) then
    kiln.fail("usage", "%s: 'functions' needs a source that declares those kernels", backend)
  end
end

--- Finds the static library that -l would take for a name.
---@param name string such as "cudadevrt", or ":libx.a"
---@param folders string[]
---@return string?
local function find_archive(name, folders)
  local file = name:match "^:(.*)" or ("lib%s.a"):format(name)
  for _, folder in ipairs(folders) do
    if kiln.files.kind(folder .. "/" .. file) then return folder .. "/" .. file end
  end
  return nil
end

--- Lists the folders in which a library is sought by name.
---@param request kiln.Request
---@param flags kiln.Flags
---@param own string[] the toolchain's folders
---@return string[]
local function library_folders(request, flags, own)
  local folders = { unpack(request.lib_dirs or NONE) }
  for _, flag in ipairs(flags.driver) do
    if flag.name == "-L" then table.insert(folders, flag.operand) end
  end
  for folder in sources.variable(request, "LIBRARY_PATH"):gmatch "[^:]+" do
    table.insert(folders, kiln.files.absolute(folder, request.cwd))
  end
  return table.move(own, 1, #own, #folders + 1, folders)
end

--- Gives the path, or the artifact's file, that an item of `libs` stands for. A linker is not left
--- to search, as it would skip a library that is missing or shared.
---@param item any
---@param folders string[]
---@return string|kiln.File
local function archive_of(item, folders)
  local is_name = type(item) == "string" and not sources.is_library_file(item)
  local found = is_name and find_archive((item:gsub("^%-l", "")), folders) or item
  if type(found) ~= "string" then found = sources.file_of(item, "libs") end
  local name = type(found) == "string" and found or found.name
  if name:find "%.a$" then return found end
  local cause = name .. " is not one"
  if is_name then
    cause = ("there is none for '%s' in %s"):format(name, table.concat(folders, ", "))
  end
  return kiln.fail("usage", "device code links only with static libraries, and %s", cause)
end

--- The inputs of a link. With host code they are only the objects.
---@class kiln.GpuInputs
---@field names string[] the objects and then the libraries, as a command names them
---@field staged table<string, kiln.File> those that are artifacts, by those names
---@field paths? string[] every other file that is linked, for the plan's `inputs`
---@field check? kiln.Step the step that must precede the link

--- Finds what a request links.
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param own_folders string[] the toolchain's folders of libraries
---@param implied? string a library that the linker of device code is always given
---@return kiln.GpuInputs
function M.inputs(unit, request, own_folders, implied)
  if not unit.is_linked then
    local names, staged = sources.objects(request)
    return { names = names, staged = staged }
  end
  local flags = unit.flags
  local folders = library_folders(request, flags, own_folders)
  local items = { unpack(request.objects or NONE) }
  for _, item in ipairs(request.libs or NONE) do
    if item ~= implied then table.insert(items, archive_of(item, folders)) end
  end
  local names, staged = sources.objects { objects = items, cwd = request.cwd }
  local paths = { implied and find_archive(implied, folders) or nil }
  for _, name in ipairs(names) do
    if not staged[name] then table.insert(paths, name) end
  end
  for _, flag in ipairs(flags.driver) do
    paths[#paths + 1] = flag.name == "-l" and find_archive(flag.operand or "", folders) or nil
  end
  local check = names[1] and { kiln.program, "run", CHECK_SCRIPT, names }
  return { names = names, staged = staged, paths = paths, check = check }
end

return M
