"""The worker's script for cutedsl.lua. kiln_nvgemm.py builds on it."""

from __future__ import annotations

import inspect
import os
import re
import shlex
from collections.abc import Callable
from typing import Any

import kiln_hosted
import kiln_modules
from kiln_hosted import Argument, Metadata, Order
from kiln_modules import Refusal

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
EXCERPT = re.compile(r"\n *(-->|\d* *\|).*")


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


def plainly(error: Any) -> BaseException:
    """One of the DSL's errors, without colour and with the user's file and line first."""
    text = COLOUR.sub("", str(error)).strip()
    if not error.filename:
        return RuntimeError(text).with_traceback(error.__traceback__)
    if error.filename.startswith(kiln_modules.HERE):
        return Refusal(EXCERPT.sub("", text))
    return Refusal(f"{error.filename}:{error.line}: {text}")


def build(origin: str, compile_entry: Callable[[Any, Order], Metadata]) -> None:
    from cutlass.base_dsl import Arch
    from cutlass.base_dsl.common import DSLBaseError

    order = kiln_hosted.read_order()
    if order.settings and order.settings["arch"] not in Arch.__members__:
        known = ", ".join(Arch.__members__)
        raise Refusal(f"the CuTe DSL has no arch {order.settings['arch']}; it has: {known}")
    try:
        kiln_hosted.build(order, origin, compile_entry)
    except DSLBaseError as error:
        raise plainly(error) from None


def named_arguments(entry: Any, order: Order) -> dict[str, Any]:
    """The constants, and stand-ins for the other parameters, in whatever order the two come."""
    parameters = inspect.signature(entry).parameters
    others, given = (
        [name for name in parameters if name not in order.constants],
        order.arguments or [],
    )
    if len(given) > len(others):
        raise Refusal(f"{order.entry} has only these arguments: {', '.join(others)}")
    for name in others[: len(given)]:
        if "Constexpr" in str(parameters[name].annotation):  # It would keep the stand-in's value.
            raise Refusal(f"'{name}' is a Constexpr: give it in 'constants'")
    return {**dict(zip(others, map(stand_in, given))), **order.constants}


def compile_entry(entry: Any, order: Order) -> Metadata:
    from cutlass import cute

    flags = order.settings["flags"]
    if "--enable-tvm-ffi" in flags:
        raise Refusal("--enable-tvm-ffi cannot be used: the object is for callers in C")
    options = shlex.join([*flags, "--gpu-arch", order.settings["arch"]])
    return export(cute.compile(entry, **named_arguments(entry, order), options=options), order)


def job(_verb: str, origin: str) -> None:
    build(origin, compile_entry)
