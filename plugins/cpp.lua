-- The `cpp` backend, which compiles C++ with g++ or clang++. plugins/lib/cc has the code that it
-- shares with the `c` and `sycl` backends.
return require("kiln.plugins.lib.cc").backend {
  name = "cpp",
  x_name = "c++",
  source = "kernel.cpp",
  compiler = "g++",
  compiler_variable = "CXX",
  standard = { "-std=c++20" },
  libraries = {},
}
