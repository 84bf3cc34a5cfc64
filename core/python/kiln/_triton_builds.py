"""Does the work of triton.compile in two halves, so that many kernels can be built at once. The
first half runs the front end and submits a request, and the second makes a CompiledKernel."""

import concurrent.futures
import contextlib
import hashlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from triton import knobs
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import get_cache_manager

from . import Artifact, Engine, Future, _inductor_caches
from ._triton_front import Unsupported
from ._triton_requests import Requests

# This keeps each kernel's files in the cache. It is not an attribute, since Inductor pickles those.
artifacts: weakref.WeakKeyDictionary[Any, Artifact] = weakref.WeakKeyDictionary()

# With any of these knobs, or a variable that asks for a dump, the user is debugging Triton's own
# compile, so kiln leaves the compile to Triton.
_DEBUGGING_KNOBS = ("always_compile", "dump_ir", "override", "use_ir_loc")
_NAME_MAX = 150  # Triton cuts a kernel's name to this length in the names of its files.


def _prepare(
    engine: Engine, requests: Requests, source: Any, target: Any, options: Any
) -> "Build | None":
    """Runs the front end on the arguments of triton.compile. Returns None if Triton must compile
    the kernel itself."""
    if any(getattr(knobs.compilation, name, None) for name in _DEBUGGING_KNOBS):
        return None
    if _inductor_caches.are_disabled():
        return None
    began = time.monotonic()
    try:
        request = requests.make(source, target, options)
    except Unsupported:
        return None
    if "DUMP" in request["lowered"]["variables"]:
        return None
    return Build(engine, source, request, time.monotonic() - began)


class Build:
    """A kernel that has been through the front end."""

    def __init__(self, engine: Engine, source: Any, request: Any, front_seconds: float) -> None:
        self.future: Future | None = None
        self._engine = engine
        self._source = source
        self._request = request
        self._front_seconds = front_seconds

    def submit(self) -> Future:
        """Submits the request, unless that has been done."""
        if not self.future:
            self.future = self._engine.submit("triton", name=self._source.name, **self._request)
        return self.future

    def finish(self) -> Any:
        """Waits, and returns the CompiledKernel."""
        future = self.submit()
        try:
            return self._kernel_of(future.result())
        finally:
            future.cancel()  # The wait may have been interrupted.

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
            others = ["triton.json", "kernel.source"]
        # Triton tells files apart by their suffixes, which a bundle's in-memory files do not have.
        # Inductor's fast launcher looks for the binary in Triton's cache, and nowhere else.
        folder = None if artifact.outcome == "bundled" else os.path.dirname(artifact.path())
        is_inductors = str(self._source.fn.__module__).startswith("torch._inductor.")
        files = {}
        for output in (binary, *others):
            name = f"{self._source.name[:_NAME_MAX]}.{_suffix(output)}"
            if not folder or (is_inductors and output == binary):
                cache = get_cache_manager(key)
                files[name] = cache.get_file(name) or cache.put(artifact.read(output), name)
            else:
                files[name] = f"{folder}/{output}"
        return files


def _suffix(output: str) -> str:
    return output.rpartition(".")[2]


def _microseconds(seconds: float) -> int:
    return int(seconds * 1e6)


class _Started(BaseException):
    """Ends a call whose build has been started. It is no Exception, as Inductor logs those."""


class Batch:
    """Builds that are started before the calls of triton.compile that will need them."""

    # This has the batch of the running thread, and whether that is starting its builds.
    _current: ContextVar[tuple["Batch | None", bool]] = ContextVar("batch", default=(None, False))

    def __init__(self) -> None:
        self.has_started = False
        self._builds: dict[object, Build | None] = {}
        self._requests: Requests | None = None

    def start(self, call: Callable[[Any], object], items: Iterable[object]) -> None:
        """Runs `call` on each item as far as triton.compile, and starts that build. An error is
        ignored, since the real call will meet it again.

        While the front end's results are all stored, the builds are likely to be cache hits. They
        are then submitted together, which checks the compiler's files only once for many.
        """
        self.has_started = True
        with self._entered(is_starting=True), contextlib.suppress(Exception):
            for item in items:
                with contextlib.suppress(_Started, Exception):
                    call(item)
                if self._requests and self._requests.has_lowered:
                    self._submit()
            self._submit()
        self._requests = None

    def _submit(self) -> None:
        for build in filter(None, self._builds.values()):
            build.submit()

    def _futures(self) -> list[Future]:
        return [build.future for build in self._builds.values() if build and build.future]

    def wait(self) -> None:
        concurrent.futures.wait(self._futures())

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """In this block, triton.compile takes the batch's builds. An exception cancels the rest."""
        return self._entered(is_starting=False)

    @contextlib.contextmanager
    def _entered(self, is_starting: bool) -> Iterator[None]:
        token = Batch._current.set((self, is_starting))
        try:
            yield
        except BaseException:
            for future in self._futures():
                future.cancel()
            raise
        finally:
            Batch._current.reset(token)

    @staticmethod
    def is_starting() -> bool:
        return Batch._current.get()[1]

    @staticmethod
    def build_for(engine: Engine, source: Any, target: Any, options: Any) -> Build | None:
        """Returns the running thread's batch's build for the arguments of triton.compile, or else a
        new one. Returns None if Triton must compile the kernel itself."""
        batch, is_starting = Batch._current.get()
        if not isinstance(source, ASTSource):
            return None
        # Triton's hash takes the constant 1 for "1", and a repr takes a function by its name.
        key = batch and (id(source.fn), source.hash(), repr((source.constants, target, options)))
        if batch and is_starting:
            batch._requests = batch._requests or Requests(engine)
            if key not in batch._builds:
                batch._builds[key] = _prepare(engine, batch._requests, source, target, options)
            raise _Started
        if batch and key in batch._builds:
            return batch._builds.pop(key)
        return _prepare(engine, Requests(engine), source, target, options)
