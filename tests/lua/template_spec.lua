-- Tests kiln.template's rendering, layouts, calls and errors, and that every backend agrees.
local disk = require "support.disk"
local dlpack = require "support.dlpack"
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

local function tiles(p)
  return math.ceil((p.M or p.N or 1) / p.BLOCK), p.M and math.ceil(p.N / p.BLOCK) or 1
end

local function define(source)
  return kiln.template { name = "k", source = source, grid = tiles, parameters = { BLOCK = 4 } }
end

local COPY = [[
  $(signature("x[N]", "out[N]"))
  $(tile("i", BLOCK))
    $(store("out", "i", load("x", "i")))
  $(done())
]]

local MATMUL = [[
  $(signature("A[M, K]", "B[K, N]", "C[M, N]"))
  $(tile("i", BLOCK, "j", BLOCK))
    $(let("sum", working("A"), 0))
    $(loop("k", 0, K))
      sum += $(load("A", { "i", "k" })) * $(load("B", { "k", "j" }));
    $(done())
    $(store("C", { "i", "j" }, "sum"))
  $(done())
]]

local BACKWARDS = [[
  $(signature("x[L]", "out[N]"))
  $(let("digits", "fp32", 0))
  $(loop("k", "L - 1", -1, -2))
    digits = digits * 10 + $(load("x", "k"));
  $(done())
  $(store("out", 0, "digits"))
  $(store("out", 1, load("x", 1)))
  $(store("out", 2, load("x", 5, { other = 0.5, type = "fp32" })))
  $(store("out", 3, load("x", -1, { other = -math.huge, type = "fp32" })))
  $(store("out", 4, 9))
]]

local function layout(name, ...)
  return { type = name, shape = { ... } }
end

local ROWS = { x = layout("fp32", "N"), out = layout("fp32", "N") }

local function instantiate(source, arguments, extra)
  local spec = extra or {}
  spec.backend, spec.arguments = spec.backend or "c", arguments
  return define(source):instantiate(spec)
end

local function refused(text, ...)
  local failure = box.failure(...)
  assert.equal("usage", failure.kind, tostring(failure))
  assert.matches(text, failure.message, 1, true)
end

local function tensor(name, values, shape, strides)
  local array = ffi.new(kiln.dtype(name).c .. "[?]", #values, values)
  return kiln.tensor(array, { shape = shape or #values, strides = strides })
end

local function listed(array, count)
  local list = {}
  for i = 1, count do
    list[i] = type(array[i - 1]) == "boolean" and array[i - 1] or tonumber(array[i - 1]) or false
  end
  return list
end

--- Defines the tests of what an instance computes. `options` are those that choose its backend.
---@param kind? string the kind of device that runs it, if any
local function computes(it, options, kind)
  --- Runs an instance on arguments that are host tensors, and gives the bits of one as a list.
  local function run(source, named, output, extra)
    local spec, given, buffers = extra or {}, {}, {}
    for field, value in pairs(options) do
      spec[field] = value
    end
    local device = kind and gpu.device(pending, kind)
    for name, value in pairs(named) do
      given[name] = value
      if device and type(value) == "table" then
        buffers[name] = device:buffer("uint8_t", ffi.sizeof(value.source))
        buffers[name]:write(ffi.cast("uint8_t *", value.source))
        given[name] = kiln.tensor(
          buffers[name],
          { type = value.type, shape = value.shape, strides = value.strides }
        )
      end
    end
    instantiate(source, spec.arguments or named, spec)(given)
    gpu.skip_on_mock(pending)
    local out = named[output]
    if device then ffi.copy(out.source, buffers[output]:read(), ffi.sizeof(out.source)) end
    return listed(out.source, ffi.sizeof(out.source) / kiln.dtype(out.type).size)
  end

  local function map(epilogue, from, values, to)
    local out = kiln.tensor(ffi.new(kiln.dtype(to).c .. "[?]", #values))
    return run(COPY, { x = tensor(from, values), out = out }, "out", { epilogue = epilogue })
  end

  it("does not round a value whose type only the compiler knows", function()
    local source = [[
      $(signature("x[N]", "wide[N]", "out[M]"))
      $(store("out", 0, load("x", 0) .. " + 1"))
      $(store("out", 1, cast(load("x", 0), "fp64") .. " + 0.5"))
      $(store("out", 2, load("wide", 0) .. " + 2"))
    ]]
    local named = { x = tensor("i32", { 2 ^ 24 }), wide = tensor("fp32", { 2 ^ 24 }) }
    named.out = tensor("fp32", { 0, 0, 0 })
    assert.same({ 1, 0.5, 2 }, run(source, named, "out", { epilogue = "value - 16777216" }))
  end)

  --- Checks several epilogues in one kernel, each on its own value, since a build takes long.
  local function choose(cases, from, to)
    local epilogue, values, numbers = "0", {}, {}
    for i, case in ipairs(cases) do
      epilogue = ("where(case == %d, %s, %s)"):format(i, case[1], epilogue)
      values[i], numbers[i] = case[2], i
    end
    local named =
      { x = tensor(from, values), case = tensor("i32", numbers), out = tensor(to, numbers) }
    for i, result in ipairs(run(COPY, named, "out", { epilogue = epilogue })) do
      local expected, tolerance = cases[i][3], to == "fp64" and 1e-14 or 1e-6
      assert.near(
        expected,
        result,
        math.abs(expected) * tolerance,
        cases[i][1] .. " of " .. values[i]
      )
    end
  end

  it(
    "multiplies strided matrices of sizes that come with the call, and fuses an epilogue",
    function()
      local arguments = {
        A = layout("fp32", "M", 3),
        B = { type = "fp32", shape = { 3, "columns" }, strides = { 1, "pitch" } },
        C = { type = "fp32", shape = { "M", "N" }, strides = { 6, 1 } },
        bias = layout("fp32", "N"),
        sum = layout("i32", "M", 1), -- The template has a variable of this name.
        alpha = { type = "fp32" },
        unused = layout("fp8e5", "U"),
      }
      local named = {
        A = tensor("fp32", { 1, 2, 3, -4, -5, -6 }, { 2, 3 }),
        B = tensor(
          "fp32",
          { 1, 0, 0, 9, 0, 1, 0, 9, 0, 0, 1, 9, 1, 1, 1, 9, -1, 0, 0 },
          { 3, 5 },
          { 1, 4 }
        ),
        C = tensor("fp32", { 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7 }, { 2, 5 }, { 6, 1 }),
        bias = tensor("fp32", { 0, 0.5, 0, 0, 0 }),
        sum = tensor("i32", { 0, 10 }, { 2, 1 }),
        alpha = 2,
      }
      local extra = { arguments = arguments, epilogue = "relu(alpha * value + bias + sum)" }
      assert.same({ 2, 4.5, 6, 12, 0, 7, 2, 0.5, 0, 0, 18, 7 }, run(MATMUL, named, "C", extra))
    end
  )

  it("gives an epilogue of integers fractions where they are due", function()
    choose({
      { "value / 2", 7, 3.5 },
      { "1 / 2 * value", -7, -3.5 },
      { "value * 0.5", 3, 1.5 },
      { "sqrt(value)", 2, math.sqrt(2) },
      { "(value > 0) + (value > 1) + (value > 9)", 5, 2 },
      { "(value < 0) - (value > 0)", 5, -1 },
      { "-(value > 0) * 3", 5, -3 },
      { "(value and 2) + (not value) + (0 or value != 4)", 4, 1 },
      { "(0.5 < 1 and value) + (0.5 and value) + (0.5 > 1)", 4, 2 },
      { "2 - 3 - value * -2 / 4", 8, 3 },
      { "value * value", 100000, 1e10 },
      { "abs(value) + min(value, 2) + clamp(value, -1, 1)", -3, -1 },
      { "sigmoid(value)", 0, 0.5 },
    }, "i32", "fp32")
  end)

  for _, float in ipairs { "fp32", "fp64" } do
    it("has an epilogue's functions to the precision of " .. float, function()
      local cases = {
        { "round(value)", 2.5, 2 },
        { "round(value)", -3.5, -4 },
        { "round(value) + ceil(value) + floor(value)", 1.75, 5 },
        { "value + 0.1", 0, 0.1 },
        { "log(value) + exp(value)", 2, math.log(2) + math.exp(2) },
        { "gelu(value)", 1, 0.8413447460685429 },
        { "silu(value)", 2, 2 / (1 + math.exp(-2)) },
      }
      for _, x in ipairs { 1e-20, -1e-5, 0.4921875, 0.5, -3, 1e30, -1e30 } do
        cases[#cases + 1] = { "tanh(value)", x, math.tanh(x) }
      end
      choose(cases, float, float)
    end)
  end

  it("quantises in floating point, and saturates", function()
    local values = { 0.26, -0.26, 0.125, 100, -100, 0 / 0 }
    assert.same({ 5, -5, 2, 127, -128, 0 }, map("round(value * 20)", "fp32", values, "i8"))
    assert.same({ 2 ^ 31 - 1, -2 ^ 31, -2 }, map("value", "fp32", { 3e9, -1 / 0, -2.75 }, "i32"))
    assert.same({ 0, 255, 12 }, map("value * 3", "i32", { -1, 86, 4 }, "u8"))
    assert.same({ 0, 2 ^ 64, 2 ^ 63 }, map("value", "fp32", { -1, 1e30, 2 ^ 63 }, "u64"))
    assert.same({ true, false }, map("value / 4", "i8", { 1, 0 }, "i1"))
  end)

  it("keeps integers exact, and a NaN through max", function()
    assert.same({ 2 ^ 30 + 1, 1 }, map("relu(value) + 1", "i32", { 2 ^ 30, -5 }, "i32"))
    assert.same({ 2, 0 }, map("(max(value, 0) != max(value, 0)) * 2", "fp32", { 0 / 0, 1 }, "i64"))
  end)

  it("converts fp16 and bf16, rounding to even", function()
    for name, case in pairs {
      fp16 = {
        { 1 + 2 ^ -11, 1 + 3 * 2 ^ -11, -2 },
        { 0x3c00, 0x3c02, 0xc000 },
        { 1, 1 + 2 ^ -9, -2 },
      },
      bf16 = {
        { 1 + 2 ^ -8, 1 + 3 * 2 ^ -8, -2 },
        { 0x3f80, 0x3f82, 0xc000 },
        { 1, 1 + 2 ^ -6, -2 },
      },
    } do
      local narrow = kiln.tensor(tensor("u16", { 0, 0, 0 }), { type = name })
      assert.same(case[2], run(COPY, { x = tensor("fp32", case[1]), out = narrow }, "out"))
      assert.same(case[3], run(COPY, { x = narrow, out = tensor("fp32", { 0, 0, 0 }) }, "out"))
    end
  end)

  it("loops backwards, and masks constant and negative indices", function()
    local named =
      { x = tensor("i32", { 1, 2, 3, 4, 5 }), out = tensor("fp32", { 0, 0, 0, 0, 0 }, 4) }
    assert.same({ 531, 2, 0.5, -math.huge, 0 }, run(BACKWARDS, named, "out"))
    local arguments = { x = layout("i32", "L"), out = layout("fp32", "N") }
    assert.same(
      { 531, 2, 0.5, -math.huge, 0 },
      run(BACKWARDS, named, "out", { arguments = arguments })
    )
  end)
end

--- This template has a mistake after a loop, and after a helper that takes several lines.
local MISTAKE, MISTAKE_LINE =
  [[
$(signature("x[N]", "out[N]"))
$(tile("i", BLOCK))
  % for _ = 1, 3 do
  $(store("out",
          "i", load("x", "i")))

  % end
  $(let("y", "fp32", "nowhere"))
$(done())
]], 8

local function places_mistakes(it, options)
  it("names the template's line in a compiler's error", function()
    local file = box:write("mistake.kt", MISTAKE)
    local spec = { arguments = ROWS, epilogue = "tanh(value)", parameters = { BLOCK = 4 } }
    for field, value in pairs(options) do
      spec[field] = value
    end
    local instance = kiln.template({ name = "k", file = file, grid = tiles }):instantiate(spec)
    local _, keywords = instance:bind { x = "*fp32", out = "*fp32", N = 4 }
    local failure = options.interpret
        and box.failure(instance, { x = tensor("fp32", { 1 }), out = tensor("fp32", { 1 }) })
      or select(2, instance.kernel:warm(keywords):try())
    assert.matches("mistake%.kt:" .. MISTAKE_LINE .. "%D[^\n]*nowhere", failure.message)
  end)
end

local function compiles(it, options)
  it("compiles every function and conversion for " .. options.arch, function()
    for _, kinds in ipairs { { "fp16", "bf16" }, { "bf16", "fp16" }, { "fp64", "i8" } } do
      local from, to = unpack(kinds)
      local arguments =
        { A = layout(from, "M", "K"), B = layout(from, "K", 64), C = layout(to, "M", 64) }
      arguments.bias = layout("fp32", 64)
      local epilogue = "round(tanh(value) + gelu(bias) / sqrt(log(K))) * (value > 0 and not bias)"
      local spec = { backend = options.backend, arch = options.arch, epilogue = epilogue }
      local instance = instantiate(MATMUL, arguments, spec)
      local _, keywords = instance:bind {
        A = "*" .. from,
        B = "*" .. from,
        C = "*" .. to,
        bias = "*fp32",
        M = 5,
        K = 7,
      }
      assert.equal("compiled", instance.kernel:warm(keywords):wait().artifact.outcome)
    end
  end)

  it("compiles a backward loop and constant indices for " .. options.arch, function()
    local spec = { backend = options.backend, arch = options.arch }
    local instance =
      instantiate(BACKWARDS, { x = layout("i32", "L"), out = layout("fp32", 4) }, spec)
    local _, keywords = instance:bind { x = "*i32", out = "*fp32", L = 5 }
    assert.equal("compiled", instance.kernel:warm(keywords):wait().artifact.outcome)
  end)

  places_mistakes(it, options)
end

for _, backend in ipairs { "c", "cpp", "opencl" } do
  describe("on " .. backend .. ", an instance", function()
    local kind = backend == "opencl" and backend or nil
    computes(needing(backend), { backend = backend, block = kind and 3 }, kind)
    places_mistakes(needing(backend), { backend = backend })
  end)
end

for backend, arch in pairs { cuda = "sm_80", rocm = "gfx90a" } do
  describe("on " .. backend .. ", an instance", function()
    compiles(needing(backend), { backend = backend, arch = arch })
  end)
end

describe("on a CUDA #gpu, an instance", function()
  computes(needing "cuda", { backend = "cuda", block = 3 }, "cuda")
end)

require "support.triton"(getfenv(), box, function(it)
  describe("on a CUDA #gpu, an instance", function()
    computes(it, { backend = "triton" }, "cuda")
  end)
  computes(it, { backend = "triton", interpret = true })
  places_mistakes(it, { backend = "triton", interpret = true })
  compiles(it, { backend = "triton", arch = "sm_80" })

  it("takes Triton's own blocks as indices, and its options as parameters", function()
    local source = [[
      $(signature("A[M, K]", "B[K, N]", "C[M, N]"))
      i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
      a, b = $(load("A", { "i", "j" }, { type = "fp16" })), $(load("B", { "i", "j" }, { type = "fp16" }))
      $(store("C", { "i", "j" }, "tl.dot(a, b)"))
    ]]
    local square = layout("fp16", 20, 20)
    local spec = {
      backend = "triton",
      arch = "sm_80",
      parameters = { BLOCK = 32, num_warps = 2 },
      epilogue = "relu(value)",
    }
    local instance = instantiate(source, { A = square, B = square, C = square }, spec)
    local _, keywords = instance:bind { A = "*fp16", B = "*fp16", C = "*fp16" }
    local artifact = instance.kernel:warm(keywords):wait().artifact
    assert.equal(2, artifact:metadata().num_warps)
    assert.matches("mma.sync", disk.read(artifact:path "kernel.ptx"), 1, true)
  end)

  it("computes addresses in 64 bits", function()
    local huge =
      { x = { type = "i8", shape = { 2 ^ 20 }, strides = { 2 ^ 20 } }, out = layout("i8", 2 ^ 20) }
    local instance = instantiate(COPY, huge, { backend = "triton", arch = "sm_80" })
    local _, keywords = instance:bind { x = "*i8", out = "*i8" }
    local ptx = disk.read(instance.kernel:warm(keywords):wait().artifact:path "kernel.ptx")
    assert.matches("shl%.b64%s+%%rd%d+, %%rd%d+, 20;", ptx)
  end)
end)

needing "cuda"("NVRTC compiles an epilogue on a value whose type only it knows", function()
  local source = '$(signature("x[N]", "out[N]"))\n$(store("out", 0, "x[0]"))'
  local arguments = { x = layout("fp16", 4), out = layout("fp32", 4) }
  local spec = { backend = "cuda", compiler = "nvrtc", arch = "sm_90", epilogue = "relu(value)" }
  local instance = instantiate(source, arguments, spec)
  local _, keywords = instance:bind { x = "*fp16", out = "*fp32" }
  assert.equal("compiled", instance.kernel:warm(keywords):wait().artifact.outcome)
end)

describe("a template", function()
  local function rendered(source, parameters)
    return instantiate(
      '$(signature("x[N]"))\n' .. source,
      { x = layout("fp16", 5) },
      { parameters = parameters }
    ).source
  end

  it("is not loaded until it is called for", function()
    assert.equal("nil", box:run 'io.write(tostring(package.loaded["kiln.kernel.template"]))')
    assert.is_true(require("kiln.kernel.template").is_template(define(COPY)))
    assert.is_false(require("kiln.kernel.template").is_template {})
  end)

  it("has loops, conditions, parameters and its layouts' sizes and types", function()
    local source =
      "% for _, n in ipairs(LIST) do\n  % if n > 1 then\n$(n / 2) $(-n) $(OFF)\n  % end\n% end"
    assert.equal("1 (-2) 0\n1.5 (-3) 0", rendered(source, { LIST = { 1, 2, 3 }, OFF = false }))
    assert.equal(
      "5 1 fp16 float c 4294967296",
      rendered '$(N) $(rank "x") $(dtype "x") $(typename(working "x")) $(language) $(2 ^ 32)'
    )
    local sizes = '$(signature "x")$(size("x", 2)) $(stride("x", 1)) $(stride("x", 2))'
    assert.equal(
      "given_n (given_n * 3) 3",
      instantiate(sizes, { x = layout("i8", 2, "n", 3) }).source
    )
  end)

  it("renders the same with a byte-order mark and CRLF", function()
    local file = box:write("windows.kt", "\239\187\191" .. MISTAKE:gsub("\n", "\r\n"))
    local spec = { backend = "c", arguments = ROWS, parameters = { BLOCK = 4 } }
    local clean = define(MISTAKE):instantiate(spec).source
    assert.equal(
      clean,
      kiln.template({ name = "k", file = file, grid = tiles }):instantiate(spec).source
    )
    assert.equal(clean, define(disk.read(file)):instantiate(spec).source)
  end)

  it("names the line of a mistake in rendering", function()
    refused("template k:3: 'BLOK' is not defined; did you mean 'BLOCK'?", rendered, "\n$(BLOK)")
    refused(
      "template k:5: 'y' is not defined",
      rendered,
      "% for _ = 1, 2 do\na\n% end\n% if y then\n% end"
    )
    refused(
      "template k:2: expected a number, a string or a boolean, not nil",
      rendered,
      "$(math.nothing)"
    )
    refused("template k:3: unexpected symbol", rendered, "a\n% if then")
    refused("template k:2: the signature has no argument 'y'", rendered, '$(load("y", 0))')
    refused("'x' has 1 dimensions, and was given 2 indices", rendered, '$(load("x", { 0, 0 }))')
    refused("did you mean 'masked'?", rendered, '$(load("x", 0, { mask = false }))')
    refused("C has no arithmetic on fp16", rendered, '$(load("x", 0, { type = "fp16" }))')
    refused("a whole number other than 0", rendered, '$(loop("k", 0, 4, 0))')
    refused("needs a $(done())", rendered, '$(loop("k", 0, 4))')
    refused("needs a signature", instantiate, "", ROWS)
    refused("'arguments' has no 'out'", instantiate, COPY, { x = ROWS.x })
    refused(
      "only Triton's templates can load and store fp8e5",
      instantiate,
      COPY,
      { x = layout("fp8e5", 1), out = ROWS.out }
    )
  end)

  it("refuses a division by zero", function()
    for _, source in ipairs {
      "$(8 / Z)",
      "$(8 % Z)",
      '$(load("x", 8 / Z))',
      "% for _ = 1, 8 / Z do\n% end",
      "% if 8 % Z == 0 then\n% end",
    } do
      refused("division by zero", rendered, source, { Z = 0 })
    end
    refused("template k:3: division by zero", rendered, "\n% if 8 / -Z ^ 2 then\n% end", { Z = 0 })
  end)

  it("leaves the meaning of Lua's divisions, strings and comments alone", function()
    assert.equal("2 (-1) 6 1", rendered "$(8 / 2 / 2) $(4 / -2 ^ 2) $(9 / 3 * 2) $(7 % #'abc')")
    assert.equal([[a/b "%d / 1/2]], rendered [=[a/b $("\"%d") $([[/]]) $('1/2' --[[ ' / ]])]=])
    assert.equal("(-(float)kiln_infinity)", rendered "$(-1 / 0)")
  end)

  it("refuses a NaN, and a loop that does not end", function()
    refused("template k:2: a value is NaN", rendered, "$(math.huge - math.huge)")
    refused("template k:3: this loop does not end", rendered, "% while true do\na\n% end")
  end)

  it("keeps its globals to one rendering, and defines none in the host", function()
    local template = define '$(signature("x[N]"))\n% if BLOCK == 4 then g = 1 end\n$(g)'
    local spec = { backend = "c", arguments = ROWS }
    assert.equal("1", template:instantiate(spec).source)
    spec.parameters = { BLOCK = 8 }
    refused("'g' is not defined", template.instantiate, template, spec)
    local script = [[
      kiln.template { name = "k", source = "", grid = print }
      io.write(tostring(rawget(_G, "warn")))]]
    assert.equal("nil", box:run(script))
    assert.equal("2", rendered "$(table.pack(table.unpack { 5, 6 }).n)")
  end)

  it(
    "in a script has errors name the script's line, and keys that do not name the script",
    function()
      local script = [=[
      local template = require("kiln").template { name = "k", grid = function() return 1 end, source = [[
        $(signature("x"))
        x[0] = $(VALUE);
      ]] }
      local function run(value)
        local arguments = { x = require("kiln").tensor("i32", { shape = 1 }) }
        return template:instantiate { backend = "c", arguments = arguments, parameters = { VALUE = value } }(arguments)
      end
      print(run(1).artifact.outcome, select(2, pcall(run, "nowhere")), select(2, pcall(run)))]=]
      assert.matches("^compiled", box:kiln("run", box:write("a/one.lua", script)).stdout)
      local said = box:kiln("run", box:write("b/two.lua", "\n" .. script)).stdout
      assert.matches(
        "^cached.*b/two%.lua:4:[^\n]*nowhere.*b/two%.lua:4: 'VALUE' is not defined",
        said
      )
    end
  )

  it("serves an outside backend that has a dialect", function()
    local cpp = require("kiln.engine.backends").get "cpp"
    local backend =
      { name = "outside", options = cpp.options, plan = cpp.plan, load = cpp.load, jit = cpp.jit }
    kiln.backend(backend)
    refused("outside has no dialect", instantiate, COPY, ROWS, { backend = "outside" })
    function backend.dialect()
      return require("kiln.plugins.lib.dialects.c").new "cpu"
    end
    local out = tensor("fp32", { 0 })
    instantiate(COPY, ROWS, { backend = "outside" }) { x = tensor("fp32", { 3 }), out = out }
    assert.equal(3, out:pointer()[0])
  end)
end)

describe("an epilogue", function()
  it("is refused if it is malformed", function()
    for epilogue, message in pairs {
      ["0 < value < 1"] = "comparisons do not chain",
      ["max(value)"] = "max takes 2 arguments, not 1",
      ["relu(value, 1)"] = "relu takes 1 argument, not 2",
      ["rellu(value)"] = "did you mean 'relu'?",
      ["valeu"] = "did you mean 'value'?",
      ["value +"] = "expected a number, a name or '(', not the end",
      ["value % 2"] = "expected an operator, not '%'",
      ["(value"] = "expected ')'",
      ["1.5f"] = "not '1.5f'",
      ["1e999"] = "too large",
    } do
      refused(message, instantiate, COPY, ROWS, { epilogue = epilogue })
    end
  end)

  it("is refused if it cannot be fused", function()
    local arguments = {
      x = layout("i32", 4),
      out = layout("i32", 4),
      bias = layout("i32", 3),
      wide = layout("i32", 1, 4),
    }
    refused(
      "dimension 1 of 'bias' is 3, and must be 4",
      instantiate,
      COPY,
      arguments,
      { epilogue = "bias" }
    )
    refused(
      "'wide' has more dimensions than 'out'",
      instantiate,
      COPY,
      arguments,
      { epilogue = "wide" }
    )
    local source = '$(signature("x", "out"))$(store("out", 0, "1 + 1"))'
    refused(
      "needs the type of what is stored",
      instantiate,
      source,
      arguments,
      { epilogue = "value" }
    )
    source = source:gsub('1"', '1", { epilogue = false }')
    refused("needs a store", instantiate, source, arguments, { epilogue = "value" })
  end)
end)

describe("a call of an instance", function()
  it("is the launch that bind describes", function()
    local instance, out = instantiate(COPY, ROWS), ffi.new "float[6]"
    local grid, keywords =
      instance:bind { x = ffi.new("const float[6]", 2), out = out, N = 5, other = 1 }
    assert.same({ 2, 1 }, grid)
    assert.equal(instance.kernel:warm(keywords):wait(), instance.kernel[grid](keywords))
    assert.same({ 2, 2, 2, 2, 2, 0 }, listed(out, 6))
    instance { x = dlpack.floats("DLTensor", out, { 0 }), out = out }
    instance { x = ffi.new("float[6]", 3), out = ffi.cast("void *", out) }
    assert.same({ 3, 3, 3, 3, 3, 3 }, listed(out, 6))
  end)

  it("adds a layout's offset to plain memory, and not to a tensor", function()
    local arguments = { x = { type = "fp32", shape = 2, strides = -1, offset = 3 }, out = ROWS.out }
    local instance, x, out =
      instantiate(COPY, arguments), ffi.new("float[4]", 1, 2, 3, 4), ffi.new "float[2]"
    instance { x = x, out = out }
    assert.same({ 4, 3 }, listed(out, 2))
    instance { x = kiln.tensor(x, { shape = 2, strides = -1, offset = 1 }), out = out }
    assert.same({ 2, 1 }, listed(out, 2))
  end)

  it("reaches beyond 2^31 elements", function()
    local x =
      kiln.tensor(kiln.tensor("i8", { shape = 2 ^ 31 + 1 }), { shape = 3, strides = 2 ^ 30 })
    local named = { x = x, out = tensor("i8", { 1, 1, 1 }) }
    x:pointer()[2 ^ 31] = 7
    instantiate(COPY, named)(named)
    assert.same({ 0, 0, 7 }, listed(named.out:pointer(), 3))
  end)

  it("is refused if it contradicts the layouts", function()
    local instance, two = instantiate(COPY, ROWS), tensor("fp32", { 1, 2 })
    local function call(x, size)
      return instance { x = x, out = two, N = size }
    end
    refused("k: the argument 'x' is missing", call)
    refused("'x' holds i32, and its layout has fp32", call, tensor("i32", { 1, 2 }))
    refused("'x' has 2 dimensions, and its layout has 1", call, tensor("fp32", { 1, 2 }, { 1, 2 }))
    refused("dimension 1 of 'out' is 2, and must be N = 3", call, tensor("fp32", { 1, 2, 3 }))
    refused("dimension 1 of 'x' is 2, and must be N = 1", call, two, 1)
    refused("the size 'N' cannot be 1.5", call, two, 1.5)
    refused("stride 1 of 'x' is 2, and must be 1", call, tensor("fp32", { 1, 2, 3 }, 2, 2))
    refused("'x' has 1 elements, and its layout reaches from 0 to 1", call, ffi.new "float[1]")
    refused("the size 'N' is missing", instance, { x = two:pointer(), out = two:pointer() })
    local apart = instantiate(COPY, { x = layout("fp32", "a"), out = layout("fp32", "b") })
    refused("'out' is 2, and must be N = 1", apart, { x = tensor("fp32", { 1 }), out = two })
    refused(
      "'out' is 3, and must be N = 2",
      instantiate,
      COPY,
      { x = two, out = layout("fp32", 3) }
    )
    refused(
      "has no field 'stride'",
      instantiate,
      COPY,
      { x = two, out = { type = "fp32", stride = 1 } }
    )
  end)
end)
