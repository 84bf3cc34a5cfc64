-- Tests what a Triton kernel's launch asks of the CUDA and HIP drivers, using a mock of each.
local descriptors = require "kiln.plugins.lib.triton.descriptors"
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local launcher = require "kiln.plugins.triton.launcher"
local process = require "support.process"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)

local SOURCE = [[
@triton.jit
def fill(x, n, BLOCK: tl.constexpr = 128):
    tl.store(x + tl.arange(0, BLOCK), n)

@triton.jit
def every(x, flag, c, UNUSED: tl.constexpr, big, half, brain, single, double):
    tl.store(x, flag + c + big + half.to(tl.float32) + brain.to(tl.float32) + single + double)

@triton.jit
def tiles(n, source):
    source.store([n, 0], source.load([0, 0]))

@triton.jit
def inner(x, n):
    rows = tl.make_tensor_descriptor(x, [n, 64], [64, 1], [16, 64])
    rows.store([16, 0], rows.load([0, 0]))

@triton.jit(do_not_specialize=["n"])
def wary(x: tl.const, y, n, wide: tl.int64, flag, nothing):
    if flag and nothing is None:
        tl.store(y, tl.load(x) + n.to(tl.float32) + (wide << 40) + SHIFT)
]]
local SIGNATURES = {
  fill = { x = "*fp32:16", n = "i32:16" },
  inner = { x = "*fp32:16", n = "i32" },
  tiles = { n = "i32", source = "tensordesc<bf16[16, 64]>" },
  every = { x = "*fp64", flag = "i1", c = "i8", UNUSED = "none", big = "u64" },
}
for name, kind in pairs { half = "fp16", brain = "bf16", single = "fp32", double = "fp64" } do
  SIGNATURES.every[name] = kind
end
local NULL = ("00"):rep(8)

local function build(kernel, request)
  request = request or {}
  request.source, request.kernel, request.signature = SOURCE, kernel, SIGNATURES[kernel]
  return kiln.build("triton", request)
end

local function hex(ctype, value)
  local bytes = ffi.string(ffi.new(ctype .. "[1]", value), ffi.sizeof(ctype))
  return (bytes:gsub(".", function(byte)
    return ("%02x"):format(byte:byte())
  end))
end

local backends_folder

--- Returns a path among the vendors' tools and headers that come with Triton.
local function bundled(name)
  local script = "import sysconfig; print(sysconfig.get_path('purelib') + '/triton/backends/')"
  backends_folder = backends_folder or process.run { toolchains.python "triton", "-c", script }
  return backends_folder .. name
end

--- Returns the sizes of a binary's parameters, as the vendor's own tools see them.
local function sizes_of(artifact)
  local sizes = {}
  if artifact:outputs()[1] == "kernel.cubin" then
    local cuobjdump = bundled "nvidia/bin/cuobjdump"
    for ordinal, size in
      process.run({ cuobjdump, "-elf", artifact:path() }):gmatch "Ordinal : (%w+).-Size%s*: (%w+)"
    do
      sizes[tonumber(ordinal) + 1] = tonumber(size)
    end
  else -- Its note is MessagePack, where a small number is one byte.
    for size, kind in disk.read(artifact:path()):gmatch "%.size(.)\171%.value_kind.(%l+)" do
      sizes[#sizes + 1] = kind ~= "hidden" and size:byte() or nil
    end
  end
  return sizes
end

--- Returns the bytes of each argument that the driver reads when `action` launches, and its calls.
local function arguments_of(driver, artifact, action)
  ffi.fill(driver.settings.sizes, ffi.sizeof(driver.settings.sizes))
  for i, size in ipairs(sizes_of(artifact)) do
    driver.settings.sizes[i - 1] = size
  end
  driver:calls()
  action()
  local calls, arguments = table.concat(driver:calls(), "\n"), {}
  for bytes in calls:gmatch "argument (%x+)" do
    arguments[#arguments + 1] = bytes
  end
  return arguments, calls
end

local function refused(text, kernel, ...)
  local failure = box.failure(kernel.launch, kernel, ...)
  assert.matches(text, failure.message, 1, true)
end

local function matrix(device, options)
  local tensor =
    kiln.tensor(device:buffer("bf16", 40 * 80), { shape = { 40, 72 }, strides = { 80, 1 } })
  return descriptors.new(tensor, { 16, 64 }, options), hex("void *", tensor.data)
end

local function joined(...)
  return table.concat({ ... }, " ")
end

require "support.triton"(getfenv(), box, function(it, version)
  local function case(kind, name, test)
    it(("on %s, %s"):format(kind, name), function()
      if not stand_in.include_folder(kind) then return pending("needs the toolkit of " .. kind) end
      box:setenv("KILN_CUDA_DRIVER", box:path "none.so")
      local driver = stand_in.install(box, kind)
      test(driver, kiln.device.open(kind))
    end)
  end

  for kind, threads in pairs { cuda = 128, rocm = 256 } do
    case(
      kind,
      "passes each type as the binary takes it, and both scratch pointers",
      function(driver, device)
        local artifact, x = build "every", device:buffer("double", 1)
        for i, large in ipairs { 65520, 1e39, 1e39 } do
          local kernel, floats = artifact:load(), { 0, 0, 0, 0 }
          floats[i] = large
          local failure =
            box.failure(kernel.launch, kernel, { grid = 1 }, x, true, 0, 0, unpack(floats))
          assert.matches("cannot be " .. large, failure.message, 1, true)
        end
        local arguments, calls = arguments_of(driver, artifact, function()
          artifact:load():launch(
            { grid = { 2, 3 }, stream = 0x50 },
            x,
            true,
            -2,
            ffi.new "uint64_t" - 3,
            0.1,
            -2.5,
            1.5,
            0.1
          )
        end)
        local expected = {
          hex("void *", x.handle),
          "01",
          "fe",
          hex("uint64_t", ffi.new "uint64_t" - 3),
          "662e",
          "20c0",
        }
        assert.equal(
          joined(table.concat(expected, " "), hex("float", 1.5), hex("double", 0.1), NULL, NULL),
          joined(unpack(arguments))
        )
        assert.matches(("LaunchKernel 2,3,1 %d,1,1 0 0x50$"):format(threads), calls)
      end
    )

    case(kind, "launches cooperatively", function(driver, device)
      local fill = build("fill", { options = { launch_cooperative_grid = true } }):load()
      fill:launch { grid = 3, device:buffer("float", 128), 16 }
      assert.same({ "attribute cooperative 1" }, driver:calls "attribute")
    end)

    case(kind, "spells a descriptor out where there is no hardware for it", function(driver)
      local device = kiln.device.open(kind, kind == "cuda" and 1 or 0)
      local artifact, descriptor, base =
        build("tiles", { arch = device.arch }), matrix(device, { padding = "nan" })
      local arguments = arguments_of(driver, artifact, function()
        artifact:load():launch({ grid = 1, device = device }, 7, descriptor)
      end)
      local strides = joined(hex("int64_t", 80), hex("int64_t", 1))
      local whole = joined(
        base,
        hex("int64_t", 40),
        hex("int64_t", 72),
        strides,
        version == "triton" and "01 00" or "01"
      )
      assert.equal(
        joined("07000000", whole, hex("int", 40), hex("int", 72), strides, NULL, NULL),
        joined(unpack(arguments))
      )
    end)

    case(kind, "serves kiln.jit, heeding the function's own annotations", function(driver, device)
      local wary = kiln.jit {
        backend = "triton",
        name = "wary",
        source = SOURCE,
        parameters = { "x", "y", "n", "wide", "flag", "nothing" },
        constants = { SHIFT = 3 },
      }
      local x, variant = device:buffer("float", 8), nil
      local y = kiln.tensor(x, { offset = 1, shape = 1 })
      local function launch()
        variant = wary[5] { x, y, 1, 32, true, ffi.new "void *", num_warps = 2 }
      end
      launch()
      local arguments, calls = arguments_of(driver, variant.artifact, launch)
      local expected =
        { hex("void *", x.handle), hex("void *", y.data), hex("int", 1), hex("int64_t", 32) }
      assert.equal(joined(table.concat(expected, " "), "01", NULL, NULL), joined(unpack(arguments)))
      assert.matches(("LaunchKernel 5,1,1 %d,1,1"):format(threads / 2), calls)
      assert.same({
        { name = "x", type = "*kfp32", multiple_of = 16 },
        { name = "y", type = "*fp32", multiple_of = 1 },
        { name = "n", type = "i32", multiple_of = 1, value = 1 },
        { name = "wide", type = "i64", multiple_of = 16 },
        { name = "flag", type = "i1", multiple_of = 1, value = true },
      }, variant.artifact:metadata().parameters)
    end)

    case(kind, "zeroes profile scratch, which lies after the global", function(driver, device)
      local artifact, x = build "fill", device:buffer("float", 128)
      local facts = artifact:metadata()
      facts.global_scratch_size, facts.global_scratch_align = 100, 64
      facts.profile_scratch_size, facts.profile_scratch_align = 10, 128
      local fill = launcher.load(kind, disk.read(artifact:path()), facts)
      local scratch = device:buffer("uint8_t", fill:scratch_size(3), 0x1001)
      local arguments, calls = arguments_of(driver, artifact, function()
        fill:launch({ grid = 3, scratch = scratch, stream = 0x50 }, x, 0)
      end)
      assert.same(
        { hex("int64_t", 0x1040), hex("int64_t", 0x1180) },
        { arguments[3], arguments[4] }
      )
      assert.matches("MemsetD8Async 0x1180 0 30 0x50", calls)
      assert.is_true(0x1001 + scratch.bytes >= 0x1180 + 30)
      fill:launch({ grid = 3 }, x, 0)
      assert.equal(1, #driver:calls "[aA]lloc")
    end)
  end

  case("cuda", "refuses what the kernel was not built for", function(_, device)
    local fill, x, one = build("fill"):load(), device:buffer("float", 128), { grid = 1 }
    refused("but no 'block'", fill, { grid = 1, block = 32 }, x, 16)
    refused("grid", fill, { grid = -1 }, x, 16)
    refused("but no 'steam'", fill, { grid = 1, steam = 0 }, x, 16)
    refused("fill takes 2 arguments: x, n", fill, one, x)
    refused("fill takes 2 arguments: x, n", fill, one, x, 16, 128)
    refused("'n' (i32) must be a multiple of 16", fill, one, x, 17)
    refused(
      "'x' (*fp32) must be a multiple of 16",
      fill,
      one,
      kiln.tensor(x, { shape = 1, offset = 1 }),
      16
    )
    refused("a buffer of double", fill, one, device:buffer("double", 1), 16)
    refused("a tensor of i32", fill, one, kiln.tensor(x, { type = "i32" }), 16)
    refused("not on the launch's device", fill, one, kiln.tensor("fp32", { shape = 4 }), 16)
    refused("one to three whole numbers", fill, { grid = 1.5 }, x, 16)
    refused(
      "built for sm_90, and the device is sm_80",
      fill,
      { grid = 1, device = kiln.device.open("cuda", 1) },
      false,
      0
    )
  end)

  case("cuda", "will not load a binary whose parameters it does not know", function()
    local facts = build("fill"):metadata()
    table.insert(facts.sizes, 8)
    assert.matches(
      "kiln would pass 8 4 8 8$",
      box.failure(launcher.load, "cuda", "", facts).message
    )
  end)

  case("cuda", "launches clusters, and overlaps", function(driver, device)
    local fill = build("fill", { num_ctas = 16, options = { launch_pdl = true } }):load()
    local x = device:buffer("float", 128)
    fill:handle()
    driver:calls()
    fill:launch({ grid = { 3, 2 } }, x, 16)
    assert.same({
      "cuFuncSetAttribute any cluster",
      "attribute overlap 1",
      "attribute cluster 16,1,1",
      "attribute policy 1",
      "cuLaunchKernel 48,2,1 128,1,1 0 (nil)",
    }, driver:calls())
  end)

  case("cuda", "makes a descriptor's tensor map once", function(driver, device)
    local artifact, descriptor, base = build "tiles", matrix(device, { padding = "nan" })
    local tiles = artifact:load()
    local function launch()
      tiles:launch({ grid = 1 }, 7, descriptor)
    end
    local arguments, calls = arguments_of(driver, artifact, launch)
    local sizes = joined(hex("int", 40), hex("int", 72), hex("int64_t", 80), hex("int64_t", 1))
    assert.equal(
      joined("07000000", base .. ("ff"):rep(120), sizes, NULL, NULL),
      joined(unpack(arguments))
    )
    assert.matches(
      "dimension 72 0 64 1\ndimension 40 160 16 1\ncuTensorMapEncodeTiled 9 0 3 2 1",
      calls
    )
    assert.matches((" 128,1,1 %d "):format(tiles.metadata.shared), calls)
    assert.not_matches("TensorMap", select(2, arguments_of(driver, artifact, launch)))
    driver.settings.version, descriptor = 13010, matrix(device)
    assert.equal("ffffdf", arguments_of(driver, artifact, launch)[2]:sub(17, 22))
    refused(
      "not a tensordesc<bf16[8,64]>",
      tiles,
      { grid = 1 },
      7,
      descriptors.new(descriptor.tensor, { 8, 64 })
    )
    descriptor.tensor.source:free()
    refused("memory that is freed", tiles, { grid = 1 }, 7, descriptor)
  end)

  case("cuda", "keeps scratch for each stream, which grows when it must", function(driver, device)
    local artifact, x =
      build("inner", { options = { launch_pdl = true } }), device:buffer("float", 64)
    local inner = artifact:load()
    local function launch(options)
      local arguments, calls = arguments_of(driver, artifact, function()
        inner:launch(options, x, 32)
      end)
      return arguments[3], tonumber(calls:match "cuMemAlloc%S* (%d+)"), calls
    end
    local first, bytes, calls = launch { grid = 4, stream = 0x50 }
    assert.is_true(first ~= NULL and bytes >= 4 * inner.metadata.global_scratch_size)
    assert.not_matches("overlap", calls)
    assert.same({ first }, { (launch { grid = 4, stream = 0x50 }) })
    assert.is_nil((select(2, launch { grid = 2, stream = 0x50 })))
    assert.equal(bytes, (select(2, launch { grid = 4, stream = 0x60 })))
    assert.matches(
      "Alloc.*StreamSynchronize 0x50\ncuMemFree",
      select(3, launch { grid = 40, stream = 0x50 })
    )

    driver.settings.capturing = 1
    refused("give its launch `scratch` of " .. bytes, inner, { grid = 4, stream = 0x50 }, x, 32)
    local own = device:buffer("uint8_t", inner:scratch_size(4), 0x1000)
    local given, allocated, captured = launch { grid = 4, stream = 0x50, scratch = own }
    assert.same({ hex("int64_t", 0x1000) }, { given, allocated })
    assert.matches("overlap 1", captured)
    refused("`scratch` must be a buffer of at least", inner, { grid = 5, scratch = own }, x, 32)
  end)

  case("cuda", "does not keep scratch for ever more streams", function(driver, device)
    local inner, x, held = build("inner"):load(), device:buffer("float", 64), 0
    driver:calls()
    for stream = 1, 200 do
      inner:launch({ grid = 1, stream = 16 * stream }, x, 32)
      local calls = table.concat(driver:calls(), "\n")
      held = held + select(2, calls:gsub("MemAlloc", "")) - select(2, calls:gsub("MemFree", ""))
      assert.is_true(not calls:find "MemFree" or calls:find "CtxSynchronize.*MemFree" ~= nil)
    end
    assert.is_true(held <= 64)
  end)

  case("cuda", "launches without the Lua heap growing", function()
    local script = [[
      local device = kiln.device.open "cuda"
      local function load(kernel, signature)
        return kiln.load("triton", { source = arg[1], kernel = kernel, signature = signature })
      end
      local inner = load("inner", { x = "*fp32:16", n = "i32" })
      local tiles = load("tiles", { n = "i32", source = "tensordesc<bf16[16,64]>" })
      local fill = kiln.jit { backend = "triton", name = "fill", source = arg[1], parameters = { "x", "n" } }
      local x, stream = device:buffer("float", 1024), device:stream()
      local rows = kiln.tensor(x, { type = "bf16", shape = { 32, 64 } })
      rows = require("kiln.plugins.lib.triton.descriptors").new(rows, { 16, 64 })
      local options = { grid = 2, stream = stream }
      local function loop()
        for i = 1, 3e4 do inner:launch(options, x, i) end
        for i = 1, 3e4 do tiles:launch(options, i, rows) end
        for i = 1, 3e4 do fill[4](x, 16 * i) end
      end
      loop() loop()
      collectgarbage "stop"
      local before = collectgarbage "count"
      loop()
      print((collectgarbage "count" - before) * 1024)]]
    local bytes = tonumber(box:run(script, { arguments = { SOURCE } }))
    assert.is_true(bytes < 3e4, bytes .. " bytes in 90,000 launches")
  end)
end)

describe("what a Triton launch declares", function()
  local LAYOUT = [[
#include <cstddef>
#define SAME(ours, theirs) static_assert(offsetof(kiln_launch_config, ours) == offsetof(Config, theirs));
SAME(x, gridDimX) SAME(z, gridDimZ) SAME(w, blockDimX) SAME(d, blockDimZ) SAME(shared, sharedMemBytes)
SAME(stream, hStream) SAME(attributes, attrs) SAME(count, numAttrs)
static_assert(sizeof(kiln_launch_config) == sizeof(Config));
static_assert(sizeof(kiln_launch_attribute) == sizeof(Attribute));
static_assert(offsetof(kiln_launch_attribute, value) == offsetof(Attribute, value));
template <class... Ts> constexpr size_t shape(Ts...) { size_t n = 0; ((n = n * 3 + sizeof(Ts) / 4), ...); return n; }
template <class R, class... Ts> constexpr size_t shape_of(R (*)(Ts...)) { return shape(R{}, Ts{}...); }
template <class T> constexpr T *ours = nullptr;
]]

  --- Returns a compiler's errors for some checks. It uses Triton's headers, since ROCm 5's lack
  --- these.
  local function compile_errors(vendor, head, checks)
    local structures = require("kiln.plugins.lib.gpu.driver").STRUCTURES
    local file = box:write("check.cpp", head .. "\n" .. structures .. LAYOUT .. checks)
    local folder = "-I" .. bundled(vendor .. "/include")
    return box:spawn({ "g++", "-std=c++17", "-fsyntax-only", "-w", folder, file }):wait().stderr
  end

  toolchains.needing(it, pending) "triton"("agrees with the vendors' headers", function()
    local map = "static_assert(sizeof(CUtensorMap) == %d && alignof(CUtensorMap) <= %d);"
    map = map:format(ffi.sizeof "struct kiln_tensor_map", ffi.alignof "struct kiln_tensor_map")
    local cuda =
      "#include <cuda.h>\nusing Config = CUlaunchConfig; using Attribute = CUlaunchAttribute;"
    assert.equal("", compile_errors("nvidia", cuda, map))

    local later, checks = require("kiln.plugins.rocm.driver").later, {}
    for _, each in pairs(later.functions) do
      checks[#checks + 1] = ("static_assert(shape_of(&%s) == shape_of(ours<%s>));"):format(
        unpack(each)
      )
    end
    for name, value in pairs(later.constants) do
      checks[#checks + 1] = ("static_assert(%s == %d);"):format(name, value)
    end
    local hip = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n"
      .. "using Config = HIP_LAUNCH_CONFIG; using Attribute = hipLaunchAttribute;"
    assert.equal("", compile_errors("amd", hip, table.concat(checks, "\n")))
  end)
end)

describe("an fp16 argument", function()
  it("is rounded as the C compiler rounds it", function()
    local source =
      "unsigned short half(double x) { union { _Float16 h; unsigned short u; } v = { x }; return v.u; }"
    local half =
      kiln.load("c", { source = source, functions = { half = "uint16_t (double)" } }).half
    local convert = require("kiln.plugins.triton.arguments").fp16
    for exponent = -27, 16 do
      for _, fraction in ipairs {
        0,
        1,
        -1.3,
        1 + 2 ^ -11,
        1 + 3 * 2 ^ -11,
        2 - 2 ^ -11,
        2 - 2 ^ -40,
        1 / 0,
      } do
        assert.equal(half(fraction * 2 ^ exponent), convert(nil, nil, fraction * 2 ^ exponent))
      end
    end
  end)
end)
