-- Tests what the C family needs to build a project: generated headers, assembly, static libraries
-- and a compilation database.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

--- Submits a generator with these outputs. `salt` changes only its key.
local function generate(outputs, salt)
  local names = kiln.util.sorted_keys(outputs)
  return kiln.submit("command", { files = outputs, steps = { { "true", salt } }, outputs = names })
end

local function value_of(request, backend)
  request.functions = { f = "int (void)" }
  return kiln.load(backend or "c", request).f()
end

local function object(name, source)
  return kiln.submit("c", { name = name, source = source, output = "object" })
end

local function members(archive)
  return (process.run({ "ar", "t", archive:path() }):gsub("\n", " "))
end

describe("headers", function()
  local SOURCE = '#include <a.h>\n#include "sub/b.h"\nint f(void) { return A + B; }'

  it("are texts, outputs or whole artifacts, and only their contents count", function()
    local both = { ["a.h"] = "#define A 1", ["sub/b.h"] = "#define B 2" }
    assert.equal(3, value_of { source = SOURCE, headers = both })
    assert.equal(3, value_of { source = SOURCE, headers = generate(both) })
    local again = kiln.build("c", { source = SOURCE, headers = { generate(both, "salt") } })
    assert.equal("cached", again.outcome)

    local mixed = { generate(both):wait():file "a.h", ["sub/b.h"] = generate { x = "#define B 5" } }
    assert.equal(6, value_of { source = SOURCE, headers = mixed })
    both["a.h"] = "#define A 10"
    assert.equal(12, value_of { source = SOURCE, headers = both })
  end)

  it("come after a file's own folder, and before include_dirs and the system's", function()
    box:write("src/own.h", "#define OWN 1")
    box:write("inc/a.h", "#error")
    local headers = { ["own.h"] = "#error", ["a.h"] = "#define A 2", ["math.h"] = "#define M 4" }
    for _, include in ipairs { '"own.h"', "NAME" } do
      local text =
        "#include <math.h>\n#include <a.h>\n#include %s\nint f(void) { return OWN + A + M; }"
      local file = box:write("src/k.c", text:format(include))
      local defines = { NAME = '"own.h"' }
      assert.equal(
        7,
        value_of { file = file, headers = headers, include_dirs = "inc", defines = defines }
      )
    end
  end)

  it("are not mixed up in a batch that would share a precompiled header or a group", function()
    local futures = {}
    for i = 1, 6 do
      futures[i] = kiln.submit("c", {
        source = "#include <stdlib.h>\nint f(void) { return N; }",
        headers = { ["stdlib.h"] = "#define N " .. i },
        functions = { f = "int (void)" },
        group = true,
      })
    end
    for i, artifact in ipairs(kiln.wait(futures)) do
      assert.equal(i, artifact:load().f())
    end
  end)

  it("keep a result from another checkout if they have the checkout's path", function()
    for _, name in ipairs { "a", "longer" } do
      local folder = box:path(name)
      box:write(name .. "/k.c", "#include <root.h>\nint f(void) { return sizeof ROOT - 1; }")
      require("support.posix").unistd.chdir(folder)
      local headers = { ["root.h"] = ('#define ROOT "%s/"'):format(folder) }
      assert.equal(#folder + 1, value_of { file = "k.c", headers = headers })
    end
  end)

  it("are shown by a debugger", function()
    local text = "int f(void) { return 1; }"
    local request = { source = "#include <a.h>", headers = { ["a.h"] = text }, flags = "-g" }
    local library = kiln.build("c", request):path()
    assert.matches(text, process.run { "gdb", "-nx", "-batch", "-ex", "list f", library }, 1, true)
  end)

  it("are refused with a reason if they are not headers", function()
    local function refusal(headers)
      local failure = box.failure(kiln.build, "c", { source = "int a;", headers = headers })
      assert.equal("usage", failure.kind)
      return failure.message
    end
    assert.matches("needs a name", refusal { "a.h" })
    assert.matches("not a number", refusal { ["a.h"] = 1 })
    assert.matches("'../a.h' must be a relative path", refusal { ["../a.h"] = "" })
    assert.matches(
      "two headers are called 'a.h'",
      refusal { generate { ["a.h"] = "" }, ["a.h"] = "" }
    )
  end)
end)

describe("assembly", function()
  local DATA = '.section .note.GNU-stack,"",%%progbits\n.data\n.globl n\nn: %s\n'

  local function n_of(request, backend)
    request.output = "object"
    local objects = kiln.submit(backend or "c", request)
    local value = value_of { source = "extern int n; int f(void) { return n; }", objects = objects }
    return value, objects:wait()
  end

  for _, compiler in ipairs { "gcc", "clang" } do
    it("is known by a file's or an output's suffix, or by the option, with " .. compiler, function()
      box:write("src/n.h", "#define N 2")
      local plain = "# if this were preprocessed, it would fail\n" .. DATA:format ".long 1"
      assert.equal(1, (n_of { file = box:write("src/a.s", plain), compiler = compiler }))
      local file = box:write("src/b.S", '#include "n.h"\n' .. DATA:format ".long N")
      local value, artifact = n_of({ file = file, compiler = compiler }, "cpp")
      assert.same({ 2, "", { "b.o" } }, { value, artifact.log, artifact:outputs() })
      assert.equal(1, (n_of { source = generate { ["c.s"] = plain }, compiler = compiler }))
      local source = DATA:format ".long N"
      assert.equal(
        4,
        (n_of { source = source, assembly = true, defines = { N = 4 }, compiler = compiler })
      )
    end)
  end

  it("finds and depends on what the assembler reads from the caller's folder", function()
    local file = box:write("src/a.s", DATA:format '.incbin "data/n"')
    for n = 1, 2 do
      box:write("data/n", string.char(n, 0, 0, 0))
      assert.equal(n, (n_of { file = file }))
    end
  end)

  it("has errors that name the file and the line", function()
    for _, name in ipairs { "bad.s", "bad.S" } do
      local file = box:write(name, "\n\nnonsense\n")
      local failure = box.failure(kiln.build, "c", { file = file, output = "object" })
      assert.matches(name .. ":3:", failure.message, 1, true)
    end
  end)
end)

describe("a static library", function()
  local MAIN = "int one(void), two(void); int f(void) { return one() + two(); }"

  it("holds a source and objects under their names, and links only what is needed", function()
    local unused = object("one", "int absent(void); int unused(void) { return absent(); }")
    local objects = { object("one", "int one(void) { return 1; }"), unused }
    local source = "#warning hello\nint two(void) { return 2; }"
    local request = { name = "two", source = source, objects = objects, output = "static" }
    local library = kiln.build("c", request)
    assert.same({ "libtwo.a" }, library:outputs())
    assert.equal("two.o one.o one.o", members(library))
    assert.matches("hello", library.log)
    assert.equal(3, value_of { source = MAIN, libs = library })
    assert.equal(3, value_of { source = MAIN, objects = library })
    assert.equal("cached", kiln.build("c", request).outcome)
  end)

  it("is linked by its contents, wherever the cache is", function()
    local function link()
      local source = "int one(void) { return 1; } int two(void) { return 2; }"
      local library = kiln.submit("c", { source = source, output = "static" })
      local linked = kiln.build("c", { source = MAIN, libs = library })
      return { linked.key, linked.digest }
    end
    assert.same(link(), kiln.config.patch({ cache_dir = box:path "other" }, link))
  end)

  it(
    "is what ar makes, for plain objects, other CPUs' and those for link-time optimisation",
    function()
      local requests = { {}, { flags = "-flto" }, { flags = "-flto", compiler = "clang" } }
      if kiln.which "aarch64-linux-gnu-gcc" then
        table.insert(requests, { compiler = "aarch64-linux-gnu-gcc", isa = "neon" })
      end
      for _, request in ipairs(requests) do
        request.source, request.output = "int f(void) { return 1; }", "object"
        local member = kiln.build("c", request)
        disk.remove "bare.a"
        process.run { "ar", "qcsD", "bare.a", member:path() }
        assert.equal(
          disk.read "bare.a",
          kiln.build("c", { objects = member, output = "static" }):read()
        )
      end
    end
  )

  it("follows an object that is a path", function()
    for n = 1, 2 do
      box:write("f.o", object("f", ("int f(void) { return %d; }"):format(n)):wait():read())
      local library = kiln.submit("c", { objects = "f.o", output = "static" })
      assert.equal(n, value_of { source = "int f(void); void *use = f;", libs = library })
    end
  end)

  it("refuses what it would drop", function()
    local inner = kiln.build("c", { source = "int a;", output = "static" })
    local function refusal(request)
      request.output = "static"
      return box.failure(kiln.build, "c", request).message
    end
    assert.matches("cannot hold libkernel.a", refusal { objects = inner })
    assert.matches("cannot have 'libs'", refusal { source = "int a;", libs = "m" })
    assert.matches("cannot be loaded", box.failure(inner.load, inner).message)
  end)
end)

describe("a long file", function()
  it("finds the same headers when its scan is recalled by another process", function()
    box:write("src/a.h", "#define A 1")
    box:write("src/b.h", '#define HAS __has_include("c.h")\n' .. ("\n"):rep(3000))
    box:write("src/c.h", "")
    local padding = "/*" .. ("\\\n"):rep(2000) .. "*/\n"
    box:write("src/plain.c", padding .. '#include "a.h"\nint f(void) { return A; }')
    box:write(
      "src/tests.c",
      padding .. '#include "b.h"\n#if HAS\nint f(void) { return 2; }\n#endif'
    )
    local script = [[for _, file in ipairs { "src/plain.c", "src/tests.c" } do
      local artifact = kiln.build("c", { file = file, functions = { f = "int (void)" } })
      io.write(artifact:load().f(), artifact.outcome)
    end]]
    assert.equal("1compiled2compiled", box:run(script))
    assert.equal("1cached2cached", box:run(script))
  end)
end)

describe("compile_commands.json", function()
  it("has a working command for each source, once, on a hit too", function()
    box:write("inc/a.h", "#define A 1")
    box:write("src/k.c", "#include <a.h>\n#include <b.h>\nint k = A + B + C;")
    local script = [[
      local b = kiln.submit("command", { files = { ["b.h"] = "#define B 2" }, steps = {}, outputs = { "b.h" } })
      local request = { file = "src/k.c", flags = "-Iinc", headers = b, defines = { C = 3 }, output = "object" }
      kiln.build("c", request)
      kiln.build("c", { objects = kiln.submit("c", request) })
      kiln.build("cpp", { name = "text", source = "consteval int f() { return 1; }", output = "object" })
    ]]
    local options = { env = { KILN_COMPILE_COMMANDS = "out/compile_commands.json" } }
    box:run(script, options)
    local text = disk.read "out/compile_commands.json"
    disk.remove "out"
    box:run(script, options)
    assert.equal(text, disk.read "out/compile_commands.json")

    disk.remove(box.cache)
    local entries = json.decode(text)
    assert.equal(2, #entries)
    assert.equal(box:path "src/k.c", entries[1].file)
    assert.matches("/text%.cpp$", entries[2].file)
    for _, entry in ipairs(entries) do
      for _, compiler in ipairs { entry.arguments[1], "clang" } do
        process.run({ compiler, unpack(entry.arguments, 2) }, { cwd = entry.directory })
      end
    end
  end)
end)

describe("the example project", function()
  needing "lua-sources"("builds, and is cached in another checkout", function()
    -- The last flag spares the test the time that optimising takes.
    local compiler = box:write("quick-cc", '#!/bin/sh\nexec gcc "$@" -O0')
    local example = disk.root .. "/examples/projects/lua.lua"
    for checkout, outcome in ipairs { "compiled", "cached" } do
      local tree = box:path("lua" .. checkout)
      process.run { "cp", "-Rp", toolchains.lua_sources, tree }
      local options = { cwd = tree, env = { CC = compiler }, seconds = 300 }
      local printed = process.run({ disk.kiln, "run", example }, options)
      assert.equal(3, select(2, printed:gsub(outcome .. "\t", "")), printed)
      assert.equal("42", process.run { tree .. "/out/lua", "-e", "print(6 * 7)" })
    end
  end)
end)
