"""Has kiln build and cache the kernels of an unchanged Triton program. Triton still launches them.

docs/guides/triton.md is the user's guide.
"""

import functools
import importlib
import logging
from typing import Any

from . import Artifact, Engine

__all__ = ["artifact_of", "install", "uninstall"]

_hook: Any = None  # This is the _triton_hook.Hook that is installed.


def install(engine: Engine | None = None) -> bool:
    """Makes Triton get its kernels from `engine`, or from the default engine.

    If Triton is missing or does not fit, this warns, changes nothing, and returns False.
    """
    global _hook
    module = _hook_module()
    uninstall()
    if module:
        _hook = module.Hook(engine)
    return bool(module)


def uninstall() -> None:
    """Gives compiling back to Triton. The kernels that kiln has built stay usable."""
    global _hook
    if _hook:
        _hook.remove()
        _hook = None


def artifact_of(kernel: Any) -> Artifact | None:
    """Returns the artifact behind the CompiledKernel that a launch or `warmup` returned, or None if
    Triton compiled that kernel itself."""
    if not _hook_module():
        return None
    from ._triton_builds import artifacts

    # Under AsyncCompileMode, Triton returns a future of the kernel.
    return artifacts.get(kernel.result() if hasattr(kernel, "result") else kernel)


@functools.cache
def _hook_module() -> Any:
    """Imports the hook's code, or else warns. That import looks up all that the hook needs."""
    try:
        importlib.import_module("triton")  # Under KILN_HOOKS, this itself calls `install`.
        return importlib.import_module("._triton_hook", __package__)
    except (ImportError, AttributeError) as error:
        logging.getLogger("kiln").warning("kiln.triton leaves this Triton alone: %s", error)
        return None
