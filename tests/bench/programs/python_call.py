"""Time calls through kiln and through ctypes, and print the seconds that each takes, as JSON."""

import ctypes
import json
import timeit

import numpy as np
import torch

import kiln

SOURCE = """int add(int a, int b) { return a + b; }
void axpy(float *y, const float *x, float a, long n) { while (n--) y[n] += a * x[n]; }"""
FUNCTIONS = {"add": "int (int, int)", "axpy": "void (float *, const float *, float, long)"}
# For each kind of argument: through kiln, and the quickest way through ctypes.
CALLS = {
    "integers": ("add(1, 2)", "bare_add(1, 2)"),
    "arrays": ("axpy(y, x, 2.0, 1)", "bare_axpy(y.ctypes.data, x.ctypes.data, 2.0, 1)"),
    "addresses": ("axpy(y, x, 2.0, 1)", "bare_axpy(at_y, at_x, 2.0, 1)"),
    "tensors": ("axpy(v, u, 2.0, 1)", "bare_axpy(v.data_ptr(), u.data_ptr(), 2.0, 1)"),
}

artifact = kiln.build("c", source=SOURCE, functions=FUNCTIONS)
library, bare = artifact.load(), ctypes.CDLL(str(artifact.path()))
add, axpy, bare_add, bare_axpy = library.add, library.axpy, bare.add, bare.axpy
bare_axpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float, ctypes.c_long]
bare_axpy.restype = None
x, y, u, v = np.zeros(8, np.float32), np.zeros(8, np.float32), torch.zeros(8), torch.zeros(8)
at_x, at_y = x.ctypes.data, y.ctypes.data


def seconds(statement: str, count: int = 20_000) -> float:
    return min(timeit.repeat(statement, number=count, repeat=15, globals=globals())) / count


figures = {kind: [seconds(statement) for statement in pair] for kind, pair in CALLS.items()}
print(json.dumps(figures))
