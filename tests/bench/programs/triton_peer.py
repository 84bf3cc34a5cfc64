"""triton_peer.py cold|cached|launch FOLDER [LAUNCHES]: the seconds that Triton takes by itself."""

import ctypes
import importlib
import sys
import time
from pathlib import Path
from typing import Any


def build(kernel: str, pointer: str, seed: str) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    function, pointer = getattr(importlib.import_module("kernels"), kernel), pointer.split(":")[0]
    signature = {"x": pointer, "y": pointer, "n": "i32", "SEED": "constexpr"}
    hints = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    source = triton.compiler.ASTSource(function, signature, {"SEED": int(seed)}, hints)
    return triton.compile(source, GPUTarget("cuda", 90, 32))


def time_builds(folder: str, is_cold: bool) -> float:
    first, *rest = [line.split() for line in Path(folder, "list").read_text().splitlines()]
    # A program that uses Triton has imported it, and the kernels' module, before it wants one.
    for module in ("triton.backends.compiler", "kernels"):
        importlib.import_module(module)
    if is_cold:
        build(*first)
    start = time.perf_counter()
    kernels = [build(*each) for each in rest]
    assert all(each.asm["cubin"] for each in kernels)
    return time.perf_counter() - start


class Floats:
    """Device memory, in place of a torch tensor."""

    dtype = "float32"

    def __init__(self, cuda: ctypes.CDLL) -> None:
        self.address = ctypes.c_uint64()
        assert cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(128)) == 0

    def data_ptr(self) -> int:
        return self.address.value


def time_launch(launches: int) -> float:
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    fill, x = importlib.import_module("kernels").fill, Floats(cuda)
    for count in (1000, launches):
        start = time.perf_counter()
        for i in range(count):
            fill[(1,)](x, 16 * i, num_warps=1)
        assert cuda.cuCtxSynchronize() == 0
    return (time.perf_counter() - start) / launches


def main(action: str, folder: str, launches: str = "0") -> None:
    sys.path.insert(0, folder)
    is_launch = action == "launch"
    print(time_launch(int(launches)) if is_launch else time_builds(folder, action == "cold"))


main(*sys.argv[1:])
