"""The Engine class, through which a program makes all its requests."""

import contextlib
import ctypes
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from . import _libraries  # noqa: F401 (importing it registers the proxy Library)
from ._bridge import Bridge
from ._errors import UsageError, require
from ._events import Listener
from ._futures import Future, artifact_of, completer_of
from ._jobs import Job
from ._kernels import JitKernel
from ._objects import Artifact, Object, Plan
from ._values import Float, Message, Request, exact_float, is_float, typed
from ._winners import Winners

if TYPE_CHECKING:
    from ._templates import Template
    from ._triton_kernels import TritonKernel
    from ._tuning import Tuning

Parameter: TypeAlias = str | Mapping[str, object]

_BACKEND_RULE = 'a backend is named by a string, such as "cpp"'


class Engine:
    """An instance of kiln, whose settings are given as keywords.

    It closes once neither it nor anything that came from it is reachable. In the methods that take
    a request, `backend` names a backend and the keywords are that backend's options.
    """

    def __init__(self, **settings: object) -> None:
        self._bridge = Bridge(settings)
        self._completer = completer_of(self._bridge)
        self._shared_path: list[str] | None = None  # This is sys.path as the engine last heard it.

    def submit(self, backend: str, /, **options: object) -> Future:
        """Starts a request, and returns a future of its artifact without waiting."""
        return self._completer.watch(self._submit(backend, options, waits=False))

    def build(self, backend: str, /, **options: object) -> Artifact:
        """Submits a request, waits for it, and returns its artifact."""
        return artifact_of(self._bridge, self._submit(backend, options, waits=True))

    def load(self, backend: str, /, **options: object) -> Any:
        """Builds a request and loads its artifact. For C and C++ the result is a Library."""
        require(backend, str, _BACKEND_RULE)
        return self._bridge.send("load", Request(backend, self._options(backend, options)))

    def find(self, key: str) -> Artifact | None:
        """Returns the artifact with a `key`, if it is cached and still valid. It cannot be loaded."""
        artifact: Artifact | None = self._bridge.call("find", key)
        return artifact

    def explain(self, backend: str, /, **options: object) -> list[str]:
        """Returns the reasons why a request would be a cache miss, or none for a cache hit."""
        return list(self._bridge.call("explain", backend, self._options(backend, options)))

    def plan(self, backend: str, /, **options: object) -> Plan:
        """Returns what a request would stage, run and keep, and builds nothing."""
        return Plan(self._bridge.call("plan", backend, self._options(backend, options)))

    def warm(self, backend: str, /, **options: object) -> None:
        """Begins to prepare what requests like this one will need, and returns at once."""
        self._bridge.call("warm_for", backend, self._options(backend, options))

    @overload
    def jit(
        self, function: Callable[..., object], /, *, arch: str | None = None
    ) -> "TritonKernel": ...
    @overload
    def jit(
        self, backend: str, /, name: str, parameters: Sequence[Parameter], **fields: object
    ) -> JitKernel: ...
    def jit(self, subject: Any, /, *arguments: Any, **fields: Any) -> "JitKernel | TritonKernel":
        """Defines a kernel that is compiled for the arguments that it is called with.

        In `jit(backend, name, parameters, **fields)`, `backend` compiles it, and `name` is its
        name. Each of `parameters` is a name, or a dictionary of a `name` and other fields. The
        keywords are the other fields of Lua's kiln.jit, such as `source`.

        In `jit(function, arch=None)`, `function` is under @triton.jit, and may have an autotuner
        and heuristics. `arch` is what to build for, and by default that of each call's device.
        """
        if arguments or isinstance(subject, str) or "triton" not in sys.modules:
            require(subject, str, _BACKEND_RULE)
            return self._jit_from_source(subject, *arguments, **fields)
        from ._triton_kernels import define

        return define(self, subject, **fields)

    def _jit_from_source(
        self, backend: str, /, name: str, parameters: Sequence[Parameter], **fields: object
    ) -> JitKernel:
        if isinstance(parameters, (str, bytes, Mapping)) or not isinstance(parameters, Iterable):
            require(parameters, list, "a kernel's parameters are a list")
        parameters = list(parameters)
        listed = [_parameter(each) for each in parameters]
        spec = self._options(backend, fields)
        spec |= {"backend": backend, "name": name, "parameters": listed}
        kernel: JitKernel = self._bridge.call("jit", spec)
        for each in parameters:
            if not isinstance(each, str) and "default" in each:
                # A grid function gets the caller's own default, and not Lua's copy.
                kernel._defaults[str(each.get("name"))] = each["default"]
        return kernel._made_by(None, "jit", backend, name, parameters, **fields)

    def template(self, /, name: str, **fields: object) -> "Template":
        """Defines kernel source with parameters, loops and conditions.

        The keywords are the fields of Lua's kiln.template: `source` or `file`, `grid`, and defaults
        for `instantiate`. `grid` is given a dictionary of the parameters, sizes and scalars.
        """
        from ._templates import Template

        return Template._define(self._bridge, fields | {"name": name})

    def tune(self, /, name: str, candidates: Sequence[object], **fields: Any) -> "Tuning":
        """Finds the fastest candidate that gives the right answer, and stores it under `name`.

        Each of `candidates` is a dictionary, such as of a `kernel`, its `grid` and a `space`. The
        keywords are the other fields of Lua's kiln.tune, such as `arguments` and `reference`.
        """
        from ._tuning import tune

        return tune(self._bridge, fields | {"name": name, "candidates": candidates})

    @property
    def winners(self) -> Winners:
        """The winners that tuning has stored in the engine's cache."""
        return Winners(lambda: self._bridge)

    def device(self, kind: str, index: int | None = None) -> Object:
        """Opens a "cuda", "rocm" or "opencl" device. `index` defaults to the current device."""
        require(kind, str, 'a kind of device is a string, such as "cuda"')
        device: Object = self._bridge.call("device", kind, index)
        return device

    def run(self, script: str, /, *arguments: object) -> Any:
        """Runs the Lua text `script` with the arguments as `...`, and returns its first result."""
        require(script, (str, bytes), "a script is a string")
        return self._bridge.call_script("run", script, *arguments)

    def configure(self, /, **settings: object) -> None:
        """Changes the settings that are given as keywords. If any is wrong, none changes. A
        value of None undoes an earlier change."""
        self._bridge.call("configure", *_split_settings(settings))

    @contextlib.contextmanager
    def settings(self, /, **settings: object) -> Iterator[None]:
        """Changes the settings that are given as keywords, for the length of a `with` block.

        The change applies to this thread or asyncio task, and to the requests and asyncio tasks
        that it starts in the block, however long those take.
        """
        values, unset = _split_settings(settings)
        if unset:
            raise UsageError("usage", f"kiln.settings needs a value for {unset[0]}, not None")
        scope = self._bridge.finish("patch", Message(values))
        scope.result()
        with self._bridge.within(scope):
            yield

    @contextlib.contextmanager
    def _batch(self) -> Iterator[None]:
        """Starts a block's builds together at its end, so that they are divided evenly into groups.
        The block must wait for none of them."""
        try:
            self._bridge.call("hold_misses", True)
            yield
        finally:
            self._bridge.call("hold_misses", False)

    def setting(self, name: str) -> Any:
        """Returns the value that a setting, such as "jobs" or "cuda.home", has here and now."""
        return self._bridge.call("setting", name)

    def on(self, event: str, function: Callable[[Any], object]) -> Listener:
        """Calls `function` at each "hit", "miss", "compile", "failure", "load", "memo", "warning"
        or "verbose", until the listener that is returned is called, or its `with` block ends."""
        return Listener(self._bridge, event, function)

    def stats(self) -> dict[str, Any]:
        """Returns the engine's counters, such as its cache hits and compiles."""
        return dict(self._bridge.call("stats"))

    def _options(self, backend: str, options: dict[str, object]) -> dict[str, object]:
        """Prepares a request's options for Lua. A Triton kernel is Python too, so it can be given
        None, and its module imports from where this program does."""
        if backend != "triton" or "lowered" in options:
            return _keeping_floats(options)
        if sys.path != self._shared_path and self.setting("python") == sys.executable:
            self._share_path()
        tables = options.keys() & {"constants", "globals", "options"}
        given = {name: _with_nulls(options[name]) for name in tables if options[name] is not None}
        return _keeping_floats(options | given)

    def _share_path(self) -> None:
        """Puts sys.path at the end of the setting triton.path, in place of what it was before."""
        shared = [os.path.abspath(each) for each in self._shared_path or ()]
        own = [each for each in self.setting("triton.path") or () if each not in shared]
        self._shared_path = list(sys.path)
        self.configure(triton={"path": [*own, *map(os.path.abspath, sys.path)]})

    def _submit(self, backend: str, options: dict[str, object], waits: bool) -> Job:
        """Starts a request's job, and returns it at once unless it `waits` for the job to end."""
        require(backend, str, _BACKEND_RULE)
        request = Request(backend, self._options(backend, options))
        job = Job(self._bridge.engine)
        job.kept = [*request.views, *request.inputs]
        if self._bridge.is_in_scope():
            start: Callable[..., Job] = Job.call
            arguments: tuple[object, ...] = (self._bridge.verbs(), "build", request)
        else:
            start, arguments = Job.submit, (request,)
        return job.finish(Job.wait, start, *arguments) if waits else start(job, *arguments)


def _split_settings(settings: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
    """Returns the settings that have values, and the names of those that are None, by full name."""
    flat: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[name] = value
    values = {name: value for name, value in flat.items() if value is not None}
    return values, [name for name in flat if name not in values]


def _parameter(given: Parameter) -> object:
    """In Lua, a parameter's name is the first item of its table."""
    if isinstance(given, str):
        return given
    require(given, Mapping, "a parameter is a name or a dictionary")
    fields = {1 if field == "name" else field: _exact(value) for field, value in given.items()}
    default = given.get("default", False)
    if default is None:
        fields["default"] = ctypes.c_void_p()
    elif hasattr(default, "dtype") and not (isinstance(default, float) or given.get("constant")):
        fields["default"] = typed(default)
    return fields


def _keeping_floats(options: dict[str, object]) -> dict[str, object]:
    """Protects the floats of options that are compiled in. Lua would take 2.0 for the integer 2.
    Raises an error for a None that Lua would drop from one of an option's dictionaries."""
    kept = dict(options)
    for name, value in options.items():
        for key, item in value.items() if isinstance(value, Mapping) else ():
            if item is None:
                raise TypeError(f"{name}[{key!r}] cannot be None: give a value, or leave it out")
        if name in ("constants", "globals") and value is not None:
            kept[name] = _exact(_with_nulls(value))
        elif name == "defines" and isinstance(value, Mapping):
            kept[name] = {key: _literal(x) for key, x in value.items()}
        elif name == "helpers" and isinstance(value, (list, tuple)):
            kept[name] = [_keeping_floats(x) if isinstance(x, dict) else x for x in value]
    return kept


def _with_nulls(value: object) -> object:
    """Replaces each None in a value, at any depth, by a null pointer, which a Lua table can hold."""
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_nulls(item) for item in value]
    return ctypes.c_void_p() if value is None else value


def _literal(value: object) -> object:
    """Returns C's spelling of a float or a large integer, which a Lua number would change."""
    if is_float(value):
        return repr(exact_float(value))
    if not isinstance(value, numbers.Integral) or abs(int(value)) < 2**53:
        return value
    whole = int(value)
    return f"{whole}U" if whole >= 2**63 else str(whole)


def _exact(value: object) -> object:
    """Wraps each whole float in a value, at any depth, so that Lua sees it as a float."""
    if isinstance(value, Mapping):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_exact(item) for item in value]
    return Float(value) if is_float(value) and value % 1 == 0 else value
