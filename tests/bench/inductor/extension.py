"""Build an extension with load_inline, and print the seconds that took and its object's digest."""

import hashlib
import sys
import time
from pathlib import Path

import torch
from torch.utils.cpp_extension import load_inline


def main() -> None:
    name, method, folder = sys.argv[1:]
    source = f"torch::Tensor {name}(torch::Tensor x) {{ return x.{method}() + x; }}"
    start = time.perf_counter()
    module = load_inline(name, source, functions=[name], build_directory=folder)
    seconds = time.perf_counter() - start
    x = torch.ones(3)
    assert torch.equal(getattr(module, name)(x), getattr(x, method)() + x)
    print(seconds, hashlib.sha256(Path(folder, "main.o").read_bytes()).hexdigest())


if __name__ == "__main__":
    main()
