"""Replaces the attributes of another package's modules and classes, in a way that can be undone."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Replacements that are undone together."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []
        self._is_undone = False

    def wrap(self, owner: object, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes each call of a function or method go to `function`, which is given the original
        and then the arguments. Returns the wrapper. After `undo`, it only calls the original, as a
        program may have kept it."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: object, **named: object) -> Any:
            if self._is_undone:
                return original(*arguments, **named)
            return function(original, *arguments, **named)

        self.put(owner, name, wrapper)
        return wrapper

    def put(self, owner: object, name: str, value: object) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        """Restores each attribute, unless the program has replaced it again."""
        self._is_undone = True
        while self._made:
            owner, name, original, value = self._made.pop()
            if vars(owner).get(name) is not value:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
