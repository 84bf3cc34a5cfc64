-- Real projects, built bare and through kiln-cc, cold and warm, in the same empty folder each time.
local cc = require "support.cc"
local disk = require "support.disk"
local plain = require "kiln.base.plain"
local probe = require "support.probe"
local process = require "support.process"
local projects = require "support.projects"
local store = require "support.store"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

-- These record times and the names of temporary files, so no two bare builds agree on them either.
local LOGS =
  { ".ninja_log", ".ninja_deps", "CMakeOutput.log", "CMakeConfigureLog.yaml", "config.log" }

local function run(argv)
  return process.run(argv, { cwd = box:path "build", seconds = 600 })
end

local function count(argv)
  store.report("stats", "--zero")
  run(argv)
  return store.report "stats"
end

local function total(counts)
  return counts.hits + counts.misses + counts.uncached
end

--- Returns the paths at which two trees differ, other than logs.
local function differences(first, second)
  local paths = {}
  for _, tree in ipairs { first, second } do
    for path in pairs(tree) do
      local is_log = plain.contains(LOGS, path:match "[^/]*$")
      if first[path] ~= second[path] and not is_log then paths[path] = true end
    end
  end
  return plain.sorted_keys(paths)
end

--- Returns the counts of both stages, and the files that they left.
local function build(project)
  disk.remove(box:path "build")
  disk.make_folder(box:path "build")
  local configured = count(project.configure "kiln-cc")
  local built = count { project.builder, "-j2" }
  return { configured = configured, built = built, files = cc.tree(box:path "build") }
end

it("hits on many probes, as configure's, that differ only in a file's text", function()
  local script = 'for n in $(seq 40); do echo "int n = $n;" >probe.c; "$0" cc -c probe.c; done'
  disk.make_folder(box:path "build")
  assert.equal(40, count({ "sh", "-ec", script, cc.program }).misses)
  assert.equal(40, count({ "sh", "-ec", script, cc.program }).hits)
end)

for _, project in ipairs(projects) do
  needing(project.name)(project.name .. " is the same bare, cold and warm", function()
    -- The bare build's launcher has the same name, so that even the makefiles can be compared.
    local launcher = box:write("bin/kiln-cc", '#!/bin/sh\nexec "$@"\n')
    box:setenv("PATH", box:path "bin:" .. os.getenv "PATH")
    local bare = build(project)
    probe.link(cc.program, launcher)
    local cold = build(project)
    local warm = build(project)

    assert.same({}, differences(bare.files, cold.files))
    assert.same({}, differences(bare.files, warm.files))
    assert.is_true(cold.built.misses > 25)
    assert.same({}, warm.built.reasons)
    assert.equal(total(cold.built), warm.built.hits)
    assert.equal(total(cold.configured) - project.unrepeatable, warm.configured.hits)
    cc.await_headers(box.folder)
    assert.matches(project.passed, run(project.test), 1, true)
  end)
end
