"""Runs a Triton kernel on the CPU, in Triton's own interpreter. It gives each argument the type
that a compiled kernel would have, and stops any access outside the arguments' memory."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any

import kiln_arrays
import kiln_modules
import kiln_triton_kernels as kernels
import numpy
import triton
import triton.language as tl
from kiln_triton_kernels import Argument
from kiln_triton_modules import Request, keyed_variables_only
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _scalar(kind: str, value: Any) -> Any:
    """Returns a scalar of a given type. The interpreter itself would choose a type by the value."""
    dtype = tl.str_to_ty(kind, None)
    if kind == "bf16":  # NumPy lacks bf16, so the interpreter holds its bits.
        value = numpy.float32(value).view(numpy.uint32) >> 16
    data = numpy.array([value], interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _descriptor(kind: str, tensor: kiln_arrays.Tensor, padding: str, rounds: bool) -> Any:
    """Returns the interpreter's descriptor for a type such as "tensordesc<fp16[64,64]>"."""
    array = tensor.array
    block = json.loads(kind[kind.index("[") : -1])
    strides = [_scalar("i64", stride // array.itemsize) for stride in array.strides[:-1]]
    descriptor = TritonSemantic(interpreter.interpreter_builder).make_tensor_descriptor(
        _scalar("*" + tensor.type, array.ctypes.data),
        [_scalar("i32", size) for size in array.shape],
        [*strides, tl.constexpr(1)],
        [tl.constexpr(size) for size in block],
        padding,
    )
    descriptor.handle.round_f32_to_tf32 = rounds
    return descriptor


def _take(argument: Argument, values: list[Any]) -> Any:
    """Makes an argument from the next of a call's values, which it removes from the list. A
    descriptor takes three values, and an argument whose value is known takes none."""
    value: Any = values.pop(0) if argument.value is None else argument.value
    if argument.type.startswith("tensordesc"):
        return _descriptor(argument.type, value, values.pop(0), values.pop(0))
    is_memory = isinstance(value, kiln_arrays.Tensor)
    return _scalar(argument.type, value.array.ctypes.data if is_memory else value)


def _constants(kernel: kernels.Kernel) -> dict[str, Any]:
    """Returns the kernel's constants. A number whose parameter is not annotated is wrapped in
    tl.constexpr, since the interpreter would make a tensor of it."""
    plain = [
        each.name
        for each in kernels.declaration_of(kernel.function).params
        if not each.is_constexpr
    ]
    return {
        name: tl.constexpr(value) if name in plain and isinstance(value, (int, float)) else value
        for name, value in kernel.constants.items()
    }


def _explain(failure: BaseException) -> str:
    """Returns a failure's root cause, at the last place in the user's code."""
    chain = kernels.causes(failure)
    places = [
        f"{frame.filename}:{frame.lineno}: "
        for each in chain
        for frame in traceback.extract_tb(each.__traceback__)
        if not (kernels.is_tritons(frame.filename) or frame.filename == __file__)
        and "-packages/numpy/" not in frame.filename
    ]
    return f"{places[-1]}{type(chain[-1]).__name__}: {chain[-1]}"


def _allow_loops() -> None:
    """Works around Triton 3.6 and 3.7, which take a loop's bound by int() of an array. NumPy
    forbids that from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _check_accesses(values: list[Any]) -> None:
    """Checks each load, store and atomic against the arguments' memory. The interpreter itself
    reads and writes whatever addresses it is given."""
    tensors = [each for each in values if isinstance(each, kiln_arrays.Tensor)]
    spans = [(each.array.ctypes.data - each.offset, len(each.storage)) for each in tensors]
    builder = interpreter.interpreter_builder

    def wrap(method: str, pointers_at: int, mask_at: int | None) -> None:
        """Wraps a method whose pointers and mask are at those positions among its arguments."""
        access = getattr(builder, method)

        def checked(*given: Any, **hints: Any) -> Any:
            addresses = given[pointers_at].data
            is_safe = numpy.False_ if mask_at is None else numpy.equal(given[mask_at].data, 0)
            for start, size in spans:
                is_safe = is_safe | ((addresses >= start) & (addresses < start + size))
            if not numpy.all(is_safe):
                raise IndexError("this reaches outside the memory of the kernel's arguments")
            return access(*given, **hints)

        setattr(builder, method, checked)

    wrap("create_masked_load", 0, 1)
    wrap("create_masked_store", 0, 2)
    wrap("create_atomic_rmw", 1, 3)
    wrap("create_atomic_cas", 0, None)


class Interpreter:
    """Checks kernels and runs them."""

    def __init__(self) -> None:
        if triton.__version__.startswith(("3.6.", "3.7.")):
            _allow_loops()

    def build(self, request: Request) -> None:
        """Checks the request's kernel against its signature, and writes kernel.json."""
        with keyed_variables_only():
            kernel = kernels.load(request)
        Path("kernel.json").write_text(json.dumps(kernel.describe()))

    def launch(self, request: Request) -> None:
        """Runs the kernel on the grid and the arguments that interpreter.lua sends."""
        with kiln_arrays.arguments() as (grid, *values):
            kernel = kernels.load(request)
            _check_accesses(values)
            arguments = {each.name: _take(each, values) for each in kernel.arguments}
            try:
                kernel.function[tuple(grid)](**arguments, **_constants(kernel))
            except interpreter.InterpreterError as failure:
                raise kiln_modules.Refusal(_explain(failure)) from None
