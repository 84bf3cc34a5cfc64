-- This test runs the sycl backend, with Intel's compiler and whatever device its runtime finds.
local disk = require "support.disk"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local it = toolchains.needing(it, pending) "sycl"

local SCRIPT = [=[
  local artifact = kiln.build("sycl", { functions = { square = "int (int)" }, source = [[
    #include <sycl/sycl.hpp>
    extern "C" int square(int n) {
      sycl::queue queue;
      int *squares = sycl::malloc_shared<int>(n + 1, queue);
      queue.parallel_for(n + 1, [=](sycl::id<1> i) { squares[i] = i * i; }).wait();
      int last = squares[n];
      sycl::free(squares, queue);
      return last;
    }]] })
  print(artifact:load().square(7), artifact.outcome)]=]

describe("sycl", function()
  it("builds, loads and runs a kernel, and caches it", function()
    local vendors = toolchains.icpx:gsub("bin/[^/]*$", "etc/OpenCL/vendors") -- as conda has it
    if disk.exists(vendors) then box:setenv("OCL_ICD_VENDORS", vendors) end
    assert.equal("49\tcompiled", box:run(SCRIPT))
    assert.equal("49\tcached", box:run(SCRIPT))
  end)
end)
