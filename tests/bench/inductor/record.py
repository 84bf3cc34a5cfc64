"""Record the C++ kernels that torch.compile generates for two small models.

OUT_DIR gets NN.cpp for each kernel, and manifest.json:

  flags, defines, include_dirs, lib_dirs, libs   how to build a kernel into a shared library
  kernels   a list of {file, entry, argtypes, origin}, with `call` where one was recorded

`call` has an item for each argument: {value} for a scalar, and for a tensor {before, after, dtype},
naming the files that hold its memory on either side of PyTorch's own call.
"""

import argparse
import copy
import json
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import torch
from environment import SLEEF, configure
from models import MODELS
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.cpp_builder import CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa

Json = dict[str, Any]
Argument: TypeAlias = torch.Tensor | int | float
ENTRY = re.compile(r'extern "C"\s+void\s+(\w+)\s*\(')


def memory(tensor: torch.Tensor) -> bytes:
    """All of the tensor's storage, in address order whatever its strides."""
    return bytes(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data)


def replayable(arguments: Sequence[Argument]) -> bool:
    """Whether a separate buffer for each tensor reproduces the call: no offsets, no aliases."""
    tensors = [a for a in arguments if isinstance(a, torch.Tensor)]
    storages = {t.untyped_storage().data_ptr() for t in tensors}
    return len(storages) == len(tensors) and all(t.storage_offset() == 0 for t in tensors)


class Recorder:
    """Writes out the kernels that Inductor compiles, and the calls that can be replayed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kernels: list[Json] = []
        self.origin = ""

    def compile(self, argtypes: list[str], source: str) -> Callable[..., None]:
        """Stands in for AsyncCompile.cpp_pybinding."""
        file = f"{len(self.kernels) + 1:02}.cpp"
        (self.folder / file).write_text(source)
        (entry,) = ENTRY.findall(source)
        kernel = {"file": file, "entry": entry, "argtypes": argtypes, "origin": self.origin}
        self.kernels.append(kernel)
        function = CppPythonBindingsCodeCache.load_pybinding(argtypes, source)

        def call(*arguments: Argument) -> None:
            # Atomic sums depend on the order in which threads arrive.
            if "call" in kernel or "atomic_add" in source or not replayable(arguments):
                function(*arguments)
            else:
                kernel["call"] = self.record_call(Path(file).stem, function, arguments)

        return call

    def record_call(
        self, stem: str, function: Callable[..., None], arguments: Sequence[Argument]
    ) -> list[Json]:
        before = self.snapshot(stem, "before", arguments)
        function(*arguments)
        after = self.snapshot(stem, "after", arguments)
        return [first | second for first, second in zip(before, after, strict=True)]

    def snapshot(self, stem: str, moment: str, arguments: Sequence[Argument]) -> list[Json]:
        items: list[Json] = []
        for position, argument in enumerate(arguments, 1):
            if isinstance(argument, torch.Tensor):
                file = f"{stem}.{position}.{moment}"
                (self.folder / file).write_bytes(memory(argument))
                items.append({moment: file, "dtype": str(argument.dtype).removeprefix("torch.")})
            else:
                items.append({"value": argument})
        return items


def exercise(recorder: Recorder, name: str, model: torch.nn.Module, batch: torch.Tensor) -> None:
    """Run the model compiled, forward and backward, and check it against an eager twin."""
    twin = copy.deepcopy(model)
    expected = twin(batch)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)

    recorder.origin = f"{name} forward"
    actual = torch.compile(model, fullgraph=True, dynamic=False)(batch)
    recorder.origin = f"{name} backward"
    actual.backward(gradient)

    torch.testing.assert_close(
        [actual, *(p.grad for p in model.parameters())],
        [expected, *(p.grad for p in twin.parameters())],
        rtol=1e-4,
        atol=1e-4,
    )


def words(fragments: Iterable[str], prefix: str = "") -> list[str]:
    """Split Inductor's options, which are pieces of a shell command, into arguments."""
    return [word for fragment in fragments for word in shlex.split(prefix + fragment)]


def existing(folders: Iterable[str]) -> list[str]:
    return [folder for folder in folders if Path(folder).is_dir()]


def libraries(linked: Iterable[str]) -> list[str]:
    """All that the kernels want from PyTorch is SLEEF, and libtorch_cpu is slow to load."""
    others = [name for name in linked if not name.startswith(("torch", "python"))]
    return ["sleef" if SLEEF.exists() else "torch_cpu", *others]


def build_options() -> Json:
    """What Inductor gives g++ for a kernel, less what makes the result a Python module."""
    options = CppTorchDeviceOptions(
        device_type="cpu",
        vec_isa=pick_vec_isa(),
        **CppPythonBindingsCodeCache.cpp_compile_command_flags,
    )
    flags = words(options.get_cflags() + options.get_ldflags(), "-")
    flags += words(options.get_passthrough_args())
    return {
        "flags": [flag for flag in dict.fromkeys(flags) if flag not in ("-shared", "-fPIC")],
        "defines": words(options.get_definitions()),
        "include_dirs": existing(options.get_include_dirs()),
        "lib_dirs": existing(options.get_libraries_dirs()),
        "libs": libraries(options.get_libraries()),
    }


def record(folder: Path) -> Json:
    torch.manual_seed(0)
    recorder = Recorder(folder)
    with mock.patch.object(AsyncCompile, "cpp_pybinding", recorder.compile):
        for make in MODELS:
            exercise(recorder, make.__name__, *make())
    return build_options() | {"kernels": recorder.kernels}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="OUT_DIR", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        configure(Path(cache))
        manifest = record(folder)
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()
