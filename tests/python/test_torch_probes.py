"""Inductor's probes of instruction sets, on kiln, against stock PyTorch's answers."""

# mypy: allow-untyped-decorators
import contextlib
import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch._inductor.compile_fx
from torch._inductor import config, cpu_vec_isa, utils
from torch._inductor.runtime import triton_compat

import kiln
import kiln.torch

FEATURES = cpu_vec_isa.x86_isa_checker()
pytestmark = pytest.mark.skipif("avx2" not in FEATURES, reason="the CPU lacks AVX2")
needs_avx512 = pytest.mark.skipif("avx512" not in FEATURES, reason="the CPU lacks AVX-512")
REAL_CODE = cpu_vec_isa.VecISA._avx_code


class Node(NamedTuple):
    """What one process picked, and what that took."""

    pick: tuple[str, str, bool]
    compiles: list[str]
    stats: dict[str, Any]


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch: pytest.MonkeyPatch) -> None:
    """Replaces the one probe that takes seconds, and on older PyTorches its import of torch."""
    monkeypatch.setattr(cpu_vec_isa.VecISA, "_avx_code", "int quick;")
    load = 'import ctypes; ctypes.CDLL("__lib_path__")'
    monkeypatch.setattr(cpu_vec_isa.VecISA, "_avx_py_load", load)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    write_compiler()


def write_compiler(line: str = "") -> None:
    """Makes the compiler a script that runs a line of shell, and then g++."""
    Path("g++").write_text(f'#!/bin/sh\n{line}\nexec {shutil.which("g++")} "$@"\n')
    Path("g++").chmod(0o755)


def rejecting(flag: str) -> str:
    return f'case "$*" in *{flag}*) exit 1;; esac'


def node(
    folder: str,
    cache: str | None = None,
    settings: dict[str, object] | None = None,
    program: Callable[[], object] = bool,
) -> Node:
    """Runs a program and picks an instruction set, in a new process. `folder` is Inductor's, and
    `cache` is kiln's, or None for stock PyTorch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_node, folder, cache, settings or {}, program).result()


def run_node(
    folder: str, cache: str | None, settings: dict[str, object], program: Callable[[], object]
) -> Node:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(folder)
    compiles: list[str] = []
    build = torch._inductor.cpp_builder.CppBuilder.build

    def noted_build(builder: Any) -> None:
        compiles.append(builder.get_command_line())
        build(builder)

    torch._inductor.cpp_builder.CppBuilder.build = noted_build
    if cache:
        kiln.configure(cache_dir=os.path.abspath(cache), jobs=2)
        kiln.torch.install()
    with config.patch({"cpp.cxx": os.path.abspath("g++"), "compile_threads": 2, **settings}):
        program()
        isa = cpu_vec_isa.pick_vec_isa()
    stats = kiln.stats()
    del kiln._engines["default"]  # Closing the engine finishes its uploads.
    has_bf16 = getattr(isa, "_is_avx512_bf16_supported", False)
    return Node((str(isa), isa.build_arch_flags(), has_bf16), compiles, stats)


def libraries(folder: str) -> set[Path]:
    return {each.relative_to(folder) for each in Path(folder).glob("*/*.so*")}


@pytest.mark.skipif(Path(sys.prefix, "lib/libsleef.so").exists(), reason="stock's probes fail here")
def test_the_real_probes_pass_and_serve_a_new_folder() -> None:
    cpu_vec_isa.VecISA._avx_code = REAL_CODE
    first = node("inductor", "kiln")
    assert first.pick[0] != "INVALID_VEC_ISA"
    assert (first.compiles, first.stats["hits"], first.stats["not_kept"]) == ([], 0, 0)
    again = node("other", "kiln")
    assert (again.pick, again.compiles, again.stats["misses"]) == (first.pick, [], 0)
    assert libraries("other") == libraries("inductor")


def test_only_the_picked_set_is_probed_and_its_files_are_inductors() -> None:
    stock, ours = node("stock"), node("ours", "kiln")
    assert ours.pick == stock.pick
    assert libraries("ours") <= libraries("stock")
    assert ours.stats["compiles"] < len(stock.compiles) or FEATURES == ["avx2"]
    later = node("ours")
    assert later.pick == stock.pick
    assert len(later.compiles) == len(stock.compiles) - ours.stats["compiles"]


@needs_avx512
@pytest.mark.parametrize("flag", ["-mavx512bf16", "-mavx512vnni", "-mavx512f", "-mfma"])
def test_a_compiler_that_lacks_a_set_gives_stocks_answer(flag: str) -> None:
    write_compiler(rejecting(flag))
    stock, first, again = node("stock"), node("first", "kiln"), node("again", "kiln")
    assert first.pick == again.pick == stock.pick
    assert flag not in stock.pick[1]
    assert (first.compiles, again.compiles, again.stats["misses"]) == ([], [], 0)


def test_a_change_of_compiler_changes_the_answer() -> None:
    able = node("inductor", "kiln")
    write_compiler(rejecting("-mfma"))
    assert node("inductor", "kiln").pick == node("stock").pick != able.pick
    write_compiler()
    assert node("inductor", "kiln").pick == able.pick


def test_a_second_node_gets_both_kinds_of_answer(monkeypatch: pytest.MonkeyPatch) -> None:
    Path("remote").mkdir(0o700)
    monkeypatch.setenv("KILN_REMOTE", Path("remote").absolute().as_uri())
    write_compiler(rejecting("-mavx512f"))
    first, second = node("first", "kiln-1"), node("second", "kiln-2")
    assert first.pick[0] == second.pick[0] == "avx2"
    assert (second.compiles, second.stats["misses"]) == ([], 0)
    assert second.stats["hits"] == first.stats["compiles"]


def test_a_library_that_does_not_load_fails_its_probe() -> None:
    cpu_vec_isa.VecISA._avx_code = "int missing(); int n = missing();"
    assert node("ours", "kiln").pick == node("stock").pick == ("INVALID_VEC_ISA", "", False)


def test_a_compiler_that_needs_a_variable_is_left_to_inductor(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("LICENCE", "1")
    write_compiler('[ "$LICENCE" ] || exit 1')
    assert node("ours", "kiln").pick == node("stock").pick != ("INVALID_VEC_ISA", "", False)


@pytest.mark.parametrize(
    ("settings", "capability", "probes"),
    [
        ({"cpp.simdlen": 256}, "", 1),
        ({"cpp.simdlen": 1}, "", 0),
        ({"cpp.vec_isa_ok": False}, "", 0),
        ({"cpp.vec_isa_ok": True}, "", None),
        ({"compile_threads": 1}, "avx2", 1),
        ({}, "default", 0),
    ],
)
def test_settings_pick_what_they_do_in_stock(
    settings: dict[str, object],
    capability: str,
    probes: int | None,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    if capability:
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    ours = node("inductor", "kiln", settings)
    assert ours.pick == node("stock", None, settings).pick
    assert probes in (None, ours.stats["compiles"])


def test_inductors_own_answers_are_not_sought_again() -> None:
    if not hasattr(cpu_vec_isa.VecISA, "_probe_load"):
        pytest.skip("this PyTorch keeps no answers")
    stock, ours = node("inductor"), node("inductor", "kiln")
    assert (ours.pick, ours.compiles, ours.stats["misses"]) == (stock.pick, [], 0)


def pick_in_a_fresh_cache() -> None:
    with utils.fresh_cache():
        cpu_vec_isa.pick_vec_isa()


def test_a_fresh_cache_probes_afresh() -> None:
    first, fresh = node("first", "kiln"), node("fresh", "kiln", program=pick_in_a_fresh_cache)
    assert (fresh.pick, fresh.stats["hits"]) == (first.pick, 0)
    assert len(fresh.compiles) == first.stats["compiles"]


def trace(device: str, **options: Any) -> None:
    """Has Dynamo begin a frame, and give up before it gets as far as Inductor."""

    def frame(x: torch.Tensor) -> None:
        x.sin()
        torch._dynamo.graph_break()

    torch._dynamo.reset()
    with contextlib.suppress(torch._dynamo.exc.Unsupported):
        torch.compile(frame, fullgraph=True, **options)(torch.ones(1, device=device))


def record_requests() -> dict[str, kiln.Future]:
    futures: dict[str, kiln.Future] = {}
    engine: Any = kiln.default_engine()
    submit = engine.submit

    def recorded(backend: str, **options: Any) -> kiln.Future:
        futures[options["name"]] = submit(backend, **options)
        return futures[options["name"]]

    engine.submit = recorded
    return futures


def trace_several_frames() -> None:
    futures = record_requests()
    trace("cpu", backend="eager")
    trace("meta")
    assert not futures
    trace("cpu", options={"cpp.simdlen": 256})
    assert futures.keys() - {"Triton's key"} == {"probe of avx2"}
    with config.patch({"cpp.simdlen": 256}):
        assert str(cpu_vec_isa.pick_vec_isa()) == "avx2"


def test_a_frame_of_cpu_tensors_begins_the_probes_which_count_once() -> None:
    ours = node("inductor", "kiln", program=trace_several_frames)
    assert (ours.compiles, ours.stats["hits"]) == ([], 0)


def get_tritons_key() -> None:
    futures = record_requests()
    trace("cpu")
    futures["Triton's key"].result()
    key = triton_compat.triton_key()
    kiln.torch.uninstall()
    assert triton_compat.triton_key.cache_info().misses == 0
    assert key == triton_compat.triton_key()


@pytest.mark.skipif(not triton_compat.HAS_TRITON, reason="this PyTorch has no Triton")
def test_tritons_key_is_stocks_and_is_cached() -> None:
    for counter in ("compiles", "hits"):
        stats = node("inductor", "kiln", {"cpp.vec_isa_ok": False}, get_tritons_key).stats
        assert stats[counter] == 1
