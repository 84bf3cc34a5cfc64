"""The worker's script for the pallas backend. A `build` job traces the entry point with
`jax.export`, and a `call` job runs such an export on the caller's memory."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import kiln_arrays
import kiln_modules
import kiln_reports
import kiln_requests
from kiln_modules import Refusal
from kiln_requests import Argument, Metadata, Request

# These are JAX's names for kiln's types.
TYPES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
}
KILN_TYPES = {theirs: ours for ours, theirs in TYPES.items()}

# JAX exports a call to Triton only when told to, as it may not run under another version of JAX.
TRITON_CALL = "__gpu$xla.gpu.triton"


def warm(packages: str) -> None:
    """Imports JAX, but traces nothing: the first trace starts threads, which a fork would lose."""
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    kiln_reports.trust("jax", "jaxlib")
    for module in ("jax.experimental.pallas.tpu", "jax.extend", "flatbuffers"):
        kiln_modules.need(module, packages)


def mock(argument: Argument, scope: Any) -> Any:
    """Returns the shape and type to trace with. Named sizes become symbols in `scope`."""
    import jax

    if argument.layout != "row":
        raise Refusal("pallas takes only the layout row")
    shape = jax.export.symbolic_shape(", ".join(map(str, argument.shape or ())), scope=scope)
    return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(argument.type_among(TYPES)))


def describe(value: Any) -> dict[str, Any]:
    """Returns an abstract value's type and shape, in kiln's terms."""
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return {"type": KILN_TYPES.get(value.dtype.name, value.dtype.name), "shape": shape}


def compile_entry(entry: Any, request: Request) -> Metadata:
    import jax

    platform = request.settings["platform"]
    scope = jax.export.SymbolicScope()
    exported = jax.export.export(
        jax.jit(functools.partial(entry, **request.constants)),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(TRITON_CALL)],
    )(*(mock(argument, scope) for argument in request.arguments or ()))
    Path("kernel.mlir").write_text(exported.mlir_module())
    Path("kernel.jax").write_bytes(exported.serialize())
    return {"platform": platform, "results": [describe(each) for each in exported.out_avals]}


def build(origin: str) -> None:
    import jax
    from jax.experimental.pallas import tpu

    request = kiln_requests.read()
    # This keeps kiln's own frames out of the locations that the export records.
    jax.extend.source_info_util.register_exclusion(kiln_modules.PLUGINS)
    if any(argument.type.endswith("64") for argument in request.arguments or ()):
        jax.config.update("jax_enable_x64", True)  # JAX would silently narrow those types.
    if request.settings.get("platform") == "cpu":
        tpu.set_tpu_interpret_mode(True)  # This overrides `interpret` in every kind of kernel.
    kiln_requests.build(request, origin, compile_entry)


def as_array(value: Any, expected: Any, position: int) -> Any:
    """Returns a view of a tensor, which must have the expected type and any known sizes."""
    wanted = describe(expected)
    if isinstance(value, kiln_arrays.Tensor) and value.type == wanted["type"]:
        array = value.array.view(expected.dtype)
        if not expected.shape and array.size == 1:
            return array.reshape(())
        sizes = zip(wanted["shape"], array.shape)
        if array.ndim == expected.ndim and all(isinstance(a, str) or a == b for a, b in sizes):
            return array
    raise Refusal(f"argument {position} must be {wanted['type']} of shape {wanted['shape']}")


def as_input(value: Any, expected: Any, position: int) -> Any:
    """Is like `as_array`, but also takes a number where a scalar is expected."""
    from jax import numpy

    is_real = numpy.issubdtype(expected.dtype, numpy.floating)
    if not expected.shape and isinstance(value, (int, float) if is_real else int):
        return expected.dtype.type(value)
    return as_array(value, expected, position)


def call(path: str) -> None:
    """Runs an export. The call's arguments are its inputs, and then room for its results."""
    import jax

    jax.config.update("jax_enable_x64", True)
    exported = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    count = len(exported.in_avals)
    total = count + len(exported.out_avals)
    with kiln_arrays.arguments() as values:
        if len(values) != total:
            raise Refusal(f"it takes {total} arguments, the last {total - count} for its results")
        inputs = [as_input(values[i], each, i + 1) for i, each in enumerate(exported.in_avals)]
        # The inputs are copied: JAX may reuse an input's memory for a result, and the caller's
        # memory for a result may overlap an input.
        results = jax.block_until_ready(exported.call(*(each.copy() for each in inputs)))
        for i, result in enumerate(jax.tree.leaves(results), count):
            as_array(values[i], result, i + 1)[...] = result


def job(action: str, path: str) -> None:
    """`path` is the export to call, or the origin of the module to build."""
    if action == "call":
        call(path)
    else:
        build(path)
