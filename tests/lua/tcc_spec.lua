-- These tests check the c backend with tcc as its compiler.
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function request_for(source, request)
  request = request or {}
  request.compiler = request.compiler or "tcc"
  request.source = source
  request.functions = { f = "int (void)" }
  return request
end

local function value(source, request)
  return kiln.load("c", request_for(source, request)).f()
end

describe("tcc", function()
  it("builds a kernel that uses the C library, and its own function of a host's name", function()
    local source = [[
      #include <math.h>
      int getpid(void) { return N; }
      int f(void) { return __TINYC__ ? getpid() + (int)cbrt(8.1) : 0; }]]
    assert.equal(42, value(source, { defines = { N = 40 } }))
  end)

  it("is known by its path, by CC, and behind a launcher", function()
    local source = "int f(void) { return 1; }"
    assert.equal(1, value(source, { compiler = kiln.which "tcc" }))
    assert.equal(1, value(source, { compiler = { "env", "tcc", "-Wall" } }))
    box:setenv("CC", "tcc")
    assert.equal(1, kiln.load("c", { source = source, functions = { f = "int (void)" } }).f())
  end)

  it("builds a kiln.jit kernel with aligned arguments, a grid and an infinite constant", function()
    local kernel = kiln.jit {
      name = "fill",
      backend = "c",
      compiler = "tcc",
      parameters = { "y", "n", { "TOP", type = "fp64", constant = true } },
      source = "y[program_id(0)] = program_id(0) && __TINYC__ ? n : TOP;",
    }
    local y = require("ffi").new "double[2] __attribute__((aligned(16)))"
    kernel[2](y, 32, math.huge)
    assert.same({ math.huge, 32 }, { y[0], y[1] })
  end)

  it("has its result cached until a header changes", function()
    box:write("include/n.h", "#define N 1\n")
    local source = "#include <n.h>\nint f(void) { return N; }"
    local request = request_for(source, { include_dirs = { box:path "include" } })
    assert.equal("compiled", kiln.build("c", request).outcome)
    assert.equal("cached", kiln.build("c", request).outcome)
    box:write("include/n.h", "#define N 22\n")
    assert.equal(22, kiln.load("c", request).f())
  end)

  it("has nothing cached without tracing, as it declares too little", function()
    local request = request_for "int f(void) { return 1; }"
    assert.is_string(kiln.config.patch({ watch = false }, kiln.build, "c", request).not_kept)
  end)

  it("links libraries and objects", function()
    local library = kiln.submit("c", { source = "int g(void) { return 40; }" })
    local object = kiln.submit(
      "c",
      { source = "int h(void) { return 2; }", output = "object", compiler = "tcc" }
    )
    local source = "int g(void), h(void); int f(void) { return g() + h(); }"
    assert.equal(42, value(source, { libs = { library }, objects = { object } }))
  end)

  it("builds a file that includes its neighbours", function()
    box:write("src/n.h", "#define N 7\n")
    for _, include in ipairs { '#include "n.h"', '#define H "n.h"\n#include H' } do
      local file = box:write("src/k.c", include .. "\nint f(void) { return N; }\n")
      assert.equal(7, value(nil, { file = file }))
    end
  end)

  it("builds an executable", function()
    local source = '#include <stdio.h>\nint main(void) { return puts("hello") < 0; }'
    local program = kiln.build("c", { source = source, compiler = "tcc", output = "executable" })
    assert.equal("hello", process.run { program:path() })
  end)

  it("reports an error as it compiles, and a missing function as it loads", function()
    local failure = box.failure(value, "\nint broken = ;")
    assert.equal("compile", failure.kind)
    assert.matches("kernel.c:2: error", failure.log)
    failure = box.failure(value, "int absent(void); int f(void) { return absent(); }")
    assert.equal("load", failure.kind)
    assert.matches("absent", failure.message)
  end)

  it("refuses OpenMP, which it would ignore", function()
    assert.equal("usage", box.failure(value, "int f;", { openmp = true }).kind)
  end)
end)
