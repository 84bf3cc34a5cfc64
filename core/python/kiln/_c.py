"""Declares the functions of kiln.h for ctypes, and loads libkiln from inside the package."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _errors

TREE = Path(__file__).with_name("tree")  # This is a whole installation of kiln.
FOREVER = -1.0

Failure = POINTER(c_char_p * 4)  # kiln_error *
_ERROR = POINTER(Failure)

_library = ctypes.CDLL(str(TREE / "lib" / "libkiln.so.0"))


def _holding_gil(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """Declares a function that does not wait for the engine. Holding the GIL stops other threads
    from changing the environment while the function reads it."""
    return ctypes.PYFUNCTYPE(result, *parameters)((f"kiln_{name}", _library))


def _releasing_gil(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """Declares a function that may wait."""
    return ctypes.CFUNCTYPE(result, *parameters)((f"kiln_{name}", _library))


version = _holding_gil("version", c_char_p)
error_free = _holding_gil("error_free", None, Failure)
open_engine = _holding_gil("open", c_void_p, c_void_p, _ERROR)
close_engine = _releasing_gil("close", None, c_void_p)
request_new = _holding_gil("request_new", c_void_p, c_char_p)
request_put = _holding_gil("request_put", None, c_void_p, c_char_p, c_char_p)
submit = _holding_gil("submit", c_void_p, c_void_p, c_void_p)
run = _holding_gil("run", c_void_p, c_void_p, c_char_p, c_char_p, c_size_t)
call = _releasing_gil("call", c_void_p, c_void_p, c_char_p, c_char_p, c_size_t)
release = _holding_gil("release", None, c_void_p)
status = _holding_gil("wait", c_int, c_void_p, c_double, _ERROR)
wait = _releasing_gil("wait", c_int, c_void_p, c_double, _ERROR)
result = _releasing_gil("result", c_void_p, c_void_p, _ERROR)
fd = _holding_gil("fd", c_int, c_void_p)
next_job = _holding_gil("next", c_void_p, c_void_p)


def checked(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function whose last parameter is a `kiln_error **`, and raises any error."""
    failure = Failure()
    returned = function(*arguments, failure)
    if not failure:
        return returned
    texts = [(text or b"").decode(errors="replace") for text in failure.contents]
    error_free(failure)
    raise _errors.of_kind(*texts)
