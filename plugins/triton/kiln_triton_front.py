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
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import filter_traceback, make_backend

HOME = os.path.dirname(os.path.realpath(triton.__file__))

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
        found[name] = {key: x for key, x in vars(group).items() if key in group.knob_descriptors}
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


def parse(source: Any, target: Any, options: Options | None) -> tuple[Any, Any]:
    """Returns Triton's backend for a target, and the backend's form of the options."""
    backend = make_backend(target)
    return backend, backend.parse_options({**(options or {}), **source.parse_options()})


def _with_absolute_paths(parsed: Any) -> dict[str, Any]:
    options = dict(vars(parsed))
    options["extern_libs"] = [(name, os.path.abspath(path)) for name, path in parsed.extern_libs]
    if options.get("ir_override"):
        options["ir_override"] = os.path.abspath(options["ir_override"])
    return options


def context_of(
    source: Any,
    target: Any,
    options: Options | None,
    *,
    strict: bool = False,
    parameters: list[Parameter] | None = None,
) -> str:
    """Returns all that a compile needs besides the IR. The arguments are `request_for`'s."""
    _, parsed = parse(source, target, options)
    is_named_by_hash = knobs.compilation.dump_ir or knobs.compilation.override
    context = {
        "name": source.name,
        "place": place_of(source.fn) if strict else "",
        "triton": triton.__version__,
        "home": HOME,
        "target": vars(target),
        "options": _with_absolute_paths(parsed),
        "language": source.language.name,
        "stage": source.ext,
        "knobs": _knobs(),
        "hash": source.hash() if is_named_by_hash else "",
        "parameters": _parameters(source) if parameters is None else parameters,
        "strict": strict,
    }
    try:
        return json.dumps(context, sort_keys=True, default=os.fspath)
    except TypeError as failure:
        raise Unsupported(f"an option or a knob is not plain data: {failure}") from None


def lower(source: Any, target: Any, options: Options | None) -> str:
    """Runs the front end, and returns the IR. A mistake in the kernel raises Triton's own error."""
    backend, parsed = parse(source, target, options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(parsed)
    try:
        return str(source.make_ir(target, parsed, functions, backend.get_module_map(), context))
    except Exception as failure:
        filter_traceback(failure)
        raise


def _check_portable(backend: Any, parsed: Any) -> None:
    """Raises Unsupported if the stages would use something that only this process has."""
    if getattr(knobs.runtime, "add_stages_inspection_hook", None):
        raise Unsupported("knobs.runtime.add_stages_inspection_hook changes Triton's stages")
    registry = sys.modules.get("triton._instrumentation")
    if getattr(backend, "instrumentation", None) or getattr(registry, "_callbacks", None):
        raise Unsupported("a profiler has added its passes to Triton's")
    if "gsan" in getattr(parsed, "instrumentation_mode", ""):
        raise Unsupported("Triton's global sanitizer needs the device as it compiles")


def _words(source: Any, parsed: Any) -> list[str]:
    """Spells out the simple types, constants and options, as the words of a job. The job does not
    need them, but kiln.explain can then name the one that changed."""
    names = source.fn.arg_names
    constants = {names[path[0]]: x for path, x in source.constants.items() if len(path) == 1}
    tables = {"signature": source.signature, "constants": constants, "options": vars(parsed)}
    return [
        f"{table}.{name}={json.dumps(value)}"
        for table, values in tables.items()
        for name, value in sorted(values.items())
        if type(value) in (bool, int, float, str) and value != "constexpr"
    ]


def request_for(
    source: Any,
    target: Any,
    options: Options | None,
    *,
    strict: bool = False,
    parameters: list[Parameter] | None = None,
    lower: Callable[[Any, Any, Options | None], str] = lower,
) -> dict[str, Any]:
    """Runs the front end, and returns the request with which the triton backend does the rest.

    `source`, `target` and `options` are those of triton.compile, and `source` is an ASTSource. With
    `strict`, a kernel that kiln cannot launch fails to build, and otherwise only to load.
    `parameters` describes a launch's arguments, in place of what the signature says. `lower` may be
    a cached form of the function with that name.
    """
    arch = arch_of(target)
    backend, parsed = parse(source, target, options)
    _check_portable(backend, parsed)
    stages: dict[str, object] = {}
    backend.add_stages(stages, parsed, source.language)
    names = list(stages)
    lowered = {
        "context": context_of(source, target, options, strict=strict, parameters=parameters),
        "ir": lower(source, target, options),
        "stages": names[names.index(source.ext) :],
        "words": _words(source, parsed),
    }
    return {"kernel": source.name, "arch": arch, "lowered": lowered}


def warm_request(target: Any) -> dict[str, Any]:
    """Returns a request for kiln.warm, which starts the worker that `request_for`'s will use."""
    lowered = {"context": "", "ir": "", "stages": ["binary"]}
    return {"kernel": "", "arch": arch_of(target), "lowered": lowered}
