"""Engines and jobs as C has them. Each ends when it is collected, so none is used after its end."""

import time
import weakref
from collections.abc import Callable
from typing import NoReturn

from . import _c, _errors, _values

# A wait returns to Python this often, so that signal handlers can run.
_SLICE_SECONDS = 0.05
_PACKAGES = "libluajit-5.1-2 libuv1 liblmdb0 lua-dkjson lua-argparse lua-penlight"


def _when_collected(subject: object, action: Callable[..., None], *arguments: object) -> None:
    """But not at exit, when a daemon thread or a later handler may still be running a kernel."""
    weakref.finalize(subject, action, *arguments).atexit = False  # type: ignore[misc]


def _release(engine: "Handle", job: int) -> None:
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
        return Job(self, _c.run(self.address, script.encode(), message.values, len(arguments)))


class Job(_values.Ready):
    """Stands in Lua for its future."""

    def __init__(self, engine: Handle, address: int | None, kept: object = None) -> None:
        if not address:
            raise MemoryError("there was no memory or thread for a job")
        self.engine, self.address, self.kept = engine, address, kept
        self._packed = _values.pack(_values.JOB, 0, 0, 0, address)
        # Unlike __del__, this holds the engine open even if both are in one cycle.
        _when_collected(self, _release, engine, address)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what kiln has built cannot be copied or pickled: make its request again")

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

    def cancel(self) -> None:
        self.engine.run("(...):cancel()", self)

    def finish(self) -> None:
        """Waits. If that is interrupted, it has stopped using its arguments before this raises."""
        try:
            self.wait()
        except BaseException:
            self.cancel()
            _c.wait(self.address, _c.FOREVER, None)
            raise

    def result(self) -> object:
        return _values.read(_c.checked(_c.result, self.address))
