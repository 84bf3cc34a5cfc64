-- premake and make alone, without ./dev, in a copy of the checkout. The tests run in order.
local checkouts = require "support.checkout"
local disk = require "support.disk"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local checkout = disk.temporary_folder()

--- Runs a shell command in the copy, and returns what it printed.
local function shell(command)
  return process.run({ "sh", "-ec", command }, { cwd = checkout })
end

setup(function()
  checkouts.copy(checkout)
  shell "rm -r Makefile build/make/Makefile build/lib/kiln/modules.pack build/lib/pkgconfig"
  shell '"$(command -v premake5 || command -v premake4)" gmake && make'
end)

teardown(function()
  disk.remove(checkout)
end)

describe("premake and make", function()
  it("give a kiln that compiles and loads a kernel", function()
    local script = [[print(require("kiln").load("c", { source = "int f(void) { return 3; }",
      functions = { f = "int (void)" } }).f())]]
    local kiln = checkout .. "/build/bin/kiln"
    assert.equal("3", process.run { kiln, "run", box:write("f.lua", script) })
    shell "cd build; ls include/kiln.h lib/pkgconfig/kiln.pc share/man/man1/kiln.1; ls -L lib/libkiln.so"
  end)

  it("rewrite nothing in the tree when nothing has changed", function()
    shell "touch before; make"
    assert.equal("", shell "find build -path build/make -prune -o -newer before -print")
  end)

  it("follow a Lua module that is added and then deleted", function()
    local count =
      "find build/share -name extra.lua | wc -l; grep -ac kiln.extra= build/lib/kiln/modules.pack || :"
    shell "echo 'return 1' >lua/kiln/extra.lua; make"
    assert.equal("1\n1", shell(count))
    shell "rm lua/kiln/extra.lua; make"
    assert.equal("0\n0", shell(count))
  end)

  it("follow a C source that is added, moved and then deleted", function()
    local count =
      "make -s -C build/make core >/dev/null; ar t build/make/lib/libcore.a | grep -c '^extra.o' || :"
    shell "echo 'int extra;' >core/base/extra.c; make Makefile"
    assert.equal("1", shell(count))
    shell "mv core/base/extra.c core/store; make Makefile"
    assert.equal("1", shell(count))
    shell "rm core/store/extra.c; make Makefile"
    assert.equal("0", shell(count))
  end)
end)

it(
  "a package manager's build names the system packages that it lacks, and installs none",
  function()
    -- These mocks play a Debian that has no packages.
    local mocks =
      { ["dpkg-query"] = "exit 1", ["apt-get"] = 'touch "$0.ran"', sudo = 'touch "$0.ran"' }
    for name, script in pairs(mocks) do
      process.run { "chmod", "+x", box:write("mocks/" .. name, "#!/bin/sh\n" .. script) }
    end
    box:setenv("PATH", box.folder .. "/mocks:" .. os.getenv "PATH")
    local argv = { checkout .. "/core/dist/install-rock", box.folder, box.folder, box.folder }
    local run = box:spawn(argv, { cwd = checkout }):wait()
    assert.equal(1, run.status)
    assert.matches("first install .*liblmdb%-dev", run.stderr)
    assert.equal("", process.run { "find", box.folder, "-name", "*.ran" })
  end
)
