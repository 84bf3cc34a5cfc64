-- kiln.memo caches computations under guards, and kiln.store keeps strings by name.
local disk = require "support.disk"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local function never()
  error "computed"
end

--- A memo's key includes its function. This function's digest is the same whatever a test has it
--- do.
local function indirect(sizes)
  return debug.getregistry().computation(sizes)
end

local function memo(key, sizes, compute)
  debug.getregistry().computation = compute or sizes
  return kiln.memo(key, compute and sizes or {}, indirect)
end

local function outcome(...)
  return select(2, memo(...)).outcome
end

local function constant(value, guard)
  return function()
    return value, guard
  end
end

describe("a memo", function()
  it("gives back any plain value, in another process too", function()
    local value = { 1.5, "a\0b", false, deep = { [true] = {}, [-1] = 2 ^ 53 } }
    assert.equal("miss", outcome({ "k", a = 1, b = 2 }, constant(value)))
    assert.same(value, (memo({ "k", b = 2, a = 1 }, never)))
    assert.equal(
      "1.5\thit",
      box:run [[
      local value, report = kiln.memo({ "k", a = 1, b = 2 }, function(sizes)
        return debug.getregistry().computation(sizes)
      end)
      print(value[1], report.outcome)]]
    )
    for i, scalar in ipairs { false, 0, "", "true" } do
      memo(i, constant(scalar))
      assert.equal(scalar, (memo(i, never)))
    end
    memo("nothing", constant(nil))
    assert.equal("hit", outcome("nothing", never))
  end)

  it("keeps a variant for each guard, and tells a guard miss from a miss", function()
    assert.equal(
      "miss",
      outcome("k", { n = 32, m = 32 }, constant("square", { n = { equals = "m" } }))
    )
    local wide = { n = { min = 1, max = 100, multiple_of = 10 }, m = 7 }
    assert.equal("guard miss", outcome("k", { n = 20, m = 7 }, constant("wide", wide)))
    assert.equal("square", (memo("k", { n = 5, m = 5 }, never)))
    local value, report = memo("k", { n = 100, m = 7 }, never)
    assert.same({ "wide", "hit", wide }, { value, report.outcome, report.guard })
    for _, sizes in ipairs {
      { n = 110, m = 7 },
      { n = 25, m = 7 },
      { n = 0, m = 7 },
      { n = 20, m = 8 },
    } do
      assert.equal("guard miss", outcome("k", sizes, constant "other"))
    end
    assert.equal("miss", outcome("k", { other = 1 }, constant "other"))
  end)

  it("without a guard serves only the sizes that it was computed for", function()
    memo("k", { n = 1 }, constant "one")
    assert.equal("two", (memo("k", { n = 2 }, constant "two")))
    assert.equal("one", (memo("k", { n = 1 }, never)))
  end)

  for message, guard in pairs {
    ["no size 'm'"] = { m = 1 },
    ["no test 'multiple'; did you mean 'multiple_of'"] = { n = { multiple = 2 } },
    ["must be an integer or a size's name"] = { n = { max = print } },
    ["does not hold for its value, 4"] = { n = { max = 3 } },
    ["a guard is a table, not a function"] = print,
  } do
    it("rejects a bad guard: " .. message, function()
      assert.matches(
        message,
        box.failure(memo, "k", { n = 4 }, constant(1, guard)).message,
        1,
        true
      )
    end)
  end

  it("is bypassed, with a reason, for what cannot be keyed or kept", function()
    local cycle = {}
    cycle[1] = cycle
    for reason, case in pairs {
      ["key.*a function"] = { { print }, 1 },
      ["key.*holds itself"] = { cycle, 1 },
      ["key.*an object"] = { setmetatable({}, { __index = {} }), 1 },
      ["result.*a function"] = { "k", print },
    } do
      for _ = 1, 2 do
        local value, report = memo(case[1], constant(case[2]))
        assert.same({ case[2], "bypass" }, { value, report.outcome })
        assert.matches(reason, report.reason)
      end
    end
    assert.equal("bypass", kiln.config.patch({ cache = false }, outcome, "k", constant(1)))
  end)

  it("keeps nothing of a computation that fails", function()
    local failure = box.failure(kiln.config.patch, { salt = "" }, memo, "k", never)
    assert.matches("computed\nstack traceback:\n[^\n]*\n[^\n]*memo_spec.lua:8:", failure)
    assert.equal(1, select(2, failure:gsub("stack traceback", "")))
    assert.equal("miss", outcome("k", constant(1)))
  end)

  describe("that builds", function()
    local function compute()
      local object = kiln.task(kiln.build, "c", {
        source = '#include "v.h"\nint g(void) { return V; }',
        include_dirs = { "." },
        output = "object",
      })
      assert(not kiln.submit("c", { source = "refused" }):try())
      local kernel = kiln.build("c", {
        source = "int g(void); int f(void) { return g(); }",
        objects = { object },
        functions = { f = "int (void)" },
      })
      return { kernel = kernel, answer = kernel:load().f() }
    end

    before_each(function()
      box:write("v.h", "#define V 1\n")
      memo("k", compute)
    end)

    it("restores its artifacts, even evicted ones, and reports the time saved", function()
      local value, report = memo("k", never)
      assert.same({ 1, 1, 2 }, { value.answer, value.kernel:load().f(), #report.artifacts })
      assert.is_true(report.time_saved > 0 and report.time_saved <= report.seconds)
      disk.remove(value.kernel:path():match "^(.*)/")
      value, report = memo("k", never)
      assert.same(
        { "hit", "compiled", 1 },
        { report.outcome, value.kernel.outcome, value.kernel:load().f() }
      )
    end)

    it("is stale when one of its artifacts is, and so is a memo around it", function()
      local function outer()
        return memo("k", compute).answer
      end
      assert.equal(1, (memo("outer", outer)))
      box:write("v.h", "#define V 2\n")
      local value, report = memo("outer", outer)
      assert.same({ 2, "miss" }, { value, report.outcome })
      assert.matches("c request that it made now has another result", report.reason)
      assert.equal(2, (memo("outer", never)))
    end)
  end)

  it("keys an artifact by its digest", function()
    local function text(script)
      return kiln.build(
        "command",
        { steps = { { "sh", "-c", script, stdout = "o" } }, outputs = { "o" } }
      )
    end
    memo({ text "echo a" }, constant(1))
    assert.equal("hit", outcome({ text "echo a; true" }, never))
    assert.equal("miss", outcome({ text "echo b" }, constant(2)))
    local step = { "sh", "-c", "sleep 0.1; echo a", stdout = "o" }
    local pending = kiln.submit("command", { steps = { step }, outputs = { "o" } })
    assert.equal("hit", outcome({ pending }, never))
  end)

  it("does not collect what another task builds meanwhile", function()
    local gate = kiln.submit("c", { source = "int gate;" })
    local other = kiln.task(function()
      gate:wait()
      return kiln.build("c", { source = "int other;" })
    end)
    local _, report = memo("k", function()
      return other:wait() and 1
    end)
    assert.same({}, report.artifacts)
  end)

  it("whose entry is damaged is computed again", function()
    memo("k", constant "right")
    local text = disk.list(box.cache .. "/v1/objects")[1] .. "/text"
    local content = disk.read(text):gsub("right", "wrong")
    os.remove(text)
    disk.write(text, content)
    assert.equal("again", (memo("k", constant "again")))
    assert.equal("again", (memo("k", never)))
  end)
end)

describe("a memo's requests", function()
  local device = "first"

  kiln.backend {
    name = "greeting",
    options = { to = { type = "string" } },
    settings = { word = { type = "string", default = "hello" } },
    plan = function(request)
      request.to = request.to or device
      local text = kiln.config.greeting.word .. " " .. request.to
      return { files = { out = text }, steps = {}, outputs = { "out" } }
    end,
  }

  local function greet()
    return disk.read(kiln.build("greeting", {}):path())
  end

  local function remembered(key, compute)
    local value, report = memo(key, compute)
    return value .. ", " .. report.outcome
  end

  local function saying(word, ...)
    return kiln.config.patch({ greeting = { word = word } }, ...)
  end

  before_each(function()
    device = "first"
  end)

  it("are made again under the caller's patch", function()
    assert.equal("hello first, miss", remembered("k", greet))
    assert.equal("bye first, miss", saying("bye", remembered, "k", greet))
    assert.equal("bye first, hit", saying("bye", remembered, "k", never))
    assert.equal("hello first, miss", remembered("k", greet))
  end)

  it("keep the patches made inside it, and inside a memo around it", function()
    local function outer()
      return saying("bye", remembered, "inner", greet)
    end
    assert.equal("bye first, miss, miss", saying("bye", remembered, "outer", outer))
    assert.equal("bye first, miss, hit", saying("other", remembered, "outer", never))
    assert.equal("hello first, miss", remembered("inner", greet))
  end)

  it("compile nothing where that is forbidden", function()
    remembered("k", greet)
    device = "second"
    local compiles = kiln.stats().compiles
    local failure = box.failure(kiln.config.patch, { compile = "never" }, memo, "k", greet)
    assert.same({ "miss", compiles }, { failure.kind, kiln.stats().compiles })
  end)

  it("are planned afresh", function()
    assert.equal("hello first, miss", remembered("k", greet))
    device = "second"
    assert.equal("hello second, miss", remembered("k", greet))
  end)

  it("take relative paths from the caller's folder", function()
    local function compute()
      return kiln.load("c", { file = "k.c", functions = { f = "int ()" } }).f()
    end
    for i, expected in ipairs { "hello first, miss", "hello first, hit" } do
      box:write(i .. "/k.c", ("int f(void) { return %d; }"):format(i))
      require("posix.unistd").chdir(box:path(tostring(i)))
      assert.equal(i .. ", miss", remembered("relative", compute))
      assert.equal(i .. ", hit", remembered("relative", never))
      assert.equal(expected, remembered("anywhere", greet))
    end
  end)

  it("tie the memo to its folder if they predate the computation", function()
    local earlier = kiln.build("greeting", {})
    memo("k", constant(earlier))
    assert.equal(earlier.digest, memo("k", never).digest)
    require("posix.unistd").chdir "/"
    assert.matches("computed in", select(2, memo("k", constant(1))).reason)
  end)

  it("never put a secret in the cache", function()
    box:setenv("KILN_SECRET_ENV", "LICENCE_*")
    local _, report = memo("k", function()
      return kiln.build("greeting", { env = { LICENCE_KEY = "hunter2" } })
    end)
    assert.equal("bypass", report.outcome)
    assert.matches("the secret LICENCE_KEY", report.reason)
    assert.equal(1, kiln.run({ "grep", "-rq", "hunter2", box.cache }).status)
    assert.equal("cached", kiln.build("greeting", { env = { LICENCE_KEY = "other" } }).outcome)
  end)

  it("cannot include an artifact from kiln.find, and the report says so", function()
    local found = kiln.find(kiln.build("lua", { source = "return 1" }).key)
    local _, report = memo("k", constant(found))
    assert.equal("bypass", report.outcome)
    assert.matches("kiln.find has no request", report.reason)
    assert.matches("kiln.find has no request", box.failure(found.load, found).message)
  end)
end)

describe("kiln.store", function()
  it("keeps short and long strings, and the latest of a name", function()
    assert.is_nil(kiln.store.get "name")
    for _, value in ipairs { "", "@", ("x"):rep(2 ^ 20), ("y"):rep(5000), "short" } do
      assert.is_true(kiln.store.put("name", value))
      assert.is_true(value == kiln.store.get "name")
    end
    assert.equal("short", box:run 'print(kiln.store.get "name")')
  end)

  it("stays within the cache's bounds", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    for i = 1, 30 do
      kiln.store.put("name" .. i, ("x"):rep(2 ^ 17))
    end
    assert.is_true(#disk.list(box.cache .. "/v1/objects") <= 8)
    assert.is_nil(kiln.store.get "name1")
    assert.equal(2 ^ 17, #kiln.store.get "name30")
  end)
end)
