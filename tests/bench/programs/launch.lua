-- The cost of a launch and of a cached load, through kiln and from C.   LAUNCHES
local kiln = require "kiln"
local now = require "bench.programs.clock"

local LAUNCHES, LOADS = tonumber((...)), 50
local SOURCE = 'extern "C" __global__ void fill(float *x, int n) { x[threadIdx.x] = n + %d; }'

local function request(variant)
  return { source = SOURCE:format(variant), functions = { fill = "void (float *, int)" } }
end

local floor = kiln.load("c", {
  file = arg[0]:gsub("lua$", "c"),
  functions = {
    launch_many = "int (void *, void *, void *, int)",
    load_once = "int (void *, void *, const char *)",
  },
})
local driver, device = kiln.library(kiln.config.cuda.driver), kiln.device.open "cuda"
local fill, buffer = kiln.load("cuda", request(0)).fill, device:buffer("float", 32)

local function per_launch(loop)
  loop(1000)
  device:sync()
  local start = now()
  loop(LAUNCHES)
  device:sync()
  return (now() - start) / LAUNCHES
end

local function launch_raw(count)
  local launch = kiln.address(driver, "cuLaunchKernel")
  assert(floor.launch_many(launch, fill:handle(), buffer.handle, count) == 0)
end

local function launch_kiln(count)
  for i = 1, count do
    fill:launch({ grid = 1, block = 32 }, buffer, i)
  end
end

--- Both go on to find the function, since a driver may put off loading until then.
local function per_load()
  local load, find =
    kiln.address(driver, "cuModuleLoadData"), kiln.address(driver, "cuModuleGetFunction")
  local raw, cached, kept = 0, 0, {}
  for i = 1, LOADS do
    local file = assert(io.open(kiln.build("cuda", request(i)):path(), "rb"))
    local image = file:read "*a"
    file:close()
    local start = now()
    assert(floor.load_once(load, find, image) == 0)
    local middle = now()
    kept[i] = kiln.load("cuda", request(i)).fill
    kept[i]:handle()
    raw, cached = raw + middle - start, cached + now() - middle
  end
  return raw / LOADS, cached / LOADS
end

local figures = { raw = per_launch(launch_raw), kiln = per_launch(launch_kiln) }
figures.raw_load, figures.load = per_load()
print(require("dkjson").encode(figures))
