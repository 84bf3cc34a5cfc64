"""What is launched over a grid: GPU and Triton kernels, Halide's pipelines and kiln.jit's kernels."""

import ctypes
import numbers
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeGuard

from ._bridge import Bridge
from ._jobs import Job
from ._objects import Object, one_table
from ._values import Float, Message

Extent: TypeAlias = int | Sequence[int]
Grid: TypeAlias = Extent | Callable[[dict[str, Any]], Extent]


def strided(tensor: object) -> object:
    """Marks a launch's argument as one whose strides the kernel heeds, so that it may have any."""
    return {"\0strided": tensor}


def _stream_of(stream: Any) -> object:
    """PyTorch's and CuPy's streams as raw handles."""
    if isinstance(stream, Object | int | None):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))


def _index_of(device: Any) -> object:
    """PyTorch's devices as indices."""
    torch = sys.modules.get("torch")
    if not torch or not isinstance(device, torch.device):
        return device
    return torch.cuda.current_device() if device.index is None else device.index


def _place(message: Message, device: object, stream: object) -> dict[str, object]:
    """By default the tensors' device, or the stream's; and PyTorch's current stream there."""
    torch = sys.modules.get("torch")
    if device is None and not isinstance(stream, Object):
        device = getattr(stream, "device_index", None) if message.gpu is None else message.gpu
    device, implied = _index_of(device), None
    if stream is None and torch and isinstance(device, int) and torch.cuda.is_initialized():
        implied = torch.cuda.current_stream(device)
    return {"device": device, "stream": _stream_of(stream), "implied": _stream_of(implied)}


class Kernel(Object, kind="kernel"):
    """A GPU's or Triton's kernel, or Halide's pipeline."""

    def launch(
        self, /, *arguments: object, device: object = None, stream: object = None, **options: object
    ) -> None:
        """Takes the options of a launch in Lua, such as `grid` and `block`."""
        message = Message(self, arguments, len(arguments), options)
        message.add(_place(message, device, stream))
        self._bridge.send("launch", message)

    def __call__(self, /, *arguments: object, **named: object) -> None:
        """For a pipeline, which needs no options and takes its arguments by name too."""
        self.launch(*one_table(arguments, named))


class JitKernel(Object, kind="jit"):
    """Called as `kernel[grid](...)`, and specialised to the arguments."""

    __iter__ = None  # Python would try every number as a grid.

    def __init__(self, bridge: Bridge, job: Job, outline: Any) -> None:
        super().__init__(bridge, job, outline)
        self._names: list[str] = outline["names"]
        self._defaults = dict(outline["defaults"])
        self._narrow = set(outline["narrow"])

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def warm(self, /, *arguments: object, **named: object) -> None:
        """Builds the variant for these arguments. A type's name may stand for any of them."""
        self._bridge.call("warm", self, self._exactly(self._bind(arguments, named)))

    def _launch(self, grid: Grid, /, *arguments: object, **named: object) -> None:
        device, stream = (
            None if option in self._names else named.pop(option, None)
            for option in ("device", "stream")
        )
        values = self._bind(arguments, named)
        if callable(grid) and not isinstance(grid, Object):
            grid = grid(self._defaults | values)
        message = Message(self, grid, self._exactly(values))
        message.add(_place(message, device, stream))
        self._bridge.send("run_jit", message)

    def _bind(self, arguments: tuple[object, ...], named: dict[str, object]) -> dict[str, object]:
        if len(arguments) > len(self._names):
            raise TypeError(f"{self!r} takes {len(self._names)} arguments, not {len(arguments)}")
        values = dict(zip(self._names, arguments, strict=False))
        if twice := values.keys() & named.keys():
            raise TypeError(f"{self!r} was given '{twice.pop()}' twice")
        return values | named

    def _exactly(self, values: dict[str, object]) -> dict[str, object]:
        return {name: _argument(value, name in self._narrow) for name, value in values.items()}


def _argument(value: object, is_narrow: bool) -> object:
    """A float is an fp64, but where Triton would make it an fp32: there, a fraction is one as it is."""
    if value is None:
        return ctypes.c_void_p()
    if not is_float(value):
        return value
    number = float(value)
    return Float(number, 4 if is_narrow else 8) if number.is_integer() or not is_narrow else number


def is_float(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
