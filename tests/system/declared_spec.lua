-- Entries that rest on declared inputs, because their steps could not be watched.
local disk = require "support.disk"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local UNWATCHED = { env = { KILN_WATCH = 0 } }
local TRACED = { wrapper = probe.TRACED }

local function run(request, options)
  local script = 'print(require("support.probe").script("cat $BOX/in", %s)())'
  return box:run(script:format(request), options)
end

describe("a declared entry", function()
  local DECLARES = '{ inputs = { "in" } }'

  it("serves only where watching is turned off", function()
    box:write("in", "1")
    assert.equal("1 compiled", run(DECLARES, UNWATCHED))
    assert.equal("1 cached", run(DECLARES, UNWATCHED))
    assert.equal("1 compiled", run(DECLARES, TRACED))
    assert.equal("1 compiled", run(DECLARES))
    box:write("in", "2")
    assert.equal("2 compiled", run(DECLARES, UNWATCHED))
  end)

  it("is not made where watching is only impossible, and a warning says so", function()
    local script =
      'print(require("support.probe").script("cat $BOX/in", { inputs = { "other" } })())'
    for value = 1, 2 do
      box:write("in", tostring(value))
      local ended = box:start(script, TRACED):wait()
      assert.equal(value .. " compiled\n", ended.stdout)
      assert.matches("not kept in the cache: its steps cannot be traced here", ended.stderr)
    end
  end)

  it("is not made for a plan that declares nothing", function()
    box:write("in", "1")
    for _, options in ipairs { TRACED, TRACED, UNWATCHED, UNWATCHED } do
      assert.equal("1 compiled", run("{}", options))
    end
  end)

  it("is built where a watched one was refused, as watching may have been the cause", function()
    local script = [[
      local steps = { { "grep", "TracerPid:.0$", "/proc/self/status", stdout = "out" } }
      local future = require("kiln").submit("command", { steps = steps, outputs = { "out" } })
      local artifact, failure = future:try()
      print(artifact and artifact.outcome or failure.kind)]]
    assert.equal("compile", box:run(script))
    assert.equal("compiled", box:run(script, UNWATCHED))
  end)

  it("is not needed where a watched one stands", function()
    box:write("in", "1")
    assert.equal("1 compiled", run "{}")
    assert.equal("1 cached", run("{}", TRACED))
  end)
end)

describe("with watching off", function()
  before_each(function()
    box:setenv("KILN_WATCH", 0)
  end)

  it("a declared folder is an input, with all below it", function()
    local build = probe.script("cat $BOX/folder/*/*", { inputs = { "folder" } })
    box:write("folder/sub/a", "1")
    probe.notices(build, 1, function()
      box:write("folder/sub/b", "2")
    end, 12)
  end)

  it(
    "a depfile's files may be shadowed beside each other, at a cost that grows as they do",
    function()
      local function build(count)
        local names = {}
        for i = 1, count do
          names[i] = box:write(("tree/%d/sub/%d.h"):format(i, i), "")
        end
        return probe.script(
          "echo 1; echo 'out: " .. table.concat(names, " ") .. "' >deps",
          { depfile = "deps" }
        ),
          names
      end
      local function facts(count)
        local script = "echo 'out: " .. table.concat(select(2, build(count)), " ") .. "' >deps"
        probe.age()
        local origin =
          require("kiln.engine.artifacts").origin(probe.submit(script, { depfile = "deps" }):wait())
        return #require("kiln.base.core").decode(
          origin.source.store:dependencies(origin.source.record)
        )
      end
      assert.is_true(facts(200) <= 10 * facts(20))
      require("support.disk").make_folder(box:path "tree/1/sub/sub")
      probe.notices(build(2), 1, function()
        box:write("tree/1/sub/sub/2.h", "")
      end, 1)
    end
  )

  it("a step that does not write its depfile is not kept", function()
    local build = probe.script("echo 1", { depfile = "deps" })
    assert.same({ "1 compiled", "1 compiled" }, { build(), build() })
  end)

  it("a refusal is not replayed", function()
    local build = probe.kernel("#include <a.h>", { include_dirs = { "." } })
    assert.equal("compile error", build())
    probe.define(box:path "a.h", 1)
    assert.equal("1 compiled", build())
  end)

  it("a folder that is swapped in during a build does not vouch for it", function()
    local gate = probe.gate():shut()
    local script = 'cat $BOX/a/in; echo "out: $BOX/a/in" > deps; ' .. gate.command
    box:write("a/in", "1")
    box:write("b/in", "2")
    local future = probe.submit(script, { depfile = "deps" })
    gate:await(future)
    assert(os.rename("a", "gone") and os.rename("b", "a"))
    gate:open()
    assert.equal("1 compiled", probe.report(future))
    assert.equal("2 compiled", probe.script(script, { depfile = "deps" })())
  end)

  it("the compiler behind a launcher is an input", function()
    probe.wrapper(box:path "bin/tool", "gcc", "-DVALUE=1")
    box:setenv("PATH", box:path "bin:" .. os.getenv "PATH")
    probe.notices(probe.kernel("", { compiler = { "env", "tool" } }), 1, function()
      probe.wrapper(box:path "bin/tool", "gcc", "-DVALUE=2")
    end, 2)
  end)

  for _, compiler in ipairs { "gcc", "clang" } do
    local function kernel(...)
      return probe.kernel("#include <a.h>", { compiler = compiler, flags = { ... } })
    end

    it(compiler .. " shows a quoted include being shadowed beside its includer", function()
      box:write("first/sub/b.h", '#include "c.h"\n')
      box:write("first/a.h", "#include <sub/b.h>\n")
      probe.define(box:path "first/c.h", 1)
      probe.notices(kernel "-Ifirst", 1, function()
        probe.define(box:path "first/sub/c.h", 2)
      end, 2)
    end)

    it(compiler .. " shows a system header's edit, though the flags say -MMD", function()
      probe.define(box:path "system/a.h", 1)
      probe.notices(kernel("-MMD", "-isystem", "system"), 1, function()
        probe.define(box:path "system/a.h", 2)
      end, 2)
    end)

    it(compiler .. " shows a system header's link being retargeted", function()
      probe.link(probe.define(box:path "1.h", 1), box:path "system/a.h")
      probe.notices(kernel("-isystem", "system"), 1, function()
        probe.link(probe.define(box:path "2.h", 2), box:path "system/a.h")
      end, 2)
    end)

    it(compiler .. " shows an edit to a header with an awkward path", function()
      local folder = disk.make_folder(box:path "a $b #c é")
      probe.define(folder .. "/a.h", 1)
      probe.notices(kernel("-I", folder), 1, function()
        probe.define(folder .. "/a.h", 2)
      end, 2)
    end)
  end

  it("an edit behind a precompiled header is seen", function()
    local function build(i)
      return probe.kernel("#include <a.h>\nint v" .. i .. ";", { include_dirs = { "." } })()
    end
    for value = 1, 2 do
      probe.define(box:path "a.h", value)
      for i = 1, 5 do
        assert.equal(value .. " compiled", build(i))
      end
    end
  end)
end)
