"""Notes which environment variables the user's Python reads. Reading one takes no system call, so
tracing cannot see it, and a worker has only the variables that are in its jobs' keys."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import kiln_imports

ALL = "*"  # This stands for every variable, once the user's own code has listed them.

# These modules read a variable for their caller.
_INTERMEDIARIES = ("os", "posixpath", "collections.abc", "_collections_abc")
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_Environment: Any = type(os.environ)


def _reader() -> str:
    """Returns the file of the code that wants the variable which is being read."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _INTERMEDIARIES:
        frame = frame.f_back
    return frame.f_code.co_filename


@contextlib.contextmanager
def watch(compiler: str, names: set[str]) -> Iterator[None]:
    """Adds to `names` the variables that are read within the block. If blocks are nested, only the
    innermost gets them.

    It leaves out those that the files in the folder `compiler` read, which the backend declares.
    It also leaves out the standard library's, which are about the user and the terminal.
    """
    outer: Any = type(os.environ)

    def counts(path: str) -> bool:
        is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
        return not (is_standard or path.startswith(compiler + os.sep))

    def get(self: Any, name: str | bytes) -> Any:
        if isinstance(name, (str, bytes)) and counts(_reader()):
            names.add(os.fsdecode(name))
        return _Environment.__getitem__(self, name)

    def iterate(self: Any) -> Any:
        # Common packages list the variables as they are imported, and would have no cache hits.
        path = _reader()
        if counts(path) and not kiln_imports.is_installed(path):
            names.add(ALL)
        return _Environment.__iter__(self)

    members = {"__getitem__": get, "__iter__": iterate}
    watched = type(_Environment.__name__, (_Environment,), members)
    os.environ.__class__ = os.environb.__class__ = watched
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = outer
