"""Calls the verbs of lua/kiln/front/python/bridge.lua, and makes proxies for Lua's objects.

Lua replies with a handle in place of each object. A handle is a dictionary with the key _KIND, and
lua/kiln/front/python/descriptors.lua describes it.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ClassVar

from . import _c, _calls
from ._callables import Callables
from ._events import Events
from ._jobs import Handle, Job
from ._progress import Bar
from ._values import Data, Launch, Message, Packed, restore

_KIND = "\0kind"
_FINISHED_MAX = 64
_START = "return require 'kiln.front.python.bridge'(...)"

# This has the scope of each engine that the running thread or asyncio task has given one.
_scopes: ContextVar[Mapping["Bridge", Job]] = ContextVar("scopes", default=MappingProxyType({}))


class Proxy(Packed):
    """Stands for a Lua object, which its job keeps alive. Each kind of handle has a subclass."""

    _classes: ClassVar[dict[str, Callable[["Bridge", Job, Any], object]]] = {}

    def __init_subclass__(cls, kind: str) -> None:
        Proxy._classes[kind] = cls

    def __init__(self, bridge: "Bridge", job: Job, descriptor: Any) -> None:
        self._bridge = bridge
        self._job = job
        self._packed = job._packed


class Bridge:
    """An engine that has loaded the Lua side of the package."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self.engine = Handle()
        self._finished: list[Job] = []
        self._module = self.engine.run(
            _START, sys.executable or "python3", settings, _calls.CATCHER
        )
        self._module.wait()
        exports: Any = self._module.result()
        self.callables = Callables(self, exports["has_dropped"])
        self.events = Events(exports["has_events"])
        self._bar_address: int = exports["bar"]
        self.engine.attendant = weakref.WeakMethod(self._attend)

    def call(self, verb: str, *arguments: object) -> Any:
        """Calls a verb, waits for it, and returns its result."""
        return self.send(verb, Message(*arguments))

    def call_script(self, verb: str, *arguments: object) -> Any:
        """Like `call`, for a verb that passes the arguments to the user's own Lua."""
        return self.send(verb, Data(*arguments))

    def send(self, verb: str, message: Message) -> Any:
        """Like `call`, for arguments that are already packed."""
        self.callables.adopt(self, message)
        try:
            return self.reply_of(self.finish(verb, message))
        finally:
            self.events.deliver(self)

    def start(self, verb: str, message: Message) -> Job:
        """Calls a verb, and returns its job as soon as it waits. Any Python function that it calls
        must be served with `callables.serve`."""
        job = Job(self.engine, message.views)
        return job.start(_c.call, *self.call_of(verb, message))

    def finish(self, verb: str, message: Message, views: object = None, serves: bool = True) -> Job:
        """Calls a verb, and returns its job once it has ended."""
        job = Job(self.engine, views or message.views)
        job.is_script = verb == "run"
        job.may_rejoin = isinstance(message, Launch)
        serve = functools.partial(self.callables.serve, self) if serves else None
        return job.finish(_c.call, *self.call_of(verb, message), serve=serve)

    def reply_of(self, job: Job) -> Any:
        """Returns the result of a verb whose job has ended, or raises its error."""
        reply = self.callables.result_of(job)
        if not isinstance(reply, dict):
            self._release_later(job)
            return reply
        value = reply["value"]
        if isinstance(value, dict) and value.get(_KIND) == "library":
            # Lua takes this job for the library: see `libraries` in marks.lua.
            return Proxy._classes["library"](self, job, value["descriptor"])
        return self._revive(value, job)

    def is_in_scope(self) -> bool:
        """Whether this thread or task is inside a `within`."""
        return self in _scopes.get()

    @contextlib.contextmanager
    def within(self, scope: Job) -> Iterator[None]:
        """Makes this thread or task call Lua through `scope`, which is the job of a table from
        bridge.lua's `exports_in_scope`."""
        token = _scopes.set({**_scopes.get(), self: scope})
        try:
            yield
        finally:
            _scopes.reset(token)

    def _attend(self, bar: Bar) -> None:
        """Keeps the user informed during a wait."""
        self.events.deliver(self)
        bar.show(ctypes.string_at(self._bar_address).decode())

    def call_of(self, verb: str, message: Message) -> tuple[object, ...]:
        """Returns the arguments of kiln_call."""
        module = _scopes.get().get(self, self._module)
        return module.address, verb.encode(), message.values, message.count

    def _release_later(self, job: Job) -> None:
        """A release wakes the engine's thread, so jobs with no object are released in batches."""
        job.kept = None
        self._finished.append(job)
        if len(self._finished) >= _FINISHED_MAX:
            self._finished.clear()

    def _revive(self, value: object, call: Job) -> object:
        """Replaces each handle in a value by a proxy, which has a job of its own.

        That job also keeps the views of the call's arrays, since the object may refer to them.
        """
        if isinstance(value, list):
            return [self._revive(item, call) for item in value]
        if not isinstance(value, dict):
            return value
        if _KIND not in value:
            return restore({key: self._revive(item, call) for key, item in value.items()})
        if value[_KIND] == "float":
            return float(value["descriptor"])
        if value[_KIND] == "complex":
            return complex(*value["descriptor"])
        if value[_KIND] == "callable":
            return self.callables[value["descriptor"]]
        if value[_KIND] not in Proxy._classes:
            from . import _tuning  # noqa: F401 (only its proxies are registered this late)
        job = self.finish("take", Message(call, value["index"]), call.kept)
        return Proxy._classes[value[_KIND]](self, job, value.get("descriptor"))
