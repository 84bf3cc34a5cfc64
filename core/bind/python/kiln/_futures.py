"""Futures of artifacts, and the thread that completes them."""

import concurrent.futures
import contextlib
import os
import select
import threading
import weakref
from typing import Any

from . import _c
from ._bridge import Bridge
from ._errors import Error
from ._jobs import Job
from ._objects import Artifact
from ._values import Ready

_IDLE_MILLISECONDS = 100


def artifact_of(bridge: Bridge, job: Job) -> Artifact:
    try:
        return Artifact(bridge, job, job.result())
    finally:
        bridge.report_warnings()


class Future(concurrent.futures.Future[Artifact], Ready):
    """Can be cancelled until it is done. A request may hold it in place of its artifact."""

    def __init__(self, bridge: Bridge, job: Job) -> None:
        super().__init__()
        self._bridge, self._job, self._packed = bridge, job, job._packed

    def result(self, timeout: float | None = None) -> Artifact:
        self._await(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception(0)

    def _await(self, timeout: float | None) -> None:
        """Needs no reaper, so one future's callback may wait for another."""
        if not self.done() and self._job.wait(timeout):
            self._settle()

    def _settle(self) -> None:
        """Any number of threads may try."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                self.set_result(artifact_of(self._bridge, self._job))
            except Error as error:
                self.set_exception(error.with_traceback(None))


class Reaper:
    """Has a thread only while futures are pending, and keeps those alive."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._pending: dict[int, Future] = {}
        self._lock = threading.Lock()
        self._is_running = False
        _reapers.add(self)

    def watch(self, job: Job) -> Future:
        future = Future(self._bridge, job)
        future.add_done_callback(self._forget)
        with self._lock:
            self._pending[job.address] = future
            self._wake()
        if job.is_done():  # The thread may have passed it over.
            future._settle()
        return future

    def _forget(self, future: Any) -> None:
        self._pending.pop(future._job.address, None)
        if future.cancelled():
            future._job.cancel()
            future.set_running_or_notify_cancel()

    def _wake(self) -> None:
        """Needs the lock, or the thread could end before it is noted as running."""
        if self._pending and not self._is_running:
            threading.Thread(target=self._serve, name="kiln futures", daemon=True).start()
            self._is_running = True

    def _has_work(self) -> bool:
        with self._lock:
            self._is_running = bool(self._pending)
            return self._is_running

    def _serve(self) -> None:
        engine, poll = self._bridge.engine.address, select.poll()
        poll.register(_c.descriptor(engine), select.POLLIN)
        for address in list(self._pending):  # Before a fork, the parent may have heard of them.
            self._reap(address)
        while self._has_work():
            poll.poll(_IDLE_MILLISECONDS)
            while address := _c.next_job(engine):
                self._reap(address)

    def _reap(self, address: int) -> None:
        """The address may be of some call, which has since left it to a new job."""
        future = self._pending.get(address)
        if future and future._job.is_done():
            future._settle()

    def _resume_in_child(self) -> None:
        """Locks may be held by threads that are gone."""
        self._lock, self._is_running = threading.Lock(), False
        for future in self._pending.values():
            future._condition = threading.Condition()
        with self._lock:
            self._wake()


_reapers: weakref.WeakSet[Reaper] = weakref.WeakSet()


def _resume_all() -> None:
    for reaper in _reapers:
        reaper._resume_in_child()


os.register_at_fork(after_in_child=_resume_all)
