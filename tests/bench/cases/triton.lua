local bench = require "bench.bench"
local disk = require "support.disk"
local gpu = require "support.gpu"
local json = require "dkjson"
local kiln = require "kiln"
local process = require "support.process"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local COUNT, ON_GPU, ON_STAND_IN = 50, 1e5, 1e7 -- kernels, and launches
local SOURCE = [[
import triton
import triton.language as tl

@triton.jit
def fill(x, n):
    tl.store(x + tl.arange(0, 32), n)

@triton.jit
def add(x, y, n, SEED: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at, at < n) + tl.load(y + at, at < n) * SEED, at < n)

@triton.jit
def softmax(x, y, n, SEED: tl.constexpr):
    at, start = tl.arange(0, 1024), tl.program_id(0) * n
    values = tl.load(x + start + at, at < n, -float("inf")) * SEED
    powers = tl.exp(values - tl.max(values))
    tl.store(y + start + at, powers / tl.sum(powers), at < n)

@triton.jit
def matmul(x, y, n, SEED: tl.constexpr):
    span = tl.arange(0, 64)
    i, j = tl.program_id(0) * 64 + span[:, None], tl.program_id(1) * 64 + span[None, :]
    total = tl.zeros([64, 64], tl.float32)
    for k in range(0, n, 64):
        left = tl.load(x + i * n + k + span[None, :])
        total = tl.dot(left, tl.load(x + (k + span[:, None]) * n + j), total)
    tl.store(y + i * n + j, total * SEED)
]]
local MIX = { "add", "softmax", "add", "softmax", "matmul" }

--- Writes the module, and a list of kernels that both sides read. The first is for warming up.
local function write_kernels()
  local list = {}
  for i = 1, COUNT + 1 do
    local kernel = MIX[i % #MIX + 1]
    local pointer = kernel == "matmul" and "*fp16:16" or "*fp32:16"
    list[i] = ("%s %s %d\n"):format(kernel, pointer, i + 1)
  end
  disk.write(bench.folder .. "/kernels/list", table.concat(list))
  disk.write(bench.folder .. "/kernels/kernels.py", SOURCE)
  return bench.folder .. "/kernels"
end

local function with_kiln(program, cache, arguments, env)
  env = env or {}
  env.KILN_PYTHON = toolchains.python "triton"
  return json.decode(bench.start(program, cache, arguments, env):output(1200))
end

--- Like kiln, it leaves out line information.
local function with_triton(cache, ...)
  local argv = { toolchains.python "triton", "-B", bench.here .. "/programs/triton_peer.py", ... }
  local env = { TRITON_CACHE_DIR = cache, TRITON_DISABLE_LINE_INFO = "1" }
  return tonumber(process.run(argv, { env = env, seconds = 1200 }))
end

local function compare_builds(folder)
  local ours, theirs
  local function build(state, compiles)
    local report = with_kiln("triton_batch", ours, { state, folder })
    assert(report.compiles == compiles and report.has_children == (compiles > 0))
    return report.seconds
  end
  local cold, serial = bench.medians(3, function()
    ours = bench.new_cache()
    return build("cold", COUNT + 1)
  end, function()
    theirs = bench.new_cache()
    return with_triton(theirs, "cold", folder)
  end)
  bench.time("cold: kiln", cold)
  bench.time("cold: Triton, one at a time", serial)
  bench.figure("cold: kiln / (Triton / cores)", cold / (serial / kiln.config.jobs), "<= 1.4")

  local cached, peer = bench.medians(7, function()
    return build("cached", 0)
  end, function()
    return with_triton(theirs, "cached", folder)
  end)
  bench.time("cached: kiln, which starts no process", cached)
  bench.time("cached: Triton", peer)
  bench.figure("cached: Triton / kiln", peer / cached, ">= 20")
end

--- The medians of a launch from C, of a loaded kernel, and through kiln.jit.
local function measure_launches(folder, launches, env)
  local cache, last = bench.new_cache(), {}
  return bench.medians(5, function()
    last = with_kiln("triton_launch", cache, { folder, launches }, env)
    return last.raw
  end, function()
    return last.loaded
  end, function()
    return last.jit
  end)
end

local function launch_on_gpu(folder)
  local raw, loaded, jitted = measure_launches(folder, ON_GPU)
  bench.time("cuLaunchKernel from C", raw)
  bench.time("kiln, a launch", loaded)
  bench.figure("kiln / C", loaded / raw, "<= 1.2")
  bench.time("kiln.jit, a launch", jitted)
  bench.figure("kiln.jit / C", jitted / raw, "<= 1.2")
  if gpu.is_mock then return print "  Triton's launch is skipped: it needs PyTorch with a GPU" end
  bench.time("Triton, a launch", with_triton(bench.new_cache(), "launch", folder, ON_GPU))
end

local function launch_on_stand_in(folder)
  print "  there is no GPU: these are kiln's own costs, over a driver that does nothing"
  local driver = stand_in.build("cuda", bench.folder .. "/driver.so", "-O2", "-DGPU_QUIET")
  local raw, loaded, jitted = measure_launches(folder, ON_STAND_IN, { KILN_CUDA_DRIVER = driver })
  bench.time("a launch", loaded - raw)
  bench.time("a launch through kiln.jit", jitted - raw)
end

local function run()
  if not toolchains.python "triton" then
    return print "  skipped: needs Triton (./dev setup all)"
  end
  local folder = write_kernels()
  compare_builds(folder)
  if bench.has_gpu() then return launch_on_gpu(folder) end
  if stand_in.include_folder "cuda" then launch_on_stand_in(folder) end
end

return { title = COUNT .. " Triton kernels, cold and cached, and a launch", run = run, gpu = true }
