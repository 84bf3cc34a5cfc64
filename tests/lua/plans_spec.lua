-- Plans and backends, apart from any compiler.
local disk = require "support.disk"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

kiln.backend {
  name = "given",
  options = { plan = { type = "any", required = true } },
  plan = function(request)
    return request.plan
  end,
}

local function build(plan, request)
  request = request or {}
  request.plan = plan
  return kiln.build("given", request)
end

local function shell(script, files)
  return { files = files, steps = { { "sh", "-c", script } }, outputs = { "out" } }
end

describe("a plan", function()
  it("stages files, runs its steps in order and keeps its outputs", function()
    local plan = {
      files = { ["a/in"] = "b\na\n" },
      steps = { { "sort", { { "a/in" }, false }, stdout = "sorted" }, { "cp", "sorted", "copy" } },
      outputs = { "copy", "sorted" },
    }
    local artifact = build(plan)
    assert.equal("compiled", artifact.outcome)
    assert.same({ "copy", "sorted" }, artifact:outputs())
    assert.equal("a\nb\n", disk.read(artifact:path()))
    assert.equal("a\nb\n", disk.read(artifact:path "sorted"))
    local again = build(plan)
    assert.same(
      { "cached", artifact.key, artifact.digest },
      { again.outcome, again.key, again.digest }
    )
  end)

  it("keeps folders, and copies them out whole", function()
    local artifact = build(shell "mkdir -p out/deep; echo x > out/deep/f; cp /bin/true out/run")
    assert.equal(box:path "saved/here/out", artifact:save "saved/here")
    assert.equal("x\n", disk.read(box:path "saved/here/out/deep/f"))
    assert.equal("program", kiln.files.kind(box:path "saved/here/out/run"))
  end)

  it("passes arguments as they are, with no shell between", function()
    local words = { "a b", "$HOME", "; rm x", "'\"", "é", "" }
    local artifact =
      build { steps = { { "printf", "%s|", words, 0.1, stdout = "out" } }, outputs = { "out" } }
    assert.equal(table.concat(words, "|") .. "|0.1|", disk.read(artifact:path()))
  end)

  it("does not confuse where one argument ends and the next begins", function()
    local function echo(...)
      return build({ steps = { { "echo", ..., stdout = "out" } }, outputs = { "out" } }).key
    end
    assert.are_not.equal(echo { "ab", "c" }, echo { "a", "bc" })
    assert.equal(echo { "a", { "b" } }, echo { "a", "b" })
  end)

  it("gives steps only the variables that are named", function()
    box:setenv("UNRELATED", "leak")
    box:setenv("PASSED", "1")
    local plan =
      shell 'echo "$UNRELATED,$PASSED,$GIVEN,$LC_ALL" > out; test -w "$HOME" -a -w "$TMPDIR"'
    assert.equal(",1,2,C\n", disk.read(build(plan, { env = { "PASSED", GIVEN = 2 } }):path()))
    box:setenv("KILN_PASS_ENV", "UNREL*")
    assert.equal("leak,,,C\n", disk.read(build(plan):path()))
  end)

  it("keeps secrets out of keys, logs and commands", function()
    box:setenv("KILN_SECRET_ENV", "LICENCE")
    box:setenv("LICENCE", "hunter2")
    local plan = shell 'echo "using $LICENCE"; test -n "$LICENCE" && : > out'
    assert.equal("using *******\n", build(plan).log)
    box:setenv("LICENCE", "swordfish")
    assert.equal("cached", build(plan).outcome)
    local failure = box.failure(build, shell 'echo "$LICENCE"; false')
    assert.is_nil(tostring(failure):find "swordfish")
    assert.is_nil(disk.read(box.cache .. "/v1/index"):find "swordfish")
  end)

  it("is keyed by the digest of another's output, not by how that was made", function()
    local function second(script)
      return build(shell("tr a-z A-Z < in > out", { ["in"] = build(shell(script)):file() }))
    end
    assert.equal("HI\n", disk.read(second("echo hi > out"):path()))
    assert.equal("cached", second("printf 'hi\\n' > out").outcome)
    assert.equal("HO\n", disk.read(second("echo ho > out"):path()))
  end)

  it("never takes or changes a file of the user's that an output links to", function()
    local own = box:write("own", "mine")
    for _, link in ipairs { "ln", "ln -s" } do
      local plan = shell(("%s %s out"):format(link, own))
      box:write("own", "mine")
      assert.equal("mine", disk.read(build(plan):path()))
      box:write("own", "changed")
      assert.equal("changed", disk.read(build(plan):path()))
    end
  end)

  it("fails if an output is not written", function()
    local failure = box.failure(build, shell "true")
    assert.matches("did not write the output out", failure.message)
  end)

  it("falls back on its own steps when a shortcut fails, under the same key", function()
    local function with_shortcut(script, salt)
      local plan = shell("echo plain > out", { salt = salt })
      plan.shortcut = script
        and function()
          return { first = shell "echo first > out", steps = { { "sh", "-c", script } } }
        end
      return build(plan)
    end
    local quick = with_shortcut("cat out > made; rm out; mv made out", "a")
    assert.equal("first\n", disk.read(quick:path()))
    assert.equal(quick.key, with_shortcut(nil, "a").key)
    assert.equal("plain\n", disk.read(with_shortcut("false", "b"):path()))
  end)

  it("takes a shortcut's failure for its own if it fails alike", function()
    local plan = shell "echo plain > out"
    function plan.shortcut()
      return { steps = { { "sh", "-c", "echo quick; false" } }, fails_alike = true }
    end
    assert.equal("quick\n", box.failure(build, plan).log)
  end)

  local function by_shortcut(steps, files)
    local plan = shell "echo plain > out"
    function plan.shortcut()
      return { steps = steps, files = files }
    end
    local artifact = build(plan)
    return disk.read(artifact:path()), artifact.log
  end

  it("reads the first words of a shortcut's step from a file", function()
    local steps = { { "last", command = "words", stdout = "out" } }
    assert.equal("<a b><><last>", (by_shortcut(steps, { words = "printf\n<%s>\na b\n\n" })))
  end)

  it("fails a shortcut whose command's file is empty", function()
    local steps = { { "touch", "out", command = "words" } }
    assert.equal("plain\n", (by_shortcut(steps, { words = "" })))
  end)

  it("runs a fallback only after a failure, whose messages it drops", function()
    local text, log = by_shortcut {
      { "sh", "-c", "echo first; echo 1 > out" },
      { "sh", "-c", "echo 2 >> out", fallback = true },
      { "sh", "-c", "echo 3 >> out", fallback = true },
      { "sh", "-c", "echo dropped; exit 1" },
      { command = "absent", fallback = true },
      { "kiln-no-such-program", fallback = true },
      { "sh", "-c", "echo last; echo 4 >> out", fallback = true },
    }
    assert.same({ "1\n4\n", "first\nlast\n" }, { text, log })
  end)

  it("gives a shortcut's variables to it and to what it builds on", function()
    local plan = shell "echo plain > out"
    function plan.shortcut()
      return {
        first = { steps = { { "printenv", "HINT", stdout = "made" } }, outputs = { "made" } },
        steps = { { "sh", "-c", 'echo "$(cat made) $HINT" > out' } },
        env = { HINT = "quick" },
      }
    end
    assert.equal("quick quick\n", disk.read(build(plan):path()))
  end)

  for mistake, plan in pairs {
    ["has no field 'output'; did you mean 'outputs'"] = { steps = {}, output = { "x" } },
    ["'../x' must be a plain name"] = { files = { ["../x"] = "" }, steps = {}, outputs = {} },
    ["'/etc/passwd' must be a plain name"] = { steps = {}, outputs = { "/etc/passwd" } },
    ["a step must be a table, not a string"] = { steps = { "gcc -c x.c" }, outputs = {} },
    ["cannot have a command"] = { steps = { { command = "words" } }, outputs = {} },
    ["names no program"] = { steps = { {} }, outputs = {} },
    ["argument 2 must be a string, not a function"] = { steps = { { "ls", print } }, outputs = {} },
  } do
    it("is refused when it " .. mistake, function()
      local failure = box.failure(build, plan)
      assert.equal("plugin", failure.kind)
      assert.matches(mistake, failure.message, 1, true)
      assert.matches("backend 'given' %(.*plans_spec.lua:%d+%)", failure.message)
    end)
  end
end)

describe("a backend", function()
  it("is found on KILN_PLUGIN_PATH: the Fortran one of the manual", function()
    box:setenv("KILN_PLUGIN_PATH", disk.root .. "/examples/backends")
    local library = kiln.load("fortran", {
      source = [[
        integer(c_int) function twice(n) bind(c)
          use iso_c_binding
          integer(c_int), value :: n
          twice = 2 * n
        end function]],
      functions = { twice = "int (int)" },
    })
    assert.equal(42, library.twice(21))
  end)

  it("keys what is not a file", function()
    local constant = 7
    kiln.backend {
      name = "keyed",
      key = function()
        return { constant = constant }
      end,
      plan = function()
        return shell ": > out"
      end,
    }
    local outcomes = {}
    for i, value in ipairs { 7, 8, 7 } do
      constant = value
      outcomes[i] = kiln.build("keyed", {}).outcome
    end
    assert.same({ "compiled", "compiled", "cached" }, outcomes)
  end)

  it("may build what it needs first, and hand over to another", function()
    kiln.backend {
      name = "generated",
      plan = function()
        local source = disk.read(build(shell "echo 'int f(void) { return 5; }' > out"):path())
        return kiln.submit("c", { source = source, functions = { f = "int (void)" } })
      end,
    }
    local future = kiln.submit("generated", {})
    assert.equal(5, future:wait():load().f())
  end)
end)

describe("kiln.hash", function()
  it("does not depend on the order of keys, and tells types apart", function()
    local forward, backward = {}, {}
    for i = 1, 50 do
      forward["k" .. i], backward["k" .. 51 - i] = i, 51 - i
    end
    assert.equal(kiln.hash(forward), kiln.hash(backward))
    local seen = {}
    for _, value in ipairs { 1, "1", true, "true", { 1 }, { "1" }, { { 1 } }, {}, "", { true } } do
      assert.is_nil(seen[kiln.hash(value)])
      seen[kiln.hash(value)] = true
    end
  end)
end)
