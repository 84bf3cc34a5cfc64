"""Packs Python's values into the kiln_value structures of kiln.h, and reads them back."""

import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from ._calls import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NIL,
    NUMBER,
    POINTER,
    TABLE,
    TENSOR,
    TEXT,
    UNSIGNED,
    view,
)

# The fields of a kiln_value are its type, size, integer, number and pointer.
_LAYOUT = struct.Struct("iNqdP")
_DEPTH_MAX = 30

_callable_numbers = itertools.count(1)

pack = _LAYOUT.pack


class Packed:
    """An object that carries its own kiln_value."""

    _packed: bytes

    def __reduce__(self) -> NoReturn:
        raise TypeError("what kiln has built cannot be copied or pickled: make its request again")


class Float(Packed):
    """A float of 4 or 8 bytes. Lua gets an FFI number, which it cannot take for an integer."""

    def __init__(self, number: float, size: int = 8) -> None:
        self._packed = pack(FLOAT, size, 0, number, 0)


class Message:
    """An array of kiln_values. It keeps alive everything that the values point to."""

    def __init__(self, *values: object) -> None:
        self.gpu: int | None = None  # This is the device of the first tensor that is on a GPU.
        self.views: list[object] = []  # These must outlive the job, because tensors are not copied.
        self.callables: dict[int, Callable[..., object]] = {}  # Lua knows these by number.
        self._blocks: list[object] = []  # These must last until libkiln has copied the values.
        self.values = b""
        self.count = 0
        self.add(*values)

    def add(self, *values: object) -> None:
        self.values += self._pack_all(values, 0)
        self.count += len(values)

    def _pack_all(self, values: Iterable[object], depth: int) -> bytes:
        if depth > _DEPTH_MAX:
            raise ValueError(f"a value holds itself, or is more than {_DEPTH_MAX} deep")
        return b"".join([self._pack(value, depth + 1) for value in values])

    def _pack(self, value: object, depth: int) -> bytes:
        if isinstance(value, int):
            return _pack_integer(value)
        if isinstance(value, Packed):
            self._blocks.append(value)
            return value._packed
        if isinstance(value, str):
            value = value.encode(errors="surrogateescape")
        if isinstance(value, bytes):
            return self._point(TEXT, len(value), value)
        if isinstance(value, float):
            return pack(NUMBER, 0, 0, value, 0)
        if isinstance(value, (list, tuple)):
            return self._point(LIST, len(value), self._pack_all(value, depth))
        if isinstance(value, dict):
            items = itertools.chain(*value.items())
            return self._point(TABLE, len(value), self._pack_all(items, depth))
        return pack(NIL, 0, 0, 0, 0) if value is None else self._pack_other(value, depth)

    def _pack_other(self, value: object, depth: int) -> bytes:
        """Packs the less common types."""
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, (numpy.integer, numpy.floating, numpy.bool_)):
            return self._pack(value.item(), depth + 1)
        if isinstance(value, ctypes.c_void_p):
            return pack(POINTER, 0, 0, 0, value.value or 0)
        tensor = view(value)
        if tensor:
            return self._pack_tensor(*tensor)
        if isinstance(value, os.PathLike):
            return self._pack(os.fspath(value), depth)
        if isinstance(value, Mapping):
            return self._pack(dict(value), depth)
        if callable(value) and not isinstance(value, type):
            number = next(_callable_numbers)
            self.callables[number] = value
            return self._pack({"\0callable": number}, depth)
        raise TypeError(f"kiln cannot pass a value of type {type(value).__name__} to Lua")

    def _pack_tensor(self, holder: object, address: int, read_only: int, gpu: int | None) -> bytes:
        self.views.append(holder)
        if self.gpu is None:
            self.gpu = gpu
        return pack(TENSOR, 0, read_only, 0, address)

    def _point(self, kind: int, size: int, block: bytes) -> bytes:
        """Packs a value that points to `block`."""
        pointer = bytes(ctypes.c_char_p(block))
        self._blocks.append(block)
        return pack(kind, size, 0, 0, 0)[: -len(pointer)] + pointer


def _pack_integer(value: int) -> bytes:
    if -(2**63) <= value < 2**63:
        return pack(BOOLEAN if isinstance(value, bool) else INTEGER, 0, value, 0, 0)
    if 0 < value < 2**64:
        return pack(UNSIGNED, 0, value - 2**64, 0, 0)
    raise OverflowError(f"{value} does not fit in 64 bits")


def _read_all(address: int, count: int) -> list[object]:
    block = ctypes.string_at(address, count * _LAYOUT.size)
    return [_read(*fields) for fields in _LAYOUT.iter_unpack(block)]


def _read(kind: int, size: int, integer: int, number: float, pointer: int) -> object:
    if kind == TEXT:
        return ctypes.string_at(pointer, size).decode(errors="surrogateescape")
    if kind == LIST:
        return _read_all(pointer, size)
    if kind == TABLE:
        items = _read_all(pointer, 2 * size)
        return dict(zip(items[::2], items[1::2], strict=True))
    if kind == UNSIGNED:
        return integer % 2**64
    if kind == INTEGER:
        return integer
    if kind == NUMBER:
        return number
    if kind == BOOLEAN:
        return bool(integer)
    return pointer if kind == POINTER else None


def read(address: int) -> object:
    """Returns a copy of the kiln_value at an address."""
    return _read_all(address, 1)[0]
