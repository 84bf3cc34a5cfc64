-- Opens CUDA, HIP and OpenCL to kiln.jit. The kernel's body becomes that of a GPU kernel, so a
-- program is a block, and each of the block's threads runs the body.
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

local M = {}

-- program_id and its like are functions, since a user's constant named x would break a macro.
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

-- The templates repeat what kiln.plugins.lib.gpu.checks assumes. They stay, because a bundle serves
-- only a request whose source is the one that it recorded.
local HIP_COMPLEX = [[
#define kiln_complex(re, im) __builtin_complex((double)(re), (double)(im))
template <class kiln_T> struct kiln_class_;
template <> struct kiln_class_<float _Complex> { enum { kiln_value = 4 }; };
template <> struct kiln_class_<double _Complex> { enum { kiln_value = 4 }; };
]]

local ALIGNED = "NAME = (TYPE)__builtin_assume_aligned(NAME, 16);"
local CUDA_HEAD = 'extern "C" __global__ void __launch_bounds__(THREADS) NAME('

--- `head` begins the kernel's declaration.
---@type table<string, kiln.JitSyntax|{ head: string }>
local SYNTAXES = {
  cuda = {
    types = {
      i1 = "bool",
      fp16 = "__half",
      bf16 = "__nv_bfloat16",
      complex64 = "cuda::std::complex<float>",
      complex128 = "cuda::std::complex<double>",
    },
    complex = "#include <cuda/std/complex>\n#define kiln_complex cuda::std::complex<double>\n",
    headers = { fp16 = "#include <cuda_fp16.h>\n", bf16 = "#include <cuda_bf16.h>\n" },
    prelude = CUDA_PRELUDE,
    head = CUDA_HEAD,
    aligned = ALIGNED,
    multiple = "__builtin_assume(NAME % 16 == 0);",
  },
  rocm = {
    types = {
      i1 = "bool",
      fp16 = "_Float16",
      complex64 = "float _Complex",
      complex128 = "double _Complex",
    },
    complex = HIP_COMPLEX,
    prelude = CUDA_PRELUDE,
    head = CUDA_HEAD,
    aligned = ALIGNED,
    multiple = "__builtin_assume(NAME % 16 == 0);",
  },
  -- An OpenCL kernel cannot take a bool, and no hint of alignment is known to every compiler.
  opencl = {
    types = { i1 = "unsigned char", fp16 = "half" },
    memory = "__global ",
    prelude = OPENCL_PRELUDE,
    head = "__kernel void NAME(",
    multiple = "NAME &= ~(TYPE)15;",
  },
}

--- Returns a variant's `block` or `shared`. The kernel may give a value, a constant's name, or a
--- function of the constants.
---@param variant kiln.JitVariant
---@param field string
---@return any
local function size_of(variant, field)
  local given = variant.request[field]
  local constants = setmetatable({}, { __index = variant.constants })
  for _, parameter in ipairs(variant.parameters) do
    if parameter.constant then constants[parameter.name] = parameter.value end
  end
  if type(given) == "function" then return given(constants) end
  if type(given) ~= "string" then return given end
  return constants[given]
    or kiln.fail("usage", "%s: '%s' names %s, which is no constant", variant.name, field, given)
end

--- Returns the number of threads in a variant's block.
---@param variant kiln.JitVariant
---@return integer
local function threads_of(variant)
  local block = size_of(variant, "block") or 1
  local threads = 1
  for _, size in ipairs(type(block) == "table" and block or { block }) do
    if not kiln.util.ranges.is_integer(size, 1) then
      kiln.fail("usage", "%s: 'block' must be one to three whole numbers", variant.name)
    end
    threads = threads * size
  end
  return threads
end

--- Returns the request for a variant.
---@param kind string "cuda", "rocm" or "opencl"
---@param variant kiln.JitVariant
---@return table
function M.request(kind, variant)
  local syntax = SYNTAXES[kind]
  local symbol = "kiln_body_" .. variant.name
  local head = syntax.head:gsub("THREADS", threads_of(variant)):gsub("NAME", symbol)
  local request = text.request(syntax, variant, head, "")
  local signature = text.join(text.passed(variant), ", ", text.ffi_type)
  request.functions = { [symbol] = "void (" .. signature .. ")" }
  request.block = nil -- This and `shared` are for the launch, and are not the backend's options.
  request.shared = nil
  return request
end

--- Returns the kernel that launches a variant, and sets the size of the variant's launches.
---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return kiln.Kernel
function M.load(artifact, variant)
  variant.launch.block = size_of(variant, "block") or 1
  variant.launch.shared = size_of(variant, "shared")
  return artifact:load()["kiln_body_" .. variant.name]
end

return M
