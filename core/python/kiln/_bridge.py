"""Calls into an engine's Lua: the other end of kiln.python.bridge."""

import ctypes
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from . import _c
from ._jobs import Handle, Job
from ._values import Message, Ready

_MARK = "\0kind"
_SPENT_MAX = 64
_START = "return require 'kiln.front.python.bridge'(...)"

_log = logging.getLogger("kiln")


class Proxy(Ready):
    """Stands for a Lua value, which its job keeps alive. Each subclass serves one kind."""

    _classes: ClassVar[dict[str, Callable[["Bridge", Job, Any], object]]] = {}

    def __init_subclass__(cls, kind: str) -> None:
        Proxy._classes[kind] = cls

    def __init__(self, bridge: "Bridge", job: Job, outline: Any) -> None:
        self._bridge, self._job, self._packed = bridge, job, job._packed


class Bridge:
    def __init__(self, settings: Mapping[str, object]) -> None:
        self.engine = Handle()
        self._spent: list[Job] = []
        self._module = self.engine.run(_START, sys.executable or "python3", settings)
        self._module.wait()
        exports: Any = self._module.result()
        self._has_warnings = ctypes.c_bool.from_address(exports["has_warnings"])

    def call(self, verb: str, *arguments: object) -> Any:
        return self.send(verb, Message(*arguments))

    def send(self, verb: str, message: Message) -> Any:
        try:
            job = self._finish(verb, message)
            answer = job.result()
        finally:
            self.report_warnings()
        if isinstance(answer, dict):
            return self._revive(answer["value"], job)
        self._retire(job)
        return answer

    def report_warnings(self) -> None:
        """They wait in Lua. A callback would need the GIL during the engine's turn, while a fork
        holds the one and waits for the other."""
        if self._has_warnings:
            messages: Any = self._finish("take_warnings", Message()).result()
            for message in messages:
                _log.warning("%s", message)

    def _finish(self, verb: str, message: Message, loans: object = None) -> Job:
        job, module = Job(self.engine, loans or message.loans), self._module.address
        return job.finish(_c.call, module, verb.encode(), message.values, message.count)

    def _retire(self, job: Job) -> None:
        """A release wakes the engine's thread, so calls that hold nothing are released together."""
        job.kept = None
        self._spent.append(job)
        if len(self._spent) >= _SPENT_MAX:
            self._spent.clear()

    def _revive(self, value: object, call: Job) -> object:
        """Each object gets a job of its own, which also keeps the memory lent to the call."""
        if isinstance(value, list):
            return [self._revive(item, call) for item in value]
        if not isinstance(value, dict):
            return value
        if _MARK not in value:
            return {key: self._revive(item, call) for key, item in value.items()}
        job = self._finish("take", Message(call, value["index"]), call.kept)
        return Proxy._classes[value[_MARK]](self, job, value.get("descriptor"))
