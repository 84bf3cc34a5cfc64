"""Digests of Python functions, under which results that depend on a function are stored.

A digest covers a function's code, defaults and captured values, and the globals that it uses, and
it follows those into the user's other functions, classes and modules. It leaves out the function's
name, file and line numbers, so moving a function changes nothing. Code that is installed, such as
NumPy, counts by its name and version. Any other object counts as pickle would store it, or if it
cannot be pickled then by its class, its attributes and the functions that it holds.

The user's modules count by their members as they are loaded, and not by their files. Otherwise old
code that is still running would store its results under the digest of a file that has been edited.
"""

import copyreg
import dis
import functools
import gc
import hashlib
import importlib.util
import marshal
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, MappingView
from contextvars import ContextVar
from inspect import CO_VARARGS, CO_VARKEYWORDS
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from . import _calls
from ._bridge import Bridge, Proxy
from ._engine import Engine
from ._futures import Future
from ._jobs import Job

_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen")
_LITERALS = frozenset({type(None), type(...), bool, int, float, complex, str})
_MARSHAL_VERSION = 2  # Later versions also record which values are interned or shared.
_INSPECTED_MAX = 4096
# These attributes of a class are Python's own records, or say only where the class is.
_IGNORED = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "_abc_impl",
            "__slotnames__", "__dataclass_fields__", "__annotations__"}  # fmt: skip
# These give the state of the objects of Python's own that pickle cannot store.
_STATES: dict[type, Callable[[Any], object]] = {
    CodeType: lambda code: _inspect(code)[0],
    ContextVar: lambda variable: variable.get(None),
    MappingProxyType: dict,
    MappingView: tuple,
    memoryview: lambda view: (view.format, view.shape, view.tobytes()),
    struct.Struct: lambda layout: layout.format,
    weakref.ref: lambda reference: reference(),
}


def digest(value: object, is_strict: bool = False, proxies: list[Proxy] | None = None) -> str:
    """Returns the digest, in hexadecimal, of a function or any other value as it is now.

    If it `is_strict`, an object that cannot be pickled is an error, since its state may be hidden.
    That does not apply to the objects that a function or a class uses. The proxies of Lua's objects
    that the value holds are added to `proxies`.
    """
    return _Digester({}, is_strict, [] if proxies is None else proxies).digest(value)


class _Digester:
    def __init__(
        self, seen: dict[int, tuple[int, object]], is_strict: bool, proxies: list[Proxy]
    ) -> None:
        self._is_strict = is_strict
        self._proxies = proxies
        self._hash = hashlib.blake2b(digest_size=16)
        # This has the order in which each object was met, and keeps its id from being reused.
        self._seen = seen

    def digest(self, value: object) -> str:
        stack = [value]
        while stack:
            stack.extend(reversed(self._visit(stack.pop())))
        return self._hash.hexdigest()

    def _digest_apart(
        self, value: object, seen: dict[int, tuple[int, object]], is_strict: bool
    ) -> str:
        return _Digester(seen, is_strict, self._proxies).digest(value)

    def _write(self, tag: str, content: bytes = b"") -> None:
        self._hash.update(f"{tag} {len(content)} ".encode())
        if content:
            self._hash.update(content)

    def _visit(self, value: Any) -> tuple[object, ...]:
        """Hashes a value, apart from the parts that it returns."""
        kind = type(value)
        if kind in _LITERALS or (kind is tuple and _LITERALS.issuperset(map(type, value))):
            self._write("literal", marshal.dumps(value, _MARSHAL_VERSION))
        elif kind is tuple:
            self._hash.update(b"tuple %d " % len(value))
            return tuple(value)
        elif kind is bytes:
            self._write("bytes", value)
        elif id(value) in self._seen:
            self._write(f"again {self._seen[id(value)][0]}")
        elif kind in (set, frozenset):
            digests = (self._digest_apart(x, dict(self._seen), self._is_strict) for x in value)
            self._write(kind.__name__)
            return (tuple(sorted(digests)),)
        elif self._is_strict and isinstance(value, (FunctionType, type)):
            self._write(self._digest_apart(value, self._seen, is_strict=False))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            if isinstance(value, Proxy):
                self._proxies.append(value)
            parts = _parts(value)
            if self._is_strict and parts[0] == "opaque":
                raise TypeError(f"kiln cannot tell one {kind.__name__} from another by its value")
            self._write("object")  # Otherwise it would count as the tuple of its parts.
            return (parts,)
        return ()


def _parts(value: Any) -> tuple[object, ...]:
    """Returns what an object counts as."""
    kind = type(value)
    numpy = sys.modules.get("numpy")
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
        return _module_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, (Engine, Bridge)):
        return ("engine",)
    if isinstance(value, Future):
        return "future", value.result()
    if isinstance(value, Proxy):
        return "lua", _digest_in_lua(value._job)
    if isinstance(value, Job):
        return "lua", _digest_in_lua(value)
    if torch and isinstance(value, torch.Tensor):
        return _tensor_parts(torch, value)
    if numpy and isinstance(value, numpy.ndarray):
        return "array", value.strides, _object_parts(value)
    return _object_parts(value)


def _tensor_parts(torch: Any, tensor: Any) -> tuple[object, ...]:
    """The layout and the device count too, since a function may choose a kernel by them."""
    parts = ("tensor", f"{tensor.dtype} {tensor.device} {tensor.layout}", tuple(tensor.shape))
    if tensor.layout != torch.strided:
        listed = tensor.detach().to_sparse().coalesce()
        return *parts, listed.indices(), listed.values()
    content = b""
    if not tensor.is_meta:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        content = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    return *parts, tensor.stride(), tensor.requires_grad, content


def _digest_in_lua(job: Job) -> object:
    """Returns the digest of the Lua object that is a job's result."""
    script = """local object = (...):wait()
        return (require("kiln.memo.digests").digest(function() return object end))"""
    digesting = job.engine.run(script, job)
    digesting.wait()
    return digesting.result()


def _object_parts(value: Any) -> tuple[object, ...]:
    """The result of an installed decorator, such as Numba's, counts as the function that it wraps,
    since its other state is usually a cache."""
    if isinstance(value, (staticmethod, classmethod)):
        return "wrapper", type(value), value.__func__
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    is_partial = isinstance(value, functools.partial)
    if wrapped is not None and _is_installed_class(type(value)) and not is_partial:
        return "wrapper", type(value), wrapped
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # noqa: BLE001 (an object may refuse in any way)
        for kind, state_of in _STATES.items():
            if isinstance(value, kind):
                return "state", type(value), state_of(value)
        return "opaque", type(value), getattr(value, "__dict__", None), _functions_in(value)
    if isinstance(reduced, str):
        return "named", type(value), reduced, _functions_in(value)
    return "object", *(tuple(x) if isinstance(x, Iterator) else x for x in reduced)


def _functions_in(value: object) -> tuple[object, ...]:
    """Returns the functions that an object holds directly, as the result of numpy.frompyfunc does."""
    return tuple(each for each in gc.get_referents(value) if isinstance(each, FunctionType))


def _is_installed(path: str | None) -> bool:
    return not path or path.startswith(_INSTALLED) or "-packages" + os.sep in path


def _is_installed_module(module: ModuleType) -> bool:
    """A module with no file is the user's, as one for generated code is, unless it is Python's own
    or belongs to an installed package."""
    if module.__name__ == "__main__":
        return False
    members = vars(module)
    if path := members.get("__file__") or next(iter(members.get("__path__", ())), None):
        return _is_installed(path)
    name, dot, _ = module.__name__.partition(".")
    package = sys.modules.get(name)
    if package is module:
        return name in sys.stdlib_module_names or name in sys.builtin_module_names
    return bool(dot) and package is not None and _is_installed_module(package)


def _is_installed_class(value: type) -> bool:
    module = sys.modules.get(value.__module__)
    return module is not None and _is_installed_module(module)


def _version_of(module: str | None) -> str:
    name = (module or "").partition(".")[0]
    version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    return str(version) if version else _recorded_version(name)


@functools.cache
def _recorded_version(package: str) -> str:
    """Returns the version that pip has recorded for a package, without importing the package."""
    if not package or package in sys.stdlib_module_names:
        return ""
    from importlib import metadata  # It takes long to import.

    return next((each.version for each in metadata.distributions(name=package)), "")


def _module_parts(module: ModuleType) -> tuple[object, ...]:
    if _is_installed_module(module):
        return "module", module.__name__, _version_of(module.__name__)
    path = vars(module).get("__file__") or ""
    if path.endswith(".so") and os.path.isfile(path):
        return "module", Path(path).read_bytes()
    return "module", *(member for member in vars(module).items() if member[0][:2] != "__")


def _class_parts(value: type) -> tuple[object, ...]:
    if _is_installed_class(value):
        return "class", value.__module__, value.__qualname__, _version_of(value.__module__)
    members = [member for member in vars(value).items() if member[0] not in _IGNORED]
    return "class", type(value), value.__bases__, *members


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
        if module == "functools" and "registry" in vars(function):
            return "singledispatch", vars(function)["registry"]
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
        vars(function),
        tuple(_narrowed(each, names) for each in captured),
        tuple(used),
        tuple(_narrowed(_imported(each, scope), names) for each in imports),
    )


def _narrowed(value: object, names: tuple[str, ...], path: tuple[object, ...] = ()) -> object:
    """Of a module of the user's, returns the members that a function with these names may use."""
    if not isinstance(value, ModuleType) or value in path or _is_installed_module(value):
        return value
    if "getattr" in names or "vars" in names:  # The function may then use any member.
        return value
    members = vars(value)
    used = [name for name in names if name in members]
    return tuple((name, _narrowed(members[name], names, (*path, value))) for name in used) or value


_Names = tuple[str, ...]
# An import statement has a number of leading dots, the names that it takes, and a module's name.
_Import = tuple[int, _Names, str]


def _imported(statement: _Import, scope: dict[str, Any]) -> object:
    """Returns the module that a function's import statement gives, if that is the user's. An
    installed module may be slow to import, so only its name and version are returned."""
    level, taken, name = statement
    package = name.partition(".")[0]
    try:
        if level or not _is_installed_package(package):
            return __import__(name, scope, None, taken, level)
    except Exception:  # noqa: BLE001 (the function will meet the same error, if it gets that far)
        return "missing", name
    return "module", name, _recorded_version(package)


def _is_installed_package(name: str) -> bool:
    """Answers without importing the package. One that does not exist is not installed."""
    if name in sys.modules:
        return _is_installed_module(sys.modules[name])
    spec = importlib.util.find_spec(name)
    if not spec:
        return False
    path = spec.origin if spec.has_location else None
    return _is_installed(path or next(iter(spec.submodule_search_locations or ()), None))


_Inspected = tuple[object, _Names, _Names, list[_Import]]
# This is by the id of the code, which it keeps from being reused. Equal code may still differ.
_inspected: dict[int, tuple[CodeType, _Inspected]] = {}


def _inspect(code: CodeType) -> _Inspected:
    """Returns the form of some code, and then the names, the globals and the import statements of
    it and of any code inside it. Code cannot change, so it is read only once."""
    found = _inspected.get(id(code))
    if not found:
        if len(_inspected) >= _INSPECTED_MAX:
            _inspected.clear()
        found = _inspected[id(code)] = code, _read_code(code)
    return found[1]


def _is_constant(value: object) -> bool:
    """A program that rewrites code may give it any object as a constant, and later change that."""
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_constant, value))
    return type(value) in (*_LITERALS, bytes)


def _read_code(code: CodeType) -> _Inspected:
    names = list(code.co_names)
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    global_names = [i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [
        (level.argval, taken.argval or (), i.argval)
        for level, taken, i in zip(instructions, instructions[1:], instructions[2:], strict=False)
        if i.opname == "IMPORT_NAME"
    ]
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner_names, inner_globals, inner_imports = _inspect(constant)
            names += inner_names
            global_names += inner_globals
            imports += inner_imports
        constants.append(constant)
    stars = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, stars)
    form = (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, counts)
    whole = (form, *constants)
    summary = ("code", digest(whole)) if _is_constant(whole) else whole
    return summary, _unique(names), _unique(global_names), imports


def _unique(names: list[str]) -> _Names:
    return tuple(dict.fromkeys(names))
