"""Replaces the attributes of another package's modules and classes, in a way that can be undone."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class Patches:
    """Replacements that are undone together."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []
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

    def precede(self, owner: object, name: str, head_start: Callable[..., None]) -> None:
        """Makes `head_start` run before each call of a function, if `owner` has that function. It
        is given the positional arguments, and its errors are ignored."""

        def hook(original: Callable[..., Any], *arguments: object, **named: object) -> Any:
            with ignoring_errors():
                head_start(*arguments)
            return original(*arguments, **named)

        if hasattr(owner, name):
            self.wrap(owner, name, hook)

    def put(self, owner: object, name: str, value: object) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(functools.partial(_restore, owner, name, original, value))

    def on_undo(self, function: Callable[[], object]) -> None:
        """Has `undo` call `function`, to undo a change of another kind."""
        self._undoers.append(function)

    def undo(self) -> None:
        """Restores each attribute, unless the program has replaced it again."""
        self._is_undone = True
        while self._undoers:
            self._undoers.pop()()


@contextlib.contextmanager
def ignoring_errors() -> Iterator[None]:
    """Drops an error in work that the patched package can still do itself. If the error was not
    kiln's, the package then meets it again, and reports it."""
    try:
        yield
    except Exception:
        logging.getLogger("kiln").debug("some work is left to the patched package", exc_info=True)


def _restore(owner: object, name: str, original: object, value: object) -> None:
    if vars(owner).get(name) is not value:
        return
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
