"""Joins kiln to PyTorch: kernels become custom operators, and torch.compile builds with kiln.

PyTorch has no public hooks for its builds, so `install` patches private functions. The patches come
in parts that fit or fail on their own. docs/guides/torch-compile.md is the user's guide.
"""

import functools
import importlib
import logging
import sys
from typing import NamedTuple

from _kiln_hooks import when_imported

from . import Engine
from ._patches import Patches

__all__ = ["custom_op", "install", "uninstall"]


class _Part(NamedTuple):
    """A module with `install(patches, engine)`, which raises if this PyTorch lacks what it needs.

    `fallback` may name a module of the same kind that uses only public settings. That is installed
    if none of the parts that name it fits.
    """

    module: str
    covers: str
    fallback: str | None = None


# Each list of parts is installed when the program imports its module, as these are slow to import.
# torch.compile imports compile_fx before it traces anything.
_PARTS = {
    "torch._inductor.compile_fx": [
        _Part("_inductor_probes", "the probes of instruction sets"),
        _Part("_inductor_triton_key", "the hash of Triton's files"),
        _Part("_inductor_kernels", "the C++ kernels of graphs", "_inductor_settings"),
        _Part("_inductor_commands", "AOTInductor's builds", "_inductor_settings"),
        _Part("_inductor_templates", "CUTLASS and ROCm kernels"),
        _Part("_inductor_children", "builds in Inductor's child processes"),
    ],
    "torch.utils.cpp_extension": [_Part("_torch_extensions", "cpp_extension's builds")],
    "triton": [_Part("_torch_triton", "Triton kernels")],
}

_installed = Patches()


def install(engine: Engine | None = None) -> None:
    """Makes PyTorch build with `engine`, or with the default engine.

    Whatever does not fit this PyTorch is left out, with a warning.
    """
    uninstall()
    ready = []  # These are installed together, so that one warning serves for them all.
    for subject, parts in _PARTS.items():
        if sys.modules.get(subject):
            ready += parts
        else:
            _installed.on_undo(when_imported(subject, functools.partial(_install, parts, engine)))
    _install(ready, engine)


def uninstall() -> None:
    """Gives building back to PyTorch. What kiln has built stays usable."""
    global _installed
    _installed.undo()
    _installed = Patches()


def _install(parts: list[_Part], engine: Engine | None) -> None:
    errors = {part: _try_to_install(part.module, engine) for part in parts}
    needless = {part.fallback for part in parts if not errors[part]}
    for fallback in {part.fallback for part in parts} - needless:
        if fallback:
            _try_to_install(fallback, engine)
    left_out = [f"{part.covers} ({error})" for part, error in errors.items() if error]
    if left_out:
        _warn_once("; ".join(left_out))


def _try_to_install(module: str, engine: Engine | None) -> Exception | None:
    """Installs one part, or else changes nothing and returns the reason."""
    patches = Patches()
    try:
        importlib.import_module("." + module, __package__).install(patches, engine)
    except Exception as error:  # noqa: BLE001 (the program's own import must not fail)
        patches.undo()
        return error
    _installed.on_undo(patches.undo)
    return None


@functools.cache
def _warn_once(left_out: str) -> None:
    logging.getLogger("kiln").warning("kiln.torch leaves out, with this PyTorch: %s", left_out)


# This imports PyTorch, which calls `install` under KILN_HOOKS. So it comes last.
from ._operators import custom_op
