"""The same as tune.lua with Kernel Tuner, whose import is not counted."""

import json
import sys
import time
from pathlib import Path

import kernel_tuner
import numpy

SPACE = {"BK": [32, 64, 128, 256], "BM": [1, 2, 4, 8], "BN": [8, 16, 32, 64]}


def main(source: str, size: int, strategy: str) -> None:
    start = time.perf_counter()
    a, b = numpy.random.uniform(-1, 1, (2, size, size)).astype(numpy.float32)
    rows, _ = kernel_tuner.tune_kernel(
        "tiled",
        Path(source).read_text(),
        1,
        [numpy.zeros_like(a), a, b],
        SPACE,
        answer=[a @ b, None, None],
        atol=1e-3,
        lang="C",
        compiler_options=["-O3", "-march=native", f"-DN={size}"],
        strategy=strategy,
        quiet=True,
    )
    seconds = time.perf_counter() - start
    names = [" ".join(f"{name}={row[name]}" for name in SPACE) for row in rows]
    means = {name: row["time"] for name, row in zip(names, rows, strict=True)}
    times = {name: min(row["times"]) / 1e3 for name, row in zip(names, rows, strict=True)}
    winner = min(means, key=lambda name: means[name])
    print(json.dumps({"seconds": seconds, "winner": winner, "times": times}))


main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
