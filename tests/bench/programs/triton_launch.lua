-- triton_launch FOLDER LAUNCHES: the cost of a launch from C, of a loaded kernel and by kiln.jit.
local kiln = require "kiln"
local now = require "bench.programs.clock"

local file, launches = arg[1] .. "/kernels.py", tonumber(arg[2])
local floor = kiln.load("c", {
  file = arg[0]:gsub("lua$", "c"),
  functions = { launch_many = "int (void *, void *, void *, int)" },
})
local driver, device = kiln.library(kiln.config.cuda.driver), kiln.device.open "cuda"
local buffer, signature = device:buffer("float", 32), { x = "*fp32:16", n = "i32:16" }
local loaded =
  kiln.load("triton", { file = file, kernel = "fill", signature = signature, num_warps = 1 })
local fill = kiln.jit {
  backend = "triton",
  name = "fill",
  file = file,
  parameters = { "x", "n" },
  num_warps = 1,
}

local function per_launch(loop)
  loop(1000)
  device:sync()
  local start = now()
  loop(launches)
  device:sync()
  return (now() - start) / launches
end

print(require("dkjson").encode {
  raw = per_launch(function(count)
    local launch = kiln.address(driver, "cuLaunchKernel")
    assert(floor.launch_many(launch, loaded:handle(), buffer.handle, count) == 0)
  end),
  loaded = per_launch(function(count)
    for i = 1, count do
      loaded:launch({ grid = 1 }, buffer, 16 * i)
    end
  end),
  jit = per_launch(function(count)
    for i = 1, count do
      fill[1](buffer, 16 * i)
    end
  end),
})
