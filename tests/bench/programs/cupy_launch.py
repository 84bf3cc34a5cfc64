"""Prints CuPy's seconds for a launch and for a cached load, as JSON."""

import json
import sys
import time

import cupy

LOADS = 50
SOURCE = 'extern "C" __global__ void fill(float *x, int n) { x[threadIdx.x] = n + %d; }'

start = time.perf_counter()
for variant in range(1, LOADS + 1):
    cupy.RawKernel(SOURCE % variant, "fill").compile()
load = (time.perf_counter() - start) / LOADS

fill, launches = cupy.RawKernel(SOURCE % 0, "fill"), int(sys.argv[1])
arguments = (cupy.zeros(32, "float32"), cupy.int32(1))
fill((1,), (32,), arguments)
cupy.cuda.Device().synchronize()
start = time.perf_counter()
for _ in range(launches):
    fill((1,), (32,), arguments)
cupy.cuda.Device().synchronize()
print(json.dumps({"launch": (time.perf_counter() - start) / launches, "load": load}))
