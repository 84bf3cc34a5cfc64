"""Puts kiln in the place of triton.compile.

None of Triton's public hooks can do that. Its cache manager sees only a hash, which takes longer to
make than a whole cached sweep does, and Inductor bypasses the hooks of its JIT. So this module
replaces the public function itself, under each name that Triton has for it.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable
from typing import Any

import triton
import triton.compiler.compiler
from triton.runtime import JITFunction

from _kiln_hooks import when_imported

from . import Engine, Error, _triton_inductor, _triton_sweeps, default_engine
from ._patches import Patches
from ._triton_builds import Batch

_HOMES = (triton, triton.compiler, triton.compiler.compiler)

# The user has asked for errors of these kinds, by a setting or by cancelling.
_WANTED_ERRORS = ("miss", "timeout", "cancelled")

# This maps each wrapper of triton.compile, even one that was uninstalled, to what it wraps.
_originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _require_parameters(function: Callable[..., Any], *names: str) -> None:
    found = list(inspect.signature(function).parameters)
    if [name for name in found if not name.startswith("_")] != list(names):
        raise ImportError(f"its {function.__qualname__} takes {', '.join(found)}")


_require_parameters(triton.compiler.compiler.compile, "src", "target", "options")
_require_parameters(triton.compiler.CompiledKernel, "src", "metadata_group", "hash")


class Hook:
    """Installs itself when it is made."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine
        self._patches = Patches()
        for home in _HOMES:
            original = home.compile
            _originals[self._patches.wrap(home, "compile", self._compile)] = original
        self._patches.put(JITFunction, "compile", property(_get_compile, _set_compile))
        _triton_sweeps.install(self._patches)
        cover_inductor = functools.partial(_triton_inductor.install, self._patches)
        self._stop_waiting = when_imported(_triton_inductor.MODULE, cover_inductor)

    def remove(self) -> None:
        self._stop_waiting()
        self._patches.undo()

    def _compile(
        self,
        original: Callable[..., Any],
        src: Any,
        target: Any = None,
        options: dict[str, Any] | None = None,
        *others: object,
        **named: object,
    ) -> Any:
        """If kiln fails, Triton compiles the kernel. So a mistake in it raises the very exception
        that it would without kiln, and a fault of kiln's own does not break the program."""
        target = target or triton.runtime.driver.active.get_current_target()
        reason = None
        try:
            build = Batch.build_for(self._engine or default_engine(), src, target, options or {})
            if build:
                return build.finish()
        except Error as error:
            if error.kind in _WANTED_ERRORS or Batch.is_starting():
                raise
            reason = (error.log.strip() or error.message).splitlines()[-1]
        except Exception as error:
            if isinstance(error, triton.CompilationError) or Batch.is_starting():
                raise
            reason = repr(error)
        kernel = original(src, target, options, *others, **named)
        if reason:
            _warn_once(reason)
        return kernel


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("kiln").warning("Triton is compiling what kiln could not: %s", reason)


# At its first launch, a JITFunction keeps triton.compile as an attribute. A property takes
# precedence over that, so the hook also reaches the functions that ran before it was installed.
def _get_compile(function: Any) -> Any:
    if "compile" not in vars(function):
        raise AttributeError("compile", name="compile", obj=function)
    kept = vars(function)["compile"]
    current = triton.compiler.compile
    return current if _originals.get(kept, kept) is _originals.get(current) else kept


def _set_compile(function: Any, value: object) -> None:
    vars(function)["compile"] = value
