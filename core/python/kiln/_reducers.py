"""Lets definitions, such as kernels and templates, be pickled and copied.

A definition lives in an engine, which cannot leave its process. So its pickle is the call that made
it, and unpickling makes that call again. The new definition finds its variants in the cache.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

from ._objects import Object


class Reducer:
    """A call, which unpickles as its result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class Definition(Object, kind="definition"):
    """Like a function, a definition is its own copy. Copies thus share what has been built."""

    _reducer: Reducer | None = None

    def _made_by(self, maker: object, method: str, /, *arguments: object, **named: object) -> Self:
        """Records that this is the result of a method of `maker`, which is another definition, or
        None for an engine. The engine that unpickles is always the default one."""
        from . import default_engine

        call = operator.methodcaller(method, *_snapshot(arguments), **_snapshot(named))
        self._reducer = Reducer(call, Reducer(default_engine) if maker is None else maker)
        return self

    def __reduce__(self) -> Any:
        if not self._reducer:
            raise TypeError(f"{self!r} was defined by a Lua script, and cannot be pickled")
        return self._reducer.__reduce__()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, copies: object) -> Self:
        return self


def _snapshot(value: Any) -> Any:
    """Copies the containers in a value, whose owner may go on to change them."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return value
