"""Digests everything that Triton's front end reads for a kernel, so that its result can be reused.

Triton's own key would not do. It leaves out the file's name, which is in the binary, and a global
that is a dtype or is reached through a module. So this module follows each name in the function's
text. It knows only the kinds of value whose whole effect it can describe. If a kernel uses any
other, such as a constexpr_function of the user's, it has no digest, and its front end always runs.
"""

import ast
import functools
import hashlib
import inspect
import operator
import os
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, ClassVar

import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import ASTSource
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITCallable, JITFunction

from . import _triton_front
from ._triton_front import ROOT, Compile

_LITERALS = (type(None), bool, int, str, bytes)
# These attributes of a JITFunction reach the IR. Not every version of Triton has them all.
_ATTRIBUTES = ("src", "raw_src", "starting_line_number", "file_name", "def_file_line_number",
               "def_file_col_number", "__module__", "__qualname__", "_fn_name", "noinline")  # fmt: skip
_ABSENT = object()
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LANGUAGE = (tl.core, tl.math, tl.standard, tl.tensor, TritonSemantic)

_Path = tuple[str, ...]  # This is a name and its attributes, as in tl.math.exp.


class _OpaqueError(Exception):
    """The kernel uses something whose effect on the front end cannot be described."""


class Digester:
    """Digests compiles. It describes each kernel's function only once, so it must be dropped before
    the program can change a function."""

    def __init__(self) -> None:
        self._functions: dict[int, tuple[Any, str]] = {}  # Each keeps its function alive.
        self._language = ""

    def digest(self, work: Compile) -> str | None:
        """Returns the digest of what the front end would read, or None if that is not known."""
        source = work.source
        # The front end may ask the driver for its target. To start a driver here could start CUDA.
        driver = getattr(triton.runtime.driver, "_active", None)
        installation = _installation()
        if not (driver and installation and type(source) is ASTSource):
            return None
        if getattr(source.fn, "_repr", True) or "repr" in vars(source.fn):
            return None  # A function of the user's names the kernel.
        try:
            self._language = self._language or _language(work.backend.get_module_map().values())
            function = self._digest_of(source.fn)
            bound = _Describer().describe([*source.constants.items(), *source.signature.items()])
        except (_OpaqueError, RecursionError):
            return None
        targets = driver.get_current_target(), work.target
        options = vars(work.options)
        compiler = installation, self._language, _knobs(), targets, options
        return _hash((compiler, function, bound, source.attrs))

    def _digest_of(self, function: Any) -> str:
        if id(function) not in self._functions:
            self._functions[id(function)] = function, _hash(_Describer().describe(function))
        return self._functions[id(function)][1]


def _hash(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


def _knobs() -> object:
    variables = sorted(get_cache_invalidating_env_vars().items())
    mode = knobs.compilation.instrumentation_mode
    return variables, mode, knobs.runtime.debug, knobs.language.knobs, knobs.compilation.knobs


def _language(mapped: Iterable[ModuleType]) -> str:
    """Returns a digest of the functions that a kernel can reach without naming them, such as the
    methods of a tensor, since a program may have replaced one. `mapped` are the modules that the
    backend puts in the place of others."""
    owners = (*_LANGUAGE, *mapped)
    members = [value for owner in owners for value in vars(owner).values()]
    if not (len(members) == len(_Last.members) and all(map(operator.is_, members, _Last.members))):
        functions = [(name, _origin(x)) for owner in owners for name, x in vars(owner).items()]
        _Last.digest = _hash([(name, origin) for name, origin in functions if origin])
        _Last.members = members
    return _Last.digest


class _Last:
    """The members that `_language` last met, and their digest."""

    members: ClassVar[list[object]] = []
    digest = ""


def _origin(value: object) -> object:
    """Returns where a function was defined, or None for any other value."""
    function = value.fn if isinstance(value, JITCallable) else value
    if type(function) is not FunctionType:
        return None
    codes = [getattr(each, "__code__", None) for each in (function, inspect.unwrap(function))]
    places = [(code.co_filename, code.co_firstlineno) for code in codes if code]
    for path, _ in places:
        is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
        if not (is_standard or path.startswith((ROOT, "<frozen "))):
            raise _OpaqueError
    return places


@functools.cache
def _installation() -> str | None:
    """Returns a digest of the state of Triton's code. Returns None if that has changed since this
    process started, as the process may then be running other code than the files hold."""
    states = sorted(_states_in(ROOT))
    if max(changed for *_, changed in states) >= _start_time():
        return None
    return _hash(
        (sys.version, triton.__version__, states, Path(_triton_front.__file__).read_bytes())
    )


def _states_in(folder: str) -> Iterator[tuple[str, int, int, int]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith((".py", ".so")):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.name not in ("__pycache__", "include") and entry.is_dir():
            yield from _states_in(entry.path)


def _start_time() -> float:
    """Returns when this process started, in nanoseconds since the epoch."""
    with open("/proc/self/stat") as file:
        fields = file.read().rpartition(")")[2].split()
    ticks_after_boot = int(fields[19])  # proc(5) calls this field starttime.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    return time.time_ns() - age * 1e9


class _Describer:
    """Turns values into plain data, which is equal only for values with the same effect."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}  # This has the order in which functions were met.

    def describe(self, value: Any) -> object:
        kind = type(value)
        if kind in _LITERALS:
            return value
        if kind is float:
            return "float", struct.pack("d", value)
        if kind in (tuple, list):
            return kind.__name__, *map(self.describe, value)
        if kind is tl.constexpr:
            return "constexpr", self.describe(value.value)
        if kind is tl.dtype:
            return "dtype", value.name
        if _is_fixed(value):
            return "fixed", value.__module__, value.__name__, getattr(value, "src", None)
        if kind is JITFunction:
            return self._describe_function(value)
        raise _OpaqueError

    def _describe_function(self, function: Any) -> object:
        if id(function) in self._seen:
            return "again", self._seen[id(function)]
        self._seen[id(function)] = len(self._seen)
        scope = function.get_capture_scope()
        defaults = [
            (name, parameter.default)
            for name, parameter in function.signature.parameters.items()
            if parameter.default is not parameter.empty
        ]
        return (
            "function",
            function.fn.__code__.co_filename,
            [getattr(function, name, None) for name in _ATTRIBUTES],
            self.describe(defaults),
            [self._describe_path(scope, path) for path in _paths_in(function.src)],
        )

    def _describe_path(self, scope: dict[str, object], path: _Path) -> object:
        name, *attributes = path
        value = scope.get(name, _ABSENT)
        while attributes and type(value) is ModuleType:
            value = getattr(value, attributes.pop(0), _ABSENT)
        if value is _ABSENT:
            return ("absent",)
        if attributes and type(value) is JITFunction:
            raise _OpaqueError  # A program may have given the function any attribute.
        return self.describe(value)


def _is_fixed(value: Any) -> bool:
    """Whether a value is a function or class that Triton's files define, or a function of math."""
    module = getattr(value, "__module__", None)
    if type(value) is BuiltinFunctionType:
        return module == "math"
    if not (isinstance(module, str) and module.startswith("triton.")):
        return False
    if getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is not value:
        return False
    if isinstance(value, type):
        return True
    # A program's wrapper may have taken the name and the place of one of Triton's functions.
    function: Any = getattr(value, "fn", value)
    return all(
        type(each) is FunctionType and each.__code__.co_filename.startswith(ROOT)
        for each in (function, inspect.unwrap(function))
    )


@functools.lru_cache(maxsize=1024)
def _paths_in(text: str) -> list[_Path]:
    """Returns each name in a function's text that could be a global, with its attributes."""
    definition: Any = ast.parse(text).body[0]
    parameters = {each.arg for each in definition.args.args}
    in_body = {path for path in _paths_under(definition.body) if path[0] not in parameters}
    return sorted(in_body.union(_paths_under([definition.args])))


def _paths_under(nodes: list[ast.AST]) -> Iterator[_Path]:
    stack = list(nodes)
    while stack:
        node = stack.pop()
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id, *attributes
        else:
            stack.extend(ast.iter_child_nodes(node))
