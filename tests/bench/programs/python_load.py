"""python_load.py COUNT MODE [PATH...]: prints, as JSON, the seconds that COUNT cached kernels take.

kiln    asks for each kernel and loads it, one at a time
ctypes  loads the libraries at the paths
stat    examines each kernel's inputs that exist, as a request must in order to see an edit
paths   builds the kernels, and prints their paths in place of the seconds
"""

import ctypes
import json
import sys
import time

import kiln

FUNCTIONS = {"add": "int (int, int)"}
STAT = """local ffi, artifact, count = require "ffi", ...
ffi.cdef "int lstat(const char *path, void *info);"
local source, info = require("kiln.engine.artifacts").origin(artifact).source, ffi.new "char[256]"
local paths = {}
for _, input in ipairs(require("kiln.base.core").decode(source.store:dependencies(source.record))) do
  if input[2]:find "[fdl]" then paths[input[1]] = true end
end
local start = os.clock()
for _ = 1, count do
  for path in pairs(paths) do ffi.C.lstat(path, info) end
end
return os.clock() - start"""

count, mode, paths = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
first, *sources = [f"int add(int a, int b) {{ return a + b + {i}; }}" for i in range(count + 1)]


def build_all() -> list[str]:
    futures = [kiln.submit("c", source=source, functions=FUNCTIONS) for source in sources]
    return [str(future.result().path()) for future in futures]


def time_loads() -> float:
    start = time.perf_counter()
    if mode == "ctypes":
        functions = [ctypes.CDLL(path).add for path in paths]
    else:
        functions = [kiln.load("c", source=source, functions=FUNCTIONS).add for source in sources]
    seconds = time.perf_counter() - start
    assert [add(0, -1) for add in functions] == list(range(count))
    assert kiln.stats()["compiles"] == 0
    return seconds


# The first kernel is not timed: it opens the engine, and probes the compiler.
artifact = kiln.build("c", source=first, functions=FUNCTIONS)
library = artifact.load()
if mode == "paths":
    print(json.dumps(build_all()))
else:
    print(kiln.run(STAT, artifact, count) if mode == "stat" else time_loads())
