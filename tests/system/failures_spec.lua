-- A failure is kept only if it would repeat, whatever its log says; and a result serves only those
-- who may read what it was made from.
local calls = require "support.calls"
local disk = require "support.disk"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local it_as_root =
  calls.optional(it, pending, calls.is_root, "root, and a checkout for all to read")

-- The kind of error that a second try gives, whether it was replayed, and its message.
local function second_try(submit)
  assert.is_nil((submit():try()))
  local _, failure = submit():try()
  local is_replayed = failure.message:find "%(replayed"
  return failure.kind .. (is_replayed and " replayed" or ""), failure.message
end

local function fate(script)
  return second_try(function()
    return probe.submit(script)
  end)
end

describe("a refusal is replayed", function()
  it("whatever its log quotes", function()
    local source = 'int x = sizeof "out of memory, No space left on device" oops;'
    local outcome = second_try(function()
      return kiln.submit("c", { source = source })
    end)
    assert.equal("compile replayed", outcome)
  end)

  it("under limits that it did not reach", function()
    local limits = "ulimit -s 4096; ulimit -n 64; ulimit -v 4000000; ulimit -t 100; "
    assert.equal("compile replayed", (fate(limits .. "echo oops | gcc -xc -")))
  end)

  it("after a fault that the program repaired, as virtual machines do", function()
    calls.install()
    assert.equal("compile replayed", (fate "$BOX/calls repair; exit 1"))
  end)
end)

describe("a failure is the machine's, and names its cause,", function()
  before_each(calls.install)

  for title, case in pairs {
    ["after a crash that was caught"] = { "$BOX/calls crash", "signal 11" },
    ["after an abort that was caught"] = { "trap 'exit 1' ABRT; kill -ABRT $$", "signal 6" },
    ["after a request to end"] = { "trap 'exit 1' TERM; kill -TERM $$", "signal 15" },
    ["at a limit on memory"] = {
      "ulimit -v 50000; test $($BOX/calls allocate 100) = 1",
      "Cannot allocate memory",
    },
    ["on asking for more memory than there is"] = {
      "test $($BOX/calls allocate 1000000000) = 1",
      "Cannot allocate memory",
    },
    ["at a limit on descriptors"] = { "ulimit -n 20; $BOX/calls hoard", "Too many open files" },
    ["at a limit on a file's size"] = {
      "trap '' XFSZ; ulimit -f 1; head -c 9999 /dev/zero > x",
      "File too large",
    },
    ["on a full device"] = { "echo 1 2> /dev/null > /dev/full", "No space left" },
  } do
    it(title, function()
      local outcome, message = fate(case[1])
      assert.equal("system", outcome)
      assert.matches(case[2], message:match "[^\n]*")
    end)
  end
end)

describe("a passing trouble keeps out of the cache", function()
  before_each(calls.install)

  it("a refusal near the usual limit on descriptors", function()
    assert.equal("compile", (fate "ulimit -n 1024; $BOX/calls hoard"))
  end)

  for title, script in pairs {
    ["a failed allocation"] = "ulimit -v 50000; $BOX/calls allocate 100",
    ["a crash"] = "$BOX/calls abort; echo 0",
  } do
    it("a success that fell back after " .. title, function()
      local build = probe.script(script)
      assert.same({ "0 compiled", "0 compiled" }, { build(), build() })
    end)
  end

  it("a refusal after flock found a lock held", function()
    assert.equal("compile", (fate "flock lock flock -n lock true"))
  end)

  it("a refusal after fcntl found a lock held", function()
    box:write(
      "lock.c",
      [[#include <fcntl.h>
      #include <stdlib.h>
      int main(int count, char **words) {
        struct flock whole = {.l_type = F_WRLCK};
        return fcntl(creat("lock", 0600), F_SETLK, &whole) || (count > 1 && system(words[1]));
      }]]
    )
    process.run { "gcc", "lock.c", "-o", "lock" }
    probe.age()
    assert.equal("compile", (fate "$BOX/lock $BOX/lock"))
    assert.equal("compile replayed", (fate "$BOX/lock false"))
  end)

  it("the death of a job process, which is not said to be replayed", function()
    assert.equal("killed", (fate "kill -9 $PPID"))
  end)

  it("a status", function()
    local function build(script)
      local step = { "sh", "-c", script, box:path "calls", status = "status" }
      return probe.report(kiln.submit("command", { steps = { step }, outputs = { "status" } }))
    end
    local refusal = "echo out of memory; exit 3"
    assert.same({ "3 compiled", "3 cached" }, { build(refusal), build(refusal) })
    assert.equal("system error", build "$0 crash")
    local hoard = "ulimit -n 1024; $0 hoard"
    assert.same({ "1 compiled", "1 compiled" }, { build(hoard), build(hoard) })
  end)

  it("a warm job, and only that job", function()
    local worker = 'require("kiln").serve(function(script) return os.execute(script) and 1 end)'
    local argv = { kiln.program, "run", box:write("worker.lua", worker) }
    local function warm(script)
      return second_try(function()
        local steps = { { script, warm = true } }
        return kiln.submit("command", { worker = argv, steps = steps, outputs = { "out" } })
      end)
    end
    assert.equal("system", (warm(box:path "calls crash")))
    assert.equal("system", (warm("ulimit -v 50000; " .. box:path "calls allocate 100")))
    assert.equal("compile replayed", (warm "true"))
  end)
end)

describe("a disk that fills and empties again", function()
  local can_mount = calls.can_run { "unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt" }
  local it_mounted = calls.optional(it, pending, can_mount, "a mount namespace")

  for _, size in ipairs { "8m", "300m" } do
    it_mounted("fails a step as the machine's doing, at " .. size, function()
      local mount = 'mount -t tmpfs -o mode=700,size=$0 none "$KILN_CACHE_DIR" && exec "$@"'
      local wrapper = { "unshare", "-rm", "sh", "-c", mount, size }
      disk.make_folder(box.cache)
      local script = "cat /dev/zero > x 2> /dev/null; rm x; exit 1"
      assert.equal("system error", calls.build_under(box, wrapper, script))
    end)
  end
end)

describe("among users who share a cache", function()
  local OWNER, OTHER, SHARERS = 61001, 61002, 61000

  local function as(user, script, ...)
    local wrapper =
      { "setpriv", "--reuid=" .. user, "--regid=" .. user, "--groups=" .. SHARERS, ... }
    return calls.build_under(box, wrapper, script)
  end

  local function restrict(path, mode)
    process.run { "chown", OWNER .. ":" .. OWNER, path }
    process.run { "chmod", mode, path }
    probe.age()
  end

  before_each(function()
    if not calls.is_root then return end
    process.run { "install", "-d", "-g", SHARERS, "-m", "2770", box.cache }
    process.run { "chmod", "755", box.folder }
    box:write("folder/in", "#!/bin/sh\necho 1")
    process.run { "chmod", "755", "folder/in" }
  end)

  for title, case in pairs {
    ["read a file"] = { "folder/in", "700", "sh $BOX/folder/in" },
    ["run a file"] = { "folder/in", "744", "$BOX/folder/in" },
    ["write a file"] = { "folder/in", "755", "test -w $BOX/folder/in && echo 1" },
    ["enter a folder"] = { "folder", "700", "test ! -e $BOX/folder/x && cd $BOX/folder && echo 1" },
    ["list a folder"] = { "folder", "711", "ls $BOX/folder > /dev/null && echo 1" },
  } do
    local path, mode, script = unpack(case)

    it_as_root("a result depends on who may " .. title, function()
      restrict(path, mode)
      for _, users in ipairs { { OWNER, OTHER }, { OTHER, OWNER } } do
        local fallback = ("%s || echo 0 # %d"):format(script, users[1])
        for _, outcome in ipairs { " compiled", " cached" } do
          for _, user in ipairs(users) do
            assert.equal((user == OWNER and 1 or 0) .. outcome, as(user, fallback))
          end
        end
      end
    end)

    it_as_root("a refusal is not kept if it may not " .. title, function()
      restrict(path, mode)
      assert.same({ "compile error", "compile error" }, { as(OTHER, script), as(OTHER, script) })
    end)
  end

  it_as_root("a refusal is kept though a folder on PATH is closed", function()
    restrict("folder", "700")
    box:setenv("PATH", box:path "folder/bin:" .. os.getenv "PATH")
    assert.equal("compile error", as(OTHER, "echo oops | gcc -xc -"))
    assert.equal("compile error replayed", as(OTHER, "echo oops | gcc -xc -"))
  end)

  it_as_root("a process that cannot be made is the machine's failure", function()
    assert.equal("system error", as(OTHER, "prlimit --nproc=1 sh -c '(true); true'"))
  end)

  it_as_root("a set-user-ID program has its privilege", function()
    process.run { "install", "-m", "4755", "-o", OWNER, kiln.which "id", "id" }
    local bare = process.run { "setpriv", "--reuid=" .. OTHER, "./id", "-u" }
    assert.equal(bare .. " compiled", as(OTHER, "$BOX/id -u"))
  end)
end)
