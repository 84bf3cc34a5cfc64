-- Tests what only a real GPU can show: that each kind of binary loads and runs, from Lua and C, and
-- out of a bundle or a package. device_launch_spec has the tests that other devices share.
local bundles = require "support.bundles"
local disk = require "support.disk"
local ffi = require "ffi"
local gpu = require "support.gpu"
local hosts = require "support.hosts"
local kiln = require "kiln"
local process = require "support.process"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)
local with_triton = toolchains.needing(it, pending) "triton"

local ADD = "__global__ void add(int *x, int n) { x[threadIdx.x] += n; }\n"
local SIGNATURE = "void (int *, int)"
local TRITON_ADD = [[
@triton.jit
def add(x, n):
    at = x + tl.arange(0, 2)
    tl.store(at, tl.load(at) + n)
]]

-- This program has its own context, stream and memory. It is completed by a function `add`.
local HOST = [[
#include <assert.h>
#include <cuda.h>
#include <stdio.h>
static void add(CUdeviceptr x, int n, CUstream stream, char **words);
int main(int count, char **words) {
  int numbers[] = {1, 2};
  CUcontext context;
  CUstream stream;
  CUdeviceptr x;
  assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  assert(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuMemAlloc(&x, sizeof numbers));
  assert(!cuMemcpyHtoDAsync(x, numbers, sizeof numbers, stream));
  add(x, 10, stream, words);
  assert(!cuMemcpyDtoHAsync(numbers, x, sizeof numbers, stream) && !cuStreamSynchronize(stream));
  printf("%d %d", numbers[0], numbers[1]);
}
]]

local device

local function assert_holds(expected, buffer, stream)
  local array, values = buffer:read(nil, stream), {}
  for i = 1, #expected do
    values[i] = array[i - 1]
  end
  gpu.assert_computed(expected, values)
end

local function load_add(request)
  request.source, request.functions = request.source or ADD, { add = SIGNATURE }
  return kiln.load("cuda", request).add
end

--- The device's compute capability, such as 90.
local function capability()
  return tonumber(device.arch:match "%d+")
end

--- Builds HOST with its function `add`. The linker may not know the driver's folder, so it is given
--- the file that this process has loaded.
local function build_host(text, ...)
  local driver = disk.read("/proc/self/maps"):match "(/%S*/libcuda%.so[.%d]*)\n"
  local source, headers = box:write("host.c", HOST .. text), stand_in.include_folder "cuda"
  return hosts.build(box:path "host", disk.tree, source, "-I" .. headers, driver, ...)
end

--- Defines a test, with `it` or the like, that begins by opening the device.
local function case(define, name, test)
  define(name .. " on a #gpu", function()
    device = gpu.device(pending)
    box:setenv("KILN_PYTHON", toolchains.python "triton")
    test()
  end)
end

for _, compiler in ipairs { "nvrtc", "nvcc" } do
  case(it, compiler .. "'s cubin and PTX run", function()
    local x = device:buffer("int", { 1, 2 })
    load_add({ compiler = compiler }):launch { grid = 1, block = 2, x, 10 }
    local ptx = load_add { compiler = compiler, arch = "compute_" .. capability() }
    ptx:launch { grid = 1, block = 2, x, 100 }
    assert_holds({ 111, 112 }, x)
  end)
end

case(it, "a fatbin runs", function()
  local x, other = device:buffer("int", { 1, 2 }), capability() == 80 and "sm_90" or "sm_80"
  load_add({ arch = { other, device.arch } }):launch { grid = 1, block = 2, x, 10 }
  assert_holds({ 11, 12 }, x)
end)

case(it, "another generation's cubin is an error", function()
  local add = load_add { arch = capability() < 90 and "sm_90" or "sm_80" }
  local launch = { grid = 1, block = 1, device:buffer("int", 1), 1 }
  assert.equal("device", box.failure(add.launch, add, launch).kind)
end)

case(it, "host code shares kiln's memory through the CUDA runtime", function()
  local source = ADD
    .. 'extern "C" int run(int *x) { add<<<1, 2>>>(x, 10); return cudaDeviceSynchronize(); }'
  local functions = { run = "int (int *)" }
  local library = kiln.load("cuda", { source = source, output = "shared", functions = functions })
  local x = device:buffer("int", { 1, 2 })
  gpu.skip_on_mock(pending)
  assert.equal(0, library.run(ffi.cast("int *", x.handle)))
  assert_holds({ 11, 12 }, x)
end)

case(it, "a block has more than 48 KiB of shared memory", function()
  local x, count = device:buffer("int", { 1, 2 }), 15 * 1024
  local source = [[__global__ void add(int *x, int n) {
    extern __shared__ int room[];
    room[n - 1 - threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] += room[n - 2 + threadIdx.x];
  }]]
  load_add({ source = source }):launch { grid = 1, block = 2, shared = 4 * count, x, count }
  assert_holds({ 3, 3 }, x)
end)

case(it, "the blocks of a cooperative launch wait for each other", function()
  local x = device:buffer("int", { 1, 2, 3, 4 })
  local source = [[#include <cooperative_groups.h>
  __global__ void add(int *x, int n) {
    int next = x[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    x[blockIdx.x] = next + n;
  }]]
  load_add({ source = source }):launch { grid = 4, block = 1, cooperative = true, x, 10 }
  assert_holds({ 12, 13, 14, 11 }, x)
end)

case(it, "blocks form clusters, and a launch overlaps the one before", function()
  if capability() < 90 then return pending "optional: needs sm_90 or later" end
  local x, stream = device:buffer("int", { 0, 0, 0, 0 }), device:stream()
  local add = load_add {
    source = [[__global__ void add(int *x, int n) {
      int rank;
      asm volatile("griddepcontrol.wait; mov.u32 %0, %%cluster_ctarank;" : "=r"(rank) : : "memory");
      x[blockIdx.x] += n + rank;
    }]],
  }
  add:launch { grid = 4, block = 1, cluster = 2, stream = stream, x, 10 }
  add:launch { grid = 4, block = 1, overlap = true, stream = stream, x, 100 }
  assert_holds({ 110, 111, 110, 111 }, x, stream)
end)

case(it, "a graph captures a first launch, although a module is collected meanwhile", function()
  local x, add = device:buffer("int", { 1, 2 }), load_add {}
  local garbage = { load_add { source = ADD .. "__device__ int unused;" } }
  garbage[1]:handle()
  local NON_BLOCKING, GLOBAL_MODE = 1, 0
  local cuda = kiln.library(kiln.config.cuda.driver, {
    cuStreamCreate = "int (void **, unsigned)",
    cuStreamBeginCapture_v2 = "int (void *, int)",
    cuStreamEndCapture = "int (void *, void **)",
  })
  local raw, graph, runnable = ffi.new "void *[1]", ffi.new "void *[1]", ffi.new "void *[1]"
  assert.equal(0, cuda.cuStreamCreate(raw, NON_BLOCKING))
  local stream = device:stream(raw[0])
  assert.equal(0, cuda.cuStreamBeginCapture_v2(raw[0], GLOBAL_MODE))
  garbage[1] = nil
  collectgarbage()
  collectgarbage()
  local launched, failure = pcall(add.launch, add, { grid = 1, block = 2, stream = stream, x, 10 })
  local status = cuda.cuStreamEndCapture(raw[0], graph) -- Later tests need the capture to be over.
  assert.is_true(launched, tostring(failure))
  assert.equal(0, status)
  gpu.skip_on_mock(pending)
  cuda = kiln.library(kiln.config.cuda.driver, {
    cuGraphInstantiateWithFlags = "int (void **, void *, uint64_t)",
    cuGraphLaunch = "int (void *, void *)",
  })
  assert.equal(0, cuda.cuGraphInstantiateWithFlags(runnable, graph[0], 0))
  for _ = 1, 2 do
    assert.equal(0, cuda.cuGraphLaunch(runnable[0], raw[0]))
  end
  assert_holds({ 21, 22 }, x, stream)
  assert.is_truthy(add:handle()) -- The graph needs the kernel to live this long.
end)

case(it, "a kernel's fault is an error, and the process exits as usual", function()
  local printed = box:run [[
    local device = kiln.device.open "cuda"
    local request = { source = "__global__ void k() { __trap(); }", functions = { k = "void ()" } }
    local kernel = kiln.load("cuda", request).k
    kernel:launch { grid = 1, block = 1 }
    local ok, failure = pcall(device.sync, device)
    print(ok or failure.kind)]]
  gpu.assert_computed("device", printed)
end)

case(it, "a candidate that faults only loses", function()
  local kernel = kiln.jit {
    backend = "cuda",
    name = "double",
    parameters = { "x", "y", "n", { "HOW", constant = true } },
    block = 64,
    source = "if (HOW == 1) __trap(); y[thread_id(0)] = HOW * x[thread_id(0)];",
  }
  local family = { kernel = kernel, grid = 1, space = { HOW = { 1, 3, 2 } } }
  local tuned, result = pcall(tuning.run, nil, { candidates = { family } })
  gpu.skip_on_mock(pending)
  assert.is_true(tuned, tostring(result))
  assert.equal("double HOW=2", result.winner.name)
  assert.is_true(result.winner.seconds > 0)
  assert.matches("element 0", tuning.by_name(result.rows, "reason")["double HOW=3"])
end)

case(it, "a host in C launches with its own context and stream", function()
  local host = build_host [[
    #include <kiln.h>
    #include <string.h>
    #define TEXT(string) {.type = KILN_TEXT, .size = strlen(string), .text = string}
    #define INTEGER(value) {.type = KILN_INTEGER, .integer = value}
    #define POINTER(value) {.type = KILN_POINTER, .pointer = (void *)value}
    static void add(CUdeviceptr x, int n, CUstream stream, char **words) {
      kiln_request *request = kiln_request_new("cuda");
      kiln_request_set(request, "source", words[1]);
      kiln_request_add(request, "functions", "add=void (int *, int)");
      kiln_job *kernels = kiln_load(kiln_open(NULL, NULL), request);
      kiln_value options[] = {TEXT("grid"), INTEGER(1), TEXT("block"), INTEGER(2),
                              TEXT("stream"), POINTER(stream)};
      kiln_value arguments[] = {{.type = KILN_TABLE, .size = 3, .items = options}, POINTER(x), INTEGER(n)};
      kiln_error *error = NULL;
      kiln_wait(kiln_call(kernels, "add:launch", arguments, 3), KILN_FOREVER, &error);
      if (error) fputs(error->message, stderr);
      assert(!error);
    }]]
  for _ in ("compiled cached"):gmatch "%S+" do
    gpu.assert_computed("11 12", process.run { host, ADD })
  end
end)

case(with_triton, "a package's CUDA and Triton images run", function()
  local cuda = { backend = "cuda", source = ADD, functions = { add = SIGNATURE } }
  cuda.arch, cuda.launch = device.arch, { block = 2 }
  local triton = { backend = "triton", source = TRITON_ADD, kernel = "add", arch = device.arch }
  triton.signature = { x = "*i32", n = "i32" }
  kiln.build("package", { name = "demo", kernels = { cuda = cuda, triton = triton } }):save "out"
  local text = [[
    #include "out/demo.h"
    static void add(CUdeviceptr x, int n, CUstream stream, char **words) {
      assert(!demo_open(NULL));
      const kiln_package_image *image = demo_image(words[1], NULL, words[2]);
      CUmodule module;
      CUfunction function;
      CUdeviceptr no_scratch = 0;
      void *arguments[] = {&x, &n, &no_scratch, &no_scratch};
      assert(image && !cuModuleLoadData(&module, image->data));
      assert(!cuModuleGetFunction(&function, module, image->symbol));
      assert(!cuLaunchKernel(function, 1, 1, 1, image->block[0], image->block[1], image->block[2],
                             image->shared, stream, arguments, NULL));
    }]]
  local host = build_host(text, "-Lout", "-ldemo", "-Wl,-rpath," .. box:path "out")
  for _, kernel in ipairs { "cuda", "triton" } do
    gpu.assert_computed("11 12", process.run { host, kernel, "sm_" .. capability() })
  end
end)

case(with_triton, "a bundle serves CUDA and Triton with no toolchain", function()
  local script = [[
    local x = kiln.device.open("cuda"):buffer("int", { 1, 2 })
    local kernels = kiln.load("cuda", { source = %q, functions = { add = %q } })
    kernels.add:launch { grid = 1, block = 2, x, 10 }
    local add = kiln.jit { backend = "triton", name = "add", parameters = { "x", "n" }, source = %q }
    add[1](x, 100)
    print(x:read()[1])]]
  gpu.assert_computed("112", bundles.round_trip(box, script:format(ADD, SIGNATURE, TRITON_ADD)))
end)

case(it, "a bundle serves a tuned kernel", function()
  gpu.skip_on_mock(pending)
  local script = [[
    local x = kiln.device.open("cuda"):buffer("int", 64):write(ffi.new("int[64]", 1))
    local add = kiln.jit { backend = "cuda", name = "add", block = "BLOCK",
      parameters = { "x", { "BLOCK", constant = true } },
      source = "x[program_id(0) * BLOCK + thread_id(0)] += 10;" }
    local tuned = add:tune { space = { BLOCK = { 16, 64 } } }
    tuned[function(a) return 64 / a.BLOCK end](x)
    print(x:read()[63])]]
  assert.equal("11", bundles.round_trip(box, script))
end)

case(with_triton, "the examples run", function()
  local function run(name)
    return process.run { disk.kiln, "run", ("%s/examples/%s.lua"):format(disk.root, name) }
  end
  gpu.assert_computed("3, 6, ... 3000", run("saxpy"):match "^cuda on .*: (.*) %(")
  local rows, place = run("triton_softmax"):match "^(.*)\non (.*) %("
  gpu.assert_computed("0.090 0.245 0.665\n0.333 0.333 0.333", rows)
  assert.equal(device.name, place)
end)
