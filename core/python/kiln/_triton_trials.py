"""Runs the tuning session in which a call of a Triton function chooses among configurations.

A trial process has no Python. So each configuration is bound here, and becomes a candidate of plain
data: a request, a grid, and the names of the session's arguments that its launch takes.
plugins/triton/live.lua makes that launch.
"""

import ctypes
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _specs
from ._objects import Object
from ._triton_calls import Binding, Function, Memory, layout_of, options_of, sizes_of
from ._tuning import rows_in_errors


def _plain(value: object) -> object:
    """Returns a value as a report shows it."""
    return value if _is_plain(value) else str(value)


def _is_plain(value: Any) -> bool:
    """Says whether Lua has a value that is exactly this one."""
    return type(value) in (bool, float, str) or (type(value) is int and abs(value) < 2**63)


def name_of(keywords: Mapping[str, object]) -> str:
    """Returns the name of the candidate for a configuration, such as "BLOCK=64 num_warps=4"."""
    return " ".join(f"{name}={keywords[name]}" for name in sorted(keywords))


def _word(name: str, value: object, specialization: tuple[Any, Any], is_key: bool) -> str:
    """Returns what the key of a stored winner says about one argument."""
    kind, hint = specialization
    if is_key or kind == "constexpr":
        return f"{name}={value}"
    return f"{name}={kind}:{hint}" if hint else f"{name}={kind}"


class Trials:
    """The candidates for one call, and the arguments that they run on."""

    def __init__(
        self,
        function: Function,
        arguments: tuple[object, ...],
        named: Mapping[str, Any],
        keys: Collection[str],
    ) -> None:
        self._function = function
        self._arguments = arguments
        self._keys = keys
        self._given = {*function.names[: len(arguments)], *named}
        self._device = function.locate((*arguments, *named.values()), *function.place_in(named))
        self._candidates: list[dict[str, object]] = []
        self._values: dict[str, object] = {}  # These are the session's arguments.
        self._layouts: dict[str, dict[str, object]] = {}
        self._identities: dict[str, object] = {}
        self._tuning_key = ""

    def add(
        self, name: str, keywords: Mapping[str, object], grid: Any, named: dict[str, Any]
    ) -> None:
        """Adds the candidate for a configuration. `named` has the call's keywords under it."""
        function = self._function
        binding = function.bind(function.arch or self._device.arch, self._arguments, named)
        if not self._candidates:
            self._add_call(binding)
        sources = [self._source_of(*each) for each in binding.passed()]
        source = function.source_of(binding)

        def request(*_: object) -> Any:
            try:
                return function.request_for(source)
            except CompilationError as mistake:
                if not isinstance(mistake, CompileTimeAssertionFailure):
                    message = "%s is tuned without %s, which does not compile: %s"
                    logging.getLogger("kiln").warning(message, function.name, name, mistake)
                raise

        self._candidates.append(
            {
                "name": name,
                "parameters": {key: _plain(value) for key, value in keywords.items()},
                "backend": "triton",
                "device": self._device.kind,
                "request": _specs.adapter("request", name, request),
                "call": function.lua["trial"](sources),
                "grid": sizes_of(grid, binding.originals),
            }
        )

    def _add_call(self, binding: Binding) -> None:
        """Notes what the caller itself gave. A reference gets even the numbers that are compiled
        in. The stored winner is for one specialisation, because it was verified as that code."""
        words = []
        pairs = zip(binding.arguments.items(), binding.specialization, strict=True)
        for (name, value), specialization in pairs:
            if name not in self._given:
                continue
            words.append(_word(name, value, specialization, name in self._keys))
            if specialization[0] == "constexpr" and (value is None or _is_plain(value)):
                self._add_argument(name, value, {}, value)
        self._tuning_key = " ".join(words)

    def _source_of(self, name: str, kind: str, value: Any) -> dict[str, object]:
        """Makes an argument of a launch one of the session's, and returns how a trial finds it."""
        if isinstance(value, TensorDescriptor):
            layout = dict(zip(("type", "shape", "strides"), layout_of(value), strict=True))
            return {
                "name": self._add_memory(name, value.base, layout),
                "block": list(value.block_shape),
                "options": options_of(value),
            }
        if kind[0] == "*" and isinstance(value, int) and not value:
            value = None
        if kind[0] != "*" or value is None:
            return {"name": self._add_argument(name, value, {}, value)}
        element = kind.removeprefix("*k").removeprefix("*")
        is_own_type = isinstance(value, Memory) or hasattr(value, "__dlpack__")
        is_own_type = is_own_type and mangle_type(value)[1:] == element
        return {"name": self._add_memory(name, value, {} if is_own_type else {"type": element})}

    def _add_memory(self, name: str, value: Any, layout: dict[str, Any]) -> str:
        address = value if isinstance(value, int) else value.data_ptr()
        array = value if hasattr(value, "__dlpack__") else getattr(value, "base", None)
        memory = ctypes.c_void_p(address) if array is None else array
        return self._add_argument(name, memory, layout, address)

    def _add_argument(self, name: str, value: object, layout: dict[str, Any], same: object) -> str:
        """Returns the name of a value among the session's arguments. Heuristics and hooks may give
        a parameter different values in different candidates, and each then has its own name."""
        identity = repr((same, layout))
        if self._identities.setdefault(name, identity) != identity:
            name = f"{name} of candidate {len(self._candidates) + 1}"
        self._values[name] = value
        self._layouts[name] = layout
        return name

    def run(
        self, fields: Mapping[str, Any], zeroed: Sequence[str], keeps_content: bool, results: Object
    ) -> str:
        """Returns the winner's name, and adds the session's result to the Lua list `results`.

        `fields` are the user's. The tensors that `zeroed` names start each trial as zeros. With
        `keeps_content` the others start as the caller has them, and otherwise floats are random.
        """
        spec = _specs.for_calls(fields)
        declared = spec["arguments"]
        for name, layout in self._layouts.items():
            is_memory = not isinstance(self._values[name], (int, float, str, type(None)))
            if is_memory and (name in zeroed or keeps_content):
                layout["fill"] = 0 if name in zeroed else "given"
            declared[name] = layout | declared.get(name, {})
        spec.setdefault("name", self._function.name)
        spec["candidates"] = self._candidates
        named = {name: _for_lua(value) for name, value in self._values.items()}
        with _specs.tuning_on(self._values), rows_in_errors() as take_rows:
            session = {"named": named, "tuning_key": self._tuning_key, "device": self._device.proxy}
            bridge = self._function.engine._bridge
            return str(bridge.call("tuning", "tune_call", spec, session, results, take_rows))


def _for_lua(value: object) -> object:
    return ctypes.c_void_p() if value is None else value
