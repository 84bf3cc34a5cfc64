"""Covers the processes in which Inductor autotunes candidates, or compiles whole graphs.

Each job that is sent to one is wrapped in a call that installs kiln.torch there. So the engine's
settings travel through Inductor's pipes, and a process follows `install` and `uninstall` even if it
was started earlier.
"""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

from . import Engine, Error, _inductor_caches, torch
from ._patches import Patches
from ._torch_commands import own_settings

_Settings = tuple[tuple[str, str], ...]  # Each is a name and a value's text.

# The pool's other jobs run no compiler that kiln.torch covers, or are taken over by kiln.triton.
_GRAPH_JOBS = "torch._inductor.compile_fx_subproc"


def install(patches: Patches, engine: Engine | None) -> None:
    # A child imports this module to unpickle a job, which must not set off KILN_HOOKS halfway.
    from torch._inductor import autotune_process
    from torch._inductor.compile_worker import subproc_pool

    def send(original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        if len(arguments) > 1 and callable(arguments[1]):
            sender, job, *others = arguments
            arguments = (sender, _wrap(engine, job), *others)
        return original(*arguments, **named)

    def send_if_graph(original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        if any(getattr(each, "__module__", None) == _GRAPH_JOBS for each in arguments[1:2]):
            return send(original, *arguments, **named)
        return original(*arguments, **named)

    patches.wrap(autotune_process.TuningProcess, "put", send)
    patches.wrap(autotune_process.AutotuneProcessPool, "submit", send)
    patches.wrap(subproc_pool.SubprocPool, "submit", send_if_graph)


def _wrap(engine: Engine | None, job: Callable[..., Any]) -> Callable[..., Any]:
    # With this variable, the child does not get this process's sys.path, and may not find kiln.
    if "TORCH_CUSTOM_PYTHONPATH" in os.environ:
        return job
    settings = None
    if not _inductor_caches.are_disabled():
        with contextlib.suppress(Error):
            settings = tuple((each.name, each.text) for each in own_settings(engine))
    return functools.partial(_run, os.getpid(), settings, job)


def _run(
    parent: int,
    settings: _Settings | None,
    job: Callable[..., Any],
    /,
    *arguments: object,
    **named: object,
) -> Any:
    """Runs a job under an engine with these settings, or without kiln if there are none."""
    if os.getpid() == parent:  # The pool is one of threads.
        return job(*arguments, **named)
    torch.uninstall()  # KILN_HOOKS may have installed it.
    if settings is not None:
        _install(settings)
    try:
        return job(*arguments, **named)
    finally:
        torch.uninstall()


def _install(settings: _Settings) -> None:
    """Installs kiln.torch with no warning, since the parent has said what does not fit."""
    importlib.import_module("torch._inductor.compile_fx")  # The parts wait for this module.
    # Inductor makes this empty where the parent has none, which would give each build another key.
    if os.environ.get("LD_LIBRARY_PATH") == "":
        del os.environ["LD_LIBRARY_PATH"]
    logger = logging.getLogger("kiln")
    logger.disabled = True
    with contextlib.suppress(Error):
        torch.install(_engine_with(settings))
    logger.disabled = False


@functools.lru_cache(maxsize=1)
def _engine_with(settings: _Settings) -> Engine:
    return Engine(**dict(settings))
