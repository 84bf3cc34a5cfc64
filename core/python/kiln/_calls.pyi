"""The package's native module, whose source is core/python/native."""

from collections.abc import Callable, Container, Sequence
from typing import Any, Self, TypeAlias

# These are members of kiln_type.
POINTER: int
TENSOR: int
FLOAT: int
UNSIGNED: int

PARAMETERS_MAX: int
CATCHER: int  # The address of kiln__catch, which core/python/native/frames.h describes.

def link(path: bytes, make_error: Callable[[str, str, str, str], Exception], /) -> str:
    """Loads libkiln, and returns its version. `make_error` is given the texts of a kiln_error."""

class Value:
    """A kiln_value that points to nothing of its own."""

    def __init__(
        self, kind: int, size: int, integer: int, number: float, pointer: int, /
    ) -> None: ...

class Message:
    """An array of kiln_values, which keeps alive the texts and jobs that they point to.

    It packs None, a bool, an int64, a float, a str, bytes, a Value, and a list, tuple or dictionary.
    A subclass has three members. `_replace(value)` returns what to pack in place of anything else.
    `_check_key(key)` is given each key that is not a str. `_has_forms` says whether containers get
    forms, as `Data` in _values.py describes.
    """

    def __init__(self, *values: object) -> None: ...
    def add(self, *values: object) -> None: ...

class Engine:
    """An open kiln_engine."""

    def fileno(self) -> int:
        """Calls kiln_fd."""

    def next_finished(self) -> int:
        """Returns the `address` of the job that kiln_next gives, or 0."""

class Job(Value):
    """A kiln_job, once `submit`, `run` or `call` has started it. Lua gets it as its future."""

    engine: Any
    address: int  # This is 0 until the job has started.

    def __init__(self, engine: Engine, /) -> None: ...
    def submit(self, request: Message, /) -> Self:
        """`request` has a backend's name, and then the name and the value of each option."""

    def run(self, script: str, arguments: Message, /) -> Self: ...
    def call(self, callee: Job, member: str, arguments: Message, /) -> Self: ...
    def is_done(self) -> bool: ...
    def block(self, seconds: float | None, /) -> bool:
        """Waits, deaf to signals, and returns whether the job is done."""

    def read(self, revive: Callable[[dict[Any, Any]], object] | None, is_bytes: bool, /) -> Any:
        """Returns a copy of the result, or raises the error. `revive` gives what to put in place of
        each dictionary with a key that begins with a NUL. If it `is_bytes`, a result that is a text
        is not decoded."""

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

def owner(function: object, /) -> Any:
    """Returns the `owner` of a wrapper that `function` has made, and None for anything else."""

def view(
    array: object, is_for_launch: bool, /
) -> tuple[object, int, int, int | None, int | None, bool] | None:
    """Describes an array's memory for Lua, or returns None if it is no buffer or DLPack tensor.

    The tuple has an object that keeps the memory in place, the address of a DLTensor that is valid
    while that object lives, whether the memory is read-only, and the index of its GPU, if any. For
    a launch, it then has the current stream that the array's exchange API gives, if any, and whether
    the array should be told of the launch's stream.
    """

def route(
    encoded: bytes, error: type[Exception], known: dict[str, object], positions: list[int] | None, /
) -> object:
    """Returns a route for a launcher's `_launch` to return, or None if it is too large.

    core/launch/routes.h describes `encoded`. `error` is for a C++ exception, as in `function`.
    `known` has the arguments that a grid function gets and the call leaves out. `positions` has the
    position in Python's call of each argument that Lua was given, if the two differ.
    """

class Resource:
    def __init__(self, identity: int, handle: int, is_freed: int, is_buffer: bool, /) -> None:
        """`is_freed` is the address of a flag, which must last as long as this object."""

# This returns a launch's device, its stream, and the stream to use if that is None. It is given the
# tensors' GPU, the options `device` and `stream`, the current stream of the first tensor whose
# exchange API has one, the arrays that should be told of the stream, and the buffers.
_Place: TypeAlias = Callable[
    [int | None, Any, Any, int | None, Sequence[Any], Sequence[Any]], tuple[object, object, object]
]
_Extent: TypeAlias = int | Sequence[int]

class Launcher:
    """A subclass has a method `_launch`, which gets each launch that has no route."""

    def __init__(self, place: _Place, /) -> None: ...
    def launch(
        self, /, *arguments: object, device: object = None, stream: object = None, **options: object
    ) -> None: ...

class JitLauncher:
    """Like a Launcher, but `_launch` gets the grid before the arguments."""

    def __init__(
        self,
        place: _Place,
        names: tuple[str, ...],
        count: int,
        exact: Container[str],
        is_hooked: int,
        immutable: tuple[type, ...] = (),
        takes_strides: bool = False,
        /,
    ) -> None:
        """The first `count` of `names` may be given by position. The values of those in `exact` are
        traits. `is_hooked` is the address of a flag that turns all routes off. An exact value may be
        an instance of an `immutable` class, and its identity is then the trait. With
        `takes_strides`, all memory is taken as if kiln.strided had wrapped it."""

    def __getitem__(
        self, grid: _Extent | Callable[[dict[str, Any]], _Extent], /
    ) -> Callable[..., None]: ...
