-- Tests calling Halide pipelines: their arguments, their errors and the runtimes that they share.
local abi = require "kiln.plugins.halide.abi"
local disk = require "support.disk"
local ffi = require "ffi"
local halide = require "support.halide"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)
halide.share_cache(box, before_each, teardown)

local counting, rows = halide.counting, halide.rows

local ANY_STRIDES =
  "\ninput.dim(0).set_stride(hl.Expr())\noutput.output_buffer().dim(0).set_stride(hl.Expr())"
local DOUBLE = "output[x, y] = input[x, y] * 2"
local PARALLEL = DOUBLE .. "\noutput.parallel(y)"

local function load(body, request)
  request = request or {}
  request.source = halide.python(body)
  return kiln.load("halide", request)
end

--- The formatter cannot read LuaJIT's 64-bit literals.
local function exact(literal)
  return loadstring("return " .. literal)()
end

local function zeros(height, width, type)
  return kiln.tensor(type or "fp32", { shape = { height, width } })
end

local function refusal(action, ...)
  local failure = box.failure(action, ...)
  assert.equal("usage", failure.kind, tostring(failure))
  return failure.message
end

--- C++ that compiles only if some declarations agree with the headers.
local function agreement(declared)
  local lines = { "#include <HalideRuntimeCuda.h>", declared.types }
  local function require_that(condition, ...)
    lines[#lines + 1] = ("static_assert(%s);"):format(condition:format(...))
  end
  for name, fields in declared.types:gmatch "struct kiln_([%w_]+) (%b{})" do
    require_that("sizeof(kiln_%s) == sizeof(%s)", name, name)
    for field in fields:gmatch "([%w_]+);" do
      require_that("offsetof(kiln_%s, %s) == offsetof(%s, %s)", name, field, name, field)
      require_that("sizeof(kiln_%s::%s) == sizeof(%s::%s)", name, field, name, field)
    end
  end
  for name, value in pairs(declared.constants) do
    require_that("%s == %d", name, value)
  end
  for name, signature in pairs(declared.functions) do
    require_that("__is_same(decltype(%s), %s)", name, (signature:gsub("kiln_", "")))
  end
  return table.concat(lines, "\n")
end

for _, install in ipairs(halide.ALL) do
  local it = needing(install.name)

  describe(install.name, function()
    before_each(function()
      box:setenv("KILN_PYTHON", install.python)
    end)

    it("has the types, constants and functions that kiln declares", function()
      local function objections(text)
        local command =
          { "g++", "-fsyntax-only", "-w", "-I", install.headers, box:write("check.cpp", text) }
        return box:spawn(command):wait().stderr
      end
      local text = agreement(abi)
      assert.equal("", objections(text))
      assert.matches(
        "static assertion",
        objections((text:gsub("uint64_t flags;", "uint32_t flags;")))
      )
      assert.matches("static assertion", objections((text:gsub("double, double", "float, float"))))
    end)

    it("takes arguments by position or name, as its metadata says", function()
      local add = load [[by = hl.Param(hl.Int(16), "by", 7)
        by.set_range(hl.i16(-3), hl.i16(9))
        inputs.append(by)
        output[x, y] = input[x, y] + by]]
      local input, output = counting(1, 2), zeros(1, 2)
      assert.same({ name = "input", kind = "input", type = "fp32", rank = 2 }, add.arguments[1])
      assert.same({ "by", "scalar", "i16", -3, 9 }, {
        add.arguments[2].name,
        add.arguments[2].kind,
        add.arguments[2].type,
        add.arguments[2].min,
        add.arguments[2].max,
      })
      add(input, 1, output)
      assert.same({ { 1, 2 } }, rows(output))
      add { output = output, by = 2, input = input }
      assert.same({ { 2, 3 } }, rows(output))
      add { input, output = output, by = -3 }
      assert.same({ { -3, -2 } }, rows(output))
      assert.matches("'output' is missing: .*%(input, by, output%)", refusal(add, input, 1))
      assert.matches("4 arguments are too many", refusal(add, input, 1, output, 1))
      assert.matches("no argument 'bye'", refusal(add, { input, bye = 1, output = output }))
      assert.matches("'input' is given twice", refusal(add, { input, input = input }))
      assert.matches("no field 'steam'", refusal(add.launch, add, { steam = 1 }, input, 1, output))
      assert.matches(
        "for a target with cuda",
        refusal(add.launch, add, { stream = 1 }, input, 1, output)
      )
    end)

    it("keeps scalars exact, and rejects those that do not fit", function()
      local echo =
        load [[types = dict(a=hl.Int(64), b=hl.UInt(64), c=hl.UInt(8), d=hl.Bool(), e=hl.Float(64))
        inputs = a, b, c, d, e = [hl.Param(type, name) for name, type in types.items()]
        output[x] = hl.mux(x, [hl.u64(a), b, hl.u64(c), hl.u64(d), hl.reinterpret(hl.UInt(64), e)])]]
      local got = ffi.new "uint64_t[5]"
      echo(
        exact "-0x7000000000000003LL",
        exact "0xF000000000000001ULL",
        exact "255LL",
        true,
        0.1,
        got
      )
      assert.is_true(
        ffi.cast("int64_t", got[0]) == exact "-0x7000000000000003LL"
          and got[1] == exact "0xF000000000000001ULL"
      )
      assert.is_true(got[2] == 255 and got[3] == 1 and ffi.cast("double *", got)[4] == 0.1)
      echo(-2 ^ 63, 2 ^ 63, 0, false, 0, got)
      assert.is_true(got[0] == exact "0x8000000000000000ULL" and got[1] == got[0] and got[3] == 0)
      for name, wrongs in pairs {
        a = { 2 ^ 63, exact "0x8000000000000000ULL", 0.5, 0 / 0, "1", true },
        b = { -1, exact "-1LL", 2 ^ 64, math.huge },
        c = { 256, exact "256ULL", exact "-1LL" },
        d = { 1 },
        e = { "1", {} },
      } do
        for _, wrong in ipairs(wrongs) do
          local values = { a = 0, b = 0, c = 0, d = false, e = 0, output = got }
          values[name] = wrong
          assert.matches("'" .. name .. "' is of type", refusal(echo, values))
        end
      end
    end)

    for _, target in ipairs { "host", "host-no_asserts" } do
      it("raises Halide's own errors for " .. target .. ", and goes on", function()
        local shift = load(
          [[by = hl.Param(hl.Int(32), "by")
          by.set_range(-1, 4)
          inputs.append(by)
          output[x, y] = input[x + by, y] ]],
          { target = target }
        )
        local input, output = counting(2, 4), zeros(2, 2)
        local function view(layout)
          return kiln.tensor(input, layout)
        end
        for pattern, values in pairs {
          ["input has type float32 but type of the buffer passed in is int32"] = {
            view { type = "i32" },
            0,
          },
          ["input requires a buffer of exactly 2 dim.* has 1"] = { view { shape = 8 }, 0 },
          ["input requires a buffer of exactly 2 dim.* has 3"] = { view { shape = { 2, 2, 2 } }, 0 },
          ["input is accessed at 4, which is beyond the max %(3%) in dimension 0"] = { input, 3 },
          ["input is accessed at %-1, which is before the min"] = { input, -1 },
          ["beyond the max %(0%) in dimension 1"] = { view { shape = { 1, 4 } }, 0 },
          ["input.stride.0 %(2%) == 1"] = { view { shape = { 2, 2 }, strides = { 4, 2 } }, 0 },
          ["by is 5 but must be at most 4"] = { counting(2, 8), 5 },
        } do
          assert.matches(pattern, refusal(shift, values[1], values[2], output))
        end
        local from_left = { min = { input = { 0, -2 } } }
        assert.matches(
          "by is %-2 but must be at least %-1",
          refusal(shift.launch, shift, from_left, input, -2, output)
        )
        shift(input, 2, output)
        assert.same({ { 2, 3 }, { 6, 7 } }, rows(output))
        shift:launch({ min = { input = { 0, -1 } } }, input, -1, output)
        assert.same({ { 0, 1 }, { 4, 5 } }, rows(output))
      end)
    end

    it("rejects memory that it cannot describe or write", function()
      local double, input, square = load(DOUBLE), counting(2, 2), { shape = { 2, 2 } }
      local constant = kiln.tensor(ffi.cast("const float *", input.data), square)
      assert.matches(
        "'output' is an output, and that tensor is read%-only",
        refusal(double, input, constant)
      )
      for pattern, value in pairs {
        ["needs a shape"] = input:pointer(),
        ["null pointer"] = kiln.tensor(ffi.new "float *", square),
        ["is a buffer"] = 5,
        ["not a string"] = "fp32",
        ["Halide lacks"] = kiln.tensor("fp8e5", square),
        ["stride"] = kiln.tensor(
          input:pointer(),
          { shape = { 2, 2 }, strides = { 2 ^ 32 + 2, 1 } }
        ),
      } do
        assert.matches("'input' .*" .. pattern, refusal(double, value, zeros(2, 2)))
      end
      local output = zeros(2, 2)
      double(constant, output)
      assert.same({ { 0, 2 }, { 4, 6 } }, rows(output))
    end)

    it("takes only a pointer for a handle, and keeps nothing of a call that it rejects", function()
      local double = load(DOUBLE .. '\ninputs.append(hl.Param(hl.Handle(), "state"))')
      double(zeros(1, 1), ffi.new "int[1]", zeros(1, 1))
      local weak = setmetatable({ zeros(1, 1) }, { __mode = "v" })
      assert.matches("'state' is of type handle", refusal(double, weak[1], exact "5LL"))
      collectgarbage()
      assert.same({ 0, 3 }, { #weak, #double.arguments })
    end)

    it("blames the device if OpenCL has no platform", function()
      local script = [[local numbers = require("support.halide").counting(8, 8)
        local double = kiln.load("halide", { source = arg[1], target = "host-opencl" })
        print(select(2, pcall(double, numbers, numbers)).kind)]]
      local source = halide.python(DOUBLE .. '\noutput.gpu_tile(x, hl.Var("i"), 8)')
      local options = { arguments = { source }, env = { OCL_ICD_VENDORS = box:path "none" } }
      assert.equal("device", box:run(script, options))
    end)

    it("reads and writes transposed, reversed and interleaved views", function()
      local double, numbers, output = load(DOUBLE .. ANY_STRIDES), counting(2, 3), zeros(3, 2)
      double(kiln.tensor(numbers, { shape = { 3, 2 }, strides = { 1, 3 } }), output)
      assert.same({ { 0, 6 }, { 2, 8 }, { 4, 10 } }, rows(output))
      double(kiln.tensor(numbers, { shape = { 3, 2 }, strides = { -2, -1 }, offset = 5 }), output)
      assert.same({ { 10, 8 }, { 6, 4 }, { 2, 0 } }, rows(output))
      local function every_other(offset)
        return kiln.tensor(numbers, { shape = { 1, 3 }, strides = { 6, 2 }, offset = offset })
      end
      double(every_other(1), every_other(0))
      assert.same({ { 2, 1, 6 }, { 3, 10, 5 } }, rows(numbers))
    end)

    it("treats a column whose new axis has stride 0 as dense", function()
      local column = kiln.tensor(counting(1, 2), { shape = { 2, 1 }, strides = { 1, 0 } })
      local output = zeros(2, 1)
      load(DOUBLE)(column, output)
      assert.same({ { 0 }, { 2 } }, rows(output))
    end)

    it("reads an input as it was, if an output overlaps it", function()
      local double, numbers = load(DOUBLE .. "\noutput.vectorize(x, 4)"), counting(1, 6)
      double(numbers, numbers)
      assert.same({ { 0, 2, 4, 6, 8, 10 } }, rows(numbers))
      double:launch({ in_place = true }, numbers, numbers) -- The last vector overlaps the first.
      assert.same({ { 0, 4, 16, 24, 16, 20 } }, rows(numbers))
      numbers = counting(2, 2)
      load(DOUBLE .. ANY_STRIDES)(
        kiln.tensor(numbers, { strides = { -2, -1 }, offset = 3 }),
        numbers
      )
      assert.same({ { 6, 4 }, { 2, 0 } }, rows(numbers))
    end)

    it("takes a DLPack tensor", function()
      local source = [[#include <dlpack/dlpack.h>
        static float data[] = {9, 1, 2, 3, 4};
        static DLTensor tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){2, 2}, 0, 4};
        DLTensor *get(void) { return &tensor; }]]
      local DLTensor =
        ffi.typeof [[struct { void *data; struct { int device_type, device_id; } device; int ndim;
        struct { uint8_t code, bits; uint16_t lanes; } dtype; int64_t *shape, *strides; uint64_t byte_offset; } *]]
      local library, output =
        kiln.load("c", { source = source, functions = { get = "void *(void)" } }), zeros(2, 2)
      load(DOUBLE)(ffi.cast(DLTensor, library.get()), output)
      assert.same({ { 2, 4 }, { 6, 8 } }, rows(output))
      kiln.close(library)
    end)

    it("raises an error from its worker threads", function()
      local checked =
        load [[output[x, y] = hl.require(input[x, y] % 1000 < 999, input[x, y], hl.Expr(42))
        output.parallel(y)]]
      local input, output = counting(512, 512), zeros(512, 512)
      for _ = 1, 200 do
        assert.matches("^Requirement Failed.*42$", refusal(checked, input, output))
      end
      checked(counting(8, 8), zeros(8, 8))
    end)

    it("computes floating point exactly, unless told otherwise", function()
      local body =
        "output[x, y] = hl.select(x == 0, (input[0, y] + 1) - input[0, y], input[1, y] * input[2, y] - 1)"
      local function results(fast_math)
        local input, output = ffi.new("float[3]", 2 ^ 30, 1 + 2 ^ -13, 1 - 2 ^ -13), zeros(1, 2)
        load(body, { fast_math = fast_math })(kiln.tensor(input, { shape = { 1, 3 } }), output)
        return rows(output)[1]
      end
      assert.same({ 0, 0 }, results(false))
      assert.equal(1, results(true)[1])
    end)

    it("does not take one pipeline's memoized results for another's", function()
      local source = halide.CPP:gsub(
        "output%(x, y%) =[^;]*;",
        [[Func f("f");
        f(x) = cast<float>(x * k);
        f.compute_root().memoize();
        output(x, y) = f(x);]]
      )
      for k = 2, 6 do
        local output = zeros(1, 2)
        kiln.load("halide", { source = source, params = { k = k } })(output, output)
        assert.same({ { 0, k } }, rows(output))
        collectgarbage()
        collectgarbage()
      end
    end)

    it("fills in a scalar's default", function()
      local source =
        halide.CPP:gsub("Output<", 'Input<float> by{"by", 2.5f}; Output<'):gsub("%* k", "* by")
      local output = zeros(1, 2)
      kiln.load("halide", { source = source }) { input = counting(1, 3), output = output }
      assert.same({ { 2, 5.5 } }, rows(output))
    end)

    it("reports a profile at exit", function()
      local script = [[local numbers = require("support.halide").counting(2, 2)
        kiln.load("halide", { source = arg[1], target = "host-profile" })(numbers, numbers)]]
      local ran = box:start(script, { arguments = { halide.python(DOUBLE) } }):wait()
      assert.equal(0, ran.status)
      assert.matches("pipeline\n%s*total time", ran.stdout .. ran.stderr)
    end)

    it("keeps one thread pool while pipelines, and even the cache, come and go", function()
      local script = [[
        local halide, posix = require "support.halide", require "support.posix"
        local function run(k)
          local output = halide.counting(64, 1)
          kiln.load("halide", { source = arg[1], params = { k = k } })(halide.counting(64, 1), output)
          collectgarbage()
          collectgarbage()
          return halide.rows(output)[64][1], #disk.list "/proc/self/task"
        end
        print(run(2))
        print(run(3))
        disk.remove(kiln.config.cache_dir)
        print(run(2))
        io.flush()
        local child = posix.unistd.fork()
        if child == 0 then os.exit(select(2, run(2))) end
        print(select(2, posix.sys.wait.wait(child)))]]
      local options = { env = { HL_NUM_THREADS = 4, KILN_CACHE_DIR = box.cache } }
      options.arguments = { halide.python(PARALLEL:gsub("2", "k")) }
      assert.equal("126\t4\n189\t4\n126\t4\nexited\t4", box:run(script, options))
    end)

    it("is not bound to a Halide runtime of the host's own", function()
      local source =
        "void halide_do_par_for(void) { __builtin_trap(); } void halide_error(void) { __builtin_trap(); }"
      process.run { "gcc", "-shared", "-fPIC", box:write("host.c", source), "-o", box:path "host.so" }
      local script = [[
        require("ffi").load("./host.so", true)
        local double, numbers = kiln.load("halide", { source = arg[1] }), require("support.halide").counting(2, 1)
        double(numbers, numbers)
        print(numbers:pointer()[1], (pcall(double, numbers, kiln.tensor(numbers, { type = "i32" }))))]]
      assert.equal("2\tfalse", box:run(script, { arguments = { halide.python(PARALLEL) } }))
    end)

    it("refuses to load code that this CPU cannot run", function()
      if kiln.cpu.arch ~= "x86_64" then return pending "optional: needs x86" end
      local feature = kiln.cpu.features.fma4 and "avx512" or "fma4"
      local failure = box.failure(load, DOUBLE, { target = "x86-64-linux-" .. feature })
      assert.same({ "load", feature }, { failure.kind, failure.message:match "it lacks (.*)" })
    end)

    it("copies host memory to a GPU and back", function()
      if not disk.exists "/etc/OpenCL/vendors/pocl.icd" then return pending "needs PoCL" end
      local body = DOUBLE .. "\noutput.gpu_tile(x, hl.Var('i'), 2)"
      local script = [[
        local halide = require "support.halide"
        local double, output = kiln.load("halide", { source = arg[1], target = "host-opencl" }), halide.counting(2, 2)
        double(halide.counting(2, 2), output)
        double(output, output)
        print(unpack(halide.rows(output)[2]))]]
      local options =
        { arguments = { halide.python(body) }, env = { POCL_CACHE_DIR = box:path "pocl" } }
      assert.equal("8\t12", box:run(script, options))
    end)
  end)
end

describe("pipelines of several versions and targets", function()
  local with_both = halide.WHEEL.home and needing "halide-14" or needing "halide"

  with_both("each use their own runtime", function()
    local pipelines, runtimes = {}, {}
    for _, install in ipairs(halide.ALL) do
      for _, target in ipairs {
        "host",
        kiln.cpu.arch == "x86_64" and "x86-64-linux" or "arm-64-linux",
      } do
        local request = { source = halide.python(PARALLEL), target = target }
        local artifact =
          kiln.config.patch({ python = install.python }, kiln.build, "halide", request)
        local name = artifact:outputs()[2]
        pipelines[name] = artifact:load()
        runtimes[name] =
          kiln.library(name, { kiln_halide_set_custom_do_par_for = "void *(void *)" })
      end
    end
    local idle = kiln.load("c", { source = "int idle(void) { return 0; }" })
    for silenced, runtime in pairs(runtimes) do
      local usual = runtime.kiln_halide_set_custom_do_par_for(kiln.address(idle, "idle"))
      local results = {}
      for name, double in pairs(pipelines) do
        local output = zeros(2, 1)
        double(counting(2, 1), output)
        results[name] = rows(output)[2][1]
      end
      runtime.kiln_halide_set_custom_do_par_for(usual)
      for name, result in pairs(results) do
        assert.equal(name == silenced and 0 or 2, result)
      end
    end
  end)
end)
