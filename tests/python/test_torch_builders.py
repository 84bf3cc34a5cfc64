"""kiln.torch under PyTorch's builders other than CppCodeCache, and on a PyTorch that does not fit."""

# mypy: allow-untyped-decorators
import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import torch._inductor.compile_fx  # noqa: F401 (the parts wait for this module)
from shared import ROOT, output, python
from torch._inductor import autotune_process, codecache, config, cpp_builder, exc, utils
from torch._inductor.compile_worker import subproc_pool
from torch.utils import cpp_extension

import kiln
import kiln.torch
import kiln.triton
from kiln import _inductor_children

ANSWER = 'extern "C" int answer() { return 42; }\n'
DISABLERS = [functools.partial(config.patch, force_disable_caches=True), utils.fresh_cache]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_ninja = pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")


@pytest.fixture(autouse=True)
def engine(sandbox: None, monkeypatch: pytest.MonkeyPatch) -> Iterator[kiln.Engine]:
    """An engine whose cache is not the one that the environment names."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("inductor"))
    engine = kiln.Engine(cache_dir="own", precompile_after="inf")
    kiln.torch.install(engine)
    kiln.torch._warn_once.cache_clear()
    yield engine
    kiln.torch.uninstall()


def counts() -> tuple[int, int]:
    """The hits and misses of kiln-cc in the engine's cache, since the last call."""
    command = sys.executable, "-m", "kiln", "cache", "stats", "--json"
    variables = os.environ | {"KILN_CACHE_DIR": "own"}
    report = json.loads(output(*command, env=variables))
    output(*command, "--zero", env=variables)
    assert not report["reasons"]
    return report["hits"], report["misses"]


def build(source: str = ANSWER) -> int:
    """Builds a library in an empty folder, as AOTInductor does, and calls it."""
    folder = Path("built").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "a.cpp").write_text(source)
    builder = cpp_builder.CppBuilder(
        "a", str(folder / "a.cpp"), cpp_builder.CppOptions(), str(folder)
    )
    builder.build()
    return int(ctypes.CDLL(builder.get_target_file_path()).answer())


def extend(folder: str, name: str = "answer") -> int:
    """Builds an extension as a new process would, and calls it."""
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    Path(folder).mkdir(exist_ok=True)
    path = os.path.abspath(folder)
    cpp_extension.load_inline(
        name, ANSWER, build_directory=path, is_python_module=False, no_implicit_headers=True
    )
    return int(ctypes.CDLL(f"{path}/{name}.so").answer())


def test_a_builders_command_hits_in_the_engines_cache() -> None:
    variables = dict(os.environ)
    assert (build(), counts()) == (42, (0, 1))
    assert (build(), counts()) == (42, (1, 0))
    assert dict(os.environ) == variables
    kiln.torch.uninstall()
    assert (build(), counts()) == (42, (0, 0))
    assert cpp_builder.subprocess is cpp_extension.subprocess is codecache.subprocess is subprocess


def test_a_compile_error_is_as_without_kiln() -> None:
    def message() -> str:
        with pytest.raises(exc.CppCompileError) as caught:
            build("int broken = ;")
        return str(caught.value)

    miss, hit = message(), message()
    assert counts() == (1, 1)
    kiln.torch.uninstall()
    assert miss == hit == message()


def test_a_secret_is_only_in_the_commands_environment(
    engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    calls, run = [], subprocess.run

    def note(command: list[str], **named: Any) -> Any:
        calls.append((command, named.get("env") or {}))
        return run(command, **named)

    monkeypatch.setattr(subprocess, "run", note)
    with engine.settings(remote_token="sesame"):
        build()
    assert [each["KILN_REMOTE_TOKEN"] for _, each in calls if "KILN_REMOTE_TOKEN" in each] == [
        "sesame"
    ]
    assert "sesame" not in repr([command for command, _ in calls])


def test_another_node_hits_through_the_engines_remote(engine: kiln.Engine) -> None:
    engine.configure(remote=Path("remote").absolute().as_uri(), remote_secret="sesame")
    Path("remote").mkdir()
    build()
    settings = {"KILN_CACHE_DIR": "own", "KILN_REMOTE": engine.setting("remote")}
    settings["KILN_REMOTE_SECRET"] = "sesame"
    output(sys.executable, "-m", "kiln", "cache", "flush", env=os.environ | settings)
    engine.configure(cache_dir="other", compile="never")
    assert build() == 42
    with pytest.raises(exc.CppCompileError, match="compile"):
        build(ANSWER + "int more;")


@needs_ninja
@pytest.mark.parametrize("disable", DISABLERS)
def test_builds_are_real_where_torch_asks_for_that(disable: Callable[[], Any]) -> None:
    with disable():
        assert (build(), extend("a")) == (42, 42)
    assert (build(), counts()) == (42, (0, 1))


@pytest.mark.skipif(not shutil.which("nvcc", path="/usr/local/cuda/bin"), reason="needs nvcc")
def test_a_cutlass_kernel_hits(monkeypatch: pytest.MonkeyPatch) -> None:
    def command(sources: list[str], target: str, *_: object) -> str:
        return f"/usr/local/cuda/bin/nvcc -c {sources[0]} -o {target}"

    # The real command and key need a GPU and CUTLASS.
    monkeypatch.setattr(codecache.CUDACodeCache, "_compile_command", command)
    monkeypatch.setattr(codecache.CUDACodeCache, "_source_code_extra", lambda: "")
    for expected in ((0, 1), (1, 0)):
        utils.clear_caches()
        codecache.CUDACodeCache.write.cache_clear()
        shutil.rmtree("inductor", ignore_errors=True)
        path = codecache.CUDACodeCache.compile("__global__ void nothing() {}", "o")[0]
        assert (b"nothing" in Path(path).read_bytes(), counts()) == (True, expected)


@needs_ninja
@pytest.mark.parametrize("variable", ["TORCH_NO_COMPILER_WRAPPER", "UNUSED"])
def test_ninja_does_not_see_kiln_come_or_go(
    engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch, variable: str
) -> None:
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("CCACHE_DIR", os.path.abspath("ccache"))
    assert (extend("a"), counts()) == (42, (0, 2))
    shutil.rmtree("a")
    assert (extend("a"), counts()) == (42, (2, 0))
    assert (extend("elsewhere"), counts()) == (42, (2, 0))
    made = os.stat("a/answer.so").st_mtime_ns, Path("a/build.ninja").read_text()
    kiln.torch.uninstall()
    assert (extend("a"), extend("b")) == (42, 42)
    assert made == (os.stat("a/answer.so").st_mtime_ns, Path("a/build.ninja").read_text())
    kiln.torch.install(engine)
    assert (extend("b"), counts()) == (42, (0, 0))


@needs_ninja
def test_an_extensions_compiler_may_be_named_by_its_path(
    engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("TORCH_NO_COMPILER_WRAPPER", "1")
    monkeypatch.setenv("CXX", str(shutil.which("g++")))
    assert (extend("a"), extend("a"), counts()) == (42, 42, (0, 2))
    assert "kiln-cc" not in Path("a/build.ninja").read_text()
    shutil.rmtree("a")
    assert (extend("a"), counts()) == (42, (2, 0))
    kiln.torch.uninstall()
    extend("b")
    kiln.torch.install(engine)
    assert (extend("b"), counts()) == (42, (0, 0))


def test_a_model_from_aotinductor_hits_on_a_new_node() -> None:
    script = """if True:
        import kiln.torch, torch
        kiln.torch.install(kiln.Engine(cache_dir="own", precompile_after="inf"))
        from torch._inductor import aoti_compile_and_package, aoti_load_package
        x = torch.tensor([-1.0, 42.0])
        options = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
        model = torch.export.export(torch.nn.ReLU(), (x,))
        path = aoti_compile_and_package(model, package_path="a.pt2", inductor_configs=options)
        print(aoti_load_package(path)(x).tolist())
    """
    seen = []
    for _ in range(2):
        shutil.rmtree("inductor", ignore_errors=True)
        assert python(script) == "[0.0, 42.0]\n"
        seen.append(counts())
    assert seen[0][1] >= 4
    assert seen[1] == (sum(seen[0]), 0)


@contextlib.contextmanager
def tuning_process() -> Iterator[Callable[[Callable[[], int]], object]]:
    process = autotune_process.TuningProcess(None)

    def call(job: Callable[[], int]) -> object:
        process.put(job)
        return process.get(600)

    yield call
    process.shutdown()


@contextlib.contextmanager
def pipelined_pool() -> Iterator[Callable[[Callable[[], int]], object]]:
    with config.patch(pipeline_max_autotune_gemm=True):
        pool = autotune_process.AutotuneProcessPool()
        yield lambda job: pool.submit(job).result()
        pool._shutdown()


@contextlib.contextmanager
def graph_pool() -> Iterator[Callable[[Callable[[], int]], object]]:
    """The pool that compiles whole graphs, which is made to take this module's jobs for those."""
    module = importlib.import_module(_inductor_children._GRAPH_JOBS)
    pool = module._SubprocessFxCompile.process_pool()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_inductor_children, "_GRAPH_JOBS", __name__)
        yield lambda job: pool.submit(job).result()
    pool.shutdown()


@pytest.mark.parametrize("child", [tuning_process, pipelined_pool, graph_pool])
def test_a_child_process_follows_its_parent(child: Callable[[], Any]) -> None:
    with child() as call:
        assert (build(), counts()) == (42, (0, 1))
        assert (call(build), counts()) == (42, (1, 0))
        with config.patch(force_disable_caches=True):
            assert (call(build), counts()) == (42, (0, 0))
        kiln.torch.uninstall()
        assert (call(build), counts()) == (42, (0, 0))


def test_heavy_modules_wait_for_the_program() -> None:
    script = """if True:
        import sys, torch
        before = set(sys.modules)
        import kiln.torch
        kiln.torch.install()
        print([name for name in set(sys.modules) - before if name.startswith(("torch", "triton"))])
        import torch.utils.cpp_extension as extensions
        print(type(extensions.subprocess).__name__, "torch._inductor" in sys.modules)
    """
    assert python(script) == "[]\n_View False\n"


@pytest.mark.parametrize("first", ["torch", "kiln.torch"])
def test_the_variable_covers_extensions(first: str) -> None:
    script = f"""if True:
        import site, sys; site.addsitedir({str(ROOT / "build/python")!r})
        import logging; logging.getLogger("kiln").addHandler(logging.StreamHandler(sys.stdout))
        import {first}, torch.utils.cpp_extension as extensions
        print(type(extensions.subprocess).__name__)
    """
    assert (
        output(sys.executable, "-c", script, env=os.environ | {"KILN_HOOKS": "torch"}) == "_View\n"
    )


@needs_triton
def test_triton_is_covered_unless_the_program_did_that(engine: kiln.Engine) -> None:
    triton = importlib.import_module("triton")
    assert kiln.triton._hook._engine is engine
    kiln.torch.uninstall()
    assert not hasattr(triton.compile, "__wrapped__")
    for steps in ((kiln.triton, kiln.torch), (kiln.torch, kiln.triton)):
        for module in steps:
            module.install()
        kiln.torch.uninstall()
        assert hasattr(triton.compile, "__wrapped__")
        kiln.triton.uninstall()


NEEDED = {
    "_run_compile_cmd": (cpp_builder, "AOTInductor"),
    "CUDACodeCache": (codecache, "CUTLASS"),
    "ROCmCodeCache": (codecache, "CUTLASS"),
    "TuningProcess": (autotune_process, "child processes"),
    "AutotuneProcessPool": (autotune_process, "child processes"),
    "SubprocPool": (subproc_pool, "child processes"),
    "_run_ninja_build": (cpp_extension, "cpp_extension"),
}


@needs_ninja
@pytest.mark.parametrize("name", NEEDED)
def test_a_missing_name_leaves_out_only_its_part(
    engine: kiln.Engine, caplog: pytest.LogCaptureFixture, name: str
) -> None:
    module, part = NEEDED[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, name)
        kiln.torch.install(engine)
        kiln.torch.install(engine)
    (warning,) = (each.message for each in caplog.records if each.name == "kiln")
    assert part in warning and name in warning
    assert (build(), counts()) == (42, (0, 0 if module is cpp_builder else 1))
    assert (extend("a"), counts()) == (42, (0, 0 if module is cpp_extension else 2))


def test_a_public_setting_serves_where_no_patch_fits(
    engine: kiln.Engine, caplog: pytest.LogCaptureFixture
) -> None:
    original = config.cpp.cxx
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpp_builder, "_run_compile_cmd", lambda command, folder: None)
        patch.delattr(codecache, "CppCodeCache")
        kiln.torch.install(engine)
    assert len([each for each in caplog.records if each.name == "kiln"]) == 1
    assert build() == 42
    counts()
    takes_words = hasattr(cpp_builder, "_compiler_command")
    assert (build(), counts()[0] > 0) == (42, takes_words)
    kiln.torch.uninstall()
    assert config.cpp.cxx == original
