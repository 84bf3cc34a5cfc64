-- A whole backend, which compiles Fortran with gfortran. To use it, put this folder on
-- KILN_PLUGIN_PATH and call kiln.load("fortran", { source = ..., functions = ... }).
local kiln = require "kiln"

return {
  name = "fortran",
  options = {
    source = { type = "string", required = true },
    flags = { type = "list", default = { "-O2" } },
    functions = { type = "table", default = {} },
  },
  plan = function(request)
    return {
      files = { ["kernel.f90"] = request.source },
      steps = { { "gfortran", request.flags, "-shared", "-fPIC", "kernel.f90", "-o", "kernel.so" } },
      outputs = { "kernel.so" },
    }
  end,
  load = function(artifact, request)
    return kiln.library(artifact:path "kernel.so", request.functions)
  end,
}
