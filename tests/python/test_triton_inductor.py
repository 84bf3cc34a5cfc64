"""Inductor's GPU kernels under kiln.triton.install(), and KILN_HOOKS=torch."""

# mypy: allow-untyped-decorators
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import triton
from shared import ROOT, output
from torch._inductor import async_compile, codecache, config
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton_program import use_driver

import kiln
import kiln.torch
import kiln.triton

# This has the form that Inductor gives a kernel for an H100. It has two configurations.
SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={'x': 4096},
    filename=__file__,
    triton_meta={
        'signature': {'in_out_ptr0': '*fp32', 'xnumel': 'i32', 'XBLOCK': 'constexpr'},
        'device': DeviceProperties(type='cuda', index=0, multi_processor_count=132, cc=90, major=9,
            regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, warp_size=32),
        'constants': {},
        'configs': [{(0,): [['tt.divisibility', 16]]}],
    },
    inductor_meta={'grid_type': 'Grid1D', 'kernel_name': 'relu', 'mutated_arg_names': []},
)
@triton.jit
def relu(in_out_ptr0, xnumel, XBLOCK: tl.constexpr):
    x0 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tmp0 = tl.load(in_out_ptr0 + x0, x0 < xnumel)
    tl.store(in_out_ptr0 + x0, triton_helpers.maximum(tmp0, FLOOR), x0 < xnumel)
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("triton-cache"))
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "_make_launchers", lambda self: None)
    use_driver()
    yield
    kiln.triton.uninstall()


def compile_kernels(*floors: str) -> list[Any]:
    """Does what the module that Inductor writes for a graph does."""
    codecache.PyCodeCache.cache_clear()
    compiler = async_compile.AsyncCompile()
    scope = {floor: compiler.triton("relu", SOURCE.replace("FLOOR", floor)) for floor in floors}
    compiler.wait(scope)
    return [result.kernel for kernel in scope.values() for result in kernel.compile_results]


def test_kernels_are_built_here_and_suit_the_static_launcher() -> None:
    with config.patch(compile_threads=1, use_static_triton_launcher=False):
        expected = [kernel.kernel for kernel in compile_kernels("0", "1")]
    assert len(expected) == 4
    kiln.triton.install()
    for threads, hits in ((2, 0), (2, 4), (1, 8)):
        with config.patch(compile_threads=threads, strict_static_triton_launcher=True):
            kernels = compile_kernels("0", "1")
        assert [Path(kernel.cubin_path).read_bytes() for kernel in kernels] == expected
        assert (kiln.stats()["compiles"], kiln.stats()["hits"]) == (4, hits)
    assert not async_compile._pool_set

    with config.patch(compile_threads=2), pytest.raises(triton.CompilationError, match="missing"):
        compile_kernels("missing")


def test_kernels_are_tritons_own_where_torch_disables_caches() -> None:
    kiln.torch.install()
    with config.patch(compile_threads=1):
        with config.patch(force_disable_caches=True):
            assert len(compile_kernels("0")) == 2
        assert kiln.stats()["compiles"] == 0
        compile_kernels("0")
    kiln.torch.uninstall()
    assert kiln.stats()["compiles"] == 2


def test_the_variable_installs_both_hooks() -> None:
    script = f"""if True:
        import site; site.addsitedir({str(ROOT / "build/python")!r})
        import torch._inductor.compile_fx
        from torch._inductor import async_compile, codecache
        print(codecache.CppCodeCache.load_async.__module__)
        print(async_compile.AsyncCompile.triton.__code__.co_filename)
    """
    environment = os.environ | {"KILN_HOOKS": "torch"}
    cpp, gpu = output(sys.executable, "-c", script, env=environment).split()
    assert (cpp, Path(gpu).name) == ("kiln._inductor_kernels", "_patches.py")
