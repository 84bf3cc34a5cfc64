-- A step is never stale, whichever system call it learns something through.
local calls = require "support.calls"
local disk = require "support.disk"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function twice(script)
  local build = probe.script(script)
  return build() .. ", " .. build()
end

describe("a step that makes unusual calls", function()
  before_each(calls.install)

  for call in ("statfs write overwrite truncate chmod chown utimensat listxattr"):gmatch "%S+" do
    it("sees a file appear and go through " .. call, function()
      local build = probe.script(("$BOX/calls %s $BOX/folder/new"):format(call))
      disk.make_folder(box:path "folder")
      probe.notices(build, 0, function()
        box:write("folder/new", "")
      end, 1)
      os.remove(box:path "folder/new")
      assert.equal("0 cached", build())
    end)
  end

  for call, make in pairs { unlink = "touch", rmdir = "mkdir" } do
    it("is run again while it has something to " .. call, function()
      local script = ("$BOX/calls %s $BOX/new"):format(call)
      assert.equal("0 compiled, 0 cached", twice(script))
      for _ = 1, 2 do
        process.run { make, "new" }
        assert.equal("1 compiled", probe.script(script)())
      end
    end)
  end

  it("resolves links and dots within the root that it gives openat2", function()
    probe.link("/inner/new", box:path "root/link")
    probe.notices(probe.script "$BOX/calls in-root $BOX/root", 0, function()
      box:write("root/inner/new", "")
    end, 1)
  end)

  it("depends on the extended attributes that it reads", function()
    box:write("in", "")
    if process.run { "./calls", "setxattr", box:write("other", "") } == "0" then
      return pending "optional: needs a file system with extended attributes"
    end
    probe.notices(probe.script "$BOX/calls getxattr $BOX/in", 0, function()
      process.run { "./calls", "setxattr", "in" }
    end, 1)
  end)

  for _, call in ipairs { "unknown", "inotify $BOX", "shm", "unshare", "serve", "serve $BOX/s" } do
    it("is not kept after " .. call, function()
      assert.equal("1 compiled, 1 compiled", twice("$BOX/calls " .. call))
    end)
  end

  it("is kept if nobody else can send it anything", function()
    assert.equal("11 compiled, 11 cached", twice "$BOX/calls bind; $BOX/calls serve private")
  end)

  it("runs unwatched if it needs ptrace, and later steps are still watched", function()
    assert.equal("1 compiled, 1 compiled", twice "$BOX/calls ptrace")
    assert.matches("use ptrace", box.warnings[1])
    assert.equal("1 compiled, 1 cached", twice "echo 1")
  end)
end)

describe("a program's ELF interpreter", function()
  it("is an input while it is absent, and so is the link that leads to it", function()
    local loader = process.run({ "readelf", "-p", ".interp", "/bin/sh" }):match "/%S+"
    local source = box:write("main.c", "int main(void) { return 0; }")
    process.run { "gcc", source, "-Wl,--dynamic-linker=" .. box:path "lib/loader" }
    local build = probe.script "$BOX/a.out && echo 1 || echo 0"
    probe.notices(build, 0, function()
      probe.link(loader, box:path "lib/loader")
    end, 1)
    probe.link("elsewhere", box:path "lib/loader")
    assert.equal("0 compiled", build())
  end)
end)

describe("the table of system calls", function()
  it("takes from the headers only what those of Linux 5.15 have, as on Ubuntu 22.04", function()
    local LAST_OF_5_15 = 448
    local lines = { "#include <sys/syscall.h>" }
    for name in disk.read(disk.root .. "/core/tracer/syscalls.c"):gmatch "SYS_[%w_]+" do
      lines[#lines + 1] = ("#if %s > %d\n#error %s\n#endif"):format(name, LAST_OF_5_15, name)
    end
    assert.is_true(#lines > 100)
    process.run { "gcc", "-E", box:write("names.c", table.concat(lines, "\n") .. "\n") }
  end)
end)

describe("a step that writes outside its scratch folder", function()
  for _, redirection in ipairs { ">", ">>" } do
    it("with " .. redirection .. " is kept while it could write there", function()
      local script = ("echo 1 %s $BOX/folder/log && echo 1 || echo 0"):format(redirection)
      disk.make_folder(box:path "folder")
      assert.equal("1 compiled, 1 cached", twice(script))
      os.remove(box:path "folder/log")
      assert.equal("1 cached", probe.script(script)())
      disk.make_folder(box:path "folder/log")
      assert.equal("0 compiled, 0 cached", twice(script))
    end)
  end

  it("is not kept if it reads what it has appended to", function()
    box:write("log", "")
    assert.equal("1 compiled, 11 compiled", twice "printf 1 >> $BOX/log; cat $BOX/log")
  end)

  it("depends on the absence of a lock that it takes", function()
    local build = probe.script "mkdir $BOX/lock && rmdir $BOX/lock; echo $?"
    probe.notices(build, 0, function()
      disk.make_folder(box:path "lock")
    end, 1)
  end)

  it("depends on what it would have found in place of a file that it moves", function()
    local build = probe.script "echo 1 > x; mv -n x $BOX/in; cat $BOX/in"
    assert.equal("1 compiled", build())
    box:write("in", "2")
    assert.equal("2 compiled", build())
  end)
end)

describe("the kernel's own files", function()
  it("do no harm when they are a step's own, or say how much machine there is", function()
    local script =
      "cat /proc/self/stat /proc/$$/status /proc/meminfo > x; head -c 1 /dev/urandom > x"
    assert.equal("1 compiled, 1 cached", twice(script .. "; nproc > /dev/null; echo 1"))
  end)

  it("do no harm when they are those of a step's own zombie", function()
    local script = [[
      sh -c 'until grep -q sleep /proc/$$/comm; do :; done & echo $! > pid; exec sleep 600' &
      until test -s pid && grep -q ") Z" /proc/$(cat pid)/stat; do sleep 0.01; done
      cat /proc/$(cat pid)/status > x; echo 1]]
    assert.equal("1 compiled, 1 cached", twice(script))
  end)

  it("keep a step out of the cache if they never repeat", function()
    assert.equal("1 compiled, 1 compiled", twice "wc -l < /proc/sys/kernel/random/uuid")
  end)

  it("are inputs by their content", function()
    local script = "echo 1 > /proc/$$/comm; read line < pipe; echo 2 > /proc/$$/comm; read x < pipe"
    process.run { "mkfifo", "pipe" }
    local path = ("/proc/%d/comm"):format(box:spawn({ "sh", "-c", script }).pid)
    local function await(name)
      process.eventually(function()
        return disk.read(path):find("^" .. name)
      end)
    end
    await(1)
    probe.notices(probe.script("cat " .. path), 1, function()
      process.run { "sh", "-c", "echo > pipe" }
      await(2)
    end, 2)
  end)
end)

describe("a file that comes and goes all the time", function()
  it("leaves no entry that says it was found where it is absent", function()
    local source = [[
      #include <unistd.h>
      int main(void) { for (;;) link("model", "folder/in"), unlink("folder/in"); }]]
    local program = kiln.build("c", { source = source, output = "executable" }):path()
    disk.make_folder(box:path "folder")
    box:write("model", "")
    local function script(round)
      return ("test -e $BOX/folder/in; echo $? # %d"):format(round)
    end
    local toggler = box:spawn { program }
    for round = 1, 60 do
      probe.submit(script(round)):wait()
    end
    toggler:signal "KILL"
    toggler:wait()
    os.remove(box:path "folder/in")
    for round = 1, 60 do
      assert.matches("^1 ", probe.script(script(round))())
    end
  end)
end)

describe("in a PID namespace with the outer /proc", function()
  local INSIDE = { "unshare", "-rpf" }
  local it_inside =
    calls.optional(it, pending, calls.can_run { "unshare", "-rpf", "true" }, "PID namespaces")

  it_inside("relative paths are watched", function()
    local script = "cd $BOX/folder; cat in /proc/self/cwd/in"
    for _, text in ipairs { "1", "2" } do
      box:write("folder/in", text)
      assert.equal(text:rep(2) .. " compiled", calls.build_under(box, INSIDE, script))
      assert.equal(text:rep(2) .. " cached", probe.script(script)())
    end
  end)

  it_inside("what a step leaves running is ended", function()
    local script = [[
      local pid = require("support.probe").submit("setsid sleep 600 & echo $!"):wait():read()
      print(require("posix.signal").kill(tonumber(pid), 0) == 0)]]
    assert.equal("false", box:run(script, { wrapper = INSIDE }))
  end)

  it_inside("a warm worker's jobs are watched", function()
    local worker = 'require("kiln").serve(function(path) io.write(io.open(path):read "*a") end)'
    local script = [[
      local artifact = kiln.build("command", {
        worker = { kiln.program, "run", kiln.files.absolute "worker.lua" },
        steps = { { "in", warm = true, cwd = kiln.files.absolute "folder", stdout = "out" } },
        outputs = { "out" },
      })
      print(artifact:read() .. " " .. artifact.outcome)]]
    box:write("worker.lua", worker)
    for _, text in ipairs { "1", "2" } do
      box:write("folder/in", text)
      assert.equal(text .. " compiled", box:run(script, { wrapper = INSIDE }))
      assert.equal(text .. " cached", box:run(script, { wrapper = INSIDE }))
    end
  end)
end)

describe("the dynamic loader's cache", function()
  local can_mount = calls.can_run { "unshare", "-rm", "mount", "-t", "tmpfs", "none", "/var/cache" }
  local it_mounted =
    calls.optional(it, pending, can_mount and disk.exists "/sbin/ldconfig", "mount namespaces")

  -- Builds with a cache that also lists the libraries in some folders.
  local function build_with(folders, script, format)
    local install = [[
      mount -t tmpfs none /var/cache && /sbin/ldconfig -X -c %s -C my.cache %s &&
      mount --bind my.cache /etc/ld.so.cache && exec "$@"]]
    install = install:format(format or "new", (folders:gsub("%a+", box.folder .. "/%0")))
    return calls.build_under(box, { "unshare", "-rm", "sh", "-c", install, "sh" }, script)
  end

  local function library(folder, name, value)
    local text = ("int value(void) { return %d; }"):format(value)
    return probe.library(box:path(folder .. "/" .. name), text, "-Wl,-soname," .. name)
  end

  before_each(function()
    local main = '#include <stdio.h>\nint value(void); int main(void) { printf("%d", value()); }'
    library("other", "libother.so.1", 0)
    library("first", "libvalue.so.1", 2)
    process.run { "gcc", box:write("main.c", main), library("second", "libvalue.so.1", 1) }
  end)

  it_mounted("matters only for the libraries that were sought in it", function()
    local script = "$BOX/a.out || echo 0"
    assert.equal("0 compiled", build_with("", script))
    assert.equal("0 cached", build_with("other", script))
    assert.equal("1 compiled", build_with("second", script))
    assert.equal("1 cached", build_with("second other", script, "compat"))
    assert.equal("2 compiled", build_with("first second", script))
  end)

  it_mounted("matters as a whole to a step that reads it", function()
    local script = "grep -c libother /etc/ld.so.cache; true"
    assert.equal("0 compiled", build_with("", script))
    assert.equal("1 compiled", build_with("other", script))
  end)
end)
