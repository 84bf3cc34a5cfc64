-- C++, with g++ or clang++.
return require("kiln.plugins.lib.cc").backend {
  name = "cpp",
  language = "c++",
  source = "kernel.cpp",
  compiler = "g++",
  compiler_variable = "CXX",
  standard = { "-std=c++20" },
  libraries = {},
}
