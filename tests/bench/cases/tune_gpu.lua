local bench = require "bench.bench"
local gpu = require "support.gpu"
local json = require "dkjson"
local toolchains = require "support.toolchains"

local function with_kiln(python, strategy)
  local arguments = { bench.here .. "/programs/tune_gpu_peer.py", strategy }
  local child = bench.start("tune_gpu", bench.new_cache(), arguments, { KILN_PYTHON = python })
  return json.decode(child:output(1200))
end

local function run()
  local python = toolchains.python "pypi-torch" or toolchains.python "triton"
  if not (python and bench.has_gpu()) then return print "  skipped: needs a GPU and Triton" end
  local exhaustive = with_kiln(python, "exhaustive")
  bench.time("kiln, exhaustive", exhaustive.seconds)
  bench.time("a call of its winner", exhaustive.call)
  local descent = with_kiln(python, "descent")
  bench.time("kiln, descent", descent.seconds)
  bench.time("a call of its winner", descent.call)
  if gpu.is_mock then return print "  triton.autotune is skipped: it needs PyTorch with a GPU" end
  local peer = bench.python(python, "tune_gpu_peer", { TRITON_CACHE_DIR = bench.new_cache() })
  bench.time("triton.autotune", peer.seconds)
  bench.time("a call of its winner", peer.call)
  bench.figure("triton.autotune / kiln", peer.seconds / exhaustive.seconds, ">= 3")
  bench.figure("triton.autotune / descent", peer.seconds / descent.seconds, ">= 3")
  bench.figure("descent's winner / Triton's", descent.call / peer.call, "<= 1.05")
end

return { title = "64 Triton kernels on a GPU, against triton.autotune", run = run, gpu = true }
