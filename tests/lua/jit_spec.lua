-- Tests kiln.jit on the CPU: specialisation, calls, captures, saving and hooks.
local dlpack = require "support.dlpack"
local ffi = require "ffi"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local function define(parameters, source, extra)
  local spec = extra or {}
  spec.backend, spec.name = spec.backend or "c", spec.name or "k"
  spec.parameters, spec.source = parameters, source
  return kiln.jit(spec)
end

local function refused(pattern, ...)
  assert.matches(pattern, box.failure(...).message)
end

local function new(name, count)
  local tensor = kiln.tensor(name, { shape = count or 8 })
  return tensor, tensor:pointer()
end

local function wide(name, base, extra)
  return ffi.new(name, base) + extra
end

--- Returns what a call is specialised on, which a hook sees before anything is built.
local function classes(parameters, ...)
  local kernel, texts = define(parameters, ""), {}
  kernel:on("before_compile", function(variant)
    for i, each in ipairs(variant.parameters) do
      texts[i] = each.type
        .. (each.multiple_of_16 and ":16" or each.null and ":null" or "")
        .. (each.value ~= nil and "=" .. tostring(each.value) or "")
    end
    return false
  end)
  local failure = box.failure(kernel[1], ...)
  return failure.kind == "miss" and table.concat(texts, " ") or failure.message
end

describe("a call is specialised", function()
  local abc = { "a", "b", "c" }

  it("on an integer's size, on 1 and on multiples of 16", function()
    assert.equal("i32=1 i32:16 i32", classes(abc, 1, 0, 17))
    assert.equal("i32:16 i32 i64:16", classes(abc, -2 ^ 31, 2 ^ 31 - 1, 2 ^ 31))
    assert.equal("i64 u64:16 i32:16", classes(abc, -2 ^ 31 - 1, 2 ^ 63, -32))
    assert.equal(
      "i64 u64=1 fp64",
      classes(abc, wide("int64_t", 2 ^ 62, 1), wide("uint64_t", 0, 1), ffi.new("double", 1))
    )
    assert.equal("i1=true i1=false *i8:null", classes(abc, true, false, ffi.new "void *"))
  end)

  it("on memory's type and alignment", function()
    local tensor, floats = new "fp32"
    assert.equal(
      "*fp32:16 *fp32 *kfp32:16",
      classes(abc, tensor, floats + 1, ffi.cast("const float *", floats + 4))
    )
    local outer, inner = dlpack.floats("DLManagedTensorVersioned", floats, { 2 })
    outer.flags, inner.byte_offset = 1, 4
    local plain = dlpack.floats("DLTensor", floats, { 2 })
    assert.equal(
      "*kfp32 *fp32:16 *fp16:16",
      classes(abc, outer, plain, kiln.tensor(tensor, { type = "half" }))
    )
  end)

  it("unless a parameter opts out, or declares a type", function()
    local tensor = new "fp32"
    local none, no_align = { "a", specialize = false }, { "b", align = false }
    assert.equal("i32 i32=1", classes({ none, no_align }, 1, 1))
    assert.equal("i32 i32", classes({ none, no_align }, 16, 16))
    assert.equal("*fp32 *fp32", classes({ none, no_align }, tensor, tensor))
    local declared =
      { { "a", type = "int64_t" }, { "b", type = "float" }, { "c", type = "const float *" } }
    assert.equal("i64:16 fp32 *kfp32:16", classes(declared, 16, 1, tensor.data))
    assert.equal("i64=1 fp32 *kfp32:null", classes(declared, true, 0.5, false))
  end)

  it("and refuses what does not fit", function()
    local tensor, floats = new "fp32"
    local on_gpu, inner = dlpack.floats("DLTensor", floats, { 2 })
    inner.device.device_type = dlpack.CUDA
    for _, case in ipairs {
      { "'a' %(u8%) cannot be 256", "u8", 256 },
      { "cannot be 1.5", "i32", 1.5 },
      { "cannot be %-1LL", "u64", wide("int64_t", -1, 0) },
      { "cannot be 9223372036854775808ULL", "i64", wide("uint64_t", 2 ^ 63, 0) },
      { "declare a type for 'a'", nil, 2 ^ 64 },
      { "declare a type for 'a'", nil, -1e-20 },
      { "cannot be %-1e%-20", "i32", -1e-20 },
      { "is memory of fp32: kiln.tensor can reinterpret", "*i32", floats },
      { "is read%-only", "*fp32", ffi.cast("const float *", floats) },
      { "cannot be memory", "i64", tensor },
      { "cannot be 4096", "*fp32", 4096 },
      { "of no known type", nil, tensor.data },
      { "not in the memory of the host", nil, on_gpu },
      { "declare a type for 'a'", nil, 0.5 },
      { "cannot be a string", nil, "*fp32" },
      { "'a' is missing", nil, nil },
    } do
      assert.matches(case[1], classes({ { "a", type = case[2] } }, case[3]))
    end
  end)
end)

for _, backend in ipairs { "c", "cpp" } do
  describe("a " .. backend .. " kernel", function()
    it("runs each program of its grid once", function()
      local body =
        "hits[(program_id(2) * num_programs(1) + program_id(1)) * num_programs(0) + program_id(0)]++;"
      local kernel = define({ "hits", { "n", default = 5 } }, body, { backend = backend })
      local function grid(arguments)
        return arguments.n, 2
      end
      local hits, counts = new("i32", 25)
      kernel[{ 2, 3, 4 }](hits)
      kernel[grid](hits)
      kernel[{ grid }] { hits, n = 2 }
      kernel[1](hits)
      kernel[{ 3, 0 }](hits)
      assert.same(
        { 4, 3, 2, 2, 1, 1, 0 },
        { counts[0], counts[3], counts[4], counts[9], counts[10], counts[23], counts[24] }
      )
    end)

    it("keeps 64-bit integers and constants exact", function()
      local parameters = {
        "out",
        "reals",
        "n",
        { "BIG", constant = true },
        { "REAL", constant = true, type = "fp64" },
      }
      local body = "out[0] = n; out[1] = BIG; out[2] = 0 - LEAST - 1; reals[0] = 1 / (double)REAL;"
      local least = wide("int64_t", -2 ^ 63, 1)
      local kernel = define(parameters, body, { backend = backend, constants = { LEAST = least } })
      local out, reals, big = ffi.new "uint64_t[3]", ffi.new "double[1]", wide("uint64_t", 0, -3)
      for _, real in ipairs { 0, -1 / math.huge, 1 / 3 } do
        kernel[1](out, reals, big, big - 1, real)
        assert.equal(1 / real, reals[0])
      end
      assert.is_true(out[0] == big and out[1] == big - 1 and out[2] == -least - 1)
    end)
  end)
end

describe("a kernel", function()
  local STORE = "x[0] = (x_type)(n + K);"
  local PARAMETERS = { "x", "n", { "K", constant = true, default = 100 } }

  it("can be told that a constant is 2.0, and takes no fraction for one with no type", function()
    local x, two = ffi.new "double[2]", ffi.new("double", 2)
    local body = "x[0] = num_programs(0) / size; x[1] = 1 / id;"
    local kernel = define({ "x", { "size", constant = true } }, body, { constants = { id = two } })
    kernel[1](x, two)
    assert.same({ 0.5, 0.5 }, { x[0], x[1] })
    kernel[1](x, 2)
    assert.equal(0, x[0])
    refused("declare a type for 'size'", kernel[1], x, 0.5)
  end)

  it("does not take -0 for the integer 0, unless an integer type is declared", function()
    local x, minus_zero = ffi.new "double[1]", -1 / math.huge
    local untyped = define({ "x", "n" }, "x[0] = n;")
    untyped[1](x, 0)
    refused("declare a type for 'n'", untyped[1], x, minus_zero)
    for type_name, reciprocal in pairs { fp32 = -math.huge, i32 = math.huge } do
      define({ "x", { "n", type = type_name } }, "x[0] = n;")[1](x, minus_zero)
      assert.equal(reciprocal, 1 / x[0])
    end
  end)

  it("builds one variant for each class, and gives right results in a compiled loop", function()
    local kernel, seen, count = define(PARAMETERS, STORE), {}, 0
    local integers, integer_at = new "i64"
    local floats, float_at = new "fp32"
    for n = -20, 2000 do
      for _, variant in ipairs { kernel[1](integers, n), kernel[1](floats, n, 7) } do
        count, seen[variant] = count + (seen[variant] and 0 or 1), true
      end
      assert(integer_at[0] == n + 100 and float_at[0] == n + 7, n)
    end
    assert.equal(6, count)
  end)

  it("tells the compiler what it may assume", function()
    local body =
      "x[0] = __builtin_constant_p(n); x[1] = __builtin_constant_p(n & 15); x[2] = __builtin_constant_p((long)x & 15);"
    local kernel = define({ "x", "n" }, body)
    local _, x = new "i32"
    local function known(at, n)
      kernel[1](at, n)
      return { at[0], at[1], at[2] }
    end
    assert.same(
      { { 1, 1, 1 }, { 0, 1, 1 }, { 0, 0, 0 } },
      { known(x, 1), known(x, 32), known(x + 1, 3) }
    )
  end)

  it("allocates nothing to call a known variant", function()
    local grown = box:run [[
      local ffi = require "ffi"
      local kernel = kiln.jit { backend = "cpp", name = "k", source = "x[0] = y[0] * by + n + K;",
        parameters = { "x", "y", "n", { "by", type = "fp32" }, { "K", constant = true } } }
      local x, y = ffi.new "float[4]", kiln.tensor("fp32", { shape = 4 })
      local function grid(arguments) return arguments.K end
      local function loop() for n = 1, 1e5 do kernel[grid](x, y, n, 0.5, 1) kernel[1](x, y, n, 0.5, 1) end end
      collectgarbage "stop"
      loop() loop()
      local before = collectgarbage "count"
      loop()
      print(collectgarbage "count" - before)]]
    assert.is_true(tonumber(grown) < 50, grown) -- A byte a call would be 200.
  end)

  it("leaves LuaJIT's settings alone, and allocates nothing for twenty arguments", function()
    local grown = box:run [[
      require("jit.opt").start = error
      local names = { "x" }
      for i = 2, 20 do names[i] = "n" .. i end
      local kernel = kiln.jit { backend = "c", name = "k", source = "", parameters = names }
      local x = kiln.tensor("fp32", { shape = 4 })
      local function loop()
        for _ = 1, 1e5 do kernel[1](x, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20) end
      end
      collectgarbage "stop"
      loop() loop()
      local before = collectgarbage "count"
      loop()
      print(collectgarbage "count" - before)]]
    assert.is_true(tonumber(grown) < 50, grown)
  end)

  it("uses several threads, and turns an exception in any into an error", function()
    local printed = box:run(
      [[
      local kernel = kiln.jit { backend = "cpp", name = "k", parameters = { "ids", "bad" },
        header = "#include <stdexcept>\n#include <unistd.h>",
        source = 'if (program_id(0) == bad) throw std::runtime_error("odd"); ids[program_id(0)] = gettid();' }
      local ids = require("ffi").new "int[2]"
      kernel[2](ids, 5)
      print(ids[0] ~= ids[1], select(2, pcall(kernel[8], kiln.tensor("i32", { shape = 8 }), 7)))]],
      { env = { OMP_NUM_THREADS = 2 } }
    )
    assert.matches("^true\tkiln_run_k threw a C%+%+ exception: odd", printed)
  end)

  it("keeps each grid apart, when calls nest or are put off", function()
    local kernel, x =
      define({ "x", "n" }, "x[program_id(0)] = num_programs(0) * n;"), ffi.new "int[4]"
    local later = kernel[4]
    kernel[2](x, kernel[3](x, 5) and 5)
    assert.same({ 10, 15 }, { x[0], x[2] })
    later(x, 5)
    assert.equal(20, x[0])
  end)

  it("takes as many parameters as the stated limit", function()
    local names, values = { "x" }, { ffi.new "int[1]" }
    for i = 2, 64 do
      names[i], values[i] = "p" .. i, i
    end
    define(names, "x[0] = " .. table.concat(names, " + ", 2) .. ";")[1](unpack(values))
    assert.equal(64 * 65 / 2 - 1, values[1][0])
    names[65] = "last"
    assert.equal("limit", box.failure(define, names, "").kind)
  end)

  it("says what is wrong with a call or a definition", function()
    local kernel, x = define(PARAMETERS, STORE), ffi.new "int[1]"
    refused("takes 3 arguments, and was given more", kernel[1], x, 2, 3, 4)
    refused("no parameter 'k'; did you mean 'K'", kernel[1], { x, 2, k = 3 })
    refused("given 'n' twice", kernel[1], { x, 2, n = 3 })
    refused("'K' cannot be a function", kernel[1], x, 2, print)
    refused("'K' cannot be nan", kernel[1], x, 2, 0 / 0)
    refused("must be one line", kernel[1], x, 2, "1\n#error")
    refused("called with a grid", kernel, x, 2)
    for _, grid in ipairs { 1.5, -1, { 1, 1, 1, 1 }, { math.random, 2 }, {}, false, function() end } do
      refused("a grid is one to three whole numbers", kernel[grid], x, 2)
    end
    refused("takes no stream", kernel[{ 1, stream = 5 }], x, 2)
    refused("did you mean 'stream'", function()
      return kernel[{ 1, strem = 5 }]
    end)
    refused("did you mean 'flags'", define, {}, "", { flag = "-g" })
    refused("did you mean 'specialize'", define, { { "x", specialise = false } }, "")
    refused("a name of its own, not 'x'", define, { "x", "x" }, "")
    refused("no support for kiln.jit", define, {}, "", { backend = "lua" })
  end)

  it("shows an error at the line of its script or its file", function()
    local script = box:write(
      "s.lua",
      [=[
      local helper = [[
        int fine;
        oops helper;]]
      require("kiln").jit { backend = "cpp", name = "k", helpers = { helper }, source = [[
        int fine;
        oops body;]] }[1]()]=]
    )
    local stderr = box:kiln("run", script).stderr
    assert.matches("s.lua:3:%d+: error: 'oops'.*s.lua:6:%d+: error: 'oops'", stderr)
    local file = box:write("body.c", "\239\187\191int fine;\r\noops x;")
    refused(file:gsub("%p", "%%%0") .. ":2:1: error", define({}, nil, { file = "body.c" })[1])
  end)
end)

describe("what a kernel captures", function()
  local function parts(factor)
    local inner = {
      source = "kiln_helper int twice(int x) { return x * FACTOR; }",
      constants = { FACTOR = factor },
    }
    local outer =
      { source = "kiln_helper int more(int x) { return twice(x) + 1; }", helpers = { inner } }
    return define({ "x" }, "x[0] = more(x[0]) + twice(0);", { helpers = { outer, inner } }),
      inner,
      outer
  end

  it("is in its key", function()
    local x, at = new "i32"
    at[0] = 5
    assert.same({ "compiled", 11 }, { parts(2)[1](x).artifact.outcome, at[0] })
    assert.same({ "compiled", 34 }, { parts(3)[1](x).artifact.outcome, at[0] })
    assert.same({ "cached", 69 }, { parts(2)[1](x).artifact.outcome, at[0] })
  end)

  it("may not change under it, even in a compiled loop", function()
    local x = new "i32"
    for pattern, change in pairs {
      ["the constant FACTOR has changed"] = function(inner)
        inner.constants.FACTOR = 3
      end,
      ["helper.1 has changed"] = function(inner)
        inner.source = ""
      end,
      ["a helper has changed"] = function(_, outer)
        outer.helpers[1] = nil
      end,
    } do
      local kernel, inner, outer = parts(0)
      local calls = 0
      refused(pattern, function()
        for i = 1, 1000 do
          if i == 500 then change(inner, outer) end
          kernel[1](x)
          calls = i
        end
      end)
      assert.equal(499, calls)
    end
  end)

  it("may not include a header that has changed, unless its variants come out the same", function()
    local x, header = new "i32", box:write("h.h", "#define V 1\n")
    local kernel = define({ "x", "n" }, "x[0] = V;", { header = ('#include "%s"'):format(header) })
    kernel[1](x, 3)
    box:write("h.h", "#define V 1 /* as it was */\n")
    kernel[1](x, 16)
    box:write("h.h", "#define V 2\n")
    refused("has changed since it was first called %(.*h.h changed%)", kernel[1], x, 1)
  end)

  it("may not disagree or go round, nor may its file change", function()
    local helper = { source = "", constants = { A = 1 } }
    refused(
      "A is 1 in one of its parts, and 2 in another",
      define,
      {},
      "",
      { helpers = { helper }, constants = { A = 2 } }
    )
    helper.helpers = { helper }
    refused("helpers use each other", define, {}, "", { helpers = { helper } })
    local kernel = define({ "n" }, nil, { file = box:write("body.c", "") })
    kernel[1](1)
    box:write("body.c", ";")
    refused("body.c has changed since k was defined", kernel[1], 2)
  end)
end)

describe("ahead of a call", function()
  local PARAMETERS =
    { "x", "n", "flag", { "K", constant = true }, { "TEXT", constant = true, default = "+" } }
  local function kernel_with_count()
    local kernel, built = define(PARAMETERS, "x[0] = n TEXT K;"), {}
    kernel:on("after_compile", function(variant)
      built[#built + 1] = variant.artifact.outcome
    end)
    return kernel, built
  end

  it("mocks warm the variant that real arguments use", function()
    local kernel, built = kernel_with_count()
    local first, second =
      kernel:warm("*fp32", "i32", true, 2), kernel:warm { "float *", 5, true, K = 2 }
    first:cancel()
    local x, at = new "fp32"
    assert.equal(second:wait(), kernel[1](x, 7, true, 2))
    assert.same({ { "compiled" }, 9 }, { built, at[0] })
  end)

  it("saved specialisations are preloaded exactly", function()
    local x, at = new "fp64"
    local calls = {
      { x, 1, false, ffi.new("double", 0.1 + 0.2) },
      { at + 1, 32, ffi.new "void *", wide("int64_t", -2 ^ 60, -1), "-" },
      { x, 3, true, true },
    }
    local first, second, built = kernel_with_count(), kernel_with_count()
    for _, call in ipairs(calls) do
      first[1](call)
    end
    assert.equal(3, #second:preload(first:save()):wait())
    for _, call in ipairs(calls) do
      second[1](call)
    end
    assert.same({ "cached", "cached", "cached" }, built)
    assert.equal(first:save(), second:save())
    local other = define(PARAMETERS, "", { name = "other" })
    refused("are of 'k', not of 'other'", other.preload, other, first:save())
    refused("does not fit parameter 2", second.preload, second, (first:save():gsub('"n"', '"m"')))
    refused(
      "does not fit parameter 1",
      second.preload,
      second,
      (first:save():gsub("%*fp64", "int); evil("))
    )
    refused("takes the JSON", second.preload, second, first:save():sub(1, 40))
  end)
end)

describe("hooks", function()
  it("run in order, until they are removed", function()
    local kernel, x, log, removers = define({ "x" }, "x[0]++;"), ffi.new "int[1]", {}, {}
    for i, event in ipairs {
      "before_run",
      "before_compile",
      "after_compile",
      "before_launch",
      "after_launch",
    } do
      removers[i] = kernel:on(event, function(details)
        local shown = details.grid and details.grid[2] .. details.arguments.x[0]
          or details.name
          or details.x[0]
        log[#log + 1] = event .. " " .. shown
      end)
    end
    kernel[1](x)
    removers[4]()
    kernel[1](x)
    assert.equal(
      "before_run 0, before_compile k, after_compile k, before_launch 10, after_launch 11, "
        .. "before_run 1, after_launch 12",
      table.concat(log, ", ")
    )
  end)

  it("may forbid a compile, which is tried again later", function()
    local kernel = define({}, "")
    local allow = kernel:on("before_compile", function()
      return false
    end)
    assert.equal("miss", box.failure(kernel[1]).kind)
    allow()
    assert.equal("compiled", kernel[1]().artifact.outcome)
  end)
end)
