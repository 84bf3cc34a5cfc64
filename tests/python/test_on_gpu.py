"""Launches on a real GPU, with PyTorch's and CuPy's arrays, streams and graphs."""

# mypy: allow-untyped-decorators
import ctypes
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import torch
from shared import python_with

import kiln

pytestmark = pytest.mark.gpu

Launch = Callable[..., object]
CUDA: dict[str, Any] = {
    "source": "__global__ void halve(float *x) { x[threadIdx.x] /= 2; }",
    "functions": {"halve": "void (float *)"},
}
TRITON = """
@triton.jit
def halve(x):
    at = x + tl.arange(0, 4)
    tl.store(at, tl.load(at) * 0.5)
"""
TEMPLATE = """
$(signature("x[N]"))
$(tile("i", 4))
  $(store("x", "i", load("x", "i")))
$(done())
"""


def loaded() -> Launch:
    kernel = kiln.load("cuda", **CUDA).halve
    return lambda x, **options: kernel.launch(x, grid=1, block=4, **options)


def jitted() -> Launch:
    return kiln.jit("cuda", "halve", ["x"], source="x[program_id(0)] /= 2;")[4]


def in_triton() -> Launch:
    return kiln.Engine(python=python_with("triton")).jit("triton", "halve", ["x"], source=TRITON)[1]


def from_template() -> Launch:
    template = kiln.template("halve", source=TEMPLATE, grid=lambda given: 1)
    arguments = {"x": {"type": "fp32", "shape": [4]}}
    instance = template.instantiate("cuda", arguments=arguments, epilogue="value / 2")
    return lambda x, **options: instance(x=x, **options)


def by_address() -> Launch:
    launch = loaded()
    return lambda x: launch(ctypes.c_void_p(x.data_ptr()))


def on_kilns_device() -> Launch:
    launch, device = loaded(), kiln.device("cuda")
    return lambda x: launch(x, device=device)


# Each of these makes a function that halves four floats. Its first call takes the engine's path.
FOR_ANY_ARRAY = (loaded, jitted, in_triton, from_template)
FOR_TENSORS = (*FOR_ANY_ARRAY, by_address, on_kilns_device)


def eights() -> torch.Tensor:
    x = torch.full((4,), 8.0, device="cuda")
    torch.cuda.synchronize()
    return x


def delay_current_stream() -> None:
    """Keeps the stream busy for about 0.1 s, so that work on a wrong stream overtakes it."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("make", FOR_TENSORS)
def test_launches_are_ordered_with_the_current_stream(make: Callable[[], Launch]) -> None:
    x, halve = eights(), make()
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            delay_current_stream()
            x.fill_(6)
            halve(x)
            assert (x + 1).tolist() == [4] * 4


@pytest.mark.parametrize("make", FOR_TENSORS)
def test_a_graph_captures_the_first_launch_and_later_ones(make: Callable[[], Launch]) -> None:
    x, graph, garbage = eights(), torch.cuda.CUDAGraph(), jitted()
    garbage(torch.ones(4, device="cuda", dtype=torch.float64))
    halve = make()
    with torch.cuda.graph(graph):
        del garbage
        gc.collect()
        halve(x)
        halve(x)
    assert x.tolist() == [8] * 4
    graph.replay()
    graph.replay()
    assert x.tolist() == [0.5] * 4


def test_a_buffer_is_read_after_the_launch_before_it() -> None:
    eights()
    halve, x = loaded(), kiln.device("cuda").buffer("float", 4)
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            x.write([8, 8, 8, 8])
            delay_current_stream()
            halve(x)
            assert x.read(np.empty(4, np.float32)).tolist() == [4] * 4


@pytest.mark.parametrize("make", [loaded, jitted])
def test_threads_that_have_no_context_launch(make: Callable[[], Launch]) -> None:
    tensors, halve = [eights() for _ in range(32)], make()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(halve, tensors))
    torch.cuda.synchronize()
    assert torch.cat(tensors).eq(4).all()


@pytest.mark.parametrize("make", FOR_ANY_ARRAY)
def test_cupys_arrays_and_streams(make: Callable[[], Launch]) -> None:
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    x, halve = cupy.full(4, 8, "float32"), make()
    halve(x)
    assert x.tolist() == [4] * 4
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x += 2
        halve(x, stream=stream)
        assert (x + 1).tolist() == [4] * 4


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64", "complex64", "int8", "int64"])
def test_each_type_arrives_aligned_or_not(name: str) -> None:
    source = "long i = program_id(0) * 32 + thread_id(0); if (i < n) y[i] = x[i] + x[i];"
    double = kiln.jit("cuda", "double", ["x", "y", "n"], source=source, block=32)
    numbers = torch.arange(49.0, device="cuda").to(getattr(torch, name))
    for x in (numbers[:48], numbers[1:40]):
        y = torch.zeros_like(x)
        double[2](x, y, len(x))
        assert torch.equal(y, x + x)


def test_tuning_gives_the_reference_tensors_on_the_gpu() -> None:
    parameters: list[Any] = ["x", "y", "n", {"name": "BACKWARDS", "constant": True}]
    source = "long i = program_id(0); y[i] = x[BACKWARDS ? n - 1 - i : i];"
    devices = []

    def reverse(given: dict[str, Any]) -> None:
        devices.append(given["x"].device.type)
        given["y"].copy_(given["x"].flip(0))

    kernel = kiln.jit("cuda", "reverse", parameters, source=source)
    tuned = kernel.tune(space={"BACKWARDS": [False, True]}, reference=reverse)
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.arange(8.0, device="cuda"), torch.zeros(8, device="cuda")
        tuned[8](x, y, 8)
        assert torch.equal(y, x.flip(0))
    assert set(devices) == {"cuda"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="optional: needs a second GPU")
@pytest.mark.parametrize("make", [loaded, jitted, in_triton])
def test_a_launch_goes_to_its_tensors_gpu(make: Callable[[], Launch]) -> None:
    with torch.cuda.device(1):
        x, halve = eights(), make()
    halve(x)
    assert x.tolist() == [4] * 4
    assert torch.cuda.current_device() == 0
