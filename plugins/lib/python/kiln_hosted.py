"""What the scripts of the hosted backends share: see hosted.lua."""

from __future__ import annotations

import ast
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import kiln_modules
from kiln_modules import Refusal

Metadata = dict[str, Any]


class Argument(NamedTuple):
    """A tensor; or with no shape, a scalar or a stream. A size is a number or a name."""

    type: str
    shape: tuple[int | str, ...] | None = None
    layout: str = "row"
    align: int | None = None

    def type_among(self, types: Mapping[str, str]) -> str:
        """What a package calls its type."""
        if self.type not in types:
            raise Refusal(f"the type {self.type} is not among this backend's: {', '.join(types)}")
        return types[self.type]


class Order(NamedTuple):
    """A request, as the plan stages it."""

    entry: str
    arguments: list[Argument] | None
    constants: dict[str, Any]
    settings: dict[str, Any]


def read_order() -> Order:
    given = ast.literal_eval(Path("order").read_text())
    arguments = [Argument(**each) for each in given["arguments"]] if "arguments" in given else None
    return Order(given["entry"], arguments, given.get("constants", {}), given.get("settings", {}))


def build(order: Order, origin: str, compile_entry: Callable[[Any, Order], Metadata]) -> None:
    """Checks the module's entry point, and compiles it if its arguments are known."""
    entry = kiln_modules.entry(kiln_modules.load("kiln_kernel", "kernel.py", origin), order.entry)
    metadata = {} if order.arguments is None else compile_entry(entry, order)
    Path("metadata.json").write_text(json.dumps({"entry": order.entry, **metadata}))
