-- Chains of plans, in which each is the fallback of the one before. Each plan copies one of the
-- user's files, and fails if that is empty or missing.
local calls = require "support.calls"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local BACKEND = [[
  local kiln = require "kiln"
  local function plan_for(request, name, fallback)
    local path = request.cwd .. "/" .. name
    local script = 'echo "ran $1"; test -s "$0" && cat "$0" >out'
    return {
      steps = { { "sh", "-c", script, path, name } },
      inputs = { path },
      outputs = { "out" },
      tentative = name == "quick",
      fallback = fallback,
    }
  end
  kiln.backend {
    name = "chain",
    options = { is_impossible = { type = "boolean" } },
    plan = function(request)
      return plan_for(request, "quick", function()
        if request.is_impossible then kiln.fail("usage", "impossible") end
        return plan_for(request, "full", function() return plan_for(request, "last") end)
      end)
    end,
  }
  local counts = { miss = 0, failure = 0 }
  for event in pairs(counts) do
    kiln.on(event, function() counts[event] = counts[event] + 1 end)
  end
]]
local BUILD = [[
  local artifact, failure = kiln.submit("chain", {}):try()
  local result = artifact and artifact:read() or failure.kind .. " " .. (failure.log or ""):gsub("\n", "")
  print(("%s; %d misses, %d failures"):format(result, counts.miss, counts.failure))]]

local function write(quick, full, last)
  box:write("quick", quick)
  box:write("full", full)
  box:write("last", last)
end

local function run(script, env)
  return box:run(BACKEND .. script, { env = env })
end

describe("a plan's fallback", function()
  it("is built only if the plan fails, which is remembered until an edit", function()
    write("", "b", "c")
    assert.equal("b; 2 misses, 0 failures", run(BUILD))
    assert.equal("b; 0 misses, 0 failures", run(BUILD))
    box:write("full", "")
    assert.equal("c; 2 misses, 0 failures", run(BUILD))
    assert.equal("c; 0 misses, 0 failures", run(BUILD))
    box:write("quick", "a")
    assert.equal("a; 1 misses, 0 failures", run(BUILD))
  end)

  it("leaves one failure, the first that is not tentative", function()
    write("", "", "")
    assert.equal("compile ran full; 3 misses, 1 failures", run(BUILD))
    assert.equal("compile ran full; 0 misses, 1 failures", run(BUILD))
    assert.equal("compile ran full; 3 misses, 1 failures", run(BUILD, { KILN_CACHE = 0 }))
  end)

  it("is not built after the plan has run out of memory", function()
    calls.install()
    local script = [[
      kiln.backend {
        name = "greedy",
        options = {},
        plan = function(request)
          local script = 'ulimit -v 50000; "$0" allocate 100; exit 1'
          return {
            steps = { { "sh", "-c", script, request.cwd .. "/calls" } },
            outputs = { "out" },
            fallback = function() return { steps = { { "touch", "out" } }, outputs = { "out" } } end,
          }
        end,
      }
      local _, failure = kiln.submit("greedy", {}):try()
      print(failure.kind, failure.message:match "[^\n]*")]]
    assert.equal("system\tgreedy kernel failed: sh failed: Cannot allocate memory", run(script))
  end)

  it("is found at once where failures are not cached", function()
    write("", "b", "c")
    assert.equal("b; 2 misses, 0 failures", run(BUILD, { KILN_WATCH = 0 }))
    assert.equal("b; 0 misses, 0 failures", run(BUILD, { KILN_WATCH = 0 }))
  end)

  it("comes from a remote cache or a bundle, where compiling is forbidden", function()
    write("", "", "c")
    local remote = "file://" .. box:path "remote"
    local script = box:write("build.lua", BACKEND .. BUILD)
    box:setenv("KILN_REMOTE", remote)
    box:kiln("bundle", "record", "all.kiln", "--", kiln.program, "run", script)
    box:setenv("KILN_COMPILE", "never")
    assert.matches("^c;", run(BUILD, { KILN_CACHE_DIR = box:path "second" }))
    box:setenv("KILN_REMOTE", "")
    assert.matches("^miss", run(BUILD, { KILN_CACHE_DIR = box:path "third" }))
    local env = { KILN_CACHE_DIR = box:path "third", KILN_BUNDLE = box:path "all.kiln" }
    assert.matches("^c;", box:run(("dofile %q"):format(script), { env = env }))
  end)

  it("is followed by a dry run", function()
    local dry_run = [[
      print(kiln.plan("chain", {}).steps[1][5], #kiln.explain("chain", {}) == 0)]]
    write("", "b", "c")
    assert.equal("quick\tfalse", run(dry_run))
    run(BUILD)
    assert.equal("full\ttrue", run(dry_run))
    write("", "", "")
    assert.equal("full\tfalse", run(dry_run))
    run(BUILD)
    assert.equal("full\ttrue", run(dry_run))
  end)

  it("does not hide the plan's failure if it cannot be planned", function()
    local script = [[print((select(2, kiln.submit("chain", { is_impossible = true }):try())))]]
    write("", "b", "c")
    assert.matches("impossible.*ran quick", run(script))
    box:write("quick", "a")
    assert.equal("nil", run(script))
  end)
end)
