"""Chooses the stream of a launch or a copy, and has the libraries of its arrays order their work
before it.

kiln works on the current stream of its caller's library, as DLPack's exchange API asks of a consumer.
An array that comes through `__dlpack__` is also told of the stream, which is that protocol's way.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

# __cuda_array_interface__ and __dlpack__ have this number for CUDA's default stream.
_LEGACY = 1


def handle_of(stream: Any) -> Any:
    """Converts a stream of PyTorch's or CuPy's to its raw handle."""
    if stream is None or isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        _version, handle = stream.__cuda_stream__()
        return handle
    return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))


def torch_stream(index: int | None) -> Any:
    """Returns the handle of PyTorch's current stream on a device, or on its current device. Returns
    None if PyTorch is using no GPU."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    if index is None:
        index = torch.cuda.current_device()
    # The private function, which PyTorch's generated code uses, is many times the quicker.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw(index) if raw else handle_of(torch.cuda.current_stream(index))


def _is_of(array: object, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _producer_stream(array: Any, index: int | None) -> Any:
    """Returns the stream on which an array's library is working, or 0 for the default stream."""
    if _is_of(array, "cupy", "ndarray"):
        stream = sys.modules["cupy"].cuda.get_current_stream(-1 if index is None else index).ptr
    else:
        try:
            stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
        except (RuntimeError, TypeError):  # That interface has fewer types than DLPack.
            return 0
    return 0 if stream in (None, _LEGACY) else stream


def implied(index: int | None, arrays: Sequence[object]) -> Any:
    """Returns the stream for a launch that names none. That is PyTorch's, unless PyTorch is on the
    default stream and has none of the arrays."""
    stream = torch_stream(index)
    if stream or any(_is_of(array, "torch", "Tensor") for array in arrays):
        return stream
    return next(filter(None, (_producer_stream(array, index) for array in arrays)), stream)


def make_ready(arrays: Sequence[Any], index: int | None, stream: int) -> None:
    """Has each array's library make a stream wait for the array.

    Exporting an array has done that for the default stream, except with CuPy: see views.c in
    core/python/native. PyTorch is not asked, so that its tensors behave alike in all its versions.
    """
    for array in arrays:
        if _is_of(array, "cupy", "ndarray"):
            is_ready = stream == _producer_stream(array, index)
        else:
            is_ready = not stream or _is_of(array, "torch", "Tensor")
        if not (is_ready or _is_capturing(stream, index)):
            _export(array, stream or None)


def _is_capturing(stream: int, index: int | None) -> bool:
    """Whether PyTorch or CuPy says that a stream is being captured. Such a stream runs nothing now,
    and making it wait for work outside the capture would spoil that."""
    if not stream:
        return False
    if stream == torch_stream(index):
        return bool(sys.modules["torch"].cuda.is_current_stream_capturing())
    cupy = sys.modules.get("cupy")
    return bool(
        cupy and not cupy.cuda.runtime.is_hip and cupy.cuda.runtime.streamIsCapturing(stream)
    )


def _export(array: Any, stream: int | None) -> None:
    """A library from before DLPack 1 takes no version, and any library may take no stream."""
    try:
        array.__dlpack__(stream=stream, max_version=(1, 0))
    except (TypeError, NotImplementedError):
        with contextlib.suppress(TypeError, NotImplementedError):
            array.__dlpack__(stream=stream)
