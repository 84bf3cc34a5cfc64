-- Compilers, linkers, debuggers and artifact:save call a kernel by its file or its name.
local artifacts = require "kiln.engine.artifacts"
local disk = require "support.disk"
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"
local together = require "support.together"

local box = require "support.sandbox"(before_each, after_each)

local F = { f = "int (int)" }

local function source(number, opening)
  return ("%sint f(int x) {\n  return x * %d;\n}\n"):format(opening or "", number)
end

local function run(...)
  return process.start({ ... }):output()
end

local function listing(artifact, name)
  return run("gdb", "-nx", "-batch", "-ex", "list " .. (name or "f"), artifact:path())
end

local function assert_file_symbol(name, artifact)
  local symbols = run("readelf", "-sW", artifact:path()) .. "\n"
  assert.truthy(symbols:find(" ABS " .. name .. "\n", 1, true), symbols)
  assert.falsy(symbols:find("kernel.c", 1, true), symbols)
end

describe("a kernel's name", function()
  it("is in its diagnostics, __FILE__, symbols and output", function()
    local failure = box.failure(kiln.build, "c", { name = "mine", source = "int broken = ;" })
    assert.matches("^mine%.c:1:", failure.log)
    local text = "int f(int x) { return sizeof __FILE__; }"
    for _, flags in ipairs { {}, { "-g" } } do
      local artifact = kiln.build("c", { name = "m", source = text, flags = flags, functions = F })
      assert.equal(#"m.c" + 1, artifact:load().f(0))
      assert.same({ "m.so" }, artifact:outputs())
      assert_file_symbol("m.c", artifact)
    end
  end)

  it("is in the linker's errors", function()
    local request = { name = "part", source = "int g(void); int f(void) { return g(); }" }
    request.output = "object"
    local failure = box.failure(kiln.build, "c", { objects = { kiln.build("c", request) } })
    assert.matches("part%.o: in function.*part%.c:", failure.log)
  end)

  it("keeps saved outputs apart, and a file stands in for it", function()
    local function save(request)
      request.output = request.output or "object"
      return kiln.build("cpp", request):save("out"):match "[^/]*$"
    end
    local file = box:write("src/a.cc", "int main() {}")
    assert.equal("a.o", save { file = file })
    assert.equal("a.o", save { file = file, name = "src/a.cc" })
    assert.equal("wide.o", save { file = file, name = "wide" })
    assert.equal("b.o", save { source = "int b;", name = "b.cpp" })
    assert.equal("kernel.o", save { source = "int b;" })
    assert.equal("a", save { file = file, output = "executable" })
    assert_file_symbol("a.cc", kiln.build("cpp", { file = file, name = "wide" }))
  end)

  it("leaves the default output name working", function()
    local artifact = kiln.build("c", { name = "mine", source = source(1) })
    assert.equal(artifact:path(), artifact:path "kernel.so")
    assert.equal(artifact:read(), artifact:read "kernel.so")
    assert.equal("mine.so", artifact:file("kernel.so").name)
    assert.matches("no output 'kernel.o'", box.failure(artifact.path, artifact, "kernel.o").message)
  end)

  it("may be any text", function()
    local seen = {}
    local odd = { "-o x", "@f", "../up", "", "kiln-not-kept", "link.d", "é", "ü", ("n"):rep(300) }
    for _, name in ipairs(odd) do
      local request = { name = name, source = "int main(void) {}", output = "executable" }
      local artifact = kiln.build("c", request)
      assert.equal("", run(artifact:path()))
      assert.is_nil(artifact.not_kept)
      assert.is_nil(seen[artifact:outputs()[1]])
      seen[artifact:outputs()[1]] = true
    end
  end)

  it("does not hide an included file of that name", function()
    box:write("include/mine.c", "#define N 100\n")
    local text = '#include "mine.c"\nint f(int x) { return N + sizeof __FILE__; }'
    local request = { name = "mine", source = text, include_dirs = "include", functions = F }
    assert.equal(100 + #"mine.c" + 1, kiln.load("c", request).f(0))
  end)
end)

for _, compiler in ipairs { "gcc", "clang" } do
  describe("with " .. compiler .. " and debug information,", function()
    local function request(name, text, more)
      local made = { name = name, source = text, compiler = compiler, flags = "-g", functions = F }
      for field, value in pairs(more or {}) do
        made[field] = value
      end
      return made
    end

    it("gdb shows a text, and no file of its name nearby", function()
      box:write("mine.c", "UNRELATED\nUNRELATED\nUNRELATED\n")
      assert.matches("x %* 31", listing(kiln.build("c", request("mine", source(31)))))
      assert.matches("x %* 32", listing(kiln.build("c", request(nil, source(32)))))
    end)

    it("the unit of a file has that file's path", function()
      local file = box:write("a b/k.c", source(33))
      local artifact = kiln.build("c", request(nil, nil, { file = file }))
      local name = run("readelf", "--debug-dump=info", artifact:path()):match "DW_AT_name[^\n]*"
      assert.matches("a b/k%.c$", name)
      assert.matches("x %* 33", listing(artifact))
    end)

    for route, opening in pairs { ["no driver"] = "", ["a header"] = "#include <math.h>\n" } do
      it("a warmed build with " .. route .. " serves any name", function()
        local named = request("mine", source(34, opening))
        local plain = kiln.build("c", named)
        local expected = plain:read()
        os.remove(plain:path())
        kiln.warm("c", request(nil, source(1, opening))):wait()
        local again = kiln.build("c", named)
        -- Only the steps that do without the driver run readelf.
        local stored = artifacts.origin(again).source
        assert.truthy(stored.store:dependencies(stored.record):find("readelf", 1, true))
        assert.matches("x %* 34", listing(again))
        assert_file_symbol("mine.c", again)
        if opening == "" then assert.is_true(expected == again:read()) end
      end)
    end

    it("kernels of different names share a group, and keep their names and texts", function()
      box:setenv("KILN_JOBS", 1)
      box:setenv("KILN_CACHE_DIR", box:path "a cache")
      local built = kiln.wait(together(function()
        local futures = {}
        for i = 1, 3 do
          futures[i] = kiln.submit("c", request("k" .. i, source(40 + i), { group = true }))
        end
        return futures
      end))
      for i, artifact in ipairs(built) do
        assert.equal(3, artifact.group_size)
        assert.equal(40 + i, artifact:load().f(1))
        assert.same({ "k" .. i .. ".so" }, artifact:outputs())
        assert_file_symbol("k" .. i .. ".c", artifact)
        local address = run("nm", "-D", artifact:path()):match "(%x+) T f"
        local path = run("addr2line", "-e", artifact:path(), address):match "^(.*):"
        assert.equal(source(40 + i), disk.read(path), path)
      end
    end)
  end)
end

describe("a kept source", function()
  local request = { name = "mine", source = source(35), flags = "-g" }

  it("comes back with a hit, after it has been lost", function()
    local artifact = kiln.build("c", request)
    assert(os.remove(kiln.store.file("mine.c", source(35))))
    assert.equal("cached", kiln.build("c", request).outcome)
    assert.matches("x %* 35", listing(artifact))
  end)

  it("is not evicted while its kernel is in use", function()
    local artifact = kiln.build("c", request)
    collectgarbage()
    box:kiln("cache", "clear"):output()
    assert.matches("x %* 35", listing(artifact))
  end)

  it("is found where the cache's path has an equals sign", function()
    box:setenv("KILN_CACHE_DIR", box:path "a=b")
    assert.matches("x %* 35", listing(kiln.build("c", request)))
  end)

  it("is the only reason for a key to depend on the cache's folder", function()
    local function build_in(folder)
      return kiln.config.patch(
        { cache_dir = folder, keep_sources = false },
        kiln.build,
        "c",
        request
      )
    end
    local one, other = build_in(box:path "one"), build_in(box:path "other")
    assert.same({ one.key, one.digest }, { other.key, other.digest })
  end)

  it("is what gcov shows", function()
    local made = { name = "mine", source = source(37), flags = { "--coverage", "-O0" } }
    kiln.build("c", made)
    assert.matches("x %* 37", run("sh", "-c", "gcov -t *.gcno 2>&1"))
  end)

  it("needs a plain name", function()
    assert.equal("usage", box.failure(kiln.store.file, "../up", "").kind)
  end)

  it("is the body of a kiln.jit kernel, whose errors still name the script", function()
    local function define(body)
      local fields = { backend = "c", name = "fill", parameters = { "x" }, source = body }
      fields.flags = { "-g", "-O0" }
      return kiln.jit(fields)
    end
    local built
    local stop = kiln.on("load", function(artifact)
      built = artifact
    end)
    local x = kiln.tensor("i32", { shape = 1 })
    define("x[0] = 36;")[1](x)
    stop()
    assert.same({ "fill.so" }, built:outputs())
    assert.matches("x%[0%] = 36", listing(built, "fill.body:1,1"))
    local failure = box.failure(define("x[0] = oops;")[1], x)
    assert.matches("names_spec%.lua:%d+:%d+: error", failure.message)
  end)
end)

for _, compiler in ipairs { "nvrtc", "nvcc" } do
  needing "cuda"(compiler .. " names a kernel, and its line table names a kept text", function()
    local text = 'extern "C" __global__ void k(float *x) { x[0] = 1; }'
    local request = { name = "mine", source = text, arch = "compute_80", compiler = compiler }
    request.debug = true
    local artifact = kiln.build("cuda", request)
    assert.matches("/mine%.ptx$", artifact:path "kernel.ptx")
    assert.equal(text, disk.read(artifact:read():match '%.file%s+1 "(.-/mine%.cu)"'))
    request.debug = nil
    request.source = "oops"
    assert.matches("^mine%.cu[(:]1", box.failure(kiln.build, "cuda", request).log)
  end)
end

needing "rocm"("hipcc's line table names a kept text", function()
  local text = "__global__ void k(float *x) { x[0] = 1; }"
  local artifact = gpu.builder("rocm", "hipcc") { name = "mine", source = text, debug = true }
  assert.matches("/mine%.co$", artifact:path "kernel.co")
  local folder = kiln.store.file("mine.hip", text):match "([^/]*)/mine%.hip$"
  assert.is_true(gpu.holds(artifact, folder))
end)
