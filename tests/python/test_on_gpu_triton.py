"""Triton kernels on a real GPU, whose results must be Triton's own, bit for bit."""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kiln
import kiln.triton

pytestmark = pytest.mark.gpu

# It is given a new Triton kernel, and returns what is to be launched.
Wrap = Callable[[Any], Any]


def random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randn(shape, dtype=dtype, device="cuda")


def softmax(x, out, columns, scale, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    values = tl.load(x + start + at, at < columns, -float("inf")).to(tl.float32) * scale
    powers = tl.exp(values - tl.max(values))
    tl.store(out + start + at, powers / tl.sum(powers), at < columns)


def matmul(a, b, c, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, n, 64):
        k = first + tl.arange(0, 64)
        total = tl.dot(tl.load(a + i * n + k[None, :]), tl.load(b + k[:, None] * n + j), total)
    tl.store(c + i * n + j, total.to(tl.float16))


def double(source, out, rows):
    target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [8, 32])
    row = tl.program_id(0) * 8
    target.store([row, 0], 2 * source.load([row, 0]))


def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def with_variants(wrap: Wrap) -> torch.Tensor:
    kernel, results = wrap(triton.jit(softmax)), []
    for columns in (1, 64, 100, 64):
        x = random(7, columns, dtype=torch.bfloat16)
        out = torch.zeros_like(x)
        kernel[(7,)](x, out, columns, 0.3, BLOCK=128)
        results.append(out)
    return torch.cat(results, 1)


def with_much_shared_memory(wrap: Wrap, **options: int) -> torch.Tensor:
    a, b, c = random(3, 256, 256, dtype=torch.float16)
    wrap(triton.jit(matmul))[(2, 2)](a, b, c, 256, BLOCK=128, num_stages=3, **options)
    return c


def with_clusters(wrap: Wrap) -> torch.Tensor:
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("optional: needs sm_90")
    return with_much_shared_memory(wrap, num_ctas=2)


def with_descriptors(wrap: Wrap) -> torch.Tensor:
    x, out = random(2, 16, 32)
    wrap(triton.jit(double))[(2,)](TensorDescriptor.from_tensor(x, [8, 32]), out, 16)
    return out


def with_an_autotuner(wrap: Wrap) -> torch.Tensor:
    configs = [triton.Config({"BLOCK": size}, num_warps=2) for size in (64, 256, 1024)]
    kernel = wrap(triton.autotune(configs, key=["n"], restore_value=["x"])(triton.jit(increment)))
    x = random(5000)
    for _ in range(2):
        kernel[lambda given: (triton.cdiv(5000, given["BLOCK"]),)](x, 5000)
    return x


def in_a_graph(wrap: Wrap) -> torch.Tensor:
    kernel, x, graph = wrap(triton.jit(increment)), random(100), torch.cuda.CUDAGraph()
    kernel[(1,)](x, 100, 128)
    with torch.cuda.graph(graph):
        kernel[(1,)](x, 100, 128)
    graph.replay()
    graph.replay()
    return x


PROGRAMS = (
    with_variants,
    with_much_shared_memory,
    with_clusters,
    with_descriptors,
    with_an_autotuner,
    in_a_graph,
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory: pytest.TempPathFactory) -> kiln.Engine:
    """The tests share an engine, so that they share its worker."""
    return kiln.Engine(cache_dir=tmp_path_factory.mktemp("cache"), idle=30)


@pytest.fixture(autouse=True)
def stock_triton() -> Iterator[None]:
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    yield
    kiln.triton.uninstall()


def unchanged(kernel: Any) -> Any:
    return kernel


@pytest.mark.parametrize("program", PROGRAMS)
def test_kiln_launches(program: Callable[[Wrap], torch.Tensor], engine: kiln.Engine) -> None:
    expected = program(unchanged)
    torch.testing.assert_close(program(engine.jit), expected, rtol=0, atol=0)


@pytest.mark.parametrize("program", PROGRAMS)
def test_triton_launches_what_kiln_builds(
    program: Callable[[Wrap], torch.Tensor], engine: kiln.Engine, caplog: pytest.LogCaptureFixture
) -> None:
    expected, before = program(unchanged), engine.stats()["compiles"]
    assert kiln.triton.install(engine)
    with engine.settings(salt=str(Path.cwd())):
        torch.testing.assert_close(program(unchanged), expected, rtol=0, atol=0)
    assert engine.stats()["compiles"] > before
    assert not [record for record in caplog.records if record.name == "kiln"]
