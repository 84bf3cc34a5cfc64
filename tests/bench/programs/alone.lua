-- alone COUNT [BACKEND COMPILER]: has kiln make COUNT new things, one at a time, and after each
-- runs the same program bare. The things are small kernels with loops, or with no backend the
-- outputs of plans whose one step is `true`. Prints the total and median seconds of each side.
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local now = require "bench.programs.clock"

ffi.cdef [[
  extern char **environ;
  int posix_spawnp(int *pid, const char *file, void *, void *, const char **argv, char **env);
  int waitpid(int pid, int *status, int options);
]]

local count, backend, compiler = tonumber(arg[1]), arg[2], arg[3]

local KERNELS = {
  [[void f(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] += %d * x[i];
  }]],
  [[double f(const double *x, const double *y, int n) {
    double sum = %d;
    for (int i = 0; i < n; i++) sum += x[i] * y[i];
    return sum;
  }]],
  [[void f(int *counts, const unsigned char *bytes, int n) {
    for (int i = 0; i < n; i++) counts[bytes[i] %% (2 + %d)]++;
  }]],
  [[float expf(float);
  void f(float *x, int n) {
    for (int i = 0; i < n; i++) x[i] = %d / (1 + expf(-x[i]));
  }]],
}

local function spawn(words)
  local argv = ffi.new("const char *[?]", #words + 1, words)
  argv[#words] = nil
  local pid, status = ffi.new "int[1]", ffi.new "int[1]"
  assert(ffi.C.posix_spawnp(pid, words[1], nil, nil, argv, ffi.C.environ) == 0)
  assert(ffi.C.waitpid(pid[0], status, 0) == pid[0] and status[0] == 0)
end

local function seconds_of(action, ...)
  local start = now()
  action(...)
  return now() - start
end

local function do_nothing(i)
  local plan = { files = { out = tostring(i) }, steps = { { "true" } }, outputs = { "out" } }
  return seconds_of(kiln.build, "command", plan), seconds_of(spawn, { "true" })
end

local function compile(i)
  local source = KERNELS[i % #KERNELS + 1]:format(i)
  if backend == "cpp" then source = 'extern "C" {' .. source .. "}" end
  local file = disk.write(("%s.bare/kernel.%s"):format(kiln.config.cache_dir, backend), source)
  local bare = { compiler, "-O3", "-ffp-contract=off", "-march=native", "-fPIC", "-shared", file }
  table.move({ "-lm", "-o", file .. ".so" }, 1, 3, #bare + 1, bare)
  if backend == "cpp" then table.insert(bare, "-std=c++20") end
  local request = { source = source, compiler = compiler }
  return seconds_of(kiln.build, backend, request), seconds_of(spawn, bare)
end

local function summary(list)
  local total = 0
  for _, seconds in ipairs(list) do
    total = total + seconds
  end
  table.sort(list)
  return { total = total, median = list[math.ceil(#list / 2)] }
end

local measure = backend and compile or do_nothing
local by_kiln, bare = {}, {}
for i = 1, count do
  by_kiln[i], bare[i] = measure(i)
end
print(require("dkjson").encode { kiln = summary(by_kiln), bare = summary(bare) })
