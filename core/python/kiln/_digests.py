"""Digests of Python functions, under which results that depend on a function are stored.

A digest covers a function's code, defaults and captured values, and the globals that it uses, and
it follows those into the user's other functions, classes and modules. It leaves out the function's
name, file and line numbers, so moving a function changes nothing. Code that is installed, such as
NumPy, counts by its name and version. Any other object counts as pickle would store it, or by its
class if it cannot be pickled.
"""

import dis
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import _calls
from ._bridge import Proxy
from ._engine import Engine
from ._futures import Future
from ._jobs import Job

_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen")
_LITERALS = (type(None), type(...), bool, float, complex, str)
# These attributes of a class are Python's own records, or say only where the class is.
_IGNORED = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "_abc_impl",
            "__slotnames__", "__dataclass_fields__", "__annotations__"}  # fmt: skip


def digest(value: object, is_strict: bool = False) -> str:
    """Returns the digest, in hexadecimal, of a function or any other value as it is now.

    If it `is_strict`, an object that cannot be pickled is an error, since its state may be hidden.
    """
    return _Digester({}, is_strict).digest(value)


class _Digester:
    def __init__(self, seen: dict[int, tuple[int, object]], is_strict: bool) -> None:
        self._is_strict = is_strict
        self._hash = hashlib.blake2b(digest_size=16)
        # This has the order in which each object was met, and keeps its id from being reused.
        self._seen = seen

    def digest(self, value: object) -> str:
        stack = [value]
        while stack:
            stack.extend(reversed(self._visit(stack.pop())))
        return self._hash.hexdigest()

    def _write(self, tag: str, content: bytes = b"") -> None:
        self._hash.update(f"{tag} {len(content)} ".encode())
        self._hash.update(content)

    def _visit(self, value: Any) -> tuple[object, ...]:
        """Hashes a value, apart from the parts that it returns."""
        kind = type(value)
        if kind is tuple:
            self._write(f"tuple {len(value)}")
            return tuple(value)
        if kind in _LITERALS:
            self._write("literal", ascii(value).encode())
        elif kind is int:
            self._write(hex(value))
        elif kind is bytes:
            self._write("bytes", value)
        elif id(value) in self._seen:
            self._write(f"again {self._seen[id(value)][0]}")
        elif kind in (set, frozenset):
            digests = (_Digester(dict(self._seen), self._is_strict).digest(x) for x in value)
            return ("set", *sorted(digests))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            parts = _parts(value)
            if self._is_strict and parts[0] == "opaque":
                raise TypeError(f"kiln cannot tell one {kind.__name__} from another by its value")
            return (parts,)
        return ()


def _parts(value: Any) -> tuple[object, ...]:
    """Returns what an object counts as."""
    kind = type(value)
    torch = sys.modules.get("torch")
    if kind is list:
        return "list", *value
    if kind is dict:
        return "dict", *value.items()
    if kind is FunctionType:
        return _function_parts(value)
    if kind is MethodType:
        return "method", value.__func__, value.__self__
    if kind is BuiltinFunctionType and (library := _calls.owner(value)):
        return "loaded", value.__name__, _digest_in_lua(library)
    if kind is BuiltinFunctionType:
        return "builtin", value.__name__, value.__self__
    if kind is property:
        return "property", value.fget, value.fset
    if kind is functools.cached_property:
        return "property", value.func
    if isinstance(value, ModuleType):
        return _module_parts(value.__name__, vars(value).get("__file__"))
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, Engine):
        return ("engine",)
    if isinstance(value, Future):
        return "future", value.result()
    if isinstance(value, Proxy):
        return "lua", _digest_in_lua(value._job)
    if torch and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
        return "tensor", str(value.dtype), tuple(value.shape), flat.numpy().tobytes()
    return _object_parts(value)


def _digest_in_lua(job: Job) -> object:
    """Returns the digest of the Lua object that is a job's result."""
    script = """local object = (...):wait()
        return require("kiln.memo.digests").digest(function() return object end)"""
    digesting = job.engine.run(script, job)
    digesting.wait()
    return digesting.result()


def _object_parts(value: Any) -> tuple[object, ...]:
    """A decorator's result, such as Numba's, counts as the function that it wraps."""
    if isinstance(value, (staticmethod, classmethod)):
        return "wrapper", type(value), value.__func__
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    if wrapped is not None:
        return "wrapper", type(value), wrapped
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # noqa: BLE001 (an object may refuse in any way)
        return "opaque", type(value), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return "named", type(value), reduced
    return "object", *(tuple(x) if isinstance(x, Iterator) else x for x in reduced)


def _is_installed(path: str | None) -> bool:
    return not path or path.startswith(_INSTALLED) or "-packages" + os.sep in path


def _version_of(module: str | None) -> str:
    package = sys.modules.get((module or "").partition(".")[0])
    return str(vars(package).get("__version__")) if package else ""


def _module_parts(name: str, path: str | None) -> tuple[object, ...]:
    if path and not _is_installed(path) and os.path.isfile(path):
        return "module", Path(path).read_bytes()
    return "module", name, _version_of(name)


def _class_parts(value: type) -> tuple[object, ...]:
    module = sys.modules.get(value.__module__)
    is_main = value.__module__ == "__main__"  # In a notebook, this module has no file.
    if module and not is_main and _is_installed(vars(module).get("__file__")):
        return "class", value.__module__, value.__qualname__, _version_of(value.__module__)
    members = [member for member in vars(value).items() if member[0] not in _IGNORED]
    return "class", value.__bases__, *members


def _function_parts(function: FunctionType) -> tuple[object, ...]:
    code = function.__code__
    captured = []
    for cell in function.__closure__ or ():
        try:
            captured.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            captured.append(None)
    if _is_installed(code.co_filename):
        module = function.__globals__.get("__name__")
        wrapped = [each for each in captured if not isinstance(each, (dict, list, set))]
        return "installed", module, code.co_qualname, _version_of(module), *wrapped
    form, names, global_names, imports = _inspect(code)
    scope = function.__globals__
    used = [(name, _narrowed(scope[name], names)) for name in global_names if name in scope]
    return (
        "function",
        form,
        function.__defaults__,
        function.__kwdefaults__,
        tuple(_narrowed(each, names) for each in captured),
        tuple(used),
        tuple(map(_imported, imports)),
    )


def _narrowed(value: object, names: tuple[str, ...], path: tuple[object, ...] = ()) -> object:
    """Of a module of the user's, returns the members that a function with these names may use."""
    if not isinstance(value, ModuleType) or value in path:
        return value
    members = vars(value)
    if _is_installed(members.get("__file__") or next(iter(members.get("__path__", ())), None)):
        return value
    used = [name for name in names if name in members]
    return tuple((name, _narrowed(members[name], names, (*path, value))) for name in used) or value


def _imported(name: str) -> tuple[object, ...]:
    """Describes a module that a function imports, in the same way before and after the import."""
    try:
        top = importlib.util.find_spec(name.partition(".")[0])
        if top and not _is_installed(top.origin):
            spec = importlib.util.find_spec(name)
            return _module_parts(name, spec.origin if spec else None)
    except (ImportError, ValueError):
        pass
    return "module", name


_Names = tuple[str, ...]


def _inspect(code: CodeType) -> tuple[object, _Names, _Names, _Names]:
    """Returns the form of some code, and then the names, the globals and the modules that it or any
    code inside it uses."""
    names = list(code.co_names)
    instructions = list(dis.get_instructions(code))
    global_names = [i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [i.argval for i in instructions if i.opname == "IMPORT_NAME"]
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner_names, inner_globals, inner_imports = _inspect(constant)
            names += inner_names
            global_names += inner_globals
            imports += inner_imports
        constants.append(constant)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    form = (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, counts)
    return (form, *constants), _unique(names), _unique(global_names), _unique(imports)


def _unique(names: list[str]) -> _Names:
    return tuple(dict.fromkeys(names))
