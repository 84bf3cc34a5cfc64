"""Runs a Triton kernel on the CPU, in Triton's own interpreter."""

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
from kiln_triton_kernels import Argument, Request
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _scalar(kind: str, value: Any) -> Any:
    """Left to itself, the interpreter would choose a type by the value."""
    dtype = tl.str_to_ty(kind, None)
    if kind == "bf16":  # NumPy lacks it, so it is held as bits.
        value = numpy.float32(value).view(numpy.uint32) >> 16
    data = numpy.array([value], interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _descriptor(kind: str, tensor: kiln_arrays.Tensor, padding: str, rounds: bool) -> Any:
    array, block = tensor.array, json.loads(kind[kind.index("[") : -1])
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
    """A descriptor takes three of a call's values, and an argument that is known takes none."""
    value: Any = values.pop(0) if argument.value is None else argument.value
    if argument.type.startswith("tensordesc"):
        return _descriptor(argument.type, value, values.pop(0), values.pop(0))
    is_memory = isinstance(value, kiln_arrays.Tensor)
    return _scalar(argument.type, value.array.ctypes.data if is_memory else value)


def _constants(kernel: kernels.Kernel) -> dict[str, Any]:
    """The interpreter would make a tensor of any number whose parameter is not annotated."""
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
    chain = kernels.causes(failure)
    places = [
        f"{frame.filename}:{frame.lineno}: "
        for each in chain
        for frame in traceback.extract_tb(each.__traceback__)
        if not kernels.is_tritons(frame.filename) and "-packages/numpy/" not in frame.filename
    ]
    return f"{places[-1]}{type(chain[-1]).__name__}: {chain[-1]}"


def _allow_loops() -> None:
    """Triton 3.6 takes a loop's bound by int() of an array, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


class Interpreter:
    def __init__(self) -> None:
        if triton.__version__.startswith(("3.6.", "3.7.")):
            _allow_loops()

    def build(self, request: Request) -> None:
        Path("kernel.json").write_text(json.dumps(kernels.load(request).describe()))

    def launch(self, request: Request) -> None:
        with kiln_arrays.arguments() as (grid, *values):
            kernel = kernels.load(request)
            arguments = {each.name: _take(each, values) for each in kernel.arguments}
            try:
                kernel.function[tuple(grid)](**arguments, **_constants(kernel))
            except interpreter.InterpreterError as failure:
                raise kiln_modules.Refusal(_explain(failure)) from None
