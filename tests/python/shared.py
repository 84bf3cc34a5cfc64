"""What the Python tests share."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[2]
SEED = 19 + 1000 * int(os.environ.get("KILN_TEST_SEED", "0"))  # as in tests/support/seeds.lua
ADD: dict[str, Any] = {
    "source": "int add(int a, int b) { return a + b; }",
    "functions": {"add": "int (int, int)"},
}


def output(*command: str | Path, **options: Any) -> str:
    """What a program prints, which must succeed."""
    ran = subprocess.run(
        command, capture_output=True, text=True, timeout=600, check=False, **options
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return str(ran.stdout)


def python(script: str) -> str:
    return output(sys.executable, "-c", script)


def python_with(toolchain: str) -> Path:
    """The Python that `./dev setup all` made for a toolchain: see toolchains.lua."""
    if toolchain in os.environ.get("KILN_TEST_PACKAGES", "").split():
        return Path(os.environ["KILN_TEST_PYTHON"])
    path = Path(os.environ.get("KILN_TEST_TOOLS", ""), toolchain, "bin", "python")
    if not path.exists():
        pytest.skip(f"needs a Python with {toolchain}")
    return path


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def gated(name: str = "gate") -> dict[str, Any]:
    """A `command` request that writes its process's id to NAME.pid, and waits for the file NAME."""
    script = (
        'echo $$ >"$0.new"; mv "$0.new" "$0.pid"; until [ -e "$0" ]; do sleep 0.02; done; : >out'
    )
    return {"steps": [["sh", "-c", script, Path(name).absolute()]], "outputs": ["out"]}


class Exported:
    """An array that has only DLPack, and may claim to be on a CUDA or ROCm device."""

    def __init__(self, array: Any, cuda: int | None = None, rocm: int | None = None) -> None:
        self.array = array
        self.device: Any = [2, cuda] if rocm is None else [10, rocm]
        self.streams: list[object] = []  # These are the streams that consumers have named.

    def __dlpack__(self, **options: object) -> object:
        self.streams.append(options.pop("stream", None))
        capsule = self.array.__dlpack__(**options)
        if self.device[1] is not None:
            prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            managed = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(
                capsule, b"dltensor_versioned"
            )
            (ctypes.c_int32 * 2).from_address(managed + 40)[:] = self.device
        return capsule
