"""What a search strategy that is written in Python is given.

Each operation is a method of a PythonSearch in lua/kiln/front/python/tuning.lua.
"""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ._errors import UsageError
from ._objects import Object

Candidate: TypeAlias = dict[str, Any]

_FIELDS = ("candidates", "is_large", "measure", "neighbours", "next", "random", "sample", "trades")


class _SearchOver(BaseException):
    """Ends a strategy. It is no Exception, so that the strategy's own handlers let it pass."""


class Search(Mapping[str, Any]):
    """A search of a tuning session's candidates. Its members are both attributes and items."""

    def __init__(self, state: Object, is_large: bool, seed: float) -> None:
        self._state = state
        self._by_name: dict[str, Candidate] = {}
        self._families: dict[int, dict[str, Any]] = {}
        self.is_large = is_large
        self.random: Callable[[], float] = random.Random(seed).random

    def __getitem__(self, field: str) -> Any:
        if field not in _FIELDS:
            raise KeyError(field)
        return getattr(self, field)

    def __iter__(self) -> Iterator[str]:
        return iter(_FIELDS)

    def __len__(self) -> int:
        return len(_FIELDS)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """All the candidates, or a random sample if there are too many to list."""
        return self._receive("candidates")

    def measure(self, candidates: Iterable[Candidate]) -> list[float]:
        """Returns each candidate's time in seconds, or infinity if it failed. Once the budget is
        spent, this does not return, and the search is over."""
        seconds = self._state.measure([self._name_of(each) for each in candidates])
        if seconds is False:
            raise _SearchOver
        return [float(each) for each in seconds]

    def next(self, count: int) -> list[Candidate]:
        """Returns the next `count` candidates in their listed order, or fewer at the end."""
        return self._receive("draw", "next", count)

    def sample(self, count: int) -> list[Candidate]:
        """Returns `count` random candidates that it has not returned before, or all that are left."""
        return self._receive("draw", "sample", count)

    def neighbours(self, candidate: Candidate, parameter: str | None = None) -> list[Candidate]:
        """Returns the candidates that are one step away, in any parameter or in the named one."""
        return self._receive("near", "neighbours", self._name_of(candidate), parameter)

    def trades(self, candidate: Candidate) -> list[Candidate]:
        """Returns the candidates that have one parameter a step up and another a step down."""
        return self._receive("near", "trades", self._name_of(candidate))

    def _name_of(self, candidate: object) -> str:
        name = candidate.get("name") if isinstance(candidate, Mapping) else None
        if not (isinstance(name, str) and name in self._by_name):
            raise UsageError("usage", f"{candidate!r} is not one of this search's candidates")
        return name

    def _receive(self, method: str, *arguments: object) -> list[Candidate]:
        return [self._candidate(each) for each in getattr(self._state, method)(*arguments)]

    def _candidate(self, described: dict[str, Any]) -> Candidate:
        """Returns the same dictionary for a candidate each time."""
        if "entrant" in described:
            self._families[described["family"]] = described["entrant"]
        candidate = {
            "name": described["name"],
            "parameters": dict(described["parameters"]),
            "entrant": self._families[described["family"]],
            "point": tuple(index - 1 for index in described["point"]),
        }
        return self._by_name.setdefault(described["name"], candidate)


def run(strategy: Callable[[Search], object], state: Object, is_large: bool, seed: float) -> None:
    """Runs a strategy until it returns or Lua ends it."""
    try:
        strategy(Search(state, is_large, seed))
    except _SearchOver:
        return
