"""The proxies of kiln.template's templates and instances.

Lua renders a template, and checks each call against the layouts. The launch itself is an ordinary
call of the instance's kernel, so that it finds its device and stream as any other does.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ._bridge import Bridge
from ._checks import CheckedCalls
from ._engine import _exact, _keeping_floats
from ._errors import UsageError
from ._futures import Future
from ._kernels import JitKernel, strided
from ._launches import Extent
from ._objects import Object
from ._reducers import Definition, Reducer
from ._values import Launch, is_numpy_scalar

_PLACE = ("device", "stream")
_SCALAR_TYPES = {bool: "i1", int: "i64", float: "fp64", complex: "complex128"}


def _for_lua(fields: dict[str, Any]) -> dict[str, object]:
    """Protects the floats among the parameters too, since they become constants of the kernel."""
    for name in ("arguments", "parameters"):
        if not isinstance(fields.get(name, {}), Mapping):
            raise TypeError(f"'{name}' is a dictionary by name, not {type(fields[name]).__name__}")
    changed = {"parameters": _exact(fields.get("parameters", {}))}
    if "arguments" in fields:
        changed["arguments"] = {name: _layout(x) for name, x in fields["arguments"].items()}
    return _keeping_floats(fields) | changed


def _layout(given: Any) -> object:
    """A number stands for the layout of a scalar, as an array does for its own."""
    if is_numpy_scalar(given):
        return {"type": given.dtype.name}
    return {"type": _SCALAR_TYPES[type(given)]} if type(given) in _SCALAR_TYPES else given


class _Configured(Definition, kind="configured"):
    """A definition that keeps its fields as Python gave them, for the grid function."""

    _fields: dict[str, Any]

    @classmethod
    def _adopt(cls, made: Object, fields: Mapping[str, object]) -> Self:
        adopted = cls(made._bridge, made._job, None)
        adopted._fields = dict(fields)
        return adopted


class Template(_Configured, kind="template"):
    """Kernel source with parameters, loops and conditions, for any layout of its arguments."""

    @classmethod
    def _define(cls, bridge: Bridge, fields: dict[str, Any]) -> Self:
        if not str(fields["name"]).isidentifier():
            raise UsageError(
                "usage", f"a template's name is an identifier, unlike {fields['name']!r}"
            )
        made = bridge.call("template", _for_lua(fields))
        kept = fields | {"parameters": dict(fields.get("parameters", {}))}
        return cls._adopt(made, kept)._made_by(None, "template", **fields)

    def instantiate(self, backend: str | None = None, **fields: Any) -> "Instance":
        """Renders the template for a backend. Nothing is built until the instance is called.

        `arguments` maps each argument's name to its layout, or to an array that has that layout.
        The other keywords, such as `parameters` and `epilogue`, are as in Lua.
        """
        given = fields if backend is None else fields | {"backend": backend}
        for required in ("backend", "arguments"):
            if required not in given and required not in self._fields:
                raise TypeError(
                    f"instantiate needs '{required}', for which {self!r} has no default"
                )
        made = self._bridge.call("instantiate", self, _for_lua(given))
        parameters = {**self._fields["parameters"], **fields.get("parameters", {})}
        grid = fields.get("grid", self._fields["grid"])
        # An array stands only for its layout, so the reducer does not keep it.
        layouts = {"arguments": dict(made["layouts"])}
        fields = {"grid": grid, "parameters": parameters, **layouts}
        instance = Instance._adopt(made["instance"], fields)
        instance._describe(made)
        instance._made_by(self, "instantiate", **given | layouts)
        instance.kernel._reducer = Reducer(operator.attrgetter("kernel"), instance._reducer)
        return instance

    def __repr__(self) -> str:
        return f"<kiln template {self.name}>"


class _Binding(NamedTuple):
    """A kiln.PythonBinding, whose sizes are among the parameters in `values`."""

    values: dict[str, Any]
    keywords: dict[str, Any]
    scalars: list[tuple[str, str]]
    memories: list[tuple[str, str]]


class Instance(_Configured, kind="instance"):
    """A rendered template. `source` is its text, and `kernel` is its kiln.jit kernel."""

    source: str
    kernel: JitKernel

    def _describe(self, made: dict[str, Any]) -> None:
        """Takes the other fields of a kiln.PythonInstance."""
        self.source = made["source"]
        self.kernel = made["kernel"]
        arrays = {name for name, layout in self._fields["arguments"].items() if "shape" in layout}
        self._checked = CheckedCalls[_Binding](arrays, set(made["sizes"]))

    def __call__(self, /, *positional: object, **named: object) -> None:
        """Runs the kernel. The keywords are its arguments, any sizes that no array has, and a
        `device` and `stream` as for any launch."""
        if positional:
            raise TypeError(f"{self!r} takes its arguments by name")
        grid, keywords = self._bind(named)
        self.kernel[grid](**keywords)

    def bind(self, /, **named: object) -> tuple[Extent, dict[str, Any]]:
        """Checks a call, so that `instance.kernel[grid](**keywords)` can make it many times."""
        return self._bind(named)

    def _bind(self, named: dict[str, object]) -> tuple[Extent, dict[str, Any]]:
        # An argument of the template takes precedence over an option of the same name.
        place = {}
        for name in _PLACE:
            if name in named and name not in self._fields["arguments"]:
                place[name] = named.pop(name)
        values, keywords = self._check(named)
        keywords.update(place)
        return self._fields["grid"](values), keywords

    def warm(self, /, *, wait: bool = True, **named: object) -> Future:
        """Builds the variant for these arguments, as a kernel's `warm` does."""
        _values, keywords = self._check(named)
        return self.kernel.warm(**keywords, wait=wait)

    def _check(self, named: dict[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what the grid function is given, and the kernel's arguments."""
        binding = self._checked.check(named, self._ask_lua, named)
        values = binding.values.copy()
        keywords = binding.keywords.copy()
        for name, variable in binding.scalars:
            values[name] = keywords[variable] = named[name]
        for name, variable in binding.memories:
            # Lua has checked the strides against the layout.
            memory = named[name]
            keywords[variable] = memory if isinstance(memory, str) else strided(memory)
        return values, keywords

    def _ask_lua(self, named: dict[str, object]) -> _Binding:
        bound = self._bridge.send("bind_instance", Launch(self, named))
        return _Binding(
            self._fields["parameters"] | dict(bound["sizes"]),
            dict(bound["keywords"]),
            list(dict(bound["scalars"]).items()),
            list(dict(bound["memories"]).items()),
        )

    def __repr__(self) -> str:
        return f"<kiln instance of {self.kernel!r}>"
