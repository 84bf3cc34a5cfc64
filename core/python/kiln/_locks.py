"""A lock and an event that an exception from a signal handler cannot leave held.

Such an exception may come between any two bytecodes of the main thread. concurrent.futures takes a
future's lock with no `finally`, and threading's Condition and Event take theirs in Python code.
"""

import contextlib
import inspect
import queue
import sys
import threading
import time
from types import FrameType

_PAUSE_SECONDS = 0.00005


class _Hold:
    def __init__(self, frame: FrameType) -> None:
        self.thread, self.frame = threading.get_ident(), frame

    def has_lapsed(self) -> bool:
        """Whether its function has ended, or its thread was lost in a fork."""
        frame, flags = sys._current_frames().get(self.thread), 0
        while frame and frame is not self.frame:
            flags = frame.f_code.co_flags
            frame = frame.f_back
        # A generator that yields during the walk forgets its caller, which leaves the rest unseen.
        return not frame and not flags & inspect.CO_GENERATOR


class Lock:
    """Is reentrant, and is held no longer than the function whose `with` took it runs."""

    def __init__(self) -> None:
        self._holds: list[_Hold] = []  # The first has the lock, and other threads' wait their turn.

    def __enter__(self) -> None:
        self._take(_Hold(sys._getframe(1)))

    def __exit__(self, *failure: object) -> None:
        self.release()

    def acquire(self) -> None:
        """For the `__enter__` of a manager that takes several."""
        self._take(_Hold(sys._getframe(2)))

    def release(self) -> None:
        thread = threading.get_ident()
        own = [hold for hold in self._holds.copy() if hold.thread == thread]
        self._holds.remove(own[-1])

    def _take(self, hold: _Hold) -> None:
        self._holds.append(hold)
        while (first := self._holds[0]) is not hold:
            if first.has_lapsed():
                with contextlib.suppress(ValueError):
                    self._holds.remove(first)
            elif first.thread == hold.thread:
                return
            else:
                time.sleep(_PAUSE_SECONDS)


class Event:
    """Wakes one thread, once for each time that it is set."""

    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._wakes.put(None)

    def clear(self) -> None:
        """A wait has taken its wake already."""

    def wait(self, seconds: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=None if seconds is None else max(seconds, 0))
