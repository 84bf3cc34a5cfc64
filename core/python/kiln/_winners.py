"""kiln.winners, which lists and changes the stored winners of autotuning."""

import builtins
from collections.abc import Callable
from typing import Any

from ._bridge import Bridge
from ._errors import require


class Winners:
    """The stored winners. In each method, `which` is a session's name or the start of a key."""

    def __init__(self, find_bridge: Callable[[], Bridge]) -> None:
        self._find_bridge = find_bridge

    def list(self, which: str | None = None) -> builtins.list[dict[str, Any]]:
        """Returns the winners, or all of them, as dictionaries."""
        absent = {"seconds": None, "pinned": False}
        found = self._call("list", _optional(which))
        return [absent | each | {"parameters": dict(each.get("parameters", ()))} for each in found]

    def export(self, which: str | None = None) -> str:
        """Returns the winners, or all of them, as JSON for `import_` on another machine."""
        return str(self._call("export", _optional(which)))

    def import_(self, json: str) -> int:
        """Stores the winners that `export` returned, and returns how many there are."""
        return int(self._call("import", _text(json)))

    def pin(self, which: str, candidate: str | None = None) -> int:
        """Makes sessions take the winner, or the candidate with that name, with no trial. Returns
        how many winners have changed, as `unpin` and `forget` do."""
        return int(self._call("pin", _text(which), _optional(candidate)))

    def unpin(self, which: str) -> int:
        """Undoes `pin`."""
        return int(self._call("unpin", _text(which)))

    def forget(self, which: str) -> int:
        """Deletes winners, but keeps the timings."""
        return int(self._call("forget", _text(which)))

    def clear(self) -> None:
        """Deletes all winners and all timings."""
        self._call("clear")

    def _call(self, name: str, *arguments: object) -> Any:
        return self._find_bridge().call("tuning", "winners", name, *arguments)


def _text(value: str) -> str:
    require(value, str, "an argument of kiln.winners must be a string")
    return value


def _optional(value: str | None) -> str | None:
    return None if value is None else _text(value)
