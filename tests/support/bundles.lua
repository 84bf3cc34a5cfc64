-- Records bundles, and serves them as a machine would that has no toolchain and nowhere to write.
local disk = require "support.disk"

local M = {}

local PRELUDE = 'kiln, ffi = require "kiln", require "ffi" '

--- Each machine has its own folder, so that no path is the same on two.
local function start(box, machine, script, wrapper, env)
  local argv = { unpack(wrapper) }
  local file = box:write(machine .. "/main.lua", PRELUDE .. script)
  for _, word in ipairs { disk.kiln, "run", file } do
    argv[#argv + 1] = word
  end
  return box:spawn(argv, { cwd = box:path(machine), env = env }):wait()
end

--- Runs a script in build/ under `kiln bundle record`. Gives the ended process.
function M.record(box, script, name, ...)
  local wrapper = { disk.kiln, "bundle", "record", box:path(name or "app.tar"), ... }
  table.insert(wrapper, "--")
  return start(box, "build", script, wrapper)
end

--- Runs a script in live/. A folder inside a file cannot be made, even by root.
function M.serve(box, script, variables)
  local nowhere = box:write("a-file", "") .. "/folder"
  local env = {
    KILN_BUNDLE = box:path "app.tar",
    KILN_COMPILE = "never",
    KILN_CACHE_DIR = nowhere,
    KILN_PYTHON = nowhere,
    TMPDIR = nowhere,
    HOME = nowhere,
    CUDA_HOME = nowhere,
    PATH = "",
  }
  for name, value in pairs(variables or {}) do
    env[name] = value
  end
  return start(box, "live", script, {}, env)
end

--- Runs a script in build/ with the bundle set, and the toolchain and a cache at hand.
function M.develop(box, script)
  return start(box, "build", script, {}, { KILN_BUNDLE = box:path "app.tar" })
end

--- What a script prints when it is served. It must have printed the same when it was recorded.
function M.round_trip(box, script, variables)
  local recorded = M.record(box, script):output()
  local served = M.serve(box, script .. " assert(kiln.stats().misses == 0)", variables)
  assert(served:output() == recorded, served.stdout .. " is not " .. recorded)
  assert(served.stderr == "", served.stderr)
  return recorded
end

return M
