"""Registers a kiln.jit kernel as a PyTorch custom operator.

torch.compile cannot look inside a kernel. It needs the operator's schema, which says what is
written, and a function that makes the outputs without running anything. Both are derived here from
the kernel's parameters. A write that the schema leaves out would give wrong results silently, so the
first launch is checked for one.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

import torch

from . import JitKernel, UsageError
from ._launches import Grid

Rule: TypeAlias = Callable[[dict[str, Any]], Any]

_SCHEMA_TYPES = {
    torch.Tensor: "Tensor", int: "SymInt", float: "float", complex: "complex", bool: "bool",
    str: "str",
}  # fmt: skip
_KINDS: dict[str, type] = {
    "pointer": torch.Tensor, "integer": int, "float": float, "complex": complex, "boolean": bool,
}  # fmt: skip


def custom_op(
    name: str,
    kernel: JitKernel,
    grid: Grid,
    *,
    mutates: Iterable[str] = (),
    outputs: Mapping[str, str | Rule] | None = None,
    computed: Mapping[str, Rule] | None = None,
    types: Mapping[str, type] | None = None,
) -> Any:
    """Registers `kernel` as the operator `name`, such as "mine::add", and returns the operator.

    `grid` is the grid of each launch. `mutates` names the tensors that the kernel writes in place.
    `outputs` maps each tensor that the operator makes and returns to the name of a tensor that it
    is like, or to a function that makes it. `computed` maps other parameters to functions that give
    their values. All these functions get a dictionary of the arguments.

    The operator takes the kernel's remaining parameters. One with no declared type or default is a
    tensor, or an int if it is a constant, unless `types` says otherwise.
    """
    if not isinstance(kernel, JitKernel):
        raise TypeError(f"custom_op needs a kernel from kiln.jit, not {type(kernel).__name__}")
    written = [mutates] if isinstance(mutates, str) else list(mutates)
    operator = _Operator(name, kernel, grid, written, outputs or {}, computed or {}, types or {})
    registered = torch.library.custom_op(
        name, operator.run, mutates_args=written, schema=operator.schema()
    )
    registered.register_fake(operator.pretend)
    return registered


def _infer_type(parameter: dict[str, Any]) -> type:
    if parameter.get("kind"):
        return _KINDS[parameter["kind"]]
    if "default" in parameter:
        return type(parameter["default"])
    return int if parameter["constant"] else torch.Tensor


def _fits_schema(default: object) -> bool:
    """Whether PyTorch can read a default back from its `repr`."""
    if isinstance(default, float):
        return math.isfinite(default)
    return isinstance(default, str) or isinstance(default, int) and default < 2**63


def _bytes_of(tensor: Any) -> Any:
    """Views a contiguous tensor as bytes, in which a NaN equals itself."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class _Operator:
    """The arguments of `custom_op`, and the functions that PyTorch is given."""

    def __init__(
        self,
        name: str,
        kernel: JitKernel,
        grid: Grid,
        mutates: list[str],
        outputs: Mapping[str, str | Rule],
        computed: Mapping[str, Rule],
        types: Mapping[str, type],
    ) -> None:
        self._name = name
        self._kernel = kernel
        self._grid = grid
        self._mutates = mutates
        self._outputs = dict(outputs)
        self._computed = dict(computed)
        described = {each["name"]: each for each in kernel._bridge.call("parameters_of", kernel)}
        for each in [*mutates, *outputs, *computed, *types]:
            if each not in described:
                self._reject(f"the kernel has no parameter '{each}', only {', '.join(described)}")
        for each in [*mutates, *outputs]:
            if described[each].get("is_read_only"):
                self._reject(f"the kernel cannot write '{each}', which it declares as const")
        # These have the type of each of the operator's own parameters, and any default.
        self._types: dict[str, type] = {}
        self._defaults: dict[str, object] = {}
        self._optional: set[str] = set()
        for each, parameter in described.items():
            if each not in outputs and each not in computed:
                self._types[each] = types.get(each) or _infer_type(parameter)
                if parameter["is_optional"]:
                    self._optional.add(each)
                    self._defaults[each] = None
                elif _fits_schema(parameter.get("default")):
                    is_float = self._types[each] is float
                    default = parameter["default"]
                    self._defaults[each] = float(default) if is_float else default
                else:  # A schema can give defaults only to its last parameters.
                    self._defaults.clear()
        # These are the tensors that the kernel has not yet been seen to leave unchanged.
        tensors = {each for each, kind in self._types.items() if kind is torch.Tensor}
        self._unverified = frozenset(tensors.difference(mutates))
        self._check()

    def _reject(self, mistake: str) -> NoReturn:
        raise UsageError("usage", f"{self._name}: {mistake}")

    def _check(self) -> None:
        if self._name.count("::") != 1:
            self._reject('an operator is named as "namespace::name"')
        if not (self._mutates or self._outputs):
            self._reject("say what the kernel writes, in `mutates` or `outputs`")
        for name, kind in self._types.items():
            if kind not in _SCHEMA_TYPES:
                self._reject(f"'{name}' must be a Tensor, a number, bool or str, not {kind!r}")
        likes = [each for each in self._outputs.values() if not callable(each)]
        for name in [*self._mutates, *likes]:
            if self._types.get(name) is not torch.Tensor:
                self._reject(f"'{name}' is not one of the tensors that the operator takes")

    def schema(self) -> str:
        declarations: list[str] = []
        for name, kind in self._types.items():
            alias = f"(a{len(declarations)}!)" if name in self._mutates else ""
            optional = "?" if name in self._optional else ""
            default = f"={self._defaults[name]!r}" if name in self._defaults else ""
            declarations.append(f"{_SCHEMA_TYPES[kind]}{alias}{optional} {name}{default}")
        results = ", ".join(["Tensor"] * len(self._outputs))
        return f"({', '.join(declarations)}) -> ({results})"

    def pretend(self, *arguments: object, **named: object) -> object:
        """Makes the outputs, and runs nothing."""
        return self._result(self._prepare(self._bind(arguments, named)))

    def run(self, *arguments: object, **named: object) -> object:
        given = self._bind(arguments, named)
        values = self._prepare(given)
        copies = self._copy_unverified(values)
        self._kernel[self._grid](**values)
        for name, copy in copies.items():
            if not torch.equal(_bytes_of(values[name]), copy):
                self._reject(f"the kernel has written '{name}', so `mutates` must list it")
            self._unverified -= {name}
        for name in self._mutates:
            if given[name] is not None and not given[name].is_contiguous():
                given[name].copy_(values[name])
        return self._result(values)

    def _copy_unverified(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the bytes of each tensor that the kernel must not write, unless an earlier launch
        has shown that it does not. A tensor that shares memory with a written one may change."""
        copies = {}
        for name in self._unverified:
            tensor = values[name]
            if tensor is None or not tensor.numel():
                continue
            # A comparison waits for the GPU, which is not allowed while a graph is being captured.
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                continue
            written = [values[each] for each in self._mutates if values[each] is not None]
            memory = tensor.untyped_storage().data_ptr()
            if all(each.untyped_storage().data_ptr() != memory for each in written):
                copies[name] = _bytes_of(tensor).clone()
        return copies

    def _bind(self, arguments: tuple[object, ...], named: dict[str, object]) -> dict[str, Any]:
        return self._defaults | dict(zip(self._types, arguments, strict=False)) | named

    def _prepare(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the kernel's arguments. A kernel has only a tensor's address, and torch.compile
        chooses strides as it likes, so the kernel is given contiguous tensors."""
        values = {
            name: value.detach().contiguous() if isinstance(value, torch.Tensor) else value
            for name, value in given.items()
        }
        for name, rule in self._outputs.items():
            made = rule(values) if callable(rule) else values[rule].new_empty(values[rule].shape)
            if not isinstance(made, torch.Tensor):
                raise TypeError(f"{self._name}: '{name}' is a Tensor, not {type(made).__name__}")
            values[name] = made.contiguous()
        for name, compute in self._computed.items():
            values[name] = compute(values)
        return values

    def _result(self, values: dict[str, Any]) -> object:
        results = tuple(values[name] for name in self._outputs)
        return results[0] if len(results) == 1 else results or None
