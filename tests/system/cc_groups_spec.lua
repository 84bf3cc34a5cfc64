-- C and C++ kernels that are compiled as a group behave as they do when each is compiled alone.
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"
local together = require "support.together"

local box = require "support.sandbox"(before_each, after_each)

local F = { f = "int (void)" }
local CXX = { gcc = "g++", clang = "clang++" }

before_each(function()
  box:setenv("KILN_JOBS", 1)
end)

local function header(text)
  box:write("include/lib.h", "#pragma once\n" .. text .. "\n")
  probe.age()
end

local function run(...)
  return process.start({ ... }):output()
end

local function exports(artifact)
  local listed = run("nm", "-D", "--defined-only", "--format=just-symbols", artifact:path())
  return (listed:gsub("\n", " "))
end

for _, family in ipairs { "gcc", "clang" } do
  --- Builds sources or requests together, and gives each one's artifact or error.
  local function build(backend, list, common)
    local futures = together(function()
      local started = {}
      for i, item in ipairs(list) do
        local request = type(item) == "string" and { source = item } or item
        request.compiler = backend == "c" and family or CXX[family]
        request.functions = request.functions or F
        request.group = request.group ~= false
        for name, value in pairs(common or {}) do
          request[name] = value
        end
        started[i] = kiln.submit(backend, request)
      end
      return started
    end)
    local results = {}
    for i, future in ipairs(futures) do
      local artifact, failure = future:try()
      results[i] = artifact or failure
    end
    return results
  end

  --- Gives each kernel's value and the size of its group, or the kind of its error.
  local function values(...)
    local list = {}
    for i, result in ipairs(build(...)) do
      list[i] = result.kind or ("%d/%d"):format(result:load().f(), result.group_size or 1)
    end
    return table.concat(list, " ")
  end

  --- Builds a source between two harmless ones, which begin with the same includes.
  local function among_others(backend, prefix, source, common)
    local linkage = backend == "cpp" and 'extern "C" ' or ""
    local function harmless(value)
      return ("%s%sint f(void) { return %d; } /* %s */"):format(
        prefix,
        linkage,
        value,
        kiln.hash(source)
      )
    end
    return values(backend, { harmless(1), prefix .. source, harmless(2) }, common)
  end

  describe("with " .. family, function()
    it("C kernels with the same names keep their own, and their statics and macros", function()
      local SOURCE = [[
        #include <stddef.h>
        #define STEP %d
        typedef struct pair { struct inner { int a; } in; enum { FIRST = STEP, SECOND } e; } pair;
        static const int table[] = { FIRST, SECOND }, *const first = table;
        static int calls, twice(int);
        static int (*operation)(int) = twice;
        int total[3];
        static int twice(int x) { return 2 * x; }
        int f(void) { pair p = { { *first }, SECOND }; return total[0] += operation(p.in.a) + calls++; }
        int unlisted(void) { return STEP; }]]
      local built = build("c", { SOURCE:format(1), SOURCE:format(2), SOURCE:format(3) })
      for i, artifact in ipairs(built) do
        assert.equal(3, artifact.group_size)
        assert.equal("f total unlisted", exports(artifact))
        assert.matches("0c B total", run("nm", "-DS", artifact:path()))
        assert.equal(2 * i, artifact:load().f())
        assert.equal(4 * i + 1, artifact:load().f())
      end
    end)

    it("C++ kernels keep their templates, structures and constants", function()
      local SOURCE = [[
        #include <numeric>
        #include <vector>
        using namespace std;
        namespace { constexpr int base = %d; }
        namespace detail { struct Sum { int value = 0; void put(int x) { value += x; } }; }
        enum class Mode : int { plain, doubled };
        using Row = vector<int>;
        template <typename T, int N = 2> static T scaled(T x) { return x * N; }
        static const int extra[] = { 1, 2 };
        int counter = 5;
        extern "C" int f() {
          Row row(3, base);
          detail::Sum sum;
          #pragma omp parallel for
          for (int i = 0; i < 3; i++) row[i] = scaled(row[i]);
          sum.put(accumulate(row.begin(), row.end(), extra[0]));
          return sum.value + counter++;
        }
        extern "C" { int g() { return 0; } }]]
      local built = build("cpp", { SOURCE:format(1), SOURCE:format(2) }, { openmp = true })
      for i, artifact in ipairs(built) do
        assert.equal(2, artifact.group_size)
        assert.equal("counter f g", exports(artifact))
        assert.equal(6 * i + 6, artifact:load().f())
      end
    end)

    it("a header's statics and macros are each kernel's own", function()
      header '#define EXPORT extern "C" int\n#define SIZE 1\ninline int next() { static int n; return ++n; }'
      local sources = {
        "#include <lib.h>\n#undef SIZE\n#define SIZE 20\nEXPORT f() { return next() + SIZE; }",
        "#include <lib.h>\nEXPORT f() { return next() + SIZE; }",
        "#include <lib.h>\nstatic int zero;\n#include <lib.h>\nEXPORT f() { return next() + zero; }",
        "#include <lib.h>\nstatic int one = 1;\n#include <lib.h>\nEXPORT f() { return next() + one; }",
      }
      assert.equal("21/2 2/2 1/2 2/2", values("cpp", sources, { include_dirs = "include" }))
    end)

    it("a library has none of its neighbours' code, and the key that it has alone", function()
      local function source(text)
        return ('const char *f(void) { return "%s"; }'):format(text)
      end
      local built = build("c", { source "the first text", source "the second text" })
      assert.equal(2, built[1].group_size)
      assert.not_matches("kiln_", run("nm", built[1]:path()))
      if family == "gcc" then assert.not_matches("the second text", built[1]:read()) end
      local alone = kiln.build("c", { source = source "the first text", compiler = family })
      assert.same({ "cached", built[1].key }, { alone.outcome, alone.key })
    end)

    it("__FILE__, __LINE__ and __func__ are the kernel's own", function()
      local SOURCE = [[#include <stdio.h>
        %s
        extern "C" const char *f() {
          static char text[999];
          snprintf(text, sizeof text, "%%s:%%d:%%s", __FILE__, __LINE__, __func__);
          return text;
        }]]
      local file = box:write("mine.cpp", SOURCE:format "")
      local list = { SOURCE:format "", SOURCE:format "\n\n", { file = file } }
      local places = {}
      for i, artifact in ipairs(build("cpp", list, { functions = { f = "const char *(void)" } })) do
        assert.equal(3, artifact.group_size)
        places[i] = require("ffi").string(artifact:load().f())
      end
      assert.same({ "kernel.cpp:5:f", "kernel.cpp:7:f", file .. ":5:f" }, places)
    end)

    it("debugging information gives a kernel's own lines", function()
      local long = "volatile int v;\nint f(void) { " .. ("v++; "):rep(2000) .. "return 0; }"
      local short = "\n\n\n\nint f(void) { return 7; }"
      local built = build("c", { long, short, "\n" .. short }, { flags = { "-g" } })
      for i = 2, 3 do
        assert.equal(3, built[i].group_size)
        assert.equal(7, built[i]:load().f())
        local address = run("nm", "-D", built[i]:path()):match "(%x+) T f%f[%W]"
        assert.matches("/kernel%.c:" .. i + 3, run("addr2line", "-e", built[i]:path(), address))
      end
    end)

    it("a kernel with an error or a warning has the log that it has alone", function()
      local sources = {
        "int f(void) { return 1; }",
        "int f(void) { return missing; }",
        "int f(void) { int spare; return 3; }",
        "static const int unused = 1;\nint f(void) { return 4; }",
        "static inline int unused(void) { return 1; }\nint f(void) { return 5; }",
        "int f(void) {\n  volatile int x = 0;\n  if (x)\n    x++;\n    x++;\n  return x;\n}",
        "int f(void) { return 7; }",
      }
      local flags = { "-Wall" }
      local built = build("c", sources, { flags = flags })
      for i, source in ipairs(sources) do
        local request = { source = source, compiler = family, flags = flags }
        local alone, failure = kiln.config.patch({ cache = false }, kiln.submit, "c", request):try()
        assert.equal((alone or failure).log, built[i].log)
      end
      assert.truthy(built[1].group_size and built[7].group_size)
    end)

    it("a header's warnings begin each log, and no neighbour hides one", function()
      header "#warning careful\nstatic int helper(void) { return 3; }"
      local common = { include_dirs = "include", flags = { "-Wall" } }
      local IGNORES = "#include <lib.h>\nint f(void) { return %d; }"
      local built = build("c", { IGNORES:format(1), IGNORES:format(2) }, common)
      assert.equal(2, built[2].group_size)
      assert.matches("kernel%.c:1.*careful.*helper", built[2].log)
      built = build(
        "c",
        { IGNORES:format(3), "#include <lib.h>\nint f(void) { return helper(); }" },
        common
      )
      assert.matches("helper", built[1].log)
      assert.not_matches("helper", built[2].log)
    end)

    it("requests that differ in their defines share a group, unless a header sees those", function()
      header "#ifdef WIDE\nenum { WIDTH = 8 };\n#else\nenum { WIDTH = 4 };\n#endif"
      local function requests(name)
        local list = {}
        for i = 1, 3 do
          local source = ("#include <lib.h>\nint f(void) { return WIDTH * %s; }"):format(name)
          list[i] = { source = source, defines = { [name] = i } }
        end
        return list
      end
      assert.equal("4/3 8/3 12/3", values("c", requests "N", { include_dirs = "include" }))
      assert.equal("8/1 16/1 24/1", values("c", requests "WIDE", { include_dirs = "include" }))
    end)

    it("code that a known conditional leaves out keeps no source from a group", function()
      local SOURCE = [[
        /* A tuner defines N. */ #include <stddef.h>
        #ifndef N
        enum { N = 4 };
        #endif
        #if 0
        #pragma pack(1)
        #if UNKNOWN
        {
        #else
        #endif
        #elif defined UNKNOWN
        enum { BASE = 0 };
        #else
        enum { BASE = 100 };
        #endif
        #if defined(__cplusplus)
        extern "C" {
        #endif
        int g(void) { return N; }
        #if !defined __cplusplus
        #else
        }
        #endif
        #ifdef __cplusplus
        extern "C"
        #endif
        int f(void) { return BASE * g() + __LINE__; }]]
      for _, backend in ipairs { "c", "cpp" } do
        local requests = {}
        for i = 1, 2 do
          requests[i] = { source = SOURCE, defines = { N = i } }
        end
        assert.equal("127/2 227/2", values(backend, requests))
      end
    end)

    it("a C++ compiler builds a request for C alone", function()
      local SOURCE = '#ifdef __cplusplus\nextern "C"\n#endif\nint f(void) { return %d; }'
      local common = { compiler = CXX[family], flags = { "-w" } }
      assert.equal("1/1 2/1", values("c", { SOURCE:format(1), SOURCE:format(2) }, common))
    end)

    it("a C source that its headers could tell from one alone is compiled alone", function()
      header [[
        #define TEXT_OF(x) #x
        #define TEXT(x) TEXT_OF(x)
        #define NEXT __COUNTER__
        #define WHERE __func__
        #define EARLY __attribute__((constructor))
        #define PACK _Pragma("pack(1)")
        #define HIDES static int hidden; static
        extern int declared;
        struct known { int a; };]]
      for source, expected in pairs {
        ["int f(void) { return NEXT; }"] = "0/1",
        ["int f(void) { return sizeof WHERE; }"] = "2/1",
        ["int f(void) { const char *volatile s = TEXT(f); return s[0]; }"] = "102/1",
        ["static int n; EARLY static void set(void) { n = 9; } int f(void) { return n; }"] = "9/1",
        ["int f(void) { PACK struct { char c; int i; } s; return sizeof s; }"] = "5/1",
        ["HIDES int shown; int f(void) { return hidden + shown; }"] = "0/1",
        ["int declared = 6; int f(void) { return declared; }"] = "6/1",
        ["struct known { char c; }; int f(void) { return 0; }"] = "compile",
        ["int abs(int x) { return 8; } int f(void) { return 3; }"] = "3/1",
      } do
        local found = among_others("c", "#include <lib.h>\n", source, { include_dirs = "include" })
        assert.equal("1/2 " .. expected .. " 2/2", found, source)
      end
    end)

    it("a C++ source that a namespace would change is compiled alone", function()
      header [[
        inline int pick(int) { return 4; }
        struct Noisy { constexpr Noisy() {} ~Noisy() { pick(0); } };
        template <class T> struct Holder { static inline int value = pick(T::n); };
        typedef int number;]]
      for source, expected in pairs {
        ['static int pick(double) { return 5; } extern "C" int f() { return pick(1); }'] = "4/1",
        ['static int n = pick(1); extern "C" int f() { return n; }'] = "4/1",
        ['static Noisy noisy; extern "C" int f() { return 3; }'] = "3/1",
        ['struct S { static inline volatile int n; }; extern "C" int f() { return S::n; }'] = "0/1",
        ['number mangled() { return 6; } extern "C" int f() { return mangled(); }'] = "6/1",
        ['struct S {}; extern "C" int f() { try { throw S(); } catch (S) { return 7; } }'] = "7/1",
      } do
        local found =
          among_others("cpp", "#include <lib.h>\n", source, { include_dirs = "include" })
        assert.equal("1/2 " .. expected .. " 2/2", found, source)
      end
    end)

    it("no group hides a function from a template, or runs a template's initialiser", function()
      header [[
        struct Value {};
        template <class T> auto call(T v, int) -> decltype(hook(v)) { return hook(v); }
        template <class T> int call(T, long) { return 0; }
        inline volatile int runs;
        template <class T> struct Holder { static inline int value = runs = 9; };]]
      local common = { include_dirs = "include" }
      local hook =
        'static int hook(Value) { return 5; } extern "C" int f() { return call(Value(), 0); }'
      assert.matches(" 5/1 ", among_others("cpp", "#include <lib.h>\n", hook, common))
      local sources = {
        '#include <lib.h>\nextern "C" int f() { return Holder<int>::value; }',
        '#include <lib.h>\nextern "C" int f() { return runs; }',
      }
      assert.equal("9/1 0/1", values("cpp", sources, common))
    end)

    it("with pure_statics, each kernel has a template's static of its own", function()
      header [[
        inline volatile int seed = 9;
        template <class T> struct Holder { static inline int value = seed; };]]
      local source = '#include <lib.h>\nextern "C" int f() { return Holder<int>::value += %d; }'
      local common = { include_dirs = "include", pure_statics = true }
      assert.equal("10/2 11/2", values("cpp", { source:format(1), source:format(2) }, common))
    end)

    it("a kernel that redefines a header's macro is warned", function()
      header "#define SIZE 1"
      local built = build("c", {
        "#include <lib.h>\n#define SIZE 2\nint f(void) { return SIZE; }",
        "#include <lib.h>\n#ifndef SIZE\n#define SIZE 3\n#endif\nint f(void) { return SIZE; }",
        "#include <lib.h>\n#undef SIZE\n#define SIZE 4\nint f(void) { return SIZE; }",
      }, { include_dirs = "include" })
      assert.matches("redefined", built[1].log)
      assert.same({ 2, 2 }, { built[2].group_size, built[3].group_size })
    end)

    it("a using-directive in a function finds what it finds alone", function()
      header "inline int pick(int) { return 4; }\nnamespace lib { inline int best(int) { return 5; } }"
      for helper, body in pairs {
        ["namespace own { inline int pick(char) { return 0; } }"] = "using namespace own; return pick(1);",
        ["inline int best(char) { return 0; }"] = "using namespace lib; return best(1) - 1;",
      } do
        local source = ('%s extern "C" int f() { %s }'):format(helper, body)
        local found =
          among_others("cpp", "#include <lib.h>\n", source, { include_dirs = "include" })
        assert.equal("1/2 4/1 2/2", found, source)
      end
    end)

    it("a C++ function that is renamed keeps its name for the headers", function()
      header [[
        #define WHERE __func__
        struct Base { int step() { return 7; } };
        template <class T> int call(T t) { return t(Base()); }]]
      for body, expected in pairs {
        ["return sizeof WHERE;"] = " 2/1 ",
        ["return call([](auto x) { if constexpr (requires { x.step(); }) return 7; return 0; });"] = " 7/1 ",
      } do
        local source = ('extern "C" { int step() { return 0; } int f() { %s } }'):format(body)
        local common = { include_dirs = "include", flags = { "-std=c++20" } }
        assert.matches(expected, among_others("cpp", "#include <lib.h>\n", source, common))
      end
    end)

    it("a header's template sees a kernel's own type as it does alone", function()
      header [[
        namespace lib {
          template <class T> int weight(const T &) { return 0; }
          template <class T> int total(T &t) { return weight(t); }
        }
        template <class T> int weight(T &) { return 7; }]]
      local source = 'extern "C" int f() { struct Item {} item; return lib::total(item); }'
      local found = among_others("cpp", "#include <lib.h>\n", source, { include_dirs = "include" })
      assert.equal("1/2 7/1 2/2", found)
    end)

    it("a call to a missing function is an error, even from one that nothing calls", function()
      header "int missing(void);"
      local common = { include_dirs = "include", flags = { "-O0" } }
      local SOURCE = "%s int spare(void) { return missing(); } int f(void) { return 3; }"
      local hidden = SOURCE:format '__attribute__((visibility("hidden")))'
      assert.equal("1/2 compile 2/2", among_others("c", "#include <lib.h>\n", hidden, common))
      local expected = family == "gcc" and "1/2 compile 2/2" or "1/3 3/3 2/3"
      assert.equal(
        expected,
        among_others("c", "#include <lib.h>\n", SOURCE:format "static", common)
      )
    end)

    it("a header's template still finds a function that takes a converted argument", function()
      header [[
        enum Mode { FAST = 3 };
        template <class T> int describe(T mode) {
          if constexpr (requires { score(mode); }) return score(mode);
          return -1;
        }]]
      local source = [[
        static int score(int mode) { return mode * 2; }
        extern "C" int f() { return describe(FAST); }]]
      local found = among_others("cpp", "#include <lib.h>\n", source, { include_dirs = "include" })
      assert.equal("1/2 6/1 2/2", found)
    end)

    it("a member takes the versions of libraries' symbols that it takes alone", function()
      local SOURCE = [[
        #include <cmath>
        #include <cstring>
        #include <mutex>
        #include <stdexcept>
        static std::once_flag *flag() { static std::once_flag once; return &once; }
        extern "C" int f() {
          volatile double x = 0;
          char text[64];
          volatile int size = 3;
          std::memcpy(text, "no", size);
          std::call_once(*flag(), [&] { x = std::exp(x) + %d; });
          try { throw std::runtime_error(text); } catch (std::exception &) { return x; }
        }]]
      local function imports(artifact)
        return run("nm", "-D", "--undefined-only", artifact:path())
      end
      local grouped = build("cpp", { SOURCE:format(1), SOURCE:format(2) })
      local alone = build("cpp", { SOURCE:format(3) })[1]
      assert.same({ 2, 3 }, { grouped[2].group_size, grouped[2]:load().f() })
      assert.matches("exp@GLIBC", imports(alone))
      assert.equal(imports(alone), imports(grouped[2]))
    end)

    it("members take from the libraries that flags name, and most need no driver", function()
      local library = kiln.build("c", { source = "int shared(void) { return 4; }" })
      box:write("lib/libshared.so", library:read())
      box:write("include/lib.h", "#include <stdlib.h>\nint shared(void);")
      probe.age()
      local folder = kiln.files.absolute "lib"
      local flags = { "-L", folder, "-Wl,-rpath," .. folder, "-lshared" }
      local by_driver = 0
      local stop = kiln.on("verbose", function(event)
        if event.message:find "%-Xlinker %-%-gc%-sections" then by_driver = by_driver + 1 end
      end)
      local found = kiln.config.patch({ verbose = true }, function()
        local SOURCE = "#include <lib.h>\nint f(void) { return %s; }"
        local archived = SOURCE:format "shared() == 4 ? 5 : atexit(abort)" -- Only an archive has atexit.
        local sources = { SOURCE:format "shared()", archived, SOURCE:format "6" }
        return values("c", sources, { flags = flags, include_dirs = "include" })
      end)
      stop()
      assert.same({ "4/3 5/3 6/3", 1 }, { found, by_driver })
    end)

    it("a member links what only a static library has", function()
      local source = "static void leave(void) {} int f(void) { return atexit(leave) + 5; }"
      assert.equal("1/3 5/3 2/3", among_others("c", "#include <stdlib.h>\n", source))
    end)

    it("a group uses a precompiled header that is in the cache", function()
      header "enum { BASE = 10 };"
      -- The launcher defines a macro where a group's command has the header's flags.
      local script = 'case "$*" in *kiln-flags*.h.flags*) exec "$@" -DQUICK=100;; esac; exec "$@"'
      local compiler = { "sh", "-c", script, "-", family }
      local SOURCE = "#include <lib.h>\nint f(void) { return QUICK + BASE + %d; }"
      local common = { include_dirs = "include", compiler = compiler }
      kiln
        .warm("c", { source = SOURCE:format(0), include_dirs = "include", compiler = compiler })
        :wait()
      assert.equal("111/2 112/2", values("c", { SOURCE:format(1), SOURCE:format(2) }, common))
    end)

    it("a late #include that adds anything is not skipped", function()
      box:write(
        "include/again.h",
        "#undef N\n#ifdef ONCE\n#define N 2\n#else\n#define N 1\n#endif\n#define ONCE"
      )
      probe.age()
      local SOURCE =
        "#include <again.h>\nint a;\n#include <again.h>\nint f(void) { return N * %d; }"
      local sources = { SOURCE:format(1), SOURCE:format(2) }
      assert.equal("2/1 4/1", values("c", sources, { include_dirs = "include" }))
    end)
  end)
end

describe("a request has no group", function()
  local function has_group(backend, request)
    local module = require("kiln.engine.backends").get(backend)
    request.group = true
    local plan = module.plan(require("kiln.engine.options").check(module, request))
    return plan.group(plan, "kiln_0123456789abcdef") ~= nil
  end

  local SOURCES = {
    c = {
      "#pragma pack(1)\nint x;",
      'int f(void) {\n#pragma GCC diagnostic ignored "-Wall"\n}',
      'int f(void) { _Pragma("pack(1)") }',
      "int x = __COUNTER__;",
      "const char *f(void) { return __func__; }",
      'int f(void) { __asm__("nop"); }',
      "__attribute__((weak)) int f(void) { return 0; }",
      "double elsewhere(double); int x;",
      "extern int elsewhere;",
      "int main(void) { return 0; }",
      "int _Reserved;",
      "#define END }\nint x;",
      "#define DEFINE(name) int name;\nDEFINE(x)",
      "#define SHOW(x) #x\nint x;",
      "int x;\n#ifdef x\n#endif",
      "#ifdef A\nint f(void) {\n#else\nint g(void) {\n#endif\n}}",
      "static\n#if A\nint x;\n#else\nlong y;\n#endif",
      "int x;\n#if A\n#include <stdio.h>\n#endif",
      "int x;\n#ifndef __cplusplus\n#pragma pack(1)\n#endif",
      "#define __cplusplus\nint x;\n#ifdef __cplusplus\n#pragma pack(1)\n#endif",
      "int x;\n#if 0\n#elifndef A\n#pragma pack(1)\n#endif",
      "int x;\n#if 0\n#elif A\n#pragma pack(1)\n#endif",
      "int x;\n#if 0",
      "int x;\n#endif",
      "int lo\\\nng_name;",
      "int x; // joined \\\nint y;",
      "int x<:2:>;",
      "int x??(2??);",
      "int \\u00e9;",
      "int old(a) int a; { return a; }",
      "",
    },
    cpp = {
      "int mangled(int x) { return x; }",
      "struct V {}; static V operator+(V, V) { return {}; }",
      "template <> struct std::hash<int> {};",
      "struct S { static int n; }; int S::n = 1;",
      "static union { int a; };",
      'extern "C" int x = 1;',
      "static int f() { extern int x; return x; }",
      'static const char *s = R"(text)";',
      "static const char *f() { return __PRETTY_FUNCTION__; }",
      "static int f() { return std::source_location::current().column(); }",
    },
  }
  for backend, sources in pairs(SOURCES) do
    it("if its " .. backend .. " source could reach beyond itself", function()
      assert.is_true(has_group(backend, { source = 'static char x[] = "#pragma"; /* asm */' }))
      for _, source in ipairs(sources) do
        assert.is_false(has_group(backend, { source = source }), source)
      end
    end)
  end

  it("if a group would hide one of its warnings", function()
    assert.is_true(has_group("c", { source = "int x;\n", flags = { "-Wshadow", "-pedantic" } }))
    assert.is_false(has_group("cpp", { source = "int x;\n", flags = { "-Wshadow" } }))
    assert.is_false(has_group("c", { source = "int x;", flags = { "-pedantic" } }))
  end)

  it("if its flags or its output do not suit one", function()
    for _, request in ipairs {
      { flags = { "-flto" } },
      { flags = { "-fsanitize=undefined" } },
      { flags = { "-Wunused-macros" } },
      { flags = { "-Wl,--version-script=mine" } },
      { flags = { "-include", "stdio.h" } },
      { output = "object" },
    } do
      request.source = "int x;"
      assert.is_false(has_group("c", request))
    end
  end)
end)
