"""Autotuning: kiln.tune, its results, and the kernels that kernel.tune returns.

Lua does the tuning. _specs.py prepares what it is given, and docs/reference/tuning.md describes
the fields.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from . import _specs
from ._bridge import Bridge, Proxy
from ._checks import CheckedCalls
from ._errors import Error
from ._jobs import Job
from ._kernels import JitKernel, strided
from ._launches import Grid, _send
from ._values import Launch, unwrapped

_NOTEBOOK_ROWS = 20
_PLACE = ("device", "stream")
_EMPTY_ROW = dict.fromkeys(
    ("name", "entrant", "parameters", "device", "status", "seconds", "spread", "samples",
     "stored", "reason")
)  # fmt: skip


@contextlib.contextmanager
def rows_in_errors() -> Iterator[Callable[[list[Any]], None]]:
    """Gives the function that Lua calls if every candidate fails. The error then has the rows."""
    failed: list[Any] = []
    try:
        yield failed.extend
    except Error as error:
        if failed:
            error.rows = [_row(each) for each in failed]
        raise


def tune(bridge: Bridge, fields: Mapping[str, Any]) -> "Tuning":
    """Implements Engine.tune."""
    spec = _specs.for_session(fields)
    with _specs.tuning_on(fields.get("arguments") or {}), rows_in_errors() as take_rows:
        result: Tuning = bridge.call("tuning", "tune", spec, take_rows)
    return result


def tune_kernel(kernel: JitKernel, fields: Mapping[str, Any]) -> "TunedKernel":
    """Implements JitKernel.tune."""
    spec = _specs.for_kernel(kernel, fields)
    tuned: TunedKernel = kernel._bridge.call("tuning", "tune_kernel", kernel, spec)
    tuned._defaults = kernel._defaults
    return tuned._made_by(kernel, "tune", **fields)


def _row(described: dict[str, Any]) -> dict[str, Any]:
    """Gives a row every field in one order, so that a list of rows makes a table."""
    return _EMPTY_ROW | described | {"parameters": dict(described["parameters"])}


class Tuning(Proxy, kind="tuning"):
    """The result of a tuning session. Calling it runs the winner.

    `outcome` is "tuned", "recalled" or "pinned". `trials` is how many candidates were run, and
    `seconds` is how long that took. `winner` is the first of `rows`.
    """

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self.name: str = descriptor["name"]
        self.problem: str = descriptor["problem"]
        self.device: str = descriptor["device"]
        self.outcome: str = descriptor["outcome"]
        self.trials: int = descriptor["trials"]
        self.seconds = float(descriptor["seconds"])
        self.rows = [_row(each) for each in bridge.call("get", self, "rows")[0]]
        self.winner = self.rows[0]

    def __call__(self, /, *positional: object, **named: object) -> Any:
        """Runs the winner. The keywords are the session's arguments, less any sizes that their
        arrays tell, and a `device` and `stream` as for any launch."""
        if positional:
            raise TypeError(f"{self!r} takes its arguments by name")
        return self._winner.run(self, named)

    @functools.cached_property
    def _winner(self) -> "_Winner":
        return _Winner(self._bridge.call("tuning", "describe_winner", self))

    def ranking(self, count: int = 10) -> str:
        """Returns a text table of the best `count` candidates, and of why others failed."""
        return self._report("ranking", operator.index(count))

    def csv(self) -> str:
        """Returns every row as CSV, with a column for each parameter."""
        return self._report("csv")

    def json(self) -> str:
        """Returns the result, with every row, as JSON."""
        return self._report("json")

    def html(self) -> str:
        """Returns a page that lists every row, and plots time against each parameter."""
        return self._report("html")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a report to `path`, whose ending chooses .csv, .json or .html."""
        self._bridge.call("call_method", self, "save", Path(path).absolute())

    def _report(self, method: str, *arguments: object) -> str:
        return str(self._bridge.call("call_method", self, method, *arguments))

    def _repr_html_(self) -> str:
        return str(self._bridge.call("tuning", "excerpt", self, _NOTEBOOK_ROWS))

    def __str__(self) -> str:
        return self.ranking()

    def __repr__(self) -> str:
        return f"<kiln tuning of {self.name}, won by {self.winner['name']}>"


class _Winner:
    """Calls the winner of a session.

    Lua checks that a call's arrays are laid out as those that the winner was verified on. A
    kiln.jit kernel is then launched from here, so a call like an earlier one needs no Lua.
    """

    def __init__(self, described: dict[str, Any]) -> None:
        self._kernel: JitKernel | None = described.get("kernel")
        self._grid: Grid = described.get("grid", 0)
        self._chosen: dict[str, object] = dict(described["parameters"])
        self._tensors = set(described["tensors"])
        self._strided: list[str] = described["strided"]
        self._arguments = self._tensors | set(described["scalars"])
        self._is_template: bool = described["is_template"]
        self._taken = set(described["taken"])  # These are the keywords that the kernel takes.
        self._checked = CheckedCalls[dict[str, object]](self._tensors, set(described["sizes"]))

    def run(self, tuning: Tuning, named: dict[str, Any]) -> Any:
        if self._kernel is None:
            return self._run_in_lua(tuning, named)
        others = self._checked.check(named, self._check, tuning, named)
        for name in self._strided:
            named[name] = strided(unwrapped(named[name]))
        taken = self._taken
        self._kernel[self._grid](**{name: named[name] for name in named if name in taken}, **others)
        return None

    def _check(self, tuning: Tuning, named: dict[str, Any]) -> dict[str, object]:
        """Checks a call, and returns the kernel's arguments that it leaves out."""
        for name, value in named.items():
            if name in self._chosen and name not in self._arguments:
                raise TypeError(f"{tuning!r} chooses '{name}' itself")
            if name not in self._arguments and name not in self._taken:
                raise TypeError(f"{tuning!r} has no argument '{name}'")
            if name in self._tensors and value is None:
                raise TypeError(f"{tuning!r} was tuned with an array for '{name}', not with None")
        given = {name: named[name] for name in named.keys() & self._arguments}
        sizes = tuning._bridge.send("tuning", Launch("check_call", tuning, self._for_lua(given)))
        return {
            name: size for name, size in dict(sizes).items() if name in self._taken
        } | self._chosen

    def _run_in_lua(self, tuning: Tuning, named: dict[str, Any]) -> Any:
        device, stream = (None if x in self._arguments else named.pop(x, None) for x in _PLACE)
        self._check(tuning, named)
        message = Launch("call_winner", tuning, self._for_lua(named))
        result = _send(tuning._bridge, "tuning", message, device, stream)
        return None if self._is_template else result

    def _for_lua(self, named: dict[str, Any]) -> dict[str, object]:
        families = [{"template": True}] if self._is_template else []
        return {name: _specs.scalar(families, name, unwrapped(named[name])) for name in named}


class TunedKernel(JitKernel, kind="tuned"):
    """A kernel that chooses some of its constants itself, and is launched as any other."""

    def results(self) -> list[Tuning]:
        """Returns the results of the kernel's tuning sessions so far."""
        return list(self._bridge.call("call_method", self, "results"))

    def warm(self, /, *arguments: object, **named: object) -> NoReturn:
        """Raises an error, because only trials on real arguments can tell which variant is needed."""
        raise TypeError(f"{self!r} is tuned, and cannot be warmed: call it, or warm the original")

    def tune(self, /, **fields: Any) -> NoReturn:
        """Raises an error."""
        raise TypeError(f"{self!r} is tuned already: tune the original over a larger space")

    def _launch(self, grid: Grid, /, *arguments: object, **named: object) -> object:
        with _specs.tuning_on(self._bind(arguments, named)):
            return super()._launch(grid, *arguments, **named)

    def _sizes(self, grid: Grid, values: dict[str, object]) -> object:
        """A grid function needs the constants, so Lua calls it for each candidate and the winner."""
        if not _specs.is_pythons(grid):
            return super()._sizes(grid, values)
        return [self._bridge.call("tuning", "adapt", _specs.grid_adapter(grid))]
