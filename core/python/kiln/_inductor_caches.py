"""Tells whether PyTorch has been asked for real compiles, which kiln's cache must then not serve.

This module imports nothing of PyTorch's, since a program can have used only what it has imported.
"""

import functools
import gc
import inspect
import os
import sys


def are_disabled() -> bool:
    """Tells whether `force_disable_caches` is set, or a `fresh_cache` block is open."""
    for name in ("torch.compiler.config", "torch._inductor.config"):
        if getattr(sys.modules.get(name), "force_disable_caches", False):
            return True
    # fresh_cache sets both variables in this way, which spares other programs the search.
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    may_be_fresh = os.environ.get("TRITON_CACHE_DIR") == os.path.join(folder, "triton")
    return may_be_fresh and _is_fresh(folder)


@functools.cache
def _is_fresh(folder: str) -> bool:
    """Tells whether an open `fresh_cache` block made a folder.

    The block may have begun before kiln was imported, so no wrapper could have seen it. But its
    generator is suspended for as long as it is open, and has the folder in a variable.
    """
    fresh_cache = getattr(sys.modules.get("torch._inductor.utils"), "fresh_cache", None)
    return fresh_cache is not None and any(
        any(isinstance(value, str) and value == folder for value in variables.values())
        for each in gc.get_referrers(inspect.unwrap(fresh_cache))
        if inspect.isgenerator(each) and (variables := inspect.getgeneratorlocals(each))
    )
