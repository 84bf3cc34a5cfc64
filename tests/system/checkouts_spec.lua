-- Tests that another checkout of the same files is a cache hit, and never a wrong one.
local disk = require "support.disk"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local posix = require "support.posix"
local process = require "support.process"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

local PLAIN = {
  ["src/k.c"] = '#include "k.h"\n#include <w.h>\nint f(void) { return K + W; }\n',
  ["src/k.h"] = "#define K 1\n",
  ["include/w.h"] = "#define W 10\n",
}

--- Writes files into each of some checkouts.
local function check_out(files, ...)
  for _, checkout in ipairs { ... } do
    for name, text in pairs(files) do
      box:write(checkout .. "/" .. name, text)
    end
  end
end

local function request_in(checkout, options)
  posix.unistd.chdir(box:path(checkout))
  local request = { file = "src/k.c", include_dirs = { "include" }, functions = { f = "int()" } }
  for name, value in pairs(options or {}) do
    request[name] = value
  end
  return request
end

--- Builds src/k.c in a checkout, and gives the outcome and what its function returns.
local function build(checkout, options)
  local artifact = kiln.build("c", request_in(checkout, options))
  return ("%s %d"):format(artifact.outcome, artifact:load().f()), artifact
end

local function build_by_full_paths(checkout)
  local folder = box:path(checkout)
  return build("", { file = folder .. "/src/k.c", include_dirs = { folder .. "/include" } })
end

describe("another checkout", function()
  it("hits from the command line, even once the first is gone", function()
    check_out(PLAIN, "old/a", "new/longer")
    local function outcome(checkout)
      local argv = { disk.kiln, "build", "c", "src/k.c", "-s", "flags=-Iinclude" }
      return process.run(argv, { cwd = box:path(checkout) }):match "^%a+"
    end
    assert.equal("compiled", outcome "old/a")
    disk.remove(box:path "old")
    assert.equal("cached", outcome "new/longer")
    assert.equal("cached", outcome "new/longer")
  end)

  it("then depends on its own files, and on those alone", function()
    check_out(PLAIN, "a", "b")
    assert.equal("compiled 11", build "a")
    assert.same({}, kiln.explain("c", request_in "b"))
    assert.equal("cached 11", build "b")
    box:write("a/include/w.h", "#define W 20\n")
    assert.equal("cached 11", build "b")
    box:write("b/include/w.h", "#define W 30\n")
    assert.equal("compiled 31", build "b")
    assert.equal("cached 31", build "b")
    box:write("a/include/w.h", "#define W 30\n")
    assert.equal("cached 31", build "a")
  end)

  it("hits with clang, unless that can name a lambda by its path", function()
    local text = [[
template <class T> constexpr int measure(T) { return sizeof __PRETTY_FUNCTION__; }
constexpr int SIZE = measure([] {});
extern "C" int f() { return SIZE; }
]]
    check_out(PLAIN, "a", "longer")
    check_out({ ["src/k.cc"] = text }, "a", "longer")
    build("a", { compiler = "clang" })
    assert.equal("cached 11", build("longer", { compiler = "clang" }))
    local function size_in(checkout)
      local options = { file = "src/k.cc", compiler = "clang++", flags = { "-std=c++17" } }
      return kiln.load("cpp", request_in(checkout, options)).f()
    end
    size_in "a" -- clang 14 gives the lambda's full path, and clang 19 a relative one.
    assert.equal(kiln.config.patch({ cache = false }, size_in, "longer"), size_in "longer")
  end)

  it("is told where it differs", function()
    check_out(PLAIN, "a", "b")
    box:write("b/src/k.h", "#define K 2\n")
    build "a"
    local reason = "the checkout %s has built it, but differs in %s"
    reason = reason:format(box:path "a", box:path "b/src/k.h")
    assert.same({ reason }, kiln.explain("c", request_in "b"))
  end)

  it("gets warnings with its own paths, and statics of its own", function()
    local source = "#warning mind\nint f(void) { static int n; return ++n; }"
    check_out({ ["src/k.c"] = source }, "a", "b")
    assert.equal("compiled 1", build "a")
    local result, artifact = build "b"
    assert.equal("cached 1", result)
    assert.truthy(artifact.log:find(box:path "b/src/k.c", 1, true))
    assert.falsy(artifact.log:find(box:path "a/", 1, true))
  end)

  it("hits with __FILE__ only if that is relative", function()
    check_out({ ["src/k.c"] = "int f(void) { return sizeof __FILE__ - 1; }" }, "a", "bb")
    assert.equal("compiled " .. #"src/k.c", build "a")
    assert.equal("cached " .. #"src/k.c", build "bb")
    assert.equal("compiled " .. #box:path "a/src/k.c", build_by_full_paths "a")
    assert.equal("compiled " .. #box:path "bb/src/k.c", build_by_full_paths "bb")
  end)

  it("hits by full paths, or with a prefix map", function()
    check_out(PLAIN, "a", "b")
    assert.equal("compiled 11", build_by_full_paths "a")
    assert.equal("cached 11", build_by_full_paths "b")
    check_out({ ["src/k.h"] = "#define K sizeof __FILE__\n" }, "a", "b")
    for checkout, outcome in ("a compiled b cached"):gmatch "(%a+) (%a+)" do
      local flags = { "-ffile-prefix-map=" .. box:path(checkout) .. "=." }
      assert.equal(outcome .. " 20", build(checkout, { flags = flags }))
    end
  end)

  it("misses with debug information, or with its path in a macro or a run path", function()
    check_out(PLAIN, "a", "b")
    for _, checkout in ipairs { "a", "b" } do
      assert.equal("compiled 11", build(checkout, { flags = { "-g", "-gz" } }))
      assert.equal("compiled 11", build(checkout, { defines = { AT = box:path(checkout) } }))
      assert.equal("compiled 11", build(checkout, { lib_dirs = { "src" } }))
    end
  end)

  it("hits for text that is built in groups or on a precompiled header", function()
    check_out(PLAIN, "a", "b")
    local function outcomes(checkout, options)
      local futures, counts = {}, {}
      posix.unistd.chdir(box:path(checkout))
      for i = 1, 4 do
        local request = { include_dirs = { "include" }, group = options.group }
        request.source = ("#include <w.h>\nint f(void) { return W + %d; }"):format(options.from + i)
        request.functions = { f = "int()" }
        if i == 1 and options.warms then assert(kiln.warm("c", request):wait()) end
        futures[i] = kiln.submit("c", request)
      end
      for i, artifact in ipairs(kiln.wait(futures)) do
        local result = artifact.outcome .. " " .. artifact:load().f() - options.from - i
        counts[result] = (counts[result] or 0) + 1
      end
      return counts
    end
    assert.same({ ["compiled 10"] = 4 }, outcomes("a", { from = 0, group = true }))
    assert.same({ ["compiled 10"] = 4 }, outcomes("a", { from = 10, warms = true }))
    assert.same({ ["cached 10"] = 4 }, outcomes("b", { from = 0, group = true }))
    assert.same({ ["cached 10"] = 4 }, outcomes("b", { from = 10 }))
    box:write("b/include/w.h", "#define W 20\n")
    assert.same({ ["compiled 20"] = 4 }, outcomes("b", { from = 10 }))
  end)

  needing "cuda"("hits with nvcc, unless it has line information", function()
    local source =
      '#include "k.h"\n__device__ char name[] = __FILE__;\n__global__ void f(int *x) { *x = K; }'
    check_out({ ["src/k.cu"] = source, ["src/k.h"] = "#define K 1\n" }, "a", "b")
    local function outcome(checkout, debug)
      posix.unistd.chdir(box:path(checkout))
      local request = { file = "src/k.cu", compiler = "nvcc", arch = "sm_90", debug = debug }
      return kiln.build("cuda", request).outcome
    end
    assert.same({ "compiled", "cached" }, { outcome "a", outcome "b" })
    assert.same({ "compiled", "compiled" }, { outcome("a", true), outcome("b", true) })
  end)

  it("hits through a remote cache, and passes over what differs", function()
    check_out(PLAIN, "a", "b", "c")
    box:write("c/src/k.h", "#define K 2\n")
    local function outcome(checkout)
      local env = { KILN_CACHE_DIR = box:path("cache-" .. checkout) }
      env.KILN_REMOTE = "file://" .. box:path "share"
      local argv = { disk.kiln, "build", "c", "src/k.c", "-s", "flags=-Iinclude" }
      return process.run(argv, { cwd = box:path(checkout), env = env }):match "^%a+"
    end
    assert.equal("compiled", outcome "a")
    disk.remove(box:path "a")
    assert.equal("remote", outcome "b")
    assert.equal("cached", outcome "b")
    assert.equal("compiled", outcome "c")
  end)
end)

describe("a file of the first checkout is not taken for the second's when it is reached", function()
  local INCLUDES = '#include "k.h"\nint f(void) { return V; }\n'

  --- Both checkouts read a/v.h, by the way that `prepare` sets up.
  local function check(prepare, options)
    return function()
      check_out({ ["src/k.c"] = INCLUDES, ["v.h"] = "#define V 1\n" }, "a", "b")
      for _, checkout in ipairs { "a", "b" } do
        prepare(checkout .. "/src/k.h")
      end
      options = options and options()
      assert.equal("compiled 1", build("a", options))
      assert.matches(" 1$", (build("b", options)))
      box:write("a/v.h", "#define V 2\n")
      assert.matches(" 2$", (build("b", options)))
    end
  end
  local function including(name)
    return function(header)
      box:write(header, ('#include "%s"\n'):format(name:gsub("^/", box:path "")))
    end
  end
  local function link(header)
    assert(posix.unistd.link(box:path "a/v.h", box:path(header), true))
  end
  local function parent_folder()
    return { include_dirs = { box.folder } }
  end

  it("by its full path", check(including "/a/v.h"))
  it("through ..", check(including "../../a/v.h"))
  it("through a link", check(link))
  it("from a folder above", check(including "a/v.h", parent_folder))
end)

describe("a plan's checkout", function()
  local function backend(checkout)
    local function plan(request)
      local step = { "sh", "-c", request.script, cwd = request.cwd, stdout = "out" }
      return { steps = { step }, outputs = { "out" }, checkout = checkout }
    end
    kiln.backend { name = "in-place", options = { script = { type = "string" } }, plan = plan }
  end
  local function run(checkout, script)
    posix.unistd.chdir(box:path(checkout))
    local artifact = kiln.build("in-place", { script = script })
    return artifact.outcome .. " " .. artifact:read()
  end

  it("serves steps that run in it, unless they print its path", function()
    backend(function()
      return { folder = "." }
    end)
    check_out({ ["build/own"] = "1", beside = "2" }, "a", "b", "c")
    box:write("c/beside", "3")
    assert.equal("compiled 12", run("a/build", "cat own ../beside"))
    assert.equal("cached 12", run("b/build", "cat own ../beside"))
    assert.equal("compiled 13", run("c/build", "cat own ../beside"))
    run("a/build", "pwd")
    assert.equal("compiled " .. box:path "b/build\n", run("b/build", "pwd"))
  end)

  it("must be well formed", function()
    backend(function()
      return { path = "." }
    end)
    assert.matches("a checkout .*path", box.failure(run, "", "true").message)
  end)
end)

-- Each checkout has one of two versions of each header, and the second versions use the path.
describe(
  "over a random history of three checkouts, kiln gives the bare compiler's result",
  function()
    local CHECKOUTS = { "one/a", "one/longer", "two/a" }
    local MAIN = [[
#include "k.h"
#include <w.h>
#include "../../up.h"
int printf(const char *, ...);
int main(void) { printf("%d %d %d\n", (int)K, (int)W, U); }
]]
    local VERSIONS = {
      ["src/k.h"] = { "#define K 1", "#define K 2", "enum { K = sizeof __FILE__ };" },
      ["first/w.h"] = { false, false, "#define W 3" },
      ["second/w.h"] = { "#define W 4", "static int W = sizeof __FILE__;" },
      ["../up.h"] = { "#define U 5", "#define U 6" },
    }

    local function edit(checkout, name, text)
      local path = box:path(checkout .. "/" .. name)
      if text then
        disk.write(path, text .. "\n")
      else
        os.remove(path)
      end
    end

    local function compare(compiler, checkout, is_relative)
      local at = is_relative and "" or box:path(checkout) .. "/"
      local file, first, second = at .. "src/k.c", at .. "first", at .. "second"
      posix.unistd.chdir(box:path(checkout))
      process.run { compiler, "-I", first, "-I", second, file, "-o", box:path "bare" }
      local artifact = kiln.build("c", {
        file = file,
        include_dirs = { first, second },
        compiler = compiler,
        output = "executable",
      })
      assert.equal(process.run { box:path "bare" }, process.run { artifact:path() })
      return artifact
    end

    for seed, compiler in ipairs { "gcc", "clang" } do
      needing(compiler)("with " .. compiler, function()
        seeds.start(seed)
        local names = { "src/k.h", "first/w.h", "second/w.h", "../up.h" }
        check_out({ ["src/k.c"] = MAIN }, unpack(CHECKOUTS))
        for _, checkout in ipairs(CHECKOUTS) do
          for _, name in ipairs(names) do
            edit(checkout, name, VERSIONS[name][1])
          end
        end
        for _, is_relative in ipairs { true, false } do
          assert.equal("compiled", compare(compiler, "one/a", is_relative).outcome)
          assert.equal("cached", compare(compiler, "two/a", is_relative).outcome)
        end
        for _ = 1, 12 do
          local name = names[math.random(#names)]
          local text = VERSIONS[name][math.random(#VERSIONS[name])]
          local is_relative = math.random(2) == 1
          for _, checkout in ipairs(CHECKOUTS) do
            if math.random(4) > 1 then edit(checkout, name, text) end
            compare(compiler, checkout, is_relative)
          end
        end
      end)
    end
  end
)
