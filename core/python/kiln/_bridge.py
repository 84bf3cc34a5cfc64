"""Calls the verbs of lua/kiln/front/python/bridge.lua, and makes proxies for Lua's objects.

Lua replies with a handle in place of each object. A handle is a dictionary with the key _KIND, and
lua/kiln/front/python/descriptors.lua describes it.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ClassVar

from . import _calls
from ._callables import Callables
from ._errors import Error
from ._events import Events
from ._jobs import Handle, Job
from ._progress import Bar
from ._values import Data, Launch, Message, Packed, restore

_KIND = "\0kind"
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


class Bridge:
    """An engine that has loaded the Lua side of the package."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self.engine = Handle()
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
        return self.perform(verb, Message(*arguments))[0]

    def call_script(self, verb: str, *arguments: object) -> Any:
        """Like `call`, for a verb that passes the arguments to the user's own Lua."""
        return self.perform(verb, Data(*arguments))[0]

    def send(self, verb: str, message: Message) -> Any:
        """Like `call`, for arguments that are already packed."""
        return self.perform(verb, message)[0]

    def perform(self, verb: str, message: Message, is_bytes: bool = False) -> tuple[Any, Job]:
        """Like `send`, but it returns the job too. If it `is_bytes`, a text is not decoded."""
        self.callables.adopt(self, message)
        try:
            job = self.finish(verb, message)
            return self.reply_of(job, is_bytes), job
        finally:
            self.events.deliver(self)

    def start(self, verb: str, message: Message) -> Job:
        """Calls a verb, and returns its job as soon as it waits. Any Python function that it calls
        must be served with `callables.serve`."""
        job = Job(self.engine)
        job.kept = message.views
        return job.call(self.verbs(), verb, message)

    def finish(
        self, verb: str, message: Message, views: Sequence[object] = (), serves: bool = True
    ) -> Job:
        """Calls a verb, and returns its job once it has ended."""
        job = Job(self.engine)
        job.kept = views or message.views
        job.is_script = verb == "run"
        job.may_rejoin = isinstance(message, Launch)
        return job.finish(
            self._serve if serves else Job.wait, Job.call, self.verbs(), verb, message
        )

    def reply_of(self, job: Job, is_bytes: bool = False) -> Any:
        """Returns the result of a verb whose job has ended, or raises its error."""
        try:
            return job.result(functools.partial(self._revive, job), is_bytes)
        except Error as error:
            cause = self.callables.cause_of(error, job)
            if cause is None:
                raise
        finally:
            job.raised = ()
        raise cause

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

    def verbs(self) -> Job:
        """Returns the job of the table whose verbs this thread or task calls."""
        return _scopes.get().get(self, self._module)

    def _serve(self, call: Job) -> None:
        self.callables.serve(self, call)

    def _revive(self, call: Job, table: dict[Any, Any]) -> object:
        """Returns a proxy for a handle, and the original container for a table with a form.

        A proxy's job also keeps the views of the call's arrays, since the object may refer to them.
        """
        kind = table.get(_KIND)
        if kind is None:
            return restore(table)
        descriptor: Any = table.get("descriptor")
        if kind == "float":
            return float(descriptor)
        if kind == "complex":
            return complex(*descriptor)
        if kind == "callable":
            return self.callables[descriptor]
        if kind not in Proxy._classes:
            from . import _tuning  # noqa: F401 (only its proxies are registered this late)
        index = table.get("index")
        job = call if index is None else self.finish("take", Message(call, index), call.kept)
        return Proxy._classes[kind](self, job, descriptor)
