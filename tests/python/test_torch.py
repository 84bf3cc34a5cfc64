"""torch.compile on kiln."""

# mypy: allow-untyped-decorators
import copy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from environment import configure
from models import MODELS
from torch._inductor import codecache, config, exc

import kiln
import kiln.torch
from kiln import _inductor_kernels

HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n"


@pytest.fixture(scope="module")
def engine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[kiln.Engine]:
    """One cache for all, so that the header is precompiled once."""
    folder = tmp_path_factory.mktemp("torch")
    configure(folder / "inductor")
    engine = kiln.Engine(cache_dir=folder / "kiln")
    kiln.torch.install(engine)
    yield engine
    assert not list(folder.glob("inductor/**/*.main.so"))


def headers_of(engine: kiln.Engine) -> list[Path]:
    return list(
        Path(engine.run("return require('kiln').config.cache_dir")).glob("v1/objects/*/*.gch")
    )


def test_the_header_is_begun_before_any_kernel(engine: kiln.Engine) -> None:
    x = torch.eye(4)
    torch.testing.assert_close(torch.compile(lambda a: a @ a)(x), x)
    deadline = time.monotonic() + 120
    while not headers_of(engine) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (len(headers_of(engine)), engine.stats()["compiles"]) == (1, 0)


@pytest.mark.parametrize("make", MODELS)
def test_a_model_agrees_with_eager(engine: kiln.Engine, make: Any) -> None:
    torch.manual_seed(0)
    model, batch = make()
    twin, before = copy.deepcopy(model), engine.stats()["compiles"]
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
    assert engine.stats()["compiles"] >= before + 2
    assert len(headers_of(engine)) == 1
    assert headers_of(engine)[0].stat().st_size > 0  # One that must not be used is emptied.


def test_a_kernel_is_begun_when_written_and_compiled_once(
    engine: kiln.Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    sources, submit, before = [], engine.submit, engine.stats()["compiles"]

    def note(backend: str, **options: object) -> kiln.Future:
        sources.append(options["source"])
        return submit(backend, **options)

    monkeypatch.setattr(engine, "submit", note)
    kiln.torch.install(engine)
    x = torch.arange(4.0)
    torch.testing.assert_close(torch.compile(lambda a: a * 3 + 1)(x), x * 3 + 1)
    assert (len(sources), len(set(sources))) == (2, 1)
    assert engine.stats()["compiles"] == before + 1


def test_an_edited_header_gives_a_new_module(engine: kiln.Engine) -> None:
    header, x = Path("value.h").absolute(), torch.zeros(1)
    source = f'{HEADER}#include "{header}"\nextern "C" void kernel(float *x) {{ *x = VALUE; }}'
    for value in (1, 2):
        header.write_text(f"#define VALUE {value}\n")
        codecache.CppPythonBindingsCodeCache.load_pybinding(["float*"], source)(x)
        assert x.item() == value
    assert headers_of(engine)


def test_kernels_may_be_compiled_apart_from_their_caller(engine: kiln.Engine) -> None:
    main = 'int inner(); extern "C" int outer() { return inner() + 1; }'
    library = codecache.CppCodeCache.load(main, optimized_code="int inner() { return 41; }")
    assert library.outer() == 42


def test_a_compile_error_is_torchs_own_error(engine: kiln.Engine) -> None:
    with pytest.raises(exc.CppCompileError, match=r"inductor.cpp:2:.*expected primary-expression"):
        codecache.CppPythonBindingsCodeCache.load_pybinding([], f"{HEADER}int broken = ;")


def test_flags_follow_inductors_settings(engine: kiln.Engine) -> None:
    outcomes = []
    for is_unsafe in (False, True, False):
        with config.patch({"cpp.enable_unsafe_math_opt_flag": is_unsafe}):
            library = codecache.CppCodeCache.load('extern "C" int one() { return 1; }')
        outcomes.append(_inductor_kernels._loaded[library.key].outcome)
    assert outcomes == ["compiled", "compiled", "cached"]
