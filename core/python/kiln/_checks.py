"""Remembers what Lua has said of the calls of a template's instance, or of a tuning's winner.

Lua checks a call against the layouts of its arguments, and finds the sizes. Both depend only on the
names, on the type, shape and strides of each array, and on the sizes that are given. So a call that
is like an earlier one in those needs no Lua. Its launch still makes its own checks.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any, Generic, TypeVar

from ._values import Packed

_CALLS_MAX = 4096

_T = TypeVar("_T")


class CheckedCalls(Generic[_T]):
    """The results of the checks so far. `arrays` and `sizes` have the names of such arguments."""

    def __init__(self, arrays: Container[str], sizes: Container[str]) -> None:
        self._arrays = arrays
        self._sizes = sizes
        self._results: dict[object, _T] = {}

    def check(self, named: Mapping[str, Any], ask_lua: Callable[..., _T], *arguments: object) -> _T:
        """Returns what `ask_lua(*arguments)` gives, or gave for a call like `named`."""
        key = self._key_of(named)
        try:
            result = self._results.get(key)
        except TypeError:  # The key cannot be hashed, as when an array's shape is a list.
            key = result = None
        if result is None:
            result = ask_lua(*arguments)
            if len(self._results) >= _CALLS_MAX:
                self._results.clear()
            if key is not None:
                self._results[key] = result
        return result

    def _key_of(self, named: Mapping[str, Any]) -> object:
        """Returns all that the check of a call depends on, or None if that is not known."""
        key: list[object] = []
        try:
            for name, value in named.items():
                key += name, type(value)
                if name in self._sizes:
                    key.append(value.__index__())
                elif name in self._arrays:
                    if isinstance(value, Packed):  # Only Lua knows about its own objects.
                        return None
                    strides = getattr(value, "strides", None)
                    key += value.dtype, value.shape, value.stride() if strides is None else strides
        except (AttributeError, TypeError):
            return None
        return tuple(key)
