-- These tests check when headers are precompiled, and that doing so changes no result.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local payback = require "kiln.plugins.lib.cc.payback"
local prefix = require "kiln.plugins.lib.source.prefix"

local box = require "support.sandbox"(before_each, after_each)

local function header_count()
  local count = 0
  for _, folder in ipairs(disk.list(box.cache .. "/v1/objects")) do
    count = count + (disk.exists(folder .. "/kiln-prefix.h.gch") and 1 or 0)
  end
  return count
end

for backend, compilers in pairs { c = { "gcc", "clang" }, cpp = { "g++", "clang++" } } do
  for _, compiler in ipairs(compilers) do
    describe("with " .. compiler, function()
      local function request(number, start)
        return {
          source = (start or "#include <value.h>\n#include <stddef.h>\n")
            .. (backend == "cpp" and 'extern "C" ' or "")
            .. ("int f(void) { return VALUE + %d; }\n"):format(number)
            .. '#ifdef __cplusplus\nextern "C"\n#endif\nconst char *from(void) { return __BASE_FILE__; }',
          include_dirs = { "include" },
          compiler = { "sh", "-c", 'echo "ran $*" >&2; exec "$@" -H', "-", compiler },
          flags = { "-g", "-Wall", "-Werror", "-Wl,-O1" },
          functions = { f = "int (void)", from = "const char *(void)" },
        }
      end

      -- It has no include guard.
      local function write_header(value, extra)
        local text = "enum { VALUE = %d };\n%s"
        box:write("include/value.h", text:format(value, extra or ""))
      end

      -- The log has the command that ran and, from -H, each header that it parsed.
      local function used_header(artifact)
        assert.matches("^kernel%.cp*$", require("ffi").string(artifact:load().from()))
        local last_step = artifact.log:match ".*ran (.*)"
        return last_step:find "%-include kiln%-prefix%.h" ~= nil
          and not last_step:find "\n%.+ [^\n]*value%.h"
      end

      it("a header that warns, as PyTorch's do, is used, and its warning is in the log", function()
        write_header(1, '#pragma GCC diagnostic ignored "-Wunused"\n#warning from the header\n')
        local warned = request(1)
        warned.flags = { "-Wall" }
        warned.source = warned.source .. "\n#warning from the kernel"
        kiln.warm(backend, warned):wait()
        local artifact = kiln.build(backend, warned)
        assert.is_true(used_header(artifact))
        assert.matches(
          "warning: [^\n]*from the header.*warning: [^\n]*from the kernel",
          artifact.log
        )
      end)

      it("a lone kernel builds none, however often it is rebuilt", function()
        for value = 1, 3 do
          write_header(value)
          assert.equal(value, kiln.load(backend, request(0)).f())
        end
        assert.equal(0, header_count())
      end)

      it("a lone kernel uses one that was asked for ahead, unless that has gone stale", function()
        write_header(1)
        assert.is_false(
          kiln.config.patch({ compile = "never" }, kiln.warm, backend, request(0)):wait()
        )
        assert.is_false(kiln.warm(backend, request(0, "int first;\n")):wait())
        assert.is_false(kiln.warm(backend, request(0, "#include <absent.h>\n")):wait())
        assert.equal(0, header_count())
        assert.is_true(kiln.warm(backend, request(0)):wait())
        local artifact = kiln.build(backend, request(0))
        assert.same(
          { "compiled", true, 1 },
          { artifact.outcome, used_header(artifact), header_count() }
        )
        write_header(2)
        artifact = kiln.build(backend, request(0))
        assert.same({ 2, false, 1 }, { artifact:load().f(), used_header(artifact), header_count() })
      end)

      it("a batch shares one, and an edit to what is in it is seen", function()
        for round, value in ipairs { 10, 20 } do
          write_header(value)
          local futures = {}
          -- The second batch may have to repay the greatest price that a measurement can set.
          for i = 1, round == 1 and 8 or 36 do
            futures[i] = kiln.submit(backend, request(i))
          end
          for i, artifact in ipairs(kiln.wait(futures)) do
            assert.equal(value + i, artifact:load().f())
          end
          assert.is_true(used_header(kiln.build(backend, request(100))))
          assert.equal(round, header_count())
        end
      end)

      it("it serves on when its files are touched", function()
        write_header(10)
        kiln.warm(backend, request(1)):wait()
        require("support.process").run { "touch", "-d", "2001-01-01", "include/value.h" }
        assert.is_true(used_header(kiln.build(backend, request(3))))
      end)

      it("lines and columns in errors stay right", function()
        write_header(1)
        local start =
          "// top\n/* two\nlines */ #include <value.h> // why\r\n\n#include <stddef.h>\n"
        local warned =
          request(2, start .. "#warning here\nenum { LINE = __LINE__ };\n#define VALUE LINE\n")
        warned.flags[3] = "-Wall"
        kiln.warm(backend, warned):wait()
        local artifact = kiln.build(backend, warned)
        assert.is_true(used_header(artifact))
        assert.matches("kernel%.cp*:6:2: warning", artifact.log)
        assert.equal(7 + 2, artifact:load().f())
        warned.source = start .. "\n\n#error\n"
        local failure = box.failure(kiln.build, backend, warned)
        assert.matches("\nkernel%.cp*:8:2: error", failure.message)
        assert.is_nil(box.commands(failure):find "kiln%-prefix")
      end)

      it("a header that leaves visibility or a diagnostic set has the same effect", function()
        write_header(0, "#pragma GCC visibility push(default)")
        for i = 1, 3 do
          local asked = request(i)
          asked.flags = { "-fvisibility=hidden", "-w" }
          if i == 2 then kiln.warm(backend, asked):wait() end
          assert.equal(i, kiln.load(backend, asked).f())
        end
        write_header(0, '#pragma GCC diagnostic error "-Wunused-variable"')
        for i = 1, 3 do
          local asked = request(i, "#include <value.h>\nvoid g(void) { int unused; }\n")
          asked.flags = {}
          if i == 2 then kiln.warm(backend, asked):wait() end
          assert.equal("compile", box.failure(kiln.build, backend, asked).kind)
        end
      end)

      for pragma, probe in pairs {
        ["scalar_storage_order big-endian"] = "static union { int i; char c; } u = { 1 };\n#define SEEN u.c",
        ["pack(1)"] = "struct s { char c; int i; }; enum { SEEN = sizeof(struct s) };",
        ['GCC target("avx2")'] = "#ifdef __AVX2__\nenum { SEEN = 1 };\n#else\nenum { SEEN = 0 };\n#endif",
        ['GCC optimize("fast-math")'] = "static volatile double z;\n#define SEEN (z / z != z / z)",
      } do
        it("a header that leaves #pragma " .. pragma .. " set has the same effect", function()
          if pragma:find "avx2" and kiln.cpu.arch ~= "x86_64" then
            return pending "optional: x86"
          end
          write_header(0, "#pragma " .. pragma)
          local seen = {}
          for i = 1, 2 do
            local asked =
              request(0, ("#include <value.h>\n%s\n#define VALUE SEEN // %d\n"):format(probe, i))
            asked.flags, asked.isa = { "-w" }, "scalar"
            if i == 2 then kiln.warm(backend, asked):wait() end
            seen[i] = kiln.load(backend, asked).f()
          end
          assert.equal(seen[1], seen[2])
        end)
      end
    end)
  end
end

describe("a precompiled header", function()
  local function build(includes, number)
    local source = includes:gsub("%S+", "#include <%0.h>\n") .. "int n = " .. number .. ";"
    return kiln.build("c", { source = source })
  end

  for compiler, sources in pairs { gcc = 4, clang = 2 } do
    it(("is built by %s for source %d, when they come singly"):format(compiler, sources), function()
      for i = 1, sources do
        assert.equal(0, header_count())
        kiln.build(
          "c",
          { source = "#include <stdio.h>\nint n = " .. i .. ";", compiler = compiler }
        )
      end
      assert.equal(1, header_count())
    end)
  end

  it("is not built for a batch that is too small to repay it", function()
    local futures = {}
    for i = 1, 3 do
      futures[i] = kiln.submit("c", { source = "#include <stdio.h>\nint n = " .. i .. ";" })
    end
    kiln.wait(futures)
    assert.equal(0, header_count())
  end)

  it("is priced by what was measured for it", function()
    local jobs = kiln.config.jobs
    for name, cost in pairs { cheap = 1, dear = 20 } do
      payback.record(name, { seconds = 2 })
      payback.record(name, { seconds = 1, first_seconds = cost })
    end
    assert.same({ waiting = 1, cost = 1, saving = 1 }, payback.of("cheap", "gcc"))
    assert.equal(19 + (jobs - 1) * 10, payback.of("dear", "clang").waiting)
    for _ = 1, 16 do
      payback.record("dear", { seconds = 9, group_size = 16 })
    end
    assert.equal(18 + (jobs - 1) * 10, payback.of("dear", "clang").waiting)
    for _ = 1, 17 do
      payback.record("dear", { seconds = 3 })
    end
    assert.equal(1, payback.of("dear", "clang").waiting)
  end)

  it("has clang instantiate the standard library's templates, and no others", function()
    local driver = 'clang++ -### "$@" 2>&1 | grep -c pch-instantiate >> %s; exec clang++ "$@"'
    local function instantiates(header, folders)
      local log = box:write("runs", "")
      local request = {
        source = ("#include <%s>\n"):format(header),
        include_dirs = folders,
        compiler = { "sh", "-c", driver:format(log), "-" },
      }
      kiln.warm("cpp", request):wait()
      return disk.read(log):find "1" ~= nil
    end
    box:write("own/vector", "")
    assert.is_true(instantiates "vector")
    assert.is_false(instantiates "ext/algorithm")
    assert.is_false(instantiates("vector", { "own" }))
  end)

  it("covers what differing sources have in common, and is not made anew for each", function()
    for i, includes in ipairs {
      "stdio math time",
      "stdio math errno",
      "stdio math time",
      "stdio math",
      "stdio math errno",
    } do
      build(includes, i)
    end
    assert.equal(1, header_count())
  end)

  it("is built though a header leaves a warning silenced", function()
    box:write("quiet.h", '#pragma GCC diagnostic push\n#pragma GCC diagnostic ignored "-Wshadow"\n')
    for i = 1, 4 do
      kiln.build(
        "c",
        { source = "#include <quiet.h>\nint n = " .. i .. ";", include_dirs = { "." } }
      )
    end
    assert.equal(1, header_count())
  end)

  for watch, count in pairs { [true] = 1, [false] = 0 } do
    local name = "that leaves a pragma in force is tried %d times for six kernels (watch = %s)"
    it(name:format(count, watch), function()
      box:write("packed.h", "#pragma pack(1)\n")
      local compiler =
        box:write("cc", '#!/bin/sh\necho "$*" >> ' .. box:path "runs" .. '; exec gcc "$@"')
      kiln.config.patch({ watch = watch }, function()
        for i = 1, 6 do
          local source =
            '#include <packed.h>\n_Static_assert(sizeof(struct { char c; int i; }) == 5, "%d");'
          kiln.build(
            "c",
            { source = source:format(i), include_dirs = { "." }, compiler = compiler }
          )
        end
      end)
      assert.equal(
        count,
        select(2, disk.read(box:path "runs"):gsub("%-o kiln%-prefix%.h%.gch", ""))
      )
    end)
  end

  it("passes its inputs on to a kernel's entry, which outlives it", function()
    kiln.warm("c", { source = "#include <stdio.h>" }):wait()
    local key = build("stdio", 2).key
    for _, folder in ipairs(disk.list(box.cache .. "/v1/objects")) do
      if disk.exists(folder .. "/kiln-prefix.h.gch") then disk.remove(folder) end
    end
    assert.equal(0, box:kiln("cache", "prune").status)
    assert.equal("cached", build("stdio", 2).outcome)
    local inputs =
      json.encode(json.decode(box:kiln("cache", "show", key, "--json").stdout)[1].inputs)
    assert.matches("/usr/include/stdio.h", inputs, 1, true)
  end)

  for source, expected in pairs {
    ["\n  # include<a>\n#include <b/c.h> /* x */\nint x;\n#include <d>"] = { "a", "b/c.h" },
    ["#define X\n#include <a>"] = {},
    ['#include <a>\n#include "b"\n#include <c>'] = { "a" },
    ["// joined \\\n#include <a>"] = {},
    ["/* #include <a> */"] = {},
    ["#include <a> \\\n junk"] = {},
    ["#include <a>\r\n#include <b>\r\n"] = { "a", "b" },
  } do
    it("takes " .. #expected .. " from " .. source:gsub("[%s#]", " "), function()
      local found = {}
      for i, include in ipairs(prefix.leading_includes(source)) do
        found[i] = include.header
      end
      assert.same(expected, found)
    end)
  end
end)
