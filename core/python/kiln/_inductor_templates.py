"""Has kiln-cc compile the GPU kernels that Inductor makes from CUTLASS's and ROCm's templates."""

import functools

from torch._inductor import codecache

from . import Engine
from ._patches import Patches
from ._torch_commands import intercept, run_cached


def install(patches: Patches, engine: Engine | None) -> None:
    for cache in (codecache.CUDACodeCache, codecache.ROCmCodeCache):
        intercept(patches, cache.compile, "check_output", functools.partial(run_cached, engine))
