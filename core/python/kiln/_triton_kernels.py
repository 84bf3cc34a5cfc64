"""kiln.jit of a live Triton function, with its @triton.autotune and @triton.heuristics.

Each decorator becomes a step that adds keywords to a call, and _triton_calls.py launches the
result. An autotuner's step has kiln.tune choose among its configurations, so they are built in
parallel, verified on copies of the arguments, and timed in another process.
"""

import copy
import functools
import importlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _specs, default_engine
from ._engine import Engine
from ._errors import UsageError, require
from ._launches import Grid
from ._objects import Object
from ._reducers import Reducer
from ._triton_calls import Function, Interpreted, gpu_of, mock
from ._triton_trials import Trials, name_of
from ._tuning import Tuning


class _Call:
    """A call on its way through the decorators."""

    __slots__ = ("arguments", "grid", "known", "named")

    def __init__(
        self, grid: Any, arguments: tuple[Any, ...], named: dict[str, Any], known: dict[str, Any]
    ) -> None:
        self.grid = grid
        self.arguments = arguments
        self.named = named
        self.known = known  # This has every argument by name, as a decorator's functions get them.

    def with_keywords(self, keywords: dict[str, Any]) -> "_Call":
        return _Call(self.grid, self.arguments, self.named | keywords, self.known | keywords)


class _Heuristics:
    """The step for @triton.heuristics."""

    def __init__(self, decorator: Any) -> None:
        self._rules = decorator.values

    def apply(self, call: _Call) -> _Call:
        for name, rule in self._rules.items():
            call.named[name] = call.known[name] = rule(call.known)
        return call

    def expand(self, call: _Call) -> Iterator[_Call]:
        yield self.apply(call)


class _Configs:
    """The step for @triton.autotune."""

    def __init__(
        self, kernel: "TritonKernel", tuner: Any, inner: Sequence["_Heuristics | _Configs"]
    ) -> None:
        self._function = kernel._function
        self._fields = kernel._fields
        self._results = kernel._results
        self._tuner = tuner
        self._inner = inner
        self._chosen: dict[object, tuple[dict[str, Any], Any]] = {}

    def apply(self, call: _Call) -> _Call:
        known = call.known
        values = tuple(known.values())
        key = (
            gpu_of(values),
            *map(known.get, self._tuner.keys),
            *[x.dtype for x in values if not isinstance(x, Object) and hasattr(x, "dtype")],
        )
        if key not in self._chosen:
            config = self._choose(call)
            self._chosen[key] = config.all_kwargs(), config.pre_hook
        return self._configure(call, *self._chosen[key])

    def expand(self, call: _Call) -> Iterator[_Call]:
        """Gives the call with each configuration. A hook may write to the caller's memory, so it is
        called only if there is a tensor descriptor, whose block it may have to set."""
        has_descriptor = any(isinstance(x, TensorDescriptor) for x in call.known.values())
        for config in self._pruned(call):
            hook = config.pre_hook if has_descriptor else None
            yield self._configure(call, config.all_kwargs(), hook)

    def _configure(self, call: _Call, keywords: dict[str, Any], hook: Any) -> _Call:
        if not keywords.keys().isdisjoint(call.known):
            name = min(keywords.keys() & call.known.keys())
            raise TypeError(f"{self._function.name} chooses '{name}' itself")
        configured = call.with_keywords(keywords)
        if hook:
            hook(configured.known)
        return configured

    def _pruned(self, call: _Call) -> list[Any]:
        tuner = copy.copy(self._tuner)  # Other threads may be using the original.
        tuner.nargs = dict(zip(self._function.names, call.arguments, strict=False))
        keywords = {name: x for name, x in call.known.items() if name not in tuner.nargs}
        return list(tuner.prune_configs(keywords))

    def _choose(self, call: _Call) -> Any:
        """Returns the best configuration for a call. The caller's memory is then reset as Triton
        resets it after its own trials."""
        tuner = self._tuner
        if len(tuner.configs) == 1:
            return tuner.configs[0]
        configs = self._pruned(call)
        if len(configs) == 1 or self._function.is_interpreted:
            return configs[0]
        trials = Trials(self._function, call.arguments, call.named, tuner.keys)
        by_name = {}
        for config in configs:
            name = name_of(config.all_kwargs())
            while name in by_name:
                name += "'"
            by_name[name] = config
            configured = self._configure(call, config.all_kwargs(), config.pre_hook)
            for step in self._inner:
                configured = step.apply(configured)
            trials.add(name, config.all_kwargs(), call.grid, configured.named)
        # Random numbers would undo whatever a hook has written.
        has_hooks = tuner.user_defined_pre_hook or any(config.pre_hook for config in configs)
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(call.known | configs[0].all_kwargs(), reset_only=True)
        winner = trials.run(self._fields, tuner.reset_to_zero, has_hooks, self._results)
        tuner.pre_hook(call.known | by_name[winner].all_kwargs(), reset_only=True)
        return by_name[winner]


class TritonKernel:
    """A Triton function that is called as `kernel[grid](...)`, and that kiln builds, tunes and
    launches."""

    __iter__ = None  # Otherwise Python would iterate through __getitem__, for ever.

    def __init__(self, function: Function, decorated: Any, fields: Mapping[str, Any]) -> None:
        self.__wrapped__ = decorated
        self._function = function
        self._fields = fields
        self._reducer: Reducer | None = None
        # Lua keeps the results. A proxy that a session returned would keep its tensors alive.
        self._results: Object = function.engine._bridge.call("tuning", "new_results")
        self._steps: list[_Heuristics | _Configs] = []
        for layer in reversed(_layers(decorated)[:-1]):
            is_tuner = isinstance(layer, Autotuner)
            step = _Configs(self, layer, self._steps) if is_tuner else _Heuristics(layer)
            self._steps = [step, *self._steps]

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return functools.partial(self._run, grid)

    def __call__(self, /, *arguments: object, **named: object) -> None:
        raise TypeError(f"a kernel is called with a grid, as in {self._function.name}[grid](...)")

    def _run(self, grid: Grid, /, *arguments: object, **named: Any) -> None:
        if self._steps:
            call = self._call(grid, arguments, named, is_warmup=False)
            for step in self._steps:
                call = step.apply(call)
            named = call.named
        self._function.launch(grid, arguments, named)

    def _call(
        self, grid: Any, arguments: tuple[object, ...], named: dict[str, Any], is_warmup: bool
    ) -> _Call:
        known = dict(zip(self._function.names, arguments, strict=False))
        return _Call(grid, arguments, named, {"grid": grid, "warmup": is_warmup, **known, **named})

    def warm(self, /, *arguments: object, **named: Any) -> Any:
        """Builds the variant for these arguments, and returns a future of its artifact. Under an
        autotuner it builds every configuration, in parallel, and returns a list of futures.

        A dtype of PyTorch's, or a type such as "*fp32", may stand for a tensor. With `wait=False`
        the builds go on after this returns. Otherwise it raises an error if all of them fail.
        """
        function = self._function
        should_wait = "wait" in function.names or named.pop("wait", True)
        if function.is_interpreted:
            raise UsageError(
                "usage", f"{function.name} is interpreted, so there is nothing to build"
            )
        arguments, named = function.converted(mock, arguments, named)
        values = (*arguments, *named.values())
        arch = function.arch or function.locate(values, *function.place_in(named)).arch
        calls: Iterator[_Call] = iter([self._call(None, arguments, named, is_warmup=True)])
        for step in self._steps:
            calls = itertools.chain.from_iterable(map(step.expand, calls))
        futures = []
        failures = []
        for call in calls:
            source = function.source_of(function.bind(arch, arguments, call.named))
            try:
                futures.append(function.engine.submit("triton", **function.request_for(source)))
            except CompileTimeAssertionFailure as failure:
                failures.append(failure)
        if not futures:
            raise failures[0]
        if should_wait and all([future.exception() for future in futures]):  # noqa: C419 (it waits)
            futures[0].result()
        return futures if any(isinstance(step, _Configs) for step in self._steps) else futures[0]

    def tune(
        self,
        /,
        space: Mapping[str, Sequence[object]] | None = None,
        key: Sequence[str] = (),
        where: Callable[..., object] | None = None,
        **fields: Any,
    ) -> "TritonKernel":
        """Returns a kernel whose tuning has these fields of kiln.tune, such as `reference`.

        With a `space`, it also chooses those keywords itself, as under @triton.autotune. `key`
        and `where` are as for any kernel.
        """
        decorated = self.__wrapped__
        if space is not None:
            decorated = _autotuned(decorated, space, key, where)
        elif key or where or not any(isinstance(step, _Configs) for step in self._steps):
            raise UsageError("usage", "a tuned kernel needs a 'space'")
        # This reports a mistake now, rather than at the first call.
        self._function.engine._bridge.call("tuning", "check_fields", _specs.for_calls(fields))
        _check_names(
            self._function, [*key, *(x.split("[")[0] for x in fields.get("arguments") or ())]
        )
        tuned = TritonKernel(self._function, decorated, {**self._fields, **fields})
        tuned._reducer = Reducer(operator.methodcaller("tune", space, key, where, **fields), self)
        return tuned

    def results(self) -> list[Tuning]:
        """Returns the results of the kernel's tuning sessions so far."""
        return list(self._results())

    def __reduce__(self) -> Any:
        """Like a function, a kernel is pickled by its name, or by that of what it was made from."""
        plain = self._function.function.fn
        name = plain.__module__, plain.__qualname__
        found = None if "<locals>" in plain.__qualname__ else _find(*name)
        if found is self:
            return _find, name
        if self._reducer:
            return self._reducer.__reduce__()
        if found is not self.__wrapped__:
            raise TypeError(f"{self!r} cannot be pickled, as its function is not {'.'.join(name)}")
        return define, (Reducer(default_engine), Reducer(_find, *name), self._function.arch)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, copies: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kiln kernel {self._function.name}>"


def _find(module: str, qualified_name: str) -> object:
    return operator.attrgetter(qualified_name)(importlib.import_module(module))


def _layers(decorated: Any) -> list[Any]:
    """Returns a function's decorators, outermost first, and then what @triton.jit made."""
    layers = [decorated]
    while isinstance(layers[-1], (Autotuner, Heuristics)):
        layers.append(layers[-1].fn)
    return layers


def _check_names(function: Function, names: Sequence[str]) -> None:
    for name in names:
        if name not in function.names:
            known = ", ".join(function.names)
            raise UsageError("usage", f"{function.name} has no parameter '{name}'; it has: {known}")


def _autotuned(decorated: Any, space: Mapping[str, Any], key: Sequence[str], where: Any) -> Any:
    """Returns a function under an autotuner that has a configuration for each point of a space."""
    require(space, Mapping, "`space` is a dictionary of lists")
    require(key, (list, tuple), "`key` is a list of names")
    for name, values in space.items():
        _specs.check_axis(name, values)
    configs = [
        triton.Config(dict(zip(space, point, strict=True)), None, None, None)
        for point in itertools.product(*space.values())
    ]
    accepts = where and _specs.with_two(where, "where(parameters, arguments)")

    def prune(configs: list[Any], positional: dict[str, Any], /, **named: Any) -> list[Any]:
        kept = [each for each in configs if accepts(dict(each.kwargs), positional | named)]
        if not kept:
            raise UsageError("usage", "`where` rejects every point of the space")
        return kept

    return triton.autotune(configs, list(key), where and {"early_config_prune": prune})(decorated)


def define(engine: Engine, decorated: Any, arch: str | None = None) -> TritonKernel:
    """Implements Engine.jit for a Triton function."""
    innermost = _layers(decorated)[-1]
    # An interpreted function is the only other kind that holds a plain function.
    is_interpreted = isinstance(innermost, KernelInterface) and inspect.isfunction(
        getattr(innermost, "fn", None)
    )
    if isinstance(innermost, JITFunction):
        if innermost.is_gluon():
            raise UsageError("usage", f"{innermost.__name__} is in Gluon, which kiln cannot launch")
        return TritonKernel(Function(engine, innermost, arch), decorated, {})
    if not is_interpreted:
        raise TypeError(
            "kiln.jit takes a backend's name, or a function under @triton.jit and any of "
            f"@triton.autotune and @triton.heuristics, not {type(innermost).__name__}"
        )
    return TritonKernel(Interpreted(engine, innermost, arch), decorated, {})
