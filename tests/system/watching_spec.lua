-- What watching must see of any step, whatever the step does and whatever is done meanwhile.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function notices_edit(script, name)
  box:write(name, "1")
  probe.notices(probe.script(script), 1, function()
    box:write(name, "2")
  end, 2)
end

local function is_never_kept(build, result)
  assert.equal(result .. " compiled", build())
  assert.equal(result .. " compiled", build())
end

describe("a file", function()
  for how, script in pairs {
    ["after a change of folder"] = "cd $BOX/folder && cat ../folder/in",
    ["through a link in scratch"] = "ln -s $BOX/folder here && cat here/in",
    ["through /proc"] = "cd $BOX && cat /proc/self/cwd/folder/in",
    ["relative to a descriptor"] = "grep -rh . $BOX/folder",
    ["by a background process"] = "cat $BOX/folder/in & wait",
    ["for writing too"] = "cat <> $BOX/folder/in",
    ["after moving another into its folder"] = ": > x; mv x $BOX/folder; cat $BOX/folder/in",
    ["after failing to replace it"] = ": > x; mv -n x $BOX/folder/in; cat $BOX/folder/in",
    ["after failing to remove its folder"] = "unlink $BOX/folder; cat $BOX/folder/in",
  } do
    it("is an input when it is read " .. how, function()
      notices_edit(script, "folder/in")
    end)
  end

  it("is an input when it is only measured", function()
    box:write("in", "1")
    probe.notices(probe.script "stat -c %s $BOX/in", 1, function()
      box:write("in", "22")
    end, 2)
  end)

  it("is an input in /dev/shm", function()
    local folder = assert(posix.stdlib.mkdtemp "/dev/shm/kiln-test-XXXXXX")
    finally(function()
      disk.remove(folder)
    end)
    probe.link(folder, box:path "shared")
    notices_edit("cat $BOX/shared/in", "shared/in")
  end)

  it("is an input directly in /dev/shm, if the step did not make it", function()
    local path = disk.write("/dev/shm/" .. box.folder:match "[^/]*$", "1")
    finally(function()
      os.remove(path)
    end)
    probe.notices(probe.script("cat " .. path), 1, function()
      disk.write(path, "2")
    end, 2)
  end)

  it("is no input in a temporary folder in /dev/shm", function()
    local build = probe.script "d=$(mktemp -d -p /dev/shm); echo 1 >$d/x; cat $d/x; rm -r $d"
    assert.same({ "1 compiled", "1 cached" }, { build(), (build()) })
  end)

  it("is an input when it is so large that another thread reads it", function()
    local path = box:write("in", ("1"):rep(2 ^ 25))
    probe.age()
    probe.notices(probe.script "tail -c 1 $BOX/in", 1, function()
      probe.edit_in_disguise(path, ("1"):rep(2 ^ 25 - 1) .. "2")
      probe.age()
    end, 2)
  end)

  it("is an input when it is large enough for its digest to be remembered", function()
    local path = box:write("in", ("1"):rep(2 ^ 17))
    probe.notices(probe.script "tail -c 1 $BOX/in", 1, function()
      probe.edit_in_disguise(path, ("1"):rep(2 ^ 17 - 1) .. "2")
      probe.age()
    end, 2)
  end)

  it("is no input when the step wrote it first", function()
    local build = probe.script "echo 1 > $BOX/own; cat $BOX/own; mkdir $BOX/new; rmdir $BOX/new"
    box:write("own", "0")
    assert.equal("1 compiled", build())
    box:write("own", "2")
    assert.equal("1 cached", build())
  end)

  for how, script in pairs {
    file = "test -f $BOX/own/x || echo 1 > $BOX/own/x; cat $BOX/own/x",
    folder = "mkdir $BOX/own/x && echo 1 > $BOX/own/x/y; cat $BOX/own/x/y",
  } do
    it("is an input once a step has left it, as a " .. how .. ", for next time", function()
      disk.make_folder(box:path "own")
      assert.equal("1 compiled", probe.script(script)())
      box:write(how == "file" and "own/x" or "own/x/y", "2")
      assert.equal("2 compiled", probe.script(script)())
      assert.equal("2 cached", probe.script(script)())
    end)
  end

  it("keeps a step out of the cache if that reads and then rewrites it", function()
    local build = probe.script "n=$(cat $BOX/count); echo $((n + 1)) > $BOX/count; echo $n"
    box:write("count", "1")
    assert.equal("1 compiled", build())
    assert.equal("2 compiled", build())
  end)
end)

describe("a folder that is listed", function()
  it("is an input by its names, and not by what they hold", function()
    local build = probe.script "cd $BOX/folder; echo *"
    box:write("folder/a", "")
    probe.notices(build, "a", function()
      box:write("folder/b", "")
    end, "a b")
    box:write("folder/b", "changed")
    os.remove(box:write("folder/c", ""))
    assert.equal("a b cached", build())
  end)

  it("is an input if it is /dev/shm", function()
    local name = box.folder:match "[^/]*$"
    local build = probe.script(("cd /dev/shm; echo * | grep -c %s; true"):format(name))
    finally(function()
      os.remove("/dev/shm/" .. name)
    end)
    assert.equal("0 compiled", build())
    disk.write("/dev/shm/" .. name, "")
    assert.equal("1 compiled", build())
  end)
end)

describe("during a build", function()
  -- Runs `command` twice, with `change` between the two and `undo` after them.
  local function race(command, change, undo)
    local first, second = probe.gate("first"):shut(), probe.gate("second"):shut()
    local script = table.concat({ command, first.command, command, second.command }, "\n")
    probe.age()
    local future = probe.submit(script)
    first:await(future)
    change()
    first:open()
    second:await(future)
    undo()
    second:open()
    return probe.report(future), probe.script(script)
  end

  local function nothing() end

  local function writes(name, text)
    return function()
      box:write(name, text)
    end
  end

  local function removes(name)
    return function()
      assert(os.remove(box:path(name)))
    end
  end

  it("a change beside the inputs does no harm", function()
    box:write("in", "1")
    local _, again = race("cat $BOX/in", writes("other", ""), nothing)
    assert.equal("11 cached", again())
  end)

  it("a file that is edited is not stored under either content", function()
    box:write("in", "1")
    local result, again = race("cat $BOX/in", writes("in", "2"), nothing)
    assert.same({ "12 compiled", "22 compiled" }, { result, again() })
    box:write("in", "1")
    assert.equal("11 compiled", again())
  end)

  it("a file may be changed and changed back", function()
    box:write("in", "1")
    local result, again = race("cat $BOX/in", writes("in", "2"), writes("in", "1"))
    assert.same({ "12 compiled", "11 compiled" }, { result, again() })
  end)

  it("a file may be created and deleted", function()
    local result, again = race("cat $BOX/in || printf 0", writes("in", "1"), removes "in")
    assert.same({ "01 compiled", "00 compiled" }, { result, again() })
  end)

  it("a name may come and go in a folder that is listed", function()
    box:write("folder/a", "")
    local command = "cd $BOX/folder; printf %s *"
    local result, again = race(command, writes("folder/b", ""), removes "folder/b")
    assert.same({ "aab compiled", "aa compiled" }, { result, again() })
  end)

  it(
    "a folder may be swapped and swapped back, which leaves its files' timestamps alone",
    function()
      local function swap()
        assert(os.rename("a", "c") and os.rename("b", "a") and os.rename("c", "b"))
      end
      box:write("a/in", "1")
      box:write("b/in", "2")
      local result, again = race("cat $BOX/a/in", swap, swap)
      assert.same({ "12 compiled", "11 compiled" }, { result, again() })
    end
  )

  it("a header that the compiler has read may be edited", function()
    local gate = probe.gate():shut()
    box:write("cc", '#!/bin/sh\ngcc "$@" || exit\n' .. gate.command)
    probe.define(box:path "a.h", 1)
    local request = { compiler = "./cc", include_dirs = { "." } }
    local build = probe.kernel("#include <a.h>", request)
    local future = kiln.submit("c", request)
    gate:await(future)
    probe.define(box:path "a.h", 2)
    gate:open()
    assert.equal(1, future:wait():load().value())
    assert.equal("2 compiled", build())
  end)

  it("an equal request that follows an edit does not share the old result", function()
    local gate = probe.gate():shut()
    local script = "cat $BOX/in; " .. gate.command
    box:write("in", "1")
    local early = probe.submit(script)
    gate:await(early)
    box:write("in", "2")
    local late = probe.submit(script)
    assert.is_false(late:ready())
    gate:open()
    assert.same({ "1 compiled", "2 compiled" }, { probe.report(early), probe.report(late) })
  end)
end)

describe("a step is not kept if it", function()
  local socket = posix.sys.socket

  -- Has a step `send` to a socket of the test's own, which never needs to answer.
  local function talks_to(address, kind, send)
    local server = assert(socket.socket(address.family, kind, 0))
    finally(function()
      posix.unistd.close(server)
    end)
    assert(socket.bind(server, address))
    if kind == socket.SOCK_STREAM then assert(socket.listen(server, 8)) end
    local client = [[
      local socket = require "posix.sys.socket"
      local to = { family = %d, %s }
      local fd = socket.socket(to.family, %d, 0)
      assert(%s) print "sent"]]
    local place = address.path and ("path = %q"):format(address.path)
      or 'addr = "127.0.0.1", port = ' .. posix.port_of(server)
    box:write("client.lua", client:format(address.family, place, kind, send))
    is_never_kept(probe.script "luajit $BOX/client.lua", "sent")
  end

  local LOOPBACK = { family = socket.AF_INET, addr = "127.0.0.1", port = 0 }

  it("connects to a port", function()
    talks_to(LOOPBACK, socket.SOCK_STREAM, "socket.connect(fd, to)")
  end)

  it("connects to a unix socket", function()
    local address = { family = socket.AF_UNIX, path = box:path "socket" }
    talks_to(address, socket.SOCK_STREAM, "socket.connect(fd, to)")
  end)

  it("sends to a port without connecting", function()
    talks_to(LOOPBACK, socket.SOCK_DGRAM, 'socket.sendto(fd, "?", to)')
  end)

  it("reads a pipe that is not its own", function()
    process.run { "mkfifo", box:path "pipe" }
    box:spawn { "sh", "-c", "exec 3<> pipe; echo 1 >&3; echo 1 >&3; exec sleep 600" }
    is_never_kept(probe.script "read line < $BOX/pipe; echo $line", 1)
    local own = probe.script "mkfifo pipe; echo 1 > pipe & cat pipe"
    assert.same({ "1 compiled", "1 cached" }, { own(), own() })
  end)
end)

describe("a watched step", function()
  local function run_c(source, flags)
    local program = kiln.build("c", { source = source, flags = flags, output = "executable" })
    return probe.script(program:path() .. " && echo ran")()
  end

  it("may be built with AddressSanitizer", function()
    assert.equal("ran compiled", run_c("int main(void) { return 0; }", { "-fsanitize=address" }))
  end)

  it("hears that its own child has been continued", function()
    local source = [[
      #include <signal.h>
      #include <sys/wait.h>
      #include <unistd.h>
      int main(void) {
        pid_t child = fork();
        while (!child) pause();
        kill(child, SIGSTOP);
        waitpid(child, 0, WUNTRACED);
        kill(child, SIGCONT);
        usleep(100000);
        pid_t heard = waitpid(child, 0, WCONTINUED | WNOHANG);
        kill(child, SIGKILL);
        return heard != child;
      }]]
    assert.equal("ran compiled", run_c(source, { "-D_GNU_SOURCE" }))
  end)
end)

describe("a thread that shares the tracer's core", function()
  local PROGRAM = [[
    #define _GNU_SOURCE
    #include <pthread.h>
    #include <sched.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/wait.h>
    #include <unistd.h>
    static void burst(void) { for (int i = 0; i < 50; i++) access("/", F_OK); }
    static void *show(void *thread) {
      cpu_set_t cores;
      sched_getaffinity((pid_t)(long)thread, sizeof cores, &cores);
      dprintf(1, "%d\n", CPU_COUNT(&cores));
      return NULL;
    }
    int main(void) {
      char line[4096];
      pthread_t other;
      burst(), show(0);
      burst();
      if (!fork()) _exit(show(0) != NULL);
      wait(NULL);
      burst(), pthread_create(&other, NULL, show, 0), pthread_join(other, NULL);
      burst();
      FILE *status = fopen("/proc/self/status", "r");
      while (fgets(line, sizeof line, status))
        if (strstr(line, "Cpus_allowed_list")) dprintf(1, "%s", line);
      pthread_create(&other, NULL, show, (void *)(long)getpid()), burst(), pthread_join(other, NULL);
    }]]

  it("never sees that it does", function()
    process.run { "gcc", "-pthread", box:write("cores.c", PROGRAM), "-o", box:path "cores" }
    assert.equal(process.run { box:path "cores" } .. " compiled", probe.script "$BOX/cores"())
  end)
end)
