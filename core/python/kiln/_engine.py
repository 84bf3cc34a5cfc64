"""Engines: what a program asks of kiln."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from . import _c, _libraries  # noqa: F401 (it registers its proxy)
from ._bridge import Bridge
from ._futures import Future, Reaper, artifact_of
from ._jobs import Job
from ._kernels import JitKernel, is_float
from ._objects import Artifact, Object
from ._values import Float, Message

Parameter: TypeAlias = str | Mapping[str, object]


class Engine:
    """Takes settings by name. It closes once neither it nor anything from it is reachable."""

    def __init__(self, **settings: object) -> None:
        self._bridge = Bridge(settings)
        self._reaper = Reaper(self._bridge)

    def submit(self, backend: str, /, **options: object) -> Future:
        """A future of the artifact, at once."""
        return self._reaper.watch(self._submit(Job.start, backend, options))

    def build(self, backend: str, /, **options: object) -> Artifact:
        """Submits a request and waits for it."""
        return artifact_of(self._bridge, self._submit(Job.finish, backend, options))

    def load(self, backend: str, /, **options: object) -> Any:
        """Builds a request and loads it: as a Library, for C and C++."""
        return self._bridge.call("load_verified", self.build(backend, **options))

    def explain(self, backend: str, /, **options: object) -> list[str]:
        """Why a request would miss. Empty for a hit."""
        return list(self._bridge.call("explain", backend, _keeping_floats(options)))

    def warm(self, backend: str, /, **options: object) -> None:
        """Begins to prepare what requests like this one will need, and returns at once."""
        self._bridge.call("warm_for", backend, _keeping_floats(options))

    def jit(
        self, backend: str, /, name: str, parameters: Sequence[Parameter], **fields: object
    ) -> JitKernel:
        """A parameter is a name, or a dictionary of its `name` and other fields."""
        listed = [_parameter(each) for each in parameters]
        spec = _keeping_floats(fields) | {"backend": backend, "name": name, "parameters": listed}
        kernel: JitKernel = self._bridge.call("jit", spec)
        return kernel

    def device(self, kind: str, index: int | None = None) -> Object:
        """A "cuda", "rocm" or "opencl" device; by default the current one."""
        device: Object = self._bridge.call("device", kind, index)
        return device

    def run(self, script: str, /, *arguments: object) -> Any:
        """Runs Lua text with the arguments as `...`, and gives its first result."""
        return self._bridge.call("run", script, *arguments)

    def configure(self, /, **settings: object) -> None:
        """Changes some settings: all, or if any is wrong, none."""
        self._bridge.call("configure", settings)

    def stats(self) -> dict[str, Any]:
        return dict(self._bridge.call("stats"))

    def _submit(self, begin: Callable[..., Job], backend: str, options: dict[str, object]) -> Job:
        messages = {name: Message(value) for name, value in _keeping_floats(options).items()}
        request = _c.request_new(backend.encode())
        for name, message in messages.items():
            _c.request_put(request, name.encode(), message.values)
        engine = self._bridge.engine
        return begin(Job(engine, list(messages.values())), _c.submit, engine.address, request)


def _parameter(given: Parameter) -> object:
    if isinstance(given, str):
        return given
    return {1 if field == "name" else field: _exact(value) for field, value in given.items()}


def _keeping_floats(options: dict[str, object]) -> dict[str, object]:
    """Where a value is compiled in, 2.0 must not become 2."""
    kept = dict(options)
    for name, value in options.items():
        if name in ("constants", "globals"):
            kept[name] = _exact(value)
        elif name == "defines" and isinstance(value, Mapping):
            kept[name] = {key: _literal(x) for key, x in value.items()}
        elif name == "helpers" and isinstance(value, (list, tuple)):
            kept[name] = [_keeping_floats(x) if isinstance(x, dict) else x for x in value]
    return kept


def _literal(value: object) -> object:
    """As C spells a number that Lua's would not hold."""
    if is_float(value):
        return repr(float(value))
    if isinstance(value, numbers.Integral) and abs(whole := int(value)) >= 2**53:
        return f"{whole}{'U' * (whole >= 2**63)}"
    return value


def _exact(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_exact(item) for item in value]
    return Float(value) if is_float(value) and value % 1 == 0 else value
