-- What a GPU kernel's signature may say, and how its arguments then reach the driver.
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local stand_in = require "support.stand_in"
local types = require "kiln.plugins.lib.gpu.types"

local box = require "support.sandbox"(before_each, after_each)

ffi.cdef "typedef struct __attribute__((aligned(64))) { float x[3]; } wide_struct;"

local ONE = { grid = 1, block = 1 }
local HEADERS = {
  cuda = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n",
  rocm = "#include <hip/hip_fp16.h>\n#include <hip/hip_bfloat16.h>\n",
}
local BFLOAT = { cuda = "__nv_bfloat16", rocm = "hip_bfloat16" }
local OWN_TYPES = {
  cuda = "__half __half2 half half2 nv_half nv_half2 __nv_bfloat16 __nv_bfloat162 nv_bfloat16"
    .. " nv_bfloat162 __nv_fp8_e4m3 __nv_fp8x2_e4m3 __nv_fp8x4_e4m3 __nv_fp8_e5m2"
    .. " __nv_fp8x2_e5m2 __nv_fp8x4_e5m2 dim3 double4_16a double4_32a",
  rocm = "__half __half2 half half2 _Float16 hip_bfloat16 dim3",
}
local DECLARATIONS = [[
enum class mode : unsigned char { on };
enum kind { first };
struct alignas(64) wide_struct { float x[3]; };
struct own_half { unsigned short x; };
struct incomplete;
]]

-- Each is a kernel's parameter, and then what is declared for it. "@" is the vendor's bfloat16.
local FITTING = [[
const float &x | const float *;  float &x | float &x;  float x[4] | float x[4];
float (*x)[4] | float *;  volatile int *x | int *;  float **x | uint64_t *;  float **x | float **;
mode x | uint8_t;  kind x | int;  kind *x | int *;  bool x | bool;  bool *x | i1 *;
wide_struct x | wide_struct;  incomplete *x | float *;  void *x | fp16 *;  char *x | float4 *;
void (*x)(int) | void *;  __half x | uint16_t;  __half *x | uint16_t *;  __half *x | const fp16 *x;
@ *x | bf16 *;  @ x | bfloat16;  own_half x | fp16;  own_half *x | bf16 *;  __half2 *x | fp16 *;
unsigned short *x | bf16 *;  uint4 *x | fp16 *;  float4 *x | float *;  int half | int half;
float *x | fp32 *;  long x | i64]]
local UNFITTING = [[
const float &x | float;  const int &x | int;  const double &x | int64_t;  float &x | double *;
float (*x)[4] | int *;  volatile float *x | int *;  float **x | float *;  mode x | int;
kind x | float;  kind *x | float *;  bool x | int;  wide_struct x | float4;  __half *x | bf16 *;
@ *x | __half *;  __half x | bf16;  @ x | fp16;  __half *x | float *;  float *x | fp16 *;
short x | fp16;  __half2 *x | bf16 *;  float4 *x | int4 *;  int4 x | float4;  float2 *x | float4 *;
float *x | float4 *;  double x | float2;  int x | int, int;  int x, int y | int]]

--- Makes a request with the kernels k1, k2 and so on, one for each pair in a list.
local function request_for(backend, list)
  local lines, functions = { HEADERS[backend], DECLARATIONS }, {}
  for parameter, declared in list:gsub("@", BFLOAT[backend]):gmatch "%s*([^;]-) | ([^;]*)" do
    local name = "k" .. #lines - 1
    lines[#lines + 1] = ("__global__ void %s(%s) {}\n"):format(name, parameter)
    functions[name] = ("void (%s)"):format(declared)
  end
  return { source = table.concat(lines), functions = functions }
end

--- Lists a backend's own types, with all its vectors.
local function own_types(backend)
  local names = {}
  for name in OWN_TYPES[backend]:gmatch "%S+" do
    names[#names + 1] = name
  end
  local elements = "char uchar short ushort int uint long ulong longlong ulonglong float double"
  for element in elements:gmatch "%S+" do
    for lanes = 1, 4 do
      names[#names + 1] = element .. lanes
    end
  end
  return names
end

local function launched_arguments(driver, sizes, kernel, ...)
  for i, size in ipairs(sizes) do
    driver.settings.sizes[i - 1] = size
  end
  kernel:launch(ONE, ...)
  return (table.concat(driver:calls "^argument", " "):gsub("argument ", ""))
end

for backend, compiler in pairs { cuda = "nvrtc", rocm = "hipcc" } do
  describe(backend, function()
    local it, build = needing(backend), gpu.builder(backend, compiler)

    it("accepts what fits a parameter, with no warning", function()
      assert.not_matches("warning", build(request_for(backend, FITTING)).log)
    end)

    it("rejects what does not", function()
      local request = request_for(backend, UNFITTING)
      request.flags = backend == "rocm" and { "-ferror-limit=0" } or nil
      local log = box.failure(build, request).log
      for name, signature in pairs(request.functions) do
        assert(log:find(("parameters of %s are not"):format(name)), signature .. " is accepted")
      end
    end)

    it("takes an rvalue reference for no value", function()
      local log = box.failure(build, request_for(backend, "int &&x | int")).log
      assert.matches(backend == "rocm" and "parameters of k1 are not" or "rvalue reference", log)
    end)

    it("knows the size and alignment of the vendor's types", function()
      local lines, declared = { HEADERS[backend] }, {}
      for _, name in ipairs(own_types(backend)) do
        local ctype = kiln.device.parameters("k", "void (" .. name .. ")", types[backend])[1].type
        local format = 'static_assert(sizeof(@) == %d && alignof(@) == %d, "@");\n'
        lines[#lines + 1] = format:gsub("@", name):format(ffi.sizeof(ctype), ffi.alignof(ctype))
        declared[#declared + 1] = ("%s, const %s *"):format(name, name)
      end
      local list = "(" .. table.concat(declared, ", ") .. ")"
      local source = table.concat(lines) .. "__global__ void k" .. list .. " {}"
      build { source = source, functions = { k = "void " .. list } }
    end)

    it("converts numbers, and checks memory", function()
      local driver = stand_in.install(box, backend)
      local request = request_for(
        backend,
        "__half, @, __half2, float4 | __half, const bf16 b, half2, float4;"
          .. "const __half *, float4 * | const __half *, float4 *"
      )
      local kernels = build(request):load()
      local values, pointers = kernels.k1, kernels.k2
      assert.equal(
        "003e 813f 003c00c0 0000803f000000400000404000008040",
        launched_arguments(driver, { 2, 2, 4, 16 }, values, 1.5, 1.006, { 1, -2 }, { 1, 2, 3, 4 })
      )
      local function assert_refused(pattern, kernel, ...)
        assert.matches(pattern, box.failure(kernel.launch, kernel, ONE, ...).message)
      end
      assert_refused("declared as '__half', and cannot be 70000", values, 70000, 0, {}, {})
      assert_refused("'half2', and cannot be 70000", values, 0, 0, { y = 70000 }, {})

      local device = kiln.device.open(backend)
      local halves, floats = device:buffer("fp16", 8), device:buffer("float", 8)
      driver.settings.sizes[0] = 0
      pointers:launch(ONE, halves, floats)
      pointers:launch(ONE, kiln.tensor(halves), kiln.tensor(floats))
      assert_refused("a tensor of bf16", pointers, kiln.tensor(device:buffer("bf16", 8)), floats)
      assert_refused("a buffer of int", pointers, halves, device:buffer("int", 8))
      assert_refused("no multiple of 16", pointers, halves, ffi.cast("uint64_t", 0x1008))
    end)

    it("launches a kernel with 600 parameters", function()
      local driver = stand_in.install(box, backend)
      local list = ("int, "):rep(599) .. "float"
      local kernel = gpu
        .builder(backend) {
        source = "__global__ void k(" .. list .. ") {}",
        functions = { k = "void (" .. list .. ")" },
      }
        :load().k
      local arguments = {}
      for i = 1, 600 do
        arguments[i] = i
      end
      assert.equal("01000000", launched_arguments(driver, { 4 }, kernel, unpack(arguments)))
      assert.equal(600, ffi.cast("float *", kernel.arguments[599])[0])
      local failure = box.failure(kernel.launch, kernel, ONE, unpack(arguments, 2))
      assert.matches("takes 600 arguments, not 599", failure.message)
      arguments[599] = 0.5
      failure = box.failure(kernel.launch, kernel, ONE, unpack(arguments))
      assert.matches("argument 599", failure.message)
    end)
  end)
end

needing "cuda"("nvcc checks signatures as C++11, with any macros", function()
  local request = request_for("cuda", FITTING .. ";const __grid_constant__ float4 x | float4")
  request.flags, request.defaults = { "-std=c++11" }, false
  request.source = request.source .. "#define T 1\n#define x 1"
  assert.not_matches("warning", gpu.builder("cuda", "nvcc")(request).log)
end)

it("keeps the meaning of a type that the user has declared", function()
  ffi.cdef "typedef struct { char bytes[3]; } ulong4_32a;"
  assert.equal(3, kiln.device.parameters("k", "void (ulong4_32a x)", types.cuda)[1].size)
end)

it("names the parameter whose type is unknown", function()
  local failure = box.failure(kiln.device.parameters, "k", "void (int, float5 *x)", types.cuda)
  assert.matches("'float5 %*x' has no known type", failure.message)
end)

it("refuses to generate a launch with more arguments than LuaJIT can name", function()
  local codegen = kiln.util.codegen
  for _, count in ipairs { 130, 300 } do
    local template = "return function(launch, $parameters) $take_listed print($parameters) end"
    local failure = box.failure(codegen.compile, "launch", template, codegen.launch_parts(count))
    assert.equal("limit", failure.kind)
    assert.matches("too many parameters", failure.message)
  end
end)
