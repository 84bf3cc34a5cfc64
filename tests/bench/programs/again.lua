-- The seconds to load a loaded kernel again, and to stat its inputs: all, and those that exist.
local ffi = require "ffi"
local kiln = require "kiln"
local now = require "bench.programs.clock"

ffi.cdef "int lstat(const char *path, void *info);"

local ROUNDS = 3000
local REQUEST = {
  source = '#include <cmath>\n#include <vector>\nextern "C" void f() {}',
  functions = { f = "void ()" },
}

local artifact = kiln.build("cpp", REQUEST)
local loaded, origin = artifact:load(), require("kiln.engine.artifacts").origin(artifact)
local present, absent, info = {}, {}, ffi.new "char[256]"
for _, fact in
  ipairs(require("kiln.base.core").decode(origin.source.store:dependencies(origin.source.record)))
do
  local paths = fact[2] == "a" and absent or present
  paths[#paths + 1] = fact[1]:find "^/" and fact[1] or nil
end

local function stat_all(paths)
  local start = now()
  for i = 1, #paths do
    ffi.C.lstat(paths[i], info)
  end
  return (now() - start) / ROUNDS
end

local figures = { asking = 0, present = 0, bare = 0, inputs = #present + #absent }
for _ = 1, ROUNDS do
  local start = now()
  kiln.load("cpp", REQUEST).f()
  figures.asking = figures.asking + (now() - start) / ROUNDS
  figures.present, figures.bare =
    figures.present + stat_all(present), figures.bare + stat_all(absent)
end
figures.bare = figures.bare + figures.present
kiln.close(loaded)
print(require("dkjson").encode(figures))
