-- A memo's key includes its function's code, and what that function captures.
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

--- Runs a memo of the `compute` that a text defines, in a new process. Returns its value and
--- outcome.
local function run(text)
  return box:run(
    text .. '\nlocal value, report = kiln.memo("k", compute) print(value, report.outcome)'
  )
end

describe("a memo is computed again after an edit to", function()
  for what, text in pairs {
    ["its code"] = "local function compute() return @ end",
    ["a function that it calls"] = [[
      local function inner() return @ end
      local function middle() return inner() end
      local function compute() return middle() end]],
    ["a global function"] = "function helper() return @ end function compute() return helper() end",
    ["a captured number"] = "local n = @ local function compute() return n end",
    ["a captured table"] = "local t = { { @ } } local function compute() return t[1][1] end",
    ["a captured structure"] = [[
      local s = require("ffi").new("struct { int n; }", @)
      local function compute() return s.n end]],
    ["a captured array of structures"] = [[
      local list = require("ffi").new("struct { int n; }[2]", { { 0 }, { @ } })
      local function compute() return list[1].n end]],
    ["a captured complex number"] = [[
      local z = require("ffi").new("complex", 0, @)
      local function compute() return z.im end]],
    ["a field that only an inner function reads"] = [[
      local t = { a = 0, b = @ }
      local function compute() return t.a + (function() return t.b end)() end]],
    ["a field that it reads by a variable"] = [[
      local t, name = { a = 0, b = @ }, "b"
      local function compute() return t.a + t[name] end]],
    ["an inherited field"] = [[
      local t = setmetatable({}, { __index = { n = @ } })
      local function compute() return t.n end]],
    ["a value that it changes"] = "local n = @ - 1 local function compute() n = n + 1 return n end",
    ["a count that it keeps in a local"] = [[
      local n = @ - 1
      local function compute() local id = n + 1 n = id return id end]],
    ["a count that one branch replaces"] = [[
      local n, resets = @ - 1, false
      local function compute() local id = n + 1 n = id if resets then id = 0 end return id end]],
    ["a function added to one of Lua's modules"] = [[
      function table.first() return @ end
      local function compute() return table.first() end]],
    ["a method added to strings"] = [[
      function string.first() return @ end
      local function compute() return ("text"):first() end]],
    ["a preloaded module"] = [[
      function package.preload.helper() return @ end
      local function compute() return (require "helper") end]],
    ["a library that it calls"] = [[
      local f = kiln.load("c", { source = "int f() { return @; }", functions = { f = "int ()" } }).f
      local function compute() return f() end]],
  } do
    it(what, function()
      assert.equal("1\tmiss", run((text:gsub("@", 1))))
      assert.equal("2\tmiss", run((text:gsub("@", 2))))
      assert.equal("1\thit", run("-- It has moved.\n\n" .. text:gsub("@", 1)))
    end)
  end

  it("which variable a function within it captures", function()
    local text =
      "local function compute() local a, b = 1, 2 return (function() return %s end)() end"
    assert.equal("1\tmiss", run(text:format "a"))
    assert.equal("2\tmiss", run(text:format "b"))
  end)

  for how, text in pairs {
    captures = 'local m = require "helper" local function compute() return m.f() end',
    requires = 'local function compute() return require("helper").f() end',
    ["requires through a local"] = [[
      local import = require
      local function compute() return import("helper").f() end]],
    is = 'local compute = require("helper").f',
  } do
    it("a module that it " .. how, function()
      for _, step in ipairs { "1\tmiss", "1\thit", "2\tmiss" } do
        box:write("helper.lua", ("return { f = function() return %s end }"):format(step:sub(1, 1)))
        assert.equal(step, run('package.path = "./?.lua;" .. package.path ' .. text))
      end
    end)
  end
end)

it("a field that a memo's function cannot read does not count", function()
  local text = "local t = { 1, %d } g = { n = 2, m = t } function compute() return t[1] + g.n end"
  assert.equal("3\tmiss", run(text:format(1)))
  assert.equal("3\thit", run(text:format(2)))
end)

it("a counter or a flag that a memo's function only sets does not count", function()
  local calls, has_run = 0, false
  for _, n in ipairs { 1, 2, 3, 1, 2, 3 } do
    kiln.memo(n, function()
      calls = calls + 1
      has_run = true
      return n
    end)
  end
  assert.same({ 3, true }, { calls, has_run })
end)

it("a table with objects for keys counts by what they hold, and not by their addresses", function()
  local text = [[
    local set = {}
    for i = %s do set[{ i }] = true end
    local function compute() return next(set) ~= nil end]]
  assert.equal("true\tmiss", run(text:format "1, 20"))
  assert.equal("true\thit", run(text:format "20, 1, -1"))
  assert.equal("true\tmiss", run(text:format "2, 21"))
end)

it("a memo that captures kiln's objects hits in another process", function()
  local text = [[
    local kiln = require "kiln"
    local future = kiln.submit("c", { source = "int n;" })
    local kernel = kiln.jit { backend = "c", name = "k", parameters = { "x" }, source = "*x = 4;" }
    local x = kiln.tensor("i32", { shape = 1 })
    local template = kiln.template { name = "t", source = "", grid = function() return 1 end }
    local function compute()
      kernel[1](x)
      return future:wait() and template and x:pointer()[0]
    end
    local value, report = kiln.memo("k", compute) print(value, report.outcome)]]
  box:write("main.lua", text)
  assert.equal("4\tmiss", box:run 'dofile "main.lua"')
  assert.equal("4\thit", box:run 'dofile "main.lua"')
end)

it("a memo that calls a tuned kernel hits in another process, until the kernel changes", function()
  local text = [[
    local parameters = { "x", { "B", constant = true } }
    local kernel = kiln.jit { backend = "c", name = "k", parameters = parameters, source = "*x = %d;" }
    local tuned = kernel:tune { space = { B = { 1 } }, verify = false }
    local function compute()
      local x = kiln.tensor("i32", { shape = 1 })
      tuned[1](x)
      return x:pointer()[0]
    end]]
  assert.equal("1\tmiss", run(text:format(1)))
  assert.equal("1\thit", run(text:format(1)))
  assert.equal("2\tmiss", run(text:format(2)))
end)

describe("a memo depends on the header of a variant that was built before it ran", function()
  for what, form in pairs {
    ["in a kernel"] = { "", "kernel[1]" },
    ["in a tuned kernel"] = { ":tune { space = { B = { 1 } }, verify = false }", "kernel[1]" },
    ["in a kernel that has been given its grid"] = { "[1]", "kernel" },
  } do
    it(what, function()
      local template = [[
        local kernel = kiln.jit {
          backend = "c",
          name = "k",
          parameters = { "x", { "B", constant = true, default = 1 } },
          flags = { "-include", "n.h" },
          source = "*x = N;",
        }%s
        local function compute()
          local x = kiln.tensor("i32", { shape = 1 })
          %s(x)
          return x:pointer()[0]
        end
        compute()]]
      local text = template:format(unpack(form))
      box:write("n.h", "#define N 1\n")
      assert.equal("1\tmiss", run(text))
      assert.equal("1\thit", run(text))
      box:write("n.h", "#define N 2\n")
      assert.equal("2\tmiss", run(text))
      assert.equal("2\thit", run(text))
    end)
  end
end)

it("a change that a memo's function makes to its own captures does not count", function()
  local calls, log = 0, {}
  local function compute()
    calls = calls + 1
    log[calls] = kiln.build("lua", { source = "return 1" }).key
  end
  for _, key in ipairs { "a", "b", "a", "b" } do
    kiln.memo(key, compute)
  end
  assert.same({ 2, 2 }, { calls, #log })
end)

it("a change that another task makes during the computation counts", function()
  local n = 1
  local function compute()
    local seen = n
    coroutine.yield()
    return seen
  end
  local first = kiln.task(kiln.memo, "k", compute)
  n = 2
  assert.equal(1, first:wait())
  assert.equal(2, kiln.task(kiln.memo, "k", compute):wait())
end)
