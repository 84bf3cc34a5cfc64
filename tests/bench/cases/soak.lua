local bench = require "bench.bench"
local disk = require "support.disk"
local posix = require "support.posix"
local process = require "support.process"
local seeds = require "support.seeds"

local WORKERS, RECOVERY_SECONDS = 32, 60
local SECONDS = tonumber(os.getenv "KILN_BENCH_SOAK") or 60

local function pick(list)
  return list[math.random(math.max(#list, 1))]
end

local Soak = {}
Soak.__index = Soak

function Soak:start(slot)
  local folder = disk.make_folder(("%s/worker%d"):format(bench.folder, slot))
  self.workers[slot] = bench.start("soak", self.cache, { math.random(1e9), folder }, {
    KILN_MAX_SIZE = "1M",
    LD_PRELOAD = self.preload,
    FULL_DISK_FOLDER = self.cache,
    FULL_DISK_SWITCH = self.switch,
  })
end

--- A truncated file that is mapped kills its user with SIGBUS, whatever the program.
function Soak:collect(worker)
  for letter in worker.stdout:gmatch "." do
    self.counts[letter] = self.counts[letter] + 1
  end
  local ending = worker.status == 128 + posix.signal.SIGKILL and "killed"
    or worker.status == 128 + posix.signal.SIGBUS and "truncated"
    or "crashed"
  self.counts[ending] = self.counts[ending] + 1
  io.stderr:write(worker.stderr, ending == "crashed" and "status " .. worker.status .. "\n" or "")
end

function Soak:replace_dead()
  for slot, worker in ipairs(self.workers) do
    if worker:has_ended() then
      self:collect(worker)
      self:start(slot)
    end
  end
end

--- A worker, or any process below it.
function Soak:kill_something()
  local pid = pick(self.workers).pid
  while math.random() < 0.75 and process.children(pid)[1] do
    pid = pick(process.children(pid)) or pid
  end
  process.signal(pid, "KILL")
end

function Soak:truncate_something()
  local root = self.cache .. "/v1"
  local path = math.random() < 0.1 and pick { root .. "/index", root .. "/slots" }
    or (pick(disk.list(root .. "/objects")) or root) .. "/kernel.so"
  local info = posix.sys.stat.stat(path)
  if not info then return end
  posix.sys.stat.chmod(path, info.st_mode + (info.st_mode % 256 < 128 and 128 or 0)) -- u+w
  local cut = process.start { "truncate", "-c", "-s", math.random(0, info.st_size), path }
  self.counts.cuts = self.counts.cuts + (cut:wait().status == 0 and 1 or 0)
end

function Soak:disturb()
  local dice = math.random()
  if dice < 0.5 then self:kill_something() end
  if dice > 0.8 then self:truncate_something() end
  if math.random() < 0.02 then disk.write(self.switch, "") end
  if math.random() < 0.15 then os.remove(self.switch) end
end

--- With the faults over, every worker must get another right answer.
function Soak:count_hung()
  os.remove(self.switch)
  local before, hung = {}, 0
  for _, worker in ipairs(self.workers) do
    before[worker] = #worker:printed()
  end
  pcall(process.eventually, function()
    self:replace_dead()
    hung = 0
    for _, worker in ipairs(self.workers) do
      hung = hung + (worker:printed():find(".", (before[worker] or 0) + 1, true) and 0 or 1)
    end
    return hung == 0
  end, "the workers", RECOVERY_SECONDS)
  return hung
end

---@return integer hung
function Soak:run()
  for slot = 1, WORKERS do
    self:start(slot)
  end
  local stop = process.now() + SECONDS
  while process.now() < stop do
    self:disturb()
    process.sleep(0.05)
    self:replace_dead()
  end
  return self:count_hung()
end

local function run()
  local soak = setmetatable({
    cache = bench.new_cache(),
    switch = bench.folder .. "/full",
    preload = bench.folder .. "/full_disk.so",
    workers = {},
    counts = { ["."] = 0, e = 0, W = 0, killed = 0, cuts = 0, truncated = 0, crashed = 0 },
  }, Soak)
  local source = disk.root .. "/tests/support/full_disk.c"
  process.run { "gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", soak.preload }
  seeds.start(1)
  local ok, hung = pcall(soak.run, soak) -- The workers never end by themselves.
  for _, worker in ipairs(soak.workers) do
    worker:signal "KILL"
    soak:collect(worker:wait())
  end
  process.sleep(2) -- Their runners are clearing up.
  assert(ok, hung)
  bench.figure("right answers", soak.counts["."], ">= 1000")
  bench.figure("errors that name an injected fault", soak.counts.e)
  bench.figure("workers killed", soak.counts.killed - WORKERS)
  bench.figure("files truncated", soak.counts.cuts)
  bench.figure("workers whose mapped file was truncated", soak.counts.truncated)
  bench.figure("wrong answers", soak.counts.W, "<= 0")
  bench.figure("other crashes", soak.counts.crashed, "<= 0")
  bench.figure("hangs", hung, "<= 0")
end

local title = "%d processes, a 1 MB cap, and %d s of kills, truncations and a full disk"
return { title = title:format(WORKERS, SECONDS), run = run }
