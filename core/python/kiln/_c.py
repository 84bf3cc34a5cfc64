"""kiln.h, through ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _errors

TREE = Path(__file__).with_name("tree")
OK, FAILED, PENDING = range(3)
FOREVER = -1.0

Failure = POINTER(c_char_p * 4)
_ERROR = POINTER(Failure)

_library = ctypes.CDLL(str(TREE / "lib" / "libkiln.so.0"))


def _quick(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """These keep the GIL, so no other thread changes the environment while they read it."""
    return ctypes.PYFUNCTYPE(result, *parameters)((f"kiln_{name}", _library))


def _slow(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(result, *parameters)((f"kiln_{name}", _library))


version = _quick("version", c_char_p)
error_free = _quick("error_free", None, Failure)
open_engine = _quick("open", c_void_p, c_void_p, _ERROR)
close_engine = _slow("close", None, c_void_p)
request_new = _quick("request_new", c_void_p, c_char_p)
request_put = _quick("request_put", None, c_void_p, c_char_p, c_char_p)
submit = _quick("submit", c_void_p, c_void_p, c_void_p)
run = _quick("run", c_void_p, c_void_p, c_char_p, c_char_p, c_size_t)
call = _slow("call", c_void_p, c_void_p, c_char_p, c_char_p, c_size_t)
release = _quick("release", None, c_void_p)
status = _quick("wait", c_int, c_void_p, c_double, _ERROR)
wait = _slow("wait", c_int, c_void_p, c_double, _ERROR)
result = _slow("result", c_void_p, c_void_p, _ERROR)
descriptor = _quick("fd", c_int, c_void_p)
next_job = _quick("next", c_void_p, c_void_p)


def checked(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function whose last parameter is `error`, and raises that."""
    failure = Failure()
    answer = function(*arguments, failure)
    if not failure:
        return answer
    texts = [(text or b"").decode(errors="replace") for text in failure.contents]
    error_free(failure)
    raise _errors.of_kind(*texts)
