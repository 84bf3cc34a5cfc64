-- Keeps a kernel's static variables private when it links in code that kiln did not compile.
--
-- gcc makes the statics of inline functions and templates "unique" symbols, which the dynamic
-- loader shares among all libraries in spite of -Bsymbolic. A second copy of libstdc++ would then
-- take the first copy's locale for its own. GNU ld can hide those symbols only with all else in
-- their archive, so this module adds a last step, rebind.lua, which makes them weak.
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

local LINKS_ARCHIVES = flag_reader.set_of "-static-libstdc++ -static -Bstatic"
-- These libraries are now part of the C library, which leaves empty archives in their place.
local STUBS = flag_reader.set_of "anl dl pthread rt util"
-- These backends compile with -fno-gnu-unique, or with LLVM, which makes no unique symbols.
local OWN_BACKENDS = flag_reader.set_of "c cpp cuda halide rocm sycl"
local NONE = {}

--- Lists the folders that -l searches, apart from the compiler's own.
---@param flags kiln.Flag[]
---@param request kiln.Request
---@return string[]
local function library_folders(flags, request)
  local folders = {}
  for _, flag in ipairs(flags) do
    if flag.name == "-L" then folders[#folders + 1] = flag.operand end
  end
  local variable = (request.env or NONE).LIBRARY_PATH or os.getenv "LIBRARY_PATH" or ""
  local system = (":/usr/lib/%s-linux-gnu:/usr/lib64:/usr/lib:/usr/local/lib"):format(kiln.cpu.arch)
  for folder in (variable .. system):gmatch "[^:]+" do
    folders[#folders + 1] = kiln.files.absolute(folder, request.cwd)
  end
  return folders
end

--- Tells whether -l would find a static library, and not a shared one.
---@param name string as -l takes it
---@param folders string[] the search path
---@return boolean
local function finds_archive(name, folders)
  if name:find "^:" then return name:find "%.[ao]$" ~= nil end
  for _, folder in ipairs(STUBS[name] and NONE or folders) do
    local stem = folder .. "/lib" .. name
    if kiln.files.kind(stem .. ".so") then return false end
    if kiln.files.kind(stem .. ".a") then return true end
  end
  return false
end

--- Tells whether a request links in an archive or an object that kiln did not compile.
---@param request kiln.Request
---@param given kiln.Flags[] the request's flags
---@return boolean
local function links_foreign_code(request, given)
  local names, staged = sources.objects(request)
  for _, name in ipairs(names) do
    if name:find "%.a$" then return true end -- Any backend's archive may hold foreign objects.
    if not (staged[name] and OWN_BACKENDS[staged[name].artifact.backend]) then return true end
  end
  local all = {}
  for _, flags in ipairs { flag_reader.read(sources.library_flags(request)), unpack(given) } do
    table.move(flags.driver, 1, #flags.driver, #all + 1, all)
    table.move(flags.linker, 1, #flags.linker, #all + 1, all)
  end
  local folders = library_folders(all, request)
  for _, flag in ipairs(all) do
    local is_path = flag.name == "" and flag.operand:find "%.[ao]$"
    local is_archive = flag.name == "-l" and flag.operand and finds_archive(flag.operand, folders)
    if is_path or is_archive or LINKS_ARCHIVES[flag.name] then return true end
  end
  return false
end

--- Gives the step that makes a library's unique symbols weak.
---@param output string the linked file's name
---@return kiln.Step
function M.rebinding(output)
  return { kiln.program, "run", kiln.plugin_file "lib/statics/rebind.lua", output }
end

--- Gives the step to run on a request's output once it is linked, or nil if none is needed.
---@param request kiln.Request
---@param output string the linked file's name
---@param ... kiln.Flags the request's flags
---@return kiln.Step?
function M.step(request, output, ...)
  if request.output ~= "shared" or not links_foreign_code(request, { ... }) then return nil end
  return M.rebinding(output)
end

return M
