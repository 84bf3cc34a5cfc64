"""Packs Python's values into the kiln_value structures of kiln.h, and reads them back."""

import ctypes
import math
import numbers
import os
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count
from typing import Any, NoReturn, TypeGuard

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
    Resource,
    view,
)

# The fields of a kiln_value are its type, size, integer, number and pointer.
_LAYOUT = struct.Struct("iNqdP")
_DEPTH_MAX = 30
_EXACT_LIMIT = 2**53  # From here on, a Lua number skips integers.
_FORM = "\0form"
_STRIDED = "\0strided"
_BUILT_IN_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}

_callable_numbers = count(1)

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


class WholeFloat:
    """A whole number that an fp32 would round. A kernel takes it for an fp32, unless the kernel's own
    source declares a wider type, and then it has every digit."""

    def __init__(self, number: float) -> None:
        self.number = number


class Number:
    """A number that Lua gets as an FFI number of a given type. A complex number has two parts."""

    def __init__(self, dtype: str, *parts: float) -> None:
        self.dtype = dtype
        self.parts = parts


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
            return self._pack_list(value, depth)
        if isinstance(value, dict):
            return self._pack_dict(value, depth)
        return pack(NIL, 0, 0, 0, 0) if value is None else self._pack_other(value, depth)

    def _pack_list(self, items: Sequence[object], depth: int) -> bytes:
        return self._point(LIST, len(items), self._pack_all(items, depth))

    def _pack_dict(self, items: dict[Any, object], depth: int) -> bytes:
        for name in ("shape", "strides"):
            sizes = items.get(name)
            if isinstance(sizes, (list, tuple)) and any(size is None for size in sizes):
                raise TypeError(f"'{name}' cannot hold None: give each dimension a size or a name")
        return self._pack_table(items, depth)

    def _pack_table(self, items: dict[Any, object], depth: int) -> bytes:
        for key in items:
            if type(key) is not str:
                _check_key(key)
        return self._point(TABLE, len(items), self._pack_all(chain(*items.items()), depth))

    def _pack_mark(self, name: str, content: object, depth: int) -> bytes:
        """Packs what kiln.h has no type for. lua/kiln/front/python/marks.lua reads it."""
        return self._pack_dict({"\0mark": name, "content": content}, depth)

    def _pack_other(self, value: object, depth: int) -> bytes:
        """Packs the less common types."""
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.timedelta64):  # NumPy makes it a kind of integer.
            raise TypeError("kiln cannot pass a timedelta64 without losing its unit: give an int")
        if numpy and isinstance(value, (numpy.integer, numpy.bool_)):
            return self._pack(value.item(), depth)
        if is_float(value):
            return self._pack(exact_float(value), depth)
        if isinstance(value, WholeFloat):
            return self._pack_mark("whole_float", value.number, depth)
        if isinstance(value, Number):
            return self._pack_mark("number", [value.dtype, *value.parts], depth)
        if isinstance(value, complex) or numpy and isinstance(value, numpy.complexfloating):
            return self._pack(typed(value), depth)
        if isinstance(value, ctypes.c_void_p):
            return pack(POINTER, 0, 0, 0, value.value or 0)
        dtype = _name_of_dtype(value)
        if dtype:
            return self._pack(dtype, depth)
        tensor = None if isinstance(value, type) or is_numpy_scalar(value) else self._view(value)
        if tensor:
            return self._pack_tensor(*tensor)
        if isinstance(value, os.PathLike):
            return self._pack(os.fspath(value), depth)
        if isinstance(value, Mapping):
            return self._pack(dict(value), depth)
        if isinstance(value, range):
            return self._pack(list(value), depth)
        if callable(value) and not isinstance(value, type):
            return self._pack_callable(value, depth)
        raise _reject(value)

    def _view(self, value: object) -> tuple[object, int, int, int | None] | None:
        viewed = view(value, False)
        return viewed[:4] if viewed else None

    def _pack_callable(self, function: Callable[..., object], depth: int) -> bytes:
        number = next(_callable_numbers)
        self.callables[number] = function
        return self._pack_mark("callable", number, depth)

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


class Launch(Message):
    """The arguments of a launch. It also collects what the choice of a stream depends on."""

    def __init__(self, *values: object) -> None:
        self.work: int | None = None  # This and the next are as for _Place, in _calls.pyi.
        self.arrays: list[object] = []
        self.resources: list[object] = []
        super().__init__(*values)

    def _pack(self, value: object, depth: int) -> bytes:
        if isinstance(value, Resource):
            self.resources.append(value)
        return super()._pack(value, depth)

    def _view(self, value: object) -> tuple[object, int, int, int | None] | None:
        viewed = view(value, True)
        if not viewed:
            return None
        work, takes_stream = viewed[4:]
        if self.work is None:
            self.work = work
        if takes_stream:
            self.arrays.append(value)
        return viewed[:4]


class Option(Message):
    """A request's option. kiln_submit gives it straight to the backend, so it can hold no mark."""

    def __init__(self, name: str, value: object) -> None:
        self._name = name
        super().__init__(value)

    def _pack_mark(self, name: str, content: object, depth: int) -> bytes:
        what = "a function" if name == "callable" else "a complex number"
        raise TypeError(f"the option '{self._name}' of a request cannot hold {what}")


class Request(Option):
    """A backend's name, and then the name and the value of each option of a request."""

    def __init__(self, backend: str, options: Mapping[str, object]) -> None:
        super().__init__("backend", backend)
        for name, value in options.items():
            self._name = name
            self.add(name, value)


class Data(Message):
    """Values for the user's own Lua, which may give them back.

    A Lua table is neither a list nor a dictionary, holds no None, and cannot tell 2.0 from 2 or
    bytes from text. So a container that needs it gets a "form", from which `restore` puts those
    back. The form is a list of the container's class, and of the keys of each of those three kinds.
    """

    def _pack_list(self, items: Sequence[object], depth: int) -> bytes:
        by_position = dict(enumerate(items, 1))
        kind = "tuple" if isinstance(items, tuple) else "list"
        return self._pack_with_form(by_position, kind, depth) or super()._pack_list(items, depth)

    def _pack_dict(self, items: dict[Any, object], depth: int) -> bytes:
        return self._pack_with_form(items, "dict", depth) or self._pack_table(items, depth)

    def _pack_mark(self, name: str, content: object, depth: int) -> bytes:
        mark = Message()  # A mark needs no form.
        self._blocks.append(mark)
        return mark._pack_mark(name, content, depth)

    def _pack_with_form(self, items: dict[Any, object], kind: str, depth: int) -> bytes | None:
        """Returns None if the container would come back as it is without a form."""
        nones = [key for key, item in items.items() if item is None]
        floats = [key for key, item in items.items() if is_float(item) and item.is_integer()]
        raw = [key for key, item in items.items() if isinstance(item, bytes)]
        usual_kind = "list" if _is_sequence(items) else "dict"
        if kind == usual_kind and not (nones or floats or raw):
            return None
        return self._pack_table({**items, _FORM: [kind, nones, floats, raw]}, depth)


def _is_sequence(items: dict[Any, object]) -> bool:
    return all(position in items for position in range(1, len(items) + 1))


def restore(items: dict[Any, Any]) -> object:
    """Returns the container that a table was made from, with any changes that Lua has made. A table
    with no form is returned as it is."""
    if _FORM not in items:
        return items
    kind, nones, floats, raw = items.pop(_FORM)
    for key in nones:
        items.setdefault(key, None)
    for key in floats:
        if type(items.get(key)) is int:
            items[key] = float(items[key])
    for key in raw:
        if isinstance(items.get(key), str):
            items[key] = items[key].encode(errors="surrogateescape")
    if kind == "dict" or not _is_sequence(items):
        return items
    ordered = [items[position] for position in range(1, len(items) + 1)]
    return tuple(ordered) if kind == "tuple" else ordered


def _check_key(key: Any) -> None:
    """Raises an error for a key that would not be equal to itself after it had crossed."""
    numpy = sys.modules.get("numpy")
    plain = key.item() if numpy and isinstance(key, numpy.generic) else key
    if isinstance(plain, (str, os.PathLike)):
        return
    if not isinstance(plain, (int, float)):
        raise TypeError(f"kiln takes strings and numbers as a dictionary's keys, not {key!r}")
    if not abs(plain) < _EXACT_LIMIT:
        raise ValueError(f"a number must be below 2**53 in size to be a key, and {key!r} is not")


def _reject(value: object) -> TypeError:
    if isinstance(value, type):
        return TypeError(f"kiln cannot pass the class {value.__name__}")
    message = f"kiln cannot pass a value of type {type(value).__name__}"
    if isinstance(value, numbers.Number):
        return TypeError(f"{message} without rounding it: give a float or an int")
    if isinstance(value, Iterable):
        return TypeError(f"{message}: give a list")
    return TypeError(message)


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, numpy.generic))


def _name_of_dtype(value: object) -> str | None:
    """Returns the name of a dtype of NumPy's, PyTorch's or Triton's, or of a class that stands for
    one. Triton's is named as a constant of the triton backend is."""
    language = sys.modules.get("triton.language")
    if language and type(value) is getattr(language, "dtype", None):
        return f"tl.{language.dtype.codegen_name(value)}"
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type) and value in _BUILT_IN_DTYPES:
        return _BUILT_IN_DTYPES[value]
    if not numpy:
        return None
    if isinstance(value, type) and issubclass(value, numpy.generic):
        value = numpy.dtype(value)
    if not isinstance(value, numpy.dtype):
        return None
    if not value.isnative:
        raise TypeError(f"the dtype {value} is not in this machine's byte order")
    return str(value.name)


def is_float(value: object) -> TypeGuard[float]:
    """Whether a value is a floating-point number of Python's or NumPy's."""
    numpy = sys.modules.get("numpy")
    return isinstance(value, (float, numpy.floating) if numpy else float)


def exact_float(value: Any) -> float:
    """Converts any of NumPy's floats, or raises an error if that would round it."""
    number = float(value)
    if number != value and not math.isnan(number):
        raise ValueError(f"{value!r} has more precision than a float of 64 bits")
    return number


def typed(value: Any) -> object:
    """Wraps a complex number, or a scalar of NumPy's, so that Lua sees its type. A float16 becomes
    a float32, since a kernel takes no narrower number. Any other value is returned as it is."""
    is_numpy = is_numpy_scalar(value)
    if isinstance(value, complex) or is_numpy and value.dtype.kind == "c":
        is_narrow = is_numpy and value.dtype.itemsize == 8
        parts = exact_float(value.real), exact_float(value.imag)
        return Number("complex64" if is_narrow else "complex128", *parts)
    if is_numpy and value.dtype.kind in "iu":
        return Number(value.dtype.name, int(value))
    if is_numpy and value.dtype.kind == "f":
        return Float(exact_float(value), 4 if value.dtype.itemsize <= 4 else 8)
    return value


def unwrapped(value: object) -> object:
    """Undoes kiln.strided, and returns any other value as it is."""
    return value[_STRIDED] if isinstance(value, dict) and _STRIDED in value else value


def _pack_integer(value: int) -> bytes:
    if -(2**63) <= value < 2**63:
        return pack(BOOLEAN if isinstance(value, bool) else INTEGER, 0, value, 0, 0)
    if 0 < value < 2**64:
        return pack(UNSIGNED, 0, value - 2**64, 0, 0)
    shown = value if value.bit_length() <= 128 else f"an integer of {value.bit_length()} bits"
    raise OverflowError(f"{shown} does not fit in 64 bits")


def _read_all(address: int, length: int) -> list[object]:
    block = ctypes.string_at(address, length * _LAYOUT.size)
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
