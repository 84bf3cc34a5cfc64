"""Time what torch.compile spends on C++ builds for two models, and print {"seconds": ...}.

That is all the time in which it submits kernels or prepares for them, or waits for them to be built
and loaded. "whole" is the time from the first torch.compile to the last result.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from environment import configure
from models import MODELS
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.cpp_builder import CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa

import kiln.torch
from kiln import _inductor

spans: list[float] = []


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        spans.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builder", choices=("inductor", "kiln"))
    parser.add_argument("cache", metavar="CACHE_DIR", type=Path)
    arguments = parser.parse_args()
    configure(arguments.cache / "inductor")
    if arguments.builder == "kiln":
        _inductor._begin_header = timed(_inductor._begin_header)
        _inductor._begin_kernel = timed(_inductor._begin_kernel)
        timed(lambda: kiln.torch.install(kiln.Engine(cache_dir=arguments.cache / "kiln")))()

    # Probing the CPU and the compiler, and the imports behind that, are not the cache's work.
    CppTorchDeviceOptions(device_type="cpu", vec_isa=pick_vec_isa())

    AsyncCompile.cpp_pybinding = timed(AsyncCompile.cpp_pybinding)
    AsyncCompile.wait = timed(AsyncCompile.wait)
    start = time.perf_counter()
    for make in MODELS:
        model, batch = make()
        torch.compile(model, fullgraph=True, dynamic=False)(batch).sum().backward()
    print(json.dumps({"seconds": sum(spans), "whole": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
