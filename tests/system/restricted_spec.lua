-- Caches in restricted and odd places.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local function it_if(is_possible, lack, name, test)
  if is_possible then return it(name, test) end
  pending(("optional: %s (%s)"):format(name, lack))
end

local function it_as_root(name, test)
  it_if(posix.unistd.geteuid() == 0 and kiln.which "setpriv", "needs root and setpriv", name, test)
end

local can_mount = process
  .start({ "unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt" })
  :wait().status == 0

local function it_with_mounts(name, test)
  it_if(can_mount, "needs a mount namespace", name, test)
end

--- Options for a process whose cache is on a file system that only it can see.
local function mounted(mount_options)
  local script = 'mount -t tmpfs -o "mode=700,$0" none "$KILN_CACHE_DIR" && exec "$@"'
  disk.make_folder(box.cache)
  return { wrapper = { "unshare", "-rm", "sh", "-c", script, mount_options } }
end

local function listing(folder)
  return process.run { "find", folder, "-printf", "%p %s %T@ %C@\n" }
end

before_each(function()
  box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
end)

describe("a noexec mount", function()
  it_with_mounts("is named in the error, with the setting to change", function()
    local child = store.start(box, "store.kernel(1):load()", mounted "noexec"):wait()
    assert.matches("mounted noexec: set KILN_CACHE_DIR", child.stderr)
  end)
end)

describe("with no writable location", function()
  it("a private cache is used, with one warning", function()
    local wrapper = { "env", "-i" }
    for _, name in ipairs { "PATH", "TMPDIR", "LUA_PATH" } do
      wrapper[#wrapper + 1] = name .. "=" .. os.getenv(name)
    end
    local outcome, warning = store.ask(box, 1, { wrapper = wrapper, cwd = "/proc" })
    assert.equal("compiled", outcome)
    assert.matches("^kiln: cannot use [^\n]*set KILN_CACHE_DIR\n$", warning)
    assert.equal("700", process.run { "stat", "-c%a", unpack(disk.list(box:path "tmp")) })
  end)

  it("a fallback that others can write is passed over", function()
    local taken = disk.make_folder(box:path("tmp/kiln-" .. posix.unistd.geteuid()))
    for _, mode in ipairs { "777", "770" } do
      process.run { "chmod", mode, taken }
      assert.equal("compiled", (store.ask(box, 1, { env = { KILN_CACHE_DIR = "/dev/null/x" } })))
      assert.same({}, disk.list(taken .. "/v1/objects"))
    end
  end)

  it("and no temporary folder, the error says what to set", function()
    local env = { KILN_CACHE_DIR = "/dev/null/x", TMPDIR = "/dev/null/y" }
    local child = store.start(box, "store.text(1)", { env = env }):wait()
    assert.matches("^cannot make a cache.*set KILN_CACHE_DIR", child.stderr)
  end)
end)

describe("a read-only cache", function()
  local function fill_and_seal()
    store.ask(box, 1)
    box:run 'kiln.store.put("old", "1")'
    store.await_quiet(box.cache)
    process.run { "chmod", "-R", "a-w", box.cache }
  end

  it("serves hits with no writes, and misses are built elsewhere", function()
    fill_and_seal()
    local before = listing(box.cache)
    assert.same({ "cached", "" }, { store.ask(box, 1) })
    assert.same({}, disk.list(box:path "tmp"))
    local outcome, warning = store.ask(box, 2)
    assert.equal("compiled", outcome)
    assert.matches("read%-only", warning)
    assert.equal("cached", (store.ask(box, 2)))
    assert.matches("read%-only", box:kiln("cache", "clear").stderr)
    assert.equal(before, listing(box.cache))
  end)

  it("keeps its values in sight beside new ones", function()
    fill_and_seal()
    local get = 'print(kiln.store.get "old", kiln.store.get "new")'
    assert.equal("1\t2", box:run('kiln.store.put("new", "2") ' .. get))
    assert.equal("1\t2", box:run(get))
  end)
end)

describe("a full disk", function()
  it("leaves a finished kernel usable and no partial entry, and is recovered from", function()
    local env =
      { LD_PRELOAD = store.preload(box, "full_disk"), FULL_DISK_SWITCH = box:write("full", "") }
    env.FULL_DISK_FOLDER = box.cache .. "/v1/index"
    for number = 1, 2 do -- First with no index, then with one.
      box:write("full", "")
      local outcome, warning = store.ask(box, number, { env = env })
      assert.equal("compiled", outcome)
      assert.matches("index could not be written", warning)
      assert.equal(number - 1, #store.report "list")
      os.remove(box:path "full")
      assert.same({ "compiled", "" }, { store.ask(box, number, { env = env }) })
      assert.same({ "cached", "" }, { store.ask(box, number, { env = env }) })
    end
    assert.same({ sound = 2, damaged = 0 }, store.report "verify")
  end)

  it_with_mounts("that others have filled serves hits, and fails what cannot fit", function()
    local script = [[
      local held = store.kernel(1)
      process.start({ "dd", "if=/dev/zero", "of=" .. kiln.config.cache_dir .. "/filler" }):wait()
      print(store.kernel(1):load().value(), store.kernel(1).outcome)
      local _, failure = pcall(store.text, ("x"):rep(2 ^ 20))
      print(failure.kind, failure.message:match "No space left", store.kernel(1).outcome, held.outcome)]]
    assert.equal(
      "1\tcached\nsystem\tNo space left\tcached\tcompiled",
      store.start(box, script, mounted "size=2m"):output()
    )
  end)

  it_with_mounts("can be cleared", function()
    local script = [[
      process.run { disk.kiln, "run", arg[1] }
      store.report "verify" -- Leaves the index no spare pages.
      process.start({ "dd", "if=/dev/zero", "of=" .. kiln.config.cache_dir .. "/filler" }):wait()
      print(store.report("clear").removed, store.kernel(2):load().value())]]
    local options = mounted "size=2m"
    options.arguments = { box:write("fill.lua", 'require("support.store").texts(100)') }
    assert.equal("100\t2", store.start(box, script, options):output())
  end)

  it_with_mounts("that is not the cache's costs no entries", function()
    local script = [[
      store.texts(5)
      collectgarbage()
      local step = { "sh", "-c", "echo text > /dev/full" }
      local _, failure = pcall(kiln.build, "command", { steps = { step }, outputs = {} })
      print(failure.message:match "No space left", store.texts(5))]]
    assert.equal("No space left\t5", store.start(box, script, mounted "size=4m"):output())
  end)

  local FILLINGS = {
    staging = 'store.text(i .. ("x"):rep(300000))',
    ["a step"] = 'kiln.build("c", { source = ("char a[300000] = { %d };"):format(i) })',
    ["an unwatched step"] = [[kiln.config.watch = false
      kiln.build("c", { source = ("char a[300000] = { %d };"):format(i) })]],
    memos = [[for _, outcome in ipairs { "miss", "hit" } do
      assert(select(2, kiln.memo(i, function() return ("x"):rep(300000) end)).outcome == outcome)
    end]],
    ["the index"] = [[local step = { "sh", "-c", "head -c 200000 /dev/zero >&2 #" .. i }
      assert(not kiln.build("command", { steps = { step }, outputs = {} }).not_kept)]],
  }

  for where, action in pairs(FILLINGS) do
    it_with_mounts("that the cache has filled is evicted from, for " .. where, function()
      local script = [[
        local held = store.text "held"
        local path = held:path()
        for i = 1, 30 do %s collectgarbage() end
        print(disk.read(path), held.outcome, store.report("stats").entries > 2)]]
      local child = store.start(box, script:format(action), mounted "size=4m")
      assert.same({ "held\tcompiled\ttrue", "" }, { child:output(), child.stderr })
    end)
  end
end)

describe("odd characters", function()
  it("may be in the paths of the cache, headers, libraries and compiler", function()
    local odd = box:path [[a b 'c' "d" $e; %s#é\]]
    box:setenv("KILN_CACHE_DIR", odd .. "/cache")
    disk.write(odd .. "/include/odd.h", "int odd(void);")
    local object = kiln.build("c", { source = "int odd(void) { return 5; }", output = "object" })
    process.run { "ar", "rc", disk.make_folder(odd .. "/lib") .. "/libodd.a", object:path() }
    local request = {
      source = '#include "odd.h"\nint value(void) { return odd(); }',
      include_dirs = { odd .. "/include" },
      lib_dirs = { odd .. "/lib" },
      libs = { "odd" },
      compiler = disk.write(odd .. "/cc", '#!/bin/sh\nexec gcc "$@"'),
      functions = { value = "int (void)" },
    }
    for _, outcome in ipairs { "compiled", "cached" } do
      local artifact = kiln.build("c", request)
      assert.same({ outcome, 5 }, { artifact.outcome, artifact:load().value() })
    end
    assert.equal(odd .. "/cache", store.report("stats").folder)
    assert.same({}, box.warnings)
  end)
end)

describe("permissions", function()
  local GROUP = 61000

  local function under_umask(umask, ...)
    return { wrapper = { "sh", "-c", 'umask $0 && exec "$@"', umask, ... } }
  end

  --- The checkout may be where other users cannot look, so they get a copy of the tree.
  local function ask_as(user, number)
    local tree, script =
      box:path "tree", [[
      local artifact = require("kiln").build("c", { functions = { value = "int (void)" },
        source = "int value(void) { return " .. arg[1] .. "; }" })
      io.write(artifact:load().value(), " ", artifact.outcome)]]
    if not disk.exists(tree) then
      for _, part in ipairs { "bin", "lib", "libexec", "share" } do
        process.run { "cp", "-R", disk.tree .. "/" .. part, disk.make_folder(tree) }
      end
      process.run { "chmod", "-R", "a+rX", disk.write(tree .. "/ask.lua", script), tree }
      process.run { "chmod", "a+rx", box.folder }
    end
    local argv = under_umask(
      "077",
      "setpriv",
      "--reuid=" .. user,
      "--regid=" .. user,
      "--groups=" .. GROUP,
      tree .. "/bin/kiln",
      "run",
      tree .. "/ask.lua",
      number
    ).wrapper
    local child = box:spawn(argv, { env = { PATH = "/usr/bin:/bin" } }):wait()
    return child.stdout .. child.stderr
  end

  it_as_root("let two users of a group's cache each hit, add and evict", function()
    process.run { "install", "-d", "-m770", "-g", GROUP, box.cache }
    assert.equal("1 compiled", ask_as(61001, 1))
    assert.equal("1 cached", ask_as(61002, 1))
    assert.equal("2 compiled", ask_as(61002, 2))
    assert.equal("2 cached", ask_as(61001, 2))
    box:setenv("KILN_MAX_ENTRIES", 1)
    assert.equal("3 compiled", ask_as(61002, 3))
    store.await_quiet(box.cache)
    assert.equal(1, #disk.list(box.cache .. "/v1/objects"))
  end)

  it("keep the default cache private, whatever the umask", function()
    local options = under_umask "000"
    options.env = { KILN_CACHE_DIR = false, XDG_CACHE_HOME = false, HOME = box:path "home" }
    store.ask(box, 1, options)
    store.await_quiet(box:path "home/.cache/kiln")
    assert.equal("", process.run { "find", box:path "home", "!", "-type", "l", "-perm", "/077" })
  end)

  for _, folder in ipairs { "cache", "cache/v1", "." } do
    it(("that let strangers write to %s are refused"):format(folder), function()
      store.ask(box, 1)
      process.run { "chmod", "o+w", box:path(folder) }
      assert.matches("strangers can write", box.failure(store.kernel, 1).message)
    end)
  end

  it_as_root("of a stranger's cache are refused, by root too", function()
    for _, mode in ipairs { "755", "770" } do
      process.run { "install", "-d", "-m", mode, "-o", 61001, "-g", GROUP, box.cache }
      assert.matches("strangers can write", box.failure(store.kernel, 1).message)
    end
  end)
end)
