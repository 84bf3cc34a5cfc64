"""Tests the triton backend from Python: a compile that is split after its front end, and the values
and modules that Python gives a request."""

# mypy: allow-untyped-decorators
import json
import re
import sys
from fnmatch import fnmatch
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


def request_for(source: Any, target: Any, options: Any, strict: bool = False) -> Any:
    work = front.Compile(source, target, options)
    return work.request(work.lower, strict)


def assert_same_as_triton(target: Any, **options: object) -> kiln.Artifact:
    artifact = kiln.build("triton", **request_for(source(), target, options))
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
        unoptimised = kiln.build("triton", **request_for(source(), TARGET, {"num_warps": 2}))
    assert unoptimised.read() != artifact.read()
    assert "TRITON_ALWAYS_COMPILE" in str(unoptimised.not_kept)


def test_what_a_worker_cannot_do_is_an_error(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(CompilationError, match="power of 2"):
        request_for(source(3), TARGET, {})

    crowded = {"num_warps": 64}
    artifact = kiln.build("triton", **request_for(source(), TARGET, crowded))
    with pytest.raises(kiln.Error, match="scale needs 2048 threads"):
        artifact.load()
    with pytest.raises(kiln.CompileError, match=r"front.py:\d+: scale needs 2048 threads"):
        kiln.build("triton", **request_for(source(), TARGET, crowded, strict=True))

    request = request_for(source(), TARGET, {})
    with pytest.raises(kiln.UsageError, match="cannot go with 'num_warps'"):
        kiln.build("triton", **request, num_warps=8)
    monkeypatch.setattr(front, "HOME", "/elsewhere")
    with pytest.raises(kiln.CompileError, match="in /elsewhere, but the worker has"):
        kiln.build("triton", **request_for(source(), TARGET, {}))
    backend = type(triton.compiler.make_backend(TARGET))
    monkeypatch.setattr(backend, "make_ptx", lambda *_: "")
    with pytest.raises(front.Unsupported, match="has replaced one of Triton's stages"):
        request_for(source(), TARGET, {})
    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", print)
    with pytest.raises(front.Unsupported, match="add_stages_inspection_hook"):
        request_for(source(), TARGET, {})


def test_a_knob_that_only_this_triton_knows_is_passed(monkeypatch: pytest.MonkeyPatch) -> None:
    plain = kiln.build("triton", **request_for(source(), TARGET, {}))
    monkeypatch.setattr(type(knobs.nvidia), "novel", knobs.env_str("NOVEL_KNOB", ""), raising=False)
    monkeypatch.setenv("NOVEL_KNOB", "1")
    assert kiln.build("triton", **request_for(source(), TARGET, {})).key != plain.key


def test_each_knob_of_the_compiler_is_keyed() -> None:
    """A module's request cannot ask Triton which variables it reads, so the backend lists them."""
    groups = [getattr(knobs, name) for name in front.KNOB_GROUPS]
    names = {knob.key for group in groups for knob in group.knob_descriptors.values()}
    header = Path(front.ROOT, "include/triton/Tools/Sys/GetEnv.h")  # Triton 3.6 has no headers.
    names.update(re.findall(r'"([A-Z][A-Z_0-9]+)",', header.read_text()) if header.exists() else ())
    listed = kiln.run("return require('kiln.plugins.triton.jobs').env")
    assert len(names) > 30
    assert [x for x in names if not any(fnmatch(x, pattern) for pattern in listed)] == []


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


def test_a_module_that_imports_torch_is_imported_once() -> None:
    text = "import torch\nimport os\nprint(os.getpid())\n@triton.jit\ndef k(C: tl.constexpr): pass"
    request = {"source": text, "kernel": "k", "arch": "sm_90"}
    logs = {kiln.build("triton", **request, constants={"C": value}).log for value in (1, 2)}
    assert len(logs) == 1 and logs != {""}


def test_a_module_imports_from_sys_path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        text = f"import triton\nprint('{name}')\n@triton.jit\ndef k():\n    pass\n"
        (tmp_path / name / "ops.py").write_text(text)
        monkeypatch.setattr(sys, "path", [str(tmp_path / name), *sys.path])
        artifact = kiln.build("triton", source="from ops import k", kernel="k", interpret=True)
        assert artifact.log == name + "\n"


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (None, "3.0 if V is None else 0.0"),
        ((4, (None, 3.0)), "V[1][1]"),
        (tl.float16, "tl.full((), 3.0001, V)"),
    ],
)
def test_a_jit_constant_may_be_any_kind(value: object, stored: str) -> None:
    text = f"@triton.jit\ndef k(x, V: tl.constexpr):\n    tl.store(x, {stored})\n"
    parameters: Any = ["x", {"name": "V", "constant": True}]
    kernel = kiln.jit("triton", "k", parameters, source=text, interpret=True)
    x = np.zeros(1, np.float32)
    kernel[1](x, V=value)
    assert x[0] == 3

    again = kiln.jit("triton", "k", parameters, source=text, interpret=True)
    again.preload(kernel.save()).wait()
    again.on("before_compile", lambda variant: False)
    x[0] = 0
    again[1](x, V=value)
    assert x[0] == 3


def test_a_plain_default_is_an_argument() -> None:
    text = "@triton.jit\ndef k(x, scale=0.5, n=3):\n    tl.store(x + n, scale.to(tl.float16))\n"
    request = {"source": text, "kernel": "k", "signature": {"x": "*fp16"}}
    parameters = kiln.build("triton", **request, arch="sm_90").metadata()["parameters"]
    assert [(x["type"], x.get("value")) for x in parameters[1:]] == [("fp32", 0.5), ("i32", 3)]
    x = np.zeros(4, np.float16)
    kiln.load("triton", **request, interpret=True).launch(x, grid=1)
    assert x.tolist() == [0, 0, 0, 0.5]


def test_warming_on_a_host_array_says_what_to_give() -> None:
    kernel = kiln.jit("triton", "k", ["x"], source="@triton.jit\ndef k(x): pass", arch="sm_90")
    with pytest.raises(kiln.UsageError, match="memory of a cuda device.* give its type"):
        kernel.warm(np.zeros(4, np.float32))
