-- The step that builds an OpenCL program. OpenCL's compiler is inside the driver, so this script
-- loads the driver in a traced process of its own. It writes the program's binary to `kernel.bin`,
-- and the types of its kernels' parameters to `parameters`.
--
--   build.lua LIBRARY DEVICE SOURCE [OPTION...]     where DEVICE is a device's `arch`
local clock = require "kiln.plugins.lib.gpu.clock"
local ffi = require "ffi"
local kiln = require "kiln"
local opencl = require "kiln.plugins.opencl.driver"
local results = require "kiln.plugins.lib.results"
local types = require "kiln.plugins.opencl.types"

-- PoCL writes the name of its copy of the source into the binary, so that name must be relative.
-- The plan's `env` would not do, because a request's `env` overrides it.
local libc = kiln.library("libc.so.6", { setenv = "int (const char *, const char *, int)" })
libc.setenv("POCL_CACHE_DIR", "pocl", 1)

local path, arch, source = ...
local driver, api = opencl.open(path)
local K = opencl.constants

--- Opens the device that the step's arguments describe, and gives its context.
---@return any
local function open_device()
  for index = 0, driver.count() - 1 do
    if driver.describe(index).arch == arch then return driver.open(index) end
  end
  kiln.fail("device", "a step cannot find the device '%s': name its variables in pass_env", arch)
end

-- A device may be hidden or busy for this process alone, so such a failure must not be cached.
local is_open, context = pcall(open_device)
if not is_open then
  results.forbid_keeping "its device could not be opened"
  error(context, 0)
end
local options = table.concat({ "-cl-kernel-arg-info", select(4, ...) }, " ")

---@param text string
---@return ffi.cdata*? program nil if the compiler rejected the text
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
  local buffer = ffi.new("char[?]", size)
  local buffers = ffi.new("void *[1]", buffer)
  opencl.check(
    api.program_info(program, K.CL_PROGRAM_BINARIES, ffi.sizeof(buffers), buffers, nil),
    "get the binary"
  )
  return ffi.string(buffer, size)
end

--- Lists a program's kernels, each as its name and then its parameters' types. A __local pointer
--- has the type "local".
---@param program ffi.cdata*
---@return string[][]
local function kernels_of(program)
  local kernels = {}
  for name in opencl.info("program_info", program, K.CL_PROGRAM_KERNEL_NAMES):gmatch "[^;%z]+" do
    local kernel = opencl.create("new_kernel", program, name)
    local words = { name }
    for i = 0, opencl.value("unsigned", "kernel_info", kernel, K.CL_KERNEL_NUM_ARGS) - 1 do
      local space =
        opencl.value("unsigned", "argument_info", kernel, i, K.CL_KERNEL_ARG_ADDRESS_QUALIFIER)
      local type_name =
        opencl.info("argument_info", kernel, i, K.CL_KERNEL_ARG_TYPE_NAME):match "%Z*"
      words[#words + 1] = space == K.CL_KERNEL_ARG_ADDRESS_LOCAL and "local" or type_name
    end
    kernels[#kernels + 1] = words
  end
  return kernels
end

--- Finds out what the typedefs, structures and vectors among some kernels' parameters are. If there
--- are any, that takes one more compile (see types.lua).
---@param text string
---@param kernels string[][]
---@return table<string, string>
local function explain_types(text, kernels)
  local names, is_passed = types.unknown(kernels)
  local probe = names[1] and build(text .. types.probes(names, is_passed))
  if not probe then return {} end
  local meanings = {}
  for i, name in ipairs(names) do
    local kernel = opencl.create("new_kernel", probe, types.PROBE_NAME:format(i))
    local block = ffi.new "size_t[3]"
    local field = K.CL_KERNEL_COMPILE_WORK_GROUP_SIZE
    local status = api.group_info(kernel, context.device, field, ffi.sizeof(block), block, nil)
    opencl.check(status, "get a kernel's block size")
    meanings[name] = types.meaning { tonumber(block[0]), tonumber(block[1]) }
  end
  return meanings
end

--- Writes the text of the output `parameters`, which has a line for each kernel:
---
---   line = NAME { "\t" TYPE [ "=" MEANING ] } "\n"     with MEANING as types.meaning gives it
---@param text string
---@param program ffi.cdata*
---@return string
local function parameters_of(text, program)
  local kernels = kernels_of(program)
  local lines = {}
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
