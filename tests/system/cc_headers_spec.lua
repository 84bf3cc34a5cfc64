-- kiln-cc precompiles the headers that sources begin with, and no output shows it.
local cc = require "support.cc"
local disk = require "support.disk"
local json = require "dkjson"
local posix = require "support.posix"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local LIBRARY = [[
#pragma once
#ifndef SCALE
#define SCALE 2
#endif
static inline int scaled(int n) { return SCALE * n + __COUNTER__; }
]]
local USER = "#include <lib.h>\nint f(void) { return scaled(%d) + __COUNTER__; }\n"

before_each(function()
  box:setenv("KILN_PRECOMPILE_AFTER", 0)
  box:write("include/lib.h", LIBRARY)
  disk.make_folder(box:path "first")
end)

local function entries(backend)
  local list = {}
  for _, entry in ipairs(json.decode(box:kiln("cache", "list", "--json"):output())) do
    if entry.backend == backend then table.insert(list, entry) end
  end
  return list
end

local function command(compiler, flags, name)
  local argv = { compiler, "-I" .. box:path "first", "-I", box:path "include", "-c", name }
  for word in flags:gmatch "%S+" do
    table.insert(argv, word)
  end
  return argv
end

--- Compiles a source bare and through kiln-cc, in a new folder, and checks that both do the same.
--- Says whether the result came from a precompiled header, which only a shell would have run.
local function compare(compiler, flags, text, name)
  name = name or "main.c"
  local folder = box:path("work" .. #box.children)
  local argv = command(compiler, flags .. " -o main.o", name)
  local function observe(...)
    disk.remove(folder)
    disk.write(folder .. "/" .. name, text)
    local ended = box:spawn({ ... }, { cwd = folder }):wait()
    return { ended.status, ended.stdout, ended.stderr, cc.tree(folder) }
  end
  local bare = observe(unpack(argv))
  local outcome = cc.outcome(box, function()
    assert.same(bare, observe(cc.program, unpack(argv)))
    cc.await_headers(box.folder)
    assert.same(bare, observe(cc.program, unpack(argv)))
  end)
  assert.equal("miss, hit", outcome)
  local shown = box:kiln("cache", "show", "--json", entries("cc")[1].key):output()
  return shown:find '/bin/sh"' ~= nil
end

local function uses_header(flags, text)
  return compare("gcc", flags, text or USER:format(#box.children))
end

describe("a precompiled header", function()
  it("serves the standard library to another source", function()
    local text = "#include <vector> // a\n\n#include <cassert>\n#include <string>\n"
      .. '#include <cmath>\nauto f(int n) { assert(n); return std::vector<std::string>(n, "%s"); }'
    local flags = "-O2 -fPIC -Wall -MD"
    assert.is_false(compare("gcc", flags, text:format "a", "main.cc"))
    assert.is_true(compare("gcc", flags, text:format "b", "main.cc"))
  end)

  it("keeps the order of its own definitions and initialisers", function()
    box:write(
      "include/lib.h",
      [[
#pragma once
int next();
int first = next();
namespace { struct Own { Own() { next(); } } own; }
template <class T> struct Box { static int n; virtual const char *name() { return "box"; } };
template <class T> int Box<T>::n = next();
template struct Box<long>;
inline int last = Box<int>::n + *Box<char>().name();
]]
    )
    for _, level in ipairs { "-O0", "-O3" } do
      assert.is_false(compare("g++", level, "#include <lib.h>\nint a = last;\n", "main.cc"))
      assert.is_true(compare("g++", level, "#include <lib.h>\nint b = Box<bool>::n;\n", "main.cc"))
    end
  end)

  it("leaves every kind of depfile as it would be", function()
    assert.is_false(uses_header "")
    for _, flags in ipairs { "", "-MMD", "-MD -MP -MF deps", "-MD -MT a$b -MQ c$d" } do
      assert.is_true(uses_header(flags), flags)
    end
  end)

  it("is shared despite a macro, unless it mentions the macro", function()
    local text = "#include <lib.h>\nint NAME(void) { return scaled(1); }\n"
    assert.is_false(uses_header("-DNAME=a -DSCALE=3", text))
    assert.is_true(uses_header("-DNAME=b -DSCALE=3", text))
    assert.is_false(uses_header("-DNAME=b -DSCALE=4", text))
    assert.is_false(uses_header("-DNAME=b", text))
  end)

  it("is not used where it tests a macro without mentioning it", function()
    box:write(
      "include/lib.h",
      "#define CAT(a) a##len\n#if CAT(str)\n#define SCALE 5\n#endif\n" .. LIBRARY
    )
    assert.is_false(uses_header "-Dstrlen=0")
    assert.is_false(uses_header "-Dstrlen=1")
  end)

  it("is not used where its includes mean something else", function()
    box:setenv("CPATH", ".")
    box:write("include/lib.h", "#if __has_include(<main.c>)\n#define SCALE 5\n#endif\n" .. LIBRARY)
    assert.is_false(compare("gcc", "", USER:format(1), "other.c"))
    assert.is_true(compare("gcc", "", USER:format(2), "other.c"))
    assert.is_false(compare("gcc", "", USER:format(3), "main.c"))
  end)

  it("gives way to one of the caller's", function()
    assert.is_false(uses_header "-MD")
    box:write(
      "other.h",
      "#define SCALE 7\n#ifndef OTHER\n#define OTHER\n#include <lib.h>\n#endif\n"
    )
    process.run { "gcc", "-Iinclude", "other.h", "-o", "first/lib.h.gch" }
    assert.is_false(uses_header "-MD")
  end)

  it("follows edits to its files, and files that shadow them", function()
    local argv = command("gcc", "-o kept.o", box:write("kept.c", USER:format(1)))
    local function outcome()
      return cc.outcome(box, function()
        cc.run(box, argv):output()
        cc.await_headers(box.folder)
      end)
    end
    assert.is_false(uses_header "")
    for scale, path in ipairs { "include/lib.h", "first/lib.h" } do
      box:write("kept.c", USER:format(scale))
      assert.equal("miss", outcome())
      box:write(path, ("#define SCALE 1%d\n"):format(scale) .. LIBRARY)
      assert.is_false(uses_header "")
      assert.is_true(uses_header "")
      assert.equal("miss", outcome())
    end
  end)

  it("shows nothing of itself beside a warning or an error", function()
    assert.is_false(uses_header "-Wall")
    assert.is_false(uses_header("-Wall", "#include <lib.h>\nvoid f(void) { int unused; }\n"))
    assert.is_false(uses_header("-Wall", "#include <lib.h>\noops\n"))
    assert.is_false(uses_header "-Wall -MD -MF absent/deps")
    assert.is_true(uses_header "-Wall")
  end)

  it("does not hide a copy of a file that has #pragma once", function()
    box:write("include/lib.h", '#include "a/once.h"\n' .. LIBRARY)
    for time, name in ipairs { "a", "b" } do
      local path = box:write("include/" .. name .. "/once.h", '#pragma once\n#include "own.h"\n')
      process.run { "touch", "-d", "@" .. time, path }
      box:write("include/" .. name .. "/own.h", ("int %s = 1;\n"):format(name))
    end
    local text = "#include <lib.h>\nint c;\n#include <b/once.h>\n"
    assert.is_false(uses_header "")
    assert.is_true(uses_header "")
    assert.is_false(uses_header("", text))
  end)

  local UNSAFE = {
    ["with debug information"] = { "-g", LIBRARY },
    ["for a file that has no guard"] = { "", '#include "more.h"\nasm("nop");\n' },
    ["for a pragma that outlasts it"] = { "", LIBRARY .. "#pragma pack(1)\n" },
    ["for the name of the source"] = { "", LIBRARY .. "const char *name = __BASE_FILE__;\n" },
  }
  for title, case in pairs(UNSAFE) do
    it("is not used " .. title, function()
      box:write("include/more.h", LIBRARY)
      box:write("include/lib.h", case[2])
      assert.is_false(uses_header(case[1]))
      assert.is_false(uses_header(case[1]))
    end)
  end
end)

describe("no header is built", function()
  it("for a quick compile", function()
    box:setenv "KILN_PRECOMPILE_AFTER"
    compare("gcc", "", USER:format(1))
    assert.same({}, entries "cc-header")
  end)

  it("for includes that are quick to parse", function()
    box:setenv("KILN_PRECOMPILE_AFTER", 1e-6)
    compare("gcc", "", USER:format(1))
    assert.equal(1, #entries "cc-header") -- This is the measurement.
    assert.is_false(compare("gcc", "", USER:format(2)))
  end)

  it("from a relative folder, which would give its files other names", function()
    box:write("local/lib.h", LIBRARY)
    box:write("main.c", USER:format(1))
    cc.run(box, { "gcc", "-Ilocal", "-c", "main.c", "-o", "main.o" }):output()
    cc.await_headers(box.folder)
    assert.equal(1, #entries "cc-header")
  end)

  it("by clang, whatever it is called", function()
    local link = box:path "first/cc"
    posix.unistd.link(require("kiln").which "clang", link, true)
    assert.is_false(compare(link, "", USER:format(1)))
    assert.is_false(compare(link, "", USER:format(2)))
  end)

  it("by a script", function()
    local script = box:write("bin/gcc", '#!/bin/sh\nexec gcc "$@"\n')
    posix.sys.stat.chmod(script, tonumber("755", 8))
    local argv = command(script, "-o main.o", box:write("main.c", USER:format(1)))
    cc.run(box, argv):output()
    cc.await_headers(box.folder)
    assert.same({}, entries "cc-header")
  end)
end)

it("a signal ends a compile that has a header, and leaves no object", function()
  compare("gcc", "", USER:format(1))
  local pipe = box:path "pipe"
  posix.sys.stat.mkfifo(pipe)
  local source = box:write("main.c", ('#include <lib.h>\nint a;\n#include "%s"\n'):format(pipe))
  local child = box:spawn { cc.program, unpack(command("gcc", "-o main.o", source)) }
  local writer = process.eventually(function()
    return posix.fcntl.open(pipe, posix.fcntl.O_WRONLY + posix.fcntl.O_NONBLOCK)
  end, "the compiler to open the pipe")
  child:signal "TERM"
  assert.is_not.equal(0, child:wait().status)
  posix.unistd.close(writer)
  assert.is_false(disk.exists "main.o")
end)
