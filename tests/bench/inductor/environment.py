"""Sets Inductor up in the same way for recording and for timing."""

import ctypes
import os
import sys
from pathlib import Path

from torch._inductor import codecache, config

# Vector maths: a library of its own in conda-forge's build, part of libtorch_cpu in others.
SLEEF = Path(sys.prefix, "lib", "libsleef.so")


def configure(cache: Path) -> None:
    """Make Inductor vectorise, use the g++ on PATH, and keep all it builds under `cache`."""
    config.cpp.cxx = ("g++",)
    move_cache(cache.resolve())
    if SLEEF.exists():
        # Inductor does not link it, so its ISA probes would fail and leave every kernel scalar.
        ctypes.CDLL(str(SLEEF), ctypes.RTLD_GLOBAL)
        config.cpp.vec_isa_ok = True


def move_cache(cache: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)

    # Precompiled headers ignore that variable: left alone, they would warm up a cold run.
    if not hasattr(codecache, "_HEADER_DIR"):
        raise RuntimeError("cannot tell where this PyTorch keeps its precompiled headers")
    codecache._HEADER_DIR = str(cache / "precompiled_headers")
    codecache._HEADER_LOCK_DIR = str(cache / "precompiled_headers" / "locks")
