-- The compilers that run as libraries cache nothing that expands a macro such as __TIME__.
local needing = require("support.toolchains").needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

-- `try` builds a kernel that reads a string, and prints how that went and whether it was cached.
local PRELUDE = [[
  local backend = ...
  local TARGETS = { cuda = { "nvrtc", "sm_90" }, rocm = { "hiprtc", "gfx90a" }, opencl = {} }
  local HEAD = backend == "opencl" and "kernel void put(global char *x)"
    or 'extern "C" __global__ void put(char *x)'
  function try(label, opening, text, fields)
    local request = fields or {}
    request.compiler, request.arch = unpack(TARGETS[backend])
    request.source = ("%s\n%s { *x = (%s)[*x]; }\n"):format(opening, HEAD, text)
    request.include_dirs = { "." }
    local ok, result = pcall(kiln.build, backend, request)
    local _, again = pcall(kiln.config.patch, { compile = "never" }, kiln.build, backend, request)
    print(("%s: %s, %s"):format(label, ok and "built" or result.kind, again.kind == "miss" and "gone" or "kept"))
    return result
  end
]]

local function run(backend, script)
  local env = { POCL_CACHE_DIR = box:path "pocl" }
  local lines = {}
  for line in box:run(PRELUDE .. script, { arguments = { backend }, env = env }):gmatch "[^\n]+" do
    lines[#lines + 1] = line
  end
  return lines
end

for _, backend in ipairs { "cuda", "rocm", "opencl" } do
  describe(backend, function()
    needing(backend)("delivers what expands the time, and keeps what only mentions it", function()
      assert.same(
        {
          "time: built, gone",
          "pasted: built, gone",
          "quoted: built, gone",
          "defined: built, gone",
          "mentioned: built, kept",
        },
        run(
          backend,
          [[
          local bytes = disk.read(try("time", "", "__TIME__", { flags = { "-w" } }):path())
          assert(bytes:find "%d%d:%d%d:%d%d")
          try("pasted", "#define JOIN(a, b) a##b", "JOIN(__DA, TE__)")
          try("quoted", "#define Q_(a) #a\n#define Q(a) Q_(a)", "Q(__TIME__)")
          try("defined", "", "WHEN", { defines = { WHEN = "__DATE__" } })
          try("mentioned", "// __TIME__\n#define UNUSED __DATE__\n#if 0\n__TIME__\n#endif", '"__TIME__"')]]
        )
      )
    end)

    needing(backend)("caches a failure, unless the time had a part in it", function()
      assert.same(
        { "plain: compile, kept", "timed: compile, gone" },
        run(
          backend,
          [[
          try("plain", "// __TIME__", "undeclared")
          local failure = try("timed", "", "__TIME__ * 2")
          assert(not tostring(failure):find "trap", tostring(failure))]]
        )
      )
    end)
  end)
end

for _, backend in ipairs { "rocm", "opencl" } do
  needing(backend)(backend .. " keeps nothing that expands __TIMESTAMP__", function()
    assert.same({ "stamp: built, gone" }, run(backend, 'try("stamp", "", "__TIMESTAMP__")'))
  end)
end

needing "opencl"("opencl sees the time in a header, even a system one", function()
  box:write("when.h", "#pragma GCC system_header\nconstant char when[] = __TIME__;\n")
  assert.same({ "h: built, gone" }, run("opencl", [[try("h", '#include "when.h"', "when")]]))
end)

needing "cuda"("NVRTC sees the time in a flag, and across a line's end", function()
  box:write("when.h", "#define WHEN __TIME__\n")
  local script = [[
    try("macro", "", "WHEN", { flags = { "-DWHEN=__TIME__" } })
    try("header", "", "WHEN", { flags = { "--pre-include=when.h" } })
    try("spliced", '#inc\\\nlude "when.h"', "WHEN")]]
  local expected = { "macro: built, gone", "header: built, gone", "spliced: built, gone" }
  assert.same(expected, run("cuda", script))
end)

needing "cuda"("NVRTC sees the time in a header that it would precompile, and after one", function()
  box:write("when.h", "__device__ char when[] = __TIME__;\n")
  box:write("later.h", "#define LATER __DATE__\n")
  local script = [[
    for i = 1, 3 do try("in", "#include <when.h>\n// " .. i, "when") end
    for i = 1, 2 do try("unused", "#include <later.h>\n// " .. i, '"abc"') end
    try("after", "#include <later.h>", "LATER")]]
  local inside, unused = "in: built, gone", "unused: built, kept"
  assert.same({ inside, inside, inside, unused, unused, "after: built, gone" }, run("cuda", script))
end)
