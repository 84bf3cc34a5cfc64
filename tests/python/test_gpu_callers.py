"""Work for a GPU follows its caller: the caller's device, thread and current stream."""

# mypy: allow-untyped-decorators
import asyncio
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from shared import ADD, ROOT, Exported
from stand_in import StandIn

import kiln

SCALE: dict[str, Any] = {
    "source": 'extern "C" __global__ void scale(float *x, float by) { x[threadIdx.x] *= by; }',
    "functions": {"scale": "void (float *, float)"},
}
JIT: dict[str, Any] = {
    "name": "scale",
    "parameters": [{"name": "x", "type": "*fp32"}, {"name": "by", "type": "fp32"}],
    "source": "x[program_id(0)] *= by;",
}
ARCHS = {"cuda": ["sm_90a", "sm_80"], "rocm": ["gfx90a", "gfx908"]}
PER_THREAD = 2
# The launch follows a miss, so it is made on the engine's thread.
SCRIPT = """local kiln, kind, request, index = require "kiln", ...
if index then kiln.device.open(kind, index) end
local artifact = kiln.task(kiln.build, kind, request):wait()
artifact:load().scale:launch({ grid = 1, block = 1 }, false, 2)
return { artifact.outcome, kiln.device.open(kind).index }"""
# This is DLPack's exchange API, for a library whose current stream the test sets.
EXCHANGE = """#include "dlpack.h"
static void *current;
void use_stream(long stream) { current = (void *)stream; }
static int from_object(void *object, dl_versioned **out) {
  static int64_t shape = 4;
  static dl_versioned tensor = {DL_MAJOR, .tensor = {(void *)4096, DL_CUDA, 0, 1, {DL_FLOAT, 32, 1}, &shape}};
  *out = &tensor;
  return 0;
}
static int work_stream(int32_t type, int32_t index, void **out) { *out = current; return 0; }
void *exchange[] = {(void *)DL_MAJOR, 0, 0, from_object, 0, 0, work_stream};"""

either_kind = pytest.mark.parametrize("kind", ARCHS)


@either_kind
def test_a_request_is_for_the_device_that_was_current_at_its_submit(
    monkeypatch: pytest.MonkeyPatch, kind: str
) -> None:
    gpu = StandIn(monkeypatch, kind)

    def submit(index: int) -> kiln.Future:
        gpu.use_device(index)
        return kiln.submit(kind, **SCALE)

    async def build(index: int) -> Any:
        return await asyncio.wrap_future(submit(index))

    async def build_both() -> Any:
        return await asyncio.gather(build(1), build(0))

    futures = [submit(1), submit(0)]
    with ThreadPoolExecutor(1) as pool:
        futures += pool.map(submit, (1, 0))
    artifacts = [future.result() for future in futures] + asyncio.run(build_both())
    assert [each.metadata()["arch"][0] for each in artifacts] == ARCHS[kind][::-1] * 3
    assert "Retain" not in gpu.calls()


@either_kind
def test_a_script_keeps_its_device_over_a_miss(monkeypatch: pytest.MonkeyPatch, kind: str) -> None:
    StandIn(monkeypatch, kind).use_device(1)
    assert [kiln.run(SCRIPT, kind, SCALE) for _ in "12"] == [["compiled", 1], ["cached", 1]]


def test_a_script_keeps_the_first_device_that_it_opens(monkeypatch: pytest.MonkeyPatch) -> None:
    StandIn(monkeypatch)
    assert kiln.run(SCRIPT, "cuda", SCALE, 1) == ["compiled", 1]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(kiln.run, SCRIPT, "cuda", SCALE).result() == ["compiled", 0]


@either_kind
def test_work_for_the_processor_starts_no_driver(
    monkeypatch: pytest.MonkeyPatch, kind: str
) -> None:
    gpu = StandIn(monkeypatch, kind)
    unloaded = Path("unloaded.so").absolute()
    unloaded.write_bytes(Path("driver.so").read_bytes())
    monkeypatch.setenv("KILN_ROCM_DRIVER" if kind == "cuda" else "KILN_CUDA_DRIVER", str(unloaded))
    assert kiln.load("c", **ADD).add(1, 2) == 3
    assert gpu.calls() == "" and "unloaded.so" not in Path("/proc/self/maps").read_text()
    assert kind == "cuda" or gpu.driver.hsa_system_get_info(0, None) != 0


@either_kind
def test_buffers_follow_torchs_stream(monkeypatch: pytest.MonkeyPatch, kind: str) -> None:
    gpu = StandIn(monkeypatch, kind)
    device, scale = kiln.device(kind), kiln.load(kind, **SCALE).scale
    x, y = device.buffer("float", 4), device.buffer("float", 4)
    for _ in ("in Lua", "in C"):
        for memory, options in ((x, {}), (x, {"device": device}), (None, {})):
            scale.launch(memory, 2.0, grid=1, block=1, **options)
            assert gpu.launch()[0].endswith(" 0x50")
    y.copy(x)
    device.event().sync()
    y.write(x.read(gpu.memory))
    queued = [line for line in gpu.calls().splitlines() if "Async" in line or "Record" in line]
    assert [line.split()[-1] for line in queued] == ["0x50"] * 4
    assert gpu.breaches() == ""


@either_kind
def test_a_copy_waits_for_launches_on_a_stream_that_is_no_longer_current(
    monkeypatch: pytest.MonkeyPatch, kind: str
) -> None:
    gpu = StandIn(monkeypatch, kind)
    x, scale = kiln.device(kind).buffer("float", 4), kiln.load(kind, **SCALE).scale
    for launch_on, read_on in ((0x50, 0), (0, 0x50), (0x50, 0x60)) * 2:
        gpu.stream = launch_on
        scale.launch(x, 2.0, grid=1, block=1)
        gpu.stream = read_on
        x.read(gpu.memory)
    assert gpu.breaches() == ""


@either_kind
def test_a_call_that_compiles_launches_from_its_own_thread(
    monkeypatch: pytest.MonkeyPatch, kind: str
) -> None:
    gpu = StandIn(monkeypatch, kind)
    x = kiln.device(kind).buffer("float", 4)
    parameters = [*JIT["parameters"], {"name": "N", "constant": True, "default": 1}]
    scale = kiln.jit(kind, **JIT | {"parameters": parameters})
    for kernel in (scale, scale.tune(space={"N": [1]}, verify=False)):
        kernel[4](x, 2.0, stream=PER_THREAD)
        x.read(gpu.memory, PER_THREAD)
        assert gpu.breaches() == ""


def test_a_launch_uses_the_work_stream_of_the_exchange_api(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch)
    library = kiln.load(
        "c",
        source=EXCHANGE,
        include_dirs=[ROOT / "core/launch"],
        functions={"use_stream": "void (long)"},
    )
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    name = b"dlpack_exchange_api"
    new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    capsule = new_capsule(kiln.address(library, "exchange"), name, None)
    x = type("Tensor", (), {"__dlpack_c_exchange_api__": capsule})()
    scale = kiln.load("cuda", **SCALE).scale
    for stream, shown in ((0, "(nil)"), (0x70, "0x70"), (0x80, "0x80"), (0, "(nil)")):
        library.use_stream(stream)
        for device in (None, 0, kiln.device("cuda")):
            scale.launch(x, 2.0, grid=1, block=1, device=device)
            assert gpu.launch()[0].split()[-1] == shown
    with pytest.raises(kiln.UsageError, match="not on the launch's device"):
        scale.launch(x, 2.0, grid=1, block=1, device=kiln.device("cuda", 1))


def test_a_producer_is_told_the_launchs_stream(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch)
    x, scale = Exported(gpu.memory, cuda=0), kiln.load("cuda", **SCALE).scale
    own = kiln.device("cuda").stream()
    for stream, told in ((None, 0x50), (0x70, 0x70), (own, own.handle), (0, None)) * 2:
        scale.launch(x, 2.0, grid=1, block=1, stream=stream)
        assert x.streams[-1] == getattr(told, "value", told)
    gpu.stream = 0
    for named, shown in ((0x90, "0x90"), (1, "(nil)"), (None, "(nil)")):
        x.__cuda_array_interface__ = {"stream": named}  # type: ignore[attr-defined]
        scale.launch(x, 2.0, grid=1, block=1)
        assert gpu.launch()[0].split()[-1] == shown


def test_cupys_arrays_bring_its_current_stream(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch)
    ndarray = type("ndarray", (Exported,), {})
    cuda = SimpleNamespace(get_current_stream=lambda index: SimpleNamespace(ptr=0x70 + index))
    cuda.runtime = SimpleNamespace(is_hip=False, streamIsCapturing=lambda stream: stream == 0xCA)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, cuda=cuda))
    x, scale = ndarray(gpu.memory, cuda=1), kiln.jit("cuda", **JIT)
    gpu.stream = 0
    for _ in ("in Lua", "in C"):
        scale[4](x, 2.0)
        assert gpu.launch()[0].endswith(" 0x71")
    assert set(x.streams) == {-1}  # Waiting for the legacy stream would spoil a capture.
    for stream, told in ((0x99, 0x99), (0, None), (0xCA, -1)):
        scale[4](x, 2.0, stream=stream)
        assert x.streams[-1] == told
    gpu.stream = 0x50
    for is_capturing, told in ((False, 0x51), (True, -1)):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_capturing.__bool__)
        scale[4](x, 2.0)
        assert x.streams[-1] == told


def test_tuning_in_exclusive_mode(monkeypatch: pytest.MonkeyPatch) -> None:
    StandIn(monkeypatch)
    monkeypatch.setenv("GPU_EXCLUSIVE", str(Path.cwd()))
    parameters = [*JIT["parameters"], {"name": "N", "constant": True, "default": 1}]
    family = {"kernel": kiln.jit("cuda", **JIT | {"parameters": parameters}), "grid": 4}

    def tune(size: int) -> str:
        arguments = {"x": np.ones(size, np.float32), "by": 2.0}
        return str(kiln.tune("scale", [family], arguments=arguments, verify=False).outcome)

    assert tune(4) == "tuned"
    kiln.device("cuda")
    assert tune(4) != "tuned"
    with pytest.raises(kiln.Error, match="exclusive-process mode"):
        tune(8)


@pytest.mark.gpu
def test_a_read_follows_a_slow_kernel_on_a_side_stream() -> None:
    source = """extern "C" __global__ void late(float *x) {
      for (long long start = clock64(); clock64() - start < 100000000;) {}
      *x += 1;
    }"""
    late = kiln.load("cuda", source=source, functions={"late": "void (float *)"}).late
    x, host = kiln.device("cuda").buffer("float", 1).write([0]), np.zeros(1, np.float32)
    with torch.cuda.stream(torch.cuda.Stream()):
        late.launch(x, grid=1, block=1)
        assert x.read(host)[0] == 1
        late.launch(x, grid=1, block=1)
    assert x.read(host)[0] == 2


@pytest.mark.gpu
def test_a_graph_outlives_its_kernel() -> None:
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    scale = kiln.load("cuda", **SCALE).scale
    with torch.cuda.graph(graph):
        scale.launch(x, 2.0, grid=1, block=4)
    del scale
    kiln.run("collectgarbage() collectgarbage() require('kiln').device.open('cuda'):sync()")
    graph.replay()
    assert x.tolist() == [2] * 4


@pytest.mark.gpu
def test_cupy_captures_a_launch() -> None:
    cupy = pytest.importorskip("cupy", reason="optional: needs CuPy")
    scale = kiln.load("cuda", **SCALE).scale
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(4, cupy.float32)
        stream.begin_capture()
        for _ in ("in Lua", "in C"):
            scale.launch(x, 2.0, grid=1, block=4)
        graph = stream.end_capture()
        assert x.tolist() == [1] * 4
        graph.launch(stream)
        assert x.tolist() == [4] * 4
