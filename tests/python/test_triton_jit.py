"""kiln.jit of live Triton functions, launched on the mock of CUDA's driver."""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs
import collections
import copy
import ctypes
import gc
import pickle
import struct
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from shared import Exported, output
from stand_in import StandIn
from triton.tools.tensor_descriptor import TensorDescriptor

import kiln

SCALE = tl.constexpr(2)
Pair = collections.namedtuple("Pair", "x n")


class OnGpu(Exported):
    """A tensor that claims to be on a device, with what Triton reads of a tensor."""

    def __init__(self, tensor: Any = None, cuda: int = 0) -> None:
        self.tensor = torch.zeros(64) if tensor is None else tensor
        super().__init__(self.tensor.numpy(), cuda)
        self.dtype, self.shape = self.tensor.dtype, self.tensor.shape
        self.data_ptr, self.stride = self.tensor.data_ptr, self.tensor.stride
        self.zero_ = self.tensor.zero_


class Gpu(StandIn):
    def last(self, layout: str, launch: Any, *given: Any, **named: Any) -> tuple[Any, ...]:
        """Makes a launch, and returns its shape and then its arguments, which have that layout."""
        sizes = [struct.calcsize(code) for code in layout]
        (ctypes.c_int * 35).in_dll(self.driver, "gpu_settings")[3 : 4 + len(sizes)] = [*sizes, 0]
        self.launches()
        launch(*given, **named)
        *arguments, shape = [line.split(" ", 1)[1] for line in self.launches()][-1 - len(sizes) :]
        return shape, *(struct.unpack(c, bytes.fromhex(x))[0] for c, x in zip(layout, arguments))


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return Path(tmp_path_factory.mktemp("shared"))


@pytest.fixture(autouse=True)
def one_worker(sandbox: None, shared_cache: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """The tests share a cache, and with it the worker."""
    monkeypatch.setenv("KILN_CACHE_DIR", str(shared_cache))
    monkeypatch.setenv("KILN_IDLE", "5")


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> Gpu:
    return Gpu(monkeypatch)


@pytest.fixture
def bound(monkeypatch: pytest.MonkeyPatch) -> Iterator[list[None]]:
    """Has an item for each call that has left C."""
    from kiln._triton_calls import Function

    calls: list[None] = []
    bind = Function.bind
    monkeypatch.setattr(Function, "bind", lambda *given: calls.append(None) or bind(*given))  # type: ignore[func-returns-value]
    yield calls


@pytest.fixture
def loads() -> Iterator[list[object]]:
    """Has an item for each variant that has been loaded."""
    events: list[object] = []
    with kiln.on("load", events.append):
        yield events


def source_of(future: kiln.Future) -> str:
    return future.result().read("kernel.ttir").decode()


@triton.jit
def double(x):
    return x * 2


@triton.jit
def negate(x):
    return -x


@triton.jit
def fill(x, n, by=0.5, F: tl.constexpr = double, T: tl.constexpr = tl.float32):
    tl.store(x + n, F(by).to(T))


def test_a_repeated_call_stays_in_c_and_is_specialised_as_in_triton(gpu: Gpu, bound, loads):
    kernel = kiln.jit(fill)
    x = OnGpu(torch.zeros(8, 8).t())
    at = x.data_ptr()
    for n in (3, 5):
        launched = gpu.last("Pif", kernel[2, n], x, n)
        assert launched == (f"2,{n},1 128,1,1 0 0x50", at, n, 0.5)
    assert len(bound) == 1
    assert gpu.last("Pf", kernel[1], x, 1, 2.0)[1:] == (at, 2.0)
    assert gpu.last("Pqf", kernel[1], by=3.0, n=2**40, x=x)[1:] == (at, 2**40, 3.0)
    bound.clear()
    for by in (1.5, 2.5):
        launch = kernel[lambda given: (given["n"] + (given["F"] is negate),)]
        launched = gpu.last("Pif", launch, x, 7, by, negate, T=tl.float16, num_warps=2)
        assert launched == ("8,1,1 64,1,1 0 0x50", at, 7, by)
    assert len(bound) == 1
    kernel[1](x, 7, 1.5, double, T=tl.float16, num_warps=2)
    kernel[1](x, 7, 1.5, double, T=tl.bfloat16, num_warps=2)
    assert len(loads) == 6


def test_a_number_is_cast_to_a_float_as_in_triton(gpu: Gpu) -> None:
    kernel, x = kiln.jit(fill), OnGpu()
    for by, passed in ((0.5, 0.5), (-1e300, float("-inf")), (1.5, 1.5)):
        assert gpu.last("Pif", kernel[1], x, 3, by)[-1] == passed
    for wide in (True, torch.tensor(2.5), 3, 4):
        given = Pair(x, 3), (1, (0.25, tl.constexpr(9))), None, True, wide, x
        assert gpu.last("Pif?dP", kiln.jit(mixed)[1], *given)[-2] == wide


def test_the_device_and_the_stream_follow_the_tensors(gpu: Gpu) -> None:
    kernel = kiln.jit(fill)
    for _ in range(2):
        assert gpu.last("", kernel[1], OnGpu(cuda=1), 3) == ("1,1,1 128,1,1 0 0x51",)
        assert gpu.last("", kernel[1], OnGpu(), 3, stream=0x60) == ("1,1,1 128,1,1 0 0x60",)
    array = np.zeros(16, np.float32)
    assert gpu.last("P", kernel[1], Exported(array, 0), 3)[1] == array.ctypes.data
    buffer = kiln.device("cuda", 0).buffer("float", 4)
    assert gpu.last("P", kernel[1], buffer, 3) == ("1,1,1 128,1,1 0 0x50", buffer.handle)
    with pytest.raises(kiln.UsageError, match="not on the launch's device"):
        kernel[1](torch.zeros(4), 3)


@triton.jit
def mixed(pair, nested, missing, flag, wide: tl.float64, raw: tl.pointer_type(tl.int32)):  # type: ignore[valid-type]
    tl.static_assert(missing is None)
    tl.store(pair.x + pair.n + nested[0], nested[1][0] * wide + nested[1][1], flag)
    tl.store(raw, 1)


def test_tuples_none_and_annotations(gpu: Gpu) -> None:
    kernel = kiln.jit(mixed)
    x = OnGpu()
    at = x.data_ptr()
    for n, raw in ((3, x), (5, at), (7, triton.reinterpret(Reinterpretable(x), tl.int32))):
        given = Pair(x, n), (1, (0.25, tl.constexpr(9))), None, True, 2.0**24 + 1, raw
        launched = gpu.last("Pif?dP", kernel[1], *given)
        assert launched == ("1,1,1 128,1,1 0 0x50", at, n, 0.25, True, 2**24 + 1, at)


class Reinterpretable(OnGpu):
    def __init__(self, other: OnGpu) -> None:
        super().__init__(other.tensor)
        self.data = other.tensor


@triton.jit
def constant(x, V: tl.constexpr):
    tl.store(x, V[0])


def test_constants_that_python_holds_equal_are_different_variants(gpu: Gpu, loads) -> None:
    kernel = kiln.jit(constant)
    for value in (0, 0.0, -0.0, False, 0, -0.0):
        kernel[1](OnGpu(), (value,))
    assert len(loads) == 4


@triton.jit
def copy_block(source, target):
    target.store([0, 0], source.load([0, 0]))


def test_tensor_descriptors(gpu: Gpu) -> None:
    kernel = kiln.jit(copy_block)
    for cuda, layout, sizes in ((0, "Piiqq", (32, 16, 16, 1)), (1, "Pqqqq", (32, 16, 16, 1))):
        x = OnGpu(torch.zeros(32, 16), cuda)
        described = TensorDescriptor.from_tensor(x, [16, 16])
        launched = gpu.last(layout, kernel[1], described, described)
        assert launched[1:] == (x.data_ptr(), *sizes)
    on_host = TensorDescriptor.from_tensor(torch.zeros(32, 16), [16, 16])
    with pytest.raises(kiln.UsageError, match="'target' describes memory that is not on"):
        kernel[1](described, on_host)


@triton.jit
def scaled(x):
    tl.device_assert(tl.load(x) > 0)
    tl.store(x, SCALE)


def test_knobs_hooks_and_globals_are_heeded_in_every_call(gpu: Gpu, loads, monkeypatch) -> None:
    kernel, x = kiln.jit(scaled), OnGpu()
    kernel[1](x)
    seen = []
    monkeypatch.setattr(scaled, "pre_run_hooks", [lambda x: seen.append(x)])
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    kernel[1](x)
    assert (len(loads), seen) == (2, [x])
    assert "tt.assert" in source_of(kernel.warm(x))
    monkeypatch.setitem(globals(), "SCALE", tl.constexpr(3))
    with pytest.raises(RuntimeError, match="global variable SCALE"):
        kernel[1](x)


@triton.jit
def wrong(x):
    tl.store(x, undefined)  # type: ignore[name-defined]  # noqa: F821


def test_mistakes(gpu: Gpu) -> None:
    x = OnGpu()
    with pytest.raises(triton.compiler.CompilationError, match="undefined"):
        kiln.jit(wrong)[1](x)
    with pytest.raises(TypeError, match="fill: missing a required argument: 'n'"):
        kiln.jit(fill)[1](x)
    with pytest.raises(KeyError, match="num_wraps"):
        kiln.jit(fill)[1](x, 3, num_wraps=2)
    with pytest.raises(kiln.UsageError, match="one to three whole numbers"):
        kiln.jit(fill)[1, 2, 3, 4](x, 3)
    with pytest.raises(TypeError, match="under @triton.jit"):
        kiln.jit(print)
    with pytest.raises(kiln.UsageError, match="needs a 'space'"):
        kiln.jit(fill).tune(verify=False)
    with pytest.raises(kiln.UsageError, match="tolerence"):
        kiln.jit(blocks).tune(tolerence=0.1)
    with pytest.raises(TypeError, match="chooses 'BLOCK' itself"):
        kiln.jit(blocks)[1](x, 3, BLOCK=2)


def not_above_64(configs: list[Any], positional: dict[str, Any], **named: Any) -> list[Any]:
    return [each for each in configs if each.kwargs["BLOCK"] <= 64]


@triton.heuristics({"EMPTY": lambda given: given["n"] == 0})
@triton.autotune(
    [triton.Config({"BLOCK": size}, num_warps=1) for size in (8, 16, 32, 128)],
    key=["n"],
    prune_configs_by={"early_config_prune": not_above_64},
    reset_to_zero=["x"],
)
@triton.heuristics({"count": lambda given: triton.cdiv(given["n"], given["BLOCK"])})
@triton.jit(do_not_specialize=["count"])
def blocks(x, n, count, BLOCK: tl.constexpr, EMPTY: tl.constexpr):
    tl.static_assert(BLOCK > 8)
    if not EMPTY:
        tl.atomic_add(x + tl.arange(0, BLOCK), 1.0 * count)


def by_count(given: dict[str, Any]) -> tuple[int]:
    return (given["count"],)


def test_an_autotuner_is_tuned_once_and_its_winner_is_stored(gpu: Gpu) -> None:
    kernel = kiln.jit(blocks).tune(verify=False)
    x = OnGpu(torch.ones(64))
    launched = gpu.last("Pii", kernel[by_count], x, 100)
    (result,) = kernel.results()
    count = triton.cdiv(100, result.winner["parameters"]["BLOCK"])
    assert launched == (f"{count},1,1 32,1,1 0 0x50", x.data_ptr(), 100, count)
    statuses = {row["parameters"]["BLOCK"]: row["status"] == "unbuilt" for row in result.rows}
    assert (result.outcome, statuses) == ("tuned", {8: True, 16: False, 32: False})
    assert not x.tensor.any()
    kernel[by_count](OnGpu(), 100)
    assert len(kernel.results()) == 1
    kernel[by_count](x, 101)
    assert len(kernel.results()) == 2

    alive = weakref.ref(x.array)
    del x
    gc.collect()
    assert not alive()

    again = kiln.Engine(tune="never").jit(blocks).tune(verify=False)
    again[3](OnGpu(torch.ones(256)), 100)
    assert again.results()[0].outcome == "recalled"
    assert again.results()[0].winner["name"] == result.winner["name"]


def test_configurations_are_verified(gpu: Gpu) -> None:
    """The mock runs nothing, so no configuration does what the reference does."""
    seen = []

    def reference(arguments: dict[str, Any]) -> None:
        seen.append((arguments["n"], arguments["x"].any()))
        arguments["x"][:] += 1

    with pytest.raises(kiln.Error, match="every candidate lost") as raised:
        kiln.jit(blocks).tune(reference=reference, only="BLOCK=[13]")[by_count](OnGpu(), 50)
    assert [row["status"] for row in raised.value.rows] == ["wrong", "wrong"]
    assert seen == [(50, False)]


def set_block(given: dict[str, Any]) -> None:
    given["source"].block_shape = [given["ROWS"], 16]


@triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_block) for rows in (8, 16)], key=[])
@triton.jit
def sum_block(source, pair, ROWS: tl.constexpr):
    tl.static_assert(source.block_shape[0] == ROWS)
    tl.store(pair[0] + pair[1], tl.sum(source.load([0, 0])))


def test_hooks_descriptors_and_tuples_under_an_autotuner(gpu: Gpu) -> None:
    kernel = kiln.jit(sum_block).tune(verify=False)
    source = TensorDescriptor.from_tensor(OnGpu(torch.zeros(32, 16)), [1, 16])
    kernel[1](source, (OnGpu(), 3))
    (result,) = kernel.results()
    assert all(row["seconds"] for row in result.rows) and len(result.rows) == 2
    assert source.block_shape == [result.winner["parameters"]["ROWS"], 16]


def test_a_space_tunes_a_bare_function(gpu: Gpu) -> None:
    space = {"F": [double, negate], "num_warps": [2, 8]}
    kernel = kiln.jit(fill).tune(space, where=lambda point: point["num_warps"] == 2, verify=False)
    assert gpu.last("", kernel[1], OnGpu(), 3) == ("1,1,1 64,1,1 0 0x50",)
    assert len(kernel.results()[0].rows) == 2


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 24, 32)], key=[])
@triton.jit
def ranged(x, SEED: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), SEED % 7)


def test_a_configuration_that_does_not_compile_is_reported(gpu: Gpu, caplog) -> None:
    kiln.jit(ranged).tune(verify=False)[1](OnGpu(), 2**70)
    assert "ranged is tuned without BLOCK=24" in caplog.text


def test_warming_needs_no_device() -> None:
    assert "tt.divisibility" in source_of(kiln.jit(fill, arch="sm_90").warm("*fp16", 3))
    futures = kiln.jit(blocks, arch="sm_90").warm(torch.float32, 100, wait=False)
    assert ["tensor<16x" in source_of(future) for future in futures] == [True, False]


@kiln.jit
@triton.jit
def decorated(x):
    pass


def test_pickling_and_copying() -> None:
    assert pickle.loads(pickle.dumps(decorated)) is decorated is copy.deepcopy(decorated)
    kernel = pickle.loads(pickle.dumps(kiln.jit(fill, arch="sm_90").tune({"by": [0.5]})))
    assert len(kernel.warm("*fp16", 3)) == 1


INTERPRETED = """
import kiln, torch, triton, triton.language as tl

@kiln.jit
@triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 4)], key=[])
@triton.jit
def ones(x, BLOCK: tl.constexpr):
    tl.store(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)

x = torch.zeros(4, dtype=torch.int32)
ones[lambda given: 4 // given["BLOCK"]](x)
print(x.tolist())
"""


def test_under_tritons_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    Path("ones.py").write_text(INTERPRETED)
    assert output(sys.executable, "ones.py") == "[1, 1, 1, 1]\n"
