"""Launches kernels. The proxies in _kernels.py inherit their calls from the classes here.

A launch starts in C, and stays there if one like it has been made before: see
core/python/native/launchers.h. Otherwise C calls `_launch`, which has
lua/kiln/front/python/launches.lua make the launch, and returns the route that Lua took.

A tuned kernel, from _tuning.py, is launched in the same way. The values that it is tuned on are
among the traits by which C finds a route.
"""

import ctypes
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _calls, _streams
from ._bridge import Bridge
from ._errors import Error, UsageError
from ._jobs import Job
from ._objects import Buffer, Object, Resource
from ._values import Float, Launch, WholeFloat, exact_float, is_float, typed, unwrapped

Extent: TypeAlias = int | Sequence[int]
Grid: TypeAlias = Extent | Callable[[dict[str, Any]], Extent]


def _device_of(gpu: int | None, device: Any, stream: Any) -> Any:
    """Returns a launch's device. It defaults to `gpu`, which is that of the tensors, or else to
    that of the stream."""
    if not (device is None or isinstance(device, (int, Object))):
        torch = sys.modules.get("torch")
        if not (torch and isinstance(device, torch.device)):
            return device
        if device.type != "cpu":
            return torch.cuda.current_device() if device.index is None else device.index
    elif device is not None:
        return device
    if isinstance(stream, Object):
        return None
    return getattr(stream, "device_index", None) if gpu is None else gpu


def _place(
    gpu: int | None,
    device: Any,
    stream: Any,
    work: int | None,
    arrays: Sequence[object],
    buffers: Sequence[Buffer],
) -> tuple[object, object, object]:
    """Says where a launch runs, and orders it after the work on its arrays. _calls.pyi describes
    the parameters and the result."""
    device = _device_of(gpu, device, stream)
    if stream is not None:
        if not isinstance(stream, (int, Object)):
            stream = _streams.handle_of(stream)
        handle = stream._handle if isinstance(stream, Resource) else stream
        if arrays and isinstance(handle, int) and handle >= 0:
            _streams.make_ready(arrays, gpu, handle)
        return device, stream, None
    if work is None:
        owner = buffers[0] if device is None and buffers else device
        index = owner._index if isinstance(owner, Resource) else owner
        if index is None or isinstance(index, int) and index >= 0:
            work = _streams.implied(index, arrays) if arrays else _streams.torch_stream(index)
    if arrays:
        _streams.make_ready(arrays, gpu, work or 0)
    if work:
        for buffer in buffers:
            buffer._streams.add(work)
    return device, None, work


def _check_extent(name: str, extent: object) -> None:
    """Raises an error for what Lua would misread: it takes a missing size for 1, and an array or a
    dictionary for a list of options."""
    if name not in ("grid", "block", "cluster") or extent is None or isinstance(extent, Object):
        return
    sizes = extent if isinstance(extent, (list, tuple)) else [extent]
    if not all(isinstance(size, numbers.Real) for size in sizes):
        raise UsageError("usage", f"a {name} is one to three whole numbers, not {extent!r}")


def _send(bridge: Bridge, verb: str, message: Launch, device: object, stream: object) -> Any:
    """Has Lua make a launch, and returns its description of the route, if there is one."""
    buffers = [each for each in message.resources if isinstance(each, Buffer)]
    device, stream, implied = _place(
        message.gpu, device, stream, message.work, message.arrays, buffers
    )
    message.add({"device": device, "stream": stream, "implied": implied})
    return bridge.send(verb, message)


def _route(
    described: dict[str, Any], known: dict[str, object], positions: list[int] | None = None
) -> object:
    return _calls.route(bytes.fromhex(described["route"]), Error, known, positions)


class Launches(Object, _calls.Launcher, kind="kernel"):
    """Gives a kernel its `launch` method."""

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        _calls.Launcher.__init__(self, _place)

    def _launch(self, /, *arguments: object, **options: object) -> object:
        described = self._launch_in_lua(*arguments, **options)
        return _route(described, {}) if described else None

    def _launch_in_lua(
        self, /, *arguments: object, device: object = None, stream: object = None, **options: object
    ) -> Any:
        for name, value in options.items():
            _check_extent(name, value)
        message = Launch(self, arguments, len(arguments), options)
        return _send(self._bridge, "launch", message, device, stream)


class JitLaunches(Object, _calls.JitLauncher, kind="jit"):
    """Lets a kernel be called as `kernel[grid](...)`."""

    __iter__ = None  # Otherwise Python would iterate through __getitem__, for ever.

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self._names: list[str] = descriptor["names"]
        self._defaults = dict(descriptor["defaults"])
        self._narrow = set(descriptor["narrow"])
        native = descriptor["native"]
        self._exact = set(native["exact"])
        _calls.JitLauncher.__init__(
            self,
            _place,
            tuple(native["names"]),
            len(self._names),
            native["exact"],
            native["is_hooked"],
        )

    def _launch(self, grid: Grid, /, *arguments: object, **named: object) -> object:
        # A parameter of the kernel takes precedence over an option of the same name.
        device = None if "device" in self._names else named.pop("device", None)
        stream = None if "stream" in self._names else named.pop("stream", None)
        values = self._bind(arguments, named)
        message = Launch(self, self._sizes(grid, values), self._exactly(values))
        described = _send(self._bridge, "run_jit", message, device, stream)
        if not described or isinstance(grid, Object):  # Only Lua can call a grid function of Lua's.
            return None
        return _route(described, self._defaults | dict(described.get("chosen", ())))

    def _sizes(self, grid: Grid, values: dict[str, object]) -> object:
        """Returns the grid that Lua is given for a call with these arguments."""
        if callable(grid) and not isinstance(grid, Object):
            grid = grid(self._defaults | {name: unwrapped(x) for name, x in values.items()})
        _check_extent("grid", grid)
        return grid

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
        return {
            name: _argument(value, name in self._narrow, name in self._exact)
            for name, value in values.items()
        }


def _argument(value: object, is_narrow: bool, is_exact: bool = True) -> object:
    """Gives an argument the type that the kernel should see. None is a null pointer.

    A scalar of NumPy's has its own type, unless it `is_exact`, which means that its value chooses
    the variant. Any other float is an fp64, unless the parameter `is_narrow`, which means that
    Triton would make it an fp32. Lua takes a plain number for an fp32 there unless an integer type
    holds it.
    """
    if value is None:
        return ctypes.c_void_p()
    if isinstance(value, (tuple, list)):
        return [_argument(item, False) for item in value]
    if not (is_exact or isinstance(value, float)):
        return typed(value)
    if not is_float(value):
        return value
    number = exact_float(value)
    if not is_narrow:
        return Float(number)
    if not (number.is_integer() and abs(number) < 2**64):
        return number
    return Float(number, 4) if ctypes.c_float(number).value == number else WholeFloat(number)
