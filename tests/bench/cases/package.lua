local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"

local MEGABYTES = 3072
-- With this name, the header's template is the header.
local MANIFEST = 'return { name = "PACKAGE", constants = { weights = { file = "weights" } } }'

--- Returns the sum of its bytes.
local function write_weights(path)
  local file, sum = assert(io.open(path, "wb")), 0
  for i = 1, MEGABYTES do
    assert(file:write(string.char(i % 251):rep(2 ^ 20)))
    sum = sum + i % 251 * 2 ^ 20
  end
  assert(file:close())
  return sum
end

--- The most megabytes that any process of a family has had resident.
local function peak(pid)
  local status = disk.read(("/proc/%d/status"):format(pid)) or ""
  local most = (tonumber(status:match "VmHWM:%s*(%d+)") or 0) / 1024
  for _, child in ipairs(process.children(pid)) do
    most = math.max(most, peak(child))
  end
  return most
end

--- Seconds and megabytes.
local function measure(argv, cache)
  local start, most = process.now(), 0
  local child = process.start(argv, { cwd = bench.folder, env = { KILN_CACHE_DIR = cache } })
  while not child:has_ended() do
    most = math.max(most, peak(child.pid))
    process.sleep(0.01)
  end
  child:output()
  return process.now() - start, most
end

local function run()
  local sum, cache = write_weights(bench.folder .. "/weights"), bench.new_cache()
  local out, main = bench.folder .. "/out", bench.folder .. "/main"
  local command =
    { disk.kiln, "package", disk.write(bench.folder .. "/m.lua", MANIFEST), "-o", out }
  bench.time("cp", (measure { "cp", "weights", "copy" }))
  os.remove(bench.folder .. "/copy")
  local seconds, memory = measure(command, cache)
  bench.time("kiln package", seconds)
  bench.time("again", (measure(command, cache)))
  measure(command, cache) -- What has only just been written is read, not trusted by its stamp.
  bench.time("once its files have settled", (measure(command, cache)))
  bench.figure("MB resident in kiln or any step", memory, "<= 64")
  local stored = process.run({ "du", "-smc", cache, out }):match "(%d+)%s+total"
  bench.figure("copies, in the cache and the folder", stored / MEGABYTES, "<= 2.01")
  process.run {
    "gcc",
    "-O2",
    bench.here .. "/programs/package.c",
    out .. "/libPACKAGE.so",
    "-o",
    main,
  }
  local used = json.decode(process.run({ main }, { env = { LD_LIBRARY_PATH = out } }))
  assert(used.sum == sum, "the constant is not what was packaged")
  bench.time("the program opens it", used.seconds)
  bench.figure("MB resident then", used.resident / 1024, "<= 4")
  bench.figure("MB of its own, having read it all", used.own / 1024, "<= 4")
end

return { title = "a constant of 3 GB", run = run }
