-- Tests kernel:tune, kiln.multi and kiln.nearest.
local ffi = require "ffi"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local toolchains = require "support.toolchains"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)

local function floats(count, ...)
  return ffi.new("float[?]", count, ...)
end

local function adder(backend)
  return kiln.jit {
    backend = backend,
    name = "add_one",
    parameters = { "x", "n", { "BLOCK", constant = true } },
    source = "for (long i = program_id(0) * BLOCK; i < n && i < (program_id(0) + 1) * BLOCK; i++) x[i] += 1;",
  }
end

local function blocks(a)
  return math.ceil(a.n / a.BLOCK)
end

describe("a tuned kernel", function()
  it("adds one in place exactly once", function()
    local tuned = adder("cpp"):tune { space = { BLOCK = { 8, 16, 32, 64 } }, key = { "n" } }
    for _, element in ipairs { "float", "int" } do
      local x = ffi.new(element .. "[100]")
      tuned[blocks](x, 100)
      assert.same({ 1, 1 }, { x[0], x[99] })
    end
    assert.same({ 4, 4 }, { tuned:results()[1].trials, tuned:results()[2].trials })
  end)

  needing "opencl"("adds one to a device's buffer exactly once", function()
    local tuned = adder("opencl"):tune { space = { BLOCK = { 8, 16 } } }
    local x = kiln.device.open("opencl"):buffer("int", { 5, 6, 7 })
    tuned[blocks](x, 3)
    assert.equal(8, x:read()[2])
  end)

  needing "triton"("may be Triton's, and choose its options", function()
    box:setenv("KILN_PYTHON", toolchains.python "triton")
    local kernel = kiln.jit {
      backend = "triton",
      name = "add_one",
      interpret = true,
      parameters = { "x", "n", { "BLOCK", constant = true } },
      source = [[
import triton
import triton.language as tl
@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)
]],
    }
    local tuned, x = kernel:tune { space = { BLOCK = { 3, 16 }, num_warps = { 2 } } }, floats(20, 0)
    tuned[blocks](x, 20)
    assert.same(
      { 1, { BLOCK = 16, num_warps = 2 } },
      { x[19], tuned:results()[1].winner.parameters }
    )
  end)

  it("chooses once for each key, and another process recalls that for other arguments", function()
    local script = [[
      local tuned = require("support.tuning").kernel():tune { space = { NAP = { 20, 0 } }, key = { "n" } }
      for _, n in ipairs { 8, 8, 16 } do
        local x, y = kiln.tensor("fp32", { shape = n + arg[1] }), kiln.tensor("fp32", { shape = n })
        x:pointer()[7] = 3
        assert(tuned[1 + arg[1] ] { x, y, n = n }.parameters[4].value == 0 and y:pointer()[7] == 6)
      end
      for _, result in ipairs(tuned:results()) do io.write(result.outcome, " ") end]]
    assert.equal("tuned tuned ", box:run(script, { arguments = { 0 } }))
    assert.equal("recalled recalled ", box:run(script, { arguments = { 1 } }))
    assert.equal("x=*fp32 y=*fp32 n=16 HOW=0", kiln.winners.list()[1].problem)
  end)

  it("is not fooled by zeros, nor by an output that is right already", function()
    local tuned = tuning.kernel():tune { space = { HOW = { 5, 0 } }, reference = tuning.reference }
    tuned[1](floats(8, 0), floats(8, 0), 8)
    assert.equal("wrong", tuned:results()[1].rows[2].status)
  end)

  it("can be tried on the caller's own numbers, at a bare pointer", function()
    local x = floats(8, 5)
    local tuned = tuning.kernel():tune {
      space = { NAP = { 0 } },
      arguments = { x = { shape = "n", fill = "given" } },
      reference = function(a)
        assert(a.x:pointer()[7] == 5)
        tuning.reference(a)
      end,
    }
    tuned[1](ffi.cast("float *", x), floats(8), 8)
    assert.equal(1, #tuned:results())
    local careless = tuning.kernel():tune { space = { NAP = { 0 } } }
    assert.matches(
      "size of 'x' is not known",
      box.failure(careless[1], ffi.cast("float *", x), x, 8).message
    )
  end)

  it("recovers from a mistaken call, and learns nothing from an idle one", function()
    local spec, x = { space = { BLOCK = { 4, 8 } }, arguments = { x = { fill = 0 } } }, floats(8, 0)
    function spec.reference(a)
      for i = 0, a.n - 1 do
        a.x:pointer()[i] = 1
      end
    end
    local tuned = adder("c"):tune(spec)
    assert.equal("tune", box.failure(tuned[0], x, 8).kind)
    tuned[blocks](x, 8)
    assert.equal(1, x[7])
    kiln.winners.clear()
    adder("c"):tune({ space = spec.space })[blocks](x, 0)
    assert.same({}, kiln.winners.list())
    assert.matches("changes none of its arguments", box.warnings[1])
  end)

  it("makes no garbage once it has chosen", function()
    assert.equal(
      "true",
      box:run [[
      local tuned = require("support.tuning").kernel():tune { space = { NAP = { 0 } }, key = { "n" } }
      local x, y = kiln.tensor("fp32", { shape = 4 }), kiln.tensor("fp32", { shape = 4 })
      local function loop() for _ = 1, 1e5 do tuned[1](x, y, 4) end end
      loop()
      collectgarbage "stop"
      local before = collectgarbage "count"
      loop()
      print(collectgarbage "count" - before < 50)]]
    )
  end)

  it("names mistakes", function()
    local kernel = adder "c"
    assert.matches(
      "did you mean 'BLOCK'",
      box.failure(kernel.tune, kernel, { space = { BLOK = { 1 } } }).message
    )
    assert.matches("needs a 'space'", box.failure(kernel.tune, kernel, {}).message)
    local tuned = kernel:tune { space = { BLOCK = { 8 } } }
    tuned[1](floats(8, 0), 8)
    assert.matches("chooses 'BLOCK' itself", box.failure(tuned[1], floats(8, 0), 8, 4).message)
    assert.matches("'n' is missing", box.failure(tuned[1], floats(8, 0)).message)
  end)
end)

describe("a multi-kernel", function()
  local function multi(fields)
    local spec = tuning.spec({ NAP = { 20, 0 } }, fields)
    spec.arguments = nil
    return kiln.multi(spec)
  end

  it("picks on its first call, and is then that kernel", function()
    local double, y = multi(), floats(9, 0)
    double { x = floats(8, 3), y = y, n = 8 }
    assert.same({ 6, 0, "double NAP=0" }, { y[7], y[8], double.result.winner.name })
    local first = double.result
    double { x = floats(9, 4), y = y, n = 9 }
    assert.same({ 8, true }, { y[8], first == double.result })
  end)

  it("can be told which to take", function()
    local double = multi { winner = "double NAP=20" }
    double { x = floats(8, 3), y = floats(8), n = 8 }
    assert.same({ "pinned", 0 }, { double.result.outcome, double.result.trials })
  end)

  it("keeps a template's named sizes open", function()
    local copy = kiln.template {
      name = "copy",
      grid = function(p)
        return p.n
      end,
      source = '$(signature("x[n]", "y[n]"))\n$(store("y", { program(0) }, load("x", { program(0) })))',
    }
    local call = kiln.multi {
      name = "copying",
      arguments = { x = { shape = "n" }, y = { shape = "n" } },
      candidates = { { template = copy, backend = "c" } },
    }
    for _, count in ipairs { 4, 9 } do
      local y = floats(count, 0)
      call { x = floats(count, 7), y = y }
      assert.equal(7, y[count - 1])
    end
  end)
end)

describe("kiln.nearest", function()
  local function choice(name, sizes)
    return {
      sizes = sizes,
      call = function()
        return name
      end,
    }
  end

  it("goes by the logarithms of sizes, takes the first of equals, and the unhinted last", function()
    local pick = kiln.nearest {
      choice "any",
      choice("small", { x = { 4, 4 } }),
      choice("wide", { x = { 4, 64 } }),
      choice("empty", { x = { 0, 4 } }),
    }
    for expected, shapes in pairs {
      small = { { 4, 15 }, { 4, 16 }, { 2, 4 } },
      wide = { { 4, 17 }, { 300, 300 } },
      empty = { { 1, 4 }, { 0, 0 } },
      any = { { 4 } },
    } do
      for _, shape in ipairs(shapes) do
        assert.equal(expected, pick { x = kiln.tensor("u8", { shape = shape }) })
      end
    end
    assert.matches("'x' must be a size, or a tensor", box.failure(pick, {}).message)
  end)

  it("takes the results of kiln.tune", function()
    local results = {}
    for i, n in ipairs { 4, 1024 } do
      local spec = tuning.spec {}
      spec.arguments.n = n
      results[i] = kiln.tune(spec)
    end
    local pick, y = kiln.nearest(results), floats(500, 0)
    assert.equal(1, pick:choose { x = floats(500), y = y, n = 8 })
    assert.equal(2, pick:choose { x = floats(500), y = y })
    pick { x = floats(500, 2), y = y }
    assert.equal(4, y[499])
  end)
end)
