-- Tests how the halide backend finds Halide, and how it builds a pipeline in cached stages.
local disk = require "support.disk"
local halide = require "support.halide"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)
local shared = halide.share_cache(box, before_each, teardown)

local function build(request)
  return kiln.build("halide", request)
end

--- The names of the stages that a request had to build, sorted, and its artifact.
local function stages_built(request)
  local names = {}
  local stop = kiln.on("compile", function(artifact)
    names[#names + 1] = artifact.backend == "halide" and "pipeline"
      or (artifact.name or "generator"):gsub(" for .*", "")
  end)
  local artifact = build(request)
  stop()
  table.sort(names)
  return names, artifact
end

local function repeated(failure)
  return box:spawn({ "env", "-i", "PATH=/usr/bin:/bin", "sh", "-c", failure.command }):wait()
end

for _, install in ipairs(halide.ALL) do
  local it = needing(install.name)
  local sources = { ["C++"] = halide.CPP, ["a Python function"] = halide.FUNCTION }
  sources["a Python class"] = install == halide.WHEEL and halide.CLASS or nil

  describe(install.name, function()
    before_each(function()
      box:setenv("KILN_PYTHON", install.python)
    end)

    for kind, source in pairs(sources) do
      it("reruns only the last stage for a new parameter of " .. kind, function()
        halide.check_scale(build({ source = source }):load(), 1)
        local names, artifact = stages_built { source = source, params = { k = 3, plus = false } }
        assert.same({ "pipeline" }, names)
        halide.check_scale(artifact:load(), 3, 0)
        assert.same({}, (stages_built { source = source, params = { plus = false, k = 3 } }))
        assert.matches("kk", box.failure(build, { source = source, params = { kk = 3 } }).log)
      end)

      for _, name in ipairs { "Adams2019", "Li2018", "Mullapudi2016" } do
        it(("schedules %s with %s"):format(kind, name), function()
          local artifact =
            build { source = source, autoscheduler = name, emit = { "schedule", "stmt" } }
          halide.check_scale(artifact:load(), 1)
          assert.matches("%.parallel%(", disk.read(artifact:path "pipeline.schedule.h"))
          assert.matches("halide_do_par_for", disk.read(artifact:path "pipeline.stmt"))
        end)
      end

      it("hands an autoscheduler its options, for " .. kind, function()
        local function splits(name, options)
          local request = {
            source = source,
            autoscheduler = name,
            autoscheduler_options = options,
            emit = "schedule",
          }
          return disk.read(build(request):path "pipeline.schedule.h"):match "%.split%(.*"
        end
        assert.not_equal(
          splits("Li2018", { parallelism = 1 }),
          splits("Li2018", { parallelism = 1000 })
        )
        local usual, has_varied = splits "Adams2019", false
        for seed = 1, 20 do
          local options = { beam_size = 1, random_dropout = 50, random_dropout_seed = seed }
          has_varied = has_varied or splits("Adams2019", options) ~= usual
        end
        assert.is_true(has_varied)
        local misspelt = box.failure(splits, "Adams2019", { bean_size = 1 }).message
        assert(misspelt:find "bean_size" or misspelt:find "autoscheduler_options", misspelt)
        assert.matches(
          "does not exist",
          box.failure(splits, "Adams2019", { weights_path = "none" }).message
        )
      end)

      it("starts no process for a cache hit on " .. kind, function()
        build { source = source }
        local trace = box:path "trace"
        local script = ("local a = kiln.build('halide', { source = %q }) a:load() print(a.outcome)"):format(
          source
        )
        assert.equal(
          "cached",
          box:run(script, { wrapper = { "strace", "-o", trace, "-e", "trace=%process" } })
        )
        assert.matches("^execve[^\n]*\nexit_group", disk.read(trace))
      end)

      it(
        "reports a mistake in " .. kind .. " at its line, with a command that repeats it",
        function()
          local wrong = source:gsub("x %+ 1, y", "x, y, y")
          local line = select(2, wrong:match("^.-x, y, y"):gsub("\n", "")) + 1
          local file = box:write(kind == "C++" and "é d/wrong.cpp" or "é d/wrong.py", wrong)
          local failure = box.failure(build, { file = file })
          assert.equal("compile", failure.kind)
          assert.equal(("%s:%d:"):format(file, line), failure.message:match "^.-:%d+:")
          assert.matches("^[^\n]*called with 3 arguments", failure.message)
          local again = repeated(failure)
          assert.same(
            { 1, failure.log:match "[^\n]*" },
            { again.status, again.stderr:match "[^\n]*" }
          )
        end
      )
    end

    it("builds only the generator and the pipeline for new C++, and sees its headers", function()
      build { source = halide.CPP }
      local file = box:write(
        "scale.cpp",
        (halide.CPP:gsub("\n", '\n#include "k.h"\n', 1):gsub('"k", 1', '"k", K'))
      )
      for k = 5, 6 do
        box:write("k.h", "#define K " .. k)
        local names, artifact = stages_built { file = file }
        assert.same({ "generator", "pipeline" }, names)
        halide.check_scale(artifact:load(), k)
      end
    end)

    it("sees an edit to a module that a Python generator imports", function()
      local file =
        box:write("scale.py", "import sizes\n" .. halide.FUNCTION:gsub("k=1", "k=sizes.K"))
      for k = 5, 6 do
        box:write("sizes.py", "K = " .. k)
        halide.check_scale(build({ file = file }):load(), k)
      end
    end)

    it("resolves host, and shares one runtime among a target's pipelines", function()
      local host = build { source = halide.FUNCTION }
      local in_full = host:metadata().target
      assert.matches("^[%w-]+%-64%-linux.*strict_float", in_full)
      assert.equal(host.key, build({ source = halide.FUNCTION, target = in_full }).key)
      local names, fast =
        stages_built { source = halide.FUNCTION, target = "host-no_asserts", fast_math = true }
      assert.same({ "pipeline" }, names)
      assert.equal(host:outputs()[2], fast:outputs()[2])
    end)

    it("makes objects for another machine, and does not load them", function()
      local target = kiln.cpu.arch == "x86_64" and "arm-64-linux" or "x86-64-linux"
      local artifact =
        build { source = halide.FUNCTION, target = target, emit = { "c_header", "object" } }
      assert.same({ "pipeline.o", "runtime.o", "pipeline.h", "target" }, artifact:outputs())
      local header = process.run { "readelf", "-h", artifact:path() }
      assert.matches(target == "x86-64-linux" and "X86%-64" or "AArch64", header)
      assert.equal("load", box.failure(artifact.load, artifact).kind)
    end)

    it("says what is wrong with a request", function()
      local two = halide.FUNCTION .. "def other(): pass"
      for pattern, request in pairs {
        ["one of: other, scale"] = { source = two },
        ["must return %(inputs, outputs%)"] = { source = two, generator = "other" },
        ["one of: scale"] = { source = halide.CPP, generator = "blur" },
        ["hostt"] = { source = halide.CPP, target = "hostt" },
        ["avx9"] = { source = halide.FUNCTION, target = "host-avx9" },
        ["one target"] = { source = halide.FUNCTION, target = "host,x86-64-linux" },
        ["there are: Adams2019.*Li2018"] = { source = halide.FUNCTION, autoscheduler = "Adam" },
        ["needs an 'autoscheduler'"] = { source = halide.FUNCTION, autoscheduler_options = {} },
        ["cannot have the key 'target'"] = { source = halide.CPP, params = { target = "host" } },
        ["params.k must be"] = { source = halide.CPP, params = { k = 0 / 0 } },
        ["params.k is empty or holds '='"] = { source = halide.CPP, params = { k = "a=b" } },
        ["no @hl.generator, and no function"] = { source = "import math, halide" },
        ["is for C%+%+"] = { source = halide.FUNCTION, flags = { "-O1" } },
      } do
        assert.matches(pattern, box.failure(build, request).message)
      end
    end)
  end)
end

describe("with Debian's Halide", function()
  local it = needing "halide-14"
  before_each(function()
    box:setenv("KILN_PYTHON", halide.DEBIAN.python)
  end)

  it("g++ builds generators too, the fourth with a precompiled Halide.h", function()
    local request, is_precompiled = { name = "g++", compiler = "g++", flags = { "-H" } }, {}
    local stop = kiln.on("compile", function(artifact)
      if artifact.name == "g++" and artifact.backend == "cpp" then
        table.insert(is_precompiled, artifact.log:find "! [^\n]*%.gch" ~= nil)
      end
    end)
    request.source = halide.CPP
    halide.check_scale(build(request):load(), 1)
    for i = 2, 4 do
      request.source = halide.CPP:gsub("x %+ 1, y", "x, y, " .. i)
      assert.matches("^generator.cpp:9: ", box.failure(build, request).message)
    end
    stop()
    assert.same({ false, false, false, true }, is_precompiled)
  end)

  it("a generator's own templates see the overloads that follow its headers", function()
    box:write(
      "own/pick.h",
      [[struct Tag {};
      template <class T> int pick(T) { return 7; }
      template <class T> int forward(T tag) { return pick(tag); }
      inline int answer() { return forward(Tag{}); }]]
    )
    local source = halide.CPP:gsub("\n", "\n#include <pick.h>\nint pick(Tag) { return 3; }\n", 1)
    for n = 1, 2 do
      local request = { source = source:gsub("%* k", "* answer()") .. "// " .. n }
      request.include_dirs = { "own" }
      halide.check_scale(build(request):load(), 3)
    end
  end)

  it("a Halide.h beside a generator, and one that it only quotes, are left alone", function()
    box:write("wrapped/Halide.h", "#include <Halide.h>\n#define BY 5\n")
    local file = box:write("wrapped/scale.cpp", (halide.CPP:gsub("%* k", "* BY")))
    halide.check_scale(build({ file = file }):load(), 5)
    local quoted = 'static_assert(R"(\n#include "Halide.h")"[10] == 34);\n'
    halide.check_scale(build({ source = halide.CPP .. quoted }):load(), 1)
  end)

  it("a syntax error is at the user's line, and its command repeats it", function()
    local failure = box.failure(build, { source = halide.CPP .. "int broken = ;" })
    assert.matches("^generator.cpp:15:", failure.message)
    assert.matches("generator.cpp:15:", repeated(failure).stderr)
  end)

  it("a Python class is rejected with advice", function()
    assert.matches(
      "^Halide 14 has no @hl.generator",
      box.failure(build, { source = halide.CLASS }).message
    )
  end)

  it("a copy of the cache gives cache hits, with the original out of reach", function()
    local script = ([[
      local artifact = kiln.build("halide", { source = %q, params = { k = 7 } })
      require("support.halide").check_scale(artifact:load(), 7)
      print(artifact.outcome, kiln.stats().compiles)]]):format(halide.CPP)
    assert.matches("^compiled", box:run(script))
    process.run { "cp", "-a", shared .. "/cache", box:path "moved" }
    assert(os.rename(shared .. "/cache", shared .. "/away"))
    local ran = box:start(script, { env = { KILN_CACHE_DIR = box:path "moved" } }):wait()
    assert(os.rename(shared .. "/away", shared .. "/cache"))
    assert.same({ "cached\t0\n", "" }, { ran.stdout, ran.stderr })
  end)

  it("the plugin passes its check, and the doctor reports it", function()
    local checked = box:kiln("plugin", "check", "halide")
    assert.equal(0, checked.status, checked.stdout)
    assert.matches("Halide 14 in [^\n]*Adams2019", box:kiln("doctor").stdout)
  end)
end)

describe("a Python class", function()
  local it = needing "halide"
  before_each(function()
    box:setenv("KILN_PYTHON", halide.WHEEL.python)
  end)

  it("takes only true or false for a boolean parameter", function()
    halide.check_scale(build({ source = halide.CLASS, params = { plus = "false" } }):load(), 1, 0)
    assert.matches(
      "^the parameter 'plus' is true or false, not 0",
      box.failure(build, { source = halide.CLASS, params = { plus = 0 } }).message
    )
  end)

  it("that is imported runs only if it is named, or the source has no other", function()
    box:write("generator.py", (halide.CLASS:gsub("Param%(1%)", "Param(9)")))
    local function load(text, name)
      local file = box:write("top.py", "import generator\n" .. text)
      return build({ file = file, generator = name }):load()
    end
    halide.check_scale(load(halide.FUNCTION), 1)
    halide.check_scale(load(halide.CLASS), 1)
    halide.check_scale(load(halide.CLASS, "generator.Scale"), 9)
    halide.check_scale(load "", 9)
  end)

  it("may have an __init__ of its own", function()
    local own = "def __init__(g): hl.Generator.__init__(g)\n    %0"
    local source = halide.CLASS:gsub("def generate", own)
    halide.check_scale(build({ source = source, params = { k = 2 } }):load(), 2)
  end)
end)

describe("finding Halide", function()
  local with_both = halide.WHEEL.home and needing "halide-14" or needing "halide"

  local function link(target, name)
    disk.make_folder(box:path(name):match "^(.*)/")
    process.run { "ln", "-sfnT", target, box:path(name) }
  end

  --- A runtime is named after its content, which tells the versions apart.
  local function runtime_of(source)
    local artifact = build { source = source }
    halide.check_scale(artifact:load(), 1)
    return artifact:outputs()[2]
  end

  with_both("follows a package that is upgraded in place", function()
    box:setenv("KILN_PYTHON", halide.DEBIAN.python)
    local old = runtime_of(halide.FUNCTION)
    box:setenv("KILN_PYTHON", halide.WHEEL.python)
    local new = runtime_of(halide.FUNCTION)
    assert.not_equal(old, new)
    box:setenv("PYTHONPATH", box:path "site")
    link(halide.DEBIAN.headers, "old/include")
    link(halide.DEBIAN.library, "old/lib/libHalide.so")
    box:write("old/__init__.py", "")
    link(box:path "old", "site/halide")
    assert.equal(old, runtime_of(halide.CPP))
    link(halide.WHEEL.home, "site/halide")
    assert.equal(new, runtime_of(halide.CPP))
    box:setenv("KILN_PYTHON", halide.DEBIAN.python)
    assert.equal(new, runtime_of(halide.FUNCTION))
    os.remove(box:path "site/halide")
    assert.equal(old, runtime_of(halide.FUNCTION))
  end)

  with_both("puts the setting before Python's package", function()
    box:setenv("KILN_PYTHON", halide.DEBIAN.python)
    local old = runtime_of(halide.CPP)
    box:setenv("KILN_PYTHON", halide.WHEEL.python)
    assert.not_equal(old, runtime_of(halide.CPP))
    assert.equal(old, kiln.config.patch({ ["halide.home"] = "/usr" }, runtime_of, halide.CPP))
  end)

  it("says what to do if there is none", function()
    box:setenv("KILN_HALIDE_HOME", box.folder)
    local failure = box.failure(build, { source = halide.CPP })
    assert.same(
      { "toolchain", true },
      { failure.kind, failure.message:find "KILN_HALIDE_HOME" ~= nil }
    )
    box:setenv "KILN_HALIDE_HOME"
    box:setenv("KILN_PYTHON", box:write("bare", '#!/bin/sh\nexec /usr/bin/python3 -S "$@"'))
    assert.matches("pip install halide", box.failure(build, { source = halide.FUNCTION }).message)
    local without_headers = [[
      local kind = kiln.files.kind
      function kiln.files.kind(path) return not path:find "Halide%.h$" and kind(path) or nil end
      print(select(2, kiln.submit("halide", { source = "" }):try()))]]
    assert.matches(
      "^Halide is not found: .*pip install halide.*libhalide",
      box:run(without_headers)
    )
  end)
end)
