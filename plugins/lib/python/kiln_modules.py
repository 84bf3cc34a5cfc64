"""Helps a worker's script to import a compiler and the user's module, and to report what fails.
`need`, `load`, `entry` and `Refusal` are public: docs/guides/workers.md describes them."""

from __future__ import annotations

import importlib
import linecache
import os
import sys
import tokenize
import traceback
from types import ModuleType
from typing import Any

import kiln_imports

# All of kiln's own scripts are under this folder, which ends in a slash.
PLUGINS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class Refusal(Exception):
    """Fails a job with a message and no traceback, for a mistake that the message explains."""


def need(module: str, package: str) -> Any:
    """Imports `module`, or fails with a message that says to install `package` with pip."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as missing:
        raise Refusal(
            f"{sys.executable} cannot import {missing.name}: run `{sys.executable} -m pip install "
            f"{package}`, or set KILN_PYTHON to a Python that has it"
        ) from None


def put_plugins_last() -> None:
    """Moves kiln's folders to the end of sys.path. Each module that is sought in them in vain would
    add dependencies, which every cache hit has to check."""
    sys.path.sort(key=lambda folder: folder.startswith(PLUGINS))


def load(name: str, staged: str, origin: str = "") -> ModuleType:
    """Runs the file `staged` as the module `name`. If the file is a copy of `origin`, messages name
    `origin`, and the module can import the files beside `origin`, as a script could."""
    with tokenize.open(staged) as file:
        text = file.read()
    module = ModuleType(name)
    path = origin or staged
    module.__file__ = path
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    if origin:
        kiln_imports.use_neighbours(os.path.dirname(origin))
        sys.path.insert(0, os.path.dirname(origin))
    sys.modules[name] = module
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))  # noqa: S102
    return module


def entry(module: ModuleType, name: str) -> Any:
    """Returns the module's callable `name`, or fails with a list of the callables that it has."""
    found = {
        key: value
        for key, value in vars(module).items()
        if callable(value) and not key.startswith("__")
    }
    if name in found:
        return found[name]
    names = ", ".join(sorted(found)) or "nothing that can be called"
    raise Refusal(f"{module.__file__} has no entry point '{name}'; it has: {names}")


def _is_users(path: str) -> bool:
    """Says whether a file is the user's, and not kiln's, Python's or an installed package's."""
    return not (path.startswith((PLUGINS, "<")) or kiln_imports.is_installed(path))


def report(failure: BaseException) -> None:
    """Prints the cause first, at the last place in the user's code, and then the traceback."""
    if isinstance(failure, Refusal):
        print(failure, file=sys.stderr)
        return
    frames = traceback.extract_tb(failure.__traceback__)
    places = [f"{each.filename}:{each.lineno}: " for each in frames if _is_users(each.filename)]
    cause = str(failure)
    if isinstance(failure, SyntaxError):
        places = [f"{failure.filename}:{failure.lineno}: "]
        cause = failure.msg
    print("".join(places[-1:]), type(failure).__name__, ": ", cause, sep="", file=sys.stderr)
    hidden = (PLUGINS, "<frozen", str(importlib.__file__))
    shown = [each for each in frames if not each.filename.startswith(hidden)]
    print(*traceback.format_list(shown), sep="", end="", file=sys.stderr)
