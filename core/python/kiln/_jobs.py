"""Engines and jobs as C has them. Each ends when it is collected, so none is used after its end."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Self

from . import _c, _errors, _values

# A wait returns to Python this often, so that signal handlers can run.
_SLICE_SECONDS = 0.05
_PACKAGES = "libluajit-5.1-2 libuv1 liblmdb0 lua-dkjson lua-argparse"


def _when_collected(subject: object, action: Callable[..., None], *arguments: object) -> None:
    """But not at exit, when a daemon thread or a later handler may still be running a kernel."""
    weakref.finalize(subject, action, *arguments).atexit = False  # type: ignore[misc]


def _release(engine: "Handle", started: list[int]) -> None:
    for job in filter(None, started):
        _c.release(job)


class Handle:
    """An open engine."""

    def __init__(self) -> None:
        try:
            self.address: int = _c.checked(_c.open_engine, None)
        except _errors.Error as error:
            error.add_note(f"On Debian and Ubuntu, kiln needs these packages: {_PACKAGES}")
            raise
        _when_collected(self, _c.close_engine, self.address)

    def run(self, script: str, *arguments: object) -> "Job":
        """Only enqueues it."""
        message = _values.Message(*arguments)
        return Job(self).start(_c.run, self.address, script.encode(), message.values, message.count)


class Job(_values.Ready):
    """Stands in Lua for its future."""

    def __init__(self, engine: Handle, kept: object = None) -> None:
        self.engine, self.kept = engine, kept
        self._started: list[int] = []
        # Unlike __del__, this holds the engine open even if both are in one cycle.
        _when_collected(self, _release, engine, self._started)

    def start(self, function: Callable[..., int], *arguments: object) -> Self:
        """Ctrl-C raises as soon as a call returns, so C code stores what this one gives."""
        self._started.extend(itertools.starmap(function, [arguments]))
        self._adopt()
        return self

    def _adopt(self) -> None:
        self.address = self._started[0]
        if not self.address:
            raise MemoryError("there was no memory or thread for a job")
        self._packed = _values.pack(_values.JOB, 0, 0, 0, self.address)

    def is_done(self) -> bool:
        return bool(_c.status(self.address, 0, None) != _c.PENDING)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it is done, within so long."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not self.is_done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            _c.wait(self.address, min(left, _SLICE_SECONDS), None)
        return True

    def cancel(self) -> bool:
        """Whether it had started."""
        if not any(self._started):
            return False
        self._adopt()
        self.engine.run("(...):cancel()", self)
        return True

    def finish(self, function: Callable[..., int], *arguments: object) -> Self:
        """Starts it and waits. If interrupted, it stops using its arguments before this raises."""
        try:
            _awaited[self] = threading.get_ident()
            self.start(function, *arguments).wait()
        except BaseException:
            if self.cancel():
                _c.wait(self.address, _c.FOREVER, None)
            raise
        finally:
            _awaited.pop(self, None)
        return self

    def result(self) -> object:
        return _values.read(_c.checked(_c.result, self.address))


_awaited: dict[Job, int] = {}  # and by which thread


def _cancel_orphans() -> None:
    """In a child. Else both sides would finish another thread's call, on memory they may share."""
    for job, thread in list(_awaited.items()):
        if thread != threading.get_ident():
            del _awaited[job]
            job.cancel()


os.register_at_fork(after_in_child=_cancel_orphans)
