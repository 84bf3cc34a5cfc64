-- Tests a kiln that runs inside a step of another kiln, and shares its cache.
local disk = require "support.disk"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local INNER = [[
  local probe = require "support.probe"
  local build = probe.kernel("#include <a.h>", { include_dirs = { arg[1] .. "/first", arg[1] .. "/second" } })
  local value, outcome = build():match "(%d+) (%a+)"
  local outcomes = io.open(arg[1] .. "/outcomes", "a")
  outcomes:write(outcome, " ")
  outcomes:close()
  print(value)]]

-- Builds the outer step, which runs INNER in a kiln.
local function outer(env)
  env = env or {}
  env[1], env[2] = "KILN_*", "LUA_PATH"
  for _, name in ipairs(require("kiln.plugins.lib.cc").env) do
    table.insert(env, name) -- The inner key is then the same as it would be outside.
  end
  return probe.script(("'%s' run $BOX/inner.lua $BOX"):format(disk.kiln), { env = env })
end

local function build_inner_alone(env)
  probe.age()
  assert.equal("1", box:run(INNER, { arguments = { box.folder }, env = env }))
end

describe("a kiln inside a step", function()
  before_each(function()
    box:setenv("KILN_JOBS", 1)
    box:write("inner.lua", INNER)
    probe.define(box:path "second/a.h", 1)
    disk.make_folder(box:path "first")
  end)

  for change, name in pairs { edited = "second/a.h", shadowed = "first/a.h" } do
    local function apply()
      probe.define(box:path(name), 2)
    end

    it("borrows the only slot, and shows the outer entry a header being " .. change, function()
      probe.notices(outer(), 1, apply, 2)
    end)

    it("that has a cache hit shows the outer entry a header being " .. change, function()
      build_inner_alone()
      probe.notices(outer(), 1, apply, 2)
      assert.equal("compiled cached compiled ", disk.read(box:path "outcomes"))
    end)
  end

  it("does not use a declared entry inside a traced step", function()
    box:write(
      "second/a.h",
      "#if __has_include(<b.h>)\n#define VALUE 2\n#else\n#define VALUE 1\n#endif"
    )
    build_inner_alone { KILN_WATCH = 0 }
    probe.notices(outer { KILN_WATCH = 0 }, 1, function()
      box:write("first/b.h", "")
    end, 2)
  end)

  it("is rejected beyond a depth, if it would go on for ever", function()
    local script = box:write(
      "again.lua",
      [[
      local command = ("'%s' run '%s' %d"):format(require("support.disk").kiln, arg[0], arg[1] + 1)
      require("support.probe").submit(command, { env = { "KILN_CACHE_DIR", "LUA_PATH" } }):wait()]]
    )
    local ended = box:kiln("run", script, 1)
    assert.are_not.equal(0, ended.status)
    assert.matches("inside its own steps, 8 deep", ended.stderr)
  end)
end)
