"""Collects the launches of real Triton kernels, from liger-kernel and fla-core, with no GPU.

Each package's own host code runs on CPU tensors, while `kernel[grid](...)` only takes a note. A
test that imports this file at its top runs in the environments `kernels` and `kernels-3.6`.
"""

import contextlib
import copy
import importlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

ARCH = "sm_90"
TARGET = GPUTarget("cuda", 90, 32)
WIDTH, HEADS = 4096, 32  # These are the sizes of a model with seven billion parameters.


@dataclass
class Launch:
    """One `kernel[grid](*arguments, **named)`. The kernel has its decorators."""

    kernel: Any
    grid: Any
    arguments: tuple[Any, ...]
    named: dict[str, Any]

    @property
    def layers(self) -> list[Any]:
        """The kernel's decorators, outermost first, and then its JITFunction."""
        layers = [self.kernel]
        while not isinstance(layers[-1], JITFunction):
            layers.append(layers[-1].fn)
        return layers

    @property
    def name(self) -> str:
        return str(self.layers[-1].__name__)

    def bare(self, config: int = 0) -> "Launch":
        """Returns the launch that reaches the JITFunction if an autotuner picks that config."""
        *decorators, function = self.layers
        named = dict(self.named)
        for layer in decorators:
            if isinstance(layer, Autotuner):
                named |= layer.configs[config].all_kwargs()
            elif isinstance(layer, Heuristics):
                for name, rule in layer.values.items():
                    named[name] = rule(dict(zip(function.arg_names, self.arguments)) | named)
        return Launch(function, self.grid, self.arguments, named)

    def with_first_config(self) -> Any:
        """Returns the kernel under copies of its decorators, which have only one config."""
        *decorators, kernel = self.layers
        for layer in reversed(decorators):
            copied = copy.copy(layer)
            copied.fn = kernel
            if isinstance(layer, Autotuner):
                copied.configs = layer.configs[:1]
            kernel = copied
        return kernel

    def warmup(self) -> Any:
        """Has Triton compile the launch. An autotuner gives a list, with one for each config."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.named)


def use_mock_driver(target: GPUTarget = TARGET) -> None:
    """Gives Triton a driver that is enough for `warmup` to compile for a target."""
    properties = {"max_shared_mem": 232448, "multiprocessor_count": 132, "warpSize": 32}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Notes launches in the list that it gives, and does not run them."""
    launches: list[Launch] = []

    def subscript(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *arguments, **named: launches.append(Launch(kernel, grid, arguments, named))

    with mock.patch.object(KernelInterface, "__getitem__", subscript):
        yield launches


def _floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def _train(path: str, *arguments: Any, **named: Any) -> None:
    """Runs the operator at "module:name" forwards and backwards."""
    module, name = path.split(":")
    operator = getattr(importlib.import_module(module), name)
    result = getattr(operator, "apply", operator)(*arguments, **named)
    first = result[0] if isinstance(result, tuple) else result
    if first.requires_grad:
        first.backward(torch.full_like(first, 2))


def _run_liger() -> None:
    def train(path: str, *arguments: Any) -> None:
        _train("liger_kernel.ops." + path, *arguments)

    x, y, weight = _floats(8, WIDTH), _floats(8, WIDTH), _floats(WIDTH)
    heads, angles = _floats(2, HEADS, 16, WIDTH // HEADS), torch.ones(1, 16, WIDTH // HEADS)
    train("swiglu:LigerSiLUMulFunction", x, y)
    train("geglu:LigerGELUMulFunction", x, y)
    train("relu_squared:LigerReLUSquaredFunction", x)
    train("softmax:LigerSoftmaxFunction", x)
    train("sparsemax:LigerSparsemaxFunction", x, -1)
    train("rms_norm:LigerRMSNormFunction", x, weight, 1e-6)
    train("layer_norm:LigerLayerNormFunction", x, weight, weight, 1e-6)
    train("fused_add_rms_norm:LigerFusedAddRMSNormFunction", x, y, weight, 1e-6)
    train("rope:LigerRopeFunction", heads, heads, angles, angles)
    train("kl_div:LigerKLDivLossFunction", x, y.detach())
    train("tvd:LigerTVDLossFunction", x, y.detach())
    train("jsd:LigerJSDFunction", x, y.detach())
    train("cross_entropy:LigerCrossEntropyFunction", x * 1, torch.zeros(8, dtype=torch.long), None)
    train("experimental.embedding:LigerEmbeddingFunction", x, torch.zeros(4, dtype=torch.long))


def _run_fla() -> None:
    x, heads = _floats(2, 64, WIDTH), _floats(1, 64, HEADS, WIDTH // HEADS)
    gates = torch.ones(1, 64, HEADS)
    _train("fla.modules.activations:sigmoid", x)
    _train("fla.modules.activations:logsigmoid", x)
    _train("fla.modules.token_shift:token_shift", x)
    _train("fla.ops.utils:chunk_local_cumsum", gates, 64)
    _train("fla.ops.utils:chunk_global_cumsum", gates)
    _train("fla.ops.hgrn:fused_recurrent_hgrn", x, x)
    _train("fla.ops.simple_gla:chunk_simple_gla", heads.detach(), heads.detach(), heads.detach())


def collect() -> list[Launch]:
    """Returns one launch of each of 37 kernels. It also calls `use_mock_driver`."""
    triton.runtime.driver.set_active(None)  # If it saw a GPU, fla would ask PyTorch about that.
    with warnings.catch_warnings(), recording() as launches:
        warnings.simplefilter("ignore")
        _run_liger()
        _run_fla()
    use_mock_driver()
    return list({id(launch.kernel): launch for launch in launches}.values())
