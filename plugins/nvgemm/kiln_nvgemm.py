"""The worker's script for the nvgemm backend. The entry point turns mock tensors into a problem,
and the script compiles one of the operators in `cutlass.operators` that can solve it."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
from types import ModuleType
from typing import Any

import kiln_cute
import kiln_modules
from kiln_modules import Refusal
from kiln_requests import Argument, Metadata, Request

# This family of operators cannot be imported without PyTorch, and its failure would hide all the
# others. So it is replaced by an empty module where there is no PyTorch.
NEEDS_TORCH = "cutlass.operators.providers.cutedsl.gemm.sm107_dense_blockscaled_gemm"
DEFAULT_ALIGN = 16
NAMES_SHOWN = 5  # An error lists this many of the operators that fit.


def warm(packages: str) -> None:
    os.environ["CUTLASS_OPERATORS_USE_TVM_FFI"] = "0"  # TVM FFI's objects have no header.
    kiln_cute.warm(packages)
    if not importlib.util.find_spec("torch"):
        sys.modules[NEEDS_TORCH] = ModuleType(NEEDS_TORCH)
    kiln_modules.need("cutlass.operators", packages)


def operand(argument: Argument) -> Any:
    """Returns a tensor with no memory. The package itself makes one only from a PyTorch tensor, so
    this sets the same private fields. The sizes choose the operator, which then takes any sizes."""
    from cutlass.operators.utils.tensor import TensorWrapper

    sizes = [size for size in argument.shape or () if isinstance(size, int)]
    if not sizes or len(sizes) != len(argument.shape or ()):
        raise Refusal("nvgemm's arguments are tensors, with a typical problem's sizes as numbers")
    align = argument.align or DEFAULT_ALIGN
    axes = kiln_cute.densest_first(argument)
    strides = [math.prod(sizes[j] for j in axes[: axes.index(i)]) for i in range(len(sizes))]
    any_size = argument._replace(shape=("size",) * len(sizes), align=align)
    tensor = TensorWrapper.__new__(TensorWrapper)
    tensor.compile_time_tensor = kiln_cute.fake_tensor(any_size)
    tensor._runtime_tensor = None
    tensor._shape = tuple(sizes)
    tensor._stride = tuple(strides)
    tensor._alignment_bytes = align
    tensor._data_ptr = align  # Any aligned address will do.
    return tensor


class MockHardware:
    """Answers the one question that operators ask of the hardware as they are compiled."""

    def __init__(self, multiprocessors: int | None) -> None:
        self.multiprocessors = multiprocessors

    def get_max_active_clusters(self, cluster_size: int) -> int:
        if self.multiprocessors is None:
            raise Refusal(
                "this operator is persistent, so it needs the option 'multiprocessors': "
                "the number that the device has, such as 132 for an H100 SXM"
            )
        return max(1, self.multiprocessors // cluster_size)


def choose(operators: dict[str, Any], wanted: str, arch: str) -> str:
    """Returns the operator named `wanted`, or else the first whose name contains it."""
    if not operators:
        raise Refusal(f"no operator for {arch} takes these types, layouts, sizes and alignments")
    if wanted in operators:
        return wanted
    for name in operators:
        if wanted in name:
            return name
    some = "\n  ".join(list(operators)[:NAMES_SHOWN])
    raise Refusal(
        f"no operator has '{wanted}' in its name; {len(operators)} fit, such as:\n  {some}"
    )


def compile_entry(entry: Any, request: Request) -> Metadata:
    import cutlass.operators
    import cutlass.utils

    arch = request.settings["arch"]
    target = arch.removeprefix("sm_")
    cutlass.utils.HardwareInfo = lambda: MockHardware(request.settings.get("multiprocessors"))
    problem = entry(*map(operand, request.arguments or ()), **request.constants)
    if not isinstance(problem, cutlass.operators.RuntimeArguments):
        raise Refusal(f"{request.entry} must return GemmArguments, not {type(problem).__name__}")
    fitting = cutlass.operators.get_operators(problem, target_sm=target)
    operators = {each.metadata.operator_name: each for each in fitting}
    name = choose(operators, request.settings["operator"], arch)
    compiled = operators[name].compile(problem, target_sm=target).compiled_obj
    return {**kiln_cute.export(compiled, request), "operator": name, "operators": list(operators)}


def job(_action: str, origin: str) -> None:
    kiln_cute.build(origin, compile_entry)
