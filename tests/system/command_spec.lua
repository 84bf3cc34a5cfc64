-- Tests the kiln command, the installed tree, and the examples.
local disk = require "support.disk"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local ADD = [[
  local kiln = require "kiln"
  local artifact = kiln.build("c", { source = "int add(int a, int b) { return a + b; }",
    functions = { add = "int (int, int)" } })
  print(artifact:load().add(1, 2), artifact.outcome)]]

describe("kiln run", function()
  it("gives the script its arguments, options too", function()
    local script = box:write("s.lua", "#!/usr/bin/env -S kiln run\nprint(arg[0], #arg, ...)")
    assert.equal(script .. "\t2\t--help\ta b\n", box:kiln("run", script, "--help", "a b").stdout)
  end)

  it("reports a compile error without a traceback, and a mistake with one", function()
    local refused = box:start('kiln.build("c", { source = "oops" })'):wait()
    assert.equal(1, refused.status)
    assert.matches("^kernel.c:1:1: error.*to repeat it: [^\n]*\n$", refused.stderr)
    local mistaken = box:start('\nlocal _ = kiln.build("c", { sorce = "" })'):wait()
    assert.matches("^c has no option 'sorce'.*scripts/2.lua:2:", mistaken.stderr)
    assert.is_nil(mistaken.stderr:find "engine.lua")
  end)

  it("says what is wrong with its own arguments", function()
    local missing = box:kiln("run", "nowhere.lua")
    assert.same(
      { 2, true },
      { missing.status, missing.stderr:find "cannot open nowhere.lua" ~= nil }
    )
    assert.equal(2, box:kiln("rnu").status)
    assert.matches("^kiln %d+%.%d+", box:kiln("--version").stdout)
  end)
end)

describe("the built tree", function()
  it("may be moved, and serves stock luajit too", function()
    local prefix = disk.make_folder(box:path "moved here")
    for _, part in ipairs { "bin", "lib", "libexec", "share" } do
      process.run { "cp", "-R", disk.tree .. "/" .. part, prefix }
    end
    local script = box:write("add.lua", ADD)
    assert.equal("3\tcompiled", process.run { prefix .. "/bin/kiln", "run", script })
    local env = { LUA_PATH = "moved here/share/lua/5.1/?.lua;;" }
    assert.equal("3\tcached", process.run({ "luajit", script }, { env = env }))
  end)
end)

describe("a hit", function()
  it("starts no process and syncs nothing", function()
    box:run(ADD)
    local trace = box:path "trace"
    local wrapper = { "strace", "-o", trace, "-e", "trace=%process,fsync,fdatasync,msync,sync" }
    assert.equal("3\tcached", box:run(ADD, { wrapper = wrapper }))
    local calls = {}
    for call in disk.read(trace):gmatch "([%w_]+)%(" do
      calls[#calls + 1] = call
    end
    assert.same({ "execve", "exit_group" }, calls)
  end)
end)

describe("a batch of hits", function()
  local script = [[
    local function submit(i)
      return kiln.submit("command", { files = { out = "" .. i }, steps = {}, outputs = { "out" } })
    end
    local futures = {}
    for i = 1, arg[1] do futures[i] = submit(i) end
    if arg[2] then process.eventually(function() return #disk.list(arg[2]) == #futures end) end
    for i, artifact in ipairs(kiln.wait(futures)) do assert(disk.read(artifact:path()) == "" .. i) end
    print(kiln.stats().hits)]]

  it("takes the index a few times, and a miss among them still starts at once", function()
    box:run(script, { arguments = { 100 } })
    local wrapper = { "strace", "-o", "trace", "-e", "trace=flock" }
    assert.equal("100", box:run(script, { arguments = { 100 }, wrapper = wrapper }))
    assert.is_true(select(2, disk.read("trace"):gsub("LOCK_UN", "")) < 20)
    assert.equal("100", box:run(script, { arguments = { 101, box.cache .. "/v1/objects" } }))
  end)

  it("is right where the presence filter lists too many keys, or too few", function()
    box:run(script, { arguments = { 10 } })
    os.remove(box.cache .. "/v1/index")
    assert.equal("0", box:run(script, { arguments = { 10 } }))
    disk.write(box.cache .. "/v1/roster", "junk")
    assert.equal("10", box:run(script, { arguments = { 10 } }))
  end)
end)

describe("the example", function()
  local TOOLCHAINS = {
    ["cutlass_gemm.lua"] = "cutlass",
    ["saxpy.lua"] = "opencl",
    ["halide_blur.lua"] = "halide-14",
    ["triton_softmax.lua"] = "triton",
  }
  for _, path in ipairs(disk.list(disk.root .. "/examples")) do
    if path:find "%.lua$" then
      local name = path:match "[^/]*$"
      needing(TOOLCHAINS[name])(name .. " runs, and is cached the second time", function()
        box:setenv("KILN_PYTHON", require("support.toolchains").python(TOOLCHAINS[name]))
        local first = process.run { disk.kiln, "run", path }
        local expected, count = first:gsub("compiled", "cached")
        if count == 0 then
          expected, count = first:gsub("%d+ of %d+ candidates run[^\n]*", "recalled, with no trial")
        end
        assert.is_true(count > 0)
        assert.equal(expected, process.run { disk.kiln, "run", path })
      end)
    end
  end
end)
