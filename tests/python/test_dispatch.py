"""Launches that stay in C: they do what Lua would, go stale when they must, and take no lock."""

# mypy: allow-untyped-decorators
import contextlib
import ctypes
import enum
import gc
import math
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from shared import SEED, Exported, eventually, python_with
from stand_in import StandIn

import kiln

FILL: dict[str, Any] = {"name": "fill", "source": "x[program_id(0)] = by;", "openmp": False}
# This reports which variant ran, over which grid, and what it was passed.
ECHO = """static char variant;
out[0] = (long)&variant; out[1] = num_programs(0); out[2] = num_programs(1); out[3] = num_programs(2);
__typeof__(v) copy = v; __builtin_memcpy(&out[4], &copy, sizeof copy);"""
# This counts a program in, and waits until it and `until` have met, or for some seconds.
MEET = """__atomic_add_fetch(count, 1, __ATOMIC_SEQ_CST);
for (int i = 0; i < 20000 && __atomic_load_n(count, __ATOMIC_SEQ_CST) < until; i++) usleep(1000);
*seen = __atomic_load_n(count, __ATOMIC_SEQ_CST);"""
EDGES = [0, 1, 2, 16, 17, 2**7, 2**8, 2**15, 2**24 + 1, 2**31, 2**32, 2**53, 2**63, 2**64]
# Lua gives every NaN this sign.
REALS = [0.0, -0.0, 1.0, 2.0, 0.1, 16.0, 3.4028235e38, 3.5e38, 1e300, math.inf, -math.nan]
Level = enum.IntEnum("Level", "ONE TWO")


@pytest.fixture
def in_lua(monkeypatch: pytest.MonkeyPatch) -> list[None]:
    """Gets an item for each launch that C hands to Lua."""
    launches: list[None] = []

    def counted(launch: Callable[..., object]) -> Callable[..., object]:
        return lambda *given, **named: launches.append(None) or launch(*given, **named)  # type: ignore[func-returns-value]

    for kind in (kiln.Kernel, kiln.JitKernel):
        monkeypatch.setattr(kind, "_launch", counted(kind._launch))
    return launches


def any_integer(rng: random.Random) -> int:
    return rng.choice((1, 1, -1)) * rng.choice(EDGES) + rng.choice((0, 0, 0, -1, 1, -16))


def any_number(rng: random.Random) -> object:
    small = rng.choice((0, 1, 2, 16, 100))
    scalar = rng.choice((np.int8, np.uint64, np.int64, np.float16, np.float32, np.bool_))
    others = (
        small == 1,
        scalar(small),
        np.int8(-small),
        np.timedelta64(small, "ns"),
        rng.choice([*Level]),
    )
    real = rng.choice(REALS)
    return rng.choice(
        (
            any_integer(rng),
            any_integer(rng),
            real,
            np.float64(real),
            *others[:2],
            rng.choice(others),
        )
    )


def any_memory(rng: random.Random, block: Any, export: Callable[[Any], object]) -> object:
    array = block[rng.choice((0, 16, 8)) :][:64].view(rng.choice(("f4", "f4", "f4", "i8")))
    array = rng.choice((array, array, array, array[::2], array[:0], array[:1].reshape(())))
    array.flags.writeable = rng.random() < 0.8
    given = export(array)
    return rng.choice((given, given, given, kiln.strided(given), None))


def any_grid(rng: random.Random) -> Any:
    usual = (1, 2, (2,), (1, 2), [2, 1, 2], np.int64(2), lambda _: (2, 2), 0, (1, 0))
    unusual = (-1, 2**32, 1.5, 2.0, True, None, (), (1, 1, 1, 1), (1, None), "1", lambda _: -1)
    return rng.choice(usual if rng.random() < 0.9 else unusual)


def outcome(launch: Callable[[], object], observe: Callable[[], object]) -> object:
    try:
        launch()
    except (kiln.Error, TypeError, ValueError, OverflowError) as error:
        return type(error), str(error), observe()
    return observe()


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"specialize": False},
        {"type": "u8"},
        {"type": "i1"},
        {"type": "i64", "default": 7},
        {"type": "u64", "align": False},
        {"type": "fp32"},
        {"type": "*fp32"},
        {"type": "*kfp32"},
    ],
    ids=repr,
)
def test_c_and_lua_agree_on_the_host(declared: dict[str, Any], in_lua: list[None]) -> None:
    rng, out = random.Random(SEED), np.zeros(5, np.int64)
    block = torch.zeros(128, dtype=torch.uint8).numpy()  # PyTorch aligns its memory.
    parameters: list[Any] = ["out", {"name": "v"} | declared]
    kernel = kiln.jit("c", "echo", parameters, source=ECHO, openmp=False)

    def observe() -> list[int]:
        seen: list[int] = out.tolist()
        out[:] = 0
        return seen

    def export(array: Any) -> object:
        ways = [array, Exported(array), Exported(array, cuda=0)]
        return rng.choice([*ways, torch.from_numpy(array)] if array.flags.writeable else ways)

    in_c = 0
    for _ in range(700):
        grid = any_grid(rng)
        v = any_memory(rng, block, export) if rng.random() < 0.4 else any_number(rng)
        given, named = rng.choice(
            [((out, v), {})] * 8
            + [((out,), {"v": v}), ((), {"v": v, "out": out}), ((out,), {})]
            + [((out, v, v), {}), ((out, v), rng.choice(({"v": 1}, {"w": 1}, {"stream": 1})))]
        )
        expected = outcome(partial(kernel._launch, grid, *given, **named), observe)
        in_lua.clear()
        assert outcome(partial(kernel[grid], *given, **named), observe) == expected, (grid, v)
        in_c += not in_lua
    assert in_c > 20


@pytest.mark.parametrize(("kind", "arch"), [("cuda", "compute_80"), ("rocm", ["gfx90a", "gfx908"])])
def test_c_and_lua_agree_on_a_gpu(
    kind: str, arch: object, in_lua: list[None], monkeypatch: pytest.MonkeyPatch
) -> None:
    rng, gpu = random.Random(SEED), StandIn(monkeypatch, kind, (8, 8, 1, 4, 8, 1))
    signature = "float *x, const void *y, signed char a, float b, unsigned long c, bool d"
    source = f'extern "C" __global__ void f({signature}) {{}}'
    kernel = kiln.load(kind, source=source, arch=arch, functions={"f": f"void ({signature})"}).f
    block = np.zeros(128, np.uint8)
    devices = [kiln.device(kind, index) for index in (0, 1)]
    buffers = [each.buffer(element, 4) for each in devices for element in ("float", "int")]
    streams = [each.stream() for each in devices]
    freed = devices[0].buffer("float", 4)
    freed.free()

    def on_gpu(array: Any, index: int) -> object:
        return Exported(array, **{kind: index})

    def any_value(index: int) -> object:
        memory = any_memory(rng, block, partial(on_gpu, index=index))
        return rng.choice(
            (memory, memory, any_number(rng), any_number(rng), rng.choice(buffers), freed)
        )

    in_c = 0
    for _ in range(2000):
        index = rng.randrange(2)
        x = rng.choice((buffers[2 * index], on_gpu(gpu.memory, index)))
        given = [x, None, rng.randrange(2, 9), rng.random(), 2**63 + rng.randrange(2, 9), True]
        options = {"grid": any_grid(rng), "block": 4, "device": index}
        if rng.random() < 0.5:
            given[rng.randrange(len(given))] = any_value(rng.randrange(2))
        else:
            name, choices = rng.choice(
                [
                    ("device", [None, 0, 1, 2, True, *devices]),
                    ("stream", [0, 0x99, -1, 1.5, *streams, buffers[0]]),
                    ("block", [(2, 2), (2, 3), 0, 2048, None]),
                    ("shared", [0, 100, 60_000, 2**20, -1]),
                    (rng.choice(("cooperative", "gird")), [False, True]),
                ]
            )
            options[name] = rng.choice(choices)
        if rng.random() < 0.02:
            given.pop()
        in_lua.clear()
        found = outcome(partial(kernel.launch, *given, **options), gpu.launches)
        in_c += not in_lua
        assert found == outcome(partial(kernel._launch, *given, **options), gpu.launches), options
        assert kiln.device(kind).index == 0
    assert in_c > 200


def test_a_triton_launch_stays_in_c_and_is_still_checked(
    in_lua: list[None], monkeypatch: pytest.MonkeyPatch
) -> None:
    gpu = StandIn(monkeypatch)
    engine = kiln.Engine(python=python_with("triton"))
    source = "@triton.jit\ndef fill(x, N: tl.constexpr, by):\n    tl.store(x, by * N)"
    parameters: list[Any] = ["x", {"name": "N", "constant": True}, "by"]
    jitted = engine.jit("triton", "fill", parameters, source=source)
    signature = {"x": "*fp32:32", "by": "fp32"}
    loaded = engine.load(
        "triton", source=source, kernel="fill", signature=signature, constants={"N": 1}
    )
    memory = torch.zeros(16).numpy()
    x, address = Exported(memory, cuda=0), memory.ctypes.data
    for by in (2.0, 0.5, 3.0):
        jitted[lambda given: given["N"]](x, 3, by, num_warps=2)
        assert gpu.launch() == ("3,1,1 64,1,1 0 0x50", address, by)
        loaded.launch(x, by, grid=2, stream=0x60)
        assert gpu.launch() == ("2,1,1 128,1,1 0 0x60", address, by)
    assert len(in_lua) == 2
    with pytest.raises(kiln.UsageError, match="multiple of 32"):
        loaded.launch(Exported(memory[4:], cuda=0), 2.0, grid=2, stream=0x60)


def test_a_route_notices_what_is_freed_destroyed_or_faulted(
    in_lua: list[None], monkeypatch: pytest.MonkeyPatch
) -> None:
    gpu = StandIn(monkeypatch)
    fill = kiln.jit("cuda", "fill", ["x", "by"], source="*x = by;")
    device = kiln.device("cuda", 0)
    x, y, stream = device.buffer("float", 1), device.buffer("float", 1), device.stream()
    elsewhere = Exported(gpu.memory, cuda=1)
    for _ in range(2):
        in_lua.clear()
        fill[1](x, 2.0, stream=stream)
        fill[1](elsewhere, 2.0)
    x.free()
    fill[1](y, 2.0, stream=stream)
    assert not in_lua
    with pytest.raises(kiln.UsageError, match="freed"):
        fill[1](x, 2.0, stream=stream)
    stream.free()
    with pytest.raises(kiln.UsageError, match="freed"):
        fill[1](y, 2.0, stream=stream)
    gpu.driver.cuDevicePrimaryCtxReset_v2(1)
    gpu.launches()
    fill[3](elsewhere, 2.0)
    assert gpu.launch()[0] == "3,1,1 1,1,1 0 0x51"
    with ThreadPoolExecutor() as pool:  # A new thread has no context.
        pool.submit(fill[4], elsewhere, 2.0).result()
    assert gpu.launch()[0] == "4,1,1 1,1,1 0 0x51"
    ctypes.c_int.in_dll(gpu.driver, "gpu_fault").value = 700
    with pytest.raises(kiln.Error, match="an earlier kernel has faulted"):
        fill[1](elsewhere, 2.0)


def test_constants_choose_variants_in_c(in_lua: list[None]) -> None:
    parameters: list[Any] = ["x", {"name": "by", "constant": True}]
    fill, x = kiln.jit("c", parameters=parameters, **FILL), np.ones(1)
    for by, expected in [
        (2, "2.0"),
        (3, "3.0"),
        (0.0, "0.0"),
        (-0.0, "-0.0"),
        ("4", "4.0"),
        ("5", "5.0"),
    ] * 2:
        fill[1](x, by)
        assert repr(x.item()) == expected
    assert len(in_lua) == 6


def test_a_tuned_kernel_stays_in_c_for_each_of_its_keys(in_lua: list[None]) -> None:
    parameters: list[Any] = ["x", "n", {"name": "BY", "constant": True}]
    source = "for (long i = 0; i < n; i++) x[i] += BY;"
    kernel = kiln.jit("c", "add", parameters, source=source, openmp=False)
    tuned = kiln.run("return (...):tune { space = { BY = { 3 } }, key = { 'n' } }", kernel)
    x = np.zeros(8)
    for n in (4, 5, 4, 5, 4):
        tuned[1](x, n)
    assert x.tolist() == [15, 15, 15, 15, 6, 0, 0, 0] and len(in_lua) == 2
    with pytest.raises(kiln.UsageError, match="chooses 'BY' itself"):
        tuned[1](x, 4, 3)


def test_hooks_and_captured_tables_are_still_heeded(in_lua: list[None]) -> None:
    x = np.zeros(1)
    fill = kiln.jit("c", parameters=["x", "by"], constants={"UNUSED": 1}, **FILL)
    fill[1](x, 2)
    remove = kiln.run(
        "CALLS = 0 return (...):on('after_launch', function() CALLS = CALLS + 1 end)", fill
    )
    fill[1](x, 2)
    remove()
    fill[1](x, 3)
    assert kiln.run("return CALLS") == 1 and len(in_lua) == 2 and x[0] == 3
    script = """KNOWN = { by = 5 }
    local spec = { backend = "c", name = "f", parameters = { "x" }, constants = KNOWN, source = ... }
    return require("kiln").jit(spec)"""
    scripted = kiln.run(script, "*x = by;")
    scripted[1](x)
    kiln.run("KNOWN.by = 6")
    with pytest.raises(kiln.UsageError, match="has changed"):
        scripted[1](x)


def test_exceptions_come_out_of_a_launch_in_c(in_lua: list[None]) -> None:
    source = 'if (*x) throw std::runtime_error("too large");'
    kernel = kiln.jit("cpp", "f", ["x"], source=source, header="#include <stdexcept>")
    kernel[lambda _: 1](np.zeros(1))
    with pytest.raises(kiln.Error, match=r"threw a C\+\+ exception: too large"):
        kernel[lambda _: 2](np.ones(1))
    with pytest.raises(ZeroDivisionError):
        kernel[lambda _: 1 // 0](np.zeros(1))
    assert len(in_lua) == 1


def test_a_launch_keeps_its_kernel_and_nothing_else() -> None:
    x = np.zeros(1)
    fill = kiln.jit("c", parameters=["x", "by"], **FILL)
    launch, kernel = fill[lambda _: 1], weakref.ref(fill)
    del fill
    launch(x, 2)
    gc.collect()
    references = sys.getrefcount(x)
    launch(x, 3)
    assert x[0] == 3 and sys.getrefcount(x) == references
    del launch
    assert kernel() is None


@contextlib.contextmanager
def engine_locked() -> Iterator[Any]:
    """Keeps another thread in Lua, for some seconds at most. The array is 1 while it is there."""
    script = """local state, deadline = (...):pointer(), os.time() + 20
    state[0] = 1
    while state[0] == 1 and os.time() < deadline do end
    state[0] = 2"""
    state = np.zeros(1, np.int32)
    with ThreadPoolExecutor() as pool:
        pool.submit(kiln.run, script, state)
        assert eventually(lambda: state[0])
        try:
            yield state
        finally:
            state[0] = 2


def test_threads_run_side_by_side_and_take_no_lock(monkeypatch: pytest.MonkeyPatch) -> None:
    gpu = StandIn(monkeypatch)
    header = "int usleep(unsigned);"
    meet = kiln.jit("c", "meet", ["count", "until", "seen"], source=MEET, header=header)
    fill = kiln.jit("cuda", "fill", ["x", "by"], source="*x = by;")
    count, seen = np.full(1, 9), [np.zeros(1, np.int64) for _ in range(3)]
    x = kiln.device("cuda").buffer("float", 1)
    meet[1](count, 3, seen[0])
    fill[1](x, 2.0)
    count[0] = 0
    with engine_locked() as state, ThreadPoolExecutor(3) as pool:
        list(pool.map(partial(meet[1], count, 3), seen))
        fill[7](x, 2.0)
        assert state[0] == 1
    assert [each[0] for each in seen] == [3, 3, 3] and gpu.launch()[0] == "7,1,1 1,1,1 0 0x50"
