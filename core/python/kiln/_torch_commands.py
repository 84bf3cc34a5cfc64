"""Puts kiln-cc, with an engine's settings, under the commands that PyTorch runs.

A command is changed only as it is started, so PyTorch's keys, files and messages stay its own.
The settings travel in that command's environment, and nowhere else.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from . import Engine, Error, _inductor_caches, default_engine
from ._jobs import TREE
from ._patches import Patches

KILN_CC = str(TREE / "bin" / "kiln-cc")
# kiln-cc takes the place of these. It could not cache what they do to their own caches.
_LAUNCHERS = ("ccache", "sccache", "kiln-cc")
_SEPARATORS = {"paths": ":", "names": " ", "list": " "}


class Setting(NamedTuple):
    name: str
    variable: str
    text: str
    is_secret: bool


def own_settings(engine: Engine | None) -> list[Setting]:
    """Returns the engine's settings that another process would not find by itself. A path in a
    variable is among them, since it may be relative to this process's folder."""
    settings = []
    for each in (engine or default_engine()).run("return require('kiln').config.describe()"):
        is_assigned = each["source"] in ("code", "patch")
        is_inherited_path = each["source"] == each["variable"] and each["type"] in ("path", "paths")
        if is_assigned or is_inherited_path:
            separator = _SEPARATORS.get(each["type"])
            text = separator.join(each["value"]) if separator else str(each["value"])
            settings.append(Setting(each["name"], each["variable"], text, "is_secret" in each))
    return settings


def environment_for(engine: Engine | None, given: Mapping[str, str] | None) -> dict[str, str]:
    """Returns a copy of the `given` variables, or of this process's, in which kiln-cc uses the
    engine's settings."""
    variables = dict(os.environ if given is None else given)
    if variables.get("KILN_CONFIG"):
        variables["KILN_CONFIG"] = os.path.abspath(variables["KILN_CONFIG"])
    return variables | {each.variable: each.text for each in own_settings(engine)}


def without_launcher(words: Sequence[str]) -> Sequence[str]:
    """Drops another cache from the front of a command, unless that is given options."""
    is_plain = len(words) > 1 and not words[1].startswith("-") and "=" not in words[1]
    return words[1:] if is_plain and os.path.basename(words[0]) in _LAUNCHERS else words


def run_cached(
    engine: Engine | None, run: Callable[..., Any], command: list[str], **named: Any
) -> Any:
    """Gives a command to `run`, a function of the module subprocess, behind kiln-cc."""
    if not _inductor_caches.are_disabled():
        with contextlib.suppress(Error):
            named["env"] = environment_for(engine, named.get("env"))
            command = [KILN_CC, *without_launcher(command)]
    return run(command, **named)


def intercept(
    patches: Patches, caller: Callable[..., Any], name: str, replacement: Callable[..., Any]
) -> None:
    """Makes the calls of subprocess.NAME in the function `caller` go to `replacement`, which is
    given the original and then the arguments. No other call is affected."""
    if not os.access(KILN_CC, os.X_OK):
        raise OSError(f"{KILN_CC} cannot be run")
    function = inspect.unwrap(caller)
    if not {"subprocess", name} <= set(function.__code__.co_names):
        raise AttributeError(f"its {function.__qualname__} does not call subprocess.{name}")
    module = sys.modules[function.__module__]
    view = _View(module.subprocess, function.__code__, name, replacement)
    patches.put(module, "subprocess", view)


class _View:
    """Stands for a module, and differs from it in one function, for one caller."""

    def __init__(
        self, module: ModuleType, caller: CodeType, name: str, replacement: Callable[..., Any]
    ) -> None:
        self._module = module
        self._caller = caller
        self._name = name
        self._replacement = replacement

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code is _View.__getattr__.__code__:  # Views may be stacked.
            frame = frame.f_back
        if name == self._name and frame.f_code is self._caller:
            return functools.partial(self._replacement, value)
        return value
