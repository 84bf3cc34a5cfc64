-- The `c` backend, which compiles C with gcc or clang. plugins/lib/cc has the code that it shares
-- with the `cpp` and `sycl` backends.
return require("kiln.plugins.lib.cc").backend {
  name = "c",
  x_name = "c",
  source = "kernel.c",
  compiler = "gcc",
  compiler_variable = "CC",
  standard = {},
  libraries = { "-lm" },
}
