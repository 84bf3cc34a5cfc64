-- nvrtc_peer TOOLKIT TEMPLATE WARM-UPS ROUNDS LIBRARY: the same as nvrtc.lua, with NVRTC in this
-- process, as CuPy has it.
local ffi = require "ffi"
local now = require "bench.programs.clock"

ffi.cdef [[
int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *);
int nvrtcCompileProgram(void *, int, const char **);
int nvrtcGetCUBINSize(void *, size_t *);
int nvrtcGetCUBIN(void *, char *);
int nvrtcDestroyProgram(void **);
]]

local toolkit, template, warm_ups, rounds = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4])
local nvrtc = ffi.load(arg[5])
local options = {
  "-std=c++20",
  "-arch=sm_90",
  "--no-cache",
  "-I" .. toolkit .. "/include",
  "-I" .. toolkit .. "/include/cccl",
}

local function compile(source)
  local program, size = ffi.new "void *[1]", ffi.new "size_t[1]"
  local words = ffi.new("const char *[?]", #options, options)
  assert(nvrtc.nvrtcCreateProgram(program, source, "kernel.cu", 0, nil, nil) == 0)
  assert(nvrtc.nvrtcCompileProgram(program[0], #options, words) == 0)
  assert(nvrtc.nvrtcGetCUBINSize(program[0], size) == 0)
  assert(nvrtc.nvrtcGetCUBIN(program[0], ffi.new("char[?]", size[0])) == 0)
  nvrtc.nvrtcDestroyProgram(program)
end

local times = {}
for i = 1, warm_ups + rounds do
  local start = now()
  compile(template:format(i))
  if i > warm_ups then times[#times + 1] = now() - start end
end
table.sort(times)
print(require("dkjson").encode { seconds = times[math.ceil(rounds / 2)] })
