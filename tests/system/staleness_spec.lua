-- Ways to change what a compiler gives without changing the request.
local disk = require "support.disk"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local GCC = kiln.which "gcc"
local CALLS_PART = "int part(void);\n#define VALUE part()"

local function define(name, value)
  return probe.define(box:path(name), value)
end

local function part(name, value)
  return probe.library(box:path(name), ("int part(void) { return %d; }"):format(value))
end

local function put_first_on_path(name)
  box:setenv("PATH", box:path(name) .. ":" .. os.getenv "PATH")
end

for _, compiler in ipairs { "gcc", "clang" } do
  describe("with " .. compiler .. ", a header", function()
    local function kernel(source)
      return probe.kernel(source, { compiler = compiler, include_dirs = { "first", "second" } })
    end

    it("is seen to change through another, though its size and mtime stay", function()
      box:write("second/a.h", '#include "b.h"\n')
      local inner = define("second/b.h", 1)
      probe.notices(kernel "#include <a.h>", 1, function()
        probe.edit_in_disguise(inner, "#define VALUE 2\n")
      end, 2)
    end)

    it("is shadowed from a folder that was not there, and hits once that is gone", function()
      local build = kernel "#include <deep/a.h>"
      define("second/deep/a.h", 1)
      probe.notices(build, 1, function()
        define("first/deep/a.h", 2)
      end, 2)
      disk.remove(box:path "first")
      assert.equal("1 cached", build())
    end)

    it("is seen to come and go by __has_include alone", function()
      local source = "#if __has_include(<%s.h>)\n#define VALUE 1\n#else\n#define VALUE 0\n#endif"
      box:write("first/going.h", "")
      probe.notices(kernel(source:format "coming"), 0, function()
        box:write("first/coming.h", "")
      end, 1)
      probe.notices(kernel(source:format "going"), 1, function()
        os.remove(box:path "first/going.h")
      end, 0)
    end)
  end)
end

describe("a header", function()
  local function kernel(request)
    return probe.kernel("#include <a.h>", request or { include_dirs = { "first", "second" } })
  end

  it("hits again in each of its older versions", function()
    for _, outcome in ipairs { "compiled", "cached" } do
      for value = 1, 3 do
        define("first/a.h", value)
        assert.equal(value .. " " .. outcome, kernel()())
      end
    end
  end)

  it("is followed through a link that is retargeted", function()
    define("two.h", 2)
    probe.link(define("one.h", 1), box:path "first/a.h")
    probe.notices(kernel(), 1, function()
      probe.link("../two.h", box:path "first/a.h")
    end, 2)
  end)

  it("is followed through a linked folder, and .. beyond it", function()
    for value = 1, 2 do
      define(value .. "/a.h", value)
      box:write(value .. "/sub/a.h", '#include "../a.h"\n')
    end
    probe.link("1/sub", box:path "first")
    probe.notices(kernel(), 1, function()
      probe.link("2/sub", box:path "first")
    end, 2)
  end)

  it("is shadowed when a dangling link gains its target", function()
    define("second/a.h", 1)
    disk.make_folder(box:path "elsewhere")
    probe.link("../elsewhere/a.h", box:path "first/a.h")
    probe.notices(kernel(), 1, function()
      define("elsewhere/a.h", 2)
    end, 2)
  end)

  it("is seen to change when its folder is swapped for an old one", function()
    define("first/a.h", 1)
    define("spare/a.h", 2)
    probe.notices(kernel(), 1, function()
      assert(os.rename("first", "gone") and os.rename("spare", "first"))
    end, 2)
  end)

  it("is sought where CPATH points, from the current folder", function()
    define("one/a.h", 1)
    define("two/a.h", 2)
    box:setenv("CPATH", "one")
    probe.notices(kernel {}, 1, function()
      box:setenv("CPATH", "two")
    end, 2)
  end)
end)

describe("a file that only flags name", function()
  local function notices_edit(name, format, source, flags)
    box:write(name, format:format(1))
    probe.notices(probe.kernel(source, { flags = flags }), 1, function()
      probe.edit_in_disguise(box:path(name), format:format(2))
    end, 2)
  end

  it("is seen as a response file inside another", function()
    box:write("outer", "@inner")
    notices_edit("inner", "-DVALUE=%d", "", { "@outer" })
  end)

  it("is seen as the preprocessor's response file", function()
    notices_edit("options", "-DVALUE=%d", "", { "-Wp,@options" })
  end)

  it("is seen as gcc's specs", function()
    notices_edit("specs", "*cpp:\n+ -DVALUE=%d\n", "", { "-specs=specs" })
  end)

  it("is seen when the assembler includes it", function()
    local source = [[
      __asm__(".section .rodata; blob: .incbin \"blob\"; .text");
      extern const char blob[] __attribute__((visibility("hidden")));
      #define VALUE blob[0] - '0']]
    notices_edit("data/blob", "%d", source, { "-Wa,-I,data" })
  end)

  it("is seen as a linker script", function()
    local source = [[
      int part(void); int part1(void) { return 1; } int part2(void) { return 2; }
      #define VALUE part()]]
    notices_edit("script.ld", "HIDDEN(part = part%d);", source, { "script.ld" })
  end)

  it("is seen as a version script", function()
    local build = probe.kernel("#define VALUE 1", { flags = { "-Wl,--version-script=versions" } })
    box:write("versions", "{ global: value; local: *; };")
    assert.equal("1 compiled", build())
    box:write("versions", "{ global: other; local: *; };")
    assert.equal("load", box.failure(build).kind)
  end)
end)

describe("a library", function()
  local function kernel()
    return probe.kernel(CALLS_PART, { lib_dirs = { "first", "second" }, libs = { "part" } })
  end

  for change, name in pairs {
    ["rebuilt"] = "second/libpart.a",
    ["shadowed from an earlier folder"] = "first/libpart.a",
    ["shadowed by a shared one beside it"] = "second/libpart.so",
  } do
    it("is seen to be " .. change, function()
      part("second/libpart.a", 1)
      probe.notices(kernel(), 1, function()
        part(name, 2)
      end, 2)
    end)
  end
end)

describe("a tool", function()
  it("is seen to be swapped behind the same name and version", function()
    probe.wrapper(box:path "bin/gcc", GCC, "-DVALUE=1")
    put_first_on_path "bin"
    probe.notices(probe.kernel "", 1, function()
      probe.wrapper(box:path "bin/gcc", GCC, "-DVALUE=2")
    end, 2)
  end)

  it("is not taken for an identical wrapper elsewhere", function()
    for value = 1, 2 do
      probe.wrapper(
        box:path(value .. "/cc"),
        GCC,
        '-DVALUE=$(basename $(dirname $(realpath "$0")))'
      )
    end
    probe.link("1/cc", box:path "cc")
    probe.notices(probe.kernel("", { compiler = "./cc" }), 1, function()
      probe.link("2/cc", box:path "cc")
    end, 2)
  end)

  it("is seen to change when only its interpreter's interpreter does", function()
    local interpreter = '#!/bin/sh\nshift 2\nexec gcc -DVALUE=%d "$@"\n'
    box:write("cc", "#!" .. box:write("outer", "#!" .. box:path "inner" .. "\n") .. "\n")
    box:write("inner", interpreter:format(1))
    probe.notices(probe.kernel("", { compiler = "./cc" }), 1, function()
      box:write("inner", interpreter:format(2))
    end, 2)
  end)

  local EXTERNAL = [[
    __asm__(".ifndef SHIFT; SHIFT = 1; .endif; .section .rodata; number: .byte SHIFT; .text");
    extern const char number[] __attribute__((visibility("hidden")));
    int part(void);
    #define VALUE (number[0] * part())]]
  for tool, arguments in pairs { as = "--defsym SHIFT=2", ld = "--wrap part" } do
    it("that the driver runs is seen to be shadowed: " .. tool, function()
      local text = "int part(void) { return 1; } int __wrap_part(void) { return 2; }"
      local real, library = kiln.which(tool), probe.library(box:path "libpart.a", text)
      put_first_on_path "bin"
      probe.notices(probe.kernel(EXTERNAL, { libs = { library } }), 1, function()
        probe.wrapper(box:path("bin/" .. tool), real, arguments)
      end, 2)
    end)
  end
end)

describe("a name on PATH", function()
  local NEXT_MATCH = [[#!/bin/sh
    IFS=:
    for folder in $PATH; do
      if test "$folder" != "${0%/*}" -a -x "$folder/tool"; then exec "$folder/tool"; fi
    done
    echo none]]

  local function tool(folder, value)
    return box:write(folder .. "/tool", "#!/bin/sh\necho " .. value)
  end

  local function set_path(folders)
    box:setenv("PATH", "/usr/bin:/bin:" .. folders:gsub("%w+", box:path "%0"))
  end

  it("is shadowed by a new file in an earlier folder", function()
    tool("b", 1)
    set_path "a:b"
    probe.notices(probe.script "tool", 1, function()
      tool("a", 2)
    end, 2)
  end)

  it("is shadowed when an earlier file becomes executable", function()
    tool("b", 1)
    process.run { "chmod", "-x", tool("a", 2) }
    set_path "a:b"
    probe.notices(probe.script "tool", 1, function()
      process.run { "chmod", "+x", box:path "a/tool" }
    end, 2)
  end)

  for case, paths in pairs {
    ["is shadowed by a new folder"] = { "one", 1, "two:one" },
    ["follows the folders' order"] = { "one:two", 1, "two:one" },
    ["is followed past a wrapper of the same name"] = { "wrap:one:two", 1, "wrap:two:one" },
    ["is found behind a wrapper that had found none"] = { "wrap:empty", "none", "wrap:two" },
    ["is found behind a wrapper that had come last"] = { "wrap", "none", "wrap:two" },
  } do
    it(case, function()
      tool("one", 1)
      tool("two", 2)
      box:write("wrap/tool", NEXT_MATCH)
      set_path(paths[1])
      probe.notices(probe.script "tool", paths[2], function()
        set_path(paths[3])
      end, 2)
    end)
  end

  it("is seen to appear, where it was sought in vain", function()
    tool("a", 2)
    probe.notices(probe.script "tool || echo 1", 1, function()
      set_path "a"
    end, 2)
  end)
end)
