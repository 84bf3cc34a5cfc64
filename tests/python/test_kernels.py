"""kiln.jit, Halide, OpenCL, Triton and CUDA, on PyTorch's tensors."""

# mypy: allow-untyped-decorators
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from shared import Exported, python_with
from stand_in import StandIn

import kiln

SCALE: dict[str, Any] = {
    "name": "scale",
    "parameters": ["x", "by"],
    "source": "x[program_id(0)] = x[program_id(0)] * (1 / by);",
}
TRITON = """
@triton.jit
def scale(x, by, BLOCK: tl.constexpr):
    tl.static_assert(by.dtype == tl.float32)
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) / by)
"""
CUDA: dict[str, Any] = {
    "source": 'extern "C" __global__ void scale(float *x, float by) { x[threadIdx.x] /= by; }',
    "functions": {"scale": "void (float *, float)"},
}


def triton_scale(**fields: Any) -> kiln.JitKernel:
    parameters: list[Any] = ["x", "by", {"name": "BLOCK", "constant": True, "default": 2}]
    engine = kiln.Engine(python=python_with("triton"))
    return engine.jit("triton", "scale", parameters, source=TRITON, **fields)


def test_functions_take_tensors() -> None:
    source = "void f(float **x) { x[0][0] = x[1][0]; }"
    copy = kiln.load("c", source=source, functions={"f": "void (float **)"}).f
    x = torch.arange(4.0, requires_grad=True)
    copy([x, x[3:]])
    assert x.tolist() == [3, 1, 2, 3]
    for wrong, words in ((x.bfloat16(), "memory of bfloat16"), (x[::2], "not contiguous")):
        with pytest.raises((TypeError, ValueError), match=words):
            copy([wrong, x])


def test_a_tensor_whose_values_are_not_in_its_memory_is_refused() -> None:
    read = kiln.load("c", source="void f(void *x) {}", functions={"f": "void (void *)"}).f
    freed, conjugate = torch.ones(4), torch.tensor([1 + 2j]).conj()
    freed.untyped_storage().resize_(0)
    for wrong, words in (
        (freed, "no memory"),
        (conjugate, "conjugate"),
        (conjugate.imag, "negated"),
    ):
        for call in (read, lambda x: kiln.jit("c", **SCALE)[1](x, 1)):
            with pytest.raises(ValueError, match=words):
                call(wrong)
    read(torch.empty(0))


def test_a_view_with_strides_must_be_marked() -> None:
    source = "x[program_id(0) * step] = 1;"
    fill, x = kiln.jit("c", "fill", ["x", "step"], source=source), np.zeros(4)
    for view in (x[::2], x[::-1], x.reshape(2, 2).T, torch.zeros(1).expand(4)):
        with pytest.raises(kiln.UsageError, match="x is not contiguous.*kiln.strided"):
            fill[2](view, 1)
    fill.warm(kiln.strided(x[::2]), 2)
    fill[2](kiln.strided(x[::2]), 2)
    fill[0](x.reshape(2, 2).T[:0], 1)
    assert x.tolist() == [1, 0, 1, 0]


def test_a_grid_function_gets_the_callers_own_values() -> None:
    defaults = {"by": 2.0, "other": None, "narrow": np.float32(0.5), "small": np.int8(3)}
    parameters: list[Any] = ["x", *({"name": name, "default": x} for name, x in defaults.items())]
    kernel = kiln.jit("c", "f", parameters, source="*x = 10 * sizeof narrow + sizeof small;")
    x = np.zeros(4)[::2]
    seen: list[dict[str, Any]] = []

    def grid(given: dict[str, Any]) -> int:
        seen.append(given)
        return 1

    for _ in ("in Lua", "in C"):
        kernel[grid](kiln.strided(x), device=torch.device("cpu"))
        kernel[grid](kiln.strided(x))
    assert x[0] == 41 and len(seen) == 4
    assert all(given[name] is own for given in seen for name, own in (defaults | {"x": x}).items())


def test_a_mask_or_a_unit_is_not_dropped() -> None:
    read = kiln.load("c", source="void f(void *x) {}", functions={"f": "void (void *)"}).f
    scale, masked = kiln.jit("c", **SCALE), np.ma.array([1.0, 2.0], mask=[True, False])
    for call in (read, lambda x: scale[1](x, 1), lambda x: kiln.run("", x)):
        call(masked.data)
        with pytest.raises(TypeError, match="masked array.*filled"):
            call(masked)
    with pytest.raises(TypeError, match="timedelta64"):
        scale[1](masked.data, np.timedelta64(5, "ns"))


def test_a_memo_tells_tensors_apart_by_more_than_their_values() -> None:
    x = torch.zeros(2, 2)
    tensors = [x, x.t(), x.clone().requires_grad_(), x.to("meta"), x.to_sparse(), x + 1]
    tensors += [(x + 1).to_sparse(), torch.tensor(1j).conj().imag]
    position = kiln.memo(lambda tensor: [id(each) for each in tensors].index(id(tensor)))
    assert [position(each) for each in tensors] == list(range(len(tensors)))


def test_jit_keeps_floats_and_integers_apart() -> None:
    scale = kiln.jit("c", **SCALE)
    for by, expected in ((2.0, 4), (0.5, 16), (np.float32(4), 2), (2, 0), (2**63, 0)):
        x = torch.full((3,), 8.0)
        scale[2](x, by)
        assert x.tolist() == [expected, expected, 8]


def test_jit_takes_constants_keywords_null_and_grid_functions() -> None:
    parameters: list[Any] = ["x", "other", {"name": "BY", "constant": True, "default": 2.0}]
    source = "x[program_id(0)] = other ? -1 : 1 / BY + 1 / FOUR;"
    fill = kiln.jit("c", "fill", parameters, source=source, constants={"FOUR": 4.0})
    x = np.zeros(3)
    fill[lambda given: int(given["BY"])](x, None)
    assert x.tolist() == [0.75, 0.75, 0]
    fill.warm("*fp64", None, BY=4.0)
    compiles = kiln.stats()["compiles"]
    fill[1, 1](other=None, x=x, BY=4.0)
    assert x[0] == 0.5 and kiln.stats()["compiles"] == compiles and "fill" in fill.save()
    with pytest.raises(TypeError, match="not iterable"):
        iter(fill)
    with pytest.raises(TypeError, match="'x' twice"):
        fill[1](x, x=x)
    with pytest.raises(kiln.UsageError, match="not in the memory of the host"):
        fill[1](Exported(x, cuda=0), None)


def test_halide() -> None:
    source = """import halide as hl
def scale():
    input, by, output = hl.ImageParam(hl.Float(32), 1, "input"), hl.Param(hl.Float(32), "by"), hl.Func("output")
    output[hl.Var("x")] = input[hl.Var("x")] * by
    return [input, by], output"""
    scale = kiln.Engine(python=python_with("halide")).load("halide", source=source)
    x, y = torch.arange(3.0), np.zeros(3, np.float32)
    scale(x, 2.0, y)
    scale(y, output=x, by=3)
    assert x.tolist() == [0, 6, 12]
    with pytest.raises(kiln.UsageError, match="input"):
        scale(x.double(), 2.0, y)


@pytest.mark.skipif(not Path("/etc/OpenCL/vendors/pocl.icd").exists(), reason="needs PoCL")
def test_opencl() -> None:
    source = "kernel void scale(global float *x, float by) { x[get_global_id(0)] *= by; }"
    kernels = kiln.load("opencl", source=source, functions={"scale": "void (float *, float)"})
    device = kiln.device("opencl")
    x, stream = device.buffer("float", 4).write(torch.arange(4.0)), device.stream()
    kernels.scale.launch(x, 10.0, grid=2, block=2, stream=stream)
    kiln.jit("opencl", **SCALE)[3](x, 2.0, stream=stream)
    assert x.read(torch.empty(4), stream).tolist() == [0, 5, 10, 30]
    for wrong, words in ((torch.empty(3), "has 12 bytes"), (torch.empty(4).int(), "holds i32")):
        with pytest.raises(kiln.UsageError, match=words):
            x.read(wrong)
    with pytest.raises(kiln.UsageError, match="not on the launch's device"):
        kernels.scale.launch(torch.ones(4), 1, grid=1, block=1)


def test_tritons_interpreter() -> None:
    x = torch.ones(4)
    triton_scale(interpret=True)[lambda given: 4 // given["BLOCK"]](x, 2.0)
    request = {"signature": {"x": "*fp32", "by": "fp32"}, "constants": {"BLOCK": 2}}
    engine = kiln.Engine(python=python_with("triton"))
    engine.load("triton", source=TRITON, kernel="scale", interpret=True, **request).launch(
        x, 0.25, grid=1
    )
    assert x.tolist() == [2, 2, 0.5, 0.5]


def test_cuda_launches_go_to_the_tensors_device_and_torchs_stream(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    gpu = StandIn(monkeypatch)
    x, address = Exported(gpu.memory, cuda=1), gpu.memory.ctypes.data
    scale = kiln.load("cuda", arch="sm_80", **CUDA).scale  # Device 0 would refuse it.
    scale.launch(x, 2.0, grid=(2, 3), block=4)
    assert gpu.launch() == ("2,3,1 4,1,1 0 0x51", address, 2)
    scale.launch(x, 3, grid=1, block=1, stream=SimpleNamespace(cuda_stream=0x99))
    assert gpu.launch() == ("1,1,1 1,1,1 0 0x99", address, 3)
    with pytest.raises(kiln.UsageError, match="argument 1 is not contiguous"):
        scale.launch(Exported(gpu.memory[::2], cuda=1), 2.0, grid=1, block=1)
    scale.launch(kiln.strided(Exported(gpu.memory[1::2], cuda=1)), 2.0, grid=1, block=1)
    assert gpu.launch() == ("1,1,1 1,1,1 0 0x51", address + 4, 2)
    scale.launch(x, 3, grid=1, block=1, stream=SimpleNamespace(ptr=0x98))  # as CuPy 13 has it
    assert gpu.launch() == ("1,1,1 1,1,1 0 0x98", address, 3)
    scale.launch(None, 4, grid=1, block=1, device=torch.device("cuda:1"), stream=0)
    assert gpu.launch() == ("1,1,1 1,1,1 0 (nil)", 0, 4)
    with pytest.raises(kiln.UsageError, match="not on the launch's device"):
        scale.launch(torch.ones(4), 2.0, grid=1, block=1, device=1)


def test_a_jit_call_that_compiles_keeps_its_device(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch)
    triton_scale()[5](Exported(gpu.memory, cuda=1), 2.0)
    assert gpu.launch() == ("5,1,1 128,1,1 0 0x51", gpu.memory.ctypes.data, 2)
    context = gpu.driver.gpu_new_context(1) and kiln.device("cuda")
    parameters = [{"name": "x", "type": "*fp32"}, {"name": "by", "type": "fp32"}]
    kiln.jit("cuda", **SCALE | {"parameters": parameters})[6](context.buffer("float", 6), 2.0)
    assert gpu.launch()[0] == "6,1,1 1,1,1 0 0x51"
