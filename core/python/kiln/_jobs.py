"""Owns the kiln_engines and kiln_jobs of the C API.

Each is closed or released only when its Python object is collected, so none can be used afterwards.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Self

from . import _c, _calls, _errors, _values
from ._progress import Bar

# A wait returns to Python this often, so that signal handlers can run.
_SLICE_SECONDS = 0.05
_PACKAGES = "libluajit-5.1-2 libuv1 liblmdb0 lua-dkjson lua-argparse"


def _when_collected(subject: object, action: Callable[..., None], *arguments: object) -> None:
    """Runs an action when `subject` is collected. It does not run at exit, when a daemon thread or
    a later exit handler may still be running a kernel."""
    weakref.finalize(subject, action, *arguments).atexit = False  # type: ignore[misc]


def _release(engine: "Handle", started: list[int]) -> None:
    """Releases a job if it was started. `engine` is passed only to keep it open until then."""
    for job in filter(None, started):
        _c.release(job)


class Handle:
    """An open kiln_engine."""

    def __init__(self) -> None:
        # This gives the function that a waiting thread calls between its slices, if there is one.
        self.attendant: Callable[[], Callable[[Bar], None] | None] = lambda: None
        try:
            self.address: int = _c.checked(_c.open_engine, None)
        except _errors.Error as error:
            error.add_note(
                f"If it was built from source, kiln needs these Debian packages: {_PACKAGES}"
            )
            raise
        _when_collected(self, _c.close_engine, self.address)

    def run(self, script: str, *arguments: object) -> "Job":
        """Enqueues a Lua script, and returns its job without waiting."""
        message = _values.Message(*arguments)
        return Job(self).start(_c.run, self.address, script.encode(), message.values, message.count)

    def wait_in_slices(self, wait: Callable[[float], bool], seconds: float | None) -> bool:
        """Calls `wait` with short time limits until it returns True, or until `seconds` have
        passed. In between, the thread shows progress and calls listeners."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        bar = Bar()
        try:
            while (left := deadline - time.monotonic()) > 0:
                if attend := self.attendant():
                    attend(bar)
                if wait(min(left, _SLICE_SECONDS)):
                    return True
            return False
        finally:
            bar.show("")


class Job(_values.Packed):
    """A kiln_job. When it is passed to Lua, it arrives as the job's future."""

    def __init__(self, engine: Handle, kept: Any = None) -> None:
        self.engine = engine
        self.kept = kept  # This is the memory that the job may still use.
        self.is_script = False  # The errors of the user's own Lua stay in Lua's terms.
        self.may_rejoin = False  # A launch that has waited asks to go on in its caller's thread.
        self.raised: list[Exception] = []  # These came from Python functions that it called.
        self._started: list[int] = []  # This holds the job's address once there is one.
        # Unlike __del__, this keeps the engine open even if it and the job are in one cycle.
        _when_collected(self, _release, engine, self._started)

    def start(self, function: Callable[..., int], *arguments: object) -> Self:
        """Calls a function of kiln.h that returns a job.

        Ctrl-C may raise as soon as the call returns, which would leak the job. So the address is
        stored by `extend`, which is C code and cannot be interrupted.
        """
        self._started.extend(itertools.starmap(function, [arguments]))
        self._adopt()
        return self

    def _adopt(self) -> None:
        self.address = self._started[0]
        if not self.address:
            raise MemoryError("there was no memory or thread for a job")
        self._packed = _values.pack(_calls.JOB, 0, 0, 0, self.address)

    def is_done(self) -> bool:
        return bool(_c.status(self.address, 0, None) != _calls.PENDING)

    def wait(self, seconds: float | None = None, unless: Callable[[], bool] = bool) -> bool:
        """Waits for at most `seconds`, or without limit, and returns whether the job is done.
        The wait also ends soon after `unless` starts to return True."""

        def wait_briefly(limit: float) -> bool:
            return _c.wait(self.address, limit, None) != _calls.PENDING or unless()

        if self.is_done():
            return True
        self.engine.wait_in_slices(wait_briefly, seconds)
        return self.is_done()

    def cancel(self) -> bool:
        """Enqueues the job's cancellation. Returns False if the job was never started."""
        if not any(self._started):
            return False
        self._adopt()
        self.engine.run("(...):cancel()", self)
        return True

    def finish(
        self,
        function: Callable[..., int],
        *arguments: object,
        serve: Callable[["Job"], None] | None = None,
    ) -> Self:
        """Starts the job and waits for it, with `serve` if that is given. If the wait is
        interrupted, the job is cancelled, and it has stopped using its arguments before this method
        raises."""
        try:
            _awaited[self] = threading.get_ident()
            (serve or Job.wait)(self.start(function, *arguments))
        except BaseException:
            if self.cancel():
                _c.wait(self.address, _c.FOREVER, None)
            raise
        finally:
            _awaited.pop(self, None)
        return self

    def result(self) -> object:
        try:
            return _values.read(_c.checked(_c.result, self.address))
        except _errors.Error as error:
            if not self.is_script:
                _errors.reword(error)
            raise


# The jobs that are in `finish`, each with the thread that waits for it.
_awaited: dict[Job, int] = {}


def _cancel_orphans() -> None:
    """In the child of a fork, cancels the calls of the threads that the child does not have.

    Otherwise both processes would finish those calls, on memory that they may share.
    """
    for job, thread in list(_awaited.items()):
        if thread != threading.get_ident():
            del _awaited[job]
            job.cancel()


os.register_at_fork(after_in_child=_cancel_orphans)
