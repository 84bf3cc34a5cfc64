"""Has kiln run and cache Inductor's probes of instruction sets.

A probe builds a small library and loads it in a new Python. Inductor runs several for each
instruction set of the CPU, one after another, and then picks one set. Here only the set that would
be picked is probed. Its probes run side by side while Dynamo traces, and each is one traced request.

Inductor's own code still decides which probes there are and what follows from their answers. To
learn that ahead of time, it is run on copies of the instruction sets whose probes all pass.
"""

import copy
import fnmatch
import functools
import inspect
import os
import shlex
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor import async_compile, codecache, config, cpp_builder, cpu_vec_isa

from . import Artifact, Engine, Future, default_engine
from ._inductor_caches import are_disabled
from ._inductor_frames import on_first_cpu_frame
from ._patches import Patches, ignoring_errors

_NEEDS = {
    cpu_vec_isa: "VecISA supported_vec_isa_list x86_isa_checker _get_isa_dry_compile_fingerprint",
    cpp_builder: "CppBuilder CppTorchOptions",
    codecache: "write write_atomic",
    async_compile: "get_compile_threads",
    config.cpp: "vec_isa_ok",
}
# This is how Inductor first tries to load a probe, less the imports, which would be dependencies.
_LOAD = "import _ctypes; _ctypes.dlopen('./probe/library.so')"
# The flags may say "native", and a load runs the library's initialisers. So the CPU is in the key.
_CONTEXT = """
local kiln = require "kiln"
return { kiln.cpu.signature, require("kiln.plugins.lib.cc").env }"""
# Inductor marks a library that has loaded with an empty file. kiln's marker has this text.
_MARK = "kiln\n"
# Loads have been known to hang. Inductor then gets its turn, and has a limit of its own.
_TIMEOUT_SECONDS = 120


class _Probe(NamedTuple):
    """A source, and an instruction set with the flags that it has while that is tried."""

    isa: Any
    code: str


class _Candidate(NamedTuple):
    """An instruction set that Inductor accepts if its probes pass."""

    isa: Any
    probes: list[_Probe]


def install(patches: Patches, engine: Engine | None) -> None:
    for owner, names in _NEEDS.items():
        for name in names.split():
            getattr(owner, name)
    if list(inspect.signature(cpu_vec_isa.VecISA.check_build).parameters) != ["self", "code"]:
        raise AttributeError("VecISA.check_build has other parameters")
    if inspect.signature(cpu_vec_isa.pick_vec_isa).parameters:
        raise AttributeError("pick_vec_isa has parameters")
    prober = _Prober(engine)
    patches.wrap(cpu_vec_isa.VecISA, "check_build", prober.check_build)
    on_first_cpu_frame(patches, prober.look_ahead)
    for name, module in list(sys.modules.items()):
        is_inductors = name.startswith("torch._inductor.")
        if is_inductors and vars(module).get("pick_vec_isa") is prober.original_pick:
            patches.wrap(module, "pick_vec_isa", prober.pick)


class _Prober:
    """The replacements for Inductor's functions, and the requests that they have begun."""

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine
        self.original_pick = cpu_vec_isa.pick_vec_isa
        self._original_list = cpu_vec_isa.valid_vec_isa_list
        self._list_afresh = self._original_list.__wrapped__
        self._begun: dict[str, Future] = {}
        self._answers: dict[int, bool] = {}  # These are by the id of an instruction set.

    @property
    def engine(self) -> Engine:
        return self._engine or default_engine()

    def look_ahead(self) -> None:
        if self._can_choose():
            self._begin(self._choose())

    def pick(self, original: Callable[[], Any]) -> Any:
        """Returns what pick_vec_isa would, and probes no instruction set that it passes over."""
        if not self._can_choose():
            return original()
        while self._is_untried(isa := self._choose()):
            self._begin(isa)
            self._answers[id(isa)] = bool(isa)
        return isa

    def _can_choose(self) -> bool:
        """Says whether Inductor has yet to probe several instruction sets, as it does on x86."""
        return (
            cpu_vec_isa.valid_vec_isa_list is self._original_list
            and self._original_list.cache_info().currsize == 0
            and config.cpp.vec_isa_ok is None
            and not config.is_fbcode()
            and bool(self._candidates)
        )

    def _choose(self) -> Any:
        """Returns what Inductor picks among the candidates that have not failed."""
        left = [each.isa for key, each in self._candidates.items() if self._answers.get(key, True)]
        return _call_with(self.original_pick, valid_vec_isa_list=lambda: left)

    def _is_untried(self, isa: Any) -> bool:
        return id(isa) in self._candidates and id(isa) not in self._answers

    @functools.cached_property
    def _candidates(self) -> dict[int, _Candidate]:
        """The candidates in Inductor's order, by the ids of their instruction sets."""
        with ignoring_errors():
            if cpu_vec_isa.x86_isa_checker():
                mocks = [_passing(isa) for isa in cpu_vec_isa.supported_vec_isa_list]
                accepted = _call_with(self._list_afresh, supported_vec_isa_list=mocks)
                return {id(mock.candidate.isa): mock.candidate for mock in accepted}
        return {}

    def _begin(self, isa: Any) -> None:
        """Submits an instruction set's probes, to run as many at once as `compile_threads` says."""
        with ignoring_errors():
            threads = async_compile.get_compile_threads()
            if threads <= 1 or are_disabled() or not self._is_untried(isa):
                return
            probes = self._candidates[id(isa)].probes
            with self.engine.settings(jobs=min(threads, self.engine.setting("jobs"))):
                for probe in probes:
                    if not _has_inductors_answer(_library_of(probe)):
                        self._submit(probe)

    def check_build(self, original: Callable[[Any, str], bool], isa: Any, code: str) -> bool:
        answer = None
        with ignoring_errors():
            answer = None if are_disabled() else self._answer(_Probe(isa, code))
        return original(isa, code) if answer is None else answer

    def _answer(self, probe: _Probe) -> bool | None:
        """Returns a probe's answer, or None to leave it to Inductor. The files that Inductor would
        have made are put in its folder, for processes without kiln."""
        library = _library_of(probe)
        if _has_inductors_answer(library):
            return None
        artifact = self._begun.pop(self._submit(probe)).result()
        if not _has_passed(artifact, "built"):
            return False if self._is_probes_fault(artifact) else None
        _put(library, (artifact.path() / "library.so").read_bytes())
        if not _has_passed(artifact, "loaded"):
            # Some libraries load only after `import torch`, which Inductor tries.
            _marker_of(library).unlink(missing_ok=True)
            return None
        if _has_markers():
            _put(_marker_of(library), _MARK.encode())
        return True

    def _is_probes_fault(self, failed: Artifact) -> bool:
        """Says whether a failure is due to the probe. It may instead be due to the machine, or to a
        compiler that needs a variable which steps do not get."""
        if failed.not_kept:
            return False
        control = self._submit(_Probe(cpu_vec_isa.invalid_vec_isa, ""))
        return _has_passed(self._begun[control].result(), "built")

    def _submit(self, probe: _Probe) -> str:
        """Begins a probe unless it is begun, and returns its key in `_begun`."""
        request = self._request(probe)
        key = repr(request)
        if key not in self._begun:
            self._begun[key] = self.engine.submit("command", **request)
        return key

    def _request(self, probe: _Probe) -> dict[str, object]:
        """Returns a request whose outputs include the exit statuses. So a negative answer is a
        result, which unlike a failure is shared through a remote cache."""
        cpu, patterns = self._context
        names = [name for pattern in patterns for name in fnmatch.filter(os.environ, pattern)]
        build = shlex.split(
            _builder(probe, "library", "probe/source.cpp", "probe").get_command_line()
        )
        folders = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        search = "LD_LIBRARY_PATH=" + os.pathsep.join(filter(None, folders))
        load = ["env", search, sys.executable, "-I", "-S", "-B", "-c", _LOAD]
        return {
            "name": f"probe of {probe.isa}",
            "files": {"probe/source.cpp": probe.code, "cpu": cpu},
            "steps": [_step(build, "built"), _step(load, "loaded")],
            "outputs": ["probe"],
            "env": {name: os.environ[name] for name in names},
            "priority": 1,
            "timeout": _TIMEOUT_SECONDS,
        }

    @functools.cached_property
    def _context(self) -> tuple[str, list[str]]:
        """The CPU's signature, and patterns for the variables that affect a compiler."""
        cpu, patterns = self.engine.run(_CONTEXT)
        return cpu, patterns


def _call_with(function: Any, **names: object) -> Any:
    """Calls a function as if some of its module's globals had other values."""
    function.__globals__.setdefault("__warningregistry__", {})  # A warning then appears only once.
    scope = function.__globals__ | names
    return types.FunctionType(function.__code__, scope, closure=function.__closure__)()


def _passing(isa: Any) -> Any:
    """Returns a mock of an instruction set, whose probes pass at once and are listed in its
    `candidate`. It has a class of its own, as Inductor caches answers by class."""
    candidate = _Candidate(isa, [])

    def check_build(mock: Any, code: str) -> bool:
        candidate.probes.append(_Probe(_copy_as(type(isa), mock), code))
        return True

    members = {"check_build": check_build, "candidate": candidate}
    return _copy_as(type("Passing", (type(isa),), members), isa)


def _copy_as(kind: type, isa: Any) -> Any:
    twin = copy.copy(isa)
    twin.__class__ = kind
    return twin


def _step(words: list[str], status: str) -> dict[object, str]:
    return {**dict(enumerate(words, 1)), "status": f"probe/{status}"}


def _has_passed(artifact: Artifact, status: str) -> bool:
    return int((artifact.path() / status).read_text()) == 0


def _builder(probe: _Probe, name: str, source: str, folder: str) -> Any:
    options = cpp_builder.CppTorchOptions(vec_isa=probe.isa, warning_all=False)
    return cpp_builder.CppBuilder(name, [source], options, folder)


def _has_markers() -> bool:
    """Says whether this PyTorch records a load. Those that do also have other keys for probes."""
    return hasattr(cpu_vec_isa.VecISA, "_probe_load")


def _library_of(probe: _Probe) -> Path:
    """Writes a probe's source to Inductor's folder, and returns where its library belongs."""
    flags = probe.isa.build_arch_flags() if _has_markers() else probe.isa._arch_flags
    extra = cpu_vec_isa._get_isa_dry_compile_fingerprint(flags)
    _, source = codecache.write(probe.code, "cpp", extra=extra)
    return Path(source).with_suffix(".so")


def _marker_of(library: Path) -> Path:
    return library.with_suffix(".so.load_ok")


def _has_inductors_answer(library: Path) -> bool:
    """Says whether Inductor itself has passed a probe, so that to run it would slow a warm start."""
    return library.exists() and _content_of(_marker_of(library)) == b""


def _content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _put(path: Path, content: bytes) -> None:
    if _content_of(path) != content:
        codecache.write_atomic(str(path), content)
