"""Runs Triton's front end, which is the only part of a compile that needs the user's function. Its
result is plain data, from which kiln_triton_compiler.py makes the binary in any process.

A worker imports this file, and so does a Python host, as kiln._triton_front. It therefore imports
nothing of kiln's. The result has two parts: the IR as text, and a context, which is this JSON:

  name, place       the function's name, and its "file:line"
  triton, home      Triton's version and folder, which the worker's must match
  target, options   as for triton.compile, with every option spelt out
  language, stage   the source's language, and the first stage to run on the IR
  knobs             the values that Python has given Triton's knobs, by group and name
  hash              the source's hash, if Triton will name a folder of dumps or overrides by it
  parameters        the arguments of a launch, as kernel.json has them
  strict            whether a kernel that kiln cannot launch is an error
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import filter_traceback, make_backend

ROOT = os.path.dirname(triton.__file__) + os.sep  # The names of Triton's files start with this.
HOME = os.path.realpath(ROOT)

# The stages read these groups of knobs. The others are for launching, caching and profiling.
KNOB_GROUPS = ("compilation", "language", "runtime", "nvidia", "amd")

# A call of a kernel passes these knobs to the compiler as options.
OPTION_KNOBS = ("instrumentation_mode", "fpsan_homomorphic_casts")

Options = Mapping[str, Any]
Parameter = dict[str, Any]


class Unsupported(Exception):
    """Says why a compile cannot be finished in another process."""


def target_of(arch: str) -> Any:
    """Returns Triton's target for an architecture such as "sm_90" or "gfx942"."""
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:].removesuffix("a")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def arch_of(target: Any) -> str:
    """Returns kiln's name for a target's architecture."""
    if target.backend not in ("cuda", "hip"):
        raise Unsupported(f"kiln does not compile for Triton's backend '{target.backend}'")
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def place_of(function: Any, line: int = 1) -> str:
    """Returns "file:line" for a line of a function, counted from its `def` as Triton counts."""
    starts = [text.lstrip().startswith("def ") for text in function.raw_src]
    first = function.starting_line_number + starts.index(True)
    return f"{function.fn.__code__.co_filename}:{first + line - 1}"


def with_knobs(function: Any, options: Options) -> dict[str, Any]:
    """Returns the options with which Triton would compile a call of `function` that has these."""
    group = knobs.compilation
    implied = {name: getattr(group, name) for name in OPTION_KNOBS if hasattr(group, name)}
    debug = options.get("debug", function.debug) or knobs.runtime.debug
    return {**implied, **options, "debug": debug}


def _leaves(source: Any, path: tuple[int, ...], name: str, kind: Any) -> Iterator[Parameter]:
    """Yields what a launch passes for the parameter, or the item of a tuple, that is at `path`."""
    if path in source.constants or kind == "constexpr":
        return
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from _leaves(source, (*path, index), f"{name}[{index}]", item)
        return
    divisor = dict(source.attrs.get(path, ())).get("tt.divisibility", 1)
    spelt = "i1" if kind == "u1" else kind.replace(" ", "")
    yield {"name": name, "type": spelt, "multiple_of": divisor}


def _parameters(source: Any) -> list[Parameter]:
    return [
        leaf
        for index, name in enumerate(source.fn.arg_names)
        for leaf in _leaves(source, (index,), name, source.signature.get(name, "constexpr"))
    ]


def _knobs() -> dict[str, dict[str, Any]]:
    """Returns the knobs that a worker would not find in its environment."""
    found: dict[str, dict[str, Any]] = {}
    for name in KNOB_GROUPS:
        group = getattr(knobs, name)
        known = group.knob_descriptors
        found[name] = {key: value for key, value in vars(group).items() if key in known}
    # Triton reads this variable only once, as it is imported.
    found["compilation"]["instrumentation_mode"] = knobs.compilation.instrumentation_mode
    # An artifact has every stage.
    found["compilation"].pop("store_binary_only", None)
    # A job has a home and a current folder of its own.
    found["cache"] = {}
    if knobs.compilation.dump_ir:
        found["cache"]["dump_dir"] = os.path.abspath(knobs.cache.dump_dir)
    if knobs.compilation.override:
        found["cache"]["override_dir"] = os.path.abspath(knobs.cache.override_dir)
    return found


def _with_absolute_paths(parsed: Any) -> dict[str, Any]:
    options = dict(vars(parsed))
    options["extern_libs"] = [(name, os.path.abspath(path)) for name, path in parsed.extern_libs]
    if options.get("ir_override"):
        options["ir_override"] = os.path.abspath(options["ir_override"])
    return options


def _is_tritons(function: Any) -> bool:
    """Says whether a function's code is in Triton's own files."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return bool(code and code.co_filename.startswith(ROOT))


def variables() -> list[str]:
    """Returns the names of the variables that are set, and that this Triton's stages read."""
    groups = [getattr(knobs, name) for name in KNOB_GROUPS]
    names = {knob.key for group in groups for knob in group.knob_descriptors.values()}
    return sorted({*get_cache_invalidating_env_vars(), *names.intersection(os.environ)})


class Compile:
    """The arguments of one call of triton.compile, whose `source` is an ASTSource."""

    def __init__(self, source: Any, target: Any, options: Options | None) -> None:
        self.source = source
        self.target = target
        self.backend = make_backend(target)
        self.options = self.backend.parse_options({**(options or {}), **source.parse_options()})

    def lower(self) -> str:
        """Runs the front end, and returns the IR. A mistake raises Triton's own error."""
        context = ir.context()
        ir.load_dialects(context)
        self.backend.load_dialects(context)
        functions = self.backend.get_codegen_implementation(self.options)
        modules = self.backend.get_module_map()
        try:
            return str(self.source.make_ir(self.target, self.options, functions, modules, context))
        except Exception as failure:
            filter_traceback(failure)
            raise

    def context(self, strict: bool, parameters: list[Parameter]) -> str:
        """Returns all that the stages need besides the IR."""
        source = self.source
        is_named_by_hash = knobs.compilation.dump_ir or knobs.compilation.override
        context = {
            "name": source.name,
            "place": place_of(source.fn) if strict else "",
            "triton": triton.__version__,
            "home": HOME,
            "target": vars(self.target),
            "options": _with_absolute_paths(self.options),
            "language": source.language.name,
            "stage": source.ext,
            "knobs": _knobs(),
            "hash": source.hash() if is_named_by_hash else "",
            "parameters": parameters,
            "strict": strict,
        }
        try:
            return json.dumps(context, sort_keys=True, default=os.fspath)
        except TypeError as failure:
            raise Unsupported(f"an option or a knob is not plain data: {failure}") from None

    def request(self, lower: Callable[[], str], strict: bool = False) -> dict[str, Any]:
        """Returns the request with which the triton backend runs the stages.

        `lower` is the method of that name, or a cached form of it. With `strict`, a kernel that
        kiln cannot launch fails to build, and otherwise only to load.
        """
        arch = arch_of(self.target)
        lowered = {
            "stages": " ".join(self._stages()),
            "context": self.context(strict, _parameters(self.source)),
            "words": "\n".join(self._words()),
            "variables": " ".join(variables()),
            "ir": lower(),
        }
        return {"kernel": self.source.name, "arch": arch, "lowered": lowered}

    def _stages(self) -> list[str]:
        """Returns the names of the stages. Raises Unsupported if they would use something that only
        this process has."""
        backend = self.backend
        if getattr(knobs.runtime, "add_stages_inspection_hook", None):
            raise Unsupported("knobs.runtime.add_stages_inspection_hook changes Triton's stages")
        registry = sys.modules.get("triton._instrumentation")
        if getattr(backend, "instrumentation", None) or getattr(registry, "_callbacks", None):
            raise Unsupported("a profiler has added its passes to Triton's")
        if "gsan" in getattr(self.options, "instrumentation_mode", ""):
            raise Unsupported("Triton's global sanitizer needs the device as it compiles")
        stages: dict[str, object] = {}
        backend.add_stages(stages, self.options, self.source.language)
        methods = [name for name in dir(backend) if name.startswith("make_")]
        if not all(_is_tritons(getattr(backend, name)) for name in ("add_stages", *methods)):
            raise Unsupported("the program has replaced one of Triton's stages")
        names = list(stages)
        return names[names.index(self.source.ext) :]

    def _words(self) -> list[str]:
        """Spells out the simple types, constants and options, as the words of a job. The job does
        not need them, but kiln.explain can then name the one that changed."""
        source = self.source
        names = source.fn.arg_names
        constants = {names[path[0]]: x for path, x in source.constants.items() if len(path) == 1}
        tables = {"signature": source.signature, "constants": constants}
        return [
            f"{table}.{name}={value!r}"
            for table, values in (*tables.items(), ("options", vars(self.options)))
            for name, value in values.items()
            if type(value) in (bool, int, float, str) and value != "constexpr"
        ]
