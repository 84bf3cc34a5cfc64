"""Describes this Python, its packages, and the GPU as PyTorch sees it."""

import importlib
import sys

print(sys.executable, sys.version)
for name in ("numpy", "torch", "triton", "cupy", "pytest"):
    try:
        print(name, importlib.import_module(name).__version__)
    except ImportError as error:
        print(name, "cannot be imported:", error)
if torch := sys.modules.get("torch"):
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print("PyTorch is for CUDA", torch.version.cuda, "and sees", gpus or "no GPU")
