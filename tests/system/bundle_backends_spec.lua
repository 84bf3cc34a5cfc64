-- Tests serving each backend, and each layer above, from a bundle with no toolchain and no disk.
local bundles = require "support.bundles"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"
local needing = toolchains.needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

local function round_trip(...)
  return bundles.round_trip(box, ...)
end

it("serves C++ that links other artifacts, as objects and as libraries", function()
  local script = [[
    local object = kiln.submit("c", { source = "int two(void) { return 2; }", output = "object" })
    local library = kiln.build("c", { source = "int ten(void) { return 10; }" })
    print(kiln.load("cpp", {
      source = 'extern "C" { int two(), ten(); int f() { return two() + ten(); } }',
      objects = { object }, libs = { library }, functions = { f = "int (void)" },
    }).f())]]
  assert.equal("12", bundles.record(box, script):output())
  assert(os.rename(box.cache, box:path "gone"))
  assert.equal("12", bundles.serve(box, script):output())
end)

it("serves a program that links an artifact, and calls names that end as its path does", function()
  local script = [[
    local library = kiln.build("c", { source = "int so(void) { return 10; }" })
    local program = kiln.build("c", { source = "int so(void); int main(void) { return so(); }",
      libs = { library }, output = "executable" })
    print(os.execute(program:path()) / 256)]]
  assert.equal("10", bundles.record(box, script):output())
  assert(os.rename(box.cache, box:path "gone"))
  assert.equal("10", bundles.serve(box, script):output())
end)

it("changes only a needed library's name in a linked file, however that is damaged", function()
  local core, kiln = require "kiln.base.core", require "kiln"
  local library = kiln.build("c", { source = "int ten(void) { return 10; }" })
  local path = library:path()
  local source = ('int ten(void); const char *text = "%s"; int f(void) { return ten(); }'):format(
    path
  )
  local linked = kiln.build("c", { source = source, libs = { library } }):read()
  local relinked = assert(core.replace_needed(linked, path, "/short"))
  assert.equal(#linked, #relinked)
  assert.truthy(relinked:find("\0/short\0", 1, true))
  assert.truthy(relinked:find(path .. "\0", 1, true))
  assert.is_nil(core.replace_needed(relinked, path, "/short"))
  assert.is_nil(core.replace_needed(linked, path, path .. "-longer"))
  assert.is_nil(core.replace_needed(path .. "\0", path, "/short"))
  for at = 1, #linked, 3 do
    local damaged = linked:sub(1, at - 1) .. "\255" .. linked:sub(at + 1)
    assert.equal(#linked, #(core.replace_needed(damaged, path, "/short") or damaged))
    assert.is_nil(core.replace_needed(linked:sub(1, math.min(at, 2000)), path, "/short"))
  end
end)

it("serves Lua modules with any values, programs, and commands with folders", function()
  local script = [[
    print(kiln.load("lua", { source = "return twice(4)", values = { twice = function(x) return 2 * x end } }))
    local program = kiln.build("c", { source = "int main(void) { return 3; }", output = "executable" })
    print(os.execute(program:path()) / 256)
    local made = kiln.build("command", {
      files = { program = program:file() }, outputs = { "out" },
      steps = { { "mkdir", "-p", "out/empty" }, { "echo", "word", stdout = "out/text" } },
    })
    made:save "saved"
    print(kiln.files.read "saved/out/text", kiln.files.kind "saved/out/empty")]]
  assert.equal("8\n3\nword\n\tfolder", round_trip(script))
  local read = script .. ' print(kiln.files.read(made:path() .. "/text"))'
  assert.matches(
    "word\n$",
    bundles.serve(box, read, { KILN_CACHE_DIR = box:path "spare" }):output()
  )
end)

it("serves outside backends, with a plan of their own or another's", function()
  local script = [[
    kiln.backend { name = "own", options = { source = { type = "string" } },
      plan = function(request)
        request.symbol = "f"
        return { files = { ["k.c"] = request.source }, steps = { { "gcc", "-shared", "k.c", "-o", "k.so" } },
          outputs = { "k.so" } }
      end,
      key = function() return os.getenv "BOARD" end,
      load = function(artifact, request) return kiln.library(artifact:path(), { [request.symbol] = "int (void)" }) end }
    kiln.backend { name = "formula", options = { text = { type = "string" } },
      plan = function(request)
        return kiln.submit("c", { source = "int f(void) { return " .. request.text .. "; }",
          functions = { f = "int (void)" } })
      end }
    local own = kiln.load("own", { source = "int f(void) { return 4; }" })
    print(own.f(), kiln.load("formula", { text = "2 + 3" }).f())]]
  assert.equal("4\t5", round_trip(script))
  assert.matches("it is for the key", bundles.serve(box, script, { BOARD = "other" }).stderr)
end)

it("serves kiln.jit and kiln.template", function()
  for _, machine in ipairs { "build", "live" } do
    box:write(machine .. "/body.c", "/* may include */ x[0] *= BY;")
  end
  assert.equal(
    "6\t7",
    round_trip [==[
    local scale = kiln.jit { backend = "c", name = "scale", file = "body.c",
      parameters = { "x", { "BY", constant = true } } }
    local a, b = kiln.tensor("fp32", { shape = { 1 } }), kiln.tensor("fp32", { shape = { 1 } })
    local x, y = a:pointer(), b:pointer()
    x[0] = 1
    scale[1](x, 2)
    scale[1](x, 3)
    local template = kiln.template { name = "next", grid = function() return 1 end, source = [[
      $(signature("A[N]", "B[N]"))
      for (long i = 0; i < N; i++) $(store("B", { "i" }, load("A", { "i" }) .. " + 1"))]] }
    template:instantiate { backend = "c", arguments = { A = a, B = b } } { A = a, B = b }
    print(x[0], y[0])]==]
  )
end)

it(
  "serves memos by their guards, with the artifacts and the cached failures behind them",
  function()
    local script = [[
    local artifact, report = kiln.memo("m", { n = tonumber(os.getenv "SIZE" or 16) }, function()
      assert(not kiln.submit("c", { source = "broken" }):try())
      return kiln.build("c", { source = "int f(void) { return 6; }",
        functions = { f = "int (void)" } }), { n = { multiple_of = 16 } }
    end)
    print(report.outcome, artifact:load().f())]]
    assert.equal("miss\t6", bundles.record(box, script):output())
    assert.equal("hit\t6", bundles.record(box, script):output())
    assert.equal("hit\t6", bundles.serve(box, script, { SIZE = 32 }):output())
    assert.matches("guard on n does not hold", bundles.serve(box, script, { SIZE = 3 }).stderr)
  end
)

it("serves winners: once validated, and with compile = never to another machine too", function()
  local script = [[
    local result = require("support.tuning").run { NAP = { 20, 0 }, HOW = { 0, 1 } }
    local x, y = kiln.tensor("fp32", { shape = { 64 } }), kiln.tensor("fp32", { shape = { 64 } })
    x:pointer()[63] = 2
    result { n = 64, x = x, y = y }
    print(result.outcome, result.winner.parameters.NAP, y:pointer()[63])]]
  assert.equal("tuned\t0\t4", bundles.record(box, script):output())
  assert.equal("recalled\t0\t4", bundles.serve(box, script, { KILN_COMPILE = "auto" }):output())
  assert.equal("recalled\t0\t4", bundles.record(box, script):output())
  assert.equal("recalled\t0\t4", bundles.serve(box, script):output())
  assert.equal("recalled\t0\t4", bundles.serve(box, "kiln.cpu.model = 'newer' " .. script):output())
end)

for kind, second in pairs { cuda = "sm_80", rocm = "gfx908" } do
  needing(kind)(("serves %s to the device that it was built for"):format(kind), function()
    stand_in.install(box, kind)
    local script = ([[
      local kind = "%s"
      local kernels = kiln.load(kind, { source = 'extern "C" __global__ void k(float *x) { *x = 1; }',
        functions = { k = "void (float *)" } })
      local x = kiln.device.open(kind):buffer("float", 4)
      kernels.k:launch({ grid = 1, block = 1 }, x)
      kiln.jit { backend = kind, name = "one", parameters = { "x" }, source = "x[0] = 1;" }[1](x)
      print(select(2, ffi.string(ffi.load(kiln.config[kind].driver).gpu_calls()):gsub("Launch", "")))]]):format(
      kind
    )
    assert.equal("2", round_trip('require "support.stand_in" ' .. script))
    local moved = ("kiln.device.current = function() return { arch = '%s' } end "):format(second)
    assert.matches("this machine asks for " .. second, bundles.serve(box, moved .. script).stderr)
    local named = script:gsub("functions =", ("arch = '%s', %%0"):format(second))
    bundles.record(box, 'require "support.stand_in" pcall(function() ' .. named .. " end)"):output()
    local refused = bundles.serve(box, 'require "support.stand_in" ' .. named).stderr
    assert.matches("was built for " .. second .. ", and the device is", refused)
  end)
end

needing "opencl"("serves OpenCL", function()
  local script = [[
    local kernels = kiln.load("opencl", { source = "kernel void k(global float *x) { x[0] *= 3; }",
      functions = { k = "void (float *)" } })
    local x = kiln.device.open("opencl"):buffer("float", { 2 })
    kernels.k:launch({ grid = 1, block = 1 }, x)
    print(x:read()[0])]]
  -- PoCL unpacks a binary into a folder, and would link it anew for each size of block.
  box:setenv("POCL_WORK_GROUP_SPECIALIZATION", 0)
  assert.equal("6", round_trip(script, { POCL_CACHE_DIR = box:path "pocl" }))
end)

needing(toolchains.nvcc and "triton" or "cuda")("serves Triton with no Python", function()
  stand_in.install(box, "cuda")
  box:setenv("KILN_PYTHON", toolchains.python "triton")
  assert.equal(
    "1",
    round_trip [==[
    require "support.stand_in"
    local source = "@triton.jit\ndef fill(x, BLOCK: tl.constexpr, BY: tl.constexpr):\n"
      .. "    tl.store(x + tl.arange(0, BLOCK), BY)\n"
    local kernel = kiln.load("triton", { source = source, kernel = "fill", signature = { x = "*fp32" },
      constants = { BLOCK = 32, BY = ffi.new("double", 2) } })
    kernel:launch({ grid = 1 }, kiln.device.open("cuda"):buffer("float", 32))
    print(select(2, ffi.string(ffi.load(kiln.config.cuda.driver).gpu_calls()):gsub("Launch", "")))]==]
  )
end)

needing "halide"("serves Halide with no Python", function()
  box:setenv("KILN_PYTHON", toolchains.python "halide")
  assert.equal(
    "6",
    round_trip [==[
    local ramp = kiln.load("halide", { source = [[
import halide as hl
@hl.generator()
class Ramp:
    ramp = hl.OutputBuffer(hl.Int(32), 1)
    def generate(g):
        x = hl.Var("x")
        g.ramp[x] = 2 * x
]] })
    local out = ffi.new "int[4]"
    ramp(kiln.tensor(out, { shape = { 4 } }))
    print(out[3])]==]
  )
end)
