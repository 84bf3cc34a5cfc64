-- What must hit: results and refusals, for as long as nothing that they rest on has changed.
local disk = require "support.disk"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function build_elsewhere(options)
  local script =
    [[print(require("support.probe").kernel("#include <a.h>", { include_dirs = { %q } })())]]
  return box:run(script:format(box:path "include"), options)
end

describe("a kernel hits", function()
  before_each(function()
    probe.define(box:path "include/a.h", 1)
    assert.equal("1 compiled", build_elsewhere())
  end)

  it("with another home, folder, locale and unrelated variables", function()
    local other = disk.make_folder(box:path "other")
    local env = { HOME = other, TMPDIR = other, HOSTNAME = "other", LC_ALL = "POSIX", NEW = 1 }
    assert.equal("1 cached", build_elsewhere { env = env, cwd = other })
  end)

  it("under another host name", function()
    local wrapper = { "unshare", "-ru", "sh", "-c", 'hostname other && exec "$@"', "sh", "true" }
    if box:spawn(wrapper):wait().status ~= 0 then return pending "optional: needs namespaces" end
    table.remove(wrapper)
    assert.equal("1 cached", build_elsewhere { wrapper = wrapper })
  end)

  it("with another PATH that finds the same tools", function()
    local path = os.getenv "PATH"
    box:write("bin/unrelated", "#!/bin/sh\n")
    box:write("late/gcc", "#!/bin/sh\nexit 1")
    probe.link(kiln.which("gcc"):match "^(.*)/", box:path "alias")
    for _, other in ipairs { "%s/bin:%%s", "%s/absent:%%s", "%%s:%s/late", "%s/alias/:%%s" } do
      local env = { PATH = other:format(box.folder):format(path) }
      assert.equal("1 cached", build_elsewhere { env = env })
    end
  end)

  it("after its header is touched, replaced by a copy, or given neighbours", function()
    for _, change in ipairs { "touch a.h", "cp a.h b.h; mv b.h a.h", "mkdir sub; : > b.h" } do
      process.run({ "sh", "-c", change }, { cwd = box:path "include" })
      assert.equal("1 cached", build_elsewhere())
    end
  end)

  it("in a cache that has been moved, and still sees edits there", function()
    local first = { env = { KILN_CACHE_DIR = box:path "old/place/cache" } }
    local moved = { env = { KILN_CACHE_DIR = box:path "moved" } }
    assert.equal("1 compiled", build_elsewhere(first))
    process.run { "cp", "-R", box:path "old/place/cache", box:path "moved" }
    disk.remove(box:path "old")
    assert.equal("1 cached", build_elsewhere(moved))
    probe.define(box:path "include/a.h", 2)
    assert.equal("2 compiled", build_elsewhere(moved))
  end)
end)

describe("a key", function()
  it("is the same in 20 processes that fill in their options in different orders", function()
    local script = [[
      local defines, env, names = {}, {}, {}
      math.randomseed(tonumber(arg[1]))
      for i = 1, 12 do table.insert(names, math.random(i), "NAME" .. i) end
      for _, name in ipairs(names) do defines[name], env[name] = #name, name end
      print(kiln.build("c", { source = "int x;", defines = defines, env = env }).key)]]
    local key = box:run(script, { arguments = { 1 } })
    for seed = 2, 20 do
      assert.equal(key, box:run(script, { arguments = { seed } }))
    end
  end)

  it("is not confused with one that differs only in its last bit", function()
    local core = require "kiln.base.core"
    local hash = core.hash
    finally(function()
      core.hash = hash
    end)
    for _, outcome in ipairs { "compiled", "cached" } do
      for last = 0, 1 do
        core.hash = function()
          return ("k"):rep(15) .. string.char(last)
        end
        assert.equal(last .. " " .. outcome, probe.script("echo " .. last)())
      end
    end
  end)
end)

describe("a failure", function()
  -- To append to a file is not to read it.
  local COUNT = "printf . >> $BOX/runs; "

  local function runs_in_two_tries(script, request)
    os.remove(box:path "runs")
    for _ = 1, 2 do
      assert.is_nil((probe.submit(COUNT .. script, request):try()))
    end
    return #disk.read(box:path "runs")
  end

  it("that is the compiler's refusal is replayed, in a new process too", function()
    box:write("cc", ('#!/bin/sh\nBOX=%s; %s exec gcc "$@"'):format(box.folder, COUNT))
    local script = [[
      local request = { source = "#include <a.h>", compiler = "./cc", include_dirs = { "." } }
      for _ = 1, 3 do print(select(2, kiln.submit("c", request):try())) end]]
    box:write("a.h", "#error not yet\n")
    local first = box:run(script)
    assert.matches("not yet", first)
    local REPLAYED = " %(replayed from the cache[^)]*%)"
    local message, first_replays = first:gsub(REPLAYED, "")
    assert.equal(2, first_replays)
    assert.same({ message, 3 }, { box:run(script):gsub(REPLAYED, "") })
    assert.equal(".", disk.read(box:path "runs"))
  end)

  it("stands only until what was missing or wrong is mended", function()
    local build = probe.kernel("#include <a.h>", { include_dirs = { "include" } })
    assert.equal("compile error", build())
    box:write("include/a.h", "#error\n")
    assert.equal("compile error", build())
    probe.define(box:path "include/a.h", 1)
    assert.equal("1 compiled", build())
  end)

  it("for want of a compiler ends when one is installed", function()
    local build = probe.kernel("#define VALUE 1", { compiler = "./cc" })
    assert.equal("toolchain error", build())
    probe.wrapper(box:path "cc", "gcc")
    assert.equal("1 compiled", build())
  end)

  it("is not replayed if it was the machine's", function()
    assert.equal(1, runs_in_two_tries "exit 1")
    assert.equal(2, runs_in_two_tries "kill -TERM $$")
    assert.equal(2, runs_in_two_tries "sh -c 'kill -TERM $$'; exit 1")
    assert.equal(2, runs_in_two_tries "echo text | cat > /dev/full")
    assert.equal(1, runs_in_two_tries "echo 'cc1: out of memory' >&2; exit 1")
  end)

  it("is not replayed after a kill or a timeout", function()
    local gate = probe.gate():shut()
    local killed = probe.script(("test -e %s && kill -KILL $$; echo 1"):format(gate.path))
    assert.equal("killed error", killed())
    assert.equal("timeout error", probe.script(gate.command .. "; echo 1", { timeout = 0.1 })())
    gate:open()
    assert.equal("1 compiled", killed())
    assert.equal("1 compiled", probe.script(gate.command .. "; echo 1")())
  end)

  it("is not replayed if a secret, which no key holds, may have caused it", function()
    local build = probe.script 'test "$LICENCE" = valid && echo 1'
    box:setenv("KILN_SECRET_ENV", "LICENCE")
    box:setenv("LICENCE", "expired")
    assert.equal("compile error", build())
    box:setenv("LICENCE", "valid")
    assert.equal("1 compiled", build())
  end)
end)
