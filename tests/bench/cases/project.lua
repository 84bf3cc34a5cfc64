-- Builds Lua from Debian's source package with examples/projects/lua.lua, and with ninja and
-- ccache. Both run the same compiler with the same flags, as whole processes.
local bench = require "bench.bench"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local EXAMPLE = disk.root .. "/examples/projects/lua.lua"
local ROUNDS = 3
local SHORT_ROUNDS = 7

-- kiln always adds -fPIC.
local RULES = [[
rule cc
  command = '%s' gcc -fPIC -std=gnu99 -O2 -Wall -Wextra -DLUA_COMPAT_5_3 -DLUA_USE_LINUX $
    -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule ar
  command = rm -f $out && ar qcsD $out $in
rule link
  command = gcc $in -Wl,-E -ldl -lm -o $out
build out/lua: link out/lua.o out/liblua.a
build out/luac: link out/luac.o out/liblua.a
]]

local function ninja_file(tree)
  local lines, members = { RULES:format(bench.ccache) }, {}
  for _, path in ipairs(disk.list(tree .. "/src")) do
    local stem = path:match "([^/]*)%.c$"
    if stem then table.insert(lines, ("build out/%s.o: cc src/%s.c"):format(stem, stem)) end
    if stem and stem ~= "lua" and stem ~= "luac" then
      table.insert(members, "out/" .. stem .. ".o")
    end
  end
  table.insert(lines, "build out/liblua.a: ar " .. table.concat(members, " ") .. "\n")
  return table.concat(lines, "\n")
end

local checkouts = 0

local function check_out()
  checkouts = checkouts + 1
  local tree = ("%s/checkout%d"):format(bench.folder, checkouts)
  process.run { "cp", "-Rp", require("support.toolchains").lua_sources, tree }
  disk.write(tree .. "/build.ninja", ninja_file(tree))
  return tree
end

--- Returns the three measurements of one build tool.
local function measurements(argv, cache_variable)
  local cache, tree
  local edits = 0
  local function build(folder)
    local seconds = bench.hyperfine(argv, { cwd = folder, env = { [cache_variable] = cache } })
    assert(process.run { folder .. "/out/lua", "-e", "print(6 * 7)" } == "42")
    return seconds
  end
  return {
    cold = function()
      cache, tree = bench.new_cache(), check_out()
      return build(tree)
    end,
    edited = function()
      edits = edits + 1
      local path = tree .. "/src/lmathlib.c"
      disk.write(path, ("%sint edit%d = 1;\n"):format(disk.read(path), edits))
      return build(tree)
    end,
    elsewhere = function()
      return build(check_out())
    end,
  }
end

local function run()
  local peer = measurements("ninja -j" .. kiln.config.jobs, "CCACHE_DIR")
  local own = measurements(("'%s' run '%s'"):format(disk.kiln, EXAMPLE), "KILN_CACHE_DIR")
  local function compare(label, measurement, rounds, goal)
    local peer_seconds, seconds, ratio = bench.paired(rounds, peer[measurement], own[measurement])
    bench.time("ninja and ccache, " .. label, peer_seconds)
    bench.time("kiln, " .. label, seconds)
    bench.figure("ninja / kiln, " .. label, ratio, goal)
  end
  compare("cold", "cold", ROUNDS, ">= 1")
  compare("after one edit", "edited", SHORT_ROUNDS, ">= 1")
  compare("in another checkout", "elsewhere", SHORT_ROUNDS, ">= 3")
end

return { title = "a real project of 34 sources, beside ninja with ccache", run = run }
