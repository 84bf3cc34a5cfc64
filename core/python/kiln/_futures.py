"""Futures of artifacts, and the thread that completes them.

A signal handler may raise in the main thread at any point. So there a future only changes state, in
one store, and all that must follow is seen to by the reaper, in whose thread no handler runs.
"""

import _thread
import concurrent.futures
import itertools
import logging
import operator
import os
import queue
import select
import threading
import weakref
from collections.abc import Callable
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any

from . import _c
from ._bridge import Bridge
from ._errors import Error
from ._jobs import Job
from ._locks import Event, Lock
from ._objects import Artifact
from ._values import Ready

_IDLE_MILLISECONDS = 100
_SWEPT_PER_MILLISECOND = (
    10  # Sweeping many futures is put off, to keep it a small share of the time.
)

_log = logging.getLogger("concurrent.futures")


def artifact_of(bridge: Bridge, job: Job) -> Artifact:
    try:
        return Artifact(bridge, job, job.result())
    finally:
        bridge.report_warnings()


class _Waiters(list[Any]):
    """Those of `wait` and `as_completed`, which add one while all its futures are locked."""

    def append(self, waiter: Any) -> None:
        waiter.lock, waiter.event = Lock(), Event()
        super().append(waiter)


class Future(concurrent.futures.Future[Artifact], Ready):
    """Can be cancelled until it is done. A request may hold it in place of its artifact."""

    _condition: Any
    _done_callbacks: list[Callable[["Future"], object]]

    def __init__(self, bridge: Bridge, job: Job) -> None:
        super().__init__()
        self._bridge, self._job, self._packed = bridge, job, job._packed
        self._condition, self._waiters = Lock(), _Waiters()
        self._notices: list[Callable[[Future], None]] = []  # for those who waited when it ended
        self._uncalled = iter(self._done_callbacks)

    def result(self, timeout: float | None = None) -> Artifact:
        self._await(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception()

    def cancel(self) -> bool:
        if self._conclude(CANCELLED_AND_NOTIFIED, "add_cancelled"):
            self._invoke_callbacks()
            self._job.cancel()  # Its end wakes the reaper, which tells those who wait.
        return self.cancelled()

    def _await(self, timeout: float | None) -> None:
        """Needs no reaper, so one future's callback may wait for another."""
        if not self.done() and self._job.wait(timeout):
            self._settle()
        if not self.done():
            raise TimeoutError

    def _settle(self, failures: type[Exception] = Error) -> None:
        """Any number of threads may try, once the job is done."""
        try:
            artifact = artifact_of(self._bridge, self._job)
        except failures as error:
            self._conclude(FINISHED, "add_exception", error=error.with_traceback(None))
        else:
            self._conclude(FINISHED, "add_result", artifact)

    def _conclude(
        self,
        state: str,
        notice: str,
        artifact: Artifact | None = None,
        error: Exception | None = None,
    ) -> bool:
        """Whether it was pending."""
        with self._condition:
            if self._state != PENDING:
                return False
            self._result, self._exception = artifact, error
            self._notices = [getattr(waiter, notice) for waiter in self._waiters]
            self._state = state
            return True

    def _invoke_callbacks(self, logged: type[BaseException] = Exception) -> None:
        """C code takes each one and calls it, so that none is lost in between."""
        calls = map(operator.call, self._uncalled, itertools.repeat(self))
        while operator.length_hint(self._uncalled):
            try:
                next(calls, None)
            except logged:
                _log.exception("exception calling callback for %r", self)

    def _follow_up(self) -> bool:
        """For the reaper: does what is left to do, if it has ended. Returns whether it has."""
        if not self.done() and self._job.is_done():
            self._settle(Exception)
        if not self.done():
            return False
        if not self._job.is_done():
            self._job.cancel()
        while self._notices:
            self._notices.pop()(self)
        self._invoke_callbacks(BaseException)
        return True


class Reaper:
    """Has a thread only while futures are pending, and keeps those alive."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._pending: dict[int, Future] = {}
        self._serving = threading.Lock()  # The main thread never takes it.
        _reapers.add(self)

    def watch(self, job: Job) -> Future:
        future = self._pending[job.address] = Future(self._bridge, job)
        self._wake()
        if job.is_done():  # The thread may have passed it over. Nothing waits for it yet.
            future._settle()
            self._pending.pop(job.address, None)
        return future

    def _wake(self) -> None:
        """An interrupted Thread.start can leave its thread stuck, so a bare thread calls that."""
        if self._pending and not self._serving.locked():
            reply: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
            _thread.start_new_thread(self._start, (reply,))
            if failure := reply.get():
                raise failure

    def _start(self, reply: "queue.SimpleQueue[Exception | None]") -> None:
        try:
            if self._serving.acquire(blocking=False):
                threading.Thread(target=self._serve, name="kiln futures", daemon=True).start()
        except (RuntimeError, MemoryError) as failure:
            self._serving.release()
            reply.put(failure)
        else:
            reply.put(None)

    def _serve(self) -> None:
        """Begins with the lock. A future may come between its last look and its letting go."""
        while True:
            try:
                self._reap_until_idle()
            finally:
                self._serving.release()
            if not (self._pending and self._serving.acquire(blocking=False)):
                return

    def _reap_until_idle(self) -> None:
        engine, poll = self._bridge.engine.address, select.poll()
        poll.register(_c.descriptor(engine), select.POLLIN)
        self._sweep()
        while self._pending:
            if not poll.poll(_IDLE_MILLISECONDS + len(self._pending) // _SWEPT_PER_MILLISECOND):
                self._sweep()
            while address := _c.next_job(engine):
                self._reap(address)

    def _sweep(self) -> None:
        """Finds what no job will announce: the parent of a fork heard, or a call was interrupted."""
        for address in list(self._pending):
            self._reap(address)

    def _reap(self, address: int) -> None:
        """The address may be of some call, which has since left it to a new job."""
        future = self._pending.get(address)
        if future and future._follow_up():
            self._pending.pop(address, None)

    def _resume_in_child(self) -> None:
        self._serving = threading.Lock()
        self._wake()


_reapers: weakref.WeakSet[Reaper] = weakref.WeakSet()


def _resume_all() -> None:
    for reaper in _reapers:
        reaper._resume_in_child()


os.register_at_fork(after_in_child=_resume_all)
