-- A backend whose compiler has a cache of its own. Zig builds its runtime library there, which
-- takes far longer than a kernel does, so kiln keeps that folder from one build to the next.
local kiln = require "kiln"

return {
  name = "zig",
  options = {
    source = { type = "text", required = true },
    flags = { type = "list", default = { "-OReleaseFast", "-fstrip" } },
    functions = { type = "functions", default = {} },
  },
  -- Zig compiles for this very CPU by default.
  key = function()
    return kiln.cpu.signature
  end,
  plan = function(request)
    return {
      files = { ["kernel.zig"] = request.source },
      steps = {
        { "zig", "build-lib", "-dynamic", request.flags, "kernel.zig", "-femit-bin=kernel.so" },
      },
      outputs = { "kernel.so" },
      caches = { zig = { env = "ZIG_GLOBAL_CACHE_DIR", shared = true } },
    }
  end,
  load = function(artifact, request)
    return kiln.library(artifact:path "kernel.so", request.functions)
  end,
}
