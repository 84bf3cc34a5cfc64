-- Builds and controls the stand-in for a GPU's driver: see gpu_driver.h.
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local process = require "support.process"

ffi.cdef [[
extern struct gpu_settings { int devices, version, capturing, sizes[32]; } gpu_settings;
const char *gpu_calls(void);
const char *gpu_breaches(void);
int gpu_begin_capture(unsigned long long context, const void *stream, int mode);
int gpu_end_capture(void);
void gpu_on_thread(void *(*action)(void *));
void *gpu_new_context(int device);
int cuCtxDestroy_v2(void *context);
extern int gpu_fault, gpu_refuses_ptx;
int cuDevicePrimaryCtxReset_v2(int device);
int cuCtxGetCurrent(void **context);
int hipGetLastError(void);
int hipSetDevice(int device);
int hipGetDevice(int *device);
]]

local M = {}

local SOURCES = { cuda = "gpu_cuda.c", rocm = "gpu_hip.c" }
local HEADERS = { cuda = "cuda.h", rocm = "hip/hip_runtime_api.h", opencl = "CL/cl.h" }

--- The folder that holds a vendor's header, if it is installed.
function M.include_folder(kind)
  local found, toolkit = pcall(require("kiln.plugins.cuda.toolkit").find)
  for _, home in ipairs {
    found and toolkit.home or "/usr",
    os.getenv "ROCM_PATH" or "/opt/rocm",
    "/usr",
  } do
    if disk.exists(home .. "/include/" .. HEADERS[kind]) then return home .. "/include" end
  end
end

--- Builds it at `path`, with any further flags.
function M.build(kind, path, ...)
  local here = disk.root .. "/tests/support/"
  local sources = { here .. "gpu_driver.c", here .. SOURCES[kind], "-o", path, ... }
  local folder = "-I" .. M.include_folder(kind)
  process.run {
    "gcc",
    "-D_GNU_SOURCE",
    "-shared",
    "-fPIC",
    "-Wl,-Bsymbolic",
    folder,
    unpack(sources),
  }
  return path
end

local StandIn = {}
StandIn.__index = StandIn

local images, kept = {}, {}

--- Makes a new copy, with a state of its own, the driver for the rest of a test.
function M.install(box, kind)
  images[kind] = images[kind] or disk.read(M.build(kind, box:path "built.so"))
  local path = box:write("driver.so", images[kind])
  box:setenv(("KILN_%s_DRIVER"):format(kind:upper()), path)
  assert(kiln.config[kind].driver == path)
  local library = ffi.load(path)
  kept[#kept + 1] = library
  return setmetatable({ library = library, settings = library.gpu_settings }, StandIn)
end

--- The calls since it was last asked, or those of them that match a pattern.
function StandIn:calls(pattern)
  local lines = {}
  for line in ffi.string(self.library.gpu_calls()):gmatch "[^\n]+" do
    if line:find(pattern or "") then lines[#lines + 1] = line end
  end
  return lines
end

--- The rules that have been broken since it was last asked, one a line.
function StandIn:breaches()
  return ffi.string(self.library.gpu_breaches())
end

--- Runs a function on another thread. This one waits, so the Lua state has one user at a time.
function StandIn:on_thread(action)
  local ok, failure
  self.library.gpu_on_thread(function()
    ok, failure = pcall(action)
  end)
  assert(ok, failure)
end
jit.off(StandIn.on_thread) -- Compiled code may not be called back.

return M
