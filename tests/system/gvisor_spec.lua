-- What gVisor does otherwise than Linux. tests/run.lua also runs the staleness tests under it.
local cc = require "support.cc"
local disk = require "support.disk"
local gvisor = require "support.gvisor"
local posix = require "support.posix"
local probe = require "support.probe"
local process = require "support.process"
local toolchains = require "support.toolchains"

local lacking = gvisor.lacking()
if lacking then return pending(lacking) end

local needing = toolchains.needing(it, pending)
local box = require "support.sandbox"(before_each, after_each)

--- Starts Lua text in a new sandbox. All that it writes on the host is in the test's folder.
local function start(mount, script, env)
  disk.make_folder(box:path "tmp")
  local wrapper = gvisor.wrapper(box:path "state", mount, "env", "TMPDIR=" .. box:path "tmp")
  return box:start('probe = require "support.probe" ' .. script, { wrapper = wrapper, env = env })
end

local function run(mount, script, env)
  return start(mount, script, env):output()
end

local PRINT_INPUT = 'print(probe.script "cat $BOX/data/input"())'

describe("under gVisor, a worker", function()
  local CUDA = [[
    local gpu = require "support.gpu"
    for _, name in ipairs { "first", "first", "other" } do
      disk.write("./a.h", "#define NAME " .. name)
      local source = '#include <a.h>\nextern "C" __global__ void NAME() {}'
      local artifact = gpu.builder "cuda" { source = source, include_dirs = { "." } }
      io.write(gpu.holds(artifact, name) and artifact.outcome or "stale", " ")
    end]]

  for label, watch in pairs { traced = 1, untraced = 0 } do
    needing "cuda"("runs NVRTC, " .. label, function()
      assert.equal("compiled cached compiled ", run("overlay", CUDA, { KILN_WATCH = watch }))
    end)
  end

  needing "triton"("runs Triton, and sees an edit of an imported module", function()
    local script = [[
      for _, value in ipairs { 1234, 1234, 56789 } do
        disk.write("./values.py", ("import triton.language as tl\nVALUE = tl.constexpr(%d)\n"):format(value))
        local artifact = kiln.build("triton", {
          file = "k.py", kernel = "k", signature = { x = "*i32" }, arch = "sm_90",
        })
        io.write(artifact.outcome, " ")
      end]]
    local imports = "import triton\nimport triton.language as tl\nfrom values import VALUE\n"
    box:write("k.py", imports .. "@triton.jit\ndef k(x):\n    tl.store(x, VALUE)\n")
    local env = { KILN_PYTHON = toolchains.python "triton" }
    assert.equal("compiled cached compiled ", run("overlay", script, env))
  end)
end)

it("under gVisor, a kernel is loaded from a bundle", function()
  box:write("app.lua", 'print(require("support.probe").kernel "#define VALUE 7"())')
  local script = [[
    process.run { disk.kiln, "bundle", "record", "app.tar", "--", disk.kiln, "run", "app.lua" }
    print(process.run({ disk.kiln, "run", "app.lua" }, { env = { KILN_BUNDLE = "app.tar" } }))]]
  assert.equal("7 bundled", run("overlay", script))
end)

describe("under gVisor, a step", function()
  it("is cached though it leaves an orphan, which is ended", function()
    local script = [[
      local artifact = probe.submit("(sleep 1000 >/dev/null 2>&1 & echo $!)"):wait()
      local orphan = tonumber(disk.read(artifact:path()))
      process.eventually(function() return not process.is_alive(orphan) end, "its end", 10)
      print(probe.submit("(sleep 1000 >/dev/null 2>&1 & echo $!)"):wait().outcome)]]
    assert.equal("cached", run("overlay", script))
  end)

  needing "python"("may talk to itself through a socket, but not wait for others", function()
    local script = [[
      for _, text in ipairs {
        "a, b = socket.socketpair(); a.send(b'x'); b.recv(1)",
        "socket.socket().bind(('127.0.0.1', 0))",
        "socket.socket(type=socket.SOCK_DGRAM).bind(('127.0.0.1', 0))",
      } do
        local build = probe.script(('%s -BIS -c "import socket; %s"'):format(os.getenv "PYTHON", text))
        build()
        io.write(build())
      end]]
    local outcomes = run("overlay", script, { PYTHON = toolchains.python "python" })
    assert.equal(" cached cached compiled", outcomes)
  end)
end)

for _, mount in ipairs { "overlay", "exclusive", "volume" } do
  it("a write through a mapping is seen on gVisor's mount: " .. mount, function()
    box:write("data/input", "1")
    local script = [[
      local build = probe.script "cat $BOX/data/input"
      for value = 1, 2 do
        probe.age()
        build()
        probe.expect(value .. " cached", build())
        local mapping = require "support.mapping" "data/input"
        probe.age()
        build()
        mapping:write(tostring(value + 1))
        mapping:close()
        probe.expect(value + 1 .. " compiled", build())
      end]]
    run(mount, script)
  end)
end

it("under gVisor, a result is not kept if its input is mapped for writing", function()
  box:write("data/input", "1")
  local script = [[
    local mapping = require "support.mapping" "data/input"
    print(probe.submit("cat $BOX/data/input"):wait().not_kept)]]
  assert.matches("is open for writing", run("overlay", script))
end)

describe("a cache that outlives a sandbox", function()
  --- Writes two files with the same size and times, as an archive's files may have.
  local function write_twins(first, second)
    local function times(path)
      return process.run { "stat", "-c", "%y %z", path }
    end
    process.eventually(function()
      os.remove(first)
      os.remove(second)
      local files = { assert(io.open(first, "w")), assert(io.open(second, "w")) }
      process.sleep(0.02)
      for value, file in ipairs(files) do
        file:write(value)
        file:close()
      end
      return times(first) == times(second)
    end, "two writes in one tick")
  end

  for _, mount in ipairs { "exclusive", "volume" } do
    it("hits in the next, and tells a file from its twin: " .. mount, function()
      disk.make_folder(box:path "data")
      disk.make_folder(box:path "spare")
      write_twins("data/input", "spare/input")
      probe.age()
      assert.equal("1 compiled", run(mount, PRINT_INPUT))
      assert.equal("1 cached", run(mount, PRINT_INPUT))
      assert(os.rename("data", "gone") and os.rename("spare", "data"))
      assert.equal("2 compiled", run(mount, PRINT_INPUT))
    end)
  end

  it("is shared as a remote folder if it is on a volume, where locks do not reach", function()
    box:write("data/input", "1")
    assert.equal("1 compiled", run("volume", PRINT_INPUT))
    disk.remove(box:path "tmp")
    assert.equal("1 remote", run("volume", PRINT_INPUT))
    local doctor = gvisor.wrapper(box:path "state", "volume", disk.kiln, "doctor", "lua")
    assert.matches("so it is the remote cache", box:spawn(doctor):output())
  end)

  it("has kiln-cc's result on a volume by the time that its sandbox ends", function()
    box:write("a.c", "int a;\n")
    for _, mode in ipairs { "KILN_COMPILE=auto", "KILN_COMPILE=never" } do
      local words = { "env", mode, "TMPDIR=" .. disk.make_folder(box:path "tmp"), cc.program }
      local argv = gvisor.wrapper(box:path "state", "volume", unpack(words))
      for _, word in ipairs { "gcc", "-c", "a.c" } do
        table.insert(argv, word)
      end
      box:spawn(argv):output()
      assert(os.remove "a.o")
      disk.remove(box:path "tmp")
    end
  end)

  it("serves kiln-cc, which notices a header that the host has edited", function()
    local function compile()
      local argv = gvisor.wrapper(box:path "state", "exclusive", cc.program, "gcc", "-c", "a.c")
      os.remove "a.o"
      return cc.outcome(box, function()
        box:spawn(argv):output()
      end)
    end
    box:write("a.c", '#include "a.h"\nconst char *text = TEXT;\n')
    for _, text in ipairs { "first text", "other text" } do
      box:write("a.h", ('#define TEXT "%s"\n'):format(text))
      assert.equal("miss", compile())
      assert.equal("hit", compile())
      assert.matches(text, disk.read "a.o", 1, true)
    end
  end)
end)

it("the host's edit of a volume is seen in a running sandbox", function()
  box:write("data/input", "1")
  probe.age()
  local sandbox = start(
    "volume",
    [[
      probe.notices(probe.script "cat $BOX/data/input", 1, function()
        disk.write("./waiting", "")
        process.eventually(function() return not disk.exists "waiting" end)
      end, 2)]]
  )
  process.eventually(function()
    return disk.exists "waiting" or sandbox:has_ended()
  end)
  probe.edit_in_disguise(box:path "data/input", "2")
  posix.unistd.unlink "waiting"
  sandbox:output()
end)
