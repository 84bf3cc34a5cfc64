"""A lock and an event that still work after an exception from a signal handler.

Such an exception may come between any two bytecodes of the main thread. concurrent.futures takes a
future's lock with no `finally`, and threading's Condition and Event take theirs in Python code. So
an interrupt could leave any of the standard locks held for ever.
"""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

_PAUSE_SECONDS = 0.00005
_CO_GENERATOR = 0x20  # `inspect` has this flag too, but is slow to import.


class _Acquisition:
    """One function's attempt to take a lock, or its ownership of the lock."""

    def __init__(self, frame: FrameType) -> None:
        self.thread = threading.get_ident()
        self.frame = frame

    def is_abandoned(self) -> bool:
        """Whether the function has left its thread's stack, or a fork has lost the thread."""
        frame = sys._current_frames().get(self.thread)
        flags = 0
        while frame and frame is not self.frame:
            flags = frame.f_code.co_flags
            frame = frame.f_back
        # A generator that yields during the walk loses its link to its caller. The rest of the
        # stack is then unseen, so the function may still be running.
        return not frame and not flags & _CO_GENERATOR


class Lock:
    """A reentrant lock that is free again once the function that took it has ended."""

    def __init__(self) -> None:
        # The first of these owns the lock, and those of other threads are waiting.
        self._acquisitions: list[_Acquisition] = []

    def __enter__(self) -> None:
        self._take(_Acquisition(sys._getframe(1)))

    def __exit__(self, *failure: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Takes the lock for the caller's caller. concurrent.futures calls this from the
        `__enter__` of a context manager that locks several futures."""
        self._take(_Acquisition(sys._getframe(2)))

    def release(self) -> None:
        thread = threading.get_ident()
        own = [each for each in self._acquisitions.copy() if each.thread == thread]
        self._acquisitions.remove(own[-1])

    def is_wanted(self) -> bool:
        """Whether any thread may own the lock."""
        return bool(self._acquisitions)

    def is_nested(self) -> bool:
        """Whether the caller, which is inside a `with` of the lock, has taken it a second time."""
        return self._acquisitions[0].frame is not sys._getframe(1)

    def _take(self, acquisition: _Acquisition) -> None:
        self._acquisitions.append(acquisition)
        while (first := self._acquisitions[0]) is not acquisition:
            if first.is_abandoned():
                with contextlib.suppress(ValueError):
                    self._acquisitions.remove(first)
            elif first.thread == acquisition.thread:
                return
            else:
                time.sleep(_PAUSE_SECONDS)


class Event:
    """An event that wakes one waiting thread each time that it is set."""

    def __init__(self, wait_in_slices: Callable[[Callable[[float], bool], float | None], bool]):
        self._wait_in_slices = wait_in_slices
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._wakes.put(None)

    def clear(self) -> None:
        """Does nothing, because `wait` has already consumed what `set` put."""

    def wait(self, seconds: float | None) -> None:
        self._wait_in_slices(self._wait_briefly, seconds)

    def _wait_briefly(self, seconds: float) -> bool:
        try:
            self._wakes.get(timeout=seconds)
        except queue.Empty:
            return False
        return True
