"""What a search strategy that is written in Python is given.

Each operation is carried out by a PythonSearch in lua/kiln/front/python/tuning.lua.
"""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
        self._families: list[dict[str, Any]] = []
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
        if isinstance(candidates, Mapping):
            raise TypeError("measure takes a list of candidates, and not one alone")
        seconds = self._perform("measure", [self._name_of(each) for each in candidates])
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

    def _perform(self, operation: str, *arguments: object) -> Any:
        result = self._state.perform(operation, *arguments)
        if result is False:
            raise _SearchOver
        return result

    def _receive(self, operation: str, *arguments: object) -> list[Candidate]:
        """Performs an operation that gives candidates. Each is always the same dictionary."""
        given = self._perform(operation, *arguments)
        for family in given["new_families"]:
            self._families.append(family | {"parameters": dict(family["parameters"])})
        for name, number, index in zip(
            given["names"], given["families"], given["indexes"], strict=True
        ):
            if name not in self._by_name:
                self._by_name[name] = _candidate(name, self._families[number], index)
        return [self._by_name[name] for name in given["names"]]


def _candidate(name: str, family: dict[str, Any], index: int) -> Candidate:
    axes = family["axes"]
    point = point_at([len(axis["values"]) for axis in axes], index)
    varying = {axis["name"]: axis["values"][at] for axis, at in zip(axes, point, strict=True)}
    parameters = family["parameters"] | varying
    return {"name": name, "parameters": parameters, "entrant": family, "point": point}


def point_at(lengths: Sequence[int], index: int) -> tuple[int, ...]:
    """Returns the position on each axis of a point that lua/kiln/tune/parameters.lua has numbered."""
    point = []
    rest = index - 1
    for length in reversed(lengths):
        rest, position = divmod(rest, length)
        point.append(position)
    return tuple(reversed(point))


def run(strategy: Callable[[Search], object], state: Object, is_large: bool, seed: float) -> None:
    """Runs a strategy until it returns or Lua ends it."""
    try:
        strategy(Search(state, is_large, seed))
    except _SearchOver:
        return
