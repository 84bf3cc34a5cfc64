"""triton_real.py triton|async|kiln sweep:NAME|each: the seconds that real kernels take to compile.

The imports are not timed on either side, but the start of kiln's engine and worker is.
"""

import concurrent.futures
import contextlib
import os
import sys
import time

import real_kernels
import triton
import triton.compiler.code_generator  # Triton would import this at its first compile.
from triton.runtime import Autotuner

import kiln.triton


def sweep(launch: real_kernels.Launch) -> None:
    """Warms the autotuner itself, since a `warmup` through Heuristics would also measure."""
    tuner = next(each for each in launch.layers if isinstance(each, Autotuner))
    tuned = tuner.configs[0].all_kwargs()
    named = {name: value for name, value in launch.bare().named.items() if name not in tuned}
    tuner.warmup(*launch.arguments, grid=launch.grid, **named)


def main(way: str, work: str) -> None:
    launches = {launch.name: launch for launch in real_kernels.collect()}
    if way == "kiln":
        assert kiln.triton.install()  # This only imports. The first kernel opens the engine.
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        if way == "async":
            cores = len(os.sched_getaffinity(0))
            executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(cores))
            stack.enter_context(triton.AsyncCompileMode(executor))
        if work == "each":
            for launch in launches.values():
                launch.bare().warmup()
        else:
            sweep(launches[work.removeprefix("sweep:")])
    seconds = time.perf_counter() - start
    stats = kiln.stats()
    assert not stats["failures"] and not stats["not_kept"]
    print(seconds, stats["compiles"], stats["hits"])


main(*sys.argv[1:])
