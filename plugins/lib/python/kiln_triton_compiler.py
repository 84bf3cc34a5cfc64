"""Compiles a Triton kernel for a GPU that need not be there, and says how to launch it."""

from __future__ import annotations

import gc
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import kiln_triton_kernels as kernels
import triton
import triton.language as tl
import triton.runtime.cache
from kiln_modules import Refusal
from kiln_triton_kernels import Kernel, Request
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction

# KiB for one block. On any other architecture, it is the launch that finds a kernel too big.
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

# What Triton reports, and what a vendor or version that does not report it has.
LAUNCH_FACTS = {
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


def _rehearsal(x, n):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(x + at, mask=at < n)
    tl.store(x + at, values / tl.sum(tl.exp(values)), mask=at < n)


def _target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:]), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _source(kernel: Kernel) -> ASTSource:
    names = kernel.function.arg_names
    types = dict.fromkeys(names, "constexpr") | {each.name: each.type for each in kernel.arguments}
    hints = {
        (names.index(each.name),): [["tt.divisibility", each.multiple_of]]
        for each in kernel.arguments
        if each.multiple_of > 1
    }
    return ASTSource(kernel.function, types, kernel.constants, hints)


def _explain(failure: CompilationError) -> str:
    """The cause at the last place in the user's code, and then the calls that led there. An error
    holds its function's text, and nothing else that says which function that is."""
    functions = {id(each.src): each for each in gc.get_objects() if type(each) is JITFunction}
    places, cause = [], ""
    for each in kernels.causes(failure):
        if not isinstance(each, CompilationError):
            cause = f"{type(each).__name__}: {each}"
            break
        cause = each.error_message or cause or type(each).__name__
        function, line = functions.get(id(each.src)), getattr(each.node, "lineno", 1)
        if function and not kernels.is_tritons(function.fn.__code__.co_filename):
            places.append((kernels.place_of(function, line), each.src.split("\n")[line - 1]))
    if not places:
        return str(failure)
    notes = [cause] + ["called from here"] * (len(places) - 1)
    return "\n".join(f"{at}: {note}\n{text}" for (at, text), note in zip(reversed(places), notes))


def _share_fate(failure: PTXASError) -> None:
    """A refusal is cached, and that ptxas was killed must not be."""
    ending = failure.__context__
    if isinstance(ending, subprocess.CalledProcessError) and ending.returncode < 0:
        os.kill(os.getpid(), -ending.returncode)


def _limit(limits: dict[str, int], arch: str) -> float:
    return next((limits[archs] for archs in limits if re.fullmatch(archs, arch)), float("inf"))


def _check_resources(kernel: Kernel, facts: dict[str, Any], arch: str) -> None:
    for resource, needed, limit in (
        ("bytes of shared memory", facts["shared"], _limit(SHARED_LIMITS, arch) * 1024),
        ("columns of tensor memory", facts.get("tmem_size"), _limit(TENSOR_MEMORY_LIMITS, arch)),
        ("threads", facts["num_warps"] * facts["warp_size"], THREADS_LIMIT),
    ):
        if (needed or 0) > limit:
            raise Refusal(
                f"{kernels.place_of(kernel.function)}: {kernel.function.__name__} needs {needed} "
                f"{resource}, and {arch} has {limit}: use smaller blocks, or fewer stages or warps"
            )


def _add_tensor_maps(parameters: list[dict[str, Any]], facts: dict[str, Any], arch: str) -> None:
    descriptors = [each for each in parameters if each["type"].startswith("tensordesc")]
    for parameter, tensor_map in zip(descriptors, facts.get("tensordesc_meta") or []):
        if "swizzle" not in tensor_map:
            raise Refusal(
                f"kiln cannot make tensor descriptors for {arch}: make them in the kernel"
            )
        parameter["tensor_map"] = tensor_map


def _sizes_in_ptx(text: str) -> list[int]:
    declared = text.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param.*? \.[busf](\d+) [^\[\n]*(?:\[(\d+))?", declared)
    return [(int(bits) + 7) // 8 * int(count or 1) for bits, count in found]


def _sizes_in_amdgcn(text: str) -> list[int]:
    return list(map(int, re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", text)))


class Compiler:
    def __init__(self, arch: str) -> None:
        self.arch, self.target = arch, _target(arch)
        self.known_options = vars(make_backend(self.target).parse_options({}))
        # This would hash all of Triton, for a cache that here is always empty.
        triton.runtime.cache.triton_key = lambda: ""
        signature = {"x": "*fp32:16", "n": "i32"}
        rehearsal = kernels.bind(triton.jit(_rehearsal), {"signature": signature, "constants": {}})
        with tempfile.TemporaryDirectory() as cache:
            self.compile(rehearsal, {}, cache)

    def compile(self, kernel: Kernel, options: dict[str, Any], cache: str) -> Any:
        for name in options.keys() - self.known_options.keys():
            names = ", ".join(sorted(self.known_options))
            raise Refusal(f"Triton has no option '{name}' for {self.arch}; it has: {names}")
        options = {name: kernels.constant(value) for name, value in options.items()}
        if kernel.function.debug or triton.knobs.runtime.debug:
            options["debug"] = True
        triton.knobs.cache.dir = cache
        try:
            return triton.compile(_source(kernel), self.target, options)
        except CompilationError as failure:
            raise Refusal(_explain(failure)) from None
        except PTXASError as failure:
            _share_fate(failure)
            raise

    def build(self, request: Request) -> None:
        kernel = kernels.load(request)
        compiled = self.compile(kernel, request["options"], os.environ.get("TMPDIR", "."))
        facts, is_cuda = compiled.metadata._asdict(), self.target.backend == "cuda"
        _check_resources(kernel, facts, self.arch)
        binary, assembly = ("cubin", "ptx") if is_cuda else ("hsaco", "amdgcn")
        sizes = (_sizes_in_ptx if is_cuda else _sizes_in_amdgcn)(compiled.asm[assembly])
        metadata = kernel.describe() | {"symbol": facts["name"], "arch": self.arch, "sizes": sizes}
        metadata |= {name: facts.get(name) or default for name, default in LAUNCH_FACTS.items()}
        _add_tensor_maps(metadata["parameters"], facts, self.arch)
        Path("kernel." + binary).write_bytes(compiled.asm[binary])
        Path("kernel." + assembly).write_text(compiled.asm[assembly])
        Path("kernel.json").write_text(json.dumps(metadata))
