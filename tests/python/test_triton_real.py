"""Compiles real kernels by each route, and compares the machine code with Triton's own."""

# mypy: allow-untyped-decorators
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import real_kernels
import triton
import triton.language as tl
from shared import ROOT, output

import kiln
import kiln.triton

LUA = """
local ffi = require "ffi"
local kiln = require "kiln"
local null = kiln.util.json.null
local futures = {}
for i, request in ipairs(%s) do futures[i] = kiln.submit("triton", request) end
for _, artifact in ipairs(kiln.wait(futures)) do print(artifact.outcome, artifact:path()) end
"""


@pytest.fixture(scope="module")
def launches() -> list[real_kernels.Launch]:
    found = real_kernels.collect()
    assert len(found) >= 30
    return found


@pytest.fixture(scope="module")
def expected(launches: list[real_kernels.Launch], tmp_path_factory: Any) -> Iterator[list[Any]]:
    """Triton's own CompiledKernel for each launch."""
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as executor:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield list(executor.map(lambda launch: launch.bare().warmup(), launches))


def sass_of(cubin: Path | str) -> str:
    text = output(triton.knobs.nvidia.cuobjdump.path, "-sass", cubin)
    assert "EXIT" in text
    return text[text.index("Function :") :]


def tritons_sass(kernel: Any) -> str:
    return sass_of(next(x for x in kernel.metadata_group.values() if x.endswith(".cubin")))


def test_under_the_hook(launches: list[real_kernels.Launch], expected: list[Any]) -> None:
    """Equal binaries have equal SASS. The second round has nothing in memory, as a new process."""

    def compile_anew(launch: real_kernels.Launch) -> Any:
        launch.layers[-1].device_caches.clear()
        return launch.bare().warmup()

    kiln.triton.install()
    try:
        for outcome in ("compiled", "cached"):
            with ThreadPoolExecutor(2) as executor:
                kernels = list(executor.map(compile_anew, launches))
            for ours, theirs in zip(kernels, expected, strict=True):
                artifact = kiln.triton.artifact_of(ours)
                assert artifact and artifact.outcome == outcome, theirs.name
                assert ours.kernel == theirs.kernel, theirs.name
                assert ours.metadata == theirs.metadata._replace(hash=ours.hash)
    finally:
        kiln.triton.uninstall()


def test_through_kiln_jit(launches: list[real_kernels.Launch], expected: list[Any]) -> None:
    futures = []
    for launch in launches:
        kernel = kiln.jit(launch.with_first_config(), arch=real_kernels.ARCH)
        warmed = kernel.warm(*launch.arguments, **launch.named, wait=False)
        futures.append(warmed[0] if isinstance(warmed, list) else warmed)
    for future, theirs in zip(futures, expected, strict=True):
        assert future.result().read() == theirs.kernel, theirs.name


def as_lua(value: Any) -> str:
    if isinstance(value, tl.constexpr):
        return as_lua(value.value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{as_lua(key)}] = {as_lua(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",\n".join(map(as_lua, value)) + "}"
    if isinstance(value, float):
        return f'ffi.new("double", {value!r})'
    return json.dumps(f"tl.{value.codegen_name()}" if isinstance(value, tl.dtype) else value)


def request_like(kernel: Any) -> dict[str, Any]:
    """Returns the request for a `file` that asks for what Triton has compiled."""
    source = kernel.src
    names = source.fn.arg_names
    aligned = {names[path[0]] for path, hints in source.attrs.items() if hints}
    options = ("num_warps", "num_stages", "num_ctas", "maxnreg")
    return {
        "file": source.fn.fn.__code__.co_filename,
        "kernel": source.fn.__name__,
        "arch": real_kernels.ARCH,
        "signature": {
            name: kind + ":16" * (name in aligned)
            for name, kind in source.signature.items()
            if kind != "constexpr"
        },
        "constants": {names[path[0]]: value for path, value in source.constants.items()},
        "options": {name: getattr(kernel.metadata, name) for name in options},
    }


def test_from_lua(expected: list[Any]) -> None:
    Path("build.lua").write_text(LUA % as_lua([request_like(each) for each in expected]))
    command = (ROOT / "build/bin/kiln", "run", "build.lua")
    environment = os.environ | {"KILN_PYTHON": sys.executable, "TRITON_DISABLE_LINE_INFO": "0"}
    for outcome in ("compiled", "cached"):
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stderr
        rows = [line.split("\t") for line in ran.stdout.splitlines()]
        assert [row[0] for row in rows] == [outcome] * len(expected), ran.stderr
    with ThreadPoolExecutor(2) as executor:
        ours = executor.map(sass_of, [row[1] for row in rows])
        theirs = executor.map(tritons_sass, expected)
        for kernel, one, other in zip(expected, ours, theirs, strict=True):
            assert one == other, kernel.name
