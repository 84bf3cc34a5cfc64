-- The dynamic loader reuses whatever is loaded under a name; kiln must never let that run old code.
local kiln = require "kiln"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local opened = {}

local function part(name, value, ...)
  return probe.library(box:path(name), ("int part(void) { return %d; }"):format(value), ...)
end

local function keep(library)
  table.insert(opened, library)
  return library
end

local function load(request, callee)
  request.source = ("int F(void); int value(void) { return F(); }"):gsub("F", callee or "part")
  request.functions = { value = "int (void)" }
  return keep(kiln.load("c", request))
end

local function open(path)
  return keep(kiln.library(path, { part = "int (void)" }))
end

local function close_all()
  while opened[1] do
    kiln.close(table.remove(opened))
  end
end

--- `attempt` must be refused, naming the library, until all that are open have been closed.
local function is_refused_until_closed(attempt, expected)
  local failure = box.failure(attempt)
  assert.equal("load", failure.kind)
  assert.matches("libpart.*kiln%.close", failure.message)
  close_all()
  assert.equal(expected, attempt())
end

local function from(folder)
  return function()
    return load({ lib_dirs = { folder }, libs = { "part" } }).value()
  end
end

after_each(close_all)

describe("a kernel", function()
  it("shares a dependency that is unchanged, or only touched", function()
    local path = part("lib/libpart.so", 1)
    assert.equal(1, from "lib"())
    box:spawn({ "touch", path }):output()
    assert.equal(1, from "lib"())
  end)

  it("does not run the old build of a dependency, which its old users keep", function()
    part("lib/libpart.so", 1)
    local old = load { lib_dirs = { "lib" }, libs = { "part" } }
    part("lib/libpart.so", 2)
    box.failure(from "lib")
    assert.equal(1, old.value())
    is_refused_until_closed(from "lib", 2)
  end)

  it("does not run another folder's library of the same name", function()
    part("one/libpart.so", 1)
    part("two/libpart.so", 2)
    assert.equal(1, from "one"())
    is_refused_until_closed(from "two", 2)
  end)

  it("does not run another file with the same soname", function()
    for value = 1, 2 do
      part(value .. "/libpart.so.1", value, "-Wl,-soname,libpart.so.1")
      probe.link("libpart.so.1", box:path(value .. "/libpart.so"))
    end
    assert.equal(1, open(box:path "1/libpart.so").part())
    is_refused_until_closed(from "2", 2)
  end)

  it("does not run the old target of a link, though that was loaded by its own name", function()
    local function through_link()
      return load({ libs = { box:path "libpart.so" } }).value()
    end
    open(part("one/libpart.so", 1))
    probe.link("one/libpart.so", box:path "libpart.so")
    assert.equal(1, through_link())
    probe.link(part("two/libpart.so", 2), box:path "libpart.so")
    is_refused_until_closed(through_link, 2)
  end)

  for case, folder in pairs { ["an old build"] = "one", ["another folder's"] = "two" } do
    it("does not run " .. case .. " by way of another library", function()
      local text, path = "int part(void); int middle(void) { return part(); }", box:path(folder)
      part("one/libpart.so", 1)
      assert.equal(1, from "one"())
      part(folder .. "/libpart.so", 2)
      probe.library(box:path "libmiddle.so", text, "-L" .. path, "-lpart", "-Wl,-rpath," .. path)
      is_refused_until_closed(function()
        return load({ lib_dirs = { "." }, libs = { "middle" } }, "middle").value()
      end, 2)
    end)
  end

  it("needs no closing of old users that are garbage", function()
    part("lib/libpart.so", 1)
    assert.equal(1, from "lib"())
    opened = {}
    part("lib/libpart.so", 2)
    assert.equal(2, from "lib"())
  end)

  it("may use two builds of a dependency at once, if they are artifacts", function()
    for value = 1, 2 do
      local artifact = kiln.build("c", { source = ("int part(void) { return %d; }"):format(value) })
      assert.equal(value, load({ libs = { artifact } }).value())
    end
  end)
end)

describe("a library among the system's", function()
  --- Runs Lua text where the folder "system" is /usr/lib/kiln-test.
  local function run_with_system(script)
    local mount = 'mount -t overlay -o "lowerdir=above:/usr/lib" none /usr/lib && '
      .. 'mount --bind system /usr/lib/kiln-test && exec "$@"'
    local wrapper = { "unshare", "-rm", "sh", "-c", mount, "sh", "true" }
    box:write("above/kiln-test/empty", "")
    if box:spawn(wrapper):wait().status ~= 0 then return pending "optional: needs overlays" end
    table.remove(wrapper)
    local prelude = [[
      local function from(folder)
        return kiln.load("c", { source = "int part(void); int value(void) { return part(); }",
          functions = { value = "int (void)" }, lib_dirs = { folder }, libs = { "part" } })
      end
      local function refused_until_closed(old, folder)
        print(select(2, pcall(from, folder)).kind, old.value())
        kiln.close(old)
        print(from(folder).value())
      end
      local SYSTEM = "/usr/lib/kiln-test" ]]
    assert.equal("load\t1\n2", box:run(prelude .. script, { wrapper = wrapper }))
  end

  it("is not run in an old build", function()
    part("system/libpart.so", 1)
    part("system/new.so", 2)
    run_with_system [[
      local old = from(SYSTEM)
      assert(os.rename(SYSTEM .. "/new.so", SYSTEM .. "/libpart.so"))
      refused_until_closed(old, SYSTEM)]]
  end)

  it("does not stand in for a kernel's own", function()
    part("system/libpart.so", 1)
    part("own/libpart.so", 2)
    run_with_system 'refused_until_closed(from(SYSTEM), "own")'
  end)

  it("is not replaced by another folder's", function()
    part("own/libpart.so", 1)
    part("system/libpart.so", 2)
    run_with_system 'refused_until_closed(from "own", SYSTEM)'
  end)

  it("is not run from beneath a later mount", function()
    part("system/libpart.so", 1, "-Wl,--build-id")
    part("later/libpart.so", 2, "-Wl,--build-id")
    run_with_system [[
      local old = from(SYSTEM)
      process.run { "mount", "--bind", "later", SYSTEM }
      refused_until_closed(old, SYSTEM)]]
  end)
end)

describe("kiln.library", function()
  it("does not read the list of all mappings", function()
    local script = ("kiln.library(%q)"):format(part("libpart.so", 1))
    box:run('io.open "/begin" ' .. script, { wrapper = { "strace", "-o", "trace" } })
    assert.not_matches("/maps", require("support.disk").read(box:path "trace"):match "/begin.*")
  end)

  it("does not give the old build at a path", function()
    local path = part("libpart.so", 1)
    assert.equal(1, open(path).part())
    part("libpart.so", 2)
    is_refused_until_closed(function()
      return open(path).part()
    end, 2)
  end)

  it("does not give another folder's, for the same relative path", function()
    part("libpart.so", 1)
    part("other/libpart.so", 2)
    assert.equal(1, open("./libpart.so").part())
    require("support.posix").unistd.chdir "other"
    is_refused_until_closed(function()
      return open("./libpart.so").part()
    end, 2)
  end)

  it("does not give the old build under a bare name", function()
    local script = [[
      local function open() return kiln.library("libpart.so", { part = "int (void)" }) end
      local old = open()
      assert(os.rename("new/libpart.so", "lib/libpart.so"))
      print(select(2, pcall(open)).kind, old.part())
      kiln.close(old)
      print(open().part())]]
    part("lib/libpart.so", 1)
    part("new/libpart.so", 2)
    assert.equal("load\t1\n2", box:run(script, { env = { LD_LIBRARY_PATH = box:path "lib" } }))
  end)
end)
