-- kiln.jit for CUDA, HIP and OpenCL: a program is a block, and each of its threads runs the body.
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

local M = {}

-- Functions, since a constant named x would get into a macro.
local CUDA_PRELUDE = [[
#define kiln_axis(name, three) static inline __device__ long name(int axis) { \
  return axis == 0 ? (long)three.x : axis == 1 ? (long)three.y : (long)three.z; }
kiln_axis(program_id, blockIdx)
kiln_axis(num_programs, gridDim)
kiln_axis(thread_id, threadIdx)
kiln_axis(num_threads, blockDim)
#define sync_threads() __syncthreads()
#define kiln_infinity __longlong_as_double(0x7ff0000000000000LL)
#define kiln_helper static inline __device__
#define kiln_global
#define kiln_shared __shared__]]

local OPENCL_PRELUDE = [[
#define program_id(axis) (long)get_group_id(axis)
#define num_programs(axis) (long)get_num_groups(axis)
#define thread_id(axis) (long)get_local_id(axis)
#define num_threads(axis) (long)get_local_size(axis)
#define sync_threads() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define kiln_infinity __builtin_inf()
#define kiln_helper static inline
#define kiln_global __global
#define kiln_shared __local]]

local ALIGNED = "NAME = (TYPE)__builtin_assume_aligned(NAME, 16);"
local CUDA_HEAD = 'extern "C" __global__ void __launch_bounds__(THREADS) NAME('

---@type table<string, kiln.JitDialect|{ head: string }>
local DIALECTS = {
  cuda = {
    types = { i1 = "bool", fp16 = "__half", bf16 = "__nv_bfloat16" },
    headers = { fp16 = "#include <cuda_fp16.h>\n", bf16 = "#include <cuda_bf16.h>\n" },
    prelude = CUDA_PRELUDE,
    head = CUDA_HEAD,
    aligned = ALIGNED,
    multiple = "__builtin_assume(NAME % 16 == 0);",
  },
  rocm = {
    types = { i1 = "bool", fp16 = "_Float16" },
    prelude = CUDA_PRELUDE,
    head = CUDA_HEAD,
    aligned = ALIGNED,
    multiple = "__builtin_assume(NAME % 16 == 0);",
  },
  -- It has no bool for a kernel, and no hint that every compiler knows.
  opencl = {
    types = { i1 = "unsigned char", fp16 = "half" },
    memory = "__global ",
    prelude = OPENCL_PRELUDE,
    head = "__kernel void NAME(",
    multiple = "NAME &= ~(TYPE)15;",
  },
}

--- The kernel's `block` or `shared`: a value, a constant's name, or a function of the constants.
---@param variant kiln.JitVariant
---@param field string
---@return any
local function size_of(variant, field)
  local given, constants = variant.request[field], setmetatable({}, { __index = variant.constants })
  for _, parameter in ipairs(variant.parameters) do
    if parameter.constant then constants[parameter.name] = parameter.value end
  end
  if type(given) == "function" then return given(constants) end
  if type(given) ~= "string" then return given end
  return constants[given]
    or kiln.fail("usage", "%s: '%s' names %s, which is no constant", variant.name, field, given)
end

---@param variant kiln.JitVariant
---@return integer
local function threads_of(variant)
  local block, threads = size_of(variant, "block") or 1, 1
  for _, size in ipairs(type(block) == "table" and block or { block }) do
    threads = type(size) == "number" and size >= 1 and size % 1 == 0 and threads * size
      or kiln.fail("usage", "%s: 'block' must be one to three whole numbers", variant.name)
  end
  return threads
end

---@param kind string
---@param variant kiln.JitVariant
---@return table
function M.request(kind, variant)
  local dialect, symbol = DIALECTS[kind], "kiln_body_" .. variant.name
  local head = dialect.head:gsub("THREADS", threads_of(variant)):gsub("NAME", symbol)
  local request = text.request(dialect, variant, head, "")
  local signature = text.join(text.passed(variant), ", ", function(parameter)
    local name, is_pointer = text.element(parameter.type)
    return is_pointer and "void *" or kiln.dtype(name).c
  end)
  request.functions, request.block, request.shared =
    { [symbol] = "void (" .. signature .. ")" }, nil, nil
  return request
end

---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return kiln.Kernel
function M.load(artifact, variant)
  variant.launch.block, variant.launch.shared =
    size_of(variant, "block") or 1, size_of(variant, "shared")
  return artifact:load()["kiln_body_" .. variant.name]
end

return M
