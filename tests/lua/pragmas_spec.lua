-- A precompiled header is used only where it loses nothing of its text's effect.
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

-- This wrapper logs only a kernel's command. In a header's log, its line would count as a warning.
local LOGS_COMMAND = 'case "$*" in *.so*) echo "ran $*" >&2; esac; exec "$@"'

--- What three kernels that begin alike give, and whether the last used a precompiled header. The
--- first is built plainly, so the others must agree with it.
local function outcome(request, header, body, backend)
  box:write("include/h.h", header or "")
  local compiler, results, is_quick = request.compiler, {}, false
  request.compiler = { "sh", "-c", LOGS_COMMAND, "-", compiler }
  request.include_dirs, request.functions = { "include" }, { f = "int (void)" }
  for i = 1, 3 do
    local text = ("%s%s\n// %d\n"):format(header and "#include <h.h>\n" or "", body, i)
    request.source = not request.file and text or nil
    if request.file then box:write(request.file, text) end
    if i == 2 then kiln.warm(backend or "c", request):wait() end
    local artifact, failure = kiln.submit(backend or "c", request):try()
    local log = (artifact or failure).log
    results[i] = { artifact and artifact:load().f() or "refused", (log:gsub("ran [^\n]*\n", "")) }
    is_quick = log:find "%-include kiln%-prefix%.h" ~= nil
  end
  assert.same({ results[1], results[1] }, { results[2], results[3] })
  return results[1][1], is_quick
end

local SIZE = "struct s { char c; int i; }; int f(void) { return sizeof(struct s); }"
local POPPED = '#pragma pop_macro("X")\nint f(void) { return X; }'

local function pushing(directive)
  return "#define X 1\n" .. directive .. "\n#undef X\n#define X 2\n"
end

-- Each is a header, a source, and what that returns.
local LOSING = {
  ["a pushed macro"] = { pushing '#pragma push_macro("X")', POPPED, 1 },
  ["a macro pushed by _Pragma"] = {
    '#define DO(x) _Pragma(#x)\n#define PUSH(a, b) DO(a##b("X"))\n' .. pushing "PUSH(push_, macro)",
    POPPED,
    1,
  },
  ["a macro pushed by a broken line"] = {
    pushing '/* a */ %: /*\n*/ pra\\\ngma push_macro("X")',
    POPPED,
    1,
  },
  ["a macro whose pop is skipped"] = {
    pushing '#pragma push_macro("X")' .. '#if 0\n#pragma pop_macro("X")\n#endif\n',
    POPPED,
    1,
  },
  ["a poisoned name"] = {
    "#pragma GCC poison bad\n",
    "int bad; int f(void) { return 1; }",
    "refused",
  },
  ["packing pushed after a pop"] = { "#pragma pack(pop)\n#pragma pack(push, 1)\n", SIZE, 5 },
  ["packing set by _Pragma"] = { '_Pragma("pack(2)")\n', SIZE, 6 },
  ["packing popped by name"] = {
    "#pragma pack(push, a, 1)\n#pragma pack(push, b, 2)\n#pragma pack(pop, b)\n",
    SIZE,
    5,
  },
  ["a renamed symbol"] = {
    "int fast(void) { return 1; }\n#pragma redefine_extname slow fast\n",
    'int slow(void); int two(void) { return 2; } __asm__(".weak slow\\n.set slow, two");'
      .. "int f(void) { return slow(); }",
    1,
  },
  ["a weak symbol"] = { "#pragma weak g\n", "int g(void); int f(void) { return !g; }", 1 },
  ["a message"] = { '#pragma message "hello"\n', SIZE, 8 },
}

local KEEPING = {
  ["a warning of its own"] = { "#warning old\n", SIZE, 8 },
  ["balanced pragmas"] = {
    '#pragma once\n#pragma pack(push, 1)\n#pragma pack(2)\n_Pragma("pack(pop)")\n'
      .. "#pragma GCC visibility push(hidden)\n#pragma GCC visibility pop\nenum { ONCE };\n",
    "#include <h.h>\n" .. SIZE,
    8,
  },
  ["a macro that is pushed and popped"] = {
    pushing '#pragma push_macro("X")' .. '#pragma pop_macro("X")\n',
    "int f(void) { return X; }",
    1,
  },
  ["another compiler's pragmas"] = {
    "#ifdef _MSC_VER\n#pragma pack(1)\n#pragma intrinsic(abs)\n#endif\n// No #pragma isn't here.\n",
    SIZE,
    8,
  },
  ["a counter and a level"] = {
    "enum { A = __COUNTER__, B = __COUNTER__, LEVEL = __INCLUDE_LEVEL__ };\n",
    "int f(void) { return __COUNTER__ * 100 + LEVEL * 10 + __INCLUDE_LEVEL__; }",
    210,
  },
}

local SILENCES = '#pragma GCC diagnostic push\n#pragma GCC diagnostic ignored "-Wunused-variable"\n'
local UNUSED = "int f(void) { int unused; return 1; }"

for compiler, for_cpp in pairs { gcc = "g++", clang = "clang++" } do
  describe("with " .. compiler .. ", kernels agree after a header with", function()
    for cases, is_quick in pairs { [LOSING] = false, [KEEPING] = true } do
      for what, case in pairs(cases) do
        it(what, function()
          assert.same({ case[3], is_quick }, { outcome({ compiler = compiler }, case[1], case[2]) })
        end)
      end
    end

    for _, flags in ipairs { { "-Wall" }, { "-Wall", "-Werror", "-Wno-error=unused-variable" } } do
      it("a silenced warning, under " .. table.concat(flags, " "), function()
        assert.equal(1, (outcome({ compiler = compiler, flags = flags }, SILENCES, UNUSED)))
      end)
    end

    it("a silenced warning that the source turns on again", function()
      local request = { compiler = compiler, flags = { "-Werror=unused-variable" } }
      assert.equal(
        "refused",
        (outcome(request, SILENCES, "#pragma GCC diagnostic pop\n" .. UNUSED))
      )
    end)

    it("a warning of the source's own", function()
      local request = { compiler = compiler, flags = { "-Wall" } }
      assert.same({ 1, true }, { outcome(request, "int g(void);\n", UNUSED) })
    end)

    for _, severity in ipairs { "ignored", "warning", "error" } do
      it("a template in which a warning is set to " .. severity, function()
        local header = SILENCES:gsub("ignored", severity):gsub("unused%-variable", "sign-compare")
          .. "template <class T> int less(T a) { return a < 5u; }\n#pragma GCC diagnostic pop\n"
        local request = { compiler = for_cpp, flags = { severity == "ignored" and "-Wall" } }
        local value = outcome(request, header, 'extern "C" int f() { return less(1); }', "cpp")
        assert.equal(severity == "error" and "refused" or 1, value)
      end)
    end

    for what, name in pairs {
      ["the command line's"] = "GIVEN",
      ["the compiler's"] = "__linux__",
      ["those that are computed"] = "__COUNTER__",
    } do
      it("an #undef of a macro of " .. what, function()
        local request = { compiler = compiler, defines = { "GIVEN" }, flags = { "-w" } }
        local body = ("int f(void) {\n#ifdef %s\nreturn 1;\n#endif\nreturn 2; }"):format(name)
        assert.equal(2, (outcome(request, "#undef " .. name .. "\n", body)))
      end)
    end

    it("a macro of the command line's defined afresh, and it is precompiled", function()
      local request = { compiler = compiler, defines = { N = 1 }, flags = { "-DGONE", "-UGONE" } }
      local header = "#undef N\n#define N 2\n#define OWN\n#undef OWN\n"
      assert.same({ 2, true }, { outcome(request, header, "int f(void) { return N; }") })
    end)

    it("fast math between a push and a pop", function()
      local header = '#pragma GCC push_options\n#pragma GCC optimize("fast-math")\n'
        .. "inline int g() { return 1; }\n#pragma GCC pop_options\n"
      local body = 'extern "C" int f() {\n#ifdef __FAST_MATH__\nreturn 1;\n#endif\nreturn 2; }'
      assert.equal(2, (outcome({ compiler = for_cpp }, header, body, "cpp")))
    end)

    it("a use of the name of a source", function()
      local header = "enum { LENGTH = sizeof __BASE_FILE__ };\n"
      outcome({ compiler = compiler, file = "a.c" }, header, "int f(void) { return LENGTH; }")
      outcome({ compiler = compiler, name = "b" }, header, "int f(void) { return LENGTH; }")
    end)

    it("the standard library, intrinsics and OpenMP in it, and it is precompiled", function()
      local intrinsics = kiln.cpu.arch == "x86_64" and "immintrin" or "arm_neon"
      local body = "#include <%s.h>\n#include <omp.h>\n#include <vector>\n#include <string>\n"
        .. 'extern "C" int f() { return 3; }'
      local request = { compiler = for_cpp, openmp = true, flags = { "-Wall", "-O0" } }
      assert.same({ 3, true }, { outcome(request, nil, body:format(intrinsics), "cpp") })
    end)
  end)
end

it("kernels agree after a header that names a section for clang", function()
  local body = "int v = 3; extern char __start_mine[] __attribute__((weak));"
    .. "int f(void) { return __start_mine != 0; }"
  assert.equal(1, (outcome({ compiler = "clang" }, '#pragma clang section data="mine"\n', body)))
end)

it("a precompiled header that gcc passes over is not read as text", function()
  local wrapper =
    box:write("gcc.sh", '#!/bin/sh\ncase "$*" in *-shared*) X=-DX;; esac\nexec gcc $X "$@"')
  require("support.process").run { "chmod", "+x", wrapper }
  local header = "#ifdef X\nenum { LEVEL = __INCLUDE_LEVEL__ };\n#endif\n"
  assert.same(
    { 1, false },
    { outcome({ compiler = wrapper }, header, "int f(void) { return LEVEL; }") }
  )
end)

describe("a header's initialisers run in their order", function()
  local ONE = "int next();\nnamespace { int first = next(); }\n"
  local BODY = 'static int n; int next() { return ++n; } extern "C" int f() { return first; }'
  for compiler, allows_two in pairs { ["g++"] = true, ["clang++"] = false } do
    it("with " .. compiler, function()
      local two = ONE .. "int second = next();\n"
      assert.same({ 1, allows_two }, { outcome({ compiler = compiler }, two, BODY, "cpp") })
    end)

    it("and one alone is precompiled by " .. compiler, function()
      assert.same({ 1, true }, { outcome({ compiler = compiler }, ONE, BODY, "cpp") })
    end)
  end
end)
