"""Compiles a Triton kernel for a GPU that need not be present, starting from the result of the front
end (kiln_triton_front.py). Beside Triton's own files it writes kernel.json, which has all that
launcher.lua needs to launch the kernel without Triton."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kiln_reports
import kiln_triton_front as front
import kiln_triton_kernels as kernels
import triton
import triton.runtime.cache
from kiln_modules import Refusal
from kiln_triton_kernels import Kernel
from kiln_triton_modules import Request, constant, keyed_variables_only
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction

# A request that has been through the front end is staged under these names.
STAGED_IR = "lowered.mlir"
STAGED_CONTEXT = "lowered.json"

Context = dict[str, Any]

# These are the limits for one block, by a pattern of architectures. On any other architecture,
# only the launch finds that a kernel is too big. Shared memory is in KiB.
SHARED_LIMITS = {
    "sm_75|gfx9(0.|4.)|gfx1[01]..|gfx120.": 64,
    "sm_7[02]": 96,
    "sm_8[69]|sm_12[01]": 99,
    "gfx950": 160,
    "sm_8[07]": 163,
    "sm_90|sm_10[013]|sm_110": 227,
}
TENSOR_MEMORY_LIMITS = {"sm_10[013]|sm_110": 512}
THREADS_LIMIT = 1024

# These fields of Triton's metadata go into kernel.json. Not every vendor or version has them all.
LAUNCH_DEFAULTS = {
    "num_warps": 1,
    "num_stages": 0,
    "num_ctas": 1,
    "warp_size": 32,
    "shared": 0,
    "global_scratch_size": 0,
    "global_scratch_align": 1,
    "profile_scratch_size": 0,
    "profile_scratch_align": 1,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
}

# The worker compiles this IR first, so that each job finds the stages' lazy set-up already done.
WARM_UP = "module { tt.func public @warm_up() { tt.return } }"


class MockCache:
    """Takes the place of Triton's cache. It always misses, and it writes each file in one folder,
    under the name that the file has as an output."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def manager(self, key: str, **debugging: bool) -> Any:
        """Leaves Triton its own manager for dumping and overriding stages."""
        return triton.runtime.cache.FileCacheManager(key, **debugging) if debugging else self

    def get_group(self, name: str) -> None:
        pass

    def put_group(self, name: str, group: dict[str, str]) -> None:
        pass

    def get_file(self, name: str) -> str:
        suffix = Path(name).suffix
        return str(Path(self.folder, "triton.json" if suffix == ".json" else "kernel" + suffix))

    def put(self, data: Any, name: str, binary: bool = True) -> str:
        path = self.get_file(name)
        Path(path).write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return path


class LoweredSource(ASTSource):  # type: ignore[misc]
    """Gives `triton.compile` the front end's result where it expects a function. Given the path of
    the IR instead, Triton would skip the first stage."""

    def __init__(self, path: Path, context: Context) -> None:
        self.path = path
        self.name = context["name"]
        self.ext = context["stage"]
        self.language = Language[context["language"]]
        self.digest: str = context["hash"] or hashlib.sha256(path.read_bytes()).hexdigest()

    def hash(self) -> str:
        return self.digest

    def make_ir(self, target: Any, options: Any, functions: Any, modules: Any, context: Any) -> Any:
        module = ir.parse_mlir_module(str(self.path), context)
        module.context = context
        return module


class MockDriver:
    """Is Triton's driver, if there is one, but for another target."""

    def __init__(self, target: Any) -> None:
        self.get_current_target = lambda: target

    def __getattr__(self, name: str) -> Any:
        return getattr(triton.runtime.driver.default, name)


@contextlib.contextmanager
def _targeting(target: Any) -> Iterator[None]:
    """Makes tl.target_info describe a target, and not this machine's GPU."""
    drivers = triton.runtime.driver
    before = dict(vars(drivers))
    drivers.set_active(MockDriver(target))
    try:
        yield
    finally:
        vars(drivers).update(before)


def _source(kernel: Kernel) -> ASTSource:
    """Returns the kernel with its types, constants and divisors, as `triton.compile` takes it."""
    names = kernel.function.arg_names
    types = dict.fromkeys(names, "constexpr") | {each.name: each.type for each in kernel.arguments}
    hints = {
        (names.index(each.name),): [["tt.divisibility", each.multiple_of]]
        for each in kernel.arguments
        if each.multiple_of > 1
    }
    return ASTSource(kernel.function, types, kernel.constants, hints)


def _explain(failure: CompilationError) -> str:
    """Returns the cause at the last place in the user's code, and then the calls that led there."""
    # An error has its function's text, and nothing else that says which function that is.
    gc.unfreeze()  # The worker's objects would otherwise be left out.
    functions = {id(each.src): each for each in gc.get_objects() if type(each) is JITFunction}
    places = []
    cause = ""
    for each in kernels.causes(failure):
        if not isinstance(each, CompilationError):
            cause = f"{type(each).__name__}: {each}"
            break
        cause = each.error_message or cause or type(each).__name__
        function = functions.get(id(each.src))
        line = getattr(each.node, "lineno", 1)
        if function and not kernels.is_tritons(function.fn.__code__.co_filename):
            places.append((front.place_of(function, line), each.src.split("\n")[line - 1]))
    if not places:
        return str(failure)
    notes = [cause] + ["called from here"] * (len(places) - 1)
    return "\n".join(f"{at}: {note}\n{text}" for (at, text), note in zip(reversed(places), notes))


def _die_if_killed(failure: PTXASError) -> None:
    """Dies of the signal that killed ptxas, if one did. An ordinary failure would be cached."""
    ending = failure.__context__
    if isinstance(ending, subprocess.CalledProcessError) and ending.returncode < 0:
        os.kill(os.getpid(), -ending.returncode)


def _limit(limits: dict[str, int], arch: str) -> float:
    return next((limits[archs] for archs in limits if re.fullmatch(archs, arch)), float("inf"))


def _check_resources(reported: dict[str, Any], arch: str) -> None:
    """Raises ValueError if the kernel needs more of something than the architecture has."""
    for resource, needed, limit in (
        ("bytes of shared memory", reported["shared"], _limit(SHARED_LIMITS, arch) * 1024),
        ("columns of tensor memory", reported.get("tmem_size"), _limit(TENSOR_MEMORY_LIMITS, arch)),
        ("threads", reported["num_warps"] * reported["warp_size"], THREADS_LIMIT),
    ):
        if (needed or 0) > limit:
            remedy = "use smaller blocks, or fewer stages or warps"
            raise ValueError(f"needs {needed} {resource}, and {arch} has {limit}: {remedy}")


def _add_tensor_maps(parameters: list[dict[str, Any]], reported: dict[str, Any], arch: str) -> None:
    """Gives each descriptor the layout of its tensor map, if the kernel takes tensor maps."""
    descriptors = [each for each in parameters if each["type"].startswith("tensordesc")]
    for parameter, tensor_map in zip(descriptors, reported.get("tensordesc_meta") or []):
        if "swizzle" not in tensor_map:
            remedy = "make them in the kernel"
            raise ValueError(f"takes descriptors, which kiln cannot make for {arch}: {remedy}")
        parameter["tensor_map"] = tensor_map


def _sizes_in_ptx(text: str) -> list[int]:
    """Returns the bytes of each of the entry point's parameters."""
    declared = text.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param.*? \.[busf](\d+) [^\[\n]*(?:\[(\d+))?", declared)
    return [(int(bits) + 7) // 8 * int(count or 1) for bits, count in found]


def _sizes_in_amdgcn(text: str) -> list[int]:
    """Returns the same, without the hidden parameters that the driver supplies."""
    return list(map(int, re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", text)))


def _describe(compiled: Any, context: Context, arch: str) -> dict[str, Any]:
    """Returns the content of kernel.json. If kiln cannot launch the kernel, `unfit` says why."""
    reported = compiled.metadata._asdict()
    texts = compiled.asm
    sizes = _sizes_in_ptx(texts["ptx"]) if "ptx" in texts else _sizes_in_amdgcn(texts["amdgcn"])
    metadata = kernels.describe(context["name"], context["parameters"])
    metadata |= {"symbol": reported["name"], "arch": arch, "sizes": sizes}
    metadata |= {name: reported.get(name) or default for name, default in LAUNCH_DEFAULTS.items()}
    try:
        _check_resources(reported, arch)
        _add_tensor_maps(metadata["parameters"], reported, arch)
    except ValueError as reason:
        metadata["unfit"] = f"{context['name']} {reason}"
    return metadata


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _adopt(context: Context) -> tuple[Any, dict[str, Any]]:
    """Sets Triton's knobs as they were for the front end, and returns the target and the options.
    Fails if this process would not compile as the front end's would have."""
    if (context["triton"], context["home"]) != (triton.__version__, front.HOME):
        raise Refusal(
            f"the caller has Triton {context['triton']} in {context['home']}, but the worker has "
            f"{triton.__version__} in {front.HOME}: set KILN_PYTHON to the caller's Python"
        )
    for group, values in context["knobs"].items():
        vars(getattr(triton.knobs, group)).update(values)
    target = GPUTarget(**context["target"])
    options = {name: _as_tuples(value) for name, value in context["options"].items()}
    for name, value in vars(make_backend(target).parse_options(dict(options))).items():
        if value != options[name]:
            raise Refusal(
                f"Triton's option '{name}' is {options[name]!r} for the caller, but {value!r} in "
                "the worker: set Triton's variables before it is imported"
            )
    return target, options


class Compiler:
    """Builds kernels for one architecture."""

    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.target = front.target_of(arch)
        self.known_options = vars(make_backend(self.target).parse_options({}))
        # The original would hash all of Triton, to make a key that nothing here uses.
        triton.runtime.cache.triton_key = lambda: ""
        self._warm_up()

    def _warm_up(self) -> None:
        """If the user's variables make every compile fail, each job is left to report that. If
        they ask for a dump, that must not start with this kernel's."""
        if any("DUMP" in name for name in front.variables()):
            return
        context = {"name": "warm_up", "stage": "ttir", "language": "TRITON", "hash": "warm_up"}
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
            Path(folder, STAGED_IR).write_text(WARM_UP)
            triton.knobs.cache.manager_class = MockCache(folder).manager
            triton.compile(LoweredSource(Path(folder, STAGED_IR), context), self.target)

    def _options(self, kernel: Kernel, given: dict[str, Any]) -> dict[str, Any]:
        for name in given.keys() - self.known_options.keys():
            names = ", ".join(sorted(self.known_options))
            raise Refusal(f"Triton has no option '{name}' for {self.arch}; it has: {names}")
        options = {name: constant(value) for name, value in given.items()}
        return front.with_knobs(kernel.function, options)

    def _lower(self, kernel: Kernel, request: Request) -> None:
        """Writes the front end's result in the request's folder."""
        folder = request.get("folder", ".")
        work = front.Compile(
            _source(kernel), self.target, self._options(kernel, request["options"])
        )
        context = work.context(strict=True, parameters=kernel.describe()["parameters"])
        Path(folder, STAGED_CONTEXT).write_text(context)
        try:
            with _targeting(self.target):
                Path(folder, STAGED_IR).write_text(work.lower())
        except CompilationError as failure:
            raise Refusal(_explain(failure)) from None

    def build(self, request: Request) -> None:
        """Runs the front end on a kernel of the request's module, and then compiles the result."""
        with keyed_variables_only():
            self._lower(kernels.load(request), request)
        self.finish(request.get("folder", "."))

    def finish(self, folder: str) -> None:
        """Compiles the front end's result, which is in a folder."""
        context = json.loads(Path(folder, STAGED_CONTEXT).read_text())
        target, options = _adopt(context)
        # LLVM reads libraries such as libdevice by itself.
        kiln_reports.uses(*dict(options.get("extern_libs") or ()).values())
        if triton.knobs.compilation.always_compile:
            Path(folder, "kiln-not-kept").write_text("TRITON_ALWAYS_COMPILE is set")
        triton.knobs.cache.manager_class = MockCache(folder).manager
        source = LoweredSource(Path(folder, STAGED_IR), context)
        try:
            compiled = triton.compile(source, target, options)
        except PTXASError as failure:
            _die_if_killed(failure)
            raise
        metadata = _describe(compiled, context, self.arch)
        if "unfit" in metadata and context["strict"]:
            raise Refusal(f"{context['place']}: {metadata['unfit']}")
        Path(folder, "kernel.json").write_text(json.dumps(metadata))
