"""The package's native module, whose source is core/python/native."""

from collections.abc import Callable
from typing import Any, TypeAlias

# The members of kiln_type.
NIL: int
BOOLEAN: int
INTEGER: int
NUMBER: int
TEXT: int
POINTER: int
LIST: int
TABLE: int
TENSOR: int
JOB: int
FLOAT: int
UNSIGNED: int

PENDING: int  # KILN_PENDING
PARAMETERS_MAX: int

# A label for errors, how many pointers lead to the element, the element's DLPack code and bits, and
# whether the element is const.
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
    """Wraps the C function at `address`. The wrapper keeps `owner` alive, and raises
    `error("exception", message)` if the function throws."""

def view(array: object, /) -> tuple[object, int, int, int | None] | None:
    """Describes an array's memory for Lua, or returns None if it is no buffer or DLPack tensor.

    The tuple has an object that keeps the memory in place, the address of a DLTensor that is valid
    while that object lives, whether the memory is read-only, and the index of its GPU, if any.
    """
