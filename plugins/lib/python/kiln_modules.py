"""Helps a worker's script to import a compiler and the user's module, and to report what fails.
`need`, `load`, `entry` and `Refusal` are public: docs/guides/workers.md describes them."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import tokenize
import traceback
from types import CodeType, ModuleType
from typing import Any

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


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Ignores bytecode, which Python would trust after an edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Neighbours:
    """Finds modules in a folder without listing it. A listing would make each name in the folder a
    dependency of the build."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, target: object = None) -> importlib.machinery.ModuleSpec | None:
        stem = os.path.join(self.folder, name.rpartition(".")[2])
        extensions = [stem + suffix for suffix in importlib.machinery.EXTENSION_SUFFIXES]
        if os.path.isdir(stem):
            _use_neighbours(stem)
        for path in (os.path.join(stem, "__init__.py"), *extensions, stem + ".py"):
            if os.path.isfile(path):
                loader = _SourceLoader(name, path) if path.endswith(".py") else None
                return importlib.util.spec_from_file_location(name, path, loader=loader)
        if not os.path.isdir(stem):
            return None
        namespace = importlib.machinery.ModuleSpec(name, None)
        namespace.submodule_search_locations = [stem]
        return namespace


def _use_neighbours(folder: str) -> None:
    """Has imports from a folder go through `_Neighbours`."""
    finders: dict[str, Any] = sys.path_importer_cache
    finders[folder] = _Neighbours(folder)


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
        _use_neighbours(os.path.dirname(origin))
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
    return not (
        path.startswith((PLUGINS, "<", os.path.dirname(os.__file__))) or "-packages/" in path
    )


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
    shown = [each for each in frames if not each.filename.startswith((PLUGINS, "<frozen"))]
    print(*traceback.format_list(shown), sep="", end="", file=sys.stderr)
