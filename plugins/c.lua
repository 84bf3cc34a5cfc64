-- C, with gcc or clang.
return require("kiln.plugins.lib.cc").backend {
  name = "c",
  language = "c",
  source = "kernel.c",
  compiler = "gcc",
  compiler_variable = "CC",
  standard = {},
  libraries = { "-lm" },
}
