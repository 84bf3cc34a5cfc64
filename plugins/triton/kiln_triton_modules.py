"""Imports the Python module of a Triton request. A worker may import it beforehand, and each of its
jobs then starts with it. modules.lua decides that, and says how the module gets its variables."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import io
import linecache
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import kiln_imports
import kiln_triton_variables as variables
import triton
import triton.language as tl
from kiln_modules import Refusal

STAGED = "kernel.py"  # The plan stages the module under this name.
ANONYMOUS = "kiln_kernel"  # A module has this name unless it can have its file's.
TRITON = os.path.dirname(triton.__file__)

Request = dict[str, Any]


@dataclass
class Definition:
    """All that makes a module. Its globals are set, then its helpers run, and then its source."""

    origin: str  # This is the source's file, or "".
    globals: str  # This is a repr, since 1, 1.0 and True are equal.
    helpers: list[tuple[str, bytes]]
    source: bytes


class Preloaded:
    """What the worker has imported for its jobs."""

    definition: Definition | None = None
    module: ModuleType | None = None
    output = ""  # Each job's log starts with what the import printed.
    variables: frozenset[str] = frozenset()


def constant(value: Any) -> Any:
    """Converts a constant from JSON. A list becomes a tuple, and "tl.float16" that type."""
    if isinstance(value, list):
        return tuple(map(constant, value))
    is_name = isinstance(value, str) and value.startswith("tl.")
    named = getattr(tl, value[3:], None) if is_name else None
    return named if isinstance(named, tl.dtype) else value


def _run(module: ModuleType, source: bytes, path: str) -> None:
    """Runs a source in a module. Triton reads a function's text back by its `path`."""
    text = importlib.util.decode_source(source)
    linecache.cache[path] = (0, None, io.StringIO(text).readlines(), path)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))  # noqa: S102


def _name_file(definition: Definition) -> str:
    """Lets a file import its package and its neighbours, and returns its name as a module."""
    is_relative = re.search(rb"^\s*from\s+\.", definition.source, re.MULTILINE)
    root, name = kiln_imports.locate(definition.origin, bool(is_relative))
    folder = os.path.dirname(definition.origin)
    stem = Path(definition.origin).stem
    if "." in stem or not all(map(str.isidentifier, name.split(".")[:-1])):
        root, name = folder, ANONYMOUS
    if root == folder or root not in sys.path:
        sys.path.insert(0, root)
    if root != folder:
        sys.path.append(folder)  # A package's own files must not hide any other module.
    kiln_imports.assume_no_metadata(root, folder)
    package, dot, _ = name.rpartition(".")
    return package + dot + ANONYMOUS if name in sys.modules else name


def _import(definition: Definition, values: dict[str, Any]) -> ModuleType:
    path = definition.origin or STAGED

    def fill(module: ModuleType) -> None:
        vars(module).update(triton=triton, tl=tl)
        for name, value in values.items():
            setattr(module, name, tl.constexpr(constant(value)))
        for label, source in definition.helpers:
            _run(module, source, label)
        _run(module, definition.source, path)

    name = _name_file(definition) if definition.origin else ANONYMOUS
    sys.modules.pop(name, None)
    return kiln_imports.import_as(name, path, fill)


def _show(values: dict[str, Any]) -> str:
    return repr(sorted(values.items()))


def preload(described: dict[str, Any], origin: str) -> None:
    """Imports the module that modules.lua has described. If that fails, each job imports the module
    for itself, and so fails with the usual report."""
    os.environ.update(described.get("verbatim", {}))
    values = described.get("globals") or {}
    helpers = [(each["label"], os.fsencode(each["source"])) for each in described["helpers"]]
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")
    with variables.watch(TRITON) as names, contextlib.suppress(BaseException):
        source = Path(origin).read_bytes() if origin else os.fsencode(described["source"])
        definition = Definition(
            origin, _show(values), helpers, source.removeprefix(codecs.BOM_UTF8)
        )
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            Preloaded.module = _import(definition, values)
        Preloaded.definition = definition
        output.seek(0)
        Preloaded.output = output.read()
    Preloaded.variables = frozenset(names)


def survey() -> None:
    """Lists the variables that the worker's import has read, each ended by a NUL."""
    names = "".join(name + "\0" for name in sorted(Preloaded.variables))
    Path("variables").write_bytes(os.fsencode(names))


def load(request: Request) -> ModuleType:
    """Returns the module whose sources are staged in the request's folder."""
    folder = request.get("folder", "")
    helpers = [(label, Path(folder, label).read_bytes()) for label in request.get("helpers", [])]
    source = Path(folder, STAGED).read_bytes()
    definition = Definition(request["origin"], _show(request["globals"]), helpers, source)
    print(Preloaded.output, end="")
    if Preloaded.module and definition == Preloaded.definition:
        return Preloaded.module
    return _import(definition, request["globals"])


@contextlib.contextmanager
def keyed_variables_only(request: Request) -> Iterator[None]:
    """Fails if the block reads a variable that the caller may have, but that the job was not given.
    That failure replaces any other, which the missing variable may have caused."""
    known = {*Preloaded.variables, *request.get("variables", ()), *os.environ}
    with variables.watch(TRITON) as names:
        try:
            yield
        finally:
            missed = sorted(x for x in names - known if not x.startswith("TRITON_"))
            if missed and variables.ALL not in known:
                listed = ", ".join(f'"{name}"' for name in missed)
                raise Refusal(
                    f"{request['kernel']} reads variables as it is compiled, and kiln finds only "
                    f"those that an import reads: add {listed} to the request's `env`"
                ) from None
