"""Futures of artifacts, which work with concurrent.futures, and the thread that completes them.

A signal handler may raise an exception in the main thread at any point, which could leave a future
half finished. So finishing a future takes effect with a single assignment, to its state. The
completer's thread, in which no handler runs, then wakes the waiters and runs any callbacks that
are left.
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

from ._bridge import Bridge
from ._errors import Error
from ._jobs import Handle, Job
from ._locks import Event, Lock
from ._objects import Artifact
from ._values import Packed

# After so long with no news, the completer checks every pending future. It waits longer when there
# are many, so that the checks take a small share of its time.
_IDLE_MILLISECONDS = 100
_SWEPT_PER_MILLISECOND = 10
# Starting the thread costs as much as a cache hit, so it waits this long for another future.
_LINGER_MILLISECONDS = 10

_log = logging.getLogger("concurrent.futures")


def artifact_of(bridge: Bridge, job: Job) -> Artifact:
    """Returns the artifact of a finished request, or raises its error."""
    try:
        return Artifact(bridge, job, job.result())
    finally:
        bridge.events.deliver(bridge)


class _Waiters(list[Any]):
    """The waiters of `wait` and `as_completed`. Each gets a lock and an event that survive an
    interrupt. Replacing its own is safe, because it is added while all its futures are locked."""

    def __init__(self, engine: Handle) -> None:
        self._engine = engine

    def append(self, waiter: Any) -> None:
        waiter.lock = Lock()
        waiter.event = Event(self._engine.wait_in_slices)
        super().append(waiter)


class Future(concurrent.futures.Future[Artifact], Packed):
    """A future of an artifact. Unlike a standard future, it can be cancelled while it runs.

    It can be an input of another request, such as one of its `objects`, before it has finished.
    """

    _condition: Any
    _done_callbacks: list[Callable[["Future"], object]]

    def __init__(self, bridge: Bridge, job: Job) -> None:
        super().__init__()
        self._bridge = bridge
        self._job = job
        self._condition = Lock()
        self._waiters = _Waiters(bridge.engine)
        # Each of these tells one waiter that the future has ended. The completer calls them.
        self._notices: list[Callable[[Future], None]] = []
        self._uncalled = iter(self._done_callbacks)

    def result(self, timeout: float | None = None) -> Artifact:
        self._await(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception()

    def done(self) -> bool:
        return self._state != PENDING  # One assignment ends a future, so this needs no lock.

    def cancel(self) -> bool:
        if self._finish(CANCELLED_AND_NOTIFIED, "add_cancelled"):
            self._invoke_callbacks()
            self._job.cancel()  # The job's end wakes the completer, which tells the waiters.
        return self.cancelled()

    def _await(self, timeout: float | None) -> None:
        """Waits without the completer, so that one future's callback may wait for another."""
        if not self.done() and self._job.wait(timeout):
            self._fetch_result()
        if not self.done():
            raise TimeoutError

    def _fetch_result(self, failures: type[Exception] = Error) -> None:
        """Finishes the future from its job, which is done. Several threads may do so at once.

        An exception of the class `failures` becomes the future's. Any other reaches the caller.
        """
        try:
            artifact = artifact_of(self._bridge, self._job)
        except failures as error:
            self._finish(FINISHED, "add_exception", error=error.with_traceback(None))
        else:
            self._finish(FINISHED, "add_result", artifact)

    def _finish(
        self,
        state: str,
        notice: str,
        artifact: Artifact | None = None,
        error: Exception | None = None,
    ) -> bool:
        """Sets the outcome and returns True, unless the future has already ended.

        `notice` names the method with which each waiter is to be told.
        """
        with self._condition:
            if self._state != PENDING:
                return False
            self._result = artifact
            self._exception = error
            self._notices = [getattr(waiter, notice) for waiter in self._waiters]
            self._state = state
            return True

    def _invoke_callbacks(self, logged: type[BaseException] = Exception) -> None:
        """Calls each callback once. `map` takes a callback and calls it without running any Python
        in between, so an interrupt cannot lose one. An exception of the class `logged` is logged,
        and any other, such as KeyboardInterrupt in the main thread, reaches the caller."""
        calls = map(operator.call, self._uncalled, itertools.repeat(self))
        while operator.length_hint(self._uncalled):
            try:
                next(calls, None)
            except logged:
                _log.exception("exception calling callback for %r", self)

    def _follow_up(self) -> bool:
        """If the future has ended, tells its waiters, runs its callbacks and returns True."""
        if not self.done() and self._job.is_done():
            self._fetch_result(Exception)
        if not self.done():
            return False
        if not self._job.is_done():
            self._job.cancel()
        while self._notices:
            self._notices.pop()(self)
        self._invoke_callbacks(BaseException)
        return True


class Completer:
    """Keeps an engine's futures alive and completes them, with a thread while any is pending."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._pending: dict[int, Future] = {}
        self._serving = threading.Lock()  # The thread holds this. The main thread never does.

    def watch(self, job: Job) -> Future:
        """Returns a future for a job that has been started."""
        future = Future(self._bridge, job)
        self._pending[job.address] = future
        self._wake()
        if job.is_done():
            # The thread may have seen the job before it had a future. The future is new, so it has
            # no waiters or callbacks to tell.
            future._fetch_result()
            self._pending.pop(job.address, None)
        return future

    def _wake(self) -> None:
        """Starts the thread if it is needed. An interrupted Thread.start can leave its thread
        stuck, so a low-level thread, which no signal handler interrupts, makes that call."""
        if self._pending and not self._serving.locked():
            reply: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
            _thread.start_new_thread(self._start, (reply,))
            failure = reply.get()
            if failure:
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
        """Runs the thread, which starts with `_serving` held. A future may be added just before the
        thread releases that lock, so the thread checks again afterwards."""
        while True:
            try:
                self._complete_until_idle()
            finally:
                self._serving.release()
            if not (self._pending and self._serving.acquire(blocking=False)):
                return

    def _complete_until_idle(self) -> None:
        engine = self._bridge.engine
        poll = select.poll()
        poll.register(engine, select.POLLIN)
        self._sweep()
        while self._pending or poll.poll(_LINGER_MILLISECONDS) and self._pending:
            if not poll.poll(_IDLE_MILLISECONDS + len(self._pending) // _SWEPT_PER_MILLISECOND):
                self._sweep()
            while address := engine.next_finished():
                self._complete(address)

    def _sweep(self) -> None:
        """Checks every future, to find finished jobs that the engine will not report again. It may
        have reported one before this process was forked, or just before an interrupt."""
        for address in list(self._pending):
            self._complete(address)

    def _complete(self, address: int) -> None:
        """The address may be of a job with no future, or may have been reused by a newer job."""
        future = self._pending.get(address)
        if future and future._follow_up():
            self._pending.pop(address, None)

    def _resume_in_child(self) -> None:
        self._serving = threading.Lock()
        self._wake()


# These are by the id of their bridge. A bridge that kept its completer would be in a cycle.
_completers: weakref.WeakValueDictionary[int, Completer] = weakref.WeakValueDictionary()


def completer_of(bridge: Bridge) -> Completer:
    """Returns an engine's completer, which lives while its Engine or its thread does."""
    return _completers.get(id(bridge)) or _completers.setdefault(id(bridge), Completer(bridge))


def _resume_all() -> None:
    for completer in _completers.values():
        completer._resume_in_child()


os.register_at_fork(after_in_child=_resume_all)
