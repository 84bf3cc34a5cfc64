-- Edited headers reach GPU code: through warm workers, precompiled headers and device passes.
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

-- The headers name the kernel, so that a binary shows which were read. One process does it all,
-- as the workers are its own.
local PRELUDE = [[
  local gpu = require "support.gpu"
  local JOIN = "#define JOIN_(a, b) a##b\n#define JOIN(a, b) JOIN_(a, b)\n"
  local function define(header, macro, value)
    local text = ("#warning read %s\n#define %s %s\n"):format(header, macro, value)
    disk.write("./" .. header, text)
  end
  local function check(backend, request, source, name, outcome)
    request.include_dirs = { "early", "late" }
    request.source = source .. JOIN .. 'extern "C" __global__ void JOIN(A, B)() {}'
    local artifact = gpu.builder(backend)(request)
    assert(gpu.holds(artifact, name), "no kernel " .. name)
    assert(artifact.outcome == (outcome or "compiled"), name .. " was " .. artifact.outcome)
    return artifact
  end
  disk.make_folder "early"
  define("late/a.h", "A", "first")
  define("late/b.h", "B", "_one")
]]

local THROUGH_PREFIX = [[
  local function ask(n, ...)
    return check("cuda", { defines = { UNUSED = 1 } }, ('#include <a.h>\n#include "b.h"\n// %d\n'):format(n), ...)
  end
  ask(1, "first_one")
  local log = ask(2, "first_one").log
  print(log:find "read late/a.h" and "parsed" or "precompiled")
  ask(2, "first_one", "cached")
  define("late/a.h", "A", "second")
  ask(2, "second_one")
  ask(3, "second_one")
  define("late/b.h", "B", "_two")
  ask(3, "second_two")
  define("early/a.h", "A", "shadow")
  ask(3, "shadow_two")
  ask(3, "shadow_two", "cached")]]

-- Only the pass for the first of two architectures reads b.h.
local THROUGH_DEVICE_PASS = [[
  local backend, condition, first, second = ...
  local source = "#include <a.h>\n#if " .. condition .. "\n#include <b.h>\n#else\n#define B _one\n#endif\n"
  local function ask(...)
    check(backend, { arch = { first, second }, output = "shared" }, source, ...)
  end
  ask "first_one"
  ask("first_one", "cached")
  define("late/b.h", "B", "_two")
  ask "first_two"]]

for label, watch in pairs { watched = 1, unwatched = 0 } do
  describe(label, function()
    local function run(script, ...)
      return box:run(PRELUDE .. script, { env = { KILN_WATCH = watch }, arguments = { ... } })
    end

    needing "cuda"("NVRTC sees edits inside its prefix and after it", function()
      assert.equal(watch == 1 and "precompiled" or "parsed", run(THROUGH_PREFIX))
    end)

    needing "cuda"("nvcc sees a header that only one device pass reads", function()
      run(THROUGH_DEVICE_PASS, "cuda", "__CUDA_ARCH__ == 800", "sm_80", "sm_90")
    end)

    needing "rocm"("hipcc sees a header that only one device pass reads", function()
      run(THROUGH_DEVICE_PASS, "rocm", "defined __gfx1030__", "gfx1030", "gfx90a")
    end)
  end)
end

needing "cuda"("a precompiled header changes neither the code nor its line numbers", function()
  local build = gpu.builder "cuda"
  box:write("a.h", gpu.KERNEL)
  local function request(n)
    local file = box:write("k.cu", ("// %d\n#include <a.h>\n\n#warning here\n"):format(n))
    return { file = file, include_dirs = { "." } }
  end
  local plain, quick = build(request(1)), build(request(2))
  assert.matches("k.cu(4)", quick.log, 1, true)
  assert.equal(kiln.hash(gpu.bytes(plain)), kiln.hash(gpu.bytes(quick)))
end)

needing "cuda"("a fork that has compiled other kernels makes what a new one would", function()
  local script = [[
    local gpu = require "support.gpu"
    local source = "namespace { __device__ float kept; }\n"
      .. "__global__ void k(float *x) { kept = *x = sinf(*x) / kept; }"
    local requests = { { fast_math = true }, { debug = true }, { flags = { "-Xptxas=-O0" } }, {} }
    for i = tonumber((...)), #requests do
      requests[i].source = source
      io.write(i == #requests and "last " or "", gpu.builder "cuda"(requests[i]).digest, "\n")
    end]]
  local function last_digest(first)
    local env = { KILN_CACHE_DIR = box:path("cache" .. first) }
    return assert(box:run(script, { arguments = { first }, env = env }):match "last (%x+)")
  end
  assert.equal(last_digest(4), last_digest(1))
end)

needing "cuda"("a precompiled header's templates see the overloads that follow it", function()
  local header = [[
    #warning parsed
    struct Tag {};
    template <class T> __device__ int pick(T) { return 1111; }
    template <class T> __device__ int forward(T tag) { return pick(tag); }
    __device__ inline int answer() { return forward(Tag{}); }]]
  local rest =
    "__device__ int pick(Tag) { return 2222; } __global__ void k(int *x) { *x = answer(); }"
  box:write("pick.h", header .. "\n")
  for n = 1, 2 do
    local source = ("#include <pick.h>\n%s // %d"):format(rest, n)
    local ptx = gpu.builder "cuda" { source = source, include_dirs = { "." }, output = "ptx" }
    assert.equal(n == 1, ptx.log:find "parsed" ~= nil)
    assert.matches("2222;", gpu.bytes(ptx))
  end
end)
