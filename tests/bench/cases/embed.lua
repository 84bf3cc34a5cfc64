local bench = require "bench.bench"
local disk = require "support.disk"
local hosts = require "support.hosts"
local json = require "dkjson"
local process = require "support.process"

local KERNELS = 100000
local SOURCES = {
  { "with <vector> and <cmath>", '#include <cmath>\n#include <vector>\nextern "C" void f() {}' },
  { "with no header", 'extern "C" void f() {}' },
}

local function run_in(cache, argv)
  return process.run(argv, { env = { KILN_CACHE_DIR = cache }, seconds = 1200 })
end

local function compare_misses(host)
  local runs = { [0] = {}, [1024] = {} }
  for round = 1, 15 do
    for megabytes, list in pairs(runs) do
      list[round] = json.decode(run_in(bench.new_cache(), { host, "miss", megabytes }))
    end
  end
  for megabytes, list in pairs(runs) do
    runs[megabytes] = bench.fields(#list, function()
      return table.remove(list)
    end)
  end
  local empty, large = runs[0], runs[1024]
  bench.time("submitting a miss from an empty host", empty.submit)
  bench.figure("from one with 1 GB / that", large.submit / empty.submit, "<= 1.2")
  bench.time("until it is built", empty.build)
  bench.figure("from one with 1 GB / that", large.build / empty.build, "<= 1.2")
  bench.figure("its writing that 1 GB, after / before", large.after / large.before, "<= 1.2")
end

local function compare_repeats(host)
  for _, case in ipairs(SOURCES) do
    local cache = bench.new_cache()
    local figures = bench.fields(5, function()
      return json.decode(run_in(cache, { host, "repeat", case[2] }))
    end)
    bench.time("a repeat, " .. case[1], figures.asking)
    bench.time(("stat on its %d inputs"):format(figures.inputs), figures.bare)
    bench.time("stat on those that exist", figures.present)
    bench.figure("a repeat / stat on those that exist", figures.asking / figures.present, "<= 1.3")
  end
end

local function serve()
  local server = hosts.build(bench.folder .. "/server", disk.tree, "server.c")
  local mappings, memory, later_mappings, later_memory =
    run_in(bench.new_cache(), { server, KERNELS }):match "(%d+) (%d+)\n(%d+) (%d+)"
  print(("  a server, after %d kernels and after %d"):format(KERNELS / 5, KERNELS))
  bench.figure("mappings gained", later_mappings - mappings, "<= 8")
  bench.figure(("kilobytes gained, from %d"):format(memory), later_memory - memory, "<= 2048")
end

local function run()
  local host = hosts.build(bench.folder .. "/embed", disk.tree, bench.here .. "/programs/embed.c")
  compare_misses(host)
  compare_repeats(host)
  serve()
end

return { title = "a host that is written in C", run = run }
