"""Loaded libraries. Python calls their functions directly, with no engine or lock involved."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from . import _calls
from ._bridge import Bridge, Proxy
from ._errors import Error, UsageError, require
from ._jobs import Job


class Library(Proxy, kind="library"):
    """Has an attribute for each of the request's `functions`.

    The code stays loaded while the library or any of those functions is reachable.
    """

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        for name, entry in dict(descriptor).items():
            if entry:
                vars(self)[name] = _function(name, entry, job)
            else:  # The member is a GPU kernel.
                vars(self)[name] = bridge.call("get", job, name)[0]

    def __getattr__(self, name: str) -> Any:
        message = f"'{name}' is not among the request's `functions`"
        raise AttributeError(message, name=name, obj=self)

    def __repr__(self) -> str:
        return f"<kiln library of {[name for name in vars(self) if not name.startswith('_')]}>"


def address(library: Library, name: str) -> int:
    """Returns the address of the function or variable `name`, which is valid while `library` is
    reachable."""
    require(library, Library, "kiln.address takes a Library")
    require(name, str, "a symbol's name is a string")
    return int(library._bridge.call("address", library, name))


def _function(name: str, entry: dict[str, Any], owner: Job) -> Callable[..., Any]:
    """Makes a callable from a descriptor. If Python cannot pass a type, the callable raises."""
    result, *parameters = entry.get("types") or [None]
    if not result or len(parameters) > _calls.PARAMETERS_MAX:
        return functools.partial(_unsupported, name)
    listed = tuple(
        _parameter(f"argument {position} of {name} ({each['text']})", each)
        for position, each in enumerate(parameters, 1)
    )
    return _calls.function(
        name, entry["signature"], entry["address"], _parameter("", result), listed, Error, owner
    )


def _parameter(label: str, declared: dict[str, Any]) -> tuple[str, int, int, int, bool]:
    return label, declared["depth"], declared["code"], declared["bits"], declared["is_const"]


def _unsupported(name: str, *arguments: object) -> NoReturn:
    limit = f"only up to {_calls.PARAMETERS_MAX} numbers and pointers"
    raise UsageError("usage", f"{name} needs ctypes and kiln.address, as a call passes {limit}")
