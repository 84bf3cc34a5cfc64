"""The worker's script for cutedsl.lua. kiln_nvgemm.py builds on it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import kiln_hosted
import kiln_modules
from kiln_hosted import Argument, Metadata, Order

TYPES = {
    "i1": "Boolean",
    **{f"i{bits}": f"Int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"Uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"Float{bits}" for bits in (16, 32, 64)},
    "bf16": "BFloat16",
    "fp8e4nv": "Float8E4M3FN",
    "fp8e5": "Float8E5M2",
}
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def warm(packages: str) -> None:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",  # What a device would tell is not in the key.
        CUTE_DSL_DISABLE_FILE_CACHING="1",
        CUTE_DSL_DUMP_DIR=".",  # The job's folder, where the default is the worker's.
    )
    kiln_modules.need("cutlass.cute.export.aot_config", packages)


def numeric_type(argument: Argument) -> Any:
    import cutlass

    return getattr(cutlass, argument.type_among(TYPES))


def densest_first(argument: Argument) -> list[int]:
    """A tensor's dimensions, by increasing stride. The layout concerns the last two."""
    dimensions = list(reversed(range(len(argument.shape or ()))))
    if argument.layout == "column":
        dimensions[:2] = reversed(dimensions[:2])
    return dimensions


def fake_tensor(argument: Argument) -> Any:
    from cutlass import cute

    dtype, dimensions = numeric_type(argument), densest_first(argument)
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


def stand_in(argument: Argument) -> Any:
    from cutlass import cute

    if argument.type == "stream":
        return cute.runtime.make_fake_stream()
    return numeric_type(argument)(0) if argument.shape is None else fake_tensor(argument)


def export(compiled: Any, order: Order) -> Metadata:
    from cutlass.cute.export import aot_config

    prefix = order.settings["prefix"]
    compiled.export_to_c(file_path=".", file_name="kernel", function_prefix=prefix)
    runtime = aot_config.get_lib_paths()[0]
    return {"arch": order.settings["arch"], "prefix": prefix, "runtime": runtime}


@contextmanager
def plain_errors() -> Iterator[None]:
    """The DSL's errors are coloured, and have their place on a later line."""
    from cutlass.base_dsl.common import DSLBaseError

    try:
        yield
    except DSLBaseError as error:
        is_placed = error.filename and not error.filename.startswith(kiln_modules.HERE)
        text = f"{error.filename}:{error.line}: {error.message}{error}" if is_placed else str(error)
        raise kiln_modules.Refusal(COLOUR.sub("", text).strip()) from None


def compile_entry(entry: Any, order: Order) -> Metadata:
    from cutlass import cute

    options = shlex.join([*order.settings["flags"], "--gpu-arch", order.settings["arch"]])
    arguments = map(stand_in, order.arguments or ())
    return export(cute.compile(entry, *arguments, **order.constants, options=options), order)


def job(_verb: str, origin: str) -> None:
    with plain_errors():
        kiln_hosted.build(kiln_hosted.read_order(), origin, compile_entry)
