-- These tests compile through a real distccd.
local disk = require "support.disk"
local fleet = require "support.fleet"
local it = require("support.toolchains").needing(it, pending) "distcc"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"
local servers = require "support.servers"

local box = require "support.sandbox"(before_each, after_each)

local server

local function serve(jobs)
  server = servers.distcc(box, jobs or 2)
  box:setenv("DISTCC_HOSTS", server.hosts)
  box:setenv("DISTCC_DIR", disk.make_folder(box:path "state"))
end

local function far_compiles()
  return select(2, server:printed():gsub("COMPILE_OK", ""))
end

--- The server logs a job after it has answered.
local function assert_far_compiles(count)
  process.eventually(function()
    return far_compiles() >= count
  end, "the server's log", 10)
  assert.equal(count, far_compiles())
end

--- Gives the server a gcc of its own: a script, which ends by running the real one.
local function wrap_far_compiler(script, flags)
  local name = process.run { "gcc", "-dumpmachine" } .. "-gcc"
  local text = ('#!/bin/sh\n%s\nexec /usr/bin/gcc "$@" %s\n'):format(script, flags or "")
  process.run { "chmod", "755", disk.write(server.folder .. "/" .. name, text) }
end

local function batch(count, env)
  probe.define(box:path "value.h", 1)
  local node = box:start(fleet.BATCH, { arguments = { count }, env = env })
  return node:output(), node.stderr
end

for _, compiler in ipairs { "g++", "clang++" } do
  it(compiler .. " makes the same code there as here, for this CPU", function()
    serve()
    local function code(distcc, flags)
      local artifact = kiln.build("cpp", {
        source = [[extern "C" void add(float *a, float *b) { for (int i = 0; i < 999; i++) a[i] += b[i]; }]],
        compiler = compiler,
        flags = flags,
        output = "object",
        distcc = distcc,
      })
      assert.equal("compiled", artifact.outcome)
      return (process.run({ "objdump", "-d", artifact:path() }):match "<add>.*")
    end
    assert.equal(code(0), code(2))
    local narrow = { kiln.cpu.arch == "x86_64" and "-march=x86-64" or "-march=armv8-a" }
    assert.equal(code(0, narrow), code(2, narrow))
    assert_far_compiles(2)
    assert.same({}, box.warnings)
  end)
end

it("is used only when asked for, and its results are cached apart", function()
  serve()
  assert.equal("1 compiled, sum 1", batch(1))
  assert.equal(0, far_compiles())
  assert.equal("1 compiled, sum 1", batch(1, { KILN_C_DISTCC = 2 }))
  assert.equal(
    "1 cached, sum 1",
    batch(1, { KILN_C_DISTCC = 3, DISTCC_HOSTS = "127.0.0.1:" .. servers.free_port() })
  )
  assert_far_compiles(1)
end)

it("need not be asked for where its results are served from a bundle", function()
  serve()
  local script =
    box:write("app.lua", 'print(require("kiln").build("c", { source = "int n;" }).outcome)')
  local record = { disk.kiln, "bundle", "record", "app.tar", "--", disk.kiln, "run", script }
  process.run(record, { env = { KILN_C_DISTCC = 2 } })
  assert_far_compiles(1)
  local env = { KILN_BUNDLE = "app.tar", KILN_COMPILE = "never" }
  assert.equal("bundled", process.run({ disk.kiln, "run", script }, { env = env }))
end)

it("sees edited and shadowing headers", function()
  serve()
  disk.make_folder(box:path "first")
  local function value()
    return kiln
      .load("c", {
        source = "#include <value.h>\nint value(void) { return VALUE; }",
        include_dirs = { "first", "." },
        functions = { value = "int (void)" },
        distcc = 2,
      })
      .value()
  end
  for number, header in ipairs { "value.h", "value.h", "first/value.h" } do
    probe.define(box:path(header), number)
    assert.equal(number, value())
  end
  os.remove(box:path "first/value.h")
  assert.equal(2, value())
  assert_far_compiles(3)
end)

it("links objects and libraries, and passes on the remote compiler's messages", function()
  serve()
  local artifact = kiln.build("c", {
    source = "#include <math.h>\nint n(void); int f(double x) { int idle; return cbrt(x) + n(); }",
    objects = {
      kiln.submit("c", {
        source = "int n(void) { return N; }",
        defines = { N = 40 },
        output = "object",
        distcc = 2,
      }),
    },
    name = "mine",
    flags = { "-Wall", "-g", "-l", "m" },
    functions = { f = "int (double)" },
    distcc = 2,
  })
  assert.equal(42, artifact:load().f(8))
  assert.matches("^mine.c.*:2:.*unused variable", artifact.log)
  assert.matches("cbrt", process.run { "gdb", "-nx", "-batch", "-ex", "list f", artifact:path() })
  assert_far_compiles(2)
  local failure = box.failure(kiln.build, "c", { source = "int broken = ;", distcc = 2 })
  assert.matches("^kernel.c:1:14: error.*gcc exited with status 1", failure.message)
  assert.same({}, box.warnings)
end)

it("leaves here what reads a file through a directive that is spelt in pieces", function()
  serve()
  local source = ([[extern char data __attribute__((visibility("hidden")));
    asm(".data\ndata: .INC" "\x62in \"%s\"\n.text");
    int f(void) { return data; }]]):format(box:path "data")
  local request = { source = source, functions = { f = "int (void)" }, distcc = 2 }
  for _, letter in ipairs { "a", "b" } do
    box:write("data", letter)
    assert.equal(letter:byte(), kiln.load("c", request).f())
  end
  assert.equal(0, far_compiles())
end)

it("leaves here what reads this machine's files as it compiles", function()
  serve()
  local source = ([[extern char data __attribute__((visibility("hidden")));
    asm(".data\ndata: .incbin \"%s\"\n.text");
    int f(void) { return data; }]]):format(box:path "data")
  for _, letter in ipairs { "a", "b" } do
    box:write("data", letter)
    assert.equal(
      letter:byte(),
      kiln.load("c", { source = source, functions = { f = "int (void)" }, distcc = 2 }).f()
    )
  end
  kiln.build("c", { source = "int n;", flags = { "-flto" }, distcc = 2 })
  assert.equal(0, far_compiles())
end)

it("has more compiles in flight than this machine has slots", function()
  serve(6)
  wrap_far_compiler [[(cd "$TMPDIR"; touch here-$$; until set -- here-*; [ $# -ge 6 ]; do sleep 0.05; done)]]
  local env = { KILN_C_DISTCC = 6, KILN_JOBS = 1, KILN_TIMEOUT = 20 }
  env.KILN_REMOTE = "file://" .. box:path "share" -- Its helper must not limit them either.
  assert.same({ "6 compiled, sum 21", "" }, { batch(6, env) })
  assert_far_compiles(6)
end)

it("rejects an object from another version of the compiler, and does not cache it", function()
  serve()
  wrap_far_compiler(
    [[for word; do case $word in *.i) echo 'asm(".ident \"GCC: 1.0\"");' >> $word; esac; done]],
    "-fno-ident"
  )
  local printed, warnings = batch(2, { KILN_C_DISTCC = 2 })
  assert.equal("2 compiled, sum 3", printed)
  assert.matches(
    '^kiln: distcc [^\n]*refused, as it is from "GCC: 1.0" and this machine has "GCC: [^\n]*\n$',
    warnings
  )
  wrap_far_compiler ""
  assert.same({ "2 compiled, sum 3", "" }, { batch(2, { KILN_C_DISTCC = 2 }) })
  assert_far_compiles(4)
end)

it("warns of a server that rejects what compiles here", function()
  serve()
  wrap_far_compiler("", "-fno-such-flag")
  local printed, warnings = batch(1, { KILN_C_DISTCC = 2 })
  assert.equal("1 compiled, sum 1", printed)
  assert.matches("^kiln: distcc cannot be used [^\n]*%-fno%-such%-flag[^\n]*\n$", warnings)
end)

it("rejects a bad count of jobs, as does any plan that is done elsewhere", function()
  local failure = box.failure(kiln.build, "c", { source = "", distcc = -1 })
  assert.matches("'distcc' must be a count", failure.message)
  failure = box.failure(kiln.build, "command", { steps = {}, outputs = {}, elsewhere = {} })
  assert.matches("elsewhere: jobs must be a whole number", failure.message)
end)

it("with a dead server costs one warning, and compiles here", function()
  local hosts = "127.0.0.1:" .. servers.free_port()
  local env = { KILN_C_DISTCC = 2, DISTCC_HOSTS = hosts, DISTCC_DIR = box.folder }
  local printed, warnings = batch(1, env)
  assert.equal("1 compiled, sum 1", printed)
  assert.matches("^kiln: distcc cannot be used [^\n]*" .. hosts .. "[^\n]*refused", warnings)
  printed, warnings = batch(3, env)
  assert.equal("2 compiled, 1 cached, sum 6", printed)
  assert.matches("^kiln: distcc cannot be used %(its servers have all failed[^\n]*\n$", warnings)
end)
