"""kiln.triton.install(), against what Triton does by itself."""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
import importlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import triton
import triton.language as tl
import triton_program
from shared import ROOT, output
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import cuda
from triton.runtime.errors import OutOfResources, PTXASError
from triton_program import FLOATS, fill, tuned, use_driver

import kiln
import kiln.triton
from kiln.triton import artifact_of

PROGRAM = (sys.executable, "-B", triton_program.__file__)


@pytest.fixture(scope="module")
def engine(tmp_path_factory: pytest.TempPathFactory) -> kiln.Engine:
    """The tests share an engine, so that they share its worker."""
    return kiln.Engine(cache_dir=tmp_path_factory.mktemp("cache"), idle=5, jobs=2)


@pytest.fixture(autouse=True)
def launched(engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch) -> Iterator[list[Any]]:
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton-cache").absolute()))
    assert kiln.triton.install(engine)
    with engine.settings(salt=os.getcwd()):
        yield use_driver()
    kiln.triton.uninstall()


def warm(function: Any = fill, **named: Any) -> Any:
    """Compiles a function as a new kernel, which has nothing in memory."""
    return triton.jit(function).warmup(FLOATS, 100, grid=(1,), **{"BLOCK": 32} | named)


def built(kernel: Any) -> kiln.Artifact:
    artifact = artifact_of(kernel)
    assert artifact
    return artifact


def unhooked(action: Any) -> Any:
    kiln.triton.uninstall()
    return action()


@pytest.mark.parametrize("target", [triton_program.TARGET, GPUTarget("hip", "gfx942", 64)])
def test_a_kernel_is_what_triton_makes(target: Any) -> None:
    use_driver(target)
    first, second = warm(), warm()
    assert (built(first).outcome, built(second).outcome) == ("compiled", "cached")
    assert not Path("triton-cache").exists()
    theirs = unhooked(warm)
    assert artifact_of(theirs) is None
    assert second.kernel == theirs.kernel
    assert second.asm == theirs.asm
    assert second.metadata == theirs.metadata._replace(hash=second.hash)
    assert second.metadata_group.keys() == theirs.metadata_group.keys()


def test_it_reaches_a_function_that_has_run_and_lets_go_of_it(engine: kiln.Engine) -> None:
    kiln.triton.uninstall()
    before = triton.compile, dict(vars(triton.JITFunction)), dict(vars(triton.runtime.Autotuner))
    old, new = triton.jit(fill), triton.jit(fill)
    old[(1,)](FLOATS, 1, 2)
    for block in (4, 8):
        kiln.triton.install(engine)
        kiln.triton.install(engine)
        assert artifact_of(old[(1,)](FLOATS, 1, block))
        assert artifact_of(new[(1,)](FLOATS, 1, block))
        kiln.triton.uninstall()
    assert artifact_of(new[(1,)](FLOATS, 1, 2)) is None
    assert before == (triton.compile, vars(triton.JITFunction), vars(triton.runtime.Autotuner))


@pytest.mark.parametrize("way", ["launch", "warmup"])
def test_a_sweep_is_submitted_whole_and_once(
    way: str, engine: kiln.Engine, launched: list[Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    events = []
    submit = engine.submit

    def noting_submit(*given: Any, **named: Any) -> kiln.Future:
        events.append("submit")
        return submit(*given, **named)

    monkeypatch.setattr(engine, "submit", noting_submit)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: events.append("ask"))
    kernel = tuned((16, 32, 64, 128), prune_configs_by={"early_config_prune": drop_first})
    if way == "launch":
        kernel[(1,)](FLOATS, 64)
        assert kernel.best_config.kwargs == {"BLOCK": 128}
        binaries = launched[:3]
    else:
        binaries = [each.kernel for each in kernel.warmup(FLOATS, 64, grid=(1,))]
    assert events == ["submit"] * 3 + ["ask"] * 3
    assert binaries == [each.kernel for each in tuned().warmup(FLOATS, 64, grid=(1,))]
    assert len(set(binaries)) == 3


def drop_first(configs, *_, **__):
    return configs[1:]


def test_a_sweep_skips_what_triton_skips(launched: list[Any]) -> None:
    kernel = tuned((32, 1, 64))
    kernel[(1,)](FLOATS, 64)
    assert [timings[0] for timings in kernel.configs_timings.values()] == [-1, float("inf"), -2]
    with pytest.raises(CompileTimeAssertionFailure, match="too small"):
        tuned((32, 1)).warmup(FLOATS, 64, grid=(1,))


def test_a_sweep_heeds_each_pre_hook(engine: kiln.Engine) -> None:
    tensor = triton.runtime.MockTensor(tl.float32)
    kernel = tuned((32, 32))
    for config, dtype in zip(kernel.configs, (tl.float16, tl.int8)):
        config.pre_hook = lambda given, dtype=dtype: setattr(given["x"], "dtype", dtype)
    before = engine.stats()["misses"]
    kernel[(1,)](tensor, 64)
    assert engine.stats()["misses"] == before + 2


def test_stored_timings_need_only_the_winner(engine: kiln.Engine) -> None:
    tuned((32, 64), cache_results=True)[(1,)](FLOATS, 64)
    before = engine.stats()["hits"]
    tuned((32, 64), cache_results=True)[(1,)](FLOATS, 64)
    assert engine.stats()["hits"] == before + 1


def test_async_compile_mode() -> None:
    with ThreadPoolExecutor(2) as executor, triton.AsyncCompileMode(executor):
        kernels = tuned((32, 64)).warmup(FLOATS, 64, grid=(1,))
    assert len({built(each).key for each in kernels}) == 2


def test_errors_are_tritons_own(caplog: pytest.LogCaptureFixture) -> None:
    def wrong_assembly(x, n, BLOCK: tl.constexpr):
        tl.store(x, tl.inline_asm_elementwise("nonsense $0;", "=r", [], tl.int32, False, 1))

    with pytest.raises(triton.CompilationError) as ours:
        warm(BLOCK=3)
    for _ in range(2):
        with pytest.raises(PTXASError, match="nonsense"):
            warm(wrong_assembly)
    too_wide = warm(num_warps=64)
    assert artifact_of(too_wide)
    with pytest.raises(OutOfResources):
        too_wide[1, 1, 1]
    with pytest.raises(triton.CompilationError) as theirs:
        unhooked(lambda: warm(BLOCK=3))
    assert str(ours.value) == str(theirs.value)
    assert not caplog.messages


def test_a_worker_that_fails_leaves_the_kernel_to_triton(
    engine: kiln.Engine, caplog: pytest.LogCaptureFixture
) -> None:
    with engine.settings(python="false"):
        assert [artifact_of(warm(BLOCK=block)) for block in (2, 4)] == [None, None]
    assert len(caplog.messages) == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_JOBS", "many")
        kiln.triton.install()
        assert artifact_of(warm()) is None
    assert "KILN_JOBS" in caplog.messages[1]
    kiln.triton.install(engine)
    with engine.settings(compile="never"), pytest.raises(kiln.Error) as failure:
        warm()
    assert failure.value.kind == "miss"


def test_a_fault_in_the_hook_leaves_the_kernel_to_triton(
    caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(fill, "__module__", None)
    assert artifact_of(warm())
    monkeypatch.delattr("kiln._triton_builds.Build.finish")
    assert artifact_of(warm()) is None
    assert "AttributeError" in caplog.text


def test_debugging_knobs_work(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "1")
    monkeypatch.setenv("TRITON_DUMP_DIR", "dumps")
    warm()
    assert list(Path("dumps").glob("*/fill.ttgir"))
    monkeypatch.delenv("TRITON_KERNEL_DUMP")
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    assert artifact_of(warm()) is None


MODULE = """
import triton, triton.language as tl, settings
from triton.language.extra import libdevice

TYPE = tl.float16
SCALE = tl.constexpr(2)

@triton.jit
def helper(value, offset: tl.constexpr = 1):
    return value + offset

@triton.constexpr_function
def from_file():
    return settings.state[0]

def plain(x, n, BLOCK: tl.constexpr):
    tl.store(x, helper(tl.load(x).to(TYPE)) * SCALE + settings.BIAS + tl.exp(tl.load(x)))
    tl.store(x + 1, libdevice.exp(tl.load(x).sigmoid()))

def computed(x, n, BLOCK: tl.constexpr):
    tl.store(x, from_file())
"""


@pytest.fixture
def module(monkeypatch: pytest.MonkeyPatch) -> Iterator[Any]:
    Path("settings.py").write_text("BIAS = 5\nstate = [1]")
    Path("kernels.py").write_text(MODULE)
    monkeypatch.syspath_prepend(os.getcwd())
    yield importlib.import_module("kernels")
    del sys.modules["kernels"], sys.modules["settings"]


def test_the_front_end_runs_again_only_after_a_change(
    module: Any, engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    from kiln._triton_front import Compile
    from kiln._triton_requests import Requests

    def arguments() -> tuple[Any, Any, Any]:
        signature = {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        source = triton.compiler.ASTSource(triton.jit(module.plain), signature, {"BLOCK": 1})
        return source, triton_program.TARGET, {}

    moved = os.path.abspath(shutil.copy("kernels.py", "moved.py"))
    changes = [
        (module, "unused", 1),
        (module, "TYPE", tl.bfloat16),
        (module, "SCALE", tl.constexpr(2.5)),
        (module.settings, "BIAS", 6),
        (module.helper, "noinline", True),
        (module.helper, "_src", module.helper.src.replace("+", "-")),
        (module.plain, "__code__", module.plain.__code__.replace(co_filename=moved)),
        (tl, "exp", tl.log),
        (tl.tensor, "sigmoid", tl.tensor.sqrt),
        (cuda.libdevice, "exp", cuda.libdevice.fast_expf),
    ]
    seen = set()
    for owner, name, value in changes:
        monkeypatch.setattr(owner, name, value, raising=False)
        expected = Compile(*arguments()).lower()
        for must_lower in (True, False):
            requests = Requests(engine)
            assert requests.make(*arguments())["lowered"]["ir"] == expected
            assert requests.has_lowered == must_lower
        assert expected not in seen, name
        seen.add(expected)

    monkeypatch.setattr(tl.tensor, "sigmoid", lambda self: self)
    for _ in range(2):
        requests = Requests(engine)
        requests.make(*arguments())
        assert requests.has_lowered


def test_a_constexpr_function_always_runs(module: Any) -> None:
    first = warm(module.computed)
    module.settings.state[0] = 2
    assert warm(module.computed).kernel != first.kernel


def test_a_changed_global_is_still_an_error(module: Any) -> None:
    warm(module.plain)
    kernel = triton.jit(module.plain)
    assert built(kernel[(1,)](FLOATS, 100, 32)).outcome == "cached"
    module.SCALE = tl.constexpr(3)
    with pytest.raises(RuntimeError, match="SCALE has changed"):
        kernel[(1,)](FLOATS, 100, 32)


def test_explain_and_eviction(engine: kiln.Engine) -> None:
    kernel = warm(num_warps=4)
    reasons = "\n".join(built(warm(num_warps=8, BLOCK=64)).explain())
    assert "num_warps=8" in reasons and "BLOCK=64" in reasons
    assert "ld.so.cache" not in reasons
    paths = [Path(path) for path in kernel.metadata_group.values()]
    clear = (ROOT / "build/bin/kiln", "cache", "clear")
    environment = os.environ | {"KILN_CACHE_DIR": engine.setting("cache_dir")}
    output(*clear, env=environment)
    assert all(path.exists() for path in paths)


@pytest.fixture
def hooked() -> dict[str, str]:
    """An environment in which Python reads the package's .pth file, as it does after pip."""
    folder = ROOT / "build/python"
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"import site; site.addsitedir({str(folder)!r})")
    return os.environ | {"PYTHONPATH": os.path.abspath("site"), "KILN_HOOKS": "triton,torch"}


def test_ranks_remotes_and_bundles(hooked: dict[str, str]) -> None:
    unhooked, miss, binaries = output(*PROGRAM, env=hooked | {"KILN_HOOKS": ""}).split()
    assert (unhooked, miss) == ("unhooked", "miss")

    shared = hooked | {"KILN_REMOTE": Path("remote").absolute().as_uri()}
    ranks = [subprocess.Popen(PROGRAM, env=shared, stdout=subprocess.PIPE) for _ in range(8)]
    reports = [rank.communicate()[0].decode().split() for rank in ranks]
    assert sum(int(report[0]) for report in reports) == len(triton_program.BLOCKS)
    assert {report[-1] for report in reports} == {binaries}

    record = (ROOT / "build/bin/kiln", "bundle", "record", "app.tar", "--", *PROGRAM)
    served = f"0 hit {binaries}\n"
    assert output(*record, env=shared | {"KILN_CACHE_DIR": os.path.abspath("node")}) == served
    sealed = {"KILN_BUNDLE": "app.tar", "KILN_COMPILE": "never", "KILN_PYTHON": "/no/python"}
    assert output(*PROGRAM, env=hooked | sealed | {"KILN_CACHE_DIR": "production"}) == served


def stderr_of(script: str, environment: dict[str, str]) -> str:
    command = (sys.executable, "-B", "-c", script)
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


def test_the_variable_loads_nothing_until_it_is_needed(hooked: dict[str, str]) -> None:
    script = """if True:
        import importlib.util, sys
        assert importlib.util.find_spec("triton")
        assert "kiln" not in sys.modules
        import triton
        assert triton.compile.__wrapped__ and "torch" not in sys.modules
        assert type(triton.__loader__).__name__ == "SourceFileLoader"
    """
    printed = stderr_of(script, hooked | {"KILN_HOOKS": "triton, tritn"})
    assert printed == "KILN_HOOKS: there is no hook 'tritn'; there are: triton, torch\n"


def test_the_variable_and_the_call_go_together(hooked: dict[str, str]) -> None:
    script = """if True:
        import kiln.triton
        assert kiln.triton.install()
        kiln.triton.uninstall()
        import triton
        assert not hasattr(triton.compile, "__wrapped__")
    """
    assert stderr_of(script, hooked) == ""


@pytest.mark.parametrize(
    "change", ["del triton.runtime.Autotuner._bench", "triton.compiler.compiler.compile = len"]
)
def test_a_triton_that_does_not_fit_is_left_alone(change: str) -> None:
    script = f"""if True:
        import kiln.triton, triton
        {change}
        before = triton.compile
        assert not kiln.triton.install() and not kiln.triton.install()
        assert triton.compile is before
        kiln.triton.uninstall()
    """
    (line,) = stderr_of(script, dict(os.environ)).splitlines()
    assert line.startswith("kiln.triton leaves this Triton alone: ")
