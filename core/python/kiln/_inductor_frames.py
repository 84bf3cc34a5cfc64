"""Starts work for Inductor while Dynamo still traces, which takes seconds and only one core."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder
from torch._inductor import config

from ._patches import Patches, ignoring_errors


def on_first_cpu_frame(patches: Patches, head_start: Callable[[], None]) -> None:
    """Calls `head_start` when Dynamo first meets a CPU tensor in a frame that is for Inductor. The
    options that were given to torch.compile are in force during the call."""
    is_due = True

    def wrap_tensor(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        nonlocal is_due
        # To ask a subclass for its device would run the program's own code.
        if is_due and type(value) in (torch.Tensor, torch.nn.Parameter):
            with ignoring_errors():
                backend = builder.tx.output.compiler_fn
                if value.is_cpu and backend.__name__ == "inductor":
                    is_due = False
                    with config.patch(getattr(backend, "config", {})):
                        head_start()
        return original(builder, value)

    method = getattr(VariableBuilder, "wrap_tensor", None)
    if method and list(inspect.signature(method).parameters) == ["self", "value"]:
        patches.wrap(VariableBuilder, "wrap_tensor", wrap_tensor)
