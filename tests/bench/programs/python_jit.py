"""Times a call with two arrays through kiln.jit and its peers, and prints the seconds as JSON."""

import json
import timeit
from typing import Any

import numba
import numpy as np

import kiln

BODY = "y[0] += x[0];"
CALLS = {
    "loaded": "loaded(y, x)",
    "jit": "jitted[1](y, x)",
    "tuned": "tuned[1](y, x)",
    "numba": "peer(y, x)",
}


def add(y: Any, x: Any) -> None:
    y[0] += x[0]


source, functions = f"void f(float *y, float *x) {{ {BODY} }}", {"f": "void (float *, float *)"}
loaded = kiln.load("c", source=source, functions=functions).f
jitted = kiln.jit("c", "f", ["y", "x"], source=BODY, openmp=False)
parameters: list[Any] = ["y", "x", {"name": "UNUSED", "constant": True}]
tunable = kiln.jit("c", "f", parameters, source=BODY, openmp=False)
tuned = kiln.run("return (...):tune { space = { UNUSED = { 1, 2 } } }", tunable)
peer = numba.njit(add)
x, y = np.ones(8, np.float32), np.zeros(8, np.float32)


def seconds(statement: str, count: int = 20_000) -> float:
    return min(timeit.repeat(statement, number=count, repeat=15, globals=globals())) / count


print(json.dumps({name: seconds(statement) for name, statement in CALLS.items()}))
