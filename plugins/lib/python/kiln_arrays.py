"""The worker's side of a call with host memory: see `call` in python.lua."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import kiln_modules

_NUMPY_TYPES = {"i1": "bool", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


class Tensor(NamedTuple):
    """`array` is a NumPy view of `storage`, which tensors that overlap share. A type that NumPy
    lacks is held as unsigned integers."""

    type: str
    array: Any
    storage: bytearray
    offset: int


def _tensor(given: dict[str, Any], segments: list[bytearray]) -> Tensor:
    numpy = kiln_modules.need("numpy", "numpy")
    name, size, storage = given["type"], given["size"], segments[given["segment"]]
    dtype = _NUMPY_TYPES.get(name) or f"{'i' if name[0] == 'i' else 'u'}{size}"
    strides = [stride * size for stride in given["strides"]]
    array = numpy.ndarray(given["shape"], dtype, storage, given["offset"], strides)
    return Tensor(name, array, storage, given["offset"])


def _argument(kind: str, given: Any, segments: list[bytearray]) -> Any:
    if kind == "tensor":
        return _tensor(given, segments)
    return int(given) if kind == "integer" else float(given) if kind == "float" else given


@contextmanager
def arguments() -> Iterator[list[Any]]:
    """The call's arguments. What is written to its tensors goes back to the caller, and so what the
    job prints goes to standard error."""
    header = json.loads(sys.stdin.buffer.readline())
    segments = [bytearray(sys.stdin.buffer.read(size)) for size in header["segments"]]
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        yield [_argument(kind, given, segments) for kind, given in header["arguments"]]
        answer.writelines(segments)
