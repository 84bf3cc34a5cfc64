"""kiln compiles source text with real toolchains, caches the results and loads them.

The functions of this module call the methods of a default Engine. docs/guides/python.md describes
them.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from . import _jobs
from ._engine import Engine
from ._errors import CompileError, Error, UsageError
from ._events import Listener
from ._futures import Future
from ._kernels import JitKernel, Kernel, strided
from ._libraries import Library, address
from ._objects import Artifact, Buffer, Object, Plan
from ._winners import Winners

if TYPE_CHECKING:
    from ._memos import Guarded, memo
    from ._strategies import Search
    from ._templates import Instance, Template
    from ._triton_kernels import TritonKernel as TritonKernel
    from ._tuning import TunedKernel, Tuning

__all__ = [
    "Artifact", "Buffer", "CompileError", "Engine", "Error", "Future", "Guarded", "Instance",
    "JitKernel", "Kernel", "Library", "Listener", "Object", "Plan", "Search", "Template",
    "TunedKernel", "Tuning", "UsageError", "Winners", "address", "build", "configure",
    "default_engine", "device", "explain", "find", "jit", "load", "memo", "on", "plan", "run",
    "setting", "settings", "stats", "strided", "submit", "template", "tune", "warm", "winners",
]  # fmt: skip
__version__: str = _jobs.VERSION

_P = ParamSpec("_P")
_R = TypeVar("_R")

# This is a dictionary because setdefault is atomic: threads that race get the same engine.
_engines: dict[str, Engine] = {}


def default_engine() -> Engine:
    """Returns the engine behind this module's functions, and opens it if this is the first use."""
    return _engines.get("default") or _engines.setdefault("default", Engine())


# Most programs use none of these names, so their modules are imported at the first use.
_LAZY = {
    "Guarded": "._memos",
    "memo": "._memos",
    "Instance": "._templates",
    "Template": "._templates",
    "Search": "._strategies",
    "TritonKernel": "._triton_kernels",
    "TunedKernel": "._tuning",
    "Tuning": "._tuning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'kiln' has no attribute '{name}'", name=name)
        return getattr(importlib.import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


def _of_default(method: Callable[Concatenate[Engine, _P], _R]) -> Callable[_P, _R]:
    """Turns a method of Engine into a function that uses the default engine."""

    @functools.wraps(method)
    def function(*arguments: _P.args, **named: _P.kwargs) -> _R:
        return method(default_engine(), *arguments, **named)

    return function


submit = _of_default(Engine.submit)
build = _of_default(Engine.build)
load = _of_default(Engine.load)
find = _of_default(Engine.find)
explain = _of_default(Engine.explain)
plan = _of_default(Engine.plan)
warm = _of_default(Engine.warm)
if TYPE_CHECKING:
    jit = Engine().jit  # The type of `_of_default` would keep only one of the overloads.
else:
    jit = _of_default(Engine.jit)
template = _of_default(Engine.template)
tune = _of_default(Engine.tune)
winners = Winners(lambda: default_engine()._bridge)
device = _of_default(Engine.device)
run = _of_default(Engine.run)
configure = _of_default(Engine.configure)
settings = _of_default(Engine.settings)
setting = _of_default(Engine.setting)
on = _of_default(Engine.on)
stats = _of_default(Engine.stats)
