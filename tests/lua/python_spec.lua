-- Tests the warm worker that backends with a Python script share, and calls into it.
local ffi = require "ffi"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local with_numpy = toolchains.needing(it, pending) "triton"

local SCRIPT = [[
import kiln_arrays
import kiln_modules

def warm(*packages):
    for package in packages:
        kiln_modules.need(package, "the-" + package)

def job(origin):
    if origin == "--call":
        with kiln_arrays.arguments() as (code, *values):
            exec(code, {"values": values})
        return
    value = kiln_modules.entry(kiln_modules.load("user", "kernel.py", origin), "main")()
    with open("out", "w") as out:
        out.write(str(value))
]]

kiln.backend {
  name = "snake",
  options = { source = { type = "text" }, file = { type = "path" }, needs = { type = "list" } },
  env = python.env,
  plan = function(request)
    local text, origin = python.source(request, "snake")
    return {
      worker = python.worker(box:path "tool/script.py", request.needs),
      files = { ["kernel.py"] = text },
      steps = { { origin, warm = true } },
      outputs = { "out" },
      env = python.variables(),
    }
  end,
}

local function result(request)
  local artifact = kiln.build("snake", request)
  return kiln.files.read(artifact:path()), artifact.outcome
end

local function call(code, ...)
  python.call({ "--call", worker = python.worker(box:path "tool/script.py") }, code, ...)
end

describe("a worker in Python", function()
  before_each(function()
    box:write("tool/script.py", SCRIPT)
    box:setenv("KILN_PYTHON", toolchains.python "triton")
  end)

  it("sees an edit to an imported helper, whatever bytecode lies beside it", function()
    local file = box:write("é d/k.py", "import shapes.sizes\ndef main(): return shapes.sizes.N")
    local helper = box:write("é d/shapes/sizes.py", "N = 1")
    box
      :spawn({
        kiln.config.python,
        "-m",
        "compileall",
        "--invalidation-mode",
        "unchecked-hash",
        helper,
      })
      :output()
    assert.same({ "1", "compiled" }, { result { file = file } })
    box:write("é d/notes.txt", "a new neighbour is no input")
    assert.same({ "1", "cached" }, { result { file = file } })
    box:write("é d/shapes/sizes.py", "N = 2")
    assert.same({ "2", "compiled" }, { result { file = file } })
    box:write("é d/shapes/sizes/__init__.py", "N = 3")
    assert.same({ "3", "compiled" }, { result { file = file } })
  end)

  it("puts the user's file and line first, and gives a command that repeats it", function()
    local file = box:write("k.py", "\239\187\191def main():\r\n    return 1 / 0\r\n")
    local failure = box.failure(result, { file = file })
    assert.equal(file .. ":2: ZeroDivisionError: division by zero", failure.message:match "[^\n]*")
    assert.matches("ZeroDivisionError", box:spawn({ "sh", "-c", failure.command }):wait().stderr)
    assert.matches(
      "^kernel.py:2: SyntaxError",
      box.failure(result, { source = "\ndef main(:" }).message
    )
  end)

  it("lists what there is in place of a missing entry point", function()
    local failure = box.failure(result, { source = "def a(): pass\ndef b(): pass\nc = 1" })
    assert.matches("has no entry point 'main'; it has: a, b\n", failure.message)
  end)

  it("says how to install a missing package", function()
    local failure = box.failure(result, { source = "", needs = { "absent" } })
    assert.equal("toolchain", failure.kind)
    assert.matches("pip install the%-absent`, or set KILN_PYTHON", failure.message)
  end)

  it("fails only the job that crashes or hangs", function()
    local futures = {
      crash = kiln.submit("snake", { source = "import os\nos.abort()" }),
      hang = kiln.submit("snake", { source = "while True: pass", timeout = 3 }),
      fine = kiln.submit("snake", { source = "def main(): return 7" }),
    }
    local failure = box.failure(kiln.wait, futures)
    assert.same({ "system", "timeout" }, { failure.errors.crash.kind, failure.errors.hang.kind })
    assert.equal("7", kiln.files.read(failure.results.fine:path()))
  end)

  with_numpy("calls with views that alias, and keeps 64-bit integers exact", function()
    local numbers = ffi.new("int64_t[6]", 1, 2, 3, 4, 5, 6)
    local backwards = kiln.tensor(numbers, { shape = 3, strides = -2, offset = 5 })
    local code =
      "a, b, big, half = values\nb.array[0] = big\na.array[0] = a.array[5] - half.as_integer_ratio()[1]"
    local big = ffi.new("int64_t", 2 ^ 62) + 3
    call(code, numbers, backwards, big, 0.5)
    assert.is_true(numbers[5] == big and numbers[0] == big - 2)
  end)

  with_numpy("gives the numbers in a table as they are", function()
    local code = "assert repr(values[0]) == '[-0.0, 0.30000000000000004, inf, 9007199254740991]'"
    call(code, { tonumber "-0.0", 0.1 + 0.2, math.huge, 2 ^ 53 - 1 })
  end)

  with_numpy("keeps what another task wrote meanwhile", function()
    local numbers = ffi.new "int[2]"
    kiln.wait {
      kiln.task(call, "values[0].array[0] = 5", numbers),
      kiln.task(call, "values[0].array[1] = 6", numbers),
    }
    assert.same({ 5, 6 }, { numbers[0], numbers[1] })
  end)

  with_numpy(
    "leaves memory alone if a call fails, and refuses a pointer of no known size",
    function()
      local numbers = ffi.new("float[1]", 1)
      assert.matches(
        "KeyError",
        box.failure(call, "values[0].array[0] = 5; {}[1]", numbers).message
      )
      assert.equal(1, numbers[0])
      assert.matches("of a known size", box.failure(call, "", numbers + 0).message)
    end
  )
end)
