"""Loaded libraries. Python calls their functions directly, with no engine or lock involved."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from . import _calls
from ._bridge import Bridge, Proxy
from ._errors import Error, UsageError, require
from ._jobs import Job

# This has what each engine has said about the types in each signature.
_types: weakref.WeakKeyDictionary[Bridge, dict[str, Any]] = weakref.WeakKeyDictionary()


class Library(Proxy, kind="library"):
    """Has an attribute and an item for each of the request's `functions`, and iterates over their
    names.

    The code stays loaded while the library or any of those functions is reachable.
    """

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self._names = sorted(dict(descriptor))
        for name, entry in dict(descriptor).items():
            if entry:
                vars(self)[name] = _function(bridge, job, name, *entry)
            else:  # The member is a GPU kernel.
                vars(self)[name] = bridge.call("get", job, name)[0]

    def __getattr__(self, name: str) -> Any:
        message = f"'{name}' is not among the request's `functions`"
        raise AttributeError(message, name=name, obj=self)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"'{name}' is not among the request's `functions`")
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __repr__(self) -> str:
        return f"<kiln library of {self._names}>"


def address(library: Library, name: str) -> int:
    """Returns the address of the function or variable `name`, which is valid while `library` is
    reachable."""
    require(library, Library, "kiln.address takes a Library")
    require(name, str, "a symbol's name is a string")
    return int(library._bridge.call("address", library, name))


def _function(
    bridge: Bridge, owner: Job, name: str, signature: str, entry: int
) -> Callable[..., Any]:
    """Wraps the function at the address `entry`. If Python cannot pass a type, the wrapper raises."""
    known = _types.setdefault(bridge, {})
    if signature not in known:
        known[signature] = bridge.call("types_of", signature) or [None]
    result, *parameters = known[signature]
    if not result or len(parameters) > _calls.PARAMETERS_MAX:
        return functools.partial(_unsupported, name)
    listed = tuple(
        _parameter(f"argument {position} of {name} ({each['text']})", each)
        for position, each in enumerate(parameters, 1)
    )
    return _calls.function(name, signature, entry, _parameter("", result), listed, Error, owner)


def _parameter(label: str, declared: dict[str, Any]) -> tuple[str, int, int, int, bool]:
    return label, declared["depth"], declared["code"], declared["bits"], declared["is_const"]


def _unsupported(name: str, *arguments: object) -> NoReturn:
    limit = f"only up to {_calls.PARAMETERS_MAX} numbers and pointers"
    raise UsageError("usage", f"{name} needs ctypes and kiln.address, as a call passes {limit}")
