-- Tests that a stat hash is trusted only where it must show a change, and always there.
local disk = require "support.disk"
local kiln = require "kiln"
local map = require "support.mapping"
local posix = require "support.posix"
local probe = require "support.probe"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local can_mount = posix.unistd.geteuid() == 0
  and disk.exists "/dev/loop-control"
  and process.start({ "unshare", "-m", "true" }):wait().status == 0

local function it_as_root(name, test, program)
  if can_mount and kiln.which(program or "mount") then return it(name, test) end
  pending(("optional: %s (needs root, loop devices and %s)"):format(name, program or "mount"))
end

local PRELUDE = [[
local map, probe = require "support.mapping", require "support.probe"
local function sh(command) return process.run { "sh", "-ec", command } end
]]

--- Runs Lua text in a mount namespace of its own.
local function run_apart(script, env)
  return box:run(PRELUDE .. script, { wrapper = { "unshare", "-m" }, env = env })
end

local function shell(command)
  return process.run { "sh", "-ec", command }
end

describe("a second image with the first's timestamps", function()
  -- Each pair of trees differs in one thing, and in nothing that stat shows.
  local TREES = [[
    for n in 1 2; do
      mkdir -p tree$n/folder; cd tree$n
      echo $n > file; { echo $n; head -c 70000 /dev/zero; } > large; ln -s $n link; : > folder/$n
      find . -exec touch -h -d @1700000000.5 {} +; cd ..
    done; mkdir mount lower empty]]
  local CHECK = [[
    local scripts = { "cat file", "head -n1 large", "readlink link", "ls folder",
      "test -e folder/2 && echo 2 || echo 1" }
    for n = 1, 2 do
      sh(MOUNT:format(n))
      for _, script in ipairs(scripts) do
        local build = probe.script("cd $BOX/mount; " .. script)
        probe.expect(n .. " compiled", build())
        for _ = 1, 3 do probe.expect(n .. " cached", build()) end
      end
      sh "umount -l mount; umount -l lower || true"
    end]]
  local MAKERS = {
    mksquashfs = "mksquashfs tree$n image$n -all-time 1 -mkfs-time 1 -quiet -no-progress",
    ["mkfs.erofs"] = "mkfs.erofs --quiet image$n tree$n",
  }
  local MOUNTS = {
    ["on a loop device"] = "mount -o loop,ro image%d mount",
    ["under an overlay"] = "mount -o loop,ro image%d lower; "
      .. "mount -t overlay -o lowerdir=empty:lower none mount",
  }

  for program, command in pairs(MAKERS) do
    for where, mount in pairs(MOUNTS) do
      for _, kernel in ipairs { "this kernel", "a kernel with no mount ids" } do
        it_as_root(("is read: %s, %s, %s"):format(program, where, kernel), function()
          shell(TREES .. "; for n in 1 2; do " .. command .. "; done")
          local env = { LD_PRELOAD = kernel ~= "this kernel" and store.preload(box, "old_statx") }
          run_apart(("local MOUNT = %q "):format(mount) .. CHECK, env)
        end, program)
      end
    end
  end
end)

describe("a write through a mapping", function()
  local function reader(path)
    return probe.script("cat " .. path)
  end

  it("is seen if the mapping is older than the entry", function()
    local mapping = map(box:write("file", "0"))
    mapping:write "1"
    probe.notices(reader "$BOX/file", "1", function()
      mapping:write "2"
    end, "2")
    mapping:write "3"
    mapping:close()
    assert.equal("3 compiled", reader "$BOX/file"())
  end)

  it("is seen by a key that is asked for again and again, of a large file", function()
    local mapping = map(box:write("file", ("0"):rep(100000)))
    local build = probe.script "head -c1 $BOX/file"
    for value = 1, 2 do
      mapping:write(tostring(value))
      probe.age()
      assert.equal(value .. " compiled", build())
      for _ = 1, 4 do
        assert.equal(value .. " cached", build())
      end
    end
    mapping:close()
  end)

  for place, folder in pairs { disk = false, memory = "/dev/shm" } do
    local function new_file(text)
      local name = "/kiln-test-" .. box.folder:match "[^/]*$"
      return disk.write((folder or box.folder) .. name, text)
    end

    it("is seen if the mapping has come and gone, of a file in " .. place, function()
      local path = new_file "1"
      finally(function()
        os.remove(path)
      end)
      probe.notices(reader(path), "1", function()
        local mapping = map(path)
        mapping:write "2"
        mapping:close()
      end, "2")
    end)

    it("is not kept if a step read it and it was undone, of a file in " .. place, function()
      local path, before, after = new_file "0", probe.gate "before", probe.gate "after"
      local mapping = map(path)
      finally(function()
        mapping:close()
        os.remove(path)
      end)
      mapping:write "1"
      probe.age()
      before:shut()
      after:shut()
      local script = ("{ %s; cat; %s; } < %s"):format(before.command, after.command, path)
      local future = probe.submit(script)
      for gate, value in ipairs { before, after } do
        value:await(future)
        mapping:write(gate == 1 and "2" or "1")
        value:open()
      end
      assert.equal("2 compiled", probe.report(future))
      assert.equal("1 compiled", probe.script(script)())
    end)
  end

  local OLDER_MAPPING = [[
    local mapping = map "folder/file"
    mapping:write "1"
    probe.notices(probe.script "cat $BOX/folder/file", "1", function() mapping:write "2" end, "2")]]

  it_as_root("is seen on an overlay", function()
    shell "mkdir lower upper work folder"
    run_apart([[
      sh "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none folder"
      disk.write("folder/file", "0")]] .. OLDER_MAPPING)
  end)

  it_as_root("is seen by a process that may not lease the file", function()
    shell("chown 61001 " .. box:write("folder/file", "0"))
    box:run(PRELUDE .. OLDER_MAPPING, { wrapper = { "setpriv", "--bounding-set=-lease" } })
  end, "setpriv")

  it("is looked for without killing a host whose lease is broken", function()
    local script = [[
      local probe = require "support.probe"
      probe.script "cat $BOX/file"()
      process.run { "touch", "file" }
      print(probe.script "cat $BOX/file"())]]
    box:write("file", "1")
    local options = { env = { LD_PRELOAD = store.preload(box, "lease_breaker") } }
    assert.equal("1 cached", box:run(script, options))
    assert.is_true(disk.exists(box:path "broken"))
  end)
end)

describe("inputs are not read again", function()
  --- Prints its outcome, and how many of the files in "mount" it opened.
  local function write_asker()
    box:write("ask.lua", 'print(require("support.probe").script "cat $BOX/mount/* | wc -l"())')
    box:write("files/small", "1\n")
    box:write("files/large", ("x"):rep(100000))
    shell "mkdir empty mount"
    probe.age()
    local command = 'strace -o trace -e trace=openat "%s" run ask.lua; '
      .. "grep -v O_PATH trace | grep -q /mount/ && echo read || echo spared"
    box:write("ask", command:format(disk.kiln))
  end

  local ASK = [[
    local function ask(mount)
      return (process.run { "unshare", "-m", "sh", "-ec", mount .. "; . ./ask" }:gsub("\n", " "))
    end
    sh "mkdir a b; for m in a b; do mount -t overlay -o lowerdir=empty:files none $m; done"
    sh("unshare -m sh -ec 'mount --bind a mount; " .. disk.kiln .. " run ask.lua'")
  ]]

  it("by each miss, which on an overlay would sync every one", function()
    local input = box:write("input", "1")
    local function count_reads(number)
      local script = [[require("support.probe").script("echo %d", { inputs = { %q } })()]]
      local wrapper = { "strace", "-f", "-o", box:path "trace", "-e", "openat", "-P", input }
      box:run(script:format(number, input), { wrapper = wrapper })
      local opens = disk.read(box:path "trace"):gsub("[^\n]*O_PATH[^\n]*", "")
      return select(2, opens:gsub("O_RDONLY", ""))
    end
    probe.age()
    assert.is_true(count_reads(1) > 0)
    assert.equal(0, count_reads(2))
  end)

  it_as_root("by each of two live mounts that share a cache", function()
    write_asker()
    run_apart(ASK .. [[
      probe.expect("1 cached read", ask "mount --bind b mount")
      ask "mount --bind a mount"
      for _, name in ipairs { "b", "a", "b", "a" } do
        probe.expect("1 cached spared", ask("mount --bind " .. name .. " mount"))
      end]])
  end)

  it_as_root("by each process that uses a read-only cache", function()
    write_asker()
    local script = [[
      require("support.store").await_quiet "cache"
      local mount = "mount --bind b mount; mount --bind -o ro cache cache"
      probe.expect("1 cached read", ask(mount))
      probe.expect("1 cached spared", ask(mount))]]
    run_apart(ASK .. script, { TMPDIR = disk.make_folder(box:path "tmp") })
  end)

  for program, command in pairs {
    mksquashfs = "mksquashfs files image -all-time 1 -quiet -no-progress",
    mke2fs = "mke2fs -q -t ext4 -I 128 -d files image 4M; debugfs -w -R 'rmdir lost+found' image",
  } do
    it_as_root("in each new namespace that has one image by " .. program, function()
      write_asker()
      shell(command)
      process.sleep(program == "mke2fs" and 2.1 or 0) -- Whole seconds settle slowly.
      run_apart [[
        sh("mount -o loop,ro image mount; " .. disk.kiln .. " run ask.lua")
        probe.expect("1 cached\nspared", sh "unshare -m sh ask")]]
    end, program)
  end
end)
