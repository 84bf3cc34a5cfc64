local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"

local SCRIPT = [[
local source, functions = "int add(int a, int b) { return a + b; }", { add = "int (int, int)" }
assert(require("kiln").load("c", { source = source, functions = functions }).add(1, 2) == 3)]]

local function run()
  local script, report = disk.write(bench.folder .. "/first.lua", SCRIPT), bench.folder .. "/report"
  local commands = { "luajit -e x=1", ("'%s' run '%s'"):format(disk.kiln, script) }
  local options, results = { env = { KILN_CACHE_DIR = bench.new_cache() } }, nil
  process.run({ disk.kiln, "run", script }, options)
  local kiln, floor, ratio = bench.paired(51, function()
    process.run(
      { "hyperfine", "-N", "-w", 3, "-r", 11, "--export-json", report, unpack(commands) },
      options
    )
    results = json.decode(disk.read(report)).results
    return results[2].median
  end, function()
    return results[1].median
  end)
  bench.time("kiln run", kiln)
  bench.time("luajit -e x=1", floor)
  bench.figure("kiln / luajit", ratio, "<= 4")
end

return { title = "a whole process that makes one cached call", run = run }
