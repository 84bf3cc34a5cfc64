-- Tests what the Python-based backends cutedsl, nvgemm and pallas have in common.
local disk = require "support.disk"
local kiln = require "kiln"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local PACKAGES =
  { cutedsl = "nvidia-cutlass-dsl", nvgemm = "nvidia-cutlass-operators", pallas = "jax" }

-- As this module is imported, it prints how many threads the worker has.
local COUNTS_THREADS = [[
import os
print(len(os.listdir(f"/proc/{os.getppid()}/task")))
def first(): pass
def second(): pass
]]

for backend, package in pairs(PACKAGES) do
  describe(backend, function()
    needing(backend)(
      "checks and keeps a module, in a worker with one thread that outlives bad jobs",
      function()
        box:setenv("KILN_PYTHON", toolchains.python(backend))
        local checked = kiln.build(backend, { source = COUNTS_THREADS, entry = "first" })
        assert.same({ "1\n", COUNTS_THREADS }, { checked.log, disk.read(checked:path()) })
        local failure = box.failure(kiln.wait, {
          missing = kiln.submit(backend, { source = COUNTS_THREADS, entry = "third" }),
          crash = kiln.submit(backend, { source = "import os\nos.abort()", entry = "f" }),
          hang = kiln.submit(
            backend,
            { source = "import signal\nsignal.pause()", entry = "f", timeout = 1 }
          ),
          fine = kiln.submit(backend, { source = "def f(): pass", entry = "f" }),
        })
        assert.matches(
          "no entry point 'third'; it has: first, second",
          failure.errors.missing.message
        )
        assert.same(
          { "system", "timeout" },
          { failure.errors.crash.kind, failure.errors.hang.kind }
        )
        assert.equal("f", failure.results.fine:metadata().entry)
        assert.matches(
          backend .. " +" .. package:gsub("%-", "%%-") .. " %d",
          box:kiln("doctor").stdout
        )
      end
    )

    needing(backend)("says how to install its package", function()
      box:setenv("KILN_PYTHON", toolchains.python(backend == "pallas" and "cutedsl" or "pallas"))
      local failure = box.failure(kiln.build, backend, { source = "", entry = "f" })
      assert.equal("toolchain", failure.kind)
      assert.matches("pip install " .. package, failure.message, 1, true)
      assert.matches("pip install " .. package, box:kiln("doctor").stdout, 1, true)
    end)
  end)
end

describe("a Python-based backend", function()
  local function tensor(fields)
    fields.type, fields.shape = fields.type or "fp32", fields.shape or { 8 }
    return { arguments = { "i32", fields } }
  end

  for message, request in pairs {
    ["one of 'source' and 'file'"] = { file = "k.py" },
    ["'arguments' must be a list"] = { arguments = { x = "fp32" } },
    ["argument 1 must be like"] = { arguments = { 4 } },
    ["did you mean 'fp32'"] = tensor { type = "fp33" },
    ["argument 2 has no field 'strides'"] = tensor { strides = { 1 } },
    ["a list for its shape"] = tensor { shape = 8 },
    ["has 2.5 in its shape"] = tensor { shape = { 2.5 } },
    ['"row" or "column"'] = tensor { layout = "diagonal" },
    ["power of two"] = tensor { align = 24 },
    ["'constants' go by name"] = { constants = { 128 } },
    ["only plain data"] = { constants = { f = print } },
    ["not 'gfx90a'"] = { arguments = {}, arch = "gfx90a" },
    ["'prefix' must be a name in C"] = { arguments = {}, prefix = "a-b" },
    ["'multiprocessors' must be a whole number"] = { arguments = {}, multiprocessors = 0 },
  } do
    it("refuses a request: " .. message, function()
      request.source, request.entry = "", "f"
      local failure = box.failure(kiln.build, "nvgemm", request)
      assert.equal("usage", failure.kind)
      assert.matches(message, failure.message, 1, true)
    end)
  end

  needing "pallas"("passes a table whose keys are not strings as a dict", function()
    box:setenv("KILN_PYTHON", toolchains.python "pallas")
    local artifact = kiln.build("pallas", {
      source = "def show(**constants): print(constants)",
      entry = "show",
      arguments = {},
      constants = { items = { [0] = {}, [2.5] = { items = true } } },
    })
    assert.equal("{'items': {0: (), 2.5: {'items': True}}}\n", artifact.log)
  end)

  needing "pallas"("passes constants exactly", function()
    box:setenv("KILN_PYTHON", toolchains.python "pallas")
    local artifact = kiln.build("pallas", {
      source = "def show(**constants): print(constants)",
      entry = "show",
      arguments = {},
      constants = {
        a = 0.1 + 0.2,
        b = require("ffi").cast("int64_t", 2 ^ 62) + 3,
        c = { 1, { -math.huge } },
        d = { on = false },
        e = "é'\"\n\\",
      },
    })
    local shown = [[{'a': 0.30000000000000004, 'b': 4611686018427387907, 'c': (1, (-inf,)), ]]
    assert.equal(shown .. [['d': {'on': False}, 'e': 'é\'"\n\\'}]] .. "\n", artifact.log)
  end)
end)
