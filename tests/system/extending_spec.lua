-- A backend, a remote store and a search strategy can each be written outside kiln's tree.
local bundles = require "support.bundles"
local disk = require "support.disk"
local fleet = require "support.fleet"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local BACKEND = [[
  local kiln = require "kiln"
  return {
    name = "sorted",
    options = { file = { type = "path", required = true } },
    plan = function(request)
      return { steps = { { "sort", request.file, stdout = "out" } }, outputs = { "out" } }
    end,
    load = function(artifact) return kiln.files.read(artifact:path()) end,
  }]]

local STORE = [[
  local function exchange(store, operations)
    for _, operation in ipairs(operations) do
      local path = store.folder .. "/" .. operation.kind .. operation.name
      local file, reason = io.open(path, operation.verb == "get" and "rb" or "wb")
      if operation.verb == "get" then
        operation.answer = file and file:read "*a"
      elseif not (file and file:write(operation.value)) then
        operation.refusal = reason or "there is no room"
      end
      if file then file:close() end
    end
  end
  return { open = function(address) return { folder = address.path, exchange = exchange } end }]]

local STRATEGY = "return function(search) search.measure { search.candidates[%d] } end"

before_each(function()
  box:setenv("KILN_PLUGIN_PATH", box:path "mine")
end)

it("a backend is cached, and never stale", function()
  box:write("mine/sorted.lua", BACKEND)
  local script = [[
    local artifact = kiln.build("sorted", { file = "words" })
    io.write(artifact:load(), artifact.outcome)]]
  box:write("words", "b\na\n")
  assert.equal("a\nb\ncompiled", box:run(script))
  assert.equal("a\nb\ncached", box:run(script))
  box:write("words", "c\na\n")
  assert.equal("a\nc\ncompiled", box:run(script))
end)

describe("a backend in a folder", function()
  local INIT = [[
    local kiln = require "kiln"
    local prelude = kiln.files.read(kiln.plugin_file "formula/prelude.h")
    return {
      name = "formula",
      options = { expression = { type = "string", required = true } },
      plan = function(request)
        local source = prelude .. require("kiln.plugins.formula.text.body").wrap(request.expression)
        return kiln.submit("c", { source = source, functions = { f = "void (int *)" } })
      end,
      examples = { good = { expression = "1" }, bad = { expression = "(" } },
    }]]
  local HELPER = [[return { wrap = function(expression)
    return "void f(int *y) { *y = K + %d + " .. expression .. "; }" end }]]
  local CALL = [[local y = require("ffi").new "int[1]"
    kiln.load("formula", { expression = "1" }).f(y) print(y[0])]]

  before_each(function()
    box:write("mine/formula/init.lua", INIT)
    box:write("mine/formula/text/body.lua", HELPER:format(20))
    box:write("mine/formula/prelude.h", "#define K 300\n")
  end)

  it("finds its helpers and its data", function()
    assert.equal("321", box:run(CALL))
    box:write("mine/formula/text/body.lua", "return = =")
    assert.matches("body.lua:1:", box:run(("print(pcall(function() %s end))"):format(CALL)))
    for path, message in pairs { ["none/x"] = "no none/init.lua", formula = "a path such as" } do
      assert.matches(message, box:run(("print(pcall(kiln.plugin_file, %q))"):format(path)))
    end
  end)

  it("has its own helpers when it replaces a built-in backend", function()
    box:write("mine/cuda/init.lua", 'return require "kiln.plugins.cuda.nvcc"')
    box:write("mine/cuda/nvcc.lua", 'return { name = "cuda", plan = error }')
    assert.equal("nil", box:run 'print(next(kiln.options "cuda"), nil)':match "^%a+")
  end)

  it("lends its helpers to a step's script", function()
    box:write(
      "mine/formula/step.lua",
      'require "kiln" io.write(require("kiln.plugins.formula.text.body").wrap "x")'
    )
    local script = [[
      kiln.backend { name = "step", plan = function()
        local step = { kiln.program, "run", kiln.plugin_file "formula/step.lua", stdout = "out" }
        local env = { KILN_PLUGIN_PATH = kiln.plugin_file "formula/.." }
        return { steps = { step }, outputs = { "out" }, env = env }
      end }
      print(kiln.build("step", {}):read())]]
    assert.matches("K + 20 + x", box:run(script), 1, true)
  end)

  it("passes kiln plugin check, by its name or its path", function()
    box:setenv("KILN_PLUGIN_PATH", box:path "elsewhere")
    for _, path in ipairs { "mine/formula", "mine/formula/", "mine/formula/init.lua" } do
      local ran = box:kiln("plugin", "check", path)
      assert.equal(0, ran.status, ran.stdout .. ran.stderr)
    end
    box:setenv("KILN_PLUGIN_PATH", box:path "mine")
    assert.equal(0, box:kiln("plugin", "check", "formula").status)
  end)

  it("is tuned, even by a reference that captures a helper", function()
    local script = [[
      local helper = require "kiln.plugins.formula.text.body"
      print(kiln.tune {
        name = "formula",
        arguments = { y = { type = "int32", shape = 1, output = true } },
        reference = function(a) a.y:pointer()[0] = 301 + helper.wrap(""):match "K . (%d+)" end,
        candidates = { {
          backend = "formula",
          request = { expression = "1" },
          call = function(library, a) library.f(a.y:pointer()) end,
        } },
      }.outcome)]]
    assert.equal("tuned", box:run(script))
  end)

  it("has its helpers' code in the key of a memo that uses them", function()
    local script = [[
      local wrap = require("kiln.plugins.formula.text.body").wrap
      print((kiln.memo("text", function() return wrap "x" end)))]]
    assert.matches("20", box:run(script))
    box:write("mine/formula/text/body.lua", HELPER:format(50))
    assert.matches("50", box:run(script))
  end)

  it("is served from a bundle until a helper or a data file is edited", function()
    assert.equal("321", bundles.round_trip(box, CALL))
    for _, name in ipairs { "text/body.lua", "prelude.h" } do
      local original = disk.read(box:path("mine/formula/" .. name))
      box:write("mine/formula/" .. name, (original:gsub("0", "5")))
      assert.matches(name, bundles.serve(box, CALL):wait().stderr, 1, true)
      box:write("mine/formula/" .. name, original)
    end
  end)
end)

it("a store carries entries between nodes, and a broken one costs a warning", function()
  box:write("mine/stores/s3.lua", STORE)
  box:write("mine/stores/broken.lua", "return = =")
  probe.define(box:path "value.h", 1)
  disk.make_folder(box:path "nodes")
  disk.make_folder(box:path "bucket")
  local url = "s3://" .. box:path "bucket"
  assert.equal("1 compiled, sum 1", fleet.build(box, url))
  assert.equal("1 remote, sum 1", fleet.build(box, url))
  assert.matches("^1 compiled, sum 1; .*broken.lua:1:", fleet.build(box, "broken://here"))
end)

it("a strategy searches, and again once its file is edited", function()
  local script = [[
    package.path = "mine/?.lua;" .. package.path
    local result = require("support.tuning").run({ NAP = { 20, 0 } }, { strategy = require "one" })
    print(result.outcome .. " " .. result.winner.name)]]
  box:write("mine/one.lua", STRATEGY:format(1))
  assert.equal("tuned double NAP=20", box:run(script))
  assert.equal("recalled double NAP=20", box:run(script))
  box:write("mine/one.lua", STRATEGY:format(2))
  assert.equal("tuned double NAP=0", box:run(script))
end)
