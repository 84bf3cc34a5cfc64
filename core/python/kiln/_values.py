"""Says how Python's values pass to Lua.

core/python/native/messages.h packs the types that kiln.h has too, and a Message here replaces each
other value by one of those.
"""

import ctypes
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from types import FunctionType, MappingProxyType
from typing import Any, NoReturn, TypeGuard

from . import _calls
from ._calls import FLOAT, POINTER, TENSOR, UNSIGNED, Resource, Value, view

_EXACT_LIMIT = 2**53  # From here on, a Lua number skips integers.
_FORM = "\0form"
_STRIDED = "\0strided"
_BUILT_IN_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}

_callable_numbers = count(1)


class Packed:
    """An object that passes to Lua as its job does."""

    _job: Any

    def __reduce__(self) -> NoReturn:
        raise TypeError("what kiln has built cannot be copied or pickled: make its request again")


class Float(Value):
    """A float of 4 or 8 bytes. Lua gets an FFI number, which it cannot take for an integer."""

    def __init__(self, number: float, size: int = 8) -> None:
        super().__init__(FLOAT, size, 0, number, 0)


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


class Message(_calls.Message):
    """The arguments of a call. Most have only plain data, so its fields have shared defaults."""

    gpu: int | None = None  # This is the device of the first tensor that is on a GPU.
    views: Sequence[object] = ()  # These must outlive the job, because tensors are not copied.
    callables: Mapping[int, Callable[..., object]] = MappingProxyType({})  # By their numbers in Lua
    _has_forms = False

    def _replace(self, value: Any) -> object:
        """Returns what to pack in place of a value of one of the less common types."""
        if isinstance(value, Packed):
            return value._job
        if isinstance(value, ctypes.c_void_p):
            return Value(POINTER, 0, 0, 0, value.value or 0)
        numpy = sys.modules.get("numpy")
        is_scalar = numpy and isinstance(value, numpy.generic)
        if not (is_scalar or isinstance(value, (type, FunctionType, Number, WholeFloat))):
            tensor = self._view(value)
            if tensor:
                return self._replace_tensor(*tensor[:4])
        return self._replace_rare(value, numpy)

    def _replace_rare(self, value: Any, numpy: Any) -> object:
        if isinstance(value, int):
            return _replace_large(value)
        if numpy and isinstance(value, numpy.timedelta64):  # NumPy makes it a kind of integer.
            raise TypeError("kiln cannot pass a timedelta64 without losing its unit: give an int")
        if numpy and isinstance(value, (numpy.integer, numpy.bool_)):
            return value.item()
        if is_float(value):
            return exact_float(value)
        if isinstance(value, WholeFloat):
            return self._mark("whole_float", value.number)
        if isinstance(value, Number):
            return self._mark("number", [value.dtype, *value.parts])
        if isinstance(value, complex) or numpy and isinstance(value, numpy.complexfloating):
            return typed(value)
        dtype = _name_of_dtype(value)
        if dtype:
            return dtype
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, range):
            return list(value)
        if callable(value) and not isinstance(value, type):
            number = next(_callable_numbers)
            vars(self).setdefault("callables", {})[number] = value
            return self._mark("callable", number)
        raise _reject(value)

    def _view(self, value: object) -> tuple[Any, ...] | None:
        return view(value, False)

    def _replace_tensor(
        self, holder: object, address: int, read_only: int, gpu: int | None
    ) -> Value:
        vars(self).setdefault("views", []).append(holder)
        if self.gpu is None and gpu is not None:
            self.gpu = gpu
        return Value(TENSOR, 0, read_only, 0, address)

    def _mark(self, name: str, content: object) -> object:
        """Returns what stands for a value that kiln.h has no type for, which
        lua/kiln/front/python/marks.lua reads."""
        return {"\0mark": name, "content": content}

    def _check_key(self, key: Any) -> None:
        """Raises an error for a key that would not be equal to itself after it had crossed."""
        plain = key.item() if is_numpy_scalar(key) else key
        if not isinstance(plain, (int, float)):
            if not isinstance(plain, (str, os.PathLike)):
                raise TypeError(
                    f"kiln takes strings and numbers as a dictionary's keys, not {key!r}"
                )
        elif not abs(plain) < _EXACT_LIMIT:
            raise ValueError(
                f"a number must be below 2**53 in size to be a key, and {key!r} is not"
            )


class Launch(Message):
    """The arguments of a launch. It also collects what the choice of a stream depends on."""

    def __init__(self, *values: object) -> None:
        self.work: int | None = None  # This and the next are as for _Place, in _calls.pyi.
        self.arrays: list[object] = []
        self.resources: list[object] = []
        super().__init__(*values)

    def _replace(self, value: object) -> object:
        if isinstance(value, Resource):
            self.resources.append(value)
        return super()._replace(value)

    def _view(self, value: object) -> tuple[Any, ...] | None:
        viewed = view(value, True)
        if not viewed:
            return None
        work, takes_stream = viewed[4:]
        if self.work is None:
            self.work = work
        if takes_stream:
            self.arrays.append(value)
        return viewed


class Request(Message):
    """A backend's name, and then the name and the value of each option of a request.

    kiln_submit gives the options straight to the backend, so they can hold no mark.
    """

    def __init__(self, backend: str, options: Mapping[str, object]) -> None:
        self.inputs: list[object] = []  # These are the jobs among the options.
        super().__init__(backend)
        for name, value in options.items():
            self._name = name
            self.add(name, value)

    def _replace(self, value: object) -> object:
        if isinstance(value, Packed):
            self.inputs.append(value._job)
        return super()._replace(value)

    def _mark(self, name: str, content: object) -> NoReturn:
        what = "a function" if name == "callable" else "a complex number"
        raise TypeError(f"the option '{self._name}' of a request cannot hold {what}")


class Data(Message):
    """Values for the user's own Lua, which may give them back.

    A Lua table is neither a list nor a dictionary, holds no None, and cannot tell 2.0 from 2 or
    bytes from text. So a container that needs it gets a "form", from which `restore` puts those
    back. The form is a list of the container's class, and of the keys of each of those three kinds.
    """

    _has_forms = True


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


def _replace_large(value: int) -> Value:
    """Returns what to pack for an integer that no int64 holds."""
    if 0 < value < 2**64:
        return Value(UNSIGNED, 0, value, 0, 0)
    shown = value if value.bit_length() <= 128 else f"an integer of {value.bit_length()} bits"
    raise OverflowError(f"{shown} does not fit in 64 bits")
