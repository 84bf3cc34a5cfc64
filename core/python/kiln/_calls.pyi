from collections.abc import Callable
from typing import Any, TypeAlias

PARAMETERS_MAX: int

# A label for errors; how many pointers deep it is; DLPack's code and bits; whether it is const.
_Parameter: TypeAlias = tuple[str, int, int, int, bool]

def function(
    name: str,
    signature: str,
    address: int,
    result: _Parameter,
    parameters: tuple[_Parameter, ...],
    error: type[Exception],
    owner: object,
    /,
) -> Callable[..., Any]:
    """A function that keeps `owner` alive, and raises `error("exception", message)`."""

def borrow(lender: object, /) -> tuple[object, int, int, int, int] | None:
    """A holder; the address of a DLTensor, valid while that lives; whether it is read-only; and
    its device's type and index. None for what is neither a buffer nor a DLPack tensor."""
