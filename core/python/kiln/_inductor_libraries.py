"""Builds Inductor's C++ libraries with kiln, from the commands that Inductor would have run.

A copy of each library goes where Inductor would have put it, so that the folder serves a process
without kiln. A marker beside the copy says that it is kiln's. kiln never loads such a copy, since
only its own cache knows whether a header or the compiler has changed.
"""

import contextlib
import logging
import os
import shlex
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor import async_compile, codecache

from . import Artifact, Engine, Error, Future, _inductor_binding, _inductor_caches, default_engine
from ._locks import Lock

# Python never unloads a module, so the artifacts of loaded modules stay pinned.
_loaded: dict[str, Artifact] = {}

# Each group parses Inductor's header, which takes about this long. So kernels that are written
# within this time of each other are best compiled together.
_HOLD_SECONDS = 1.5
# Precompiling that header costs as much as it saves in three graphs, and is not done in time for
# the graph that starts it. So it waits until this many batches have needed the compiler.
_BATCHES_BEFORE_HEADER = 2


class Command(NamedTuple):
    """One run of the compiler that Inductor has prepared."""

    words: list[str]
    sources: list[str]
    output: str
    header: str | None  # what Inductor would have precompiled, and included first

    @classmethod
    def of(cls, builder: Any, sources: str | list[str], header: str | None) -> "Command":
        words = shlex.split(builder.get_command_line())
        listed = [sources] if isinstance(sources, str) else sources
        return cls(words, listed, builder.get_target_file_path(), header)

    def request(self, source: str | None = None, *headers: str) -> dict[str, Any]:
        """Returns a "cpp" request with this command's compiler and flags. The headers are included
        at the start of the source, where a group or a precompiled header can share them."""
        start = self.words.index(self.sources[0])
        flags = self.words[start + len(self.sources) :]
        for operand in filter(None, (self.output, self.header)):
            at = flags.index(operand)
            del flags[at - 1 : at + 1]
        flags = [flag for flag in flags if flag not in ("-c", "-shared")]
        # Inductor shows no warnings, and its headers would fill each kernel's log with them.
        flags += ["-w", f"-I{_inductor_binding.HEADER.parent}"]
        request = {"name": "inductor", "compiler": self.words[:start], "defaults": False}
        if source is not None:
            includes = "".join(f"#include <{name}>\n" for name in (self.header, *headers) if name)
            request["source"] = f"{includes}#line 1\n{source}"
        # The statics of Inductor's templates are tables of constants.
        return request | {"flags": flags, "group": True, "pure_statics": True}


def is_inductors_own(binary: str) -> bool:
    """Tells whether Inductor has a library of its own making at a path."""
    return os.path.exists(binary) and not _marker_of(binary).exists()


def _marker_of(binary: str) -> Path:
    return Path(binary + ".kiln")


class Library:
    """A library that Inductor has asked for. Calling it returns the loaded library."""

    def __init__(
        self, queue: "Queue", cache: Any, commands: list[Command], original_load: Callable[[], Any]
    ) -> None:
        """`commands` are one that makes the library, or several for objects and then their link.
        `original_load` is Inductor's function that runs them and loads the library."""
        self._queue = queue
        self._cache = cache
        self._original_load = original_load
        self._outputs = [Path(each.output) for each in commands]
        self._marker = _marker_of(commands[-1].output)
        self._is_fresh = _inductor_caches.are_disabled()
        self._objects = [self._request(each) for each in commands[:-1]]
        self._main = commands[-1].request() if self._objects else self._request(commands[-1])
        self._futures: list[Future] = []
        self._module: Any = None
        queue.add(self)

    def _request(self, command: Command) -> dict[str, Any]:
        (path,) = command.sources
        source = Path(path).read_text(encoding="utf-8")
        # With this comment no entry matches, and yet groups and precompiled headers still serve.
        nonce = f"// {uuid.uuid4()}\n" if self._is_fresh else ""
        if shorter := _inductor_binding.replace(self._cache, source):
            return command.request(shorter + nonce, _inductor_binding.HEADER.name)
        return command.request(source + nonce)

    def submit(self, engine: Engine) -> None:
        unshared = engine.settings(remote_read_only=True)
        with unshared if self._is_fresh else contextlib.nullcontext():
            objects = [engine.submit("cpp", **each, output="object") for each in self._objects]
            # Even an empty list of objects would rule out a group's quick links.
            self._futures = [*objects, engine.submit("cpp", **self._main, objects=objects or None)]

    def renew(self) -> None:
        """Makes the next call build the library again, if it has been loaded and is now stale."""
        if self._module is not None and not (self._futures and self._is_valid()):
            self._module = None
            self._futures = []
            self._queue.add(self)

    def _is_valid(self) -> bool:
        # Unlike a second request, this lookup does not count as a cache hit.
        with contextlib.suppress(Error):
            built = [future.result() for future in self._futures]
            found = [self._queue.engine.find(artifact.key) for artifact in built]
            return all(now and now.digest == then.digest for now, then in zip(found, built))
        return False

    def __call__(self) -> Any:
        module = self._module
        if module is None:
            module = self._module = self._load()
        return module

    def _load(self) -> Any:
        """Leaves to Inductor whatever kiln fails at, so that a compile error is Inductor's own."""
        try:
            self._queue.flush()
            if not self._futures:
                self.submit(self._queue.engine)
            artifact = self._futures[-1].result()
            path = artifact.path()
        except Error as error:
            self._futures = []
            if error.kind == "miss":
                raise  # The user has forbidden compiling.
            self._remove_copies()
            return self._leave_to_inductor(error)
        with contextlib.suppress(OSError, Error):
            self._put_copies()
        _loaded[artifact.digest] = artifact
        if artifact.outcome == "compiled" and not self._objects:
            self._queue.note_compiled(self._main)
        try:
            # PyTorch reuses a module by its key, so that must change whenever the code does.
            return self._cache._load_library(str(path), artifact.digest)
        except (ImportError, OSError) as error:
            # The cache's file system may forbid running code.
            return self._leave_to_inductor(error)

    def _leave_to_inductor(self, error: Exception) -> Any:
        """Has Inductor load the library. Only if that works was the `error` kiln's own."""
        module = self._original_load()
        self._queue.warn_once(error)
        return module

    def _put_copies(self) -> None:
        """Copies the objects too, since some versions of Inductor build any that is missing."""
        # Nothing would find a fresh build's entry again, so its copy counts as Inductor's own.
        if not self._is_fresh:
            self._marker.touch()
        for output, future in zip(self._outputs, self._futures):
            content = future.result().path().read_bytes()
            if not output.exists() or output.read_bytes() != content:
                codecache.write_atomic(str(output), content)

    def _remove_copies(self) -> None:
        if self._marker.exists():
            for path in (*self._outputs, self._marker):
                path.unlink(missing_ok=True)


class Queue:
    """Holds libraries back, so that they reach the engine together and are compiled in groups."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine
        self._held: list[Library] = []
        self._held_since = 0.0
        self._lock = Lock()
        self._batches = 0
        self._compiled_batches: set[int] = set()
        self._last_compiled: dict[str, Any] | None = None
        self._has_warned = False

    @property
    def engine(self) -> Engine:
        return self._engine or default_engine()

    def add(self, library: Library) -> None:
        with self._lock:
            if not self._held:
                self._held_since = time.monotonic()
            self._held.append(library)

    def flush_early(self, is_complete: bool) -> None:
        """Starts building while Inductor goes on, if that is allowed and a batch is ready."""
        is_ready = is_complete or time.monotonic() - self._held_since > _HOLD_SECONDS
        if is_ready and async_compile.get_compile_threads() > 1:
            self.flush()

    def flush(self) -> None:
        """Submits every library. One that cannot be submitted tries again when it is needed."""
        with self._lock:
            held, self._held = self._held, []
            if not held:
                return
            self._batches += 1
            engine = self.engine
            with contextlib.suppress(Error), engine.settings(jobs=self.width()), engine._batch():
                for library in held:
                    library.submit(engine)

    def warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("kiln").warning("kiln.torch leaves kernels to Inductor: %s", error)

    def note_compiled(self, request: dict[str, Any]) -> None:
        self._compiled_batches.add(self._batches)
        self._last_compiled = request

    def begin_header(self) -> None:
        """Starts to precompile the header of the latest kernel, if enough have been compiled."""
        if len(self._compiled_batches) < _BATCHES_BEFORE_HEADER or not self._last_compiled:
            return
        request, self._last_compiled = self._last_compiled, None
        if self.width() > 1:
            with self.engine.settings(jobs=self.width()):
                self.engine.warm("cpp", **request)

    def width(self) -> int:
        """Returns how many compiles both kiln's `jobs` and `compile_threads` allow at once."""
        return int(min(self.engine.setting("jobs"), max(async_compile.get_compile_threads(), 1)))
