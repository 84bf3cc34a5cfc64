"""host.py INPUT: times an operation from Python, and prints its seconds and the peak of memory.

Each operation does what the one of its name in operations.lua does.
"""

import ctypes
import json
import re
import sys
import timeit
from pathlib import Path
from typing import Any

import numpy as np

import kiln

BATCHES, BATCH_SECONDS = 5, 0.01

given = json.loads(Path(sys.argv[1]).read_text())
text = Path(given["text"]).read_bytes() if "text" in given else None
memory = np.zeros(4096, np.float32)
engine = kiln.default_engine()


def call_with_pairs(function: Any, pointer: Any, keywords: str = "") -> timeit.Timer:
    statement = f"function({'pointer, 3, ' * given['pairs']}{keywords})"
    return timeit.Timer(statement, globals={"function": function, "pointer": pointer})


def define_kernel() -> Any:
    fields = dict(given["kernel"])
    return kiln.jit(fields.pop("backend"), fields.pop("name"), fields.pop("parameters"), **fields)


def request() -> timeit.Timer:
    if "warm_up" in given:
        kiln.load("c", source=given["warm_up"])

    def action() -> None:
        backend = given["backend"]
        requests = [{**each, "source": text} if text else each for each in given["requests"]]
        if len(requests) == 1:
            artifacts = [kiln.build(backend, **requests[0])]
        else:
            futures = [kiln.submit(backend, **each) for each in requests]
            artifacts = [future.result() for future in futures]
        for artifact in artifacts:
            assert "is_priming" in given or artifact.outcome == given["outcome"], artifact.outcome
            if "symbol" in given:
                assert kiln.address(artifact.load(), given["symbol"])

    return timeit.Timer(action)


def explain() -> timeit.Timer:
    options = given["requests"][0]
    return timeit.Timer(lambda: kiln.explain(given["backend"], source=text, **options)[0])


def call() -> timeit.Timer:
    return call_with_pairs(kiln.load("c", **given["requests"][0]).first, memory)


def jit() -> timeit.Timer:
    return call_with_pairs(define_kernel()[1], memory)


def launch() -> timeit.Timer:
    kernel = kiln.load("cuda", **given["requests"][0]).first
    return call_with_pairs(kernel.launch, kiln.device("cuda").buffer("float", 1), "grid=1, block=1")


def template() -> timeit.Timer:
    tiled = kiln.template("tiled", source=text, grid=lambda _: 1)
    return timeit.Timer(lambda: tiled.instantiate(**given["instance"]).source)


def memo() -> timeit.Timer:
    @kiln.memo
    def compute(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    return timeit.Timer(lambda: compute(given["file"]))


def tune() -> timeit.Timer:
    candidates = [{"kernel": define_kernel(), "grid": 1, "space": given["space"]}]

    def action() -> None:
        result = kiln.tune("noise", candidates, arguments=given["arguments"])
        assert "is_priming" in given or result.outcome == given["outcome"], result.outcome

    return timeit.Timer(action)


def own_call() -> timeit.Timer:
    return call_with_pairs(lambda *_: None, memory)


def through_ctypes() -> timeit.Timer:
    """ctypes is given the arrays' addresses, which spares it looking at them."""
    function = ctypes.CDLL(str(kiln.build("c", **given["requests"][0]).path())).first
    function.argtypes = [ctypes.c_void_p, ctypes.c_int] * given["pairs"]
    return call_with_pairs(function, memory.ctypes.data)


def quickest(timer: timeit.Timer) -> float:
    count = 1
    timer.timeit(1)
    while timer.timeit(count) < BATCH_SECONDS:
        count *= 2
    return min(timer.repeat(BATCHES, count)) / count


timer = globals()[given["operation"]]()
seconds = timer.timeit(1) if given.get("once") else quickest(timer)
kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
print(json.dumps({"seconds": seconds, "peak": int(kilobytes) * 1024}))
