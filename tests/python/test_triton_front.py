"""Tests the triton backend from Python: a compile that is split after its front end, and the values
and modules that Python gives a request."""

# mypy: allow-untyped-decorators
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import triton
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource, CompilationError

import kiln
from kiln import _triton_front as front

TARGET = front.target_of("sm_90")


@triton.jit
def scale(x, pair, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.arange(0, BLOCK)
    tl.store(pair[0] + at, tl.exp(tl.load(x + at)) * pair[1] + 0.1)


def source(block: int = 128) -> Any:
    types = {"x": "*fp32", "pair": ("*fp32", "i32", "constexpr"), "BLOCK": "constexpr"}
    hints = {(1, 0): [["tt.divisibility", 16]]}
    return ASTSource(scale, types, {(1, 2): 3, (2,): block}, hints)


@pytest.fixture(autouse=True)
def tritons_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def assert_same_as_triton(target: Any, **options: object) -> kiln.Artifact:
    artifact = kiln.build("triton", **front.request_for(source(), target, options))
    own = triton.compile(source(), target, options)
    for stage, text in own.asm.items():
        assert artifact.read("kernel." + stage) == (text if type(text) is bytes else text.encode())
    expected = json.loads(Path(own.metadata_group["scale.json"]).read_text())
    assert json.loads(artifact.read("triton.json")) | {"hash": own.hash} == expected
    return artifact


def test_each_stage_is_tritons_own() -> None:
    assert_same_as_triton(front.target_of("gfx942"), num_warps=2)
    artifact = assert_same_as_triton(TARGET, num_warps=2)
    parameters = [(each["name"], each["multiple_of"]) for each in artifact.metadata()["parameters"]]
    assert parameters == [("x", 1), ("pair[0]", 16), ("pair[1]", 1)]

    with pytest.MonkeyPatch.context() as patch, knobs.nvidia.scope(), knobs.compilation.scope():
        patch.setattr(knobs, "propagate_env", False)
        knobs.nvidia.disable_ptxas_opt = True
        knobs.compilation.always_compile = True
        unoptimised = kiln.build("triton", **front.request_for(source(), TARGET, {"num_warps": 2}))
    assert unoptimised.read() != artifact.read()
    assert "TRITON_ALWAYS_COMPILE" in str(unoptimised.not_kept)


def test_what_a_worker_cannot_do_is_an_error(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(CompilationError, match="power of 2"):
        front.request_for(source(3), TARGET, {})

    crowded = {"num_warps": 64}
    artifact = kiln.build("triton", **front.request_for(source(), TARGET, crowded))
    with pytest.raises(kiln.Error, match="scale needs 2048 threads"):
        artifact.load()
    with pytest.raises(kiln.CompileError, match=r"front.py:\d+: scale needs 2048 threads"):
        kiln.build("triton", **front.request_for(source(), TARGET, crowded, strict=True))

    request = front.request_for(source(), TARGET, {})
    with pytest.raises(kiln.UsageError, match="cannot go with 'num_warps'"):
        kiln.build("triton", **request, num_warps=8)
    monkeypatch.setattr(front, "HOME", "/elsewhere")
    with pytest.raises(kiln.CompileError, match="in /elsewhere, but the worker has"):
        kiln.build("triton", **front.request_for(source(), TARGET, {}))
    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", print)
    with pytest.raises(front.Unsupported):
        front.request_for(source(), TARGET, {})


def test_none_and_whole_floats_arrive_unchanged() -> None:
    text = """
@triton.jit
def k(x, A: tl.constexpr = "relu", B: tl.constexpr = ()):
    tl.store(x, (A is None) + 2 * len(B))
"""
    x = np.zeros(2)
    request = {"source": text, "kernel": "k", "signature": {"x": "*fp64"}, "interpret": True}
    kiln.load("triton", **request, constants={"A": None, "B": (1, None)}).launch(x, grid=1)
    assert x[0] == 5

    text = """
@triton.jit
def k(x, wide: tl.float64, narrow):
    tl.store(x, wide)
    tl.store(x + 1, narrow)
"""
    kernel = kiln.jit("triton", "k", ["x", "wide", "narrow"], source=text, interpret=True)
    kernel[1](x, 16777217.0, 16777217.0)
    assert x.tolist() == [16777217, 16777216]
    kernel[1](x, 2e50, 2.0)
    assert x.tolist() == [2e50, 2]
    with pytest.raises(kiln.UsageError, match="'narrow'.* cannot be 2e"):
        kernel[1](x, 0.5, 2e50)


def test_a_module_imports_from_sys_path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        text = f"import triton\nprint('{name}')\n@triton.jit\ndef k():\n    pass\n"
        (tmp_path / name / "ops.py").write_text(text)
        monkeypatch.setattr(sys, "path", [str(tmp_path / name), *sys.path])
        artifact = kiln.build("triton", source="from ops import k", kernel="k", interpret=True)
        assert artifact.log == name + "\n"
