-- The optional toolchains. They are sought without kiln's plugins, whose faults must not be skips.
local disk = require "support.disk"
local kiln = require "kiln"

local M = {}

M.nvcc = kiln.which((os.getenv "CUDA_HOME" or "/usr/local/cuda") .. "/bin/nvcc")
  or kiln.which "nvcc"
M.icpx = kiln.which(os.getenv "SYCLCXX" or "icpx")
M.neovim = kiln.which((os.getenv "KILN_TEST_TOOLS" or "") .. "/neovim/bin/nvim")

local TOOLS = os.getenv "KILN_TEST_TOOLS" or ""

M.sources = TOOLS .. "/sources"
M.lua_sources = M.sources .. "/lua5.4"
M.flashinfer = TOOLS .. "/flashinfer"
--- The folder of cuBLAS's and cuRAND's headers, which a toolkit need not have.
M.math_headers = ("%s/math-headers/targets/%s-linux/include"):format(
  TOOLS,
  kiln.cpu.arch == "x86_64" and "x86_64" or "sbsa"
)
--- The folder that pretrained models are downloaded to.
M.models = os.getenv "HF_HOME" or TOOLS .. "/huggingface"
--- The folder of the benchmarks' peers, ccache and sccache.
M.launchers = TOOLS .. "/launchers/bin"

--- A PATH that also has go and zig.
M.path = ("%s:%s/go/bin:%s/zig/bin"):format(os.getenv "PATH", TOOLS, TOOLS)

local LACKING = {
  go = not kiln.which(TOOLS .. "/go/bin/go") and "needs go",
  zig = not kiln.which(TOOLS .. "/zig/bin/zig") and "needs zig",
  rust = not kiln.which "cargo" and "needs cargo",
  java = not kiln.which "javac" and "needs javac",
  ["lua-sources"] = not disk.exists(M.lua_sources) and "needs the sources of lua5.4",
  pugixml = not disk.exists(M.sources .. "/pugixml") and "needs the sources of pugixml",
  pcre2 = not disk.exists(M.sources .. "/pcre2") and "needs the sources of pcre2",
  flashinfer = not (M.nvcc and disk.exists(M.flashinfer)) and "needs FlashInfer and nvcc",
  cuda = not M.nvcc and "needs the CUDA toolkit",
  cutlass = not (M.nvcc and os.getenv "CUTLASS_PATH") and "needs CUTLASS and the CUDA toolkit",
  rocm = not kiln.which "hipcc" and "needs hipcc",
  opencl = not disk.exists "/etc/OpenCL/vendors/pocl.icd" and "needs PoCL",
  ["halide-14"] = not disk.exists "/usr/include/halide14" and "needs Debian's Halide 14",
  redis = not (kiln.which "redis-server" or kiln.which "redis-check-rdb") and "needs Redis",
  distcc = not kiln.which "distccd" and "needs distcc",
  nginx = not require("support.servers").nginx and "needs nginx",
  ["nginx-lua"] = not require("support.servers").has_lua_module and "needs nginx's Lua module",
  s3 = not (require("support.servers").minio and kiln.which "curl") and "needs MinIO and curl",
  neovim = not M.neovim and "needs Neovim",
  dist = not disk.exists(TOOLS .. "/roots/dist/wanted") and "needs Debian 12 and ./dev setup all",
  sycl = not M.icpx and "optional: needs icpx",
}

LACKING.rediss = LACKING.redis
LACKING["redis-cluster"] = LACKING.redis
LACKING.http2 = LACKING.nginx

--- The Python that `./dev setup all` made for a toolchain, if it has. On a machine that has one
--- Python of its own, KILN_TEST_PYTHON names that, and KILN_TEST_PACKAGES lists its toolchains.
function M.python(name)
  for package in (os.getenv "KILN_TEST_PACKAGES" or ""):gmatch "%S+" do
    if package == name then return os.getenv "KILN_TEST_PYTHON" end
  end
  name = name == "nvgemm" and "cutedsl" or name
  return kiln.which(("%s/%s/bin/python"):format(TOOLS, name))
end

for _, name in ipairs {
  "triton",
  "triton-3.6",
  "kernels",
  "kernels-3.6",
  "cutedsl",
  "nvgemm",
  "pallas",
  "halide",
  "python",
  "torch",
  "pypi-torch",
  "build-hosts",
} do
  LACKING[name] = not M.python(name) and "needs a Python with " .. name
end

--- Gives a function from a toolchain's name to an `it` that skips where that is missing.
function M.needing(it, pending)
  return function(toolchain)
    local reason = LACKING[toolchain]
    if not reason then return it end
    return function(name)
      pending(("%s (%s)"):format(reason, name))
    end
  end
end

return M
