-- Results that are delivered but not kept: which they are, and that their users are told.
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"
local needing = require("support.toolchains").needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

describe("a result that is not kept", function()
  local SCRIPT = [[
    kiln.on("warning", function(warning) print(warning.message) end)
    local function build(script, name)
      local steps = { { "sh", "-c", script, arg[1] .. "/" .. name } }
      return kiln.build("command", { name = name, steps = steps, outputs = {} })
    end
    for _, name in ipairs { "a", "b", "a" } do build("mkdir $0", name) os.remove(name) end
    for _, name in ipairs { "c", "d" } do print(build("echo it is random >kiln-not-kept", name).not_kept) end
    print(build("true", "e").not_kept)
    print(kiln.stats().not_kept, kiln.stats().compiles)]]

  it("gets one warning for each cause, and is counted", function()
    local lines = {}
    for line in box:run(SCRIPT, { arguments = { box.folder } }):gmatch "[^\n]+" do
      lines[#lines + 1] = line
    end
    assert.matches("^a was built but not kept in the cache: /.*/a was made by a step", lines[1])
    assert.same({
      "c was built but not kept in the cache: it is random",
      "it is random",
      "it is random",
      "nil",
      "5\t6",
    }, { unpack(lines, 2) })
  end)

  it("is explained", function()
    local request =
      { steps = { { "echo", "it is random", stdout = "kiln-not-kept" } }, outputs = {} }
    kiln.build("command", request)
    assert.matches("not kept: it is random", kiln.explain("command", request)[1])
  end)

  it("is no news with the cache turned off", function()
    local before = kiln.stats().not_kept
    kiln.config.patch({ cache = false }, kiln.build, "c", { source = "int n;" })
    assert.same({ before, {} }, { kiln.stats().not_kept, box.warnings })
  end)
end)

local function outcomes(backend, request)
  probe.age()
  return kiln.build(backend, request).outcome .. " " .. kiln.build(backend, request).outcome
end

for _, compiler in ipairs { "gcc", "clang" } do
  describe("with " .. compiler, function()
    for _, macro in ipairs { "__DATE__", "__TIME__", "__TIMESTAMP__" } do
      it(macro .. " is not kept, and adds no warning to the log", function()
        local request = {
          compiler = compiler,
          flags = { "-Werror" },
          source = "const char *s = " .. macro .. ";",
        }
        assert.equal("compiled compiled", outcomes("c", request))
        assert.equal("", kiln.build("c", request).log)
      end)
    end

    it("the time is found in a system header, pasted together, under -w", function()
      box:write("system/a.h", "#define JOIN(a, b) a##b\nconst char *s = JOIN(__TI, ME__);\n")
      for i = 1, 3 do
        local source = "#include <a.h>\nint n" .. i .. ";"
        local request =
          { compiler = compiler, flags = { "-w", "-isystem", "system" }, source = source }
        assert.equal("compiled compiled", outcomes("c", request))
      end
    end)

    it("the time is found in a source that is read as standard input", function()
      local text = "#define IS(a) a\n#if IS(__GNUC__)\nchar s[] = %s;\n#endif\n"
      local request = { compiler = compiler, file = box:write("a.c", text:format "__TIME__") }
      assert.equal("compiled compiled", outcomes("c", request))
      box:write("a.c", text:format '"noon"')
      request.compiler = { "ccache", compiler }
      assert.equal("compiled cached", outcomes("c", request))
    end)

    it("the time is found in another zone", function()
      for _, zone in ipairs { "Asia/Tokyo", "UTC0", ":" .. box:path "zone" } do
        local request =
          { compiler = compiler, env = { TZ = zone }, source = "char s[] = __TIME__;" }
        assert.equal("compiled compiled", outcomes("c", request))
      end
    end)

    it("a mention that is not expanded is kept, behind a launcher that reads the clock", function()
      local source =
        '// __TIME__\n#define UNUSED __DATE__\n#if 0\n__TIME__\n#endif\nchar s[] = "__TIME__";'
      assert.equal(
        "compiled cached",
        outcomes("c", { compiler = { "ccache", compiler }, source = source })
      )
    end)
  end)
end

it("__TIME__ is the time of each request", function()
  local request = {
    source = "const char *f(void) { return __TIME__; }",
    functions = { f = "const char *(void)" },
  }
  local first = require("ffi").string(kiln.load("c", request).f())
  process.sleep(1.1)
  assert.not_equal(first, require("ffi").string(kiln.load("c", request).f()))
end)

it("the time is found in any plan that runs a preprocessor", function()
  local source = box:write("a.c", "char s[] = __DATE__;")
  local request = { steps = { { "gcc", "-c", source } }, outputs = { "a.o" } }
  assert.equal("compiled compiled", outcomes("command", request))
end)

for backend, arch in pairs { cuda = "sm_80", rocm = "gfx90a" } do
  needing(backend)(backend .. "'s compiler driver keeps only what has no time in it", function()
    local request =
      { arch = arch, output = "object", flags = { backend == "cuda" and "-lineinfo" or "-g" } }
    request.source = "__global__ void k(char *s) { *s = __TIME__[7]; }"
    assert.equal("compiled compiled", outcomes(backend, request))
    request.source = "__global__ void k(char *s) { *s = 7; }"
    assert.equal("compiled cached", outcomes(backend, request))
  end)
end
