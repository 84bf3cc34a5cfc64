"""The vendors' types in a GPU kernel's signature, and long signatures, from Python."""

# mypy: allow-untyped-decorators
import struct

import numpy as np
import pytest
import torch
from shared import Exported
from stand_in import StandIn

import kiln


def load(parameters: str) -> kiln.Kernel:
    source = f"#include <cuda_fp16.h>\n__global__ void k({parameters}) {{}}"
    kernel: kiln.Kernel = kiln.load(
        "cuda", source=source, arch="sm_90", functions={"k": f"void ({parameters})"}
    ).k
    return kernel


def arguments(gpu: StandIn) -> bytes:
    return bytes.fromhex("".join(line.split()[1] for line in gpu.launches()[:-1]))


def test_numbers_become_halves_and_vectors(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch, sizes=(2, 4, 8))
    kernel = load("__half, half2, float2")
    for number in (0.1, 3, np.float16(2.5), torch.finfo(torch.float16).max):
        kernel.launch(number, (1, -0.3), {"x": 1, "y": 2.5}, grid=1, block=1)
        assert arguments(gpu) == struct.pack("=eeeff", number, 1, -0.3, 1, 2.5)
    with pytest.raises(kiln.UsageError, match="cannot be 100000"):
        kernel.launch(1e5, (0, 0), (0, 0), grid=1, block=1)


def test_tensors_are_checked_in_repeated_launches(monkeypatch: pytest.MonkeyPatch) -> None:
    StandIn(monkeypatch, sizes=())
    kernel = load("const __half *, float2 *")
    halves, floats = Exported(np.zeros(4, np.float16), cuda=0), np.zeros(8, np.float32)
    for _ in range(2):
        kernel.launch(halves, Exported(floats[2:], cuda=0), grid=1, block=1)
    with pytest.raises(kiln.UsageError, match="no multiple of 8"):
        kernel.launch(halves, Exported(floats[1:], cuda=0), grid=1, block=1)
    with pytest.raises(kiln.UsageError, match="cannot be a tensor of i16"):
        kernel.launch(Exported(np.zeros(4, np.int16), cuda=0), None, grid=1, block=1)


@pytest.mark.parametrize("count", [70, 110, 300])
def test_many_parameters(monkeypatch: pytest.MonkeyPatch, count: int) -> None:
    gpu = StandIn(monkeypatch, sizes=(4, 4))
    kernel = load(", ".join(["int"] * count))
    for first in (5, 6):
        kernel.launch(*range(first, first + count), grid=1, block=1)
        assert arguments(gpu) == struct.pack("ii", first, first + 1)
    with pytest.raises(kiln.UsageError, match=f"argument {count} "):
        kernel.launch(*range(count - 1), 0.5, grid=1, block=1)


def test_a_name_that_is_no_identifier_is_an_index(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch, sizes=(4,))
    kernels = kiln.load(
        "cuda",
        source="template <class T> __global__ void k(T) {}",
        arch="sm_90",
        functions={"k<float>": "void (float)", "_Z1kIiEvT_": "void (int)"},
    )
    assert list(kernels) == ["_Z1kIiEvT_", "k<float>"]
    assert "_Z1kIiEvT_" in repr(kernels)
    kernels["k<float>"].launch(2.5, grid=1, block=1)
    assert arguments(gpu) == struct.pack("f", 2.5)
    with pytest.raises(KeyError, match="not among"):
        kernels["_job"]
