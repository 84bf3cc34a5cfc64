local bench = require "bench.bench"
local disk = require "support.disk"
local halide = require "support.halide"
local json = require "dkjson"
local process = require "support.process"

local ROUNDS = 5
local has_clang = require("kiln").which "clang++"

--- What Halide's tutorial does, unoptimised as kiln's generators are. Gives the seconds for a new
--- source, and for a new parameter, which needs only the commands after the first.
local function by_hand(install, file, compiler)
  local folder, start = install.library:match "^(.*)/", process.now()
  local compiled
  for _, command in ipairs {
    {
      compiler,
      "-std=c++17",
      "-I",
      install.headers,
      file,
      install.main,
      install.library,
      "-Wl,-rpath," .. folder,
    },
    { "./a.out", "-g", "scale", "-e", "object", "-o", ".", "target=host-strict_float", "k=2" },
    { "gcc", "-shared", "scale.o", "-o", "scale.so", "-pthread", "-ldl" },
  } do
    process.run(command, { cwd = bench.folder })
    compiled = compiled or process.now()
  end
  return { source = process.now() - start, parameter = process.now() - compiled }
end

local function with_kiln(install, file, cache, compiler)
  local env = { KILN_PYTHON = install.python, CXX = compiler }
  return json.decode(bench.start("halide", cache, { file, ROUNDS }, env):output(1200))
end

local function processes_for_hit(install, file, cache)
  local trace = bench.folder .. "/trace"
  local script = disk.write(
    bench.folder .. "/hit.lua",
    [[
    local kiln = require "kiln"
    kiln.load("halide", { source = kiln.files.read(arg[1]) })]]
  )
  local command =
    { "strace", "-o", trace, "-e", "trace=fork,vfork,clone,clone3", disk.kiln, "run", script, file }
  process.run(command, { env = { KILN_CACHE_DIR = cache, KILN_PYTHON = install.python } })
  return select(2, disk.read(trace):gsub("%f[%w]%w+%(", ""))
end

local function compare(label, install)
  local file, cache = disk.write(bench.folder .. "/scale.cpp", halide.CPP), bench.new_cache()
  local kiln = with_kiln(install, file, cache)
  local processes = processes_for_hit(install, file, cache)
  local plain = bench.fields(3, function()
    local gcc = by_hand(install, file, "g++")
    local clang = has_clang and by_hand(install, file, "clang++") or gcc
    return clang.source < gcc.source and clang or gcc
  end)
  print("  " .. label)
  bench.time("by hand, with the quicker compiler", plain.source)
  bench.time("by hand: a new parameter", plain.parameter)
  bench.time("kiln: an empty cache", kiln.first)
  bench.time("kiln: a new source", kiln.source)
  bench.time(
    "kiln: a new source, with g++",
    with_kiln(install, file, bench.new_cache(), "g++").source
  )
  bench.time("kiln: a new parameter", kiln.parameter)
  bench.time("kiln: a hit", kiln.hit)
  bench.time("kiln: a call", kiln.call)
  bench.figure("a new source: plain / kiln", plain.source / kiln.source, ">= 3")
  bench.figure("a new parameter: plain / kiln", plain.parameter / kiln.parameter, ">= 1")
  bench.figure("processes that a hit starts", processes, "<= 0")
  local python = with_kiln(install, disk.write(bench.folder .. "/scale.py", halide.FUNCTION), cache)
  bench.time("kiln: a new source in Python", python.source)
end

local function run()
  for i, install in ipairs(halide.ALL) do
    local label = ({ "Debian's Halide 14", "the halide package" })[i]
    if install.headers and disk.exists(install.headers) then
      compare(label, install)
    else
      print(("  skipped: needs %s (./dev setup all)"):format(label))
    end
  end
end

return { title = "a Halide generator, against building it by hand", run = run }
