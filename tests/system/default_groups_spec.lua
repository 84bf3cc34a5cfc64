-- kiln.jit and tuning ask for groups, and what they store does not depend on a kernel's company.
local kiln = require "kiln"
local probe = require "support.probe"
local together = require "support.together"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)

before_each(function()
  box:setenv("KILN_JOBS", 1)
end)

describe("variants that are warmed together", function()
  local function define(fields)
    fields.name = "fill"
    fields.parameters = { "x", { "N", constant = true } }
    fields.source = fields.source or "x[program_id(0)] = N;"
    return kiln.jit(fields)
  end

  --- Warms three variants, and gives the size of their group.
  local function warm(kernel)
    local variants = kiln.wait(together(function()
      return { kernel:warm("*i32", 1), kernel:warm("*i32", 2), kernel:warm("*i32", 3) }
    end))
    return variants[1].artifact.group_size
  end

  local function value(kernel, n)
    local x = kiln.tensor("i32", { shape = 4 })
    kernel[4](x, n)
    return x:pointer()[3]
  end

  for _, pair in ipairs { "c gcc", "c clang", "cpp g++", "cpp clang++" } do
    local backend, compiler = pair:match "(%S+) (%S+)"
    it("are a group with " .. compiler, function()
      local kernel = define { backend = backend, compiler = compiler, header = "#include <math.h>" }
      assert.equal(3, warm(kernel))
      assert.same({ 1, 2, 3 }, { value(kernel, 1), value(kernel, 2), value(kernel, 3) })
    end)
  end

  it("are a group in C++ with a header of the user's", function()
    local include = ('#include "%s"'):format(box:write("h.h", "#define V 10\n"))
    probe.age()
    assert.equal(3, warm(define { backend = "cpp", header = include }))
  end)

  it("are built alone under group = false", function()
    assert.is_nil(warm(define { backend = "c", group = false }))
  end)

  it("cannot use the header that follows their body", function()
    local kernel = define { backend = "cpp", source = "x[0] = sizeof(std::exception_ptr) + N;" }
    assert.equal("compile", box.failure(warm, kernel).kind)
  end)

  it("outlive their entries, but not an edit to their header", function()
    local header = box:write("h.h", "#define V 10\n")
    probe.age()
    local include = ('#include "%s"'):format(header)
    local source = "x[program_id(0)] = V + N;"
    local kernel = define { backend = "c", header = include, source = source, flags = { "-g" } }
    assert.equal(3, warm(kernel))
    assert.equal(14, kiln.config.patch({ cache_dir = box:path "other" }, value, kernel, 4))
    box:write("h.h", "#define V 20\n")
    assert.matches("has changed since it was first called", box.failure(value, kernel, 5).message)
  end)
end)

describe("tuning's candidates", function()
  --- With debugging information, a candidate's bytes are sure to depend on its company.
  local function spec(naps, fields)
    local request = {
      source = [[#include <unistd.h>
        #include <h.h>
        void run(float *x, float *y, int n) {
          for (int i = 0; i < n; i++) y[i] = 2 * x[i];
          if (NAP) usleep(NAP * PER_NAP);
        }]],
      functions = { run = "void (float *, float *, int)" },
      flags = { "-g" },
      include_dirs = box.folder,
    }
    for field, value in pairs(fields or {}) do
      request[field] = value
    end
    local function call(library, a)
      library.run(a.x:pointer(), a.y:pointer(), a.n)
    end
    local family = { backend = "c", request = request, call = call, space = { NAP = naps } }
    return tuning.spec(nil, { candidates = { family } })
  end

  local function tune(settings, ...)
    return kiln.config.patch(settings, kiln.tune, spec(...))
  end

  local function tune_together(...)
    local given = spec(...)
    local before = kiln.stats().grouped
    local result = together(function()
      return { kiln.task(kiln.tune, given) }
    end)[1]:wait()
    return result, kiln.stats().grouped - before
  end

  before_each(function()
    box:write("h.h", "#define PER_NAP 1000\n")
    probe.age()
  end)

  it("are a group, unless they say otherwise", function()
    local result, grouped = tune_together { 20, 0, 30 }
    assert.same({ "tuned", "c NAP=0", 3 }, { result.outcome, result.winner.name, grouped })
    assert.equal(0, select(2, tune_together({ 21, 31 }, { group = false })))
  end)

  it(
    "have a winner that is valid wherever it is compiled again, until its source changes",
    function()
      tune_together { 20, 0, 30 }
      assert.equal("recalled", tune({}, { 20, 0, 30 }).outcome)
      local exported = kiln.winners.export()
      local elsewhere = { cache_dir = box:path "other", tune = "never" }
      kiln.config.patch(elsewhere, kiln.winners.import, exported)
      assert.equal("recalled", tune(elsewhere, { 20, 0, 30 }).outcome)
      box:write("h.h", "#define PER_NAP 1000\nint added;\n")
      assert.matches("has changed", box.failure(tune, elsewhere, { 20, 0, 30 }).message)
    end
  )

  it("are not tuned again when their entries are lost, but are when a loser changes", function()
    local SCRIPT = [[
      local tuning = require "support.tuning"
      local header = '#include <unistd.h>\n#include "%s"'
      local kernel = tuning.kernel { group = true, flags = { "-g" }, header = header }
      local candidates = { { kernel = kernel, grid = 1, space = { NAP = { 20, 0, 30, 40 } } } }
      print(kiln.tune(tuning.spec(nil, { candidates = candidates })).outcome)]]
    local script = SCRIPT:format(box:write("nap.h", "#define usleep(n) usleep(n)\n"))
    probe.age()
    assert.equal("tuned", box:run(script))
    box:kiln("cache", "clear"):output()
    assert.equal("recalled", box:run(script))
    box:write("nap.h", "#define usleep(n) usleep(n + 1)\n")
    assert.equal("tuned", box:run(script))
  end)
end)
