"""Runs a model under torch.compile for test_torch_models.py, and prints a report in JSON."""

import argparse
import hashlib
import json
import logging.handlers
import sys
from typing import Any

import torch

# Each model gets a corner of its usual input. The second corner is for dynamic shapes.
CORNERS: dict[str, list[tuple[int, ...]]] = {
    "distilgpt2": [(2, 8), (2, 13)],
    "resnet18": [(2, 3, 64, 64), (3, 3, 64, 64)],
    "whisper": [(1, 80, 3000), (2, 80, 3000)],
}


def run_tiny() -> dict[str, str]:
    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.sin() @ x).softmax(0)

    x = torch.randn(32, 32)
    torch.testing.assert_close(torch.compile(function)(x), function(x))
    return {}


def digest(tensor: torch.Tensor) -> str:
    assert tensor.isfinite().all()
    return hashlib.sha256(tensor.detach().contiguous().numpy()).hexdigest()


def run_pretrained(name: str, backward: bool, dynamic: bool) -> dict[str, str]:
    """Returns the digest of each output and gradient."""
    from pretrained import MODELS

    try:
        model, example = MODELS[name]()
    except OSError as error:
        print(json.dumps({"unavailable": type(error).__name__}))
        sys.exit()
    compiled = torch.compile(model.train(backward), dynamic=dynamic)
    digests = {}
    for shape in CORNERS[name][: 2 if dynamic else 1]:
        batch = torch.cat([example, example.flip(-1)])[tuple(map(slice, shape))].clone()
        with torch.set_grad_enabled(backward):
            result = compiled(batch)
        output = result if isinstance(result, torch.Tensor) else result[0]
        digests[f"output for {shape}"] = digest(output)
        if backward:
            output.backward(torch.randn_like(output))
    for label, parameter in model.named_parameters():
        if backward and parameter.requires_grad:
            digests[f"gradient of {label}"] = digest(parameter.grad)
    return digests


def watch_own_builds() -> list[str]:
    """Returns a list that will get each kernel for which PyTorch itself starts a compiler."""
    sources: list[str] = []

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen":
            sources.extend(word for word in map(str, arguments[1]) if word.endswith(".main.cpp"))

    sys.addaudithook(audit)
    return sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=("stock", "kiln"))
    parser.add_argument("model", choices=("tiny", *CORNERS))
    parser.add_argument("traits", nargs="*", help="any of: backward, dynamic")
    arguments = parser.parse_args()
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("kiln").addHandler(warnings)
    report: dict[str, object] = {"own_builds": watch_own_builds()}
    if arguments.side == "kiln":
        import kiln.torch

        kiln.torch.install()
    torch.manual_seed(0)
    if arguments.model == "tiny":
        report["digests"] = run_tiny()
    else:
        traits = {trait: trait in arguments.traits for trait in ("backward", "dynamic")}
        report["digests"] = run_pretrained(arguments.model, **traits)
    if arguments.side == "kiln":
        report["compiles"] = kiln.stats()["compiles"]
    report["isa"] = str(torch._inductor.cpu_vec_isa.pick_vec_isa())
    report["warnings"] = [record.getMessage() for record in warnings.buffer]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
