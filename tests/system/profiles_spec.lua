-- Sandboxes whose seccomp profile refuses some system calls, and what kiln doctor says in each.
local cc = require "support.cc"
local disk = require "support.disk"
local gvisor = require "support.gvisor"
local json = require "dkjson"
local probe = require "support.probe"
local profiles = require "support.profiles"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

--- Runs the doctor, and returns each finding as "MARK DETAIL", by its subject.
local function doctor(wrapper, env, ...)
  local argv = profiles.under(wrapper, disk.kiln, "doctor", "--json", "c", ...)
  local findings = {}
  for _, each in ipairs(json.decode(box:spawn(argv, { env = env }):output())) do
    findings[each.subject] = each.mark .. " " .. each.detail
  end
  return findings
end

local function refusing(failure, calls)
  return function()
    return profiles.refusing(box, failure, calls)
  end
end

local TRACEABLE = {
  { "process_vm_readv with EPERM", refusing("EPERM", "process_vm_readv"), "process_vm_readv" },
  { "process_vm_readv with ENOSYS", refusing("ENOSYS", "process_vm_readv"), "process_vm_readv" },
  { "pidfd_open with EPERM", refusing("EPERM", "pidfd_open"), "pidfd_open" },
  { "pidfd_open with ENOSYS", refusing("ENOSYS", "pidfd_open,pidfd_send_signal"), "pidfd_open" },
  {
    "what Docker's does",
    function()
      return profiles.refusing(box, "ENOSYS", "clone3", refusing("EPERM", profiles.DOCKER)())
    end,
  },
  {
    "the calls of recent kernels",
    refusing("ENOSYS", "clone3,close_range,faccessat2,openat2,rseq,statx,copy_file_range"),
  },
}

for _, profile in ipairs(TRACEABLE) do
  local name, wrapper, refused = unpack(profile)
  describe("where a profile refuses " .. name, function()
    local function run(script)
      return box:run(script, { wrapper = wrapper() })
    end

    it("C++ is traced, and sees a header edited, shadowed and probed", function()
      local script = [[
        local source = '#include <a.h>\nextern "C" int f() { return VALUE + MORE; }\n'
        source = "#if __has_include(<b.h>)\n#define MORE 10\n#else\n#define MORE 0\n#endif\n" .. source
        local function build()
          local artifact = kiln.build("cpp", {
            source = source, include_dirs = { "first", "second" }, functions = { f = "int ()" } })
          io.write(artifact:load().f(), " ", artifact.outcome, ", ")
        end
        local probe = require "support.probe"
        probe.define("./second/a.h", 1) build() build()
        probe.define("./second/a.h", 2) build()
        probe.define("./first/a.h", 3) build()
        disk.write("./first/b.h", "") build()]]
      assert.equal("1 compiled, 1 cached, 2 compiled, 3 compiled, 13 compiled, ", run(script))
      -- Only a traced entry is a hit for a process that can trace.
      local again = script:match "^(.-)local probe" .. "build()"
      assert.equal("13 cached, ", box:run(again))
    end)

    it("a warm worker outlives a job that crashes and one that hangs", function()
      local worker = box:write(
        "worker.lua",
        [[require("kiln").serve(function(action)
          if action == "crash" then require("ffi").cast("int *", 0)[0] = 1 end
          while action == "hang" do require("support.process").sleep(1) end
          io.write(action)
        end)]]
      )
      local script = [[
        for _, action in ipairs { "one", "crash", "hang", "two", "one" } do
          io.write(require("support.probe").report(kiln.submit("command", {
            worker = { kiln.program, "run", %q }, env = { "LUA_PATH" },
            steps = { { action, warm = true, stdout = "out" } }, outputs = { "out" },
            timeout = action == "hang" and 0.3 or nil })), ", ")
        end]]
      local expected = "one compiled, system error, timeout error, two compiled, one cached, "
      assert.equal(expected, run(script:format(worker)))
    end)

    it("kiln-cc misses, hits and sees an edit", function()
      box:write("a.c", '#include "a.h"\nint value = VALUE;')
      local argv = profiles.under(wrapper(), cc.program, "gcc", "-S", "a.c")
      for _, case in ipairs { { 71, "miss" }, { nil, "hit" }, { 72, "miss" } } do
        if case[1] then probe.define(box:path "a.h", case[1]) end
        os.remove "a.s"
        local outcome = cc.outcome(box, function()
          box:spawn(argv):output()
        end)
        assert.equal(case[2], outcome)
        assert.matches(tostring(case[1] or 71), disk.read "a.s")
      end
    end)

    it("tuning finds its winner", function()
      local script = 'print(require("support.tuning").run({ NAP = { 20, 0 } }).winner.name)'
      assert.equal("double NAP=0", run(script))
    end)

    needing "python"("Python builds, calls and hits", function()
      local script = [[
import kiln
for _ in range(2):
    built = kiln.build("c", source="int f(void) { return 7; }", functions={"f": "int (void)"})
    print(built.load().f(), built.outcome)]]
      local argv = profiles.under(wrapper(), toolchains.python "python", "-B", "-c", script)
      local env = { PYTHONPATH = disk.root .. "/build/python" }
      assert.equal("7 compiled\n7 cached", box:spawn(argv, { env = env }):output())
    end)

    it("the doctor finds that all works, and names what is refused", function()
      local found = doctor(wrapper())
      assert.matches("^ok steps are traced", found.watching)
      assert.equal(refused, found.watching:match "\n(%S+) is refused")
      assert.equal("ok they run, and are traced", found.workers)
    end)
  end)
end

describe("kiln doctor", function()
  it("finds nothing refused on plain Linux, and leaves nothing behind", function()
    local found = doctor({}, { TMPDIR = disk.make_folder(box:path "tmp") })
    assert.matches("^ok steps are traced with ptrace[^\n]*$", found.watching)
    assert.equal("ok they run, and are traced", found.workers)
    assert.matches("^ok [^\n]*$", found["backend c"])
    assert.matches(": 0 entries", doctor({}).cache)
    assert.same({}, disk.list(box:path "tmp"))
  end)

  local function plain(wrapper)
    return function()
      return wrapper
    end
  end

  for _, case in ipairs {
    { refusing("EPERM", "ptrace"), "ptrace is refused %(Operation not permitted%)" },
    { refusing("ENOSYS", "ptrace,pidfd_open"), "ptrace is refused %(Function not implemented%)" },
    { refusing("EPERM", "seccomp"), "seccomp is refused" },
    { plain(probe.TRACED), "this process has a tracer already" },
    { plain { "env", "KILN_WATCH=0" }, "the setting watch is false" },
  } do
    local wrapper, cause = unpack(case)
    it("says what is cached without tracing, and that " .. cause:gsub("%%", ""), function()
      box:write(
        "plugins/sorter.lua",
        [[return { name = "sorter", options = {}, examples = { good = {} }, plan = function()
          return { steps = { { "sort", stdout = "out" } }, outputs = { "out" } }
        end }]]
      )
      local found = doctor(wrapper(), { KILN_PLUGIN_PATH = box:path "plugins" }, "sorter")
      assert.matches("^warn steps are not traced: " .. cause, found.watching)
      assert.matches("^warn they run, and those that report their inputs are cached", found.workers)
      assert.matches("^ok .*its example is cached without tracing", found["backend c"])
      assert.matches("^warn .*its example is not cached: its ", found["backend sorter"])
    end)
  end

  it("fails where no worker can run", function()
    local argv = profiles.under(refusing("EPERM", "memfd_create")(), disk.kiln, "doctor", "c")
    local ended = box:spawn(argv):wait()
    assert.matches("FAIL +workers", ended.stdout)
    assert.equal(1, ended.status)
  end)

  local lacking = gvisor.lacking()
  if lacking then return pending(lacking .. " (the doctor under gVisor)") end

  it("finds that steps and workers are traced under gVisor", function()
    local found = doctor(gvisor.wrapper(box:path "state", "overlay"))
    assert.matches("^ok steps are traced", found.watching)
    assert.equal("ok they run, and are traced", found.workers)
  end)

  it("finds that reports and checks serve under gVisor with no ptrace", function()
    local inner = refusing("EPERM", "ptrace")()
    local found = doctor(gvisor.wrapper(box:path "state", "overlay", unpack(inner)))
    assert.matches("^warn steps are not traced: ptrace is refused", found.watching)
    assert.matches("those that report their inputs are cached", found.workers)
    assert.matches("its example is cached without tracing", found["backend c"])
  end)
end)
