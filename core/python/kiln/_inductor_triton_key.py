"""Caches the hash of Triton's files, which Inductor puts in the key of even a CPU graph.

Every process reads half a gigabyte to compute it. Here a traced step calls Triton's own function,
so the cached hash is served only while those files are unchanged.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from torch._inductor import async_compile
from torch._inductor.runtime import triton_compat

from . import Engine, Future, default_engine
from ._inductor_caches import are_disabled
from ._inductor_frames import on_first_cpu_frame
from ._patches import Patches, ignoring_errors

_SCRIPT = """
import importlib, os, sys
os.nice(10)  # Only later processes gain from this run.
folder, name, file = sys.argv[1:]
sys.path.append(folder)
module = importlib.import_module(name)
assert module.__file__ == file
with open("key", "w") as key:
    key.write(module.triton_key())
"""


def install(patches: Patches, engine: Engine | None) -> None:
    if not triton_compat.HAS_TRITON:
        return
    function = triton_compat.triton_key
    begun: list[Future] = []

    def begin() -> None:
        if are_disabled() or async_compile.get_compile_threads() <= 1:
            return
        module = sys.modules[function.__module__]
        if function.__wrapped__.__globals__ is not vars(module):
            return  # The program has replaced the function.
        folder = Path(sys.modules["triton"].__path__[0]).parent
        python = [sys.executable, "-I", "-S", "-B", "-c", _SCRIPT]
        steps = [[*python, folder, module.__name__, module.__file__]]
        request = {"name": "Triton's key", "steps": steps, "outputs": ["key"], "priority": -1}
        begun.append((engine or default_engine()).submit("command", **request))

    def triton_key(original: Callable[[], str]) -> str:
        with ignoring_errors():
            if begun and begun[0].done():  # To wait for a miss would take longer than to hash.
                return begun[0].result().read().decode()
        return original()

    patches.wrap(triton_compat, "triton_key", triton_key)
    on_first_cpu_frame(patches, begin)
