"""python_launch.py FOLDER gpu|mock: the seconds of a launch through Triton and kiln, as JSON.

Both launch one Triton kernel on the same tensors, which are PyTorch's if there is a GPU.
"""

import ctypes
import importlib
import json
import sys
import timeit
from pathlib import Path
from typing import Any

import kiln

KERNEL = """import triton
import triton.language as tl

@triton.jit
def add(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)
"""
# This is DLPack's exchange API, for tensors that are all four floats at one address on device 0.
EXCHANGE = """#include "dlpack.h"
static int from_object(void *object, dl_versioned **out) {
  static int64_t shape = 4;
  static dl_versioned tensor = {DL_MAJOR, .tensor = {(void *)4096, DL_CUDA, 0, 1, {DL_FLOAT, 32, 1}, &shape}};
  *out = &tensor;
  return 0;
}
static int work_stream(int32_t type, int32_t index, void **out) { *out = 0; return 0; }
dl_exchange exchange = {DL_MAJOR, .from_object = from_object, .work_stream = work_stream};"""
CALLS = {
    "triton": "peer[(1,)](x, y, 1000, BLOCK=1024)",
    "jit": "jitted[(1,)](x, y, 1000, BLOCK=1024)",
    "loaded": "loaded.launch(x, y, 1000, grid=1)",
}
CAPSULE_NAME = b"dlpack_exchange_api"

headers = Path(__file__).parents[3] / "core/launch"
exchange = kiln.load("c", source=EXCHANGE, include_dirs=[headers])
prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))


class Tensor:
    """Offers each side what it uses of a PyTorch tensor, in C as PyTorch does."""

    dtype = "float32"
    data_ptr = (4096).__int__
    __dlpack_c_exchange_api__ = new_capsule(kiln.address(exchange, "exchange"), CAPSULE_NAME, None)


file = Path(sys.argv[1], "kernels.py")
file.write_text(KERNEL)
sys.path.insert(0, sys.argv[1])
peer = importlib.import_module("kernels").add
parameters: list[Any] = ["x", "y", "n", {"name": "BLOCK", "constant": True}]
jitted = kiln.jit("triton", "add", parameters, file=file)
signature = {"x": "*fp32:16", "y": "*fp32:16", "n": "i32"}
loaded = kiln.load(
    "triton", file=file, kernel="add", signature=signature, constants={"BLOCK": 1024}
)
if sys.argv[2] == "gpu":
    x, y = importlib.import_module("torch").zeros(2, 1024, device="cuda")
else:
    x, y = Tensor(), Tensor()


def seconds(statement: str, count: int = 5000) -> float:
    return min(timeit.repeat(statement, number=count, repeat=15, globals=globals())) / count


print(json.dumps({name: seconds(statement) for name, statement in CALLS.items()}))
