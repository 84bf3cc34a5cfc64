-- A library that is built without the compiler's driver is the one that the driver would build,
-- byte for byte, with the same log.
local artifacts = require "kiln.engine.artifacts"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local LOOP = "void f(float *a, int n) { for (int i = 0; i < n; i++) a[i] *= 2; }"

--- Returns a request's library and log, or its error's log. Temporary objects have random names.
local function outcome(backend, request)
  local artifact, failure = kiln.submit(backend, request):try()
  local log = (artifact or failure).log:gsub("%S+%.o:", "OBJECT:")
  return { library = artifact and kiln.hash(disk.read(artifact:path())), log = log }, artifact
end

--- Only the steps that do without the driver run readelf.
local function went_without_driver(artifact)
  if not artifact then return false end
  local source = artifacts.origin(artifact).source
  return source.store:dependencies(source.record):find("readelf", 1, true) ~= nil
end

--- Builds a request both ways, and tells whether it was built without the driver.
local function compare(backend, request)
  box:setenv("KILN_KEEP_SOURCES", "false") -- The two ways use different caches.
  -- No shortcut is taken for what is not to be kept.
  local expected = kiln.config.patch({ cache = false }, outcome, backend, request)
  kiln.warm(backend, request):wait()
  local actual, artifact = outcome(backend, request)
  assert.same(expected, actual, request.source)
  return went_without_driver(artifact)
end

for _, compiler in ipairs { "gcc", "clang" } do
  describe(compiler .. " without its driver", function()
    local function compare_c(source, flags)
      return compare("c", { source = source, flags = flags, compiler = compiler })
    end

    it("builds the same library, whatever that takes from other libraries", function()
      for _, source in ipairs {
        LOOP,
        "double cos(double); double f(double x) { return cos(x); }",
        "double ldexp(double, int); double f(double x, int n) { return ldexp(x, n); }",
        "__int128 f(__int128 a, __int128 b) { return a / b; }",
        "__thread int n; int f(void) { return n++; }",
        "__attribute__((weak)) double cbrt(double); double f(double x) { return cbrt(x); }",
        "__attribute__((common)) int signgam; int f(void) { return signgam; }",
        "int opterr = 3; void free(void *p) {}",
        '#warning "mind this"\n' .. LOOP,
      } do
        assert.is_true(compare_c(source), source)
      end
    end)

    it("builds the same library, whatever the flags", function()
      local source = "const char *f(void) { int spare; return TEXT __FILE__; }"
      for _, flags in ipairs {
        { '-DTEXT="a \\\\ $b \\"c\\" |"', "-Wall" },
        { '-DTEXT=""', "-g", "-O0" },
        { '-DTEXT=""', "-ffast-math", "-pthread" },
      } do
        assert.is_true(compare_c(source, flags), flags[2])
      end
    end)

    it("leaves errors to the driver", function()
      assert.is_false(compare_c "int f(void) { return; } int broken = ;")
      assert.is_false(compare_c "int absent(void); int f(void) { return absent(); }")
    end)

    it("gives the linker's warnings", function()
      assert.is_true(compare_c "char *gets(char *); void f(char *s) { gets(s); }")
      assert.is_true(compare_c "__attribute__((weak)) char *gets(char *); void f() { gets(0); }")
    end)

    it("leaves flags for the linker to the driver", function()
      local source = 'int puts(const char *); int f(void) { return puts("x"); }'
      for _, flag in ipairs { "-nostdlib", "-Wl,--no-as-needed", "-flto" } do
        assert.is_false(compare_c(source, { flag }), flag)
      end
    end)

    it("is not tried with a script or a launcher, which may set variables", function()
      box:write("hidden/text.h", "#define N 1\n")
      local script = box:write(
        "bin/cc",
        ('#!/bin/sh\nCPATH=%s exec %s "$@"\n'):format(box:path "hidden", compiler)
      )
      process.run { "chmod", "+x", script }
      process.run { "ln", "-s", assert(kiln.which "ccache"), box:path("bin/" .. compiler) }
      local source = "#if __has_include(<text.h>)\nint found;\n#endif\n" .. LOOP
      for _, words in ipairs { { script }, { "env", compiler }, { box:path("bin/" .. compiler) } } do
        assert.is_false(compare("c", { source = source, compiler = words }), words[1])
      end
    end)
  end)
end

it("builds the same C++ library without the driver", function()
  for _, source in ipairs {
    LOOP,
    "int *f() { return new int; }",
    "int f(int n) { try { if (n) throw n; } catch (int) { return 1; } return 0; }",
  } do
    assert.is_true(compare("cpp", { source = source }), source)
  end
end)

it("asks the driver for its commands only once that is likely to pay", function()
  local direct = {}
  for i = 1, 6 do
    local request = { source = ("int f(void) { return %d; }"):format(i), flags = { "-DOFTEN" } }
    direct[i] = went_without_driver(kiln.build("c", request))
  end
  assert.same({ false, false, false, true, true, true }, direct)
end)

it("notices a new assembler", function()
  local tools = box:path "tools"
  box:write("tools/empty", "")
  local request = { source = LOOP, env = { COMPILER_PATH = tools } }
  kiln.warm("c", request):wait()
  assert.is_true(went_without_driver(kiln.build("c", request)))
  process.run { "chmod", "+x", box:write("tools/as", '#!/bin/sh\necho mine >&2\nexec as "$@"\n') }
  assert.equal("mine\n", kiln.build("c", request).log)
end)
