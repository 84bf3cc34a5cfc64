"""Record the C++ kernels that torch.compile generates for a pretrained model.

OUT_DIR gets NN.cpp for each kernel, and manifest.json:

  flags, defines, include_dirs, lib_dirs, libs   how to build a kernel into a shared library
  kernels   a list of {file, entry, argtypes}, with `call` where one was recorded

`call` has an item for each argument: {value} for a scalar, and for a tensor {before, after},
naming the files that hold its memory on either side of PyTorch's own call. A tensor that the call
left as it was has no `after`.
"""

import argparse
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
from pretrained import MODELS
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

    def compile(self, argtypes: list[str], source: str) -> Callable[..., None]:
        """Stands in for AsyncCompile.cpp_pybinding."""
        file = f"{len(self.kernels) + 1:02}.cpp"
        (self.folder / file).write_text(source)
        (entry,) = ENTRY.findall(source)
        kernel: Json = {"file": file, "entry": entry, "argtypes": argtypes}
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
        before = [memory(a) if isinstance(a, torch.Tensor) else b"" for a in arguments]
        function(*arguments)
        return [
            self.describe(f"{stem}.{position}", argument, content)
            for position, (argument, content) in enumerate(zip(arguments, before, strict=True), 1)
        ]

    def describe(self, stem: str, argument: Argument, before: bytes) -> Json:
        if not isinstance(argument, torch.Tensor):
            return {"value": argument}
        contents = {"before": before}
        after = memory(argument)
        if after != before:
            contents["after"] = after
        for moment, content in contents.items():
            (self.folder / f"{stem}.{moment}").write_bytes(content)
        return {moment: f"{stem}.{moment}" for moment in contents}


def exercise(model: torch.nn.Module, batch: torch.Tensor) -> None:
    """Run the model compiled, and check it against an eager run."""
    with torch.no_grad():
        expected = model.eval()(batch)
        actual = torch.compile(model, dynamic=False)(batch)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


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


def record(name: str, folder: Path) -> Json:
    torch.manual_seed(0)
    recorder = Recorder(folder)
    with mock.patch.object(AsyncCompile, "cpp_pybinding", recorder.compile):
        exercise(*MODELS[name]())
    return build_options() | {"kernels": recorder.kernels}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", metavar="OUT_DIR", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        configure(Path(cache))
        manifest = record(arguments.model, folder)
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()
