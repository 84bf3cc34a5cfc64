-- This example computes y = a * x + y on a GPU, through the first of CUDA, ROCm and OpenCL that has
-- a device. ROCm compiles the CUDA source.
local kiln = require "kiln"

local CUDA = [[
extern "C" __global__ void saxpy(float a, const float *x, float *y, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] += a * x[i];
}
]]
local OPENCL = [[
kernel void saxpy(float a, global const float *x, global float *y, int count) {
  int i = get_global_id(0);
  if (i < count) y[i] += a * x[i];
}
]]
local COUNT = 1000
local BLOCK = 64

local function find_device()
  local reasons = {}
  for i, kind in ipairs { "cuda", "rocm", "opencl" } do
    local found, device = pcall(kiln.device.open, kind)
    if found then return device end
    reasons[i] = tostring(device)
  end
  return kiln.fail("device", "%s", table.concat(reasons, "\n"))
end

local device = find_device()
local artifact = kiln.build(device.kind, {
  source = device.kind == "opencl" and OPENCL or CUDA,
  functions = { saxpy = "void (float, const float *, float *, int)" },
})

local numbers = {}
for i = 1, COUNT do
  numbers[i] = i
end
local x, y = device:buffer("float", numbers), device:buffer("float", numbers)
artifact:load().saxpy:launch({ grid = math.ceil(COUNT / BLOCK), block = BLOCK }, 2, x, y, COUNT)

local result = y:read()
local line = "%s on %s: %g, %g, ... %g (%s)"
print(
  line:format(device.kind, device.name, result[0], result[1], result[COUNT - 1], artifact.outcome)
)
