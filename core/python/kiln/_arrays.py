"""Makes the arrays that the functions of a tuning spec are given.

Lua describes each tensor by its type and layout. The array is a PyTorch tensor if the caller gave
one for that argument, and otherwise a NumPy array. An argument that was only described follows the
others, so that one function can combine them all.
"""

import importlib
import mmap
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._errors import UsageError

# NumPy, ml_dtypes and PyTorch have the same names for types. These are by DLPack's codes.
_TYPE_NAMES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool",
    10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz",
}  # fmt: skip


def mocks(described: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments by name, for a function that looks at sizes.

    `described` is from `describe` in lua/kiln/front/python/tuning.lua, and `given` has the caller's
    own arguments. Where the caller has no array of the right shape, the function gets a mock, which
    has no memory.
    """
    named = _scalars(described, given)
    for name, layout in dict(described["tensors"]).items():
        shape = tuple(layout["shape"])
        if tuple(getattr(given.get(name), "shape", [None])) == shape:
            named[name] = given[name]
        elif _device_for(name, given) is None:
            numpy = importlib.import_module("numpy")
            named[name] = numpy.broadcast_to(numpy.zeros((), _numpy_type(name, layout)), shape)
        else:
            options = {"dtype": _torch_type(name, layout), "device": "meta"}
            named[name] = sys.modules["torch"].empty_strided(shape, layout["strides"], **options)
    return named


@contextmanager
def mapped(described: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the arguments by name, with arrays whose changes reach the files that Lua has named.

    An array keeps its mapping alive, so it is safe to use after the files have been removed.
    """
    named = _scalars(described, given)
    blocks: dict[str, Any] = {}
    copies: dict[str, tuple[Any, Any]] = {}  # These have each block on the host and on its device.
    for name, layout in dict(described["tensors"]).items():
        path = layout["path"]
        if path not in blocks:
            with open(path, "r+b") as file:
                blocks[path] = mmap.mmap(file.fileno(), 0)
        device = _device_for(name, given)
        if device is None:
            named[name] = _numpy_view(name, layout, blocks[path])
            continue
        if path not in copies:
            torch = sys.modules["torch"]
            on_host = torch.frombuffer(blocks[path], dtype=torch.uint8)
            copies[path] = on_host, on_host.to(device)
        named[name] = _torch_view(name, layout, copies[path][1])
    yield named
    for on_host, on_device in copies.values():
        on_host.copy_(on_device)


def _scalars(described: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lua has a null pointer in place of None."""
    scalars = dict(described["scalars"])
    return scalars | {name: None for name in scalars if given.get(name, 0) is None}


def _device_for(name: str, given: Mapping[str, Any]) -> Any:
    """Returns the device of the PyTorch tensor that an argument gets, or None for a NumPy array."""
    torch = sys.modules.get("torch")
    for value in [given[name]] if name in given else given.values():
        if torch and isinstance(value, torch.Tensor):
            return value.device
    return None


def _type_name(layout: Mapping[str, Any]) -> str:
    return _TYPE_NAMES.get(layout.get("code", -1), str(layout["type"])).format(8 * layout["size"])


def _numpy_type(name: str, layout: Mapping[str, Any]) -> Any:
    type_name = _type_name(layout)
    try:
        return importlib.import_module("numpy").dtype(type_name)
    except TypeError:
        pass
    try:
        return getattr(importlib.import_module("ml_dtypes"), type_name)
    except (ImportError, AttributeError):
        advice = "give a PyTorch tensor, or install ml_dtypes"
        raise UsageError(
            "usage", f"'{name}' holds {type_name}, which NumPy lacks: {advice}"
        ) from None


def _torch_type(name: str, layout: Mapping[str, Any]) -> Any:
    found = getattr(sys.modules["torch"], _type_name(layout), None)
    if found is None:
        raise UsageError("usage", f"'{name}' holds {_type_name(layout)}, which PyTorch lacks")
    return found


def _numpy_view(name: str, layout: Mapping[str, Any], block: mmap.mmap) -> Any:
    strides = [stride * layout["size"] for stride in layout["strides"]]
    numpy = importlib.import_module("numpy")
    memory = numpy.frombuffer(block, numpy.uint8)
    array = numpy.ndarray(
        layout["shape"], _numpy_type(name, layout), memory, layout["offset"], strides
    )
    array.flags.writeable = not layout["read_only"]
    return array


def _torch_view(name: str, layout: Mapping[str, Any], block: Any) -> Any:
    tensor = block.new_empty(0, dtype=_torch_type(name, layout))
    offset = layout["offset"] // layout["size"]
    return tensor.set_(block.untyped_storage(), offset, layout["shape"], layout["strides"])
