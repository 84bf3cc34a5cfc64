"""Has kiln build and cache the C++ kernels of torch.compile.

Inductor, PyTorch's compiler, has no public hook for its C++ builds. So `install` replaces the
private CppCodeCache.load_async, and fits only one version of PyTorch. It also wraps two more of
Inductor's functions, only to start some builds earlier.
"""

import ast
import contextlib
import functools
import inspect
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import codecache, compile_fx, config, cpp_builder, cpu_vec_isa, exc
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from . import Artifact, CompileError, Engine, Future, default_engine
from ._patches import Patches

# Each kernel's Python binding includes these at its end, where a precompiled header cannot help.
# They are included at the start as well.
_BINDING_HEADERS = ("Python.h", "sstream")

# Python never unloads a module, so the artifacts of loaded modules stay pinned.
_loaded: dict[str, Artifact] = {}


def install(patches: Patches, engine: Engine | None) -> None:
    """Makes Inductor get its C++ libraries from `engine`, or from the default engine."""

    def load_async(
        cls: Any,
        main_code: str,
        device_type: str = "cpu",
        submit_fn: object = None,
        extra_flags: Sequence[str] = (),
        optimized_code: str | None = None,
        needs_vec_isa: bool | None = None,
        kernel_needs_vec_isa: bool | None = None,
    ) -> Callable[[], Any]:
        codecache._set_gpu_runtime_env()
        submit = functools.partial((engine or default_engine()).submit, "cpp")
        request = functools.partial(
            _request, cls, device=device_type, extra_flags=tuple(extra_flags)
        )
        objects = []
        if optimized_code:
            kernels = request(optimized_code, needs_isa=kernel_needs_vec_isa, compile_only=True)
            objects.append(submit(**kernels, output="object"))
        is_glue = optimized_code is not None or device_type != "cpu"
        code = _with_binding_headers(cls, main_code, device_type)
        future = submit(
            **request(code, needs_isa=needs_vec_isa, min_optimize=is_glue), objects=objects
        )
        return functools.cache(lambda: _load(cls, future))

    _check_fit(load_async)
    patches.put(codecache.CppCodeCache, "load_async", classmethod(load_async))
    _precede(patches, compile_fx, "run_pre_grad_passes", functools.partial(_begin_header, engine))
    _precede(patches, PythonWrapperCodegen, "define_kernel", _begin_kernel)


def _precede(patches: Patches, owner: object, name: str, head_start: Callable[..., None]) -> None:
    """Makes `head_start` run before each call of a function, with the same arguments.

    Its errors are ignored, since the work is done again, and fails again, when a kernel is needed.
    """

    def hook(original: Callable[..., Any], *arguments: object, **named: object) -> Any:
        with contextlib.suppress(Exception):
            head_start(*arguments, **named)
        return original(*arguments, **named)

    patches.wrap(owner, name, hook)


def _begin_header(engine: Engine | None, graph: object, inputs: Sequence[object]) -> None:
    """Starts to precompile the kernels' header. Inductor is about to spend seconds lowering a graph
    that it has not cached, and its settings for that graph are already in force."""
    devices = {each.device.type for each in inputs if isinstance(each, torch.Tensor)}
    if devices == {"cpu"} and config.cpu_backend == "cpp" and not config.cpp_wrapper:
        cache = codecache.CppPythonBindingsCodeCache
        code = _with_binding_headers(cache, "", "cpu")
        codecache._set_gpu_runtime_env()
        request = _request(cache, code, "cpu", None, extra_flags=(), min_optimize=False)
        (engine or default_engine()).warm("cpp", **request)


def _begin_kernel(wrapper: object, name: str, body: str, *_: object, **__: object) -> None:
    """Starts to build a kernel as soon as Inductor has written it. Inductor itself asks for a
    graph's kernels only when it has written them all, by running the Python text in each `body`."""
    if body.startswith("async_compile.cpp_pybinding("):
        call: Any = ast.parse(body, mode="eval").body
        codecache.CppPythonBindingsCodeCache.load_pybinding_async(*map(ast.literal_eval, call.args))


def _check_fit(replacement: Callable[..., object]) -> None:
    """Raises an error unless this PyTorch has the expected hook, which changes in most releases."""
    ours = list(inspect.signature(replacement).parameters)[1:]
    if list(inspect.signature(codecache.CppCodeCache.load_async).parameters) != ours:
        raise AttributeError("CppCodeCache.load_async has other parameters")


def _request(
    cache: Any, code: str, device: str, needs_isa: bool | None, **options: object
) -> dict[str, object]:
    """Returns a "cpp" request with the flags that Inductor's `cache` would use for these
    options."""
    is_vectorised = codecache._resolve_needs_vec_isa(device.split(":")[0], code, needs_isa)
    isa = cpu_vec_isa.pick_vec_isa() if is_vectorised else cpu_vec_isa.invalid_vec_isa
    context = config.get_hash(), tuple(os.environb.items())
    compiler, flags = _command(cache, context, device_type=device, vec_isa=isa, **options)
    return {
        "name": "inductor",
        "source": code,
        "compiler": compiler,
        "flags": flags,
        "defaults": False,
        "group": True,
    }


@functools.lru_cache
def _command(cache: Any, context: object, **options: object) -> tuple[list[str], list[str]]:
    """Returns Inductor's compiler and flags. Working them out takes longer than a cache hit does,
    so they are cached. `context` is only part of that cache's key."""
    chosen = cpp_builder.CppTorchDeviceOptions(**cache.cpp_compile_command_flags, **options)
    builder = cpp_builder.CppBuilder(name="OUTPUT", sources="SOURCE", BuildOption=chosen)
    words = shlex.split(builder.get_command_line())
    source = words.index("SOURCE")
    output = words.index(builder.get_target_file_path())
    # The flags are all that follows the source, except for "-o OUTPUT".
    flags = words[source + 1 : output - 1] + words[output + 1 :]
    # Inductor shows no warnings, and its headers would fill each kernel's log with them.
    return words[:source], [flag for flag in flags if flag not in ("-c", "-shared")] + ["-w"]


def _with_binding_headers(cache: Any, code: str, device: str) -> str:
    """Prefixes the code with the headers that its binding needs, so that they are precompiled."""
    header = cache._get_uncompiled_header(device)
    if cache is not codecache.CppPythonBindingsCodeCache or not header:
        return code
    includes = "".join(f"#include <{name}>\n" for name in (header, *_BINDING_HEADERS))
    return f"{includes}#line 1\n{code}"


def _load(cache: Any, future: Future) -> Any:
    """Waits for a build and imports it. A compile error becomes Inductor's own exception."""
    try:
        artifact = future.result()
    except CompileError as error:
        raise exc.CppCompileError([error.command], error.log) from None
    # PyTorch reuses a module by its key, so that must change whenever the code does.
    _loaded[artifact.digest] = artifact
    return cache._load_library(str(artifact.path()), artifact.digest)
