-- These tests check what the rocm backend builds, with the real hipRTC and hipcc.
local gpu = require "support.gpu"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)
local it = require("support.toolchains").needing(it, pending) "rocm"
local build = gpu.builder "rocm"

for _, compiler in ipairs { "hiprtc", "hipcc" } do
  describe(compiler, function()
    local make = gpu.builder("rocm", compiler)

    it("makes a code object for each arch", function()
      for _, arch in ipairs { "gfx90a", "gfx1030" } do
        local artifact = make { arch = arch }
        assert.same({ arch }, gpu.code_objects(artifact))
        assert.is_true(gpu.holds(artifact, "_Z5scalePff.kd"))
      end
      assert.is_false(gpu.holds(make {}, ".debug_line"))
    end)

    it("takes debug and fast_math", function()
      local source = "#ifndef __FAST_MATH__\n#error exact\n#endif\n" .. gpu.KERNEL
      assert.is_true(
        gpu.holds(make { source = source, debug = true, fast_math = true }, ".debug_line")
      )
    end)
  end)
end

describe("rocm", function()
  it("bundles several archs", function()
    local artifact = build { arch = { "gfx90a", "gfx1030" } }
    assert.matches("^__CLANG_OFFLOAD_BUNDLE__", gpu.bytes(artifact))
    assert.same({ "gfx1030", "gfx90a" }, gpu.code_objects(artifact))
    assert.same({ arch = { "gfx90a", "gfx1030" }, output = "code" }, artifact:metadata())
  end)

  it("makes an object, and links it into an executable", function()
    local object = build { source = gpu.KERNEL .. "int part() { return 7; }", output = "object" }
    assert.same({ "gfx90a" }, gpu.code_objects(object))
    local source = 'int part(); int main() { printf("%d", part()); }'
    local program = build { source = source, objects = { object }, output = "executable" }
    assert.equal("7", process.run { program:path() })
  end)

  it("never falls to a default arch", function()
    box:setenv("KILN_ROCM_DRIVER", box:path "no-driver.so")
    for _, arch in ipairs { "nil", "{}", '"native"' } do
      local script = 'print(select(2, pcall(kiln.build, "rocm", { source = "", arch = %s })))'
      assert.matches("name the architecture", box:run(script:format(arch)))
    end
    assert.equal("usage", box.failure(build, { arch = "sm_90" }).kind)
    assert.matches("gfx1", box.failure(build, { arch = "gfx1", compiler = "hipcc" }).log)
  end)

  it("finds Composable Kernel's headers where it is told to", function()
    local script = [[print(pcall(function() return kiln.build("rocm", { arch = "gfx90a",
      composable_kernel = true, source = "#include <ck/ck.hpp>\n#include <ck/extra.hpp>" }).outcome end))]]
    box:setenv("KILN_ROCM_COMPOSABLE_KERNEL", box:path "ck")
    assert.matches("^false.*set KILN_ROCM_COMPOSABLE_KERNEL", box:run(script))
    box:write("ck/include/ck/ck.hpp", "")
    box:write("ck/library/include/ck/extra.hpp", "")
    assert.equal("true\tcompiled", box:run(script))
  end)

  it("says what to install", function()
    box:setenv("ROCM_PATH", box.folder)
    assert.matches("apt install hipcc", box.failure(build, {}).message)
    assert.matches("hipRTC is not found", box.failure(build, { compiler = "hiprtc" }).message)
  end)
end)
