-- kiln-cc does what the bare command does, on a miss and on a hit.
local cc = require "support.cc"
local disk = require "support.disk"
local posix = require "support.posix"
local process = require "support.process"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

local MAIN = "int main(void) { return 0; }\n"
local WARNS = "int f(void) { int unused; return 0; }\n"

local function shell(script, ...)
  return box:spawn({ "sh", "-c", script, cc.program, ... }):wait()
end

--- Runs a command bare and twice through kiln-cc, each time in a fresh folder that `set_up` has
--- filled. All three must do the same. Returns how the two were counted.
local function compare(argv, set_up)
  local folder = box:path "work"
  local function observe(...)
    disk.remove(folder)
    disk.make_folder(folder)
    box:spawn({ "sh", "-ec", set_up or "" }, { cwd = folder }):output()
    local ended = box:spawn({ ... }, { cwd = folder }):wait()
    return { ended.status, ended.stdout, ended.stderr, cc.tree(folder) }
  end
  local bare = observe(unpack(argv))
  return cc.outcome(box, function()
    assert.same(bare, observe(cc.program, unpack(argv)))
    assert.same(bare, observe(cc.program, unpack(argv)))
  end)
end

local function outcome(argv, options)
  return cc.outcome(box, function()
    cc.run(box, argv, options):output()
  end)
end

describe("a hit restores", function()
  local SOURCES = ("echo '%s' >main.c; echo '%s' >warns.c; echo oops >bad.c"):format(MAIN, WARNS)
  local COMPILES = {
    ["an object and its depfile"] = "gcc -c main.c -MD -MF main.d -o main.o",
    ["a program"] = "gcc main.c -o main -Wl,--build-id",
    ["clang's program"] = "clang main.c -o main",
    ["warnings"] = "gcc -Wall -c warns.c",
    ["an error and its status"] = "gcc -c bad.c",
    ["what is preprocessed to standard output"] = "gcc -E main.c",
    ["split debug information, and saved passes"] = "gcc -g -gsplit-dwarf -save-temps -c main.c",
    ["nothing for /dev/null"] = "gcc -c main.c -o /dev/null",
    ["a file outside the folder"] = "gcc -c main.c -o ../work/../main.o",
  }
  for what, command in pairs(COMPILES) do
    it(what, function()
      local argv = {}
      command:gsub("%S+", function(word)
        table.insert(argv, word)
      end)
      assert.equal("miss, hit", compare(argv, SOURCES .. "; rm -f ../main.o"))
    end)
  end

  local SCRIPTS = {
    ["folders, links and modes"] = "mkdir -p a/b; echo x >a/b/f; ln -s b/f a/l; chmod 700 a/b a/b/f",
    ["a stamp"] = "touch stamp",
    ["a removal"] = "rm old",
    ["an overwritten file"] = "echo new >old",
    ["a file that was renamed into place"] = "echo new >draft; mv draft old",
    ["a file that was extended after it was made"] = "echo a >f; echo b >>f",
    ["an empty file with an odd name"] = ": >'a b\n-c'",
    ["each stream"] = "echo out; echo err >&2; printf '\\0\\377'; exit 3",
    ["what a script made of a file as its input"] = "while read l; do echo $l$l; done <old >new",
  }
  for what, script in pairs(SCRIPTS) do
    it(what, function()
      local set_up = "echo old >old; touch -d yesterday old"
      assert.equal("miss, hit", compare({ "sh", "-c", script }, set_up))
    end)
  end

  it("the order of two streams that are one file", function()
    local script = [["$0" sh -c 'for i in 1 2 3; do echo o$i; echo e$i >&2; done' 2>&1]]
    local counted = cc.outcome(box, function()
      for _ = 1, 2 do
        assert.equal("o1\ne1\no2\ne2\no3\ne3\n", shell(script).stdout)
      end
    end)
    assert.equal("miss, hit", counted)
  end)

  it("long output", function()
    assert.equal("miss, hit", compare { "seq", "1000000" })
  end)

  it("a program over an older one, even while that runs", function()
    box:write("main.c", "#include <unistd.h>\nint main(void) { pause(); }")
    local link = { "gcc", "main.c", "-o", "main" }
    assert.equal("miss", outcome(link))
    box:spawn { "./main" }
    assert.equal("hit", outcome(link))
  end)
end)

describe("a miss follows a change to", function()
  it("a header, or to one that shadows it", function()
    box:write("far/n.h", "1")
    box:write("a.c", "#include <n.h>")
    local function expand()
      return cc.run(box, { "gcc", "-E", "-P", "-Inear", "-Ifar", "a.c" }):output()
    end
    assert.equal("1", expand())
    box:write("far/n.h", "2")
    assert.equal("2", expand())
    box:write("near/n.h", "3")
    assert.equal("3", expand())
  end)

  it("a response file", function()
    box:write("a.c", "N")
    for n = 1, 2 do
      box:write("flags", "-E -P -DN=" .. n)
      assert.equal(tostring(n), cc.run(box, { "gcc", "@flags", "a.c" }):output())
    end
  end)

  it("a compiler that is a script, or to any variable that it reads", function()
    box:write("a.c", "N")
    for _, each in ipairs { { "", "1" }, { "", "2" }, { "7", "2" } } do
      local prefix, job = unpack(each)
      box:write("gcc", ('#!/bin/sh\nexec gcc -DN=%s$SLURM_JOB_ID "$@"'):format(prefix))
      local ended = cc.run(box, { "./gcc", "-E", "-P", "a.c" }, { env = { SLURM_JOB_ID = job } })
      assert.equal(prefix .. job, ended:output())
    end
  end)

  it("what a script finds at its output's path", function()
    local argv = { "sh", "-c", "test -e out || echo made >out" }
    assert.equal("miss", outcome(argv))
    box:write("out", "mine")
    assert.equal("miss", outcome(argv))
    assert.equal("mine", disk.read "out")
  end)

  it("the umask", function()
    box:write("a.c", MAIN)
    for mask, mode in pairs { ["022"] = "644", ["077"] = "600" } do
      local script = 'rm -f a.o; umask $1; "$0" gcc -c a.c; stat -c %a a.o'
      assert.equal(mode, shell(script, mask):output())
    end
  end)

  it("an output's path, which has become a link to write through", function()
    local argv = { "sh", "-c", "echo new >out" }
    assert.equal("miss", outcome(argv))
    shell("rm out; ln -s target out"):output()
    assert.equal("miss", outcome(argv))
    assert.same({ "target", "new\n" }, { posix.unistd.readlink "out", disk.read "target" })
  end)
end)

describe("a hit without Lua", function()
  local function starts_lua(...)
    local log = box:path "log"
    process.run { "strace", "-o", log, "-e", "trace=execve", cc.program, "gcc", "-c", "a.c", ... }
    return disk.read(log):find "kiln%-cc%-lua" ~= nil
  end

  before_each(function()
    box:write("a.c", WARNS)
  end)

  for _, flag in ipairs { "-O1", "-Wall", "-march=native" } do
    it("serves a compile with " .. flag, function()
      assert.equal("miss", outcome { "gcc", "-c", "a.c", flag })
      assert.equal(
        "hit",
        cc.outcome(box, function()
          assert.is_false(starts_lua(flag))
        end)
      )
    end)
  end

  it("follows the first command in a new environment", function()
    assert.equal("miss", outcome { "gcc", "-c", "a.c" })
    box:setenv("CI_JOB_ID", 2)
    assert.same({ true, false }, { starts_lua(), starts_lua() })
    box:setenv("CI_JOB_ID", 3)
    assert.is_false(starts_lua())
  end)

  for _, name in ipairs { "CPATH", "KILN_SALT", "PWD" } do
    it("heeds a new value of " .. name, function()
      box:setenv(name, box.folder)
      assert.equal("miss", outcome { "gcc", "-c", "a.c" })
      box:setenv(name, box.folder .. "/.")
      assert.equal("miss", outcome { "gcc", "-c", "a.c" })
    end)
  end

  it("heeds a settings file that appears or changes", function()
    for _, salt in ipairs { "", "a", "b" } do
      if salt ~= "" then box:write("config/kiln/config.lua", ("salt = %q"):format(salt)) end
      assert.equal("miss", outcome { "gcc", "-c", "a.c" })
      process.eventually(function()
        return not starts_lua()
      end)
    end
  end)
end)

it("a job's own temporary folder costs no hit", function()
  box:write("a.c", MAIN)
  for job, expected in ipairs { "miss", "hit" } do
    local folder = disk.make_folder(box:path("scratch/job" .. job))
    assert.equal(expected, outcome({ "gcc", "a.c" }, { env = { TMPDIR = folder } }))
    disk.remove(folder)
  end
end)

describe("a command is only run if it", function()
  local SCRIPTS = {
    { "appends to a log", "echo ran >>old", "was edited" },
    { "starts a log", "echo ran >>log", "was edited" },
    { "edits its input", "sed -i s/o/O/ old", "was edited" },
    { "changes a file's mode", "chmod 600 old", "old changed" },
    { "changes a folder's mode", "chmod 700 empty", "empty changed" },
    { "touches a file", "touch old", "was edited" },
    { "moves a file", "mv old new", "new was given another time" },
    { "removes a folder", "rmdir empty", "empty" },
    { "makes a hard link", "echo x >a; ln a b", "hard links" },
    { "sets a file's time", "echo x >a; touch -d 2001-01-01 a", "another time" },
    { "makes a named pipe", "mkfifo pipe", "not an ordinary file" },
    { "renames a folder of its own", "mkdir a; echo x >a/f; mv a b", "not seen to write" },
    { "lists the temporary folder", "ls ${TMPDIR:-/tmp} >/dev/null", "temporary folder" },
    { "is ended by a signal", "kill -TERM $$", "signal" },
  }
  for _, each in ipairs(SCRIPTS) do
    local what, script, reason = unpack(each)
    it(what, function()
      local set_up = "echo old >old; touch -d yesterday old; mkdir empty"
      assert.matches("^uncached: [^,]*" .. reason, compare({ "sh", "-c", script }, set_up))
    end)
  end

  local READERS = {
    ["reads standard input"] = 'echo $1 | "$0" gcc -E -P -x c -',
    ["reads a file as standard input"] = 'echo $1 >in; "$0" cat <in',
    ["opens /dev/stdin"] = 'echo $1 | "$0" gcc -E -P -x c /dev/stdin',
    ["reads a copy of standard input"] = [[echo $1 | "$0" python3 -Ic 'import os
print(os.read(os.dup(0), 1).decode())']],
    ["reads another descriptor"] = [[echo $1 | "$0" sh -c 'cat <&7' 7<&0 </dev/null]],
    ["opens another descriptor"] = 'echo $1 | "$0" cat /dev/fd/7 7<&0 </dev/null',
    ["writes to another descriptor"] = [["$0" sh -c 'printf x >&7' 7>out; sed s/x/$1/ out]],
  }
  for what, script in pairs(READERS) do
    it(what, function()
      local counted = cc.outcome(box, function()
        assert.equal("1", shell(script, "1"):output())
        assert.equal("2", shell(script, "2"):output())
      end)
      assert.matches("^uncached: a program used its standard input", counted)
    end)
  end

  it("uses the time", function()
    box:write("a.c", "const char *now = __TIME__;")
    assert.matches("^uncached: .*asked for the time", outcome { "gcc", "-c", "a.c" })
  end)

  it("uses ptrace", function()
    assert.matches("^uncached: .*ptrace", compare { "strace", "-o", "/dev/null", "echo", "ran" })
  end)

  it("cannot be traced, though hits are still served", function()
    box:write("a.c", MAIN)
    local function under_strace()
      shell('strace -f -o /dev/null "$0" gcc -c a.c && rm a.o'):output()
    end
    assert.matches("^uncached: .*cannot be traced", cc.outcome(box, under_strace))
    shell('"$0" gcc -c a.c'):output()
    assert.equal("hit", cc.outcome(box, under_strace))
  end)

  it("leaves a process running, which lives on and holds nothing up", function()
    local daemon = "(until test -e go; do sleep 0.01; done; echo alive >late) >/dev/null 2>&1 &"
    local counted = cc.outcome(box, function()
      assert.equal("started", shell('"$0" sh -c "$1" | cat', daemon .. " echo started"):output())
    end)
    box:write("go", "")
    process.eventually(function()
      return disk.read "late" == "alive\n"
    end)
    assert.matches("^uncached: ", counted)
  end)
end)

describe("as the bare command does, kiln-cc", function()
  it("leaves standard input unread", function()
    box:write("a.c", MAIN)
    local script = 'echo rest | { "$0" gcc -c a.c; "$0" gcc -c a.c; cat; }'
    local counted = cc.outcome(box, function()
      assert.equal("rest", shell(script):output())
    end)
    assert.equal("miss, hit", counted)
  end)

  it("prints colours on a terminal, and only there", function()
    box:write("a.c", WARNS)
    box:setenv("TERM", "xterm-256color")
    local function on_terminal(launcher)
      return process.run { "script", "-qec", launcher .. " gcc -Wall -c a.c", "/dev/null" }
    end
    local bare = on_terminal ""
    assert.matches("\27%[", bare)
    local counted = cc.outcome(box, function()
      for _ = 1, 2 do
        assert.equal(bare, on_terminal(cc.program))
        assert.matches(
          "^[^\27]*unused[^\27]*$",
          cc.run(box, { "gcc", "-Wall", "-c", "a.c" }).stderr
        )
      end
    end)
    assert.equal("miss, miss, hit, hit", counted)
  end)

  it("shows output as it comes, and passes a signal on", function()
    local script = "trap 'echo caught; exit 7' TERM; echo ready; while :; do sleep 0.01; done"
    local running = box:spawn { cc.program, "sh", "-c", script }
    process.eventually(function()
      return running:printed() == "ready\n"
    end)
    running:signal "TERM"
    assert.same({ 7, "ready\ncaught\n" }, { running:wait().status, running.stdout })
    assert.equal("[]", box:kiln("cache", "list", "--json"):output())
  end)

  for name, status in pairs { INT = 130, TERM = 143, KILL = 137 } do
    it("ends, with its command, on SIG" .. name, function()
      local running = box:spawn { cc.program, "sh", "-c", "echo $$; exec sleep 600" }
      local pid = process.eventually(function()
        return tonumber(running:printed())
      end)
      running:signal(name)
      assert.equal(status, running:wait().status)
      process.eventually(function()
        return not process.is_alive(pid)
      end)
    end)
  end

  it("keeps the signals that its caller ignores", function()
    local script = [[trap '' HUP PIPE; $1 grep -E 'SigIgn|SigBlk' /proc/self/status]]
    assert.equal(shell(script, "env"):output(), shell(script, cc.program):output())
  end)

  it("fails if its output cannot be written", function()
    for _ = 1, 2 do
      assert.equal(1, shell('"$0" echo x >/dev/full').status)
      assert.equal("x", shell('"$0" echo x'):output())
    end
    assert.equal("y", shell('"$0" yes | head -1'):output())
  end)

  it("runs with a closed stream", function()
    box:write("a.c", MAIN)
    shell('"$0" gcc -c a.c <&- >&-'):output()
    assert.is_true(disk.exists "a.o")
  end)

  it("reports a program that is missing, or cannot be run", function()
    local missing = cc.run(box, { "no-such-compiler" })
    assert.equal(127, missing.status)
    assert.matches("cannot run no%-such%-compiler: No such file", missing.stderr)
    assert.equal(126, cc.run(box, { box:write("plain", "") }).status)
    assert.equal(2, cc.run(box, {}).status)
  end)

  it("passes make's jobserver on", function()
    box:write("a.c", MAIN)
    box:write("inner.mk", "all: a b\na b:\n\t@echo $@")
    local rule = "all:\n\t+@%s make -s -f inner.mk\n\t+@%s gcc -flto=jobserver a.c -o /dev/null"
    box:write("Makefile", rule:format(cc.program, cc.program))
    local counted = cc.outcome(box, function()
      for _ = 1, 2 do
        local made = box:spawn({ "make", "-s", "-j2" }):wait()
        assert.same({ 0, 4, "" }, { made.status, #made.stdout, made.stderr })
      end
    end)
    assert.matches("^miss, hit, uncached", counted) -- gcc's own make lists the temporary folder.
  end)
end)

describe("a link named after a compiler", function()
  before_each(function()
    box:write("a.c", MAIN)
    posix.unistd.link(cc.program, disk.make_folder(box:path "links") .. "/gcc", true)
  end)

  it("runs that compiler, and is counted once even behind kiln-cc", function()
    box:setenv("PATH", box:path "links:" .. os.getenv "PATH")
    for _, script in ipairs { "gcc a.c && ./a.out", '"$0" gcc -O1 a.c && ./a.out' } do
      local counted = cc.outcome(box, function()
        shell("rm -f a.out; " .. script):output()
        shell("rm -f a.out; " .. script):output()
      end)
      assert.equal("miss, hit", counted)
    end
  end)

  it("says so if PATH has only itself", function()
    local ended = box:spawn({ "links/gcc" }, { env = { PATH = box:path "links" } }):wait()
    assert.equal(127, ended.status)
    assert.matches("PATH has no gcc other than a link", ended.stderr)
  end)
end)

describe("commands at the same time", function()
  it("run once if they are equal", function()
    local counted = cc.outcome(box, function()
      shell([[for i in 1 2 3 4; do "$0" sh -c 'sleep 0.3; echo x' & done; wait]]):output()
    end)
    assert.equal("miss, hit, hit, hit", counted)
  end)

  it("take turns at the slots", function()
    box:setenv("KILN_JOBS", 1)
    local script = [[for i in 1 2 3; do "$0" sh -c "echo in; sleep 0.1$i; echo out" & done; wait]]
    assert.equal(("in\nout\n"):rep(3), shell(script).stdout)
  end)

  it("form a pipeline even with one slot", function()
    box:setenv("KILN_JOBS", 1)
    assert.equal("500000", shell('"$0" seq 500000 | "$0" wc -l'):output())
    assert.equal("500001", shell('{ sleep 0.2; "$0" seq 500001; } | "$0" wc -l'):output())
  end)
end)

describe("a build goes on in silence if the cache", function()
  local function assert_builds(options)
    os.remove "a.o"
    local ended = cc.run(box, { "gcc", "-c", "a.c" }, options)
    assert.same({ 0, "", disk.read "bare.o" }, { ended.status, ended.stderr, disk.read "a.o" })
  end

  before_each(function()
    box:write("a.c", MAIN)
    box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
    process.run { "gcc", "-c", "a.c", "-o", "bare.o" }
    assert_builds()
  end)

  it("has damaged effects", function()
    shell("for f in cache/v1/objects/*/*; do chmod u+w $f; echo x >>$f; done"):output()
    assert.equal("miss", cc.outcome(box, assert_builds))
    assert.equal("hit", cc.outcome(box, assert_builds))
  end)

  it("has random bytes in any page of its index", function()
    seeds.start(22)
    local index = box.cache .. "/v1/index"
    local sound = disk.read(index)
    for page = 0, #sound / 4096 - 1 do
      local noise = ("x"):rep(48):gsub(".", function()
        return string.char(math.random(0, 255))
      end)
      local start = page * 4096 + 10
      disk.write(index, sound:sub(1, start) .. noise .. sound:sub(start + #noise + 1))
      assert_builds()
    end
  end)

  it("is a file, is open to strangers, or cannot be made", function()
    shell("mkdir -m 777 open"):output()
    for _, folder in ipairs { box:path "a.c", box:path "open", "/proc/nowhere" } do
      assert_builds { env = { KILN_CACHE_DIR = folder } }
    end
  end)

  it("is deleted during the command", function()
    local script = "echo ready; until test -e go; do sleep 0.01; done; echo done"
    local running = box:spawn { cc.program, "sh", "-c", script }
    process.eventually(function()
      return running:printed() ~= ""
    end)
    disk.remove(box.cache)
    box:write("go", "")
    assert.same(
      { 0, "ready\ndone\n", "" },
      { running:wait().status, running.stdout, running.stderr }
    )
  end)
end)

it("a mistake in a setting is shown, and the command runs", function()
  local ended = cc.run(box, { "echo", "ran" }, { env = { KILN_JOBS = "many" } })
  assert.same({ 0, "ran\n" }, { ended.status, ended.stdout })
  assert.matches("^kiln%-cc: KILN_JOBS must be", ended.stderr)
end)

it("a hit that is killed while it writes leaves nothing half written", function()
  local argv = { "sh", "-c", "head -c 3000000 /dev/zero >out/big" }
  disk.make_folder(box:path "out")
  assert.equal("miss", outcome(argv))
  os.remove "out/big"
  local inject = "inject=fchmod:signal=KILL:when=%d+"
  local left = {}
  for call = 1, 4 do
    box
      :spawn({ "strace", "-o", "/dev/null", "-e", inject:format(call), cc.program, unpack(argv) })
      :wait()
    left[call] = shell("cat out/* out/.[!.]* 2>/dev/null | wc -c"):output()
    assert(left[call] == "0" or left[call] == "3000000")
    assert(#disk.list(box:path "out") == (left[call] == "0" and 0 or 1))
  end
  assert.same({ "0", "3000000" }, { left[1], left[4] })
end)
