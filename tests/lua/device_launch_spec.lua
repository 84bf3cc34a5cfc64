-- Tests launches that really run: on OpenCL, and on CUDA and ROCm where there is a GPU.
local disk = require "support.disk"
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local posix = require "support.posix"

local box = require "support.sandbox"(before_each, after_each)

local PAIR = "typedef struct { int count; float scale; } pair;\n"
ffi.cdef(PAIR)

local CUDA = [[
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define AT(axis, n) (blockIdx.axis * blockDim.axis + threadIdx.axis)
#define SPAN(axis, n) (gridDim.axis * blockDim.axis)
#define SHARED_PARAMETER
#define SHARED extern __shared__ int room[];
#define BARRIER __syncthreads()
]]
local OPENCL = [[
#define KERNEL kernel void
#define GLOBAL global
#define AT(axis, n) get_global_id(n)
#define SPAN(axis, n) get_global_size(n)
#define SHARED_PARAMETER local int *room,
#define SHARED
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
]]
local KERNELS = [[
KERNEL add(GLOBAL int *x, int n) { x[AT(x, 0)] += n; }
KERNEL place(GLOBAL int *x) {
  x[(AT(z, 2) * SPAN(y, 1) + AT(y, 1)) * SPAN(x, 0) + AT(x, 0)] = AT(z, 2) * 100 + AT(y, 1) * 10 + AT(x, 0);
}
KERNEL reverse(GLOBAL int *x, SHARED_PARAMETER int n) {
  SHARED room[AT(x, 0)] = x[AT(x, 0)]; BARRIER; x[AT(x, 0)] = room[n - 1 - AT(x, 0)];
}
KERNEL echo(GLOBAL long *whole, GLOBAL double *real, char c, unsigned short s, long l, unsigned long u,
            float f, double d, pair p, GLOBAL int *none) {
  whole[0] = c; whole[1] = s; whole[2] = l; whole[3] = u; whole[4] = p.count; whole[5] = !none;
  real[0] = f; real[1] = d; real[2] = p.scale;
}]]
local FUNCTIONS = {
  add = "void (int *, int)",
  place = "void (int *)",
  reverse = "void (int *, int)",
  echo = "void (int64_t *, double *, char, uint16_t, int64_t, uint64_t, float, double, pair, int *)",
}

local function list(buffer, stream)
  local array, values = buffer:read(nil, stream), {}
  for i = 1, buffer.count do
    values[i] = array[i - 1]
  end
  return values
end

--- Creates a context without kiln, as a host program would.
local FOREIGN = {}

function FOREIGN.opencl(device)
  local opencl = require "kiln.plugins.opencl.driver"
  return opencl.create("new_context", nil, 1, ffi.new("void *[1]", device.context.device), nil, nil)
end

function FOREIGN.cuda(device)
  local cuda = kiln.library(kiln.config.cuda.driver, {
    cuCtxCreate_v2 = "int (void **, unsigned, int)",
    cuCtxPopCurrent_v2 = "int (void **)",
  })
  local context = ffi.new "void *[1]"
  assert(
    cuda.cuCtxCreate_v2(context, 0, device.index) == 0 and cuda.cuCtxPopCurrent_v2(context) == 0
  )
  return context[0]
end

-- PoCL reads this variable once, so its folder has to outlast each test's folder.
local pocl_cache = disk.temporary_folder()
posix.stdlib.setenv("POCL_CACHE_DIR", pocl_cache)
teardown(function()
  disk.remove(pocl_cache)
end)

for kind, dialect in pairs { opencl = OPENCL, cuda = CUDA, rocm = CUDA } do
  local kernels

  local function case(name, test)
    it(name, function()
      local device = gpu.device(pending, kind)
      kernels = kernels
        or kiln.load(kind, { source = dialect .. PAIR .. KERNELS, functions = FUNCTIONS })
      test(device)
    end)
  end

  describe("on " .. kind .. (kind == "cuda" and " #gpu" or ""), function()
    case("buffers are written, copied and read", function(device)
      local from = device:buffer("int", { 1, 2, 3 })
      gpu.assert_computed({ 1, 2 }, list(device:buffer("int", 2):copy(from)))
      gpu.assert_computed({ 4, 5, 6 }, list(from:write(ffi.new("int[3]", 4, 5, 6))))
      gpu.assert_computed({ 104, 105 }, list(device:buffer("char", 2):write "hi"))
      gpu.assert_computed({}, list(device:buffer("int", {})))
      assert.matches(
        "12 bytes, but that has only 8",
        box.failure(from.read, from, ffi.new "int[2]").message
      )
      from:free()
      assert.matches("has been freed", box.failure(from.read, from).message)
    end)

    case("a number that would not arrive is refused", function(device)
      local whole, real = device:buffer("int64_t", 6), device:buffer("double", 3)
      local function echo(float, pair)
        kernels.echo:launch { grid = 1, block = 1, whole, real, 0, 0, 0, 0, float, 0, pair, false }
      end
      assert.matches("argument 7 of echo .* cannot be 1e%+39", box.failure(echo, 1e39, {}).message)
      assert.matches("argument 9 .* the number 0.5", box.failure(echo, 0, { 0.5, 1 }).message)
      local failure = box.failure(device.buffer, device, "int", { 1, 2 ^ 31 })
      assert.matches("a buffer of int cannot hold 2147483648", failure.message)
      assert.matches("handle cannot be %-1", box.failure(device.stream, device, -1).message)
    end)

    case("grids have one to three dimensions", function(device)
      for _, shape in ipairs {
        { grid = 2, block = 2, expected = { 0, 1, 2, 3 } },
        { grid = { 1, 3 }, block = { 2 }, expected = { 0, 1, 10, 11, 20, 21 } },
        {
          grid = { 2, 1, 2 },
          block = { 1, 2, 1 },
          expected = { 0, 1, 10, 11, 100, 101, 110, 111 },
        },
      } do
        local buffer = device:buffer("int", #shape.expected)
        kernels.place:launch { grid = shape.grid, block = shape.block, buffer }
        gpu.assert_computed(shape.expected, list(buffer))
      end
    end)

    case("a block shares memory, but no more than there is", function(device)
      local buffer, reverse = device:buffer("int", { 1, 2, 3, 4 }), kernels.reverse
      reverse:launch({ grid = 1, block = 4, shared = 16 }, buffer, 4)
      gpu.assert_computed({ 4, 3, 2, 1 }, list(buffer))
      local greedy = { grid = 1, block = 4, shared = 2 ^ 30, buffer, 4 }
      assert.equal("device", box.failure(reverse.launch, reverse, greedy).kind)
    end)

    case("every class of argument arrives exactly", function(device)
      local whole, real = device:buffer("int64_t", 6), device:buffer("double", 3)
      local long, unsigned = ffi.new("int64_t", -2 ^ 53) - 1, ffi.new "uint64_t" - 3
      local one = { grid = 1, block = 1 }
      for _, pair in ipairs { ffi.new("pair", 7, 0.25), { count = 7, scale = 0.25 } } do
        kernels.echo:launch(one, whole, real, 100, 65535, long, unsigned, 1.5, 0.1, pair, false)
        local expected = ffi.new("int64_t[6]", 100, 65535, long, -3, 7, 1)
        gpu.assert_computed(ffi.string(expected, 48), ffi.string(whole:read(), 48))
        gpu.assert_computed({ 1.5, 0.1, 0.25 }, list(real))
        whole:write { 0, 0, 0, 0, 0, 0 }
      end
    end)

    case("events order two streams, and time them", function(device)
      local first, second, buffer = device:stream(), device:stream(), device:buffer("int", { 1, 2 })
      local start = device:event(first)
      for _ = 1, 100 do
        kernels.add:launch { grid = 2, block = 1, stream = first, buffer, 1 }
      end
      local stop = device:event(first)
      second:wait(stop)
      gpu.assert_computed({ 101, 102 }, list(buffer, second))
      assert.is_true(stop:since(start) > 0)
      first:free()
      assert.matches("stream has been freed", box.failure(first.sync, first).message)
      device:sync()
    end)

    case("the caller's context, pointers and streams are adopted", function(own)
      gpu.skip_on_mock(pending)
      local device = FOREIGN[kind] and kiln.device.open(kind, FOREIGN[kind](own)) or own
      local buffer, stream = device:buffer("int", { 1, 2 }), device:stream()
      local view, queue = device:buffer("int", 2, buffer.handle), device:stream(stream.handle)
      kernels.add:launch { grid = 2, block = 1, stream = queue, view, 10 }
      kernels.add:launch {
        grid = 2,
        block = 1,
        device = device,
        stream = stream.handle,
        buffer.handle,
        100,
      }
      view:free()
      queue:free()
      gpu.assert_computed({ 111, 112 }, list(buffer, stream))
      if kind ~= "opencl" then return end
      local astray = { grid = 1, block = 1, buffer, 1 }
      assert.matches(
        "another context",
        box.failure(kernels.add.launch, kernels.add, astray).message
      )
    end)
  end)
end
