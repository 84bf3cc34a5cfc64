-- Tests what kiln says about the commands of kiln-cc, and what its settings do to them.
local cc = require "support.cc"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local COMPILE = { "gcc", "-c", "a.c", "-o", "a.o" }
local SCRIPT = { "sh", "-c", "echo $WORD" }

before_each(function()
  box:write("a.h", "#define VALUE 1\n")
  box:write("a.c", '#include "a.h"\nint value = VALUE;\n')
end)

local function outcome(argv, env)
  return cc.outcome(box, function()
    cc.run(box, argv, { env = env })
  end)
end

--- Runs a command, and returns why `kiln explain` says that the latest build missed.
local function why(argv, env)
  cc.run(box, argv, { env = env })
  return table.concat(json.decode(box:kiln("explain", "--json"):output())[1].reasons, "; ")
end

describe("kiln explain, after a miss of kiln-cc,", function()
  it("names the file, argument, variable or setting that changed", function()
    assert.matches("^nothing like it", why(COMPILE))
    box:write("a.h", "#define VALUE 2\n")
    assert.equal(box:path "a.h changed", why(COMPILE))
    assert.equal("the variable CPATH is now set", why(COMPILE, { CPATH = ".", UNREAD = "1" }))
    assert.equal("the setting salt changed", why(COMPILE, { KILN_SALT = "1" }))
    assert.equal("the command now has -O2", why { "gcc", "-O2", unpack(COMPILE, 2) })
    assert.matches(" cc a.c, built .*\n  the command now has", box:kiln("explain", "a.c").stdout)
    box:write("b.c", "")
    assert.matches("^nothing like it", why { "gcc", "-c", "b.c", "-o", "a.o" })
  end)

  it("follows a command whose result comes to be under another key", function()
    cc.run(box, COMPILE)
    box:write("a.h", "#warning mind\n#define VALUE 2\n")
    assert.equal(box:path "a.h changed", why(COMPILE))
  end)

  it("names any variable of a script, and keeps no value", function()
    cc.run(box, SCRIPT, { env = { UNREAD = "first-value" } })
    assert.equal("the variable UNREAD changed", why(SCRIPT, { UNREAD = "other-value" }))
    assert.falsy(disk.read(box.cache .. "/v1/index"):find "%-value")
  end)

  it("says why a result was not cached, and remembers only the last such run", function()
    box:write("log", "")
    for _ = 1, 3 do
      assert.matches("^this result was not kept: .*/log ", why { "sh", "-c", "echo >>log" })
    end
    assert.matches("not kept: .*/log ", box:kiln("explain", "sh").stdout)
    assert.equal(1, store.report("stats").entries)
    assert.equal(0, store.report("clear").entries)
  end)
end)

it("kiln-cc --explain says what a command would find, and runs nothing", function()
  local function ask(...)
    return cc.run(box, { "--explain", ... }):output()
  end
  assert.matches("would miss, because\n  nothing like it", ask(unpack(COMPILE)))
  assert.is_false(disk.exists "a.o")
  cc.run(box, COMPILE)
  os.remove "a.o"
  assert.matches("^the command would hit %x+ a.c$", ask(unpack(COMPILE)))
  assert.matches("\n  the command now has %-g$", ask("gcc", "-g", unpack(COMPILE, 2)))
  box:write("a.h", "")
  assert.matches("\n  /.*/a.h changed$", ask(unpack(COMPILE)))
  box:setenv("KILN_CACHE", "maybe")
  assert.matches("KILN_CACHE", cc.run(box, { "--explain", unpack(COMPILE) }).stderr)
  assert.is_false(disk.exists "a.o")
  box:setenv "KILN_CACHE"
  assert.same({ 0, 1 }, { cc.stats(box).hits, cc.stats(box).misses })
end)

it("kiln cache list and show give a command and the files that it restores", function()
  cc.run(box, { "gcc", "-MD", "-DA=b c", "-c", "a.c" })
  local command = "gcc -MD '-DA=b c' -c a.c"
  for _, entry in ipairs { store.report("list")[1], store.report("show", "a.c")[1] } do
    assert.same({ command, { "a.d", "a.o" } }, { entry.command, entry.restores })
  end
  local shown = box:kiln("cache", "show", "a.c").stdout
  assert.truthy(shown:find(command .. "\nrestores a.d\nrestores a.o\n", 1, true))
end)

describe("for kiln-cc, the setting", function()
  it("verbose prints one line, and costs no hit", function()
    local function told(argv, env)
      return cc.run(box, argv, { env = env }).stderr
    end
    cc.run(box, SCRIPT)
    cc.run(box, COMPILE)
    box:setenv("KILN_VERBOSE", "1")
    assert.equal("kiln-cc: sh: hit\n", told(SCRIPT))
    box:write("a.h", "#define VALUE 2\n")
    assert.equal(("kiln-cc: a.c: miss: %s changed\n"):format(box:path "a.h"), told(COMPILE))
    local off = told(COMPILE, { KILN_CACHE = "0" })
    assert.equal("kiln-cc: gcc: not cached: the setting cache is false\n", off)
    assert.matches("^kiln%-cc: sh: not cached: [^\n]+\n$", told { "sh", "-c", "echo >>a.h" })
  end)

  it("compile=never serves a hit, and fails a miss with its reason", function()
    cc.run(box, COMPILE)
    box:setenv("KILN_COMPILE", "never")
    assert.equal("hit", outcome(COMPILE))
    os.remove "a.o"
    box:write("a.h", "#define VALUE 2\n")
    local failed = cc.run(box, COMPILE)
    assert.matches("compile is never:\n  /.*/a.h changed\n$", failed.stderr)
    assert.is_false(pcall(failed.output, failed))
    assert.matches("cache is false", cc.run(box, COMPILE, { env = { KILN_CACHE = "0" } }).stderr)
    assert.is_false(disk.exists "a.o")
  end)

  it("cache=false runs the command, and makes no cache", function()
    cc.run(box, COMPILE, { env = { KILN_CACHE = "0" } }):output()
    assert.same({ true, false }, { disk.exists "a.o", disk.exists(box.cache) })
  end)

  it("watch=false serves hits, and runs the rest untraced", function()
    cc.run(box, COMPILE)
    box:setenv("KILN_WATCH", "0")
    assert.equal("hit", outcome(COMPILE))
    local status = { "grep", "TracerPid", "/proc/self/status" }
    assert.equal("uncached: the setting watch is false", outcome(status))
    assert.matches("%s0$", cc.run(box, status):output())
  end)

  it("secret_env keeps a value out of the key, and out of the cache", function()
    box:setenv("KILN_SECRET_ENV", "WORD")
    local quiet = { "sh", "-c", 'test -n "$WORD"' }
    assert.equal("miss", outcome(quiet, { WORD = "sesame" }))
    assert.equal("hit", outcome(quiet, { WORD = "other" }))
    box:setenv("WORD", "sesame")
    assert.equal("sesame", cc.run(box, SCRIPT):output())
    for _, script in ipairs {
      "echo $WORD >out",
      "printf ses; printf : >&2; sleep .1; printf a; echo me",
    } do
      assert.matches("printed or wrote a secret", outcome { "sh", "-c", script })
    end
    assert.matches("failure may be due to a secret", outcome { "false" })
    assert.equal("miss", outcome { "true", "--token=sesame" })
    assert.equal("true '--token=***'", store.report("show", "true")[1].command)
    assert.is_false(pcall(process.run, { "grep", "-r", "sesame", box.cache }))
  end)

  it("jobs limits how many commands run at once", function()
    box:setenv("KILN_JOBS", 1)
    local children = {}
    for i = 1, 3 do
      local script = "mkdir busy && sleep .1 && rmdir busy #" .. i
      children[i] = box:spawn { cc.program, "sh", "-c", script }
    end
    for _, child in ipairs(children) do
      child:output()
    end
  end)

  it("max_size bounds the cache", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    for i = 1, 8 do
      cc.run(box, { "sh", "-c", "head -c 300000 /dev/zero >out" .. i }):output()
    end
    local stats = cc.stats(box)
    assert.same({ 8, true, true }, { stats.misses, stats.bytes <= 2 ^ 20, stats.entries > 0 })
  end)
end)

describe("kiln cache show, of an entry of kiln-cc,", function()
  it("names the kind of every input, a file's mode included", function()
    cc.run(box, { "cp", "a.h", "copy.h" })
    local key = store.report("list")[1].key
    local kinds = {}
    for _, input in ipairs(store.report("show", key)[1].inputs) do
      kinds[assert(input.kind, input.path)] = true
    end
    assert.is_true(kinds.mode)
  end)
end)
