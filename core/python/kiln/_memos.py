"""Implements kiln.memo, which caches a function's results across processes.

Lua's kiln.memo stores the values, tests the guards and replays the builds. A value goes to it as a
pickle, so that it comes back with its own types. Only artifacts are left out of the pickle, since
Lua must restore those.
"""

import functools
import inspect
import io
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from . import Artifact, Engine, Object, UsageError, default_engine
from ._bridge import Bridge, Proxy
from ._digests import digest
from ._jobs import Job
from ._values import Message

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Guarded(Generic[_R]):
    """What a memo's function returns to say which other sizes its value is good for.

    Each keyword names a size, and is a number that the size must equal, or a dictionary with any of
    "min", "max", "multiple_of" and "equals". With no keywords, the value serves all sizes.
    """

    def __init__(self, value: _R, /, **guard: int | Mapping[str, int | str]) -> None:
        self.value = value
        self.guard = guard


@overload
def memo(function: Callable[_P, _R], /, *, engine: Engine | None = None) -> Callable[_P, _R]: ...
@overload
def memo(
    *, sizes: Sequence[str] = (), engine: Engine | None = None
) -> Callable[[Callable[_P, Any]], Callable[_P, Any]]: ...
def memo(
    function: Callable[..., Any] | None = None,
    /,
    *extra: object,
    sizes: Sequence[str] = (),
    engine: Engine | None = None,
) -> Any:
    """Decorates a function, so that its results are kept in the cache of `engine`.

    A result is reused while the arguments, the function and the builds that it made are the same.
    `sizes` names integer parameters for which the function may return a `Guarded` value.
    """
    if function is None:
        return functools.partial(memo, sizes=sizes, engine=engine)
    if extra or not callable(function):
        raise TypeError("kiln.memo decorates a function, whose arguments are then the key")
    cached = _Memo(function, [sizes] if isinstance(sizes, str) else sizes, engine)

    @functools.wraps(function)
    def call(*arguments: object, **named: object) -> object:
        return cached.call(arguments, named)

    return call


class _Memo:
    def __init__(self, function: Callable[..., Any], sizes: Sequence[str], engine: Engine | None):
        self.__wrapped__ = function  # With this name, the digest of a memo is its function's.
        self._name = getattr(function, "__qualname__", repr(function))
        self._signature = inspect.signature(function)
        self._sizes = sizes
        self._engine = engine
        # This maps the digest that the function had after a run to the one that it had before, so
        # that state which it changes itself, such as a counter, does not count as an edit.
        self._originals: dict[str, str] = {}
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError(
                f"kiln.memo needs a function that returns its result, unlike {self._name}"
            )
        for name in sizes:
            if name not in self._signature.parameters:
                raise UsageError("usage", f"the size '{name}' is not a parameter of {self._name}")

    def call(self, arguments: tuple[object, ...], named: dict[str, object]) -> object:
        bound = self._signature.bind(*arguments, **named)
        bound.apply_defaults()
        sizes = {name: self._size(name, bound.arguments.pop(name)) for name in self._sizes}
        proxies: list[Proxy] = []
        key = digest(bound.arguments, is_strict=True, proxies=proxies)
        code = digest(self.__wrapped__, proxies=proxies)
        code = self._originals.get(code, code)
        bridge = (self._engine or default_engine())._bridge
        computed = []

        def compute(scope: Object) -> dict[str, object]:
            with bridge.within(scope._job):
                result = self.__wrapped__(*arguments, **named)
            self._originals[digest(self.__wrapped__)] = code
            if not isinstance(result, Guarded):
                result = Guarded(result, **sizes)
            computed.append(result.value)
            objects = [x for x in proxies if isinstance(x, Object) and x._bridge is bridge]
            return {"guard": result.guard, "objects": objects, **self._pack(result.value)}

        try:
            text, job = bridge.perform("memo", Message(key, sizes, code, compute), is_bytes=True)
            return computed.pop() if computed else _Unpickler(text, bridge, job).load()
        finally:
            # Lua keeps `compute` until its next collection, and need not keep these too.
            arguments, named = (), {}
            proxies.clear()

    def _size(self, name: str, value: Any) -> int:
        try:
            return operator.index(value)
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"the size '{name}' of {self._name} is an int, not {kind}") from None

    def _pack(self, value: object) -> dict[str, object]:
        """Returns the fields of a kiln.PythonComputed that describe a value."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(value)
        except Exception as error:  # noqa: BLE001 (an object may refuse in any way)
            return {"mistake": f"the result of {self._name} is not cached: {error}"}
        return {"stored": {"text": file.getvalue(), "artifacts": pickler.artifacts}}


class _Pickler(pickle.Pickler):
    """Pickles each artifact as its position in `artifacts`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.artifacts: list[Artifact] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Artifact):
            return None
        self.artifacts.append(value)
        return len(self.artifacts) - 1


class _Unpickler(pickle.Unpickler):
    """Fetches each artifact from the list that `job` keeps."""

    def __init__(self, text: bytes, bridge: Bridge, job: Job) -> None:
        super().__init__(io.BytesIO(text))
        self._bridge = bridge
        self._job = job

    def persistent_load(self, position: int) -> object:
        return self._bridge.call("get", self._job, position + 1)[0]
