"""Has kiln build and cache the C++ libraries of torch.compile.

Inductor's CppCodeCache.load_async still runs, and works out each library's key, commands and path.
It compiles nothing until the function that it returns is called. This part records the commands,
and returns a Library (_inductor_libraries.py) in place of that function.
"""

import ast
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._inductor import async_compile, codecache, compile_fx, cpp_builder
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from . import Engine
from ._inductor_libraries import Command, Library, Queue, is_inductors_own
from ._patches import Patches

# These are the arguments of each CppBuilder that this thread's load_async has made so far.
_builders: contextvars.ContextVar[list[dict[str, Any]]] = contextvars.ContextVar("builders")


def install(patches: Patches, engine: Engine | None) -> None:
    """Makes Inductor get its C++ libraries from `engine`, or from the default engine."""
    base = codecache.CppCodeCache
    # Any other subclass, such as Halide's, may build from files that its own steps have yet to make.
    caches = (base, codecache.CppPythonBindingsCodeCache, codecache.CppWrapperCodeCache)
    unordered = (None, async_compile.AsyncCompile.submit)
    original = base.load_async.__func__
    signature = _signature(original, "cls", "submit_fn")
    of_builder = _signature(
        cpp_builder.CppBuilder.__init__, "self", "sources", "BuildOption", "output_dir"
    )
    _signature(codecache._precompile_header, "header")
    _signature(codecache.write_atomic)
    _signature(base._load_library, "path", "key")
    _signature(async_compile.get_compile_threads)
    queue = Queue(engine)

    def load_async(cls: Any, /, *arguments: object, **named: object) -> Any:
        call = signature.bind(cls, *arguments, **named)
        if cls not in caches or call.arguments.pop("submit_fn", None) not in unordered:
            return original(cls, *arguments, **named)
        builders: list[dict[str, Any]] = []
        token = _builders.set(builders)
        try:
            original_load = original(*call.args, **call.kwargs)
        finally:
            _builders.reset(token)
        return _library_for(queue, cls, builders, original_load)

    def note_builder(initialise: Callable[..., None], *arguments: object, **named: object) -> None:
        initialise(*arguments, **named)
        builders = _builders.get(None)
        if builders is None:
            return
        given = of_builder.bind(*arguments, **named).arguments
        if given.get("output_dir"):
            builders.append(given)
        else:
            # This builder spells out the key. Any before it were for the probes of the CPU.
            builders.clear()

    patches.put(base, "load_async", classmethod(load_async))
    patches.wrap(cpp_builder.CppBuilder, "__init__", note_builder)
    patches.wrap(codecache, "_precompile_header", _skip_header)
    patches.precede(compile_fx, "run_pre_grad_passes", lambda *_: queue.begin_header())
    patches.precede(PythonWrapperCodegen, "define_kernel", functools.partial(_note_kernel, queue))
    patches.precede(PythonWrapperCodegen, "generate", lambda *_: queue.flush_early(True))


def _signature(function: Callable[..., Any], *needed: str) -> inspect.Signature:
    """Returns a function's signature, or raises an error if it lacks a parameter."""
    signature = inspect.signature(function)
    for name in needed:
        if name not in signature.parameters:
            raise AttributeError(f"{function.__qualname__} has no parameter '{name}'")
    return signature


def _skip_header(
    precompile: Callable[..., str], header: str, *rest: object, **named: object
) -> str:
    """Makes a recorded command include a header's text, in place of Inductor's precompiled form."""
    return precompile(header, *rest, **named) if _builders.get(None) is None else header


def _library_for(
    queue: Queue, cache: Any, builders: list[dict[str, Any]], original_load: Any
) -> Any:
    """Returns the function that is to load a library, given Inductor's own."""
    # Inductor returns the same function for a key until its caches are cleared.
    library = getattr(original_load, "kiln_library", None)
    if library:
        library.renew()
        return library
    try:
        commands = [
            Command.of(each["self"], each["sources"], each["BuildOption"].precompiled_header)
            for each in builders
        ]
        if not commands or is_inductors_own(commands[-1].output):
            return original_load
        original_load.kiln_library = Library(queue, cache, commands, original_load)
    except (AttributeError, ValueError, OSError):
        return original_load  # The commands do not have the form that kiln knows.
    return original_load.kiln_library


def _note_kernel(queue: Queue, wrapper: object, name: str, body: str, *_: object) -> None:
    """Asks for a kernel as soon as Inductor has written it. Inductor itself asks only when it has
    written the whole graph, by running the Python text in each `body`."""
    if body.startswith("async_compile.cpp_pybinding("):
        call: Any = ast.parse(body, mode="eval").body
        codecache.CppPythonBindingsCodeCache.load_pybinding_async(*map(ast.literal_eval, call.args))
        queue.flush_early(is_complete=False)
