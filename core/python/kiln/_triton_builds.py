"""Does the work of triton.compile in two halves, so that many kernels can be built at once. The
first half runs the front end and submits a request, and the second makes a CompiledKernel."""

import concurrent.futures
import contextlib
import functools
import hashlib
import logging
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from triton import knobs
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import get_cache_manager

from . import Artifact, Engine, Error, Future
from ._triton_front import Unsupported
from ._triton_requests import request_for

# This keeps each kernel's files in the cache. It is not an attribute, since Inductor pickles those.
artifacts: weakref.WeakKeyDictionary[Any, Artifact] = weakref.WeakKeyDictionary()

# With any of these knobs, the user wants to watch Triton compile, or to step in.
_DEBUGGING_KNOBS = ("always_compile", "dump_ir", "override", "use_ir_loc")
# Errors of these kinds come from the job, and Triton may either raise its own or succeed.
_JOB_ERRORS = ("compile", "toolchain")
_NAME_MAX = 150  # Triton cuts a kernel's name to this length in the names of its files.


def start(engine: Engine, source: Any, target: Any, options: dict[str, Any]) -> "Build | None":
    """Starts to build a kernel, from the arguments of triton.compile. Returns None if Triton must
    compile the kernel itself."""
    if not isinstance(source, ASTSource):
        return None
    if any(getattr(knobs.compilation, name, None) for name in _DEBUGGING_KNOBS):
        return None
    began = time.monotonic()
    source.hash()  # Triton learns here which globals must not change before a later launch.
    try:
        request = request_for(engine, source, target, options)
    except Unsupported:
        return None
    front_seconds = time.monotonic() - began
    return Build(source, engine.submit("triton", name=source.name, **request), front_seconds)


class Build:
    def __init__(self, source: Any, future: Future, front_seconds: float) -> None:
        self.future = future
        self._source = source
        self._front_seconds = front_seconds

    def finish(self, compile_in_triton: Callable[[], Any]) -> Any:
        """Waits, and returns the CompiledKernel. If the job has failed, Triton compiles the kernel
        again, so that the program gets the very exception that it would have had without kiln."""
        try:
            return self._kernel_of(self.future.result())
        except Error as error:
            if error.kind not in _JOB_ERRORS:
                raise
            reason = (error.log.strip() or error.message).splitlines()[-1]
        finally:
            self.future.cancel()  # The wait may have been interrupted.
        kernel = compile_in_triton()
        _warn_once(reason)
        return kernel

    def _kernel_of(self, artifact: Artifact) -> Any:
        key = hashlib.sha256(artifact.digest.encode()).hexdigest()
        files = self._files_of(artifact, key)
        kernel = CompiledKernel(self._source, files, key)
        kernel.metadata = kernel.metadata._replace(hash=key)
        artifacts[kernel] = artifact
        is_hit = artifact.outcome != "compiled"
        if not is_hit:
            sys.stderr.write(artifact.log)
        if knobs.compilation.listener:
            stages = [] if is_hit else [(_suffix(artifact.outputs[0]), artifact.seconds)]
            knobs.compilation.listener(
                src=self._source,
                metadata=kernel.metadata._asdict(),
                metadata_group=files,
                times=knobs.CompileTimes(
                    ir_initialization=_microseconds(self._front_seconds),
                    lowering_stages=[(name, _microseconds(seconds)) for name, seconds in stages],
                    store_results=0,
                ),
                cache_hit=is_hit,
            )
        return kernel

    def _files_of(self, artifact: Artifact, key: str) -> dict[str, str]:
        """Returns the paths of the kernel's files, by the names that Triton would give them."""
        binary, *others = (name for name in artifact.outputs if name != "kernel.json")
        if knobs.compilation.store_binary_only:
            others = ["triton.json"]
        # Triton tells files apart by their suffixes, which a bundle's in-memory files do not have.
        # Inductor's fast launcher looks for the binary in Triton's cache, and nowhere else.
        folder = None if artifact.outcome == "bundled" else artifact.path().parent
        is_inductors = self._source.fn.__module__.startswith("torch._inductor.")
        files = {}
        for output in (binary, *others):
            name = f"{self._source.name[:_NAME_MAX]}.{_suffix(output)}"
            if not folder or (is_inductors and output == binary):
                cache = get_cache_manager(key)
                files[name] = cache.get_file(name) or cache.put(artifact.read(output), name)
            else:
                files[name] = str(folder / output)
        return files


def _suffix(output: str) -> str:
    return output.rpartition(".")[2]


def _microseconds(seconds: float) -> int:
    return int(seconds * 1e6)


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("kiln").warning("Triton is compiling what kiln could not: %s", reason)


class _Started(BaseException):
    """Ends a call whose build has been started. It is no Exception, as Inductor logs those."""


class Batch:
    """Builds that are started before the calls of triton.compile that will need them."""

    # This has the batch of the running thread, and whether that is starting its builds.
    _current: ContextVar[tuple["Batch | None", bool]] = ContextVar("batch", default=(None, False))

    def __init__(self) -> None:
        self.has_started = False
        self._builds: dict[object, Build | None] = {}

    def start(self, call: Callable[[Any], object], items: Iterable[object]) -> None:
        """Runs `call` on each item as far as triton.compile, and starts that build. An error is
        ignored, since the real call will meet it again."""
        self.has_started = True
        with self._entered(is_starting=True):
            for item in items:
                with contextlib.suppress(_Started, Exception):
                    call(item)

    def wait(self) -> None:
        concurrent.futures.wait([build.future for build in self._builds.values() if build])

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """In this block, triton.compile takes the batch's builds. An exception cancels the rest."""
        return self._entered(is_starting=False)

    @contextlib.contextmanager
    def _entered(self, is_starting: bool) -> Iterator[None]:
        token = Batch._current.set((self, is_starting))
        try:
            yield
        except BaseException:
            for build in filter(None, self._builds.values()):
                build.future.cancel()
            raise
        finally:
            Batch._current.reset(token)

    @staticmethod
    def is_starting() -> bool:
        return Batch._current.get()[1]

    @staticmethod
    def build_for(engine: Engine, source: Any, target: Any, options: Any) -> Build | None:
        """Does what `start` does, unless the running thread's batch already has that build."""
        batch, is_starting = Batch._current.get()
        begin = functools.partial(start, engine, source, target, options)
        if not (batch and isinstance(source, ASTSource)):
            return begin()
        # Triton's hash takes the constant 1 for "1", and a repr takes a function by its name.
        key = id(source.fn), source.hash(), repr((source.constants, target, options))
        if key not in batch._builds:
            batch._builds[key] = begin()
        if is_starting:
            raise _Started
        return batch._builds.pop(key)
