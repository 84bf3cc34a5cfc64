"""Prepares the spec of a tuning session for Lua, which checks it.

Each Python function in a spec is sent as an adapter, which lua/kiln/front/python/tuning.lua
describes. An adapter runs on the thread that is waiting for the session.
"""

import inspect
import numbers
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, TypeGuard

from . import _arrays, _strategies
from ._bridge import Proxy
from ._engine import _exact, _keeping_floats
from ._errors import UsageError, require
from ._launches import JitLaunches, _argument, _check_extent
from ._values import unwrapped

_ABSENT = object()

# These are the caller's own arguments, in the session that this thread is waiting for. An adapter
# does not keep them, since a result or a tuned kernel would then keep the arrays alive.
_given: ContextVar[Mapping[str, Any]] = ContextVar("given", default=MappingProxyType({}))


@contextmanager
def tuning_on(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Tells the adapters which arguments the caller gave. Each is a value or a descriptor."""
    values = {name: _value_of(given) for name, given in arguments.items()}
    token = _given.set({name: value for name, value in values.items() if value is not _ABSENT})
    try:
        yield
    finally:
        _given.reset(token)


def _value_of(given: object) -> object:
    given = unwrapped(given)
    return unwrapped(given.get("value", _ABSENT)) if isinstance(given, Mapping) else given


def is_pythons(value: object) -> TypeGuard[Callable[..., Any]]:
    """Whether a value is a Python function, and not a proxy for one of Lua's."""
    return callable(value) and not isinstance(value, (Proxy, type))


def for_session(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of kiln.tune."""
    spec = _common(fields)
    items = spec.get("candidates")
    if not isinstance(items, (list, tuple)):
        raise UsageError("usage", "kiln.tune needs `candidates`, which is a list of dictionaries")
    spec["candidates"] = [False if item is None else _family(item) for item in items]
    spec["arguments"] = _arguments(_named(spec, "arguments"), partial(scalar, items))
    return spec


def for_calls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of sessions that take their arguments from a kernel's calls."""
    spec = _common(fields)
    for name, given in _named(spec, "arguments").items():
        if _value_of(given) is not _ABSENT:
            raise UsageError("usage", f"a tuned kernel takes the value of '{name}' from its call")
    spec["arguments"] = _arguments(_named(spec, "arguments"), lambda name, value: value)
    return spec


def for_kernel(kernel: JitLaunches, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of kernel.tune."""
    spec = for_calls(fields)
    require(spec.get("key", ()), (list, tuple), "`key` is a list of names")
    own = {field: spec[field] for field in ("space", "where") if field in spec}
    family = _family(own | {"kernel": kernel})
    return spec | {field: family[field] for field in own}


def _common(fields: Mapping[str, Any]) -> dict[str, Any]:
    spec = {field: value for field, value in fields.items() if value is not None}
    if "except_" in spec:
        if "except" in spec:
            raise TypeError("give `except_` or `except`, but not both")
        spec["except"] = spec.pop("except_")
    if is_pythons(strategy := spec.get("strategy")):
        spec["strategy"] = adapter("strategy", strategy, partial(_strategies.run, strategy))
    if is_pythons(reference := spec.get("reference")):
        run = partial(_run_reference, with_two(reference, "reference(arguments)"))
        spec["reference"] = adapter("reference", reference, run)
    elif isinstance(reference, Mapping):
        spec["reference"] = _family(reference)
    elif reference is not None:
        require(reference, (str, Proxy), "a reference is a function, a dictionary or a name")
    return spec


def adapter(role: str, given: object, run: Callable[..., object]) -> dict[str, object]:
    """Returns what Lua is sent in place of the function `given`, which `run` calls."""
    return {"\0role": role, "given": given, "run": run}


def with_two(function: Callable[..., Any], usage: str) -> Callable[[Any, Any], Any]:
    """Lets a function do without its second parameter, as one of Lua's may."""
    if _accepts(function, 1):
        return lambda first, _: function(first)
    if _accepts(function, 2):
        return function
    raise TypeError(f"expected a function like {usage}, not one of {inspect.signature(function)}")


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _family(item: object) -> Any:
    """Converts an item of `candidates`."""
    if is_pythons(item.get("call") if isinstance(item, Mapping) else item):
        raise UsageError(
            "usage",
            "a candidate runs in a process that has no Python, so it cannot be or call a Python "
            "function: give a kernel, a template, or a Lua function from kiln.run",
        )
    if not isinstance(item, Mapping):
        return item
    family = {field: value for field, value in item.items() if value is not None}
    if "kernel" in family:
        require(family["kernel"], JitLaunches, "a candidate's `kernel` comes from kiln.jit")
    if "template" in family:
        require(family["template"], Proxy, "a candidate's `template` comes from kiln.template")
    space = {name: _listed(name, values) for name, values in _named(family, "space").items()}
    fixed = _named(family, "parameters")
    if is_pythons(where := family.get("where")):
        run = partial(
            _run_where,
            with_two(where, "where(parameters, arguments)"),
            dict(sorted(space.items())),
            fixed,
        )
        family["where"] = adapter("where", where, run)
    if "kernel" in family and is_pythons(family.get("grid")):
        family["grid"] = grid_adapter(family["grid"])
    elif "kernel" in family:
        _check_extent("grid", family.get("grid"))
    if is_pythons(request := family.get("request")):
        family["request"] = adapter(
            "request",
            request,
            partial(_run_request, with_two(request, "request(parameters, arguments)")),
        )
    elif isinstance(request, Mapping):
        family["request"] = _keeping_floats(dict(request))
    convert = partial(_parameter, family)
    if space:
        family["space"] = {name: [convert(name, x) for x in space[name]] for name in space}
    if fixed:
        family["parameters"] = {name: convert(name, value) for name, value in fixed.items()}
    return family


def _named(fields: Mapping[str, Any], field: str) -> dict[str, Any]:
    """Returns a copy of a field that must map names to values."""
    value = fields.get(field, {})
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise UsageError("usage", f"`{field}` must be a dictionary whose keys are names")
    return dict(value)


def check_axis(name: str, values: object) -> None:
    """Raises an error unless a space gives a parameter a list of values."""
    if not isinstance(values, (list, tuple, range)) or not values:
        raise UsageError("usage", f"the space needs a list of values for {name}, not {values!r}")


def _listed(name: str, values: Any) -> list[Any]:
    """Returns the values of a parameter, which may be given as a range or an array."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    check_axis(name, values)
    for value in values:
        if not isinstance(value, (numbers.Real, str)) and not hasattr(value, "dtype"):
            message = f"the values of {name} are numbers, strings and booleans, not {value!r}"
            raise UsageError("usage", message)
    return list(values)


def _parameter(family: Mapping[str, Any], name: str, value: object) -> object:
    """Gives a parameter the type that it has when Python gives it to such a candidate directly."""
    if "kernel" in family:
        return scalar([family], name, value)
    return _exact(value) if "template" in family or "backend" in family else value


def scalar(items: Collection[object], name: str, value: object) -> object:
    """Gives an argument the type that it has when these candidates' kernels are launched from
    Python. If they are all Lua functions, they get a plain number, with which they can compute."""
    families = [item for item in items if isinstance(item, Mapping)]
    kernels = [each["kernel"] for each in families if isinstance(each.get("kernel"), JitLaunches)]
    if value is None or kernels or any("template" in each for each in families):
        is_narrow = any(name in kernel._narrow for kernel in kernels)
        return _argument(value, is_narrow, any(name in kernel._exact for kernel in kernels))
    return value


def _arguments(
    arguments: dict[str, Any], convert: Callable[[str, object], object]
) -> dict[str, object]:
    """Converts the field `arguments`. `convert` is for a value that is given no type."""
    converted: dict[str, object] = {}
    for name, given in arguments.items():
        plain = unwrapped(given)  # A session accepts any strides, since it checks each candidate.
        descriptor = dict(plain) if isinstance(plain, Mapping) else {"value": plain}
        if "value" in descriptor:
            value = unwrapped(descriptor["value"])
            if isinstance(value, (list, tuple)) or is_pythons(value):
                kinds = (
                    "a number, a boolean, a string, an array, or a dictionary that describes one"
                )
                message = f"the argument '{name}' must be {kinds}, not {type(value).__name__}"
                raise UsageError("usage", message)
            descriptor["value"] = value if "type" in descriptor else convert(name, value)
        if is_pythons(fill := descriptor.get("fill")):
            descriptor["fill"] = adapter("fill", fill, _Filler(name, fill))
        converted[name] = descriptor
    return converted


def grid_adapter(grid: Callable[[dict[str, Any]], object]) -> dict[str, object]:
    """Returns the adapter of a kernel's grid function."""
    return adapter("grid", grid, partial(_run_grid, grid))


def _run_grid(grid: Callable[[dict[str, Any]], object], described: Mapping[str, Any]) -> object:
    sizes = grid(_arrays.mocks(described, _given.get()))
    if sizes is None:
        raise UsageError("usage", "a grid function must return one to three sizes, not None")
    _check_extent("grid", sizes)
    return sizes


def _run_request(request: Callable[[Any, Any], Any], parameters: Any, described: Any) -> object:
    made = request(dict(parameters), _arrays.mocks(described, _given.get()))
    require(made, Mapping, "a `request` function must return a dictionary")
    return _keeping_floats(dict(made))


def _run_where(
    where: Callable[[Any, Any], object],
    space: dict[str, list[Any]],
    fixed: dict[str, Any],
    indexes: list[int],
    described: Mapping[str, Any],
) -> list[int]:
    """Returns those indexes of points that `where` accepts. `space` is in the order of the axes."""
    arguments = _arrays.mocks(described, _given.get())
    lengths = [len(values) for values in space.values()]
    accepted = []
    for index in indexes:
        parameters = fixed.copy()
        point = _strategies.point_at(lengths, index)
        for (name, values), position in zip(space.items(), point, strict=True):
            parameters[name] = values[position]
        if where(parameters, arguments):
            accepted.append(index)
    return accepted


def _run_reference(reference: Callable[..., object], described: Mapping[str, Any]) -> None:
    with _arrays.mapped(described, _given.get()) as arguments:
        passed = arguments.copy()
        reference(passed, {})
        for name in dict(described["tensors"]):
            if passed.get(name, arguments[name]) is not arguments[name]:
                advice = f"write it in place, as in arguments['{name}'][...] = result"
                raise UsageError("usage", f"the reference replaced '{name}': {advice}")


class _Filler:
    """Calls a `fill` for a run of elements. Its random numbers depend only on the argument's name."""

    def __init__(self, name: str, fill: Callable[..., object]) -> None:
        self._name = name
        self._fill = with_two(fill, "fill(index, random)")
        self._generator = random.Random()

    def __call__(self, first: int, count: int) -> list[object]:
        if first == 0:
            self._generator.seed(self._name)
        draw = self._generator.random
        values = [self._fill(index, draw) for index in range(first, first + count)]
        for value in values:
            if not isinstance(value, numbers.Number) and getattr(value, "shape", None) != ():
                message = f"the `fill` of '{self._name}' must return a number, not {value!r}"
                raise UsageError("usage", message)
        return values
