"""Imports the Python module of a Triton request. Child workers normally do that beforehand, by the
preloads that preloads.lua describes. A job that finds another module loaded imports its own."""

from __future__ import annotations

import ast
import codecs
import contextlib
import importlib.util
import io
import json
import linecache
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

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
    globals: dict[str, Any]
    helpers: list[tuple[str, bytes]]
    source: bytes

    def identity(self) -> object:
        """Returns what is equal only for the same module. Python holds 1, 1.0 and True equal."""
        return self.origin, repr(sorted(self.globals.items())), self.helpers, self.source


class Loaded:
    """What this process and its ancestors have imported."""

    variables: ClassVar[set[str]] = set()  # The imports have read these.
    identity: object = None
    module: ModuleType | None = None
    output = b""  # Each job's log starts with what the preloads printed.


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


def _is_imported(name: str, definition: Definition) -> bool:
    """Says whether something else, such as its package, has imported this very module."""
    if definition.globals or definition.helpers:
        return False
    if getattr(sys.modules.get(name), "__file__", None) != definition.origin:
        return False
    return Path(definition.origin).read_bytes().removeprefix(codecs.BOM_UTF8) == definition.source


def _import(definition: Definition) -> ModuleType:
    path = definition.origin or STAGED

    def fill(module: ModuleType) -> None:
        if definition.origin:
            kiln_imports.add_neighbours(definition.origin)
        vars(module).update(triton=triton, tl=tl)
        for name, value in definition.globals.items():
            setattr(module, name, tl.constexpr(constant(value)))
        for label, source in definition.helpers:
            _run(module, source, label)
        _run(module, definition.source, path)

    name = ANONYMOUS
    if definition.origin:
        nodes = ast.walk(ast.parse(definition.source, path))
        depth = max((x.level for x in nodes if isinstance(x, ast.ImportFrom)), default=0)
        root, name = kiln_imports.locate(definition.origin, depth, ANONYMOUS)
        kiln_imports.add_root(root)
        if _is_imported(name, definition):
            return sys.modules[name]
        if name in sys.modules:
            package, dot, _ = name.rpartition(".")
            name = package + dot + ANONYMOUS
    if name.endswith(ANONYMOUS):
        sys.modules.pop(name, None)
    return kiln_imports.import_as(name, path, fill)


def _define(definition: Definition) -> ModuleType:
    """Returns a module, which is imported unless it has been."""
    if not Loaded.module or Loaded.identity != definition.identity():
        Loaded.module = _import(definition)
        Loaded.identity = definition.identity()
    return Loaded.module


def _carry_out(action: str, subject: Any) -> None:
    if action == "front end":
        importlib.import_module("triton.compiler.code_generator")
    elif action == "root":
        kiln_imports.add_root(subject)
    elif action == "imports":
        # The module's own import will meet any failure again, and report it at the user's line.
        with contextlib.suppress(Exception):
            exec(subject, {})  # noqa: S102
    else:
        helpers = [(label, os.fsencode(source)) for label, source in subject["helpers"]]
        values = subject["globals"] or {}
        _define(Definition(subject["origin"], values, helpers, os.fsencode(subject["source"])))


def preload(text: str) -> None:
    """Carries out a preload in a child worker. The child fails if the rest of the import could not
    go on in a fork, which would lack its threads. A GPU's driver also starts threads."""
    action, subject = json.loads(text)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
        with variables.watch(TRITON, Loaded.variables):
            _carry_out(action, subject)
        sys.stdout.flush()
        sys.stderr.flush()
        output.seek(0)
        Loaded.output += output.read()
    if action == "imports" and len(os.listdir("/proc/self/task")) > 1:
        raise Refusal("an import has started threads")


def survey() -> None:
    """Lists the variables that the staged preloads read, each ended by a NUL. An import may fail
    for lack of one, so a failure is left for the build to report."""
    for text in os.fsdecode(Path("preloads").read_bytes()).split("\n"):
        with variables.watch(TRITON, Loaded.variables), contextlib.suppress(Exception, SystemExit):
            _carry_out(*json.loads(text))
    names = "".join(name + "\0" for name in sorted(Loaded.variables))
    Path("variables").write_bytes(os.fsencode(names))


def load(request: Request) -> ModuleType:
    """Returns the module whose sources are staged in the request's folder."""
    folder = request.get("folder", "")
    helpers = [(label, Path(folder, label).read_bytes()) for label in request.get("helpers", [])]
    source = Path(folder, STAGED).read_bytes()
    os.write(sys.stderr.fileno(), Loaded.output)
    with variables.watch(TRITON, Loaded.variables):
        return _define(Definition(request["origin"], request["globals"], helpers, source))


def _could_be_passed(name: str) -> bool:
    """Triton's own variables are always passed or withheld, and no variable has = in its name."""
    return bool(re.fullmatch(r"[^=\0]+", name)) and not name.startswith("TRITON_")


@contextlib.contextmanager
def keyed_variables_only() -> Iterator[None]:
    """Fails if the block or a preload reads a variable that is not in the staged list of those that
    are keyed. That failure replaces any other, which the missing variable may have caused.
    variables.lua reads its message, and tries again."""
    read: set[str] = set()
    try:
        with variables.watch(TRITON, read):
            yield
    finally:
        known = {*os.fsdecode(Path("variables").read_bytes()).split("\0"), *os.environ}
        missed = sorted(x for x in (read | Loaded.variables) - known if _could_be_passed(x))
        if missed and variables.ALL not in known:
            raise Refusal(f"the job lacks these variables: {json.dumps(missed)}") from None
