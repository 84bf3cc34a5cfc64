-- Tests kiln.tune: its candidates, their arguments, the ways in which they lose, and the reports.
local disk = require "support.disk"
local ffi = require "ffi"
local gpu = require "support.gpu"
local json = require "dkjson"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local stand_in = require "support.stand_in"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)

local by_name = tuning.by_name

describe("a tuning session", function()
  it("is won by the fastest, which can then be called", function()
    local result = tuning.run { NAP = { 40, 0, 20 } }
    assert.same({ "tuned", "double NAP=0", { NAP = 0 }, 3 }, {
      result.outcome,
      result.winner.name,
      result.winner.parameters,
      result.trials,
    })
    local x, y = ffi.new("float[3]", 1, 2, 3), ffi.new "float[3]"
    result { x = x, y = y, n = 2 }
    assert.same({ 4, 0 }, { y[1], y[2] })
    result { x = x, y = y }
    assert.equal(6, y[2])
  end)

  it("refuses to call the winner on tensors that it might misread", function()
    for _, result in ipairs { tuning.run {}, tuning.run(nil, { candidates = { tuning.reference } }) } do
      local function refusal(y)
        return box.failure(result, { x = kiln.tensor("fp32", { shape = 4 }), y = y }).message
      end
      assert.matches("holds fp64, not fp32", refusal(kiln.tensor("fp64", { shape = 4 })))
      assert.matches(
        "has the shape %[2%], where n is 4",
        refusal(kiln.tensor("fp32", { shape = 2 }))
      )
      assert.matches(
        "strides %[2%], not %[1%]",
        refusal(kiln.tensor(ffi.new "float[8]", { shape = 4, strides = 2 }))
      )
    end
  end)

  it("takes a lone stride below 0", function()
    local function call(a)
      a.y:pointer()[-3] = 1
    end
    local arguments = { y = { type = "i32", shape = 4, strides = -1, output = true } }
    assert.equal(
      1,
      kiln.tune({ name = "back", arguments = arguments, candidates = { call } }).trials
    )
  end)

  it("lists why each loser lost, and the host lives", function()
    local result = tuning.run({ HOW = { 1, 2, 3, 4, 5, 6, 7, 0 } }, { timeout = 0.5 })
    assert.equal("double HOW=0", result.winner.name)
    local statuses, reasons = by_name(result.rows, "status"), by_name(result.rows, "reason")
    for how, expected in ipairs {
      { "unbuilt", "no such thing" },
      { "crashed", "SIGSEGV" },
      { "hung", "over 0.5 s" },
      { "crashed", "ended the process, with status 0" },
      { "wrong", "32 of the 64 elements of 'y' are wrong: element 32 is nan" },
      { "wrong", "writes outside 'y'" },
      { "wrong", "changes 'x'" },
    } do
      assert.equal(expected[1], statuses["double HOW=" .. how])
      assert.matches(expected[2], reasons["double HOW=" .. how])
    end
  end)

  it("rejects a fast candidate that writes half, even straight after a right one", function()
    local spec = tuning.spec { HOW = { 0, 5 } }
    spec.arguments.y.output = nil
    assert.equal("wrong", kiln.tune(spec).rows[2].status)
  end)

  it("says why for each, if all lose", function()
    local failure = box.failure(tuning.run, { HOW = { 1, 2, 5 } })
    assert.same({ "tune", 3 }, { failure.kind, #failure.rows })
    assert.matches("HOW=1: unbuilt.*no such thing.*HOW=2: crashed.*HOW=5: wrong", failure.message)
  end)

  it("blames a crash on its cause, and not on who met it", function()
    local result = tuning.run(nil, {
      candidates = {
        {
          space = { SETS_TRAP = { true, false } },
          call = function(a, p)
            if p.SETS_TRAP then rawset(_G, "trap", true) end
            if not p.SETS_TRAP and rawget(_G, "trap") and not rawget(_G, "safe") then os.exit(3) end
            rawset(_G, "safe", not p.SETS_TRAP or rawget(_G, "safe"))
            tuning.reference(a)
          end,
        },
      },
    })
    assert.same({}, by_name(result.rows, "reason"))
  end)

  it("does not rerun the good candidates for each one that crashes", function()
    local tally = box.folder .. "/tally"
    local function call(a, p)
      if p.N % 2 == 0 then os.exit(3) end
      local file = assert(io.open(tally, "a"))
      file:write(rawget(_G, p.N) and "" or "x")
      file:close()
      rawset(_G, p.N, true)
      tuning.reference(a)
    end
    local space = { N = { 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 } }
    tuning.run(nil, { candidates = { { call = call, space = space } } })
    assert.is_true(#disk.read(tally) <= 3 * 6) -- once before a crash, once after, and on a retry
  end)

  it("keeps nothing that a candidate prints", function()
    local function call()
      error(require("kiln.base.core").real_path "/proc/self/fd/1", 0)
    end
    local failure = box.failure(tuning.run, nil, { candidates = { call } })
    assert.equal("/dev/null", failure.rows[1].reason)
  end)

  it("does not count loading against the timeout", function()
    local header = [[#include <unistd.h>
      __attribute__((constructor)) static void start(void) { usleep(700000); }]]
    local candidates = { { kernel = tuning.kernel { header = header }, grid = 1 } }
    assert.equal("timed", tuning.run(nil, { candidates = candidates, timeout = 0.5 }).winner.status)
  end)

  it("does not drop a candidate whose first run was held up", function()
    local source = "static int runs; if (!NAP && !runs++) usleep(100000);\n" .. tuning.SOURCE
    local kernel = tuning.kernel { source = source }
    local candidates = { { kernel = kernel, grid = 1, space = { NAP = { 10, 0 } } } }
    assert.equal("double NAP=0", tuning.run(nil, { candidates = candidates }).winner.name)
  end)

  it("rejects a candidate that is right only on its first run", function()
    local source = "static float sums[64]; for (int i = 0; i < n; i++) y[i] = sums[i] += 2 * x[i];"
    local candidates = { { kernel = tuning.kernel { source = source }, grid = 1 } }
    local failure = box.failure(tuning.run, nil, { candidates = candidates })
    assert.matches("right at first, but on a later run 64 of the 64", failure.message)
  end)

  it("takes kernels, templates, requests and functions together", function()
    local template = kiln.template {
      name = "fused",
      grid = function(p)
        return math.ceil(p.n / p.BLOCK)
      end,
      source = [[
        $(signature("x[n]", "y[n]"))
        $(tile("i", BLOCK))
          $(store("y", { "i" }, load("x", { "i" })))
        $(done())]],
    }
    local library = kiln.load("c", {
      source = "void twice(float *x, float *y, int n) { while (n--) y[n] = 2 * x[n]; }",
      functions = { twice = "void (float *, float *, int)" },
    })
    local spec = tuning.spec {}
    spec.arguments.two = { type = "fp32", shape = 1, fill = 2 }
    spec.candidates = {
      spec.candidates[1],
      {
        template = template,
        backend = "cpp",
        epilogue = "value * two",
        space = { BLOCK = { 16, 48 } },
      },
      {
        backend = "c",
        request = {
          source = "void scale(float *x, float *y, int n) { while (n--) y[n] = BY * x[n]; }",
          functions = { scale = "void (float *, float *, int)" },
        },
        space = { BY = { 2, 3 } },
        call = function(loaded, a)
          loaded.scale(a.x.data, a.y.data, a.n)
        end,
      },
      false,
      function(a)
        library.twice(a.x.data, a.y.data, a.n)
      end,
      { name = "mistaken", call = error },
    }
    local lost = by_name(kiln.tune(spec).rows, "reason")
    assert.same({ "c BY=3", "mistaken" }, require("kiln.base.plain").sorted_keys(lost))
    for _, name in ipairs { "double", "fused BLOCK=48", "c BY=2", "function 5" } do
      local x, y = ffi.new("float[3]", 1, 2, 3), ffi.new "float[3]"
      spec.winner = name
      kiln.tune(spec) { x = x, y = y, two = ffi.new("float[1]", 2) }
      assert.equal(6, y[2], name)
    end
  end)

  it("takes a backend that the script registers, and settings that it patches", function()
    kiln.backend {
      name = "times",
      options = { by = { type = "number" } },
      settings = { sign = { type = "number", default = 1, doc = "" } },
      plan = function(request)
        local by = request.by * kiln.config.times.sign
        return kiln.submit("lua", { source = ("return function(x) return x * %d end"):format(by) })
      end,
    }
    local family = { backend = "times", space = { BY = { 2, -2 } } }
    function family.request(p)
      return { by = p.BY }
    end
    function family.call(times, a)
      for i = 0, a.n - 1 do
        a.y:pointer()[i] = times(a.x:pointer()[i])
      end
    end
    local result = kiln.config.patch(
      { times = { sign = -1 } },
      tuning.run,
      nil,
      { candidates = { family } }
    )
    assert.equal("times BY=-2", result.winner.name)
  end)

  it("is narrowed by constraints, patterns and a cap", function()
    local function names(fields, where)
      local spec = tuning.spec({ NAP = { 0, 1, 2, 3, 4 } }, fields)
      spec.candidates[1].where, spec.candidates[1].parameters = where, { HOW = 0 }
      return table
        .concat(require("kiln.base.plain").sorted_keys(by_name(kiln.tune(spec).rows, "name")))
        :gsub("%D", "")
    end
    assert.equal("12", (names({}, function(p, a)
      return p.HOW == 0 and p.NAP > 0 and p.NAP * 32 <= a.n
    end)))
    assert.equal(
      "03",
      (names { only = { "=0$", "[34]" }, except = "4", reference = "double NAP=4" })
    )
    assert.equal("024", (names { cap = 3 }))
    assert.matches("leave no candidate", box.failure(names, { only = "nothing" }).message)
  end)

  it(
    "samples the candidates that a search passes through less than its winner, which is checked again",
    function()
      local result = tuning.run({ NAP = { 0, 10, 40, 80, 160 } }, { strategy = "descent" })
      local start = { by_name(result.rows, "status"), by_name(result.rows, "samples") }
      assert.same({ "dropped", 3 }, { start[1]["double NAP=40"], start[2]["double NAP=40"] })
      assert.same({ "double NAP=0", "timed" }, { result.winner.name, result.winner.status })
      assert.is_true(result.winner.samples >= 7)
      local source =
        "static float sums[64]; for (int i = 0; i < n; i++) y[i] = sums[i] += 2 * x[i];"
      local family =
        { kernel = tuning.kernel { source = source }, grid = 1, space = { NAP = { 0, 1 } } }
      local failure =
        box.failure(tuning.run, nil, { candidates = { family }, strategy = "descent" })
      assert.matches("right at first, but on a later run", failure.message)
    end
  )

  it("keeps to a budget, with a strategy of the caller's", function()
    local function backwards(search)
      for i = #search.candidates, 1, -1 do
        search.measure { search.candidates[i] }
      end
    end
    local result = tuning.run(
      { NAP = { 0, 1, 2, 40 } },
      { strategy = backwards, budget = { trials = 2 } }
    )
    assert.same({ "double NAP=2", 2 }, { result.winner.name, #result.rows })
    result = tuning.run({ HOW = { 2, 0 }, NAP = { 5, 6, 7, 8, 9 } }, { budget = { seconds = 0 } })
    assert.same({ "double HOW=0 NAP=5", 6 }, { result.winner.name, #result.rows })
  end)

  it("takes thousands of candidates", function()
    local values = {}
    for i = 1, 100 do
      values[i] = i
    end
    local family = { call = tuning.reference, space = { A = values, B = values } }
    local fields = { candidates = { family }, strategy = "random", budget = { trials = 5 } }
    assert.equal(5, #tuning.run(nil, fields).rows)
  end)

  it("names the mistake in what it is given", function()
    for message, fields in pairs {
      ["did you mean 'strategy'"] = { stratgy = "random" },
      ["did you mean 'descent'"] = { strategy = "decent" },
      ["'timeout' cannot be %-1"] = { timeout = -1 },
      ["did you mean 'seconds'"] = { budget = { second = 1 } },
      ["a 'kernel' and its 'grid'"] = { candidates = { tuning.kernel() } },
      ["needs a 'grid'"] = { candidates = { { kernel = tuning.kernel() } } },
      ["two candidates called 'f'"] = {
        candidates = { { name = "f", call = print }, { name = "f", call = print } },
      },
      ["reference 'doubel' is no candidate, as 'double' is"] = { reference = "doubel" },
      ["'x' has the size m"] = { arguments = { x = { type = "fp32", shape = "m" } } },
      ["size of 'x' is not known"] = { arguments = { x = ffi.cast("float *", 64) } },
      ["'x' needs a type"] = { arguments = { x = { shape = 4 } } },
      ["its reference failed: .*nil value"] = { arguments = { n = 1 }, candidates = { print } },
      ["changes none of its arguments"] = {
        reference = function() end,
        arguments = { x = ffi.new "int[1]" },
        candidates = { print },
      },
    } do
      local failure = box.failure(tuning.run, {}, fields)
      assert.matches(message, tostring(failure))
      assert.equal("usage", failure.kind, message)
    end
    assert.matches("'space' is like", box.failure(tuning.run, { NAP = {} }).message)
    assert.matches("NAP has the value 1 twice", box.failure(tuning.run, { NAP = { 1, 1 } }).message)
    assert.matches("is no Lua pattern", box.failure(tuning.run, {}, { only = "[a" }).message)
    assert.matches("not a boolean", box.failure(tuning.run, {}, { except = { true } }).message)
  end)

  it("passes over a first candidate that is false", function()
    local result = tuning.run(nil, { candidates = { false, tuning.reference } })
    assert.equal("function 2", result.winner.name)
  end)
end)

describe("verifying", function()
  it("with no reference compares all candidates with each other", function()
    assert.equal(
      "double HOW=0",
      tuning.run({ HOW = { 1, 2, 0 } }, { reference = false }).winner.name
    )
    local failure = box.failure(tuning.run, { HOW = { 5, 0 }, NAP = { 1 } }, { reference = false })
    assert.matches("'double HOW=5 NAP=1' and 'double HOW=0 NAP=1' disagree", failure.message)
  end)

  it("with no reference compares candidates that passed apart", function()
    tuning.run({ HOW = { 0 } }, { reference = false })
    tuning.run({ HOW = { 5 } }, { reference = false })
    local failure = box.failure(tuning.run, { HOW = { 5, 0 } }, { reference = false })
    assert.matches("disagree", failure.message)
  end)

  it("can be turned off", function()
    local spec = tuning.spec({ HOW = { 5 } }, { reference = false })
    spec.verify = false
    assert.equal("double HOW=5", kiln.tune(spec).winner.name)
  end)

  it("refuses a fill or a value that its type does not hold", function()
    for message, argument in pairs {
      ["`fill` of 'k' gives 0.5, which i32 cannot hold"] = { type = "i32", shape = 1, fill = 0.5 },
      ["'k' is of type u8, and cannot be 256"] = { type = "u8", value = 256 },
    } do
      local spec = tuning.spec {}
      spec.arguments.k = argument
      assert.matches(message, box.failure(kiln.tune, spec).message, 1, true)
    end
  end)

  it("refuses a reference that adds to a blank output", function()
    local failure = box.failure(tuning.run, {}, {
      reference = function(a)
        for i = 0, a.n - 1 do
          a.y:pointer()[i] = a.y:pointer()[i] + 1
        end
      end,
    })
    assert.matches("all NaN; if it adds to that, give it `fill = 0`", failure.message)
  end)

  --- Whether a candidate that gives `got` passes, where the reference gives `want`.
  local function passes(element, want, got, tolerance)
    local function writer(list)
      return function(a)
        local _, set = require("kiln.tune.numbers").access(element, a.y.data)
        for i, value in ipairs(list) do
          set(i - 1, value)
        end
      end
    end
    local arguments = { y = { type = element, shape = #want, output = true } }
    local spec =
      { name = "near", arguments = arguments, reference = writer(want), tolerance = tolerance }
    spec.candidates = { writer(got) }
    local ok, failure = pcall(kiln.tune, spec)
    assert(ok or failure.kind == "tune", tostring(failure))
    return ok
  end

  it("allows for rounding, in keeping with the type and the other results", function()
    assert.is_true(
      passes("fp32", { 100, 200, 300, 400, 0, 0 / 0 }, { 100.001, 200, 300, 400, 0.001, 0 / 0 })
    )
    assert.is_false(passes("fp32", { 1e-8, 2e-8 }, { 0, 0 }))
    assert.is_false(
      passes("fp32", { -1e9, -1e9, -1e9, -1e9, -1e9, 0.5 }, { -1e9, -1e9, -1e9, -1e9, -1e9, 0.6 })
    )
    assert.is_false(passes("fp32", { 1, math.huge }, { 1, 3 }))
    assert.is_false(passes("fp64", { 1 }, { 1.000001 }))
    assert.is_true(passes("fp16", { 1 }, { 1.005 }))
    assert.is_true(passes("fp32", { 1 }, { 1.005 }, 0.01))
  end)

  it("holds integers exact, unless told", function()
    local large = ffi.new("int64_t", 2 ^ 60)
    assert.is_false(passes("i64", { large }, { large + 1 }))
    assert.is_false(passes("i64", { large * 7 }, { large * -7 }))
    assert.is_true(passes("u8", { 5, 6 }, { 6, 5 }, { absolute = 1 }))
  end)

  it("leaves scratch memory out", function()
    local spec = tuning.spec { HOW = { 7 } }
    spec.arguments.x.scratch = true
    assert.equal("timed", kiln.tune(spec).winner.status)
  end)
end)

describe("the arguments", function()
  it("are copies, laid out and overlapping as the caller's are", function()
    local memory = ffi.new("int[6]", 1, 2, 3, 4, 5, 6)
    local function check(a)
      local all, odd = a.all:pointer(), a.odd:pointer()
      assert(odd == all + 1 and a.odd.strides[1] == 2 and all[5] == 6 and all[0] == 1)
      assert(
        a.counted:pointer()[3] == 10
          and a.counted:pointer()[1] == 30
          and a.wide == ffi.new("uint64_t") - 1
      )
      assert(a.third == 1 / 3 and a.flag == false)
      all[0] = 9
    end
    local arguments =
      { all = memory, odd = kiln.tensor(memory, { shape = 3, strides = 2, offset = 1 }) }
    arguments.wide, arguments.third, arguments.flag = ffi.new("uint64_t") - 1, 1 / 3, false
    arguments.counted = { type = "i16", shape = { 2, 3 }, strides = { 1, 3 } }
    function arguments.counted.fill(index)
      return index * 10
    end
    assert.equal(
      "timed",
      kiln.tune({ name = "views", arguments = arguments, candidates = { check } }).winner.status
    )
    assert.equal(1, memory[0])
  end)
end)

describe("a device's candidates", function()
  local function spec_for(kind, space)
    local kernel = kiln.jit {
      backend = kind,
      name = "double",
      parameters = { "x", "y", "n", { "BLOCK", constant = true } },
      block = "BLOCK",
      source = "long i = program_id(0) * BLOCK + thread_id(0); if (i < n) y[i] = 2 * x[i];",
    }
    local family = { kernel = kernel, space = space }
    function family.grid(a)
      return math.floor(a.n / a.BLOCK)
    end
    return tuning.spec(nil, { candidates = { family } })
  end

  for kind, place in pairs { opencl = "opencl", cuda = "a CUDA #gpu", rocm = "rocm" } do
    needing(kind)("on " .. place .. " are checked against the host, and compete with it", function()
      local spec, device = spec_for(kind, { BLOCK = { 16, 48 } }), gpu.device(pending, kind)
      spec.candidates[2] =
        { name = "host", kernel = tuning.kernel(), grid = 1, parameters = { NAP = 200 } }
      spec.arguments.x = device:buffer("float", 64):write(ffi.new("float[64]", 3))
      local result = kiln.tune(spec)
      gpu.skip_on_mock(pending)
      assert.same({ "double BLOCK=16", kind }, { result.winner.name, result.winner.device })
      assert.matches("element 48 is nan, not 6", by_name(result.rows, "reason")["double BLOCK=48"])
      assert.is_number(by_name(result.rows, "seconds").host)
      local y, stream = device:buffer("float", 64), device:stream()
      result { x = spec.arguments.x, y = y, n = 64, stream = stream }
      assert.equal(6, y:read(nil, stream)[63])
    end)
  end

  needing "cuda"(
    "are shared among GPUs, each with a process, events and a flushed cache",
    function()
      stand_in.install(box, "cuda")
      box:setenv("GPU_ALIKE", 1)
      local folder = box.folder
      local function note(a)
        local calls = require "ffi".load(os.getenv "KILN_CUDA_DRIVER")
        require "support.stand_in"
        local file = io.open(("%s/calls-%d"):format(folder, a.y.device.index), "a")
        file:write(require("kiln.base.core").pid(), "\n", ffi.string(calls.gpu_calls()))
        file:close()
      end
      local family = { call = note, device = "cuda", space = { N = { 1, 2 } } }
      local spec =
        tuning.spec(nil, { reference = false, devices = { 0, 1 }, candidates = { family } })
      spec.verify = false
      assert.same({}, by_name(kiln.tune(spec).rows, "reason"))
      local first, second = disk.read(box:path "calls-0"), disk.read(box:path "calls-1")
      assert.are_not.equal(first:match "%d+", second:match "%d+")
      assert.matches("cuEventElapsedTime.*cuMemcpy[^\n]*\n[^\n]*\n?cuEventRecord", second)
    end
  )

  it("lose if there is no such device", function()
    box:setenv("KILN_CUDA_DRIVER", box:path "none.so")
    local spec = tuning.spec {}
    spec.candidates[2] = { name = "gpu", device = "cuda", call = print }
    assert.same({ double = "timed", gpu = "unbuilt" }, by_name(kiln.tune(spec).rows, "status"))
  end)
end)

describe("reports", function()
  local NAME = '=cmd|<script>"x",&'

  local function odd_result()
    local family = { name = NAME, space = { ["<b>"] = { "-a", "+<i>" }, size = { -1, 2 } } }
    function family.call(a, p)
      if p.size == 2 and p["<b>"] == "-a" then error("<img>\n\255", 0) end
      tuning.reference(a)
    end
    return tuning.run(nil, { name = "</title>", candidates = { family } })
  end

  it("rank the fastest, and say who lost", function()
    local text = tostring(tuning.run { HOW = { 0, 1 }, NAP = { 0, 20 } })
    assert.matches("^doubling: n=64 x=fp32%[64%] y=fp32%[64%] on ", text)
    assert.matches("100%%  double HOW=0 NAP=0\n.* ms +%d+%%  double HOW=0 NAP=20\n", text)
    assert.matches("unbuilt  double HOW=1 NAP=0: [^\n]*no such thing", text)
  end)

  it("keep text as text in CSV, JSON and HTML", function()
    local result = odd_result()
    for _, ending in ipairs { "csv", "json", "html" } do
      result:save("report." .. ending)
    end
    local script =
      "import csv,json,sys; print(json.dumps(list(csv.DictReader(open('report.csv', newline='')))))"
    local rows = json.decode(kiln.run({ "python3", "-c", script }).stdout)
    assert.same({ 4, "'" .. NAME .. " <b>=-a size=2", "'-a", "2", "<img>\n\u{fffd}" }, {
      #rows,
      rows[4].name,
      rows[4]["<b>"],
      rows[4].size,
      rows[4].reason,
    })
    assert.equal(NAME .. " <b>=-a size=2", json.decode(disk.read "report.json").rows[4].name)
    local page = disk.read "report.html"
    for _, markup in ipairs { "<script", "<img", "<i>", "<title></title>", "http", "\255" } do
      assert.is_nil(page:find(markup, 1, true), markup)
    end
    assert.same({ 2, 6 }, { select(2, page:gsub("<svg", "")), select(2, page:gsub("<circle", "")) })
    assert.matches(
      "ends in .csv, .json or .html",
      box.failure(result.save, result, "report.txt").message
    )
  end)
end)
