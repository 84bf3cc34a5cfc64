-- Runs each line of the guide's table of build systems. The host builds something from an empty
-- folder twice: the first time fills the cache, the second only hits, and both results work.
local disk = require "support.disk"
local manual = require "support.manual"
local process = require "support.process"
local store = require "support.store"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local GUIDE = manual.read "docs/guides/kiln-cc.md"

--- Returns the guide's shell text for a host, after the text that makes the links.
local function line_for(host)
  local links = assert(GUIDE:match "```sh\n(mkdir %-p ~/kiln%-links\n.-)```")
  local row = "\n| " .. host:gsub("%p", "%%%0") .. " | `(.-)` |"
  return links .. assert(GUIDE:match(row), "the guide has no line for " .. host)
end

---@class tests.HostBuild
---@field script string shell text that builds something and runs it, which prints 42
---@field commands integer the least number of compiles and links that the script makes
---@field prepare? string shell text for a stage before that, whose commands need not hit
---@field misses? integer how many of the script's commands have a random path in them

--- Builds twice under a host's line, each time in an empty folder, which is also its home.
---@param host string as the guide names it
---@param build tests.HostBuild
local function check(host, build)
  local folder = box:path "build"
  local interpreter = toolchains.python "build-hosts"
  local bin = interpreter and interpreter:match "^(.*)/" .. ":" or ""
  local env = { HOME = folder, PATH = ("%s/bin:%s%s"):format(disk.tree, bin, os.getenv "PATH") }
  env.TMPDIR = folder .. "/tmp"
  local function run(text)
    local argv = { "bash", "-ec", ("rm -rf ~/kiln-links\n%s\n%s"):format(line_for(host), text) }
    return process.run(argv, { cwd = folder, env = env, seconds = 600 })
  end
  local function count()
    disk.remove(folder)
    disk.make_folder(env.TMPDIR)
    if build.prepare then run(build.prepare) end
    store.report("stats", "--zero")
    assert.equal("42", run(build.script):match "[^\n]*$")
    return store.report "stats"
  end
  local cold, warm = count(), count()
  assert.same({}, warm.reasons)
  assert.equal(build.misses or 0, warm.misses)
  assert.equal(cold.hits + cold.misses, warm.hits + warm.misses)
  assert.is_true(warm.hits >= build.commands, warm.hits)
end

--- Returns the shell text that runs a Python program.
local function python(text)
  return "python -B " .. box:write("program.py", text)
end

before_each(function()
  box:setenv "XDG_CACHE_HOME"
  box:setenv("KILN_PRECOMPILE_AFTER", "inf") -- A header's build would outlast the test.
  box:write("half.c", "int half(void) { return 21; }\n")
  box:write(
    "main.cpp",
    '#include <cstdio>\nextern "C" int half();\nint main() { std::printf("%d", 2 * half()); }\n'
  )
end)

describe("the guide's line", function()
  it("serves CMake", function()
    local text = "cmake_minimum_required(VERSION 3.21)\nproject(demo C CXX)\n"
    box:write("CMakeLists.txt", text .. "add_executable(main main.cpp half.c)\n")
    check("CMake", { prepare = "cmake ..", script = "cmake --build . && ./main", commands = 3 })
  end)

  it("serves make", function()
    box:write("Makefile", "VPATH = ..\nmain: main.o half.o\n\t$(CXX) $^ -o $@\n")
    check("make, configure", { script = "make -j2 -f ../Makefile && ./main", commands = 3 })
  end)

  needing "build-hosts"("serves Meson", function()
    box:write(
      "meson.build",
      "project('demo', 'c', 'cpp')\nexecutable('main', 'main.cpp', 'half.c')"
    )
    check(
      "Meson",
      { prepare = "meson setup out ..", script = "ninja -C out && out/main", commands = 3 }
    )
  end)

  needing "build-hosts"("serves cpp_extension", function()
    local script = python [[
import torch
from torch.utils.cpp_extension import load_inline

source = """#include <torch/library.h>
TORCH_LIBRARY(demo, library) { library.def("twice", [](int64_t n) { return 2 * n; }); }"""
load_inline("demo", source, is_python_module=False, no_implicit_headers=True)
print(torch.ops.demo.twice(21))
]]
    check("`torch.utils.cpp_extension`", { script = script, commands = 2 })
  end)

  needing "build-hosts"("serves AOTInductor", function()
    box:setenv "TORCHINDUCTOR_CACHE_DIR"
    local script = python [[
import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package

class Twice(torch.nn.Module):
    def forward(self, x):
        return (2 * x).sum()

x = torch.ones(21)
package = aoti_compile_and_package(torch.export.export(Twice(), (x,)), package_path="twice.pt2")
print(int(aoti_load_package(package)(x)))
]]
    -- It preprocesses each of its two precompiled headers in a temporary folder.
    check("AOTInductor, `torch.compile`", { script = script, commands = 6, misses = 2 })
  end)

  needing "build-hosts"("serves tvm-ffi", function()
    local script = python [[
from tvm_ffi.cpp import load_inline

source = "int twice(int n) { return 2 * n; }"
print(load_inline("demo", cpp_sources=source, functions=["twice"]).twice(21))
]]
    check("tvm-ffi", { script = script, commands = 2 })
  end)

  needing "flashinfer"("serves FlashInfer", function()
    box:setenv("PYTHONPATH", toolchains.flashinfer)
    box:setenv("FLASHINFER_CUDA_ARCH_LIST", "8.0")
    box:write("kernel.cu", "__global__ void fill(int *x) { *x = 1; }\nint half() { return 21; }\n")
    box:write(
      "binding.cc",
      [[
#include <tvm/ffi/function.h>
int half();
int answer() { return 2 * half(); }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(answer, answer);
]]
    )
    local script = python [[
from pathlib import Path
from flashinfer.jit import gen_jit_spec

sources = [Path("../kernel.cu").resolve(), Path("../binding.cc").resolve()]
print(gen_jit_spec("demo", sources).build_and_load().answer())
]]
    check("FlashInfer", { script = script, commands = 3 })
  end)
end)
