-- Requests to the cuda and rocm backends, a look inside what they make, and the machine's own GPU.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local M = {}

M.KERNEL = "__global__ void scale(float *x, float by) { x[threadIdx.x] /= by; }\n"
M.FUNCTIONS = { scale = "void (float *, float)" }

local ARCHS = { cuda = "sm_90", rocm = "gfx90a" }

--- A `build` for one backend, and perhaps one compiler, with a source and an arch by default.
function M.builder(backend, compiler)
  return function(request)
    request.source = request.source or not request.file and M.KERNEL or nil
    request.arch, request.compiler = request.arch or ARCHS[backend], request.compiler or compiler
    return kiln.build(backend, request)
  end
end

function M.bytes(artifact)
  return disk.read(artifact:path())
end

function M.holds(artifact, text)
  return M.bytes(artifact):find(text, 1, true) ~= nil
end

function M.readelf(artifact, option)
  return process.run { "readelf", "-W", option, artifact:path() }
end

--- The SM number of each cubin in some bytes, from its ELF header.
function M.cubins(bytes)
  local numbers = {}
  for at in bytes:gmatch "()\127ELF" do
    local is_cuda, abi = bytes:byte(at + 18) == 190, bytes:byte(at + 8)
    numbers[#numbers + 1] = is_cuda and bytes:byte(at + (abi >= 8 and 49 or 48)) or nil
  end
  table.sort(numbers)
  return numbers
end

--- The architectures of the AMD code objects in an artifact.
function M.code_objects(artifact)
  local archs = {}
  for arch in M.bytes(artifact):gmatch "amdhsa%.target.amdgcn%-amd%-amdhsa%-%-(gfx%x+)" do
    archs[#archs + 1] = arch
  end
  table.sort(archs)
  return archs
end

--- Whether tests/gpu_check has put the mock driver, which runs no kernel, in place of a GPU.
M.is_mock = os.getenv "KILN_TEST_GPU" == "mock"

--- Opens the machine's device, or skips the test. A test that needs a CUDA device must have the tag
--- #gpu in its title, by which tests/gpu_check finds it.
---@param pending function busted's function
---@param kind? string the default is "cuda"
function M.device(pending, kind)
  kind = kind or "cuda"
  local found, device = pcall(kiln.device.open, kind)
  if found then return device end
  local wanted = kind == "opencl" and "needs an OpenCL driver" or "optional: needs a GPU"
  return pending(("%s (%s)"):format(wanted, tostring(device):match "[^\n]*"))
end

--- Asserts that kernels have computed what was expected, unless the driver is the mock.
function M.assert_computed(expected, actual)
  if not M.is_mock then require("luassert").same(expected, actual) end
end

--- Skips the rest of a test if the driver is the mock.
function M.skip_on_mock(pending)
  if M.is_mock then pending "the mock driver runs no kernel" end
end

return M
