-- Tests the error messages for bad input.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

describe("a compile error", function()
  it("gives the compiler's message, then the kernel, then a command that repeats it", function()
    box:write("it's $here/h.h", "#define BAD nonsense\n")
    local failure = box.failure(kiln.build, "cpp", {
      name = "broken",
      source = "#include <h.h>\nint f() { return BAD; }",
      include_dirs = { "it's $here" },
      defines = { TEXT = '"a; b"' },
    })
    assert.equal("compile", failure.kind)
    local text = tostring(failure)
    assert.equal(failure.log, text:sub(1, #failure.log))
    assert.matches("'nonsense' was not declared", failure.log)
    assert.matches("\ncpp kernel 'broken' failed: g++ exited with status 1\n", text, 1, true)
    assert.equal(failure.command, text:sub(-#failure.command))
    local pasted = process
      .start({ "sh", "-c", failure.command }, { env = { TMPDIR = box.folder } })
      :wait()
    assert.same({ 1, failure.log }, { pasted.status, pasted.stderr })
  end)

  it("shows no inherited variable's value, and its command still passes them", function()
    box:setenv("SPACK_TOKEN", "first $ecret")
    box:setenv("SPACK_odd-name", "second 'secret'")
    box:setenv("PATH", "relative-secret:" .. os.getenv "PATH")
    local step = { "env", "printenv", "SPACK_TOKEN", "SPACK_odd-name", "GIVEN", "UNSET" }
    local request = { steps = { step }, outputs = {}, env = { "SPACK_*", GIVEN = "in view" } }
    local failure = box.failure(kiln.build, "command", request)
    assert.not_matches("ecret", box.commands(failure))
    assert.matches("'GIVEN=in view'", box.commands(failure))
    local pasted = process.start(
      { "bash", "-c", failure.command },
      { env = { TMPDIR = box.folder } }
    )
    assert.equal("first $ecret\nsecond 'secret'\nin view\n", pasted:wait().stdout)
  end)

  it("says when it is a cached failure", function()
    local request = { source = "int n = ;" }
    assert.not_matches("replayed", box.failure(kiln.build, "c", request).message)
    assert.matches(
      "status 1 %(replayed from the cache",
      box.failure(kiln.build, "c", request).message
    )
  end)

  it("loses none of a batch's other results", function()
    local futures = {}
    for i, source in ipairs { "int a;", "oops", "int c;", "int d = ;" } do
      futures[i] = kiln.submit("c", { source = source })
    end
    local failure = box.failure(kiln.wait, futures)
    assert.matches("oops", failure.message)
    assert.same(
      { "compiled", "compiled" },
      { failure.results[1].outcome, failure.results[3].outcome }
    )
    assert.same({ "compile", "compile" }, { failure.errors[2].kind, failure.errors[4].kind })
    assert.is_true(disk.exists(futures[3]:wait():path()))
    assert.same({ nil, failure.errors[4] }, { futures[4]:try() })
  end)
end)

describe("a missing", function()
  it("compiler is named, with a remedy, and is found once it is there", function()
    local request = { source = "int n;", compiler = "bin/my-cc" }
    local failure = box.failure(kiln.build, "c", request)
    assert.equal("toolchain", failure.kind)
    assert.matches(
      "cannot run .*bin/my%-cc: No such file or directory; install it",
      failure.message
    )
    box:write("bin/my-cc", '#!/bin/sh\nexec gcc "$@"')
    assert.equal("compiled", kiln.build("c", request).outcome)
  end)

  it("header, library and file are told apart", function()
    assert.matches(
      "^[^\n]*nowhere.h: No such file",
      box.failure(kiln.build, "c", { source = "#include <nowhere.h>" }).message
    )
    assert.matches(
      "^[^\n]*cannot find %-lnowhere",
      box.failure(kiln.build, "c", { source = "", libs = { "nowhere" } }).message
    )
    assert.matches(
      "^cannot read .*nowhere.c: No such file",
      box.failure(kiln.build, "c", { file = "nowhere.c" }).message
    )
  end)
end)

describe("a mistaken request", function()
  for message, call in pairs {
    ["no backend 'ccp' .*did you mean 'cpp'"] = { "ccp", {} },
    ["first argument names a backend"] = { { source = "" } },
    ["request is a table"] = { "c", "int n;" },
    ["no option 'soruce'; did you mean 'source'"] = { "c", { soruce = "" } },
    ["no option 'include'; did you mean 'include_dirs'"] = { "c", { include = {} } },
    ["no option 'zzzzzz'; there are: archiver, assembly"] = { "c", { zzzzzz = 1 } },
    ["'source' must be a string, not a table"] = { "c", { source = {} } },
    ["'flags' must be a list with one item for each"] = { "c", { source = "", flags = "-O2 -g" } },
    ["'flags' must be a list, not a table with the key 'O'"] = { "c", { flags = { O = 2 } } },
    ["'isa' cannot be 'avx521'; did you mean 'avx512'"] = { "c", { source = "", isa = "avx521" } },
    ["'output' cannot be 'exe'; did you mean 'executable'"] = { "c", { output = "exe" } },
    ["needs 'source', 'file' or 'objects'"] = { "c", {} },
    ["'source' or 'file', not both"] = { "c", { source = "", file = "x.c" } },
    ["maps names to signatures"] = { "c", { source = "", functions = { "f" } } },
    ["'timeout' must be above 0"] = { "c", { source = "", timeout = 0 } },
    ["'A=1' is not a variable's name"] = { "c", { source = "", env = { "A=1" } } },
    ["'libs' must be a list, not a table with the key 'm'"] = { "c", { libs = { { m = true } } } },
    ["steps: expected a list, not a table with the key 'N'"] = {
      "command",
      { steps = { { "echo", { "a", { N = 4 } } } }, outputs = {} },
    },
    ["steps: expected a list, not a table with the key '0'"] = {
      "command",
      { steps = { { [0] = "env", "echo" } }, outputs = {} },
    },
    ["steps: expected a list, not a table with the key 'link'"] = {
      "command",
      { steps = { link = { "true" } }, outputs = {} },
    },
    ["holds a NUL"] = { "c", { source = "", flags = { "-D\0" } } },
  } do
    it("gives the message: " .. message, function()
      local failure = box.failure(kiln.build, unpack(call))
      assert.equal("usage", failure.kind)
      assert.matches(message, failure.message)
    end)
  end
end)
