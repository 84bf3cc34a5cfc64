"""A Triton program that knows nothing of kiln, with a mock driver whose launches only take notes.

As a script, it tunes one kernel, and prints how it got each binary and the hash of their bytes.
"""

# mypy: allow-untyped-decorators
import hashlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

TARGET = GPUTarget("cuda", 90, 32)
FLOATS = triton.runtime.MockTensor(tl.float32)
BLOCKS = (32, 64, 128)


def use_driver(target: Any = TARGET) -> list[Any]:
    """Gives Triton a mock driver, and returns the list to which it adds each launch's binary. Its
    benchmarks find each kernel quicker than the one before."""
    launched: list[Any] = []

    def benchmark(call: Callable[[], None], quantiles: object) -> list[float]:
        call()
        return [-len(launched)]

    def launch(x: int, y: int, z: int, stream: int, binary: bytes, *_: object) -> None:
        launched.append(binary)

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 232448},
        load_binary=lambda name, binary, shared, device: (1, binary, 32, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_benchmarker=lambda: benchmark,
        launcher_cls=lambda source, metadata: launch,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    return launched


def fill(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):  # type: ignore[no-untyped-def]
    tl.static_assert(BLOCK > 1, "the block is too small")
    at = tl.arange(0, BLOCK)
    tl.store(x + at, at, None if EVEN else at < n)


def tuned(blocks: tuple[int, ...] = BLOCKS, **options: Any) -> Any:
    """Returns `fill` with its decorators, as a new kernel that has compiled nothing."""
    even = triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=["n"], **options)(even(triton.jit(fill)))


def main() -> None:
    modules: dict[str, Any] = sys.modules
    # Triton 3.6 would spend seconds importing PyTorch, only to learn the type of its tensors.
    modules["torch"] = SimpleNamespace(Tensor=type("Tensor", (), {}))
    launched = use_driver()
    outcomes = []

    def note(*, cache_hit: bool, **_: object) -> None:
        outcomes.append("hit" if cache_hit else "miss")

    triton.knobs.compilation.listener = note
    tuned()[(1,)](FLOATS, 64)
    kiln = sys.modules.get("kiln")
    compiles = kiln.stats()["compiles"] if kiln else "unhooked"
    print(compiles, *sorted(set(outcomes)), hashlib.sha256(b"".join(launched)).hexdigest())


if __name__ == "__main__":
    main()
