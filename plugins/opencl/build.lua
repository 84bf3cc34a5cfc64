-- A step: builds an OpenCL program, and writes its binary and its kernels' parameters.
--
--   LIBRARY DEVICE SOURCE [OPTION...]     where DEVICE is the `arch` of the one to build for
local clock = require "kiln.plugins.lib.gpu.clock"
local ffi = require "ffi"
local kiln = require "kiln"
local opencl = require "kiln.plugins.opencl.driver"
local results = require "kiln.plugins.lib.results"
local types = require "kiln.plugins.opencl.types"

-- PoCL writes the name of its copy of the source into the binary, so that name must be relative.
ffi.cdef "int setenv(const char *name, const char *value, int overwrite);"
ffi.C.setenv("POCL_CACHE_DIR", "pocl", 1)

local path, arch, source = ...
local driver, api = opencl.open(path)
local K = opencl.constants

---@return any
local function open_device()
  for index = 0, driver.count() - 1 do
    if driver.describe(index).arch == arch then return driver.open(index) end
  end
  kiln.fail("device", "a step cannot find the device '%s': name its variables in pass_env", arch)
end

local context = open_device()
local options = table.concat({ "-cl-kernel-arg-info", select(4, ...) }, " ")

---@param text string
---@return ffi.cdata*? program nil if the compiler refused it
---@return string log
local function build(text)
  local texts = ffi.new("const char *[1]", { text })
  local program = opencl.create("from_source", context.handle, 1, texts, nil)
  local status = api.build(program, 0, nil, options, nil, nil)
  local log = opencl.info("build_info", program, context.device, K.CL_PROGRAM_BUILD_LOG):match "%Z*"
  if status == K.CL_BUILD_PROGRAM_FAILURE then return nil, log end
  if status ~= 0 then io.stderr:write(log) end
  opencl.check(status, "build the program")
  return program, log
end

---@param program ffi.cdata*
---@return string
local function binary_of(program)
  local size = opencl.value("size_t", "program_info", program, K.CL_PROGRAM_BINARY_SIZES)
  local room = ffi.new("char[?]", size)
  local rooms = ffi.new("void *[1]", room)
  opencl.check(
    api.program_info(program, K.CL_PROGRAM_BINARIES, ffi.sizeof(rooms), rooms, nil),
    "get the binary"
  )
  return ffi.string(room, size)
end

--- Each kernel, as a list of its name and its parameters' types.
---@param program ffi.cdata*
---@return string[][]
local function kernels_of(program)
  local kernels = {}
  for name in opencl.info("program_info", program, K.CL_PROGRAM_KERNEL_NAMES):gmatch "[^;%z]+" do
    local kernel, words = opencl.create("new_kernel", program, name), { name }
    for i = 0, opencl.value("unsigned", "kernel_info", kernel, K.CL_KERNEL_NUM_ARGS) - 1 do
      local space =
        opencl.value("unsigned", "argument_info", kernel, i, K.CL_KERNEL_ARG_ADDRESS_QUALIFIER)
      local type_name =
        opencl.info("argument_info", kernel, i, K.CL_KERNEL_ARG_TYPE_NAME):match "%Z*"
      words[i + 2] = space == K.CL_KERNEL_ARG_ADDRESS_LOCAL and "local" or type_name
    end
    kernels[#kernels + 1] = words
  end
  return kernels
end

--- What the typedefs, structures and vectors among some kernels' parameters are. If there are any,
--- it takes one more compile.
---@param text string
---@param kernels string[][]
---@return table<string, string>
local function explain_types(text, kernels)
  local names, is_passed = types.unknown(kernels)
  local probe, meanings = names[1] and build(text .. types.probes(names, is_passed)), {}
  for i, name in ipairs(probe and names or {}) do
    local kernel = opencl.create("new_kernel", probe, types.PROBE_NAME:format(i))
    local block, field = ffi.new "size_t[3]", K.CL_KERNEL_COMPILE_WORK_GROUP_SIZE
    local status = api.group_info(kernel, context.device, field, ffi.sizeof(block), block, nil)
    opencl.check(status, "get a kernel's block size")
    meanings[name] = types.meaning { tonumber(block[0]), tonumber(block[1]) }
  end
  return meanings
end

--- A line for each kernel: its name, and its parameters' types, separated by tabs. A type that the
--- compiler has explained is followed by "=" and its meaning.
---@param text string
---@param program ffi.cdata*
---@return string
local function parameters_of(text, program)
  local kernels, lines = kernels_of(program), {}
  local meanings = explain_types(text, kernels)
  for i, words in ipairs(kernels) do
    for j = 2, #words do
      local meaning = meanings[types.split(words[j])]
      if meaning then words[j] = words[j] .. "=" .. meaning end
    end
    lines[i] = table.concat(words, "\t") .. "\n"
  end
  return table.concat(lines)
end

local text = kiln.files.read(source)
local program, log = clock.compile_with_clang(text, build)
io.stderr:write(log)
if not program then os.exit(1) end
results.write("kernel.bin", binary_of(program))
results.write("parameters", parameters_of(text, program))
