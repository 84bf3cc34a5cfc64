"""python_load.py COUNT [paths|PATH...]: asks for kernels and loads them, one at a time.

It prints the seconds as JSON. Given the libraries' paths, it loads those with ctypes instead.
"""

import ctypes
import json
import sys
import time

import kiln

FUNCTIONS = {"add": "int (int, int)"}

# The first kernel is not timed: it opens the engine, and probes the compiler.
first, *sources = [
    f"int add(int a, int b) {{ return a + b + {i}; }}" for i in range(int(sys.argv[1]) + 1)
]
paths = sys.argv[2:]
if paths == ["paths"]:
    futures = [kiln.submit("c", source=each, functions=FUNCTIONS) for each in (first, *sources)]
    print(json.dumps([str(future.result().path()) for future in futures[1:]]))
    sys.exit()
kept = kiln.load("c", source=first, functions=FUNCTIONS)
start = time.perf_counter()
if paths:
    functions = [ctypes.CDLL(path).add for path in paths]
else:
    functions = [kiln.load("c", source=source, functions=FUNCTIONS).add for source in sources]
seconds = time.perf_counter() - start
assert [add(0, -1) for add in functions] == list(range(len(sources)))
assert kiln.stats()["compiles"] == 0
print(seconds)
