-- Writes the plan for a package that is sources and a CMake project, for its user to build. Flags
-- go in response files that the compiler reads, so that CMake and the shell see none of a user's
-- text.
local constants = require "kiln.plugins.package.constants"
local features = require "kiln.plugins.lib.cc.features"
local flag_reader = require "kiln.plugins.lib.flags"
local headers = require "kiln.plugins.package.headers"
local hosts = require "kiln.plugins.package.hosts"
local kiln = require "kiln"
local library = require "kiln.plugins.package.library"
local sources = require "kiln.plugins.lib.source"

local M = {}

local PROJECT = [[
# The package @name@, made by kiln. It is a static library, unless BUILD_SHARED_LIBS is set.
cmake_minimum_required(VERSION 3.18)
project(@name@ C @cxx@ASM)

set(here "${CMAKE_CURRENT_SOURCE_DIR}")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# With clang, CMake's own choices are LLVM's, which lack some options.
find_program(KILN_GNU_LD NAMES ld.bfd ld REQUIRED)
find_program(KILN_GNU_OBJCOPY objcopy REQUIRED)

add_library(@name@ @name@.c @name@.s)
target_include_directories(@name@ INTERFACE "${here}")
target_compile_features(@name@ PRIVATE c_std_99)
target_link_libraries(@name@ PRIVATE m)
set_source_files_properties(@name@.s PROPERTIES INCLUDE_DIRECTORIES "${here}")
]]
local PART = 'set_property(SOURCE @name@.s APPEND PROPERTY OBJECT_DEPENDS "${here}/%s")\n'
local KERNEL = [[

# Only this kernel's functions stay global, under the package's names for them.
add_library(@target@ OBJECT @folder@/0/@source@ @folder@/needs.@suffix@)
set_source_files_properties(@folder@/0/@source@ @folder@/needs.@suffix@
  PROPERTIES OBJECT_DEPENDS "${here}/@folder@/flags")
target_include_directories(@target@ PRIVATE @includes@)
target_compile_options(@target@ PRIVATE "@${here}/@folder@/flags"
  $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)
add_custom_command(OUTPUT @target@.o
  COMMAND "${KILN_GNU_LD}" @ld@
    $<TARGET_OBJECTS:@target@> -o @target@-joined.o
  COMMAND "${KILN_GNU_OBJCOPY}" @objcopy@
    @target@-joined.o @target@.o
  DEPENDS @target@ $<TARGET_OBJECTS:@target@> COMMAND_EXPAND_LISTS VERBATIM)
target_sources(@name@ PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/@target@.o")
target_link_libraries(@name@ PRIVATE @libraries@)
]]

--- Writes words as a response file, in the syntax that gcc and clang read.
---@param words table nested lists
---@return string
local function response(words)
  local lines = {}
  for i = 1, table.maxn(words) do
    local word = words[i]
    if type(word) == "table" then
      lines[#lines + 1] = response(word)
    elseif word then
      lines[#lines + 1] = word:gsub("[%s\\'\"]", "\\%0") .. "\n"
    end
  end
  return table.concat(lines)
end

--- Writes a kernel's response file, and raises an error if its flags name a path on this machine.
---@param kernel kiln.HostKernel
---@return string
local function flags_of(kernel)
  local request = kernel.request
  local defines = sources.defines(request.defines)
  local given = flag_reader.read(request.flags or {})
  local outside = given.folders[1] or given.files[1] or (request.lib_dirs or {})[1]
  if outside then
    local remedy = "give headers through 'include_dirs', and libraries by name"
    kiln.fail("usage", "package: %s: sources cannot carry %s: %s", kernel.what, outside, remedy)
  end
  for i, define in ipairs(defines) do
    defines[i] = "-D" .. define
  end
  return response { hosts.portable_flags(kernel), defines, given.list, hosts.FLAGS }
end

--- Lists the libraries that a kernel needs. CMake cannot tell them from an object that a custom
--- command made.
---@param kernel kiln.HostKernel
---@return string
local function libraries_of(kernel)
  local words = { kernel.backend == "cpp" and "${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES}" or nil }
  words[#words + 1] = kernel.request.openmp and "-fopenmp" or nil
  for _, name in ipairs(kernel.request.libs or {}) do
    if not name:find "^[%w_+-]+$" then
      kiln.fail("usage", "package: %s: sources take 'libs' by name, not as %s", kernel.what, name)
    end
    words[#words + 1] = "-l" .. name:gsub("^%-l", "")
  end
  return table.concat(words, " ")
end

--- Stages a kernel's files, and gives its part of CMakeLists.txt.
---@param name string the package's name
---@param index integer the kernel's position, which names its folder
---@param kernel kiln.HostKernel
---@param files table the files to stage, which are added to
---@return string
local function add_kernel(name, index, kernel, files)
  local request = kernel.request
  local suffix = kernel.backend
  local folder = ("%s-parts/kernel-%d"):format(name, index)
  local source = "kiln-kernel." .. suffix
  local text = request.source or kiln.files.read(request.file)
  local includes = {}
  for copy, header in pairs(headers.find(text, request)) do
    files[folder .. "/" .. copy] = header
  end
  for i in ipairs(request.include_dirs or {}) do
    includes[i] = folder .. "/" .. i
  end
  files[folder .. "/0/" .. source] = text
  files[folder .. "/flags"] = flags_of(kernel)
  files[folder .. "/needs." .. suffix] = features.PROBE
  local ld, objcopy = hosts.isolation(kernel)
  return (
    KERNEL:gsub("@(%a+)@", {
      target = ("%s-kernel-%d"):format(name, index),
      folder = folder,
      source = source,
      suffix = suffix,
      includes = table.concat(includes, " "),
      ld = table.concat(ld, " "),
      objcopy = table.concat(objcopy, "\n    "),
      libraries = libraries_of(kernel),
    })
  )
end

--- Gives the plan for a project, whose outputs are CMakeLists.txt and every file that it needs.
---@param contents kiln.Package
---@param code kiln.PackageCode
---@return kiln.Plan
function M.plan(contents, code)
  -- The objects are built and dropped, so that a mistake shows now and not in the user's build.
  library.stage_objects(contents, code, {})
  local plan = constants.plan(contents)
  local name = contents.name
  local files = code.files
  files[name .. ".h"] = code.header
  files[name .. ".c"] = code.code
  files[name .. ".s"] = code.assembly
  local outputs = {}
  local lines = { PROJECT }
  for _, part in ipairs(code.parts) do
    lines[#lines + 1] = PART:format(part)
    if not files[part] then outputs[#outputs + 1] = part end
  end
  local cxx = ""
  for i, kernel in ipairs(contents.hosts) do
    lines[#lines + 1] = add_kernel(name, i, kernel, files)
    if kernel.backend == "cpp" then cxx = "CXX " end
  end
  for file, content in pairs(files) do
    plan.files[file] = content
    outputs[#outputs + 1] = file
  end
  table.sort(outputs)
  plan.files["CMakeLists.txt"] = table.concat(lines):gsub("@(%a+)@", { name = name, cxx = cxx })
  plan.outputs = { "CMakeLists.txt", plan.outputs, outputs }
  return plan
end

return M
