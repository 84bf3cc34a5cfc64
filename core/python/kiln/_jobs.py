"""Waits for the jobs of the C API, in a way that lets signal handlers and listeners run.

core/python/native/jobs.h owns the kiln_engines and kiln_jobs themselves.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from . import _calls, _errors
from ._progress import Bar
from ._values import Message, Packed

TREE = Path(__file__).with_name("tree")  # This is a whole installation of kiln.
VERSION = _calls.link(bytes(TREE / "lib" / "libkiln.so.0"), _errors.of_kind)

# A wait returns to Python this often, so that signal handlers can run.
_SLICE_SECONDS = 0.05
_PACKAGES = "libluajit-5.1-2 libuv1 liblmdb0 lua-dkjson lua-argparse"


class Handle(_calls.Engine):
    """An open kiln_engine."""

    def __new__(cls) -> Self:
        try:
            return super().__new__(cls)
        except _errors.Error as error:
            error.add_note(
                f"If it was built from source, kiln needs these Debian packages: {_PACKAGES}"
            )
            raise

    def __init__(self) -> None:
        # This gives the function that a waiting thread calls between its slices, if there is one.
        self.attendant: Callable[[], Callable[[Bar], None] | None] = lambda: None

    def run(self, script: str, *arguments: object) -> "Job":
        """Enqueues a Lua script, and returns its job without waiting."""
        return Job(self).run(script, Message(*arguments))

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


class Job(_calls.Job):
    """A kiln_job. Every call makes one, so its fields have defaults and it has no `__init__`."""

    engine: Handle
    kept: Sequence[object] = ()  # These are the memory and the inputs that the job may still use.
    is_script = False  # The errors of the user's own Lua stay in Lua's terms.
    may_rejoin = False  # A launch that has waited asks to go on in its caller's thread.
    raised: Sequence[Exception] = ()  # These came from Python functions that it called.

    __reduce__ = Packed.__reduce__

    def wait(self, seconds: float | None = None, unless: Callable[[], bool] = bool) -> bool:
        """Waits for at most `seconds`, or without limit, and returns whether the job is done.
        The wait also ends soon after `unless` starts to return True."""
        if self.is_done():
            return True
        self.engine.wait_in_slices(lambda limit: self.block(limit) or unless(), seconds)
        return self.is_done()

    def cancel(self) -> bool:
        """Enqueues the job's cancellation. Returns False if the job was never started."""
        if self.address:
            self.engine.run("(...):cancel()", self)
        return bool(self.address)

    def finish(
        self, serve: Callable[["Job"], object], start: Callable[..., object], *arguments: object
    ) -> Self:
        """Starts the job with `start`, which is one of its methods, and waits for it with `serve`.
        If the wait is interrupted, the job is cancelled, and it has stopped using its arguments
        before this method raises."""
        try:
            _awaited[self] = threading.get_ident()
            start(self, *arguments)
            if not self.is_done():
                serve(self)
        except BaseException:
            if self.cancel():
                self.block(None)
            raise
        finally:
            _awaited.pop(self, None)
        return self

    def result(
        self, revive: Callable[[dict[Any, Any]], object] | None = None, is_bytes: bool = False
    ) -> Any:
        """Returns the result, or raises the error. The parameters are as for `read`."""
        try:
            return self.read(revive, is_bytes)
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
