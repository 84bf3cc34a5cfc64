-- The whole first call of a pretrained model under torch.compile, with and without kiln.torch, on
-- PyPI's newest PyTorch. inductor/first_call.py says what is timed, and what each state is.
-- KILN_BENCH_MODEL chooses one model, and KILN_BENCH_ROUNDS asks for the medians of more rounds.
local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"
local toolchains = require "support.toolchains"

local CHOSEN = os.getenv "KILN_BENCH_MODEL"
local MODELS = CHOSEN and { CHOSEN } or { "distilgpt2", "resnet18", "whisper" }
local ROUNDS = tonumber(os.getenv "KILN_BENCH_ROUNDS") or 1
-- Warm calls differ little, so one pair would show only noise.
local WARM_PAIRS = 3
-- A new node must be this much faster than stock PyTorch, or else this near the floor.
local NODE_GAIN, NODE_OVER_FLOOR = 2.8, 1.2

---@param model string
---@param side "stock"|"kiln"
---@param state "empty"|"node"|"floor"|"warm"
---@param remote? string a remote cache's URL
---@return number seconds
local function first_call(model, side, state, remote)
  local script = bench.here .. "/inductor/first_call.py"
  local python = toolchains.python "pypi-torch"
  local argv = { python, "-B", script, model, side, state, "--folder", bench.folder }
  local env = { HF_HOME = toolchains.models, KILN_REMOTE = remote }
  return json.decode(process.run(argv, { env = env, seconds = 600 }):match "[^\n]*$").seconds
end

---@param model string
---@return table<string, number>
local function round(model)
  local times = {}
  times.stock = first_call(model, "stock", "empty")
  times.empty = first_call(model, "kiln", "empty")
  times.node = first_call(model, "kiln", "node")
  times.floor = first_call(model, "stock", "floor")
  times.stock_warm, times.warm, times.warm_gain = bench.paired(WARM_PAIRS, function()
    return first_call(model, "stock", "warm")
  end, function()
    return first_call(model, "kiln", "warm")
  end)
  return times
end

--- Times a node whose own caches are all empty, after another has filled a Redis on loopback.
---@param model string
---@return number seconds
local function through_remote(model)
  return bench.with_redis(function(url)
    first_call(model, "kiln", "empty", url)
    local cache = ("%s/%s/kiln/kiln"):format(bench.folder, model)
    local env = { KILN_CACHE_DIR = cache, KILN_REMOTE = url }
    process.run({ disk.kiln, "cache", "flush" }, { env = env })
    return first_call(model, "kiln", "empty", url)
  end)
end

---@param label string
---@param seconds number
---@param times table<string, number>
local function report_node(label, seconds, times)
  local gain = times.stock / seconds
  local is_enough = gain >= NODE_GAIN
  bench.time("kiln, " .. label, seconds)
  bench.figure("stock / kiln, " .. label, gain, is_enough and ">= " .. NODE_GAIN or nil)
  local floor_goal = not is_enough and "<= " .. NODE_OVER_FLOOR or nil
  bench.figure("kiln / floor, " .. label, seconds / times.floor, floor_goal)
end

local function run()
  for i, model in ipairs(MODELS) do
    local times = bench.fields(ROUNDS, function()
      return round(model)
    end)
    print("  " .. model)
    bench.time("stock, from empty caches", times.stock)
    bench.time("kiln, from empty caches", times.empty)
    bench.figure("stock / kiln, from empty caches", times.stock / times.empty, ">= 2")
    bench.time("the floor", times.floor)
    report_node("a new node", times.node, times)
    if i == 1 then report_node("a new node, through Redis", through_remote(model), times) end
    bench.time("stock, warm", times.stock_warm)
    bench.time("kiln, warm", times.warm)
    bench.figure("stock / kiln, warm", times.warm_gain, ">= 1")
  end
end

return { title = "a model's first call under torch.compile, beside stock PyTorch", run = run }
