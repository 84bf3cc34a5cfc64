-- Simulates a cluster for the tests. Each node is a process with its own cache, and all the nodes
-- share one remote cache.
local disk = require "support.disk"
local probe = require "support.probe"

local M = {}

--- What `build` returns when the node compiles the kernel, and when it gets it from the remote.
M.COMPILED = "1 compiled, sum 1"
M.REMOTE = "1 remote, sum 1"

--- Builds arg[1] kernels, each of which includes value.h, and prints their outcomes and sum.
M.BATCH = [[
  local futures, counts, sum = {}, {}, 0
  for i = 1, tonumber(arg[1]) do
    futures[i] = kiln.submit("c", { include_dirs = { "." }, functions = { value = "int ()" },
      source = ('#include <value.h>\nint value() { return VALUE + %d; }'):format(i - 1) })
  end
  for _, artifact in ipairs(kiln.wait(futures)) do
    counts[artifact.outcome] = (counts[artifact.outcome] or 0) + 1
    sum = sum + artifact:load().value()
  end
  for _, outcome in ipairs { "compiled", "remote", "cached" } do
    if counts[outcome] then io.write(counts[outcome], " ", outcome, ", ") end
  end
  print("sum " .. sum)]]

local count = 0

--- Starts a script on a fresh node, unless `env` names a cache.
function M.start(box, url, script, env, ...)
  count = count + 1
  env = require("kiln.base.plain").copy(env or {})
  env.KILN_REMOTE = url
  env.KILN_CACHE_DIR = env.KILN_CACHE_DIR or box:path("nodes/" .. count)
  return box:start(script, { env = env, arguments = { ... } })
end

--- Builds one kernel on a fresh node, and returns what the node prints, with its warnings.
function M.build(box, url, env)
  local node = M.start(box, url, M.BATCH, env, 1)
  return node:output() .. (node.stderr ~= "" and "; " .. node.stderr or "")
end

--- Gives each test of a spec the header that BATCH includes, and a folder for the nodes' caches.
---@return fun(url: string, env?: table): string build which is `M.build` in that sandbox
function M.set_up(box, before_each)
  before_each(function()
    probe.define(box:path "value.h", 1)
    disk.make_folder(box:path "nodes")
  end)
  return function(url, env)
    return M.build(box, url, env)
  end
end

return M
