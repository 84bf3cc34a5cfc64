-- Tests that kiln.cpu's features are those that compilers see, whatever /proc/cpuinfo lists.
local bundles = require "support.bundles"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

--- Returns the start of a script in which /proc/cpuinfo seems to have this text.
local function described_as(text)
  return ([[
    local files = require "kiln.base.files"
    local read = files.read
    function files.read(path, limit) return path == "/proc/cpuinfo" and %q or read(path, limit) end
  ]]):format(text)
end

local function emulated(model)
  return { "qemu-x86_64", "-cpu", model }
end

local function on_x86(name, body)
  it(name, function()
    if kiln.cpu.arch ~= "x86_64" then return pending "optional: needs x86-64" end
    body()
  end)
end

on_x86("the features include all that each compiler takes native to mean", function()
  for _, compiler in ipairs { "gcc", "clang" } do
    local needs = require("kiln.plugins.lib.cc.features").allowed_by { compiler, "-march=native" }
    assert.is_true(#needs > 0)
    for _, feature in ipairs(needs) do
      assert(kiln.cpu.features[feature], feature)
    end
  end
end)

it("the features include all that Linux lists, under its names", function()
  local text = disk.read "/proc/cpuinfo"
  for feature in
    (text:match "\nflags%s*:([^\n]*)" or text:match "Features%s*:([^\n]*)"):gmatch "%S+"
  do
    assert(kiln.cpu.features[feature], feature)
  end
end)

on_x86("the features are an emulated processor's, where the kernel describes another", function()
  local script = described_as "flags\t: avx2 avx512f\n"
    .. [[local has = kiln.cpu.features
    print(has.sse4_2, has.avx2, has.avx512f, require("kiln.plugins.lib.cc.isa").choose { "avx2", "sse4.2" })]]
  assert.equal("true\tnil\tnil\tsse4.2", box:run(script, { wrapper = emulated "Nehalem" }))
  assert.equal("true\ttrue\tnil\tavx2", box:run(script, { wrapper = emulated "Haswell" }))
  -- With no XSAVE, the system cannot keep AVX's registers.
  assert.equal("true\tnil\tnil\tsse4.2", box:run(script, { wrapper = emulated "Haswell,-xsave" }))
end)

on_x86("the signature tells processors apart where the kernel describes none", function()
  local script = described_as "" .. "print(kiln.cpu.signature)"
  local older = box:run(script, { wrapper = emulated "Nehalem" })
  assert.are_not.equal(older, box:run(script, { wrapper = emulated "Haswell" }))
end)

on_x86("a bundle serves the machine that recorded it, though its kernel hides features", function()
  local script = described_as "flags\t: fpu sse sse2\n"
    .. [[print(kiln.load("c", { source = "int f(void) { return 3; }", flags = { "-march=native" },
      functions = { f = "int (void)" } }).f())]]
  assert.equal("3", bundles.round_trip(box, script))
  local argv = emulated "Opteron_G1"
  for _, word in ipairs { disk.kiln, "run", box:path "live/main.lua" } do
    table.insert(argv, word)
  end
  local env = { KILN_BUNDLE = "app.tar", KILN_COMPILE = "never", KILN_CACHE_DIR = box:path "other" }
  assert.matches("which this CPU lacks", process.start(argv, { env = env }):wait().stderr)
end)
