"""The worker's script for nvgemm.lua."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
from types import ModuleType
from typing import Any

import kiln_cutedsl
import kiln_modules
from kiln_hosted import Argument, Metadata, Order
from kiln_modules import Refusal

# The one family of operators that cannot be imported without PyTorch, and takes all others with it.
NEEDS_TORCH = "cutlass.operators.providers.cutedsl.gemm.sm107_dense_blockscaled_gemm"
DEFAULT_ALIGN = 16
NAMES_SHOWN = 5


def warm(packages: str) -> None:
    os.environ["CUTLASS_OPERATORS_USE_TVM_FFI"] = "0"  # Its objects have no header.
    kiln_cutedsl.warm(packages)
    if not importlib.util.find_spec("torch"):
        sys.modules[NEEDS_TORCH] = ModuleType(NEEDS_TORCH)
    kiln_modules.need("cutlass.operators", packages)


def operand(argument: Argument) -> Any:
    """A tensor with no memory, which the package itself makes only from one of PyTorch's. As there,
    its sizes choose the operator, and what is compiled takes any."""
    from cutlass.operators.utils.tensor import TensorWrapper

    sizes = [size for size in argument.shape or () if isinstance(size, int)]
    if not sizes or len(sizes) != len(argument.shape or ()):
        raise Refusal("nvgemm's arguments are tensors, with a typical problem's sizes as numbers")
    order, align = kiln_cutedsl.densest_first(argument), argument.align or DEFAULT_ALIGN
    strides = [math.prod(sizes[j] for j in order[: order.index(i)]) for i in range(len(sizes))]
    any_size = argument._replace(shape=("size",) * len(sizes), align=align)
    tensor = TensorWrapper.__new__(TensorWrapper)
    tensor.compile_time_tensor = kiln_cutedsl.fake_tensor(any_size)
    tensor._runtime_tensor, tensor._shape, tensor._stride = None, tuple(sizes), tuple(strides)
    tensor._alignment_bytes = tensor._data_ptr = align
    return tensor


class Device:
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


def compile_entry(entry: Any, order: Order) -> Metadata:
    import cutlass.operators
    import cutlass.utils

    arch = order.settings["arch"]
    target = arch.removeprefix("sm_")
    cutlass.utils.HardwareInfo = lambda: Device(order.settings.get("multiprocessors"))
    problem = entry(*map(operand, order.arguments or ()), **order.constants)
    if not isinstance(problem, cutlass.operators.RuntimeArguments):
        raise Refusal(f"{order.entry} must return GemmArguments, not {type(problem).__name__}")
    fitting = cutlass.operators.get_operators(problem, target_sm=target)
    operators = {each.metadata.operator_name: each for each in fitting}
    name = choose(operators, order.settings["operator"], arch)
    compiled = operators[name].compile(problem, target_sm=target).compiled_obj
    return {**kiln_cutedsl.export(compiled, order), "operator": name, "operators": list(operators)}


def job(_verb: str, origin: str) -> None:
    kiln_cutedsl.build(origin, compile_entry)
