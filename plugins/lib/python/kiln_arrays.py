"""Receives the arguments of `python.call`, with a copy of their memory, and sends that memory back
when the job is done. init.lua, beside this file, has the caller's side and the format."""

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
    """An argument that is memory. `array` is a NumPy view that begins `offset` bytes into
    `storage`, which tensors that overlap share. A type that NumPy lacks is held as its bits."""

    type: str
    array: Any
    storage: bytearray
    offset: int


def _tensor(given: dict[str, Any], segments: list[bytearray]) -> Tensor:
    numpy = kiln_modules.need("numpy", "numpy")
    name = given["type"]
    size = given["size"]
    storage = segments[given["segment"]]
    dtype = _NUMPY_TYPES.get(name) or f"{'i' if name[0] == 'i' else 'u'}{size}"
    strides = [stride * size for stride in given["strides"]]
    array = numpy.ndarray(given["shape"], dtype, storage, given["offset"], strides)
    return Tensor(name, array, storage, given["offset"])


@contextmanager
def arguments() -> Iterator[list[Any]]:
    """Gives the call's arguments. The tensors' memory goes back to the caller on standard output,
    so whatever the job prints goes to standard error."""
    header = json.loads(sys.stdin.buffer.readline())
    segments = [bytearray(sys.stdin.buffer.read(size)) for size in header["segments"]]
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)
        yield [
            _tensor(given, segments) if kind == "tensor" else given
            for kind, given in header["arguments"]
        ]
        reply.writelines(segments)
