-- The rows of the case `interfaces`: for each feature and size, the input of each interface.
--
-- A feature is given the size, which is 1 or 10, an empty folder to work in, and a Redis's URL. It
-- returns a row:
--   input     what the hosts in Lua, C and Python are given; see operations.lua
--   floor     the same for an operation that is the floor of those three, or else a command
--   ctypes    the same for a call through ctypes, which is Python's peer
--   own_call  the same for a call of an empty Python function, which the goal leaves aside
--   commands  a command line for each of `command`, `kiln-cc` and `peer`
--   env       variables for all of these
--   before    a function that is called before each run, and may change `env`
--
-- The sources are stb's, from Debian: Perlin noise has 18 KB, and the Vorbis decoder 193 KB.
local bench = require "bench.bench"
local cc = require "support.cc"
local disk = require "support.disk"
local json = require "dkjson"
local process = require "support.process"
local stand_in = require "support.stand_in"

local PERLIN = "#define STB_PERLIN_IMPLEMENTATION\n" .. disk.read "/usr/include/stb/stb_perlin.h"
local SOURCES = { [1] = PERLIN, [10] = disk.read "/usr/include/stb/stb_vorbis.h" }
local SYMBOLS = { [1] = "stb_perlin_noise3", [10] = "stb_vorbis_decode_memory" }
local FLAGS = { "-O1" }
local GCC = "gcc -O1 -ffp-contract=off -fPIC" -- With -march=native, ccache would run gcc at a hit.
local GCC_AS_KILN = GCC .. " -march=native -shared"
local KILN = disk.kiln
local BUILD = KILN .. " build c -s flags=-O1 "

local function words(command)
  local argv = {}
  for word in command:gmatch "%S+" do
    argv[#argv + 1] = word
  end
  return argv
end

local function run(folder, command, env)
  env = env or { KILN_CACHE_DIR = folder .. "/cache" }
  return process.run(words(command), { cwd = folder, env = env })
end

--- Returns the input of one request for the text of kernel.c.
local function one_request(size, folder, outcome)
  return {
    operation = "request",
    backend = "c",
    requests = { { name = "kernel", flags = FLAGS } },
    text = disk.write(folder .. "/kernel.c", SOURCES[size]),
    outcome = outcome,
  }
end

--- Returns the input of the floor of a hit on kernel.c.
local function stat_floor(folder, input)
  run(folder, BUILD .. "kernel.c")
  local paths = {}
  local entries = json.decode(run(folder, KILN .. " cache show kernel.c --json"))
  for _, used in ipairs(entries[1].inputs) do
    if used.kind ~= "absent" and used.path:find "^/" then paths[#paths + 1] = used.path end
  end
  return { operation = "stat", paths = paths, text = input.text }
end

local function hit(size, folder)
  local input = one_request(size, folder, "cached")
  return {
    input = input,
    floor = stat_floor(folder, input),
    commands = {
      command = BUILD .. "kernel.c",
      ["kiln-cc"] = ("%s %s -c kernel.c"):format(cc.program, GCC),
      peer = ("%s %s -c kernel.c"):format(bench.ccache, GCC),
    },
  }
end

local function miss(size, folder)
  local input = one_request(size, folder, "compiled")
  local gcc = GCC_AS_KILN .. " kernel.c -lm -o kernel.so"
  local edits = 0
  input.once = true
  return {
    input = input,
    floor = gcc,
    commands = {
      command = BUILD .. "kernel.c",
      ["kiln-cc"] = cc.program .. " " .. gcc,
      peer = gcc,
    },
    before = function()
      edits = edits + 1
      disk.write(input.text, ("%s\nint edit = %d;\n"):format(SOURCES[size], edits))
    end,
  }
end

--- The request is the process's first, so it also loads kiln's modules and opens the cache.
local function first_load(size, folder)
  local input = one_request(size, folder, "cached")
  input.once = true
  input.symbol = SYMBOLS[size]
  run(folder, GCC_AS_KILN .. " kernel.c -lm -o kernel.so")
  local floor = { operation = "dlopen", once = true, paths = { folder .. "/kernel.so" } }
  return { input = input, floor = floor }
end

local function load(size, folder)
  local row = first_load(size, folder)
  row.input.warm_up = "int another;"
  return row
end

local function explain(size, folder)
  local input = one_request(size, folder)
  local compile = GCC .. " -c kernel.c"
  input.requests[1].name = "kernel.c"
  local floor = stat_floor(folder, input)
  run(folder, cc.program .. " " .. compile)
  disk.write(folder .. "/old.c", SOURCES[size])
  disk.write(input.text, (SOURCES[size]:gsub("\nstatic ", "\nstatic  ", 1)))
  input.operation = "explain"
  return {
    input = input,
    floor = floor,
    commands = {
      command = KILN .. " explain c kernel.c -s flags=-O1",
      ["kiln-cc"] = cc.program .. " --explain " .. compile,
      peer = "diff old.c kernel.c",
    },
    peer_fails = true, -- diff's status says that the files differ.
  }
end

--- Returns the input of a call to a function whose parameters are `size` pairs.
local function call_input(operation, size, prefix, result)
  local declared, types = {}, {}
  for i = 1, size do
    declared[i] = ("float *x%d, int n%d"):format(i, i)
    types[i] = "float *, int"
  end
  local head = ("%s first(%s)"):format(result, table.concat(declared, ", "))
  local source = ("%s%s { x1[0] = n%d; }"):format(prefix, head, size)
  local signature = ("%s (%s)"):format(result, table.concat(types, ", "))
  return {
    operation = operation,
    backend = "c",
    requests = { { source = source, functions = { first = signature } } },
    declaration = head .. ";",
    pairs = size,
  }
end

local function row_of_call(size, input)
  return {
    input = input,
    floor = call_input("ffi", size, "", "void"),
    ctypes = call_input("through_ctypes", size, "", "void"),
    own_call = { operation = "own_call", pairs = size },
  }
end

local function call(size)
  return row_of_call(size, call_input("call", size, "", "void"))
end

local function jit(size)
  local parameters = {}
  for i = 1, size do
    parameters[2 * i - 1] = { name = "x" .. i, type = "*fp32" }
    parameters[2 * i] = { name = "n" .. i }
  end
  local source = ("x1[0] = n%d;"):format(size)
  local kernel = { backend = "c", name = "first", parameters = parameters, source = source }
  return row_of_call(size, { operation = "jit", kernel = kernel, pairs = size })
end

local function launch(size, folder)
  if not stand_in.include_folder "cuda" then return end
  local row = row_of_call(size, call_input("launch", size, 'extern "C" __global__ ', "void"))
  row.env =
    { KILN_CUDA_DRIVER = stand_in.build("cuda", folder .. "/driver.so", "-O2", "-DGPU_QUIET") }
  return row
end

--- The template is that of examples/tune_matmul.lua, which unrolls a tile's rows.
local function template(size, folder)
  local source = disk.read(disk.root .. "/examples/tune_matmul.lua"):match "source = %[%[\n(.-)%]%]"
  local matrix = { type = "fp32", shape = { 640, 640 } }
  local input = {
    operation = "template",
    text = disk.write(folder .. "/template.c", source),
    instance = {
      backend = "c",
      arguments = { A = matrix, B = matrix, C = matrix },
      parameters = { BM = 8 * size, BN = 32, UNROLL = 2 },
    },
  }
  return { input = input, floor = { operation = "read", paths = { input.text } } }
end

local function memo(size, folder)
  local file = disk.write(folder .. "/value", SOURCES[size])
  return {
    input = { operation = "memo", file = file },
    floor = { operation = "read", paths = { file } },
  }
end

local function tuning_input(size, outcome)
  local steps = {}
  for i = 1, 3 * size do
    steps[i] = i
  end
  local kernel = {
    backend = "c",
    name = "noise",
    parameters = { { name = "x" }, { name = "y" }, { name = "STEP", constant = true } },
    header = PERLIN,
    flags = FLAGS,
    source = [[
      for (int i = 0; i < 4096; i += STEP)
        for (int j = i; j < i + STEP && j < 4096; j++)
          y[j] = stb_perlin_noise3(x[j], .5f, .5f, 0, 0, 0);]],
  }
  return {
    operation = "tune",
    kernel = kernel,
    space = { STEP = steps },
    arguments = {
      x = { type = "fp32", shape = 4096 },
      y = { type = "fp32", shape = 4096, output = true },
    },
    outcome = outcome,
  }
end

--- Writes copies of the Perlin source that differ in a number, and returns their names.
local function write_kernels(folder, count)
  local names = {}
  for i = 1, count do
    names[i] = ("k%d.c"):format(i)
    disk.write(folder .. "/" .. names[i], ("%s\nint number = %d;\n"):format(PERLIN, i))
  end
  disk.write(folder .. "/names", table.concat(names, "\n"))
  return names
end

local function with_empty_caches(row)
  row.env = row.env or {}
  function row.before()
    row.env.KILN_CACHE_DIR = bench.new_cache()
    row.env.CCACHE_DIR = bench.new_cache()
  end
  return row
end

local function tune(size, folder)
  local input = tuning_input(size, "tuned")
  input.once = true
  write_kernels(folder, #input.space.STEP)
  local xargs = "xargs -a names -P %s -I{} %s {} -lm -o {}.so"
  local floor = xargs:format(run(folder, "nproc"), GCC_AS_KILN)
  return with_empty_caches { input = input, floor = floor }
end

local function recall(size, folder)
  return {
    input = tuning_input(size, "recalled"),
    floor = { operation = "read", paths = { disk.write(folder .. "/kernel.c", PERLIN) } },
    commands = { command = KILN .. " tune list" },
  }
end

--- Returns the input of requests for several files, and the command that builds the same.
local function many_requests(size, folder, outcome)
  local names, requests = write_kernels(folder, 4 * size), {}
  for i, name in ipairs(names) do
    requests[i] = { name = name, file = name, flags = FLAGS }
  end
  local input = { operation = "request", backend = "c", requests = requests, outcome = outcome }
  input.once = true
  return input, BUILD .. table.concat(names, " ")
end

local function bundle(size, folder)
  local input, build = many_requests(size, folder, "bundled")
  local unpack = "tar -xf kernels.tar -C " .. disk.make_folder(folder .. "/unpacked")
  run(folder, KILN .. " bundle record kernels.tar -- " .. build)
  return with_empty_caches {
    input = input,
    floor = unpack,
    commands = { command = build, peer = unpack },
    env = { KILN_BUNDLE = folder .. "/kernels.tar", KILN_COMPILE = "never" },
  }
end

local function remote(size, folder, url)
  local input, build = many_requests(size, folder, "remote")
  local compile = "xargs -a names -n 1 %s " .. GCC .. " -c"
  local row = with_empty_caches {
    input = input,
    commands = {
      command = build,
      ["kiln-cc"] = compile:format(cc.program),
      peer = compile:format(bench.ccache),
    },
    env = { KILN_REMOTE = url, CCACHE_REMOTE_STORAGE = url },
  }
  process.sleep(1) -- ccache does not trust a file from the current second.
  row.before()
  for _, command in pairs(row.commands) do
    run(folder, command, row.env)
  end
  run(folder, KILN .. " cache flush", row.env)
  return row
end

local function package(size, folder)
  local kernels = {}
  for i, name in ipairs(write_kernels(folder, 2 * size)) do
    local signature = "float (float, float, float, int, int, int)"
    kernels["noise" .. i] = {
      backend = "c",
      file = name,
      flags = FLAGS,
      defines = { stb_perlin_noise3 = "noise" .. i },
      functions = { ["noise" .. i] = signature },
    }
  end
  local request = { name = "noises", kernels = kernels }
  local command = KILN .. " package noises.lua -o out"
  disk.write(
    folder .. "/noises.lua",
    ("return (require('dkjson').decode(%q))"):format(json.encode(request))
  )
  run(folder, command)
  return {
    input = {
      operation = "request",
      backend = "package",
      requests = { request },
      outcome = "cached",
    },
    floor = { operation = "read", paths = { folder .. "/out/libnoises.so" } },
    commands = { command = command, peer = "cp -r out copy" },
  }
end

--- Returns a feature for one of the cache's commands. The peer visits each of the cache's files.
local function cache_command(arguments)
  return function(size)
    local cache = ("%s/entries%d"):format(bench.folder, size)
    if not disk.exists(cache) then bench.run("explain", cache, 300 * size) end
    return {
      commands = { command = KILN .. " cache " .. arguments, peer = "du -s " .. cache },
      env = { KILN_CACHE_DIR = cache },
    }
  end
end

return {
  { "hit", hit },
  { "miss", miss },
  { "first", first_load },
  { "load", load },
  { "call", call },
  { "jit", jit },
  { "launch", launch },
  { "template", template },
  { "memo", memo },
  { "tune", tune },
  { "recall", recall },
  { "explain", explain },
  { "bundle", bundle },
  { "remote", remote },
  { "package", package },
  { "stats", cache_command "stats" },
  { "list", cache_command "list" },
  { "verify", cache_command "verify" },
  { "prune", cache_command "prune" },
}
