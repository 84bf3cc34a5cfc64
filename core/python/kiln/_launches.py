"""Launches kernels. The proxies in _kernels.py inherit their calls from the classes here.

A launch works out its device and stream from the arguments, as a PyTorch user expects, and
lua/kiln/front/python/launches.lua carries it out.

A kernel from Lua's `kernel:tune` needs no code of its own. descriptors.lua describes it as a "jit"
like any other, so it becomes a JitKernel, and its calls take the same route.
"""

import ctypes
import numbers
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeGuard

from ._bridge import Bridge
from ._jobs import Job
from ._objects import Object
from ._values import Float, Message

Extent: TypeAlias = int | Sequence[int]
Grid: TypeAlias = Extent | Callable[[dict[str, Any]], Extent]


def _stream_of(stream: Any) -> object:
    """Converts a stream of PyTorch's or CuPy's to its raw handle."""
    if isinstance(stream, Object | int | None):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        _version, handle = stream.__cuda_stream__()
        return handle
    return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))


def _index_of(device: Any) -> object:
    """Converts a device of PyTorch's to its index."""
    torch = sys.modules.get("torch")
    if not torch or not isinstance(device, torch.device):
        return device
    return torch.cuda.current_device() if device.index is None else device.index


def _place(message: Message, device: object, stream: object) -> dict[str, object]:
    """Says where a launch runs. The device defaults to that of the tensors, or else of the stream.
    The stream defaults to PyTorch's current stream on that device."""
    torch = sys.modules.get("torch")
    if device is None and not isinstance(stream, Object):
        device = getattr(stream, "device_index", None) if message.gpu is None else message.gpu
    device = _index_of(device)
    implied = None
    if stream is None and torch and isinstance(device, int) and torch.cuda.is_initialized():
        implied = torch.cuda.current_stream(device)
    return {"device": device, "stream": _stream_of(stream), "implied": _stream_of(implied)}


class Launches(Object, kind="kernel"):
    """Gives a kernel its `launch` method."""

    def launch(
        self, /, *arguments: object, device: object = None, stream: object = None, **options: object
    ) -> None:
        """Launches the kernel with these arguments.

        `device` and `stream` say where it runs, and default to the tensors' device and PyTorch's
        current stream. The other keywords are the options of a launch in Lua, such as `grid` and
        `block`.
        """
        message = Message(self, arguments, len(arguments), options)
        message.add(_place(message, device, stream))
        self._bridge.send("launch", message)


class JitLaunches(Object, kind="jit"):
    """Lets a kernel be called as `kernel[grid](...)`."""

    __iter__ = None  # Otherwise Python would iterate through __getitem__, for ever.

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self._names: list[str] = descriptor["names"]
        self._defaults = dict(descriptor["defaults"])
        self._narrow = set(descriptor["narrow"])

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Grid, /, *arguments: object, **named: object) -> None:
        # A parameter of the kernel takes precedence over an option of the same name.
        device = None if "device" in self._names else named.pop("device", None)
        stream = None if "stream" in self._names else named.pop("stream", None)
        values = self._bind(arguments, named)
        if callable(grid) and not isinstance(grid, Object):
            grid = grid(self._defaults | values)
        message = Message(self, grid, self._exactly(values))
        message.add(_place(message, device, stream))
        self._bridge.send("run_jit", message)

    def _bind(self, arguments: tuple[object, ...], named: dict[str, object]) -> dict[str, object]:
        """Returns all the arguments by name."""
        if len(arguments) > len(self._names):
            raise TypeError(f"{self!r} takes {len(self._names)} arguments, not {len(arguments)}")
        values = dict(zip(self._names, arguments, strict=False))
        twice = values.keys() & named.keys()
        if twice:
            raise TypeError(f"{self!r} was given '{twice.pop()}' twice")
        return values | named

    def _exactly(self, values: dict[str, object]) -> dict[str, object]:
        return {name: _argument(value, name in self._narrow) for name, value in values.items()}


def _argument(value: object, is_narrow: bool) -> object:
    """Gives an argument the type that the kernel should see. None is a null pointer.

    A float is an fp64, unless the parameter `is_narrow`, which means that Triton would make it an
    fp32. Lua already takes a plain fraction for an fp32 there, so only a whole float is wrapped.
    """
    if value is None:
        return ctypes.c_void_p()
    if not is_float(value):
        return value
    number = float(value)
    if not is_narrow:
        return Float(number)
    return Float(number, 4) if number.is_integer() else number


def is_float(value: object) -> TypeGuard[float]:
    """Whether a value is a real number of Python's or NumPy's that is not of an integer type."""
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
