"""Implements kiln.on, and logs the engine's warnings.

lua/kiln/front/python/events.lua queues each event. A thread that waits for the engine, or that
returns from it, takes the queue and calls the listeners.
"""

import ctypes
import itertools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from . import _errors
from ._locks import Lock
from ._progress import screen

if TYPE_CHECKING:
    from ._bridge import Bridge

# Lua leaves out a field that has no value, and Python gives it as None.
_OPTIONAL_FIELDS = {
    "miss": ["name"],
    "verbose": ["name"],
    "failure": ["name"],
    "memo": ["key", "reason", "guard"],
}

_log = logging.getLogger("kiln")


def _log_warning(warning: SimpleNamespace) -> None:
    _log.warning("%s", warning.message)


def details_of(event: str, given: Any) -> Any:
    """Returns what a listener is given: an artifact, or an object with the event's fields."""
    if not isinstance(given, dict):
        return given
    details = SimpleNamespace(**dict.fromkeys(_OPTIONAL_FIELDS.get(event, [])) | given)
    if event == "failure":
        details.error = _errors.of_kind(*details.error)
    if event == "memo" and details.guard is not None:
        details.guard = dict(details.guard)
    return details


class Events:
    """An engine's listeners. It keeps no reference to their bridge, which would be a cycle."""

    def __init__(self, flag_address: int) -> None:
        self._are_queued = ctypes.c_bool.from_address(flag_address)
        self._lock = Lock()
        self._numbers = itertools.count(1)
        # bridge.lua has made listener 0, so as not to miss a warning about the settings.
        self._listeners: dict[int, tuple[str, Callable[[Any], object]]] = {
            0: ("warning", _log_warning)
        }

    def add(self, bridge: "Bridge", event: str, function: Callable[[Any], object]) -> int:
        """Adds a listener, and returns its number."""
        number = next(self._numbers)
        self._listeners[number] = event, function
        try:
            bridge.call("listen", number, event)
        except _errors.Error:
            del self._listeners[number]
            raise
        return number

    def remove(self, bridge: "Bridge", number: int) -> None:
        if self._listeners.pop(number, None):
            bridge.call("unlisten", number)

    def deliver(self, bridge: "Bridge") -> None:
        """Calls the listeners of the queued events. If another thread is doing so, this waits for
        it, so that a call never returns before its own events have been heard."""
        if not (self._are_queued or self._lock.is_wanted()):
            return
        with self._lock:
            # When a listener calls kiln, the outer delivery takes the new events in their turn.
            while self._are_queued and not self._lock.is_nested():
                for queued in bridge.call("take_events"):
                    self._tell(queued["listener"], queued["details"])

    def _tell(self, number: int, given: object) -> None:
        """A listener's exception is logged, and does not fail the build that it was told of."""
        event, function = self._listeners.get(number, ("", None))
        if not function:
            return
        screen.show("")  # The listener may print.
        try:
            function(details_of(event, given))
        except Exception:  # noqa: BLE001 (it is logged)
            _log.exception("a %s listener failed", event)


class Listener:
    """What kiln.on returns. Calling it removes the listener, and so does leaving it in a `with`."""

    def __init__(self, bridge: "Bridge", event: str, function: Callable[[Any], object]) -> None:
        if not callable(function):
            raise TypeError(f"kiln.on needs a function to call, not {type(function).__name__}")
        self._bridge = bridge
        self._number = bridge.events.add(bridge, event, function)

    def __call__(self) -> None:
        self._bridge.events.deliver(self._bridge)
        self._bridge.events.remove(self._bridge, self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self()
