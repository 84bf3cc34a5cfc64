-- The manifest of the stored package.
return {
  name = "demo",
  kernels = {
    f = {
      backend = "c",
      source = "int f(int x) { return 2 * x; }",
      functions = { f = "int (int)" },
    },
  },
  constants = {
    a = { bytes = "linked\0", place = "linked" },
    b = { bytes = "mapped\0", place = "mapped" },
    c = { bytes = "beside\0", place = "beside" },
  },
  metadata = { version = "7" },
}
