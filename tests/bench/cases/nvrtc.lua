local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local WARM_UPS = 2 -- A header is precompiled for the second source that has it.
local ROUNDS, ALONE, BATCH, CORES = 5, 9, 32, 2
local HEAVY_ROUNDS, HEAVY_ALONE = 3, 3

local SMALL = { source = "__global__ void add(float *x) { x[threadIdx.x] += NUMBER; }" }
local GELU = {
  source = [[
    extern "C" __global__ void gelu(float *y, const float *x, const float *bias, int width, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      float v = x[i] + bias[i % width] + NUMBER;
      y[i] = 0.5f * v * (1 + erff(v * 0.70710678f));
    }]],
  functions = { gelu = "void (float *, const float *, const float *, int, int)" },
}
local TEMPLATE = {
  source = [[
    template <class T, int N> __global__ void sum(const T *x, T *total, int n) {
      __shared__ T part[N / 32];
      T value = NUMBER;
      for (int i = blockIdx.x * N + threadIdx.x; i < n; i += gridDim.x * N) value += x[i];
      for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
      if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = value;
      __syncthreads();
      if (threadIdx.x < N / 32) atomicAdd(total, part[threadIdx.x]);
    }]],
  functions = { ["sum<float, 256>"] = "void (const float *, float *, int)" },
}
local HEAVY = {
  source = [[
    #include <cooperative_groups.h>
    __global__ void add(float *x) {
      x[cooperative_groups::this_thread_block().thread_rank()] += NUMBER;
    }]],
}

local function with_nvcc(request)
  local file = disk.write(bench.folder .. "/k.cu", (request.source:gsub("NUMBER", "1")))
  local start = process.now()
  process.run { toolchains.nvcc, "-std=c++20", "-arch=sm_90", "-cubin", file, "-o", file .. "bin" }
  return process.now() - start
end

--- Builds the peer, which finds NVRTC's builtins beside NVRTC, and returns its path.
local function build_peer()
  local toolkit = process.run({ "realpath", toolchains.nvcc }):match "^(.*)/bin/nvcc"
  local found = process.run { "find", toolkit .. "/", "-name", "libnvrtc.so.*" }
  local library = assert(found:match "[^\n]+", "the toolkit has no NVRTC")
  local peer = bench.folder .. "/nvrtc_peer"
  local source = bench.here .. "/programs/nvrtc_peer.c"
  local rpath = "-Wl,--disable-new-dtags,-rpath," .. library:match "^(.*)/"
  process.run {
    "gcc",
    "-O2",
    "-D_GNU_SOURCE",
    "-pthread",
    source,
    library,
    rpath,
    "-o",
    peer,
  }
  return peer
end

--- Gives the peer the text, the name and the options that kiln's plan has for NVRTC.
local function peer_arguments(request)
  local plan = kiln.plan("cuda", request)
  local step = plan.steps[1]
  local before, after = plan.files[step[2]]:match "^(.-)NUMBER(.*)$"
  local name, options = "", {}
  for _, word in ipairs { unpack(step, 4) } do
    if word:find "^%-%-name=" then
      name = word:match "=(.*)"
    elseif not word:find "^%-%-depfile=" then
      table.insert(options, word)
    end
  end
  return { before, after, name, unpack(options) }
end

--- Gives the functions that measure the seconds for each kernel, with kiln and in the host.
local function measurements(peer, request, mode, count)
  request.arch = "sm_90"
  local words = peer_arguments(request)
  local function with_kiln()
    local arguments = { json.encode(request), WARM_UPS, count, mode }
    local program = bench.start("nvrtc", bench.new_cache(), arguments, { KILN_JOBS = CORES })
    return json.decode(program:output(1200)).seconds
  end
  local function in_host(threads)
    local argv = { peer, WARM_UPS, count, threads or 1, unpack(words) }
    return json.decode(process.run(argv, { seconds = 1200 }))[mode]
  end
  return with_kiln, in_host
end

local function compare_alone(label, goal, rounds, with_kiln, in_host)
  local ours, theirs, ratio = bench.paired(rounds, with_kiln, in_host)
  bench.time(label .. ": kiln", ours)
  bench.time(label .. ": NVRTC in the host", theirs)
  bench.figure(label .. ": kiln / NVRTC in the host", ratio, goal)
end

local function compare_batch(label, with_kiln, in_host)
  local theirs, ours, ratio = bench.paired(ROUNDS, in_host, with_kiln)
  bench.time(label .. ", each of a batch: kiln", ours)
  bench.time(label .. ", each of a batch: in the host", theirs)
  bench.time(label .. ", each of a batch: on two threads", in_host(CORES))
  bench.figure(label .. ", a batch: in the host / kiln", ratio, ">= 1.7")
end

local function run()
  if not toolchains.nvcc then return print "  skipped: needs the CUDA toolkit (./dev setup all)" end
  local peer = build_peer()
  for _, kernel in ipairs { { "small", SMALL }, { "gelu", GELU }, { "template", TEMPLATE } } do
    local label, request = unpack(kernel)
    compare_alone(label, "<= 1.15", ROUNDS, measurements(peer, request, "alone", ALONE))
    compare_batch(label, measurements(peer, request, "batch", BATCH))
  end
  bench.time("small: nvcc -cubin", with_nvcc(SMALL))
  compare_alone("heavy header", nil, HEAVY_ROUNDS, measurements(peer, HEAVY, "alone", HEAVY_ALONE))
  bench.time("heavy header: nvcc -cubin", with_nvcc(HEAVY))
end

return { title = "a cold CUDA kernel through the warm worker", gpu = true, run = run }
