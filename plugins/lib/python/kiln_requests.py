"""Reads the request that backend.lua stages, and runs the steps that every Python-based backend
shares: it imports the user's module, finds the entry point, and writes metadata.json."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import kiln_modules
from kiln_modules import Refusal

Metadata = dict[str, Any]


class Argument(NamedTuple):
    """Describes a tensor, or with no shape a scalar or a stream. A size is a number or a name."""

    type: str
    shape: tuple[int | str, ...] | None = None
    layout: str = "row"
    align: int | None = None

    def type_among(self, types: Mapping[str, str]) -> str:
        """Returns a package's name for the argument's type, given its names by kiln's."""
        if self.type not in types:
            raise Refusal(f"the type {self.type} is not among this backend's: {', '.join(types)}")
        return types[self.type]


class Request(NamedTuple):
    """What to compile. With no `arguments`, the module is only checked."""

    entry: str
    arguments: list[Argument] | None
    constants: dict[str, Any]
    settings: dict[str, Any]


def _decode(value: Any) -> Any:
    """Turns request.json's lists into tuples, and its lists of items into dicts."""
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if isinstance(value, dict):
        return {key: _decode(item) for key, item in value["items"]}
    return value


def read() -> Request:
    """Reads the request in the job's folder."""
    given = _decode(json.loads(Path("request.json").read_text()))
    arguments = [Argument(**each) for each in given["arguments"]] if "arguments" in given else None
    return Request(given["entry"], arguments, given.get("constants", {}), given.get("settings", {}))


def build(request: Request, origin: str, compile_entry: Callable[[Any, Request], Metadata]) -> None:
    """Checks the module's entry point, and has `compile_entry` compile it if its arguments are
    known. `origin` is the file that the module came from, or ""."""
    module = kiln_modules.load("kiln_kernel", "kernel.py", origin)
    entry = kiln_modules.entry(module, request.entry)
    metadata = {} if request.arguments is None else compile_entry(entry, request)
    Path("metadata.json").write_text(json.dumps({"entry": request.entry, **metadata}))
