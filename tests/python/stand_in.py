"""Builds and reads the mock of a GPU's driver: see tests/support/gpu_driver.h."""

import ctypes
import os
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from shared import ROOT, output


class StandIn:
    """The mock of CUDA's or HIP's driver, with PyTorch's current stream on device N at `stream` + N.

    `sizes` are those of the arguments that a launch records.
    """

    def __init__(
        self, monkeypatch: pytest.MonkeyPatch, kind: str = "cuda", sizes: tuple[int, ...] = (8, 4)
    ) -> None:
        cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        home = cuda if kind == "cuda" else Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
        if not shutil.which(home / "bin" / "nvcc" if kind == "cuda" else "hipcc"):
            pytest.skip(f"needs the {kind} toolkit")
        self.kind = kind
        self.stream = 0x50  # With 0, each device's current stream is its default stream.
        self.index = 0
        path = Path("driver.so").absolute()
        names = ("gpu_driver.c", "gpu_cuda.c" if kind == "cuda" else "gpu_hip.c")
        flags = ("-D_GNU_SOURCE", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{home}/include")
        output("gcc", *flags, *[ROOT / "tests/support" / name for name in names], "-o", path)
        monkeypatch.setenv(f"KILN_{kind.upper()}_DRIVER", str(path))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
        monkeypatch.setattr(torch.cuda, "current_stream", self._current_stream)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.index)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        self.driver = ctypes.CDLL(str(path))
        self.driver.gpu_calls.restype = ctypes.c_char_p
        self.driver.gpu_breaches.restype = ctypes.c_char_p
        (ctypes.c_int * (3 + len(sizes))).in_dll(self.driver, "gpu_settings")[3:] = list(sizes)
        self.memory = np.zeros(4, np.float32)

    def _current_stream(self, index: int) -> SimpleNamespace:
        return SimpleNamespace(cuda_stream=self.stream and self.stream + index)

    def use_device(self, index: int) -> None:
        """Makes a device current on this thread, as a host would without kiln."""
        self.index = index
        (self.driver.gpu_new_context if self.kind == "cuda" else self.driver.hipSetDevice)(index)

    def calls(self) -> str:
        """The driver's calls since it was last asked, one a line."""
        return str(self.driver.gpu_calls().decode())

    def breaches(self) -> str:
        """The rules that have been broken since the driver was last asked, one a line."""
        return str(self.driver.gpu_breaches().decode())

    def launches(self) -> list[str]:
        """The lines about launches and their arguments, since the driver was last asked."""
        lines = self.calls().splitlines()
        return [line for line in lines if line.startswith("argument") or "LaunchKernel" in line]

    def launch(self) -> tuple[str, int, float]:
        """The shape and stream of the last launch, and its two arguments."""
        *_, first, second, last = [line.split(" ", 1)[1] for line in self.launches()]
        address, number = struct.unpack("Pf", bytes.fromhex(first + second))
        return last, address, number
