"""Builds all the configurations of a Triton autotuner at once.

The autotuner's own loop is left as it is. Before that loop asks for its first kernel, each
configuration's call is made once in a Batch, which only starts the build. The loop then runs once
all have finished, so that no compiler disturbs its measurements.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from triton.runtime import Autotuner, Heuristics, JITFunction
from triton.runtime._async_compile import active_mode

from ._patches import Patches
from ._triton_builds import Batch

# This has the configurations that each autotuner has chosen and not yet measured, and their builds.
_sweeps: weakref.WeakKeyDictionary[Any, tuple[list[Any], Batch]] = weakref.WeakKeyDictionary()
# During a `warmup`, this has its autotuner, and a function that is given the configurations.
_warming: ContextVar[tuple[Any, Any]] = ContextVar("warming", default=(None, None))

# Looking these up makes the import fail on a Triton that lacks one.
_WRAPPED = (Autotuner.prune_configs, Autotuner.warmup, Autotuner._bench, JITFunction._call_hook)


def install(patches: Patches) -> None:
    patches.wrap(Autotuner, "prune_configs", _prune_configs)
    patches.wrap(Autotuner, "warmup", _warmup)
    patches.wrap(Autotuner, "_bench", _bench)
    patches.wrap(JITFunction, "_call_hook", _call_hook)


def _prune_configs(original: Callable[..., Any], tuner: Any, *given: Any, **named: Any) -> Any:
    """Notes the sweep's configurations. A sweep starts only at its first measurement, because the
    autotuner may yet find the timings on disk."""
    configs = original(tuner, *given, **named)
    _sweeps.pop(tuner, None)
    if isinstance(configs, Sequence) and len(configs) > 1 and _can_start_early(tuner):
        warmed, start = _warming.get()
        if warmed is tuner:
            start(configs)
        else:
            _sweeps[tuner] = list(configs), Batch()
    return configs


def _can_start_early(tuner: Any) -> bool:
    """Any other decorator than Heuristics might act on a call that launches nothing. Under
    AsyncCompileMode, the program's own executor is to make the calls of triton.compile."""
    inner = tuner.fn
    while type(inner) is Heuristics:
        inner = inner.fn
    return isinstance(inner, JITFunction) and active_mode.get() is None


def _warmup(original: Callable[..., Any], tuner: Any, /, *arguments: Any, **named: Any) -> Any:
    batch = Batch()

    def call(config: Any) -> None:
        tuner.fn.warmup(*arguments, **named, **config.all_kwargs())

    token = _warming.set((tuner, functools.partial(batch.start, call)))
    try:
        with batch.serving():
            return original(tuner, *arguments, **named)
    finally:
        _warming.reset(token)


def _bench(original: Callable[..., Any], tuner: Any, /, *arguments: Any, **named: Any) -> Any:
    # The sweep is put back only if it goes on, so an exception leaves no builds behind.
    configs, batch = _sweeps.pop(tuner, ([], Batch()))

    def call(config: Any) -> None:
        current = named | config.all_kwargs()
        del current["config"]
        if config.pre_hook:  # This may set the block shape of a tensor descriptor.
            config.pre_hook(tuner.nargs | current)
        tuner.fn.run(*arguments, **current | {"warmup": True})

    with batch.serving():
        if not batch.has_started:
            batch.start(call, configs)
            batch.wait()
        timings = original(tuner, *arguments, **named)
    if configs[1:]:
        _sweeps[tuner] = configs[1:], batch
    return timings


def _call_hook(original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Hides the calls that only start a build from the program's jit_cache_hook."""
    return None if Batch.is_starting() else original(*arguments, **named)
