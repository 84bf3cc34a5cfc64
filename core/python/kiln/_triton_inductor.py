"""Has Inductor's Triton kernels built by this process's engine.

Inductor calls triton.compile in a pool of processes, which the hook does not reach. If each of them
had an engine, each would also start a warm worker. So AsyncCompile.triton is given an object in
place of that pool. It runs the front end here, and leaves the rest to kiln, in parallel.
"""

import concurrent.futures
import contextlib
import contextvars
import copy
import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from . import _inductor_caches
from ._patches import Patches
from ._triton_builds import Batch

MODULE = "torch._inductor.async_compile"
_NEEDED = ("AsyncCompile.triton", "AsyncCompile.use_process_pool", "AsyncCompile.process_pool",
           "get_compile_threads", "_worker_compile_triton", "_set_triton_ptxas_path")  # fmt: skip


def install(patches: Patches) -> None:
    """Covers Inductor, whose MODULE must have been imported."""
    module = sys.modules[MODULE]
    try:
        for path in _NEEDED:
            functools.reduce(getattr, path.split("."), module)
    except AttributeError as error:
        message = "kiln.triton does not reach the processes in which this PyTorch compiles: %s"
        logging.getLogger("kiln").warning(message, error)
    else:
        patches.wrap(module.AsyncCompile, "triton", _triton)


def _triton(original: Callable[..., Any], compiler: Any, /, *arguments: Any, **named: Any) -> Any:
    # With one thread, Inductor's callers expect a kernel and not a future.
    if sys.modules[MODULE].get_compile_threads() > 1 and not _inductor_caches.are_disabled():
        compiler = copy.copy(compiler)
        compiler.use_process_pool = lambda: True
        compiler.process_pool = lambda: SimpleNamespace(submit=_submit)
    return original(compiler, *arguments, **named)


def _submit(
    task: object, load_kernel: Callable[[], Any], *_: object, **__: object
) -> concurrent.futures.Future[tuple[Any, int]]:
    """Does what the `task` _worker_compile_triton would, with the same result: the kernel with its
    configurations compiled, and the microseconds that this took."""
    began = time.monotonic_ns()
    batch = Batch()
    sys.modules[MODULE]._set_triton_ptxas_path()
    with contextlib.suppress(Exception):  # `finish` meets the error again, and gives it the future.
        kernel = load_kernel()
        batch.start(kernel._precompile_config, kernel.configs or ())

    def finish() -> tuple[Any, int]:
        kernel = load_kernel()
        with kernel.lock, batch.serving():
            kernel.precompile(warm_cache_only=True)
        return kernel, (time.monotonic_ns() - began) // 1000

    return _threads().submit(contextvars.copy_context().run, finish)


@functools.cache
def _threads() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="kiln inductor")


os.register_at_fork(after_in_child=_threads.cache_clear)
