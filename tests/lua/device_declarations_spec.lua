-- kiln declares the GPU vendors' functions itself. These tests check that against their headers.
local stand_in = require "support.stand_in"

local box = require "support.sandbox"(before_each, after_each)

-- Types agree if a call passes them alike, and if what a pointer points to has the same size.
local AGREE = [[
#include <cstddef>
#include <cstdint>
#include <type_traits>
using namespace std;
template <class Ours, class Theirs> constexpr bool agrees() {
  if constexpr (is_void_v<Ours>) return true;
  else if constexpr (is_pointer_v<Ours> && is_pointer_v<Theirs>)
    return agrees<remove_pointer_t<Ours>, remove_pointer_t<Theirs>>();
  else if constexpr (is_pointer_v<Ours>) return is_same_v<remove_cv_t<Theirs>, unsigned long long>;
  else return sizeof(Ours) == sizeof(Theirs) && !is_pointer_v<Theirs> &&
    is_floating_point_v<Ours> == is_floating_point_v<Theirs>;
}
template <class R, class... As, class S, class... Bs> constexpr bool same(R (*)(As...), S (*)(Bs...)) {
  if constexpr (sizeof...(As) != sizeof...(Bs)) return false;
  else return agrees<R, S>() && (agrees<As, Bs>() && ...);
}
template <class T> constexpr T *ours = nullptr;
]]

local VENDORS = {
  cuda = { "cuda.driver", "#include <cuda.h>" },
  rocm = {
    "rocm.driver",
    [[
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#if HIP_VERSION_MAJOR < 6
constexpr auto &hipGetDevicePropertiesR0600 = hipGetDeviceProperties;
#endif]],
  },
  opencl = { "opencl.driver", "#define CL_TARGET_OPENCL_VERSION 120\n#include <CL/cl.h>" },
}
-- A header renames a function whose interface has changed. kiln uses these in their old form.
local OLD = { cuEventElapsedTime = true, hipGetDeviceProperties = true }

--- Returns the compiler's complaints about a module's declarations.
local function objections(kind, module)
  local lines = { VENDORS[kind][2], AGREE }
  for _, declaration in pairs(module.functions) do
    local symbol, signature = unpack(declaration)
    local line = 'static_assert(same(ours<%s>, &%s), "%s");'
    lines[#lines + 1] = line:format(signature, symbol, symbol)
    if not OLD[symbol] then
      lines[#lines + 1] = ("#ifdef @\n#error @ is renamed\n#endif"):gsub("@", symbol)
    end
  end
  for name, value in pairs(module.constants) do
    lines[#lines + 1] = ('static_assert(%s == %d, "%s");'):format(name, value, name)
  end
  if module.PROPERTIES_SIZE then
    lines[#lines + 1] = ("static_assert(sizeof(hipDeviceProp_t) <= %d);"):format(
      module.PROPERTIES_SIZE
    )
  end
  local file = box:write("check.cpp", table.concat(lines, "\n"))
  local folder = "-I" .. stand_in.include_folder(kind)
  return box:spawn({ "g++", "-std=c++17", "-fsyntax-only", "-w", folder, file }):wait().stderr
end

describe("the declarations", function()
  for kind, vendor in pairs(VENDORS) do
    it("for " .. kind .. " agree with its header", function()
      if not stand_in.include_folder(kind) then return pending("needs the headers of " .. kind) end
      assert.equal("", objections(kind, require("kiln.plugins." .. vendor[1])))
    end)
  end

  it("would be rejected if they were wrong", function()
    if not stand_in.include_folder "cuda" then return pending "needs the headers of cuda" end
    local text = objections("cuda", {
      functions = {
        { "cuInit", "int (unsigned, int)" },
        { "cuMemAlloc_v2", "int (void **, unsigned)" },
        { "cuDeviceTotalMem_v2", "int (int *, int)" },
        { "cuMemFree", "int (void *)" },
      },
      constants = { CUDA_ERROR_NO_DEVICE = 101 },
    })
    for _, name in ipairs { "cuInit", "cuMemAlloc_v2", "cuDeviceTotalMem_v2", "CUDA_ERROR_NO_DEVICE" } do
      assert.matches("static assertion failed: " .. name, text)
    end
    assert.matches("cuMemFree is renamed", text)
  end)
end)
