-- Tests how the triton backend imports a request's module: how often, from where, and with which
-- variables. Most of the kernels only print, so they are built for the interpreter, which is quick.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local it = toolchains.needing(it, pending) "triton"

local KERNEL = "\n@triton.jit\ndef k(x, C: tl.constexpr = 0):\n    tl.store(x, C)\n"

-- Each import of this text prints another number.
local NOISY = "import os\nprint(os.urandom(8).hex())\n"

local function build(changes)
  local request = { kernel = "k", signature = { x = "*i32" }, interpret = not changes.arch }
  for field, value in pairs(changes) do
    request[field] = value
  end
  return kiln.build("triton", request)
end

local function result(changes)
  local artifact = build(changes)
  return artifact.outcome .. ": " .. artifact.log:gsub("\n$", "")
end

describe("a Triton kernel's module", function()
  local cache = disk.temporary_folder() -- The tests share it, so that Triton is hashed only once.
  teardown(function()
    process.eventually(function()
      return pcall(disk.remove, cache)
    end)
  end)
  before_each(function()
    box:setenv("KILN_PYTHON", toolchains.python "triton")
    box:setenv("KILN_CACHE_DIR", cache)
  end)

  it("is imported once for all its variants, and again when it changes", function()
    local file = box:write("k.py", NOISY .. KERNEL)
    local first = result { file = file, arch = "sm_90" }
    assert.matches("^compiled: %x+$", first)
    assert.equal(first, result { file = file, arch = "sm_90", constants = { C = 1 } })
    box:write("k.py", NOISY .. "print('edited')" .. KERNEL)
    local second = result { file = file, arch = "sm_90" }
    assert.matches("^compiled: %x+\nedited$", second)
    assert.is_nil((second:find(first, 1, true)))

    local source = NOISY .. KERNEL
    assert.equal(result { source = source }, result { source = source, constants = { C = 1 } })
  end)

  it("shares its imports with sources that differ only in their kernels", function()
    box:write("lib/heavy.py", NOISY)
    box:setenv("PYTHONPATH", box:path "lib")
    local first = result { source = "import heavy" .. KERNEL }
    assert.matches("^compiled: %x+$", first)
    assert.equal(first, result { source = "import heavy" .. KERNEL:gsub("x, C%)", "x, C + 1)") })
  end)

  it("shares its package's import with the package's other files", function()
    box:write("pkg/__init__.py", NOISY .. "from . import first")
    local first =
      box:write("pkg/first.py", "import triton, triton.language as tl\n" .. NOISY .. KERNEL)
    local second = box:write("pkg/second.py", NOISY .. KERNEL)
    local printed = result { file = first }
    assert.matches("^compiled: %x+\n%x+$", printed)
    assert.matches("^" .. printed .. "\n%x+$", result { file = second })
    assert.matches("^" .. printed .. "\n%x+$", result { file = first, globals = { G = 1 } })
  end)

  it("runs its imports in their own order, and never one from a string", function()
    for _, name in ipairs { "one", "two", "never" } do
      box:write(("lib/%s.py"):format(name), "x = y = 0\nprint(__name__)")
    end
    box:setenv("PYTHONPATH", box:path "lib")
    for source, expected in pairs {
      ['"""\nimport never\n"""\nfrom two import (\n  x,\n  y,\n)\nimport one'] = "two\none",
      ['"""\\"""\nimport never\n"""\nimport one'] = "one",
      ["import one; print(1)\nimport two"] = "one\n1\ntwo",
      ["import one\r\nprint(1)\r\nimport two # import never\r\n"] = "one\n1\ntwo",
      ["if False:\n    import never\nimport \\\n  one"] = "one",
    } do
      assert.equal("compiled: " .. expected, result { source = source .. KERNEL })
    end
  end)

  it("may lie in a package that imports it", function()
    box:write("pkg/__init__.py", "from .ops import add")
    box:write("pkg/types.py", "N = 4")
    box:write("pkg/ops/__init__.py", "")
    box:write("pkg/ops/near.py", "M = 5")
    local text = "from ..types import N\nimport near, pkg.types\nprint(__name__, N, near.M)"
    local file = box:write("pkg/ops/add.py", text .. KERNEL)
    assert.equal("compiled: pkg.ops.add 4 5", result { file = file })
    box:write("pkg/ops/run.log", "")
    box:write("pkg/run.log", "")
    box:write("run.log", "")
    assert.equal("cached: pkg.ops.add 4 5", result { file = file })
    box:write("pkg/types.py", "N = 6")
    assert.equal("compiled: pkg.ops.add 6 5", result { file = file })
  end)

  it("may lie in a folder that only its relative imports show to be a package", function()
    box:write("top/sizes.py", "N = 4")
    local file = box:write("top/ops/add.py", "from ..sizes import N\nprint(__name__, N)" .. KERNEL)
    assert.equal("compiled: top.ops.add 4", result { file = file })
  end)

  it("may lie in a namespace package, and list that", function()
    box:write("src/space/util.py", "")
    local listing = "[each.name for each in pkgutil.iter_modules(space.__path__)]"
    local text = ("from . import util\nimport pkgutil, space\nprint(%s)"):format(listing)
    local file = box:write("src/space/add.py", text .. KERNEL)
    box:setenv("KILN_TRITON_PATH", box:path "src")
    assert.equal("compiled: ['add', 'util']", result { file = file })
    box:write("src/space/more.py", "")
    assert.equal("compiled: ['add', 'more', 'util']", result { file = file })
  end)

  it("gets the variables that its import reads, and is keyed on no others", function()
    local choose = "print(os.environ[os.getenv('MY_CHOICE', 'MY_A')], os.getenv('MY_FAST_PATH'))"
    box:write("settings.py", "import os\n" .. choose)
    local file = box:write("k.py", "import settings" .. KERNEL)
    assert.matches("KeyError: 'MY_A'", box.failure(build, { file = file }).message)
    box:setenv("MY_CHOICE", "MY_B")
    box:setenv("MY_B", "b")
    box:setenv("MY_FAST_PATH", "1")
    assert.equal("compiled: b 1", result { file = file })
    box:setenv("MY_OTHER", "unread")
    assert.equal("cached: b 1", result { file = file })
    box:setenv("MY_B", "c")
    assert.equal("compiled: c 1", result { file = file })
  end)

  it("gets its variables though its package cannot be imported alone", function()
    box:write("pkg/__init__.py", "from . import k")
    local text =
      "import faulthandler, os\nfaulthandler.enable()\ntl.constexpr\nprint(os.getenv('MY_A'))"
    box:setenv("MY_A", "a")
    assert.equal("compiled: a", result { file = box:write("pkg/k.py", text .. KERNEL) })
  end)

  it("can use the threads and the home of what it imports", function()
    local pool = "from concurrent.futures import *\npool = ThreadPoolExecutor(1)\npool.submit(int)"
    box:write("lib/threads.py", pool)
    box:write("lib/homes.py", "import os\nCACHE = os.path.expanduser('~/mine')")
    box:setenv("PYTHONPATH", box:path "lib")
    local text = "import homes\nimport threads\nhomes.os.mkdir(homes.CACHE)\n"
    local source = text .. "print(threads.pool.submit(abs, -1).result())" .. KERNEL
    local request = { source = source, timeout = 60 }
    assert.same({ "compiled: 1", "cached: 1" }, { result(request), result(request) })
  end)

  it("gets every variable if it lists them", function()
    local source = "import os\nprint([x for x in os.environ if x.startswith('my_')])" .. KERNEL
    box:setenv("my_flag", "1")
    assert.equal("compiled: ['my_flag']", result { source = source })
  end)

  it("gets a variable that is read only as it is compiled", function()
    local late = "@triton.constexpr_function\ndef size():\n    return os.environ['MY_SIZE']"
    box:write("sizes.py", "import os, triton\n" .. late)
    local text = "from sizes import size" .. KERNEL .. "    tl.static_print(size())"
    local request = { file = box:write("k.py", text), arch = "sm_90" }
    box:setenv("MY_SIZE", "8")
    assert.same({ "compiled: 8", "cached: 8" }, { result(request), result(request) })
    box:setenv("MY_SIZE", "9")
    assert.equal("compiled: 9", result(request))
    box:setenv("MY_SIZE", nil)
    assert.matches("KeyError: 'MY_SIZE'", box.failure(build, request).message)

    box:setenv("MY_SIZE", "7")
    local hidden = "print(triton.knobs.os.getenv('MY_SIZE'))"
    assert.equal("compiled: 7", result { source = hidden .. KERNEL })
  end)

  it("is cached though its import leaves shared memory", function()
    local name = "/dev/shm/kiln-test-" .. box:path("x"):gsub("%W", "")
    finally(function()
      os.remove(name)
    end)
    local source = ("open('%s', 'x').close()"):format(name) .. KERNEL
    assert.equal("compiled: ", result { source = source })
    assert.is_true(disk.exists(name))
    assert.equal("cached: ", result { source = source })

    -- OpenMP reads and replaces what a dead process with the same id has left.
    local replace = [[
import os
try:
    open(NAME, "x")
except FileExistsError:
    open(NAME).read()
    os.remove(NAME)
    open(NAME, "x").write("mine")]]
    source = ("NAME = '%s'\n"):format(name) .. replace .. KERNEL
    assert.same(
      { "compiled: ", "cached: " },
      { result { source = source }, result { source = source } }
    )
  end)

  it("is not rebuilt for a log on PYTHONPATH, but is for a module or a version there", function()
    box:write("project/mine.egg-info/PKG-INFO", "Name: mine\nVersion: 1")
    box:setenv("PYTHONPATH", box:path "project")
    local text = [[
from importlib import metadata, util
print(metadata.version("mine"), bool(util.find_spec("extra")))]]
    local request = { source = text .. KERNEL }
    local inert = { source = KERNEL, arch = "sm_90" }
    assert.same({ "compiled: 1 False", "compiled: " }, { result(request), result(inert) })
    box:write("project/run1.log", "")
    assert.same({ "cached: 1 False", "cached: " }, { result(request), result(inert) })
    box:write("project/extra.py", "")
    box:write("project/mine.egg-info/PKG-INFO", "Name: mine\nVersion: 2")
    assert.equal("compiled: 2 True", result(request))
  end)

  it("is not rebuilt for a log in a project that is installed as editable", function()
    process.run { "python3", "-m", "venv", "--without-pip", box:path "env" }
    local where = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
    local function packages_of(python)
      return box:spawn({ python, "-c", where }):output()
    end
    local packages = packages_of(box:path "env/bin/python"):sub(#box:path "env" - 2)
    local origin = '{"url": "file://%s", "dir_info": {"editable": true}}'
    box:write(packages .. "/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    box:write(packages .. "/mine-1.dist-info/direct_url.json", origin:format(box:path "project"))
    box:write(packages .. "/mine.pth", box:path "project\n" .. packages_of(kiln.config.python))
    box:write("project/mine.py", "print('mine')")
    box:setenv("KILN_PYTHON", box:path "env/bin/python")
    assert.equal("compiled: mine", result { source = "import mine" .. KERNEL })
    box:write("project/run1.log", "")
    assert.equal("cached: mine", result { source = "import mine" .. KERNEL })
  end)

  it("is compiled for the request's target, with None and with Triton's knobs", function()
    local body = "    tl.static_print(tl.target_info.cuda_capability_geq(9, 0), N)"
    local request = { source = KERNEL:gsub("= 0", "= 0, N: tl.constexpr = 1") .. body }
    request.arch = "sm_90"
    request.constants = { N = kiln.util.json.null }
    box:setenv("TRITON_KERNEL_DUMP", "1")
    box:setenv("TRITON_HOME", box:path "home")
    box:setenv("TRITON_INSTRUMENTATION_MODE", "consan")
    request.source = request.source .. "\n    tl.device_assert(tl.load(x) > 0)"
    local artifact = build(request)
    assert.equal("True None\n", artifact.log)
    assert.matches("__assertfail", artifact:read "kernel.ptx") -- That mode implies `debug`.
    local dumps = disk.list(box:path "home/.triton/dump")
    assert.equal(1, #dumps)
    assert.is_true(disk.exists(dumps[1] .. "/k.ttgir"))
  end)
end)
