"""Finds a request's Triton kernel in its module, and gives each of the kernel's parameters a type
or a constant value. The compiler and the interpreter both start from the result."""

from __future__ import annotations

import inspect
import math
import os
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import kiln_triton_modules as modules
import triton
from kiln_modules import Refusal
from kiln_triton_front import place_of
from kiln_triton_modules import Request, constant
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass
class Argument:
    """A parameter that is not compiled in. If it has a `value`, a launch does not give one."""

    name: str
    type: str
    multiple_of: int = 1
    value: float | None = None

    def describe(self) -> dict[str, Any]:
        return {field: value for field, value in vars(self).items() if value is not None}


@dataclass
class Kernel:
    """A function under @triton.jit, whose parameters are each an argument or a constant."""

    function: Any
    arguments: list[Argument]
    constants: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        return describe(self.function.__name__, [each.describe() for each in self.arguments])


def describe(name: str, parameters: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields of kernel.json that do not depend on an architecture."""
    return {
        "name": name,
        "triton": triton.__version__,
        "parameters": parameters,
        "rounds_descriptors": hasattr(TensorDescriptor, "round_f32_to_tf32"),
    }


def declaration_of(function: Any) -> JITFunction:
    """Returns a function as a JITFunction, which knows its parameters. An interpreted function
    keeps the decorator's options, but does not read them."""
    if isinstance(function, JITFunction):
        return function
    return JITFunction(function.fn, **function.kwargs)


def _find(module: ModuleType, name: str) -> Any:
    """Returns the module's kernel `name`, or fails with a list of the kernels that it has."""
    found = {key: each for key, each in vars(module).items() if isinstance(each, KernelInterface)}
    if name not in found:
        names = ", ".join(sorted(found)) or "no function under @triton.jit"
        raise Refusal(f"{module.__file__} has no kernel '{name}'; it has: {names}")
    function = found[name]
    while isinstance(function.fn, KernelInterface):  # Unwrap an autotuner or heuristics.
        function = function.fn
    return function


def _check_names(function: JITFunction, request: Request) -> None:
    """Raises ValueError if the request names a parameter that the function lacks, or if kiln.jit's
    `parameters` leave one out or have another order."""
    names = function.arg_names
    listed = request.get("parameters")
    if listed is not None:
        needed = [each.name for each in function.params if each.name in listed or _is_needed(each)]
        if listed != needed:
            raise ValueError(
                f"takes ({', '.join(names)}), but `parameters` has ({', '.join(listed)})"
            )
    for table in ("signature", "constants"):
        for name in request[table].keys() - names:
            raise ValueError(f"has no parameter '{name}' for `{table}`; it has: {', '.join(names)}")


def _is_needed(parameter: Any) -> bool:
    """Says whether a parameter has no default."""
    return parameter.default is inspect.Parameter.empty


def _argument(parameter: Any, given: str) -> Argument:
    """Returns the argument for a parameter whose type in the signature is `given`, or "". As in
    Triton, a number's annotation overrides that type."""
    kind, _, multiple = given.partition(":")
    annotated = re.sub("u1$", "i1", parameter.annotation_type)
    if not kind or (annotated and "*" not in annotated + kind):
        kind = annotated
    if parameter.is_const and kind.startswith("*") and not kind.startswith("*k"):
        kind = "*k" + kind[1:]
    declines = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
    is_divisible = multiple and kind[0] in "*iu" and not declines
    return Argument(parameter.name, kind, int(multiple) if is_divisible else 1)


def _keeps_type(parameter: Any, kind: str, value: Any) -> bool:
    """Says whether a 1 or a boolean that has a type must stay an argument, and not be compiled in.

    kiln.jit gives such a value with its type, and it becomes a constant only where that changes
    nothing. Python's 1 acts as an i32, except in the interpreter, and ~True is -2.
    """
    if value not in (0, 1):
        return False
    acts_differently = kind != "i32" or os.environ.get("TRITON_INTERPRET")
    return bool(acts_differently or parameter.do_not_specialize or parameter.annotation_type)


def _type_of(value: object) -> str:
    """Returns the type that Triton gives a number, or "" for anything else. That includes an
    infinity and an integer which a double would round, as kernel.json cannot hold those."""
    if isinstance(value, bool):
        return "i1"
    if isinstance(value, int) and abs(value) < 2**53:
        return "i32" if -(2**31) <= value < 2**31 else "i64"
    return "fp32" if isinstance(value, float) and math.isfinite(value) else ""


def _bind_default(kernel: Kernel, parameter: Any) -> None:
    """Binds a parameter that has been left out. As in Triton, a number is an argument like any
    other, unless it is a tl.constexpr."""
    value = parameter.default
    kind = _type_of(value)
    is_one = kind == "i32" and value == 1 and not _keeps_type(parameter, kind, value)
    if parameter.is_constexpr or is_one or not kind:
        kernel.constants[parameter.name] = value
        return
    is_multiple = kind in ("i32", "i64") and value % 16 == 0
    kernel.arguments.append(_argument(parameter, kind + ":16" if is_multiple else kind))
    kernel.arguments[-1].value = value


def _bind(kernel: Kernel, parameter: Any, request: Request) -> None:
    """Adds a parameter to the kernel's constants or to its arguments, or raises ValueError."""
    name = parameter.name
    values = request["constants"]
    kind = request["signature"].get(name, "")
    is_typed = kind not in ("", "none")
    if parameter.is_constexpr and is_typed:
        remedy = "declare it `constant`" if "parameters" in request else "put it in `constants`"
        raise ValueError(f"takes '{name}' as a tl.constexpr: {remedy}")
    if kind == "none":
        kernel.constants[name] = None
    elif name in values and not (is_typed and _keeps_type(parameter, kind, values[name])):
        kernel.constants[name] = constant(values[name])
    elif not is_typed and not _is_needed(parameter):
        _bind_default(kernel, parameter)
    elif is_typed or parameter.annotation_type:
        kernel.arguments.append(_argument(parameter, kind))
        kernel.arguments[-1].value = values.get(name)
    else:
        lack = "a value in `constants`" if parameter.is_constexpr else "a type in `signature`"
        raise ValueError(f"needs {lack} for '{name}'")


def _bind_all(function: Any, request: Request) -> Kernel:
    kernel = Kernel(function, [], {})
    declaration = declaration_of(function)
    try:
        if declaration.is_gluon():
            raise ValueError("is written in Gluon, which kiln does not compile")
        _check_names(declaration, request)
        for parameter in declaration.params:
            _bind(kernel, parameter, request)
    except ValueError as mistake:
        raise Refusal(f"{place_of(declaration)}: {function.__name__} {mistake}") from None
    return kernel


def load(request: Request) -> Kernel:
    """Returns the request's kernel, with all of its parameters bound."""
    function = _find(modules.load(request), request["kernel"])
    return _bind_all(function, request)


def causes(failure: BaseException) -> list[BaseException]:
    """Returns an exception and those that it was raised from, outermost first."""
    return [failure, *(causes(failure.__cause__) if failure.__cause__ else [])]


def is_tritons(path: str) -> bool:
    """Says whether a file is part of Triton itself."""
    return path.startswith(modules.TRITON + os.sep)
