local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"
local toolchains = require "support.toolchains"

local WARM_UPS, ROUNDS = 2, 5 -- A header is precompiled for the second source that has it.
local SMALL = "__global__ void add(float *x) { x[threadIdx.x] += %d; }"
local HEAVY = [[
#include <cooperative_groups.h>
__global__ void add(float *x) { x[cooperative_groups::this_thread_block().thread_rank()] += %d; }]]

local function with_nvcc(template)
  local file = disk.write(bench.folder .. "/k.cu", template:format(1))
  local start = process.now()
  process.run { toolchains.nvcc, "-std=c++20", "-arch=sm_90", "-cubin", file, "-o", file .. "bin" }
  return process.now() - start
end

local function in_host(template)
  local toolkit = process.run({ "realpath", toolchains.nvcc }):match "^(.*)/bin/nvcc"
  local found = process.run { "find", toolkit .. "/", "-name", "libnvrtc.so.*" }
  local library = assert(found:match "[^\n]+", "the toolkit has no NVRTC")
  local arguments = { toolkit, template, WARM_UPS, ROUNDS, library }
  local env = { LD_LIBRARY_PATH = library:match "^(.*)/" } -- NVRTC loads its builtins by name.
  return json.decode(bench.start("nvrtc_peer", bench.new_cache(), arguments, env):output(1200))
end

local function compare(label, template)
  local kiln, nvrtc, nvcc = bench.medians(3, function()
    return bench.run("nvrtc", bench.new_cache(), template, WARM_UPS, ROUNDS).seconds
  end, function()
    return in_host(template).seconds
  end, function()
    return with_nvcc(template)
  end)
  bench.time(label .. ": kiln", kiln)
  bench.time(label .. ": NVRTC in the host", nvrtc)
  bench.time(label .. ": nvcc -cubin", nvcc)
  bench.figure(label .. ": kiln / NVRTC in the host", kiln / nvrtc)
end

local function run()
  if not toolchains.nvcc then return print "  skipped: needs the CUDA toolkit (./dev setup all)" end
  compare("small", SMALL)
  compare("heavy header", HEAVY)
end

return { title = "a cold CUDA kernel through the warm worker", run = run }
