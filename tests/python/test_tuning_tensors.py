"""Autotuning on PyTorch's tensors."""

from typing import Any

import torch

import kiln

COPY = "for (long i = 0; i < n; i++) y[i] = x[BACKWARDS ? n - 1 - i : i];"


def reverse(a: dict[str, Any]) -> None:
    a["y"].copy_(a["x"].flip(0))


def reverser() -> kiln.JitKernel:
    return kiln.jit("c", "k", ["x", "y", "n", {"name": "BACKWARDS", "constant": True}], source=COPY)


def test_functions_get_tensors_if_the_caller_gave_any() -> None:
    x = torch.arange(9, dtype=torch.bfloat16)[1:]
    family = {
        "kernel": reverser(),
        "grid": lambda a: a["y"].numel() // a["n"],
        "space": {"BACKWARDS": [False, True]},
    }
    arguments = {
        "x": {"value": x, "shape": "n"},
        "y": {"type": torch.bfloat16, "shape": "n", "output": True},
    }
    result = kiln.tune(name="k", arguments=arguments, reference=reverse, candidates=[family])
    for _ in range(2):
        y = torch.zeros_like(x)
        result(x=x, y=y)
        assert torch.equal(y, x.flip(0))


def test_a_tuned_kernels_reference_gets_tensors() -> None:
    tuned = reverser().tune(space={"BACKWARDS": [False, True]}, reference=reverse)
    x, y = torch.arange(8.0), torch.zeros(8)
    tuned[1](x, y, 8)
    assert torch.equal(y, x.flip(0))
