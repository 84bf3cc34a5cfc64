-- The choice between a run-time compiler and the vendor's driver, with the real compilers. Only the
-- run-time compilers' artifacts lack the kernel `by_driver`.
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local WITNESS = [[
#if !defined __CUDACC_RTC__ && !defined __HIPCC_RTC__
extern "C" __global__ void by_driver() {}
#endif
]] .. gpu.KERNEL
local HOST_CODE = "void launch() { scale<<<1, 1>>>(0, 1); }\n"

local function is_by_driver(artifact)
  return gpu.holds(artifact, "by_driver")
end

for backend, too_old in pairs { cuda = "int concept;", rocm = "void f() { register int n; }" } do
  describe(backend, function()
    local it, build = needing(backend), gpu.builder(backend)

    it("decides nothing from a source's words", function()
      local words = "// k<<<1, 1>>>()\n#if 0\n#include <vector>\n#endif\n"
      assert.is_false(is_by_driver(build { source = WITNESS .. words }))
    end)

    it("turns to the driver when a header needs it, and back after an edit", function()
      local request = { source = WITNESS .. "#include <a.h>\n", include_dirs = { "." } }
      box:write("a.h", HOST_CODE)
      assert.is_true(is_by_driver(build(request)))
      request.only_if_cached = true
      assert.is_true(is_by_driver(build(request)))
      request.only_if_cached = nil
      box:write("a.h", "")
      assert.is_false(is_by_driver(build(request)))
    end)

    it("turns to the driver for a kernel that only it sees", function()
      assert.is_true(
        is_by_driver(build { source = WITNESS, functions = { by_driver = "void (void)" } })
      )
    end)

    it("leaves to the driver a request whose `env` has flags for it", function()
      local name = backend == "cuda" and "NVCC_APPEND_FLAGS" or "HIPCC_COMPILE_FLAGS_APPEND"
      assert.is_true(gpu.holds(build { env = { [name] = "-Dscale=renamed" } }, "renamed"))
      box:setenv(name, "-DUNUSED")
      assert.is_false(is_by_driver(build { source = WITNESS, env = { [name] = false } }))
    end)

    it("builds what only the driver's own standard allows", function()
      assert.is_true(is_by_driver(build { source = WITNESS .. too_old }))
    end)
  end)
end

describe("cuda", function()
  local it, build = needing "cuda", gpu.builder "cuda"

  it("reports a real error once, in nvcc's words and under the default standard", function()
    local source = "#ifdef __CUDACC_RTC__\n#error by NVRTC\n#elif __cplusplus > 201703\n"
      .. "#error by nvcc\n#else\n#error by C++17\n#endif\n"
    local failure = box.failure(build, { source = source })
    assert.matches("nvcc exited with", failure.message)
    assert.equal(1, select(2, failure.message:gsub("error: #error by nvcc", "")))
    assert.not_matches("by NVRTC", failure.message)
    assert.not_matches("by C%+%+17", failure.message)
  end)

  it("gives nvcc the flags that only it takes, from the environment too", function()
    assert.is_true(is_by_driver(build { source = WITNESS, flags = { "-Xcompiler", "-Wall" } }))
    box:setenv("NVCC_APPEND_FLAGS", "-Dscale=renamed")
    assert.is_true(gpu.holds(build {}, "renamed"))
  end)

  it("does not take a result of defaults = false for one that C++20 rejected", function()
    local source = "#if __cplusplus > 201703\n" .. WITNESS .. "#endif\n"
    build { source = source, compiler = "nvcc", defaults = false }
    local request = { source = source, compiler = "nvcc", only_if_cached = true }
    assert.equal("miss", box.failure(build, request).kind)
  end)

  it("takes NVRTC's builtins from beside it, and not from the loader's folders", function()
    local home = process.run({ "realpath", kiln.which "nvcc" }):match "^(.*)/bin/nvcc"
    local name = process.run({ "find", home .. "/", "-name", "libnvrtc-builtins.so.*.*" })
    box:write("decoys/" .. name:match "([^/\n]+%.so%.%d+%.%d+)%f[\n%z]", "not a library")
    box:setenv("LD_LIBRARY_PATH", box:path "decoys")
    assert.is_false(is_by_driver(build { source = WITNESS }))
  end)

  it("works with a toolkit that has only one of the compilers", function()
    local home = process.run({ "realpath", kiln.which "nvcc" }):match "^(.*)/bin/nvcc"
    process.run { "mkdir", "nvcc", "nvrtc" }
    process.run { "ln", "-s", home .. "/bin", home .. "/include", "nvcc" }
    process.run { "sh", "-c", 'ln -s "$0"/lib* "$0"/include nvrtc', home }
    box:setenv("CUDA_HOME", box:path "nvcc")
    assert.is_true(is_by_driver(build { source = WITNESS }))
    box:setenv("CUDA_HOME", box:path "nvrtc")
    assert.is_false(is_by_driver(build { source = WITNESS }))
    assert.matches("JIT mode", box.failure(build, { source = WITNESS .. HOST_CODE }).log)
  end)
end)
