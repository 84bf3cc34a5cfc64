-- Inputs and outputs that have no end: links that lead back or multiply, pipes and huge files.
local kiln = require "kiln"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local function leave(script, timeout)
  local request = { steps = { { "sh", "-c", script } }, outputs = { "out" }, timeout = timeout }
  return select(2, kiln.submit("command", request):try(60))
end

it("cycles of links among the inputs are followed once, and hide no edit", function()
  box:write("in/a/file", "1")
  probe.link("..", box:path "in/a/top")
  probe.link("..", box:path "in/b/top")
  probe.link("self", box:path "in/self")
  probe.notices(probe.script("echo 1", { inputs = { "in" } }), 1, function()
    box:write("in/a/file", "2")
  end, 1)
end)

it("a cycle of links in an output is an error that says so", function()
  local failure = leave "mkdir -p out/in; ln -s .. out/in/a; ln -s .. out/in/b"
  assert.matches("the output out holds a cycle of links", failure.message)
end)

it("an output whose links multiply without a cycle stops at the timeout", function()
  local failure = leave(
    "mkdir d0; for i in $(seq 30); do mkdir d$i; for n in a b; do ln -s ../d$((i-1)) d$i/$n; done; done; ln -s d30 out",
    1
  )
  assert.equal("timeout", failure.kind)
  assert.matches("did not finish within 1 s", failure.message)
end)

it("a huge input or output is not hashed past the timeout", function()
  require("support.process").run { "truncate", "-s", "1T", "huge" }
  for _, script in ipairs { "head -c1 " .. box:path "huge" .. " >out", "truncate -s 1T out" } do
    assert.equal("timeout", leave(script, 1).kind)
  end
end)

it("a named pipe in place of a step's file is not waited for", function()
  local steps =
    { { "mkfifo", "in", "deps", depfile = "deps" }, { "cat", stdin = "in", stdout = "out" } }
  local future = kiln.submit("command", { steps = steps, outputs = { "out" } })
  assert.equal("", future:wait(30):read())
end)
