"""Drives NVIDIA's CuTe DSL for the scripts of cutedsl and nvgemm. It makes tensors that have no
memory to compile against, exports the result for C, and rewords the DSL's errors."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import kiln_modules
import kiln_reports
import kiln_requests
from kiln_modules import Refusal
from kiln_requests import Argument, Metadata, Request

# These are the DSL's names for kiln's types.
TYPES = {
    "i1": "Boolean",
    **{f"i{bits}": f"Int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"Uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"Float{bits}" for bits in (16, 32, 64)},
    "bf16": "BFloat16",
    "fp8e4nv": "Float8E4M3FN",
    "fp8e5": "Float8E5M2",
}

# These match the terminal colours in the DSL's errors, and the lines that quote source.
COLOUR = re.compile(r"\x1b\[[\d;]*m")
EXCERPT = re.compile(r"\n *(-->|\d* *\|).*")


def warm(packages: str) -> None:
    """Imports the DSL. `packages` is what an error says to install."""
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",  # What the DSL could learn from a device is not in the key.
        CUTE_DSL_DISABLE_FILE_CACHING="1",
        CUTE_DSL_DUMP_DIR=".",  # This is each job's folder. The default would be the worker's.
    )
    kiln_reports.trust("cutlass")
    kiln_modules.need("cutlass.cute.export.aot_config", packages)


def numeric_type(argument: Argument) -> Any:
    """Returns the DSL's class for an argument's numbers."""
    import cutlass

    return getattr(cutlass, argument.type_among(TYPES))


def densest_first(argument: Argument) -> list[int]:
    """Returns a tensor's dimensions by increasing stride. Its layout concerns only the last two."""
    dimensions = list(reversed(range(len(argument.shape or ()))))
    if argument.layout == "column":
        dimensions[:2] = reversed(dimensions[:2])
    return dimensions


def fake_tensor(argument: Argument) -> Any:
    """Returns a dense tensor with no memory. A named size is left open, but in the densest
    dimension it must keep each row aligned."""
    from cutlass import cute

    dtype = numeric_type(argument)
    dimensions = densest_first(argument)
    multiple = max(1, (argument.align or 0) // max(1, dtype.width // 8))
    shape = [
        cute.sym_int(divisibility=multiple if i == dimensions[0] else 1)
        if isinstance(size, str)
        else size
        for i, size in enumerate(argument.shape or ())
    ]
    ranks = tuple(dimensions.index(i) for i in range(len(shape)))
    return cute.runtime.make_fake_compact_tensor(
        dtype, tuple(shape), stride_order=ranks, assumed_align=argument.align
    )


def export(compiled: Any, request: Request) -> Metadata:
    """Writes kernel.o and kernel.h, and returns what is needed to link and call them."""
    from cutlass.cute.export import aot_config

    prefix = request.settings["prefix"]
    compiled.export_to_c(file_path=".", file_name="kernel", function_prefix=prefix)
    runtime = aot_config.get_lib_paths()[0]
    return {"arch": request.settings["arch"], "prefix": prefix, "runtime": runtime}


def _reword(error: Any) -> BaseException:
    """Returns one of the DSL's errors without colour, and with the user's file and line first."""
    text = COLOUR.sub("", str(error)).strip()
    if not error.filename:
        return RuntimeError(text).with_traceback(error.__traceback__)
    if error.filename.startswith(kiln_modules.PLUGINS):
        return Refusal(EXCERPT.sub("", text))
    return Refusal(f"{error.filename}:{error.line}: {text}")


def build(origin: str, compile_entry: Callable[[Any, Request], Metadata]) -> None:
    """Reads the job's request, and builds it as `kiln_requests.build` does."""
    from cutlass.base_dsl import Arch
    from cutlass.base_dsl.common import DSLBaseError

    request = kiln_requests.read()
    if request.settings and request.settings["arch"] not in Arch.__members__:
        known = ", ".join(Arch.__members__)
        raise Refusal(f"the CuTe DSL has no arch {request.settings['arch']}; it has: {known}")
    try:
        kiln_requests.build(request, origin, compile_entry)
    except DSLBaseError as error:
        raise _reword(error) from None
