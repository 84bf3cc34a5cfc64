-- Tests building Triton kernels, which needs no GPU.
local disk = require "support.disk"
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local ADD = [[
@triton.jit
def add(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.device_assert(n > 0, "nothing to add")
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)
]]
local IMPORTS = "import triton\nimport triton.language as tl\n"

local function request(changes)
  local made = { kernel = "add", arch = "sm_90", constants = { BLOCK = 512 } }
  made.signature, made.source = { x = "*fp32", n = "i32" }, not changes.file and ADD or nil
  for field, value in pairs(changes) do
    made[field] = value or nil
  end
  return made
end

local function build(changes)
  return kiln.build("triton", request(changes or {}))
end

local function ptx(changes)
  return disk.read(build(changes):path "kernel.ptx")
end

local function refused(kind, text, changes)
  local failure = box.failure(build, changes)
  assert.matches(text, failure.message, 1, true)
  assert.equal(kind, failure.kind)
  return failure.message
end

describe("a triton request", function()
  it("is refused for a type, an architecture or a value that Triton has none of", function()
    refused("usage", "there is no type 'fp33'", { signature = { x = "*fp33" } })
    refused("usage", "a divisor is a power of two", { signature = { x = "*fp32:12" } })
    refused("usage", "a divisor is a power of two", { signature = { x = "fp32:16" } })
    refused("usage", "found the key '1'", { constants = { 512 } })
    refused("usage", "found the key '1'", { constants = { BLOCK = { 16, rows = 4 } } })
    refused("usage", "found the key", { constants = { BLOCK = { 16, nil, 4 } } })
    refused("usage", "like sm_90 or gfx942, not 'hopper'", { arch = "hopper" })
    refused("usage", "'num_warps' cannot be 0", { num_warps = 0 })
    refused("usage", "cannot be function", { constants = { BLOCK = print } })
  end)

  it("says how to build where there is no device", function()
    box:setenv("KILN_CUDA_DRIVER", box:path "none.so")
    box:setenv("KILN_ROCM_DRIVER", box:path "none.so")
    refused("device", 'give arch = "sm_90"', { arch = false })
  end)

  it("says how to install Triton", function()
    process.run { "python3", "-m", "venv", "--without-pip", box:path "bare" }
    box:setenv("KILN_PYTHON", box:path "bare/bin/python")
    refused("toolchain", "-m pip install triton`, or set KILN_PYTHON", {})
    assert.matches("pip install triton", box:kiln("doctor").stdout)
  end)
end)

require "support.triton"(getfenv(), box, function(it, version)
  it("builds for NVIDIA and AMD, and says what a launch needs", function()
    local nvidia, amd = build { num_warps = 8, num_stages = 5 }, build { arch = "gfx942" }
    assert.same({ 90 }, gpu.cubins(gpu.bytes(nvidia)))
    assert.is_true(amd:outputs()[1] == "kernel.hsaco" and gpu.holds(amd, "-gfx942"))
    local facts = nvidia:metadata()
    assert.same(
      { 8, 5, 32, 1 },
      { facts.num_warps, facts.num_stages, facts.warp_size, facts.num_ctas }
    )
    assert.matches(version == "triton" and "^3" or "^3%.6%.", facts.triton)
    assert.same({ name = "n", type = "i32", multiple_of = 1 }, facts.parameters[2])
    assert.same({ "add", 64 }, { amd:metadata().symbol, amd:metadata().warp_size })
  end)

  it("vectorises only what is said to be divisible", function()
    assert.not_matches("ld%.global%.v4", ptx {})
    assert.matches("ld%.global%.v4", ptx { signature = { x = "*float:16", n = "i32:16" } })
  end)

  it("keeps assertions and lines for `debug`, and never a scratch path", function()
    assert.not_matches("__assertfail", ptx {})
    assert.not_matches("%.loc", ptx {})
    assert.matches('__assertfail.*%.file%s+1 "kernel.py"', ptx { debug = true })
    assert.is_false(gpu.holds(build { debug = true }, kiln.config.cache_dir))
  end)

  it("gives constants to Python exactly", function()
    local source = [[
print(repr(G.value))
@triton.jit
def add(x, n, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr = 7):
    tl.static_assert(n is None and B == tl.float16 and C == 2**64 - 1 and D == 7)
    tl.static_print(A)
]]
    local list = { 2, ffi.new("double", 2), 0.1, -1 / 0, false, 'é"\n' }
    local log = build({
      source = source,
      signature = { x = "*fp32", n = "none", A = "constexpr" },
      constants = { A = "relu", B = "tl.float16", C = ffi.new "uint64_t" - 1 },
      globals = { G = list },
    }).log
    assert.equal([[(2, 2.0, 0.1, -inf, False, 'é"\n')]] .. "\nrelu\n", log)
  end)

  it("sees an edit to an imported helper, or to a module's constant", function()
    local file = box:write("k.py", "from helpers import bump\n" .. ADD:gsub("%+ 1,", "+ bump(),"))
    box:write(
      "helpers.py",
      IMPORTS .. "from sizes import STEP\n@triton.jit\ndef bump():\n    return STEP"
    )
    box:write("sizes.py", IMPORTS .. "STEP = tl.constexpr(2.0)")
    box:setenv("TRITON_CACHE_DIR", box:path "tritons")
    assert.matches("0f40000000", ptx { file = file })
    box:setenv("TRITON_CACHE_DIR", box:path "another")
    assert.equal("cached", build({ file = file }).outcome)
    box:write("sizes.py", IMPORTS .. "STEP = tl.constexpr(4.0)")
    assert.matches("0f40800000", ptx { file = file })
    box:write("helpers.py", IMPORTS .. "@triton.jit\ndef bump():\n    return 8.0")
    assert.matches("0f41000000", ptx { file = file })
    assert.is_false(disk.exists(box:path "tritons"))
  end)

  it("heeds Triton's variables, and keys on them", function()
    local plain = build()
    box:setenv("TRITON_DEBUG", 1)
    assert.matches("__assertfail", ptx {})
    assert.not_equal(plain.key, build().key)
  end)

  it("puts the user's file and line first", function()
    local helper =
      box:write("helpers.py", IMPORTS .. "\n@triton.jit\ndef bump():\n    return tl.arange(0, 3)")
    local file = box:write("k.py", "from helpers import bump\n" .. ADD:gsub("%+ 1,", "+ bump(),"))
    local message = refused("compile", file .. ":6: called from here", { file = file })
    assert.equal(1, (message:find(helper .. ":6: ", 1, true)))
    assert.matches("^[^\n]*power of 2", message)
    refused("compile", "kernel.py:3: NameError", { source = ADD:gsub("0, BLOCK", "0, BLOK") })
    refused(
      "compile",
      "kernel.py:3: ",
      { source = ADD:gsub("tl.arange%b()", "tl.sum(tl.arange(0, 4), 2)") }
    )
    refused("compile", "kernel.py:2: SyntaxError", { source = "\ndef add(:" })
  end)

  it("says what does not fit the function", function()
    refused("compile", "kernel.py has no kernel 'sub'; it has: add", { kernel = "sub" })
    refused(
      "compile",
      "kernel.py:2: add needs a type in `signature` for 'n'",
      { signature = { x = "*fp32" } }
    )
    refused("compile", "needs a value in `constants` for 'BLOCK'", { constants = {} })
    refused(
      "compile",
      "no parameter 'm' for `signature`; it has: x, n, BLOCK",
      { signature = { m = "i32" } }
    )
    refused("compile", "no parameter 'BLOK' for `constants`", { constants = { BLOK = 1 } })
    refused(
      "compile",
      "takes 'BLOCK' as a tl.constexpr",
      { signature = { x = "*i8", n = "i8", BLOCK = "i8" } }
    )
    refused("compile", "no option 'maxreg' for sm_90; it has: ", { options = { maxreg = 32 } })
  end)

  it("finds a kernel under an autotuner", function()
    local source = '@triton.autotune([triton.Config({"BLOCK": 8})], key=["n"])\n' .. ADD
    assert.equal(build().digest, build({ source = source }).digest)
  end)

  it("refuses a kernel that needs more shared memory than there is", function()
    local source = [[
@triton.jit
def add(x, n, BLOCK: tl.constexpr):
    rows = tl.make_tensor_descriptor(x, [n, 256], [256, 1], [BLOCK, 256])
    rows.store([0, 0], tl.zeros([BLOCK, 256], tl.float32))
]]
    local changes = { source = source, constants = { BLOCK = 256 }, num_warps = 32 }
    assert.matches(
      "add needs %d+",
      refused("compile", "bytes of shared memory, and sm_90 has 232448", changes)
    )
  end)

  it("fails only the job that crashes or hangs", function()
    build()
    local failure = box.failure(kiln.wait, {
      crash = kiln.submit("triton", request { source = "import os\nos.abort()" }),
      hang = kiln.submit("triton", request { source = "while True: pass", timeout = 1 }),
      fine = kiln.submit("triton", request { constants = { BLOCK = 16 } }),
    })
    assert.same({ "system", "timeout" }, { failure.errors.crash.kind, failure.errors.hang.kind })
    assert.equal("compiled", failure.results.fine.outcome)
  end)

  it("starts no process to load what is cached", function()
    local script = [[
      local artifact = kiln.build("triton", { source = arg[1], kernel = "add", arch = "sm_90",
        signature = { x = "*fp32", n = "i32" }, constants = { BLOCK = 512 } })
      print(artifact.outcome, artifact:load().name)]]
    build()
    local wrapper = { "strace", "-o", box:path "trace", "-e", "trace=%process" }
    assert.equal("cached\tadd", box:run(script, { wrapper = wrapper, arguments = { ADD } }))
    assert.matches("^execve[^\n]*\nexit_group", disk.read(box:path "trace"))
  end)

  it("passes `kiln plugin check`", function()
    local check = box:kiln("plugin", "check", "triton")
    assert.equal(0, check.status, check.stdout)
    assert.not_matches("differ", check.stdout)
  end)
end)
