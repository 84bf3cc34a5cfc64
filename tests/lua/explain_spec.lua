-- Tests the explanations of cache misses, both before a build and after it.
local json = require "dkjson"
local kiln = require "kiln"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local request

before_each(function()
  probe.define(box:path "second/v.h", 1)
  probe.wrapper(box:path "bin/cc", "gcc")
  request = {
    source = "#include <v.h>\nint f(void) {\n  return VALUE;\n}\n",
    include_dirs = { "first", "second" },
    flags = { "-O1" },
    compiler = "bin/cc",
  }
  kiln.build("c", request)
  kiln.build("c", { source = "int unrelated;" })
end)

local CHANGES = {
  ["BOX/second/v.h changed"] = function()
    probe.define(box:path "second/v.h", 2)
  end,
  ["BOX/first has appeared where a step looked"] = function()
    probe.define(box:path "first/v.h", 2)
  end,
  ["the compiler or tool BOX/bin/cc changed"] = function()
    probe.wrapper(box:path "bin/cc", "gcc", "-g")
  end,
  ["the command has -O2 in place of -O1"] = function()
    request.flags = { "-O2" }
  end,
  ["the command now has -DN=1"] = function()
    request.defines = { N = 1 }
  end,
  ["the variable CPATH is now set"] = function()
    box:setenv("CPATH", "/very/private")
  end,
  ["the source kernel.c changed at line 3"] = function()
    request.source = request.source:gsub("return", "return 1 +")
  end,
  ["the setting salt changed"] = function()
    box:setenv("KILN_SALT", "pepper")
  end,
  ["PATH finds another gcc"] = function()
    probe.wrapper(box:path "path/gcc", kiln.which "gcc")
    box:setenv("PATH", box:path "path" .. ":" .. os.getenv "PATH")
  end,
}

local function plain(lines)
  return (
    table.concat(lines, "\n"):gsub(box.folder:gsub("%p", "%%%0"), "BOX"):gsub(": return.*", "")
  )
end

describe("an explanation", function()
  for sentence, change in pairs(CHANGES) do
    it("says: " .. sentence, function()
      change()
      local compiles = kiln.stats().compiles
      assert.equal(sentence, plain(kiln.explain("c", request)))
      assert.equal(compiles, kiln.stats().compiles)
      local artifact = kiln.build("c", request)
      assert.same({}, kiln.explain("c", request))
      assert.equal(sentence, plain(artifact:explain()))
      local latest = json.decode(box:kiln("explain", "--json").stdout)[1]
      assert.same({ artifact.key, sentence }, { latest.key, plain(latest.reasons) })
    end)
  end

  it("names each of several changes, and quotes the line", function()
    request.name, request.flags = "mine", { "-O1", "-g" }
    kiln.build("c", request)
    request.flags, request.source = { "-g" }, request.source:gsub("return", "return -")
    probe.define(box:path "second/v.h", 2)
    assert.same({
      "the source mine.c changed at line 3: return - VALUE;",
      "the command no longer has -O1",
      box:path "second/v.h changed",
    }, kiln.explain("c", request))
  end)

  it("invents no causes for a kernel that was never built", function()
    probe.define(box:path "second/v.h", 2)
    assert.matches("^nothing like it", kiln.explain("c", { source = "void other(void) {}" })[1])
    request.source = request.source:gsub("<v.h>", "<stddef.h>")
    assert.same(
      { "the source kernel.c changed at line 1: #include <stddef.h>" },
      kiln.explain("c", request)
    )
  end)

  it("compares a kernel with the entry of the same name, however unlike", function()
    kiln.build("c", { name = "mine", source = "int a;\n", flags = { "-g" } })
    local lines = kiln.explain("c", { name = "mine", source = "int unrelated;", flags = { "-g" } })
    assert.same({ "the source mine.c changed at line 1: int unrelated;" }, lines)
  end)

  it("gives a file's own name and line", function()
    box:write("k.c", "int a;\nint b;\n")
    assert.equal(0, box:kiln("build", "c", "k.c").status)
    box:write("k.c", "int a;\nint c;\n")
    local expected = "k.c would miss, because\n  the source %s changed at line 2: int c;\n"
    assert.equal(expected:format(box:path "k.c"), box:kiln("explain", "c", "k.c").stdout)
    box:kiln("build", "c", "k.c")
    assert.matches("k.c changed at line 2\n", box:kiln("explain", "k.c").stdout, 1, true)
  end)

  it("says when there is nothing to compare with, or the last result was not kept", function()
    local counter = box:write("count", "1")
    local plan =
      { steps = { { "sh", "-c", 'cat "$0" > o; echo 1 >> "$0"', counter } }, outputs = { "o" } }
    assert.matches("^nothing like it", kiln.explain("command", plan)[1])
    kiln.build("command", plan)
    assert.same(
      { "its last result was not kept: BOX/count changed during the build" },
      { plain(kiln.explain("command", plan)) }
    )
  end)

  it("is the error of a miss when compiling is forbidden", function()
    box:setenv("KILN_COMPILE", "never")
    assert.equal("cached", kiln.build("c", request).outcome)
    request.flags = { "-O2" }
    local failure = box.failure(kiln.build, "c", request)
    assert.same(
      { "miss", { "the command has -O2 in place of -O1" } },
      { failure.kind, failure.reasons }
    )
  end)

  it("leaves variables' values and the source out of the cache's index", function()
    box:setenv("CPATH", "")
    kiln.build(
      "command",
      { files = { a = "my secret source" }, steps = {}, outputs = {}, env = { TOKEN = "hunter2" } }
    )
    local index = require("support.disk").read(box.cache .. "/v1/index")
    assert.is_truthy(index:find "TOKEN")
    assert.is_nil(index:find "hunter2" or index:find "my secret source")
  end)
end)

it("a traced cached failure is not called damage once tracing is off", function()
  local refused = { source = "syntax error" }
  assert.is_nil((kiln.submit("c", refused):try()))
  local lines = kiln.config.patch({ watch = false }, kiln.explain, "c", refused)
  assert.matches("its cached failure was traced", lines[1])
end)

describe("a result that was not kept", function()
  local plan

  before_each(function()
    local script = 'cat "$0" > o; if grep -q 2 o; then echo 3 > "$0"; fi'
    plan = { name = "mine", steps = { { "sh", "-c", script, box:write("in", "1") } } }
    plan.outputs = { "o" }
    kiln.build("command", plan)
    box:write("in", "2")
  end)

  it("is explained by its inputs, and not by damage", function()
    assert.equal(
      "BOX/in changed\nthis result was not kept: BOX/in changed during the build",
      plain(kiln.build("command", plan):explain())
    )
  end)

  it("is known to the command", function()
    local key = kiln.build("command", plan).key
    for _, argv in ipairs { {}, { "mine" }, { key }, { key:sub(1, 7):upper() } } do
      local latest = json.decode(box:kiln("explain", "--json", unpack(argv)).stdout)[1]
      assert.matches("not kept: BOX/in changed during the build$", plain(latest.reasons))
    end
  end)

  it("is not called damage once its input has changed back", function()
    local artifact = kiln.build("command", plan)
    box:write("in", "1")
    assert.matches("^an input differed for a while", artifact:explain()[1])
  end)
end)

it("a miss with compiling forbidden reads only the recent entries of its backend", function()
  local methods, described = getmetatable(require("kiln.store").current().store).__index, 0
  local describe_entry = methods.describe
  for i = 1, 300 do
    kiln.memo(i, function()
      return i
    end)
  end
  finally(function()
    methods.describe = describe_entry
  end)
  function methods.describe(...)
    described = described + 1
    return describe_entry(...)
  end
  box:setenv("KILN_COMPILE", "never")
  request.flags = { "-O2" }
  assert.matches("-O2 in place of -O1", box.failure(kiln.build, "c", request).reasons[1], 1, true)
  assert.is_true(described > 0 and described < 10, described)
end)
