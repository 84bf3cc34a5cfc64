-- A step: builds an OpenCL program, and writes its binary and its kernels' parameters.
--
--   LIBRARY DEVICE SOURCE [OPTION...]     where DEVICE is the `arch` of the one to build for
local ffi = require "ffi"
local kiln = require "kiln"
local opencl = require "kiln.plugins.lib.gpu.opencl"

-- PoCL writes the name of its copy of the source into the binary, so that name must be relative.
ffi.cdef "int setenv(const char *name, const char *value, int overwrite);"
ffi.C.setenv("POCL_CACHE_DIR", "pocl", 1)

local path, arch, source = ...
local driver, api = opencl.open(path)
local K = opencl.constants

---@param name string
---@param text string
local function write(name, text)
  local file = assert(io.open(name, "wb"))
  assert(file:write(text))
  assert(file:close())
end

---@return any
local function open_device()
  for index = 0, driver.count() - 1 do
    if driver.describe(index).arch == arch then return driver.open(index) end
  end
  kiln.fail("device", "a step cannot find the device '%s': name its variables in pass_env", arch)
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

--- A line for each kernel: its name, and its parameters' types, separated by tabs.
---@param program ffi.cdata*
---@return string
local function parameters_of(program)
  local lines = {}
  for name in opencl.info("program_info", program, K.CL_PROGRAM_KERNEL_NAMES):gmatch "[^;%z]+" do
    local kernel, words = opencl.create("new_kernel", program, name), { name }
    for i = 0, opencl.value("unsigned", "kernel_info", kernel, K.CL_KERNEL_NUM_ARGS) - 1 do
      local space =
        opencl.value("unsigned", "argument_info", kernel, i, K.CL_KERNEL_ARG_ADDRESS_QUALIFIER)
      local type_name =
        opencl.info("argument_info", kernel, i, K.CL_KERNEL_ARG_TYPE_NAME):match "%Z*"
      words[i + 2] = space == K.CL_KERNEL_ARG_ADDRESS_LOCAL and "local" or type_name
    end
    lines[#lines + 1] = table.concat(words, "\t") .. "\n"
  end
  return table.concat(lines)
end

local context, text = open_device(), kiln.files.read(source)
local program =
  opencl.create("from_source", context.handle, 1, ffi.new("const char *[1]", { text }), nil)
local options = table.concat({ "-cl-kernel-arg-info", select(4, ...) }, " ")
local status = api.build(program, 0, nil, options, nil, nil)
io.stderr:write(
  (opencl.info("build_info", program, context.device, K.CL_PROGRAM_BUILD_LOG):match "%Z*")
)
if status == K.CL_BUILD_PROGRAM_FAILURE then os.exit(1) end
opencl.check(status, "build the program")
write("kernel.bin", binary_of(program))
write("parameters", parameters_of(program))
