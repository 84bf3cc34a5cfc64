local bench = require "bench.bench"
local disk = require "support.disk"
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

local function compare(label, template)
  local kiln, nvcc = bench.medians(3, function()
    return bench.run("nvrtc", bench.new_cache(), template, WARM_UPS, ROUNDS).seconds
  end, function()
    return with_nvcc(template)
  end)
  bench.time(label .. ": kiln", kiln)
  bench.time(label .. ": nvcc -cubin", nvcc)
  bench.figure(label .. ": nvcc / kiln", nvcc / kiln, ">= 5")
end

local function run()
  if not toolchains.nvcc then return print "  skipped: needs the CUDA toolkit (./dev setup all)" end
  compare("small", SMALL)
  compare("heavy header", HEAVY)
end

return { title = "a cold CUDA kernel through the warm worker", run = run }
