"""The C++ libraries of torch.compile, built by kiln."""

# mypy: allow-untyped-decorators
import copy
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from environment import configure
from models import MODELS
from torch._inductor import codecache, compile_fx, config, exc, utils  # noqa: F401

import kiln
import kiln.torch
from kiln import _inductor_binding, _inductor_caches, _inductor_libraries

HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
Bindings = codecache.CppPythonBindingsCodeCache


@pytest.fixture(scope="module")
def engine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[kiln.Engine]:
    folder = tmp_path_factory.mktemp("torch")
    configure(folder / "inductor")
    engine = kiln.Engine(cache_dir=folder / "kiln", jobs=2)
    kiln.torch.install(engine)
    with config.patch({"compile_threads": 2, "cpp.vec_isa_ok": True}):
        yield engine
    kiln.torch.uninstall()


@pytest.fixture
def built(engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch) -> Callable[[], list[Any]]:
    """Returns a function that lists the artifacts of Inductor's libraries, hits included."""
    futures, submit = [], engine.submit

    def note(backend: str, **options: object) -> kiln.Future:
        future = submit(backend, **options)
        if options.get("name") == "inductor":
            futures.append(future)
        return future

    monkeypatch.setattr(engine, "submit", note)
    return lambda: [future.result() for future in futures]


def outcomes(artifacts: list[kiln.Artifact]) -> list[str]:
    return [artifact.outcome for artifact in artifacts]


def returning(value: object) -> str:
    return f'extern "C" int get() {{ return {value}; }}'


def copy_of(source: str) -> Path:
    """Returns where Inductor keeps the library of a source."""
    sources = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.main.cpp")
    (path,) = (each for each in sources if each.read_text().startswith(source))
    return path.with_suffix(".so")


@pytest.mark.parametrize("make", MODELS)
@config.patch(compile_threads=1)  # A graph's kernels are then one group, however slow the machine.
def test_a_model_agrees_with_eager_and_is_built_in_groups(built: Any, make: Any) -> None:
    torch.manual_seed(0)
    model, batch = make()
    twin = copy.deepcopy(model)
    expected, actual = twin(batch), torch.compile(model, fullgraph=True, dynamic=False)(batch)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    actual.backward(gradient)
    torch.testing.assert_close(
        [actual, *(each.grad for each in model.parameters())],
        [expected, *(each.grad for each in twin.parameters())],
        rtol=1e-4,
        atol=1e-4,
    )
    assert set(outcomes(built())) == {"compiled"}  # A head start leads to no second request.
    assert sum(not each.group_size for each in built()) <= 1 < len(built())


def test_the_header_is_precompiled_for_later_graphs(engine: kiln.Engine) -> None:
    for value in (1, 2):
        Bindings.load_pybinding([], f'extern "C" void kernel() {{ (void){value}; }}')
    x = torch.eye(4)
    torch.testing.assert_close(torch.compile(lambda a: a @ a)(x), x)
    cache, deadline = Path(engine.setting("cache_dir")), time.monotonic() + 120
    while not list(cache.glob("v1/objects/*/*.gch")) and time.monotonic() < deadline:
        time.sleep(0.1)
    (header,) = cache.glob("v1/objects/*/*.gch")
    assert header.stat().st_size > 0  # One that must not be used is emptied.


def test_a_kernel_is_begun_before_inductor_asks_for_it(
    built: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    counts, load = [], codecache.PyCodeCache.load_by_key_path

    def note(*arguments: object, **named: object) -> Any:
        counts.append(len(built()))
        return load(*arguments, **named)

    monkeypatch.setattr(codecache.PyCodeCache, "load_by_key_path", note)
    x = torch.arange(4.0)
    torch.testing.assert_close(torch.compile(lambda a: a * 3 + 1)(x), x * 3 + 1)
    assert (counts[0], outcomes(built())) == (1, ["compiled"])


def test_the_binding_behaves_as_inductors(built: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    assert _inductor_binding.is_known(Bindings)
    source = """extern "C" void kernel(double *out, const int64_t n, float f, uintptr_t p) {
      if (n == 7) throw std::runtime_error("seven");
      if (n == 8) throw 8;
      out[0] = n, out[1] = f, out[2] = p;
    }"""
    out = torch.zeros(3, dtype=torch.float64)
    calls: list[Any] = [
        (-1, -1.0, 2**63),
        (2, 3, -1),
        (7, 0, 0),
        (8, 0, 0),
        (2**70, 0, 0),
        (0.5, 0, 0),
    ]
    calls += [(0, "", 0)]

    def behaviour() -> list[object]:
        Bindings.cache_clear()
        kernel = Bindings.load_pybinding(["double*", "const int64_t", "float", "uintptr_t"], source)
        results = []
        for arguments in [*((out, *call) for call in calls), (None, 0, 0, 0), (out,)]:
            try:
                results.append(kernel(*arguments) or out.tolist())
            except RuntimeError as error:
                results.append(str(error).splitlines()[0])
        return results

    ours = behaviour()
    monkeypatch.setattr(_inductor_binding, "_KNOWN_TEMPLATES", set())
    assert ours == behaviour()
    assert [b"kiln_binding" in each.read() for each in built()] == [True, False]


def test_an_edited_header_gives_a_new_module(built: Any) -> None:
    header, x = Path("value.h").absolute(), torch.zeros(1)
    source = f'{HEADER}#include "{header}"\nextern "C" void kernel(float *x) {{ *x = VALUE; }}'
    for value, is_new_process in ((1, False), (1, False), (2, False), (3, True)):
        header.write_text(f"#define VALUE {value}\n")
        if is_new_process:
            Bindings.cache_clear()
        Bindings.load_pybinding(["float*"], source)(x)
        assert x.item() == value
    assert outcomes(built()) == ["compiled"] * 3
    assert copy_of(source).read_bytes() == built()[-1].read()


def test_a_copy_is_not_loaded_once_its_source_fails(engine: kiln.Engine) -> None:
    header = Path("value.h").absolute()
    source = f'#include "{header}"\n{returning("VALUE")}'
    header.write_text("#define VALUE 1\n")
    assert codecache.CppCodeCache.load(source).get() == 1
    header.write_text("#define VALUE =\n")
    with pytest.raises(exc.CppCompileError, match=r"main.cpp:2:"):
        codecache.CppCodeCache.load(source)


def test_only_kilns_own_failure_gives_a_warning(
    engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    with pytest.raises(exc.CppCompileError):
        codecache.CppCodeCache.load(returning("="))
    monkeypatch.setenv("KILN_JOBS", "many")
    kiln.torch.install(kiln.Engine(cache_dir=Path("misconfigured").absolute()))
    try:
        assert [codecache.CppCodeCache.load(returning(n)).get() for n in (41, 42)] == [41, 42]
    finally:
        kiln.torch.install(engine)
    (warning,) = (each.getMessage() for each in caplog.records if each.name == "kiln")
    assert "KILN_JOBS" in warning


def test_a_forbidden_compile_is_not_left_to_inductor(engine: kiln.Engine) -> None:
    with engine.settings(compile="never"), pytest.raises(kiln.Error, match="not in the cache"):
        codecache.CppCodeCache.load(returning(9))


@config.patch(cpp_cache_precompile_headers=False)  # Inductor would take seconds over its header.
def test_a_filled_folder_serves_without_kiln(engine: kiln.Engine) -> None:
    source, x = 'extern "C" void kernel(float *x) { *x = 5; }', torch.zeros(1)
    Bindings.load_pybinding(["float*"], source)
    Bindings.cache_clear()
    kiln.torch.uninstall()
    try:
        Bindings.load_pybinding(["float*"], source)(x)
    finally:
        kiln.torch.install(engine)
    assert x.item() == 5
    assert b"kiln_binding" in copy_of(source).read_bytes()


def test_inductors_own_library_is_used(built: Any) -> None:
    codecache.CppCodeCache.load(returning(10))
    codecache.CppCodeCache.load_async(returning(11))
    shutil.copy(copy_of(returning(10)), copy_of(returning(11)))
    codecache.CppCodeCache.cache_clear()
    assert codecache.CppCodeCache.load(returning(11)).get() == 10


def test_disabled_caches_give_real_compiles(built: Any) -> None:
    codecache.CppCodeCache.load(returning(12))
    for _ in range(2):
        with utils.fresh_cache():
            assert codecache.CppCodeCache.load(returning(12)).get() == 12
    with config.patch(force_disable_caches=True):
        codecache.CppCodeCache.load(returning(12))
    codecache.CppCodeCache.cache_clear()
    codecache.CppCodeCache.load(returning(12))
    assert outcomes(built()[-5:]) == ["compiled"] * 4 + ["cached"]


def test_only_fresh_cache_counts_as_fresh(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    assert not _inductor_caches.are_disabled()
    with utils.fresh_cache():
        assert _inductor_caches.are_disabled()


@pytest.mark.parametrize(("threads", "size"), [(1, 4), (2, 2)])
def test_a_batch_is_divided_among_compile_threads(
    engine: kiln.Engine, built: Any, monkeypatch: pytest.MonkeyPatch, threads: int, size: int
) -> None:
    submit = engine.submit

    def submit_slowly(backend: str, **options: object) -> kiln.Future:
        time.sleep(0.05)  # The runner does not wait this long for company.
        return submit(backend, **options)

    monkeypatch.setattr(engine, "submit", submit_slowly)
    with config.patch(compile_threads=threads):
        loads = [codecache.CppCodeCache.load_async(returning(f"{threads}0{n}")) for n in range(4)]
        assert [load().get() % 100 for load in loads] == [0, 1, 2, 3]
    assert [each.group_size for each in built()[-4:]] == [size] * 4


def test_a_groups_members_are_linked_without_pytorchs_libraries(engine: kiln.Engine) -> None:
    events: list[Any] = []
    with engine.on("verbose", events.append), engine.settings(verbose=True, jobs=1):
        for load in [codecache.CppCodeCache.load_async(returning(n)) for n in (31, 32)]:
            load()
    links = [each.message for each in events if "--gc-sections" in each.message]
    assert ["-ltorch" in link for link in links] == [False, False]


def test_an_unknown_submit_fn_orders_the_build(built: Any) -> None:
    header, jobs = Path("later.h").absolute(), list[Callable[[], None]]()
    source = f'#include "{header}"\n{returning("LATER")}'
    load = codecache.CppCodeCache.load_async(source, submit_fn=jobs.append)
    header.write_text("#define LATER 6\n")
    (job,) = jobs
    job()
    assert (load().get(), built()) == (6, [])


def test_kernels_may_be_compiled_apart_from_their_caller(built: Any) -> None:
    main = 'int inner(); extern "C" int outer() { return inner() + 1; }'
    library = codecache.CppCodeCache.load(main, optimized_code="int inner() { return 41; }")
    assert (library.outer(), len(built())) == (42, 3)
    assert copy_of(main).with_suffix(".o").read_bytes() == built()[0].read()


def test_cpp_wrapper(built: Any) -> None:
    x = torch.arange(4.0)
    compiled = torch.compile(lambda a: a * 5 - 2, options={"cpp_wrapper": True})
    torch.testing.assert_close(compiled(x), x * 5 - 2)
    assert built()[-1].digest in _inductor_libraries._loaded


def test_flags_follow_inductors_settings(built: Any) -> None:
    for is_unsafe in (False, True, False):
        codecache.CppCodeCache.cache_clear()
        with config.patch({"cpp.enable_unsafe_math_opt_flag": is_unsafe}):
            codecache.CppCodeCache.load(returning(1))
    assert outcomes(built()) == ["compiled", "compiled", "cached"]


def test_the_halide_backend(engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch) -> None:
    python = f"python3.{sys.version_info.minor}"
    packages = Path(os.environ.get("KILN_TEST_TOOLS", ""), "halide/lib", python, "site-packages")
    if not (packages / "halide").exists():
        pytest.skip("Halide is not installed")
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    monkeypatch.setenv("PYTHONPATH", str(packages))
    x = torch.arange(64.0)
    compiled = torch.compile(lambda a: a * 7 + 2, options={"cpu_backend": "halide"})
    torch.testing.assert_close(compiled(x), x * 7 + 2)
    assert list(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("**/halide_kernel.a"))
