-- SYCL, with Intel's icpx. The result is host code, which runs its own kernels.
return require("kiln.plugins.lib.cfamily").backend {
  name = "sycl",
  language = "c++",
  source = "kernel.cpp",
  compiler = "icpx",
  compiler_variable = "SYCLCXX",
  standard = { "-std=c++20", "-fp-model=precise" },
  required = { "-fsycl" },
  libraries = {},
  debian = "intel-oneapi-compiler-dpcpp-cpp",
}
