-- Times each feature through each interface that has it, at two sizes, and prints one table.
-- KILN_BENCH_ONLY may list some of the features, or `memory`. KILN_BENCH_ROUNDS sets the rounds.
local bench = require "bench.bench"
local disk = require "support.disk"
local hosts = require "support.hosts"
local json = require "dkjson"
local plain = require "kiln.base.plain"
local process = require "support.process"
local toolchains = require "support.toolchains"

local ROUNDS = tonumber(os.getenv "KILN_BENCH_ROUNDS") or 5
local HERE = bench.here .. "/interfaces/"
local SMALL, LARGE = 1, 10
local HOSTS = { "Lua", "C", "Python" }
local COLUMNS =
  { "Lua", "C", "Python", "floor", "ctypes", "own call", "command", "kiln-cc", "peer" }
local IS_HIT = { cached = true, recalled = true }
local HUGE_SOURCE = 32 * 2 ^ 20

local argv_of_host = {}

local function is_chosen(name)
  local only = os.getenv "KILN_BENCH_ONLY"
  return not only or only:find("%f[%a]" .. name .. "%f[%A]")
end

--- Returns where a row's programs run.
local function options_of(row)
  local env = {
    KILN_CACHE_DIR = row.folder .. "/cache",
    CCACHE_DIR = row.folder .. "/ccache",
    CCACHE_DEPEND = 1,
    CCACHE_NOCOMPRESS = 1,
    LUA_PATH = bench.LUA_PATH,
  }
  if row.before then row.before() end
  for name, value in pairs(row.env or {}) do
    env[name] = value
  end
  return { cwd = row.folder, env = env, seconds = 600 }
end

--- Returns the `seconds` and the `peak` of memory of an operation in a new process.
local function in_host(host, row, input)
  local argv = { unpack(argv_of_host[host]) }
  argv[#argv + 1] = disk.write(row.folder .. "/input.json", json.encode(input))
  return json.decode(process.run(argv, options_of(row)))
end

--- Returns the seconds of a command. One that needs nothing done before it is run many times.
local function as_command(row, command, may_fail)
  local flags = row.before and { "--runs=1" } or { "--runs=10", "--warmup=1" }
  if may_fail then flags[#flags + 1] = "--ignore-failure" end
  return bench.hyperfine(command, options_of(row), flags)
end

--- Returns a function for each of a row's cells, which measures it once.
local function measures_of(row)
  local measures = {}
  local function add(column, host, input)
    measures[column] = input
      and function()
        if type(input) == "table" then return in_host(host, row, input).seconds end
        return as_command(row, input, column == "peer" and row.peer_fails)
      end
  end
  for _, host in ipairs(HOSTS) do
    add(host, host, row.input)
  end
  add("floor", "Lua", row.floor)
  add("ctypes", "Python", row.ctypes)
  add("own call", "Python", row.own_call)
  for column, command in pairs(row.commands or {}) do
    add(column, nil, command)
  end
  return measures
end

--- Has each host fill the cache, as the Python package has its own copy of kiln's files.
local function prime(row)
  local input = plain.copy(row.input)
  input.is_priming = true
  input.once = true
  for _, host in ipairs(HOSTS) do
    in_host(host, row, input)
  end
end

--- Returns each cell's median seconds, from rounds in which the cells take turns.
local function measure(row)
  local measures = measures_of(row)
  local columns, in_turn = {}, {}
  for _, column in ipairs(COLUMNS) do
    if measures[column] then
      table.insert(columns, column)
      table.insert(in_turn, measures[column])
    end
  end
  if row.input and IS_HIT[row.input.outcome] then prime(row) end
  local cells = {}
  for i, seconds in ipairs { bench.medians(ROUNDS, unpack(in_turn)) } do
    cells[columns[i]] = seconds
  end
  return cells
end

--- Returns what a host's time is to Lua's, with Python's own call left aside.
local function ratio_to_lua(cells, host)
  local own = host == "Python" and cells["own call"] or 0
  return (cells[host] - own) / cells.Lua
end

local function print_line(label, texts)
  print(("  %-15s" .. ("%9s"):rep(#texts)):format(label, unpack(texts)))
end

local function print_row(label, cells)
  local texts = {}
  for i, column in ipairs(COLUMNS) do
    texts[i] = cells[column] and bench.duration(cells[column]) or ""
  end
  print_line(label, texts)
end

--- Prints the figures that are over a bound, or else the largest.
local function print_worst(figures, bound)
  table.sort(figures, function(a, b)
    return a.value > b.value
  end)
  for i, figure in ipairs(figures) do
    if i == 1 or figure.value > bound then
      bench.figure(figure.label, figure.value, "<= " .. bound)
    end
  end
end

local function print_table(url)
  local beside_lua, time_growth = {}, {}
  local function note(figures, value, ...)
    figures[#figures + 1] = { value = value, label = string.format(...) }
  end
  local function compare(name, prepare)
    local sizes = {}
    for _, size in ipairs { SMALL, LARGE } do
      local label = name .. (size == SMALL and ", small" or ", large")
      local folder = disk.make_folder(("%s/%s%d"):format(bench.folder, name, size))
      local row = prepare(size, folder, url)
      if not row then return print_line(name, { "skipped" }) end
      row.folder = folder
      sizes[size] = measure(row)
      print_row(label, sizes[size])
      for _, host in ipairs(row.input and { "C", "Python" } or {}) do
        note(beside_lua, ratio_to_lua(sizes[size], host), "%s: %s / Lua", label, host)
      end
    end
    for _, column in ipairs { "Lua", "C", "Python", "command", "kiln-cc" } do
      local small, large = sizes[SMALL][column], sizes[LARGE][column]
      if small then
        note(time_growth, large / small, "%s, %s: time, large / small", name, column)
      end
    end
  end
  print_line("", COLUMNS)
  for _, feature in ipairs(require "bench.interfaces.rows") do
    if is_chosen(feature[1]) then compare(unpack(feature)) end
  end
  print_worst(beside_lua, 3)
  print_worst(time_growth, 12)
end

--- Returns a host's peak of memory when it asks for a source of about `size` bytes, which is given
--- as `option`. The source is real code, repeated, which the compiler is told to skip.
local function peak_with(host, row, option, size, outcome)
  local code = disk.read "/usr/include/stb/stb_vorbis.h"
  local text = ("int in_%s;\n#if 0\n%s#endif\n"):format(host, code:rep(size / #code))
  local path = disk.write(row.folder .. "/huge.c", text)
  return in_host(host, row, {
    operation = "request",
    backend = "c",
    requests = { { name = option, file = option == "file" and path or nil } },
    text = option == "source" and path or nil,
    outcome = outcome,
    once = true,
  }).peak
end

--- Prints how many times each host holds a huge source, its own copy included, and how that memory
--- compares with what a tenth of the source takes. tests/system/memory_spec.lua weighs the runner.
local function print_copies()
  for _, option in ipairs { "source", "file" } do
    local row = { folder = disk.make_folder(bench.folder .. "/" .. option) }
    for _, host in ipairs(HOSTS) do
      for _, outcome in ipairs { "compiled", "cached" } do
        local empty = peak_with(host, row, option, 0, outcome)
        local tenth = peak_with(host, row, option, HUGE_SOURCE / 10, outcome) - empty
        local whole = peak_with(host, row, option, HUGE_SOURCE, outcome) - empty
        local label = ("%s, a %s that is %s: "):format(host, option, outcome)
        bench.figure(label .. "copies", math.floor(whole / HUGE_SOURCE * 10 + 0.5) / 10, "<= 3")
        bench.figure(label .. "growth", whole / tenth, "<= 12")
      end
    end
  end
end

local function run()
  argv_of_host.Lua = { "luajit", HERE .. "host.lua" }
  argv_of_host.C = { hosts.build(bench.folder .. "/host", disk.tree, HERE .. "host.c", "-O2") }
  argv_of_host.Python = { toolchains.python "python", "-B", HERE .. "host.py" }
  bench.with_redis(print_table)
  if is_chosen "memory" then print_copies() end
end

return { title = "each feature through each interface, small and ten times as large", run = run }
