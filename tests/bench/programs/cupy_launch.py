"""cupy_launch.py CuPy|kiln LAUNCHES: the seconds to get a kernel and to launch it, as JSON.

A driver may put off loading a kernel, so getting one includes its first launch.
"""

import json
import sys
import time
from collections.abc import Callable

import cupy

import kiln

LOADS = 30
SOURCE = 'extern "C" __global__ void fill(float *x, int n) { x[threadIdx.x] = n + %d; }'

x, one = cupy.zeros(32, "float32"), cupy.int32(1)


def with_cupy(variant: int) -> Callable[[], object]:
    fill = cupy.RawKernel(SOURCE % variant, "fill")
    return lambda: fill((1,), (32,), (x, one))


def with_kiln(variant: int) -> Callable[[], object]:
    fill = kiln.load(
        "cuda", source=SOURCE % variant, functions={"fill": "void (float *, int)"}
    ).fill
    return lambda: fill.launch(x, 1, grid=1, block=32)


def seconds_each(count: int, action: Callable[[int], object]) -> float:
    start = time.perf_counter()
    for index in range(1, count + 1):
        action(index)
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) / count


get = {"CuPy": with_cupy, "kiln": with_kiln}[sys.argv[1]]
launch = get(0)
launch()
figures = {"load": seconds_each(LOADS, lambda variant: get(variant)())}
assert x.tolist() == [1 + LOADS] * 32
figures["launch"] = seconds_each(int(sys.argv[2]), lambda _: launch())
print(json.dumps(figures))
