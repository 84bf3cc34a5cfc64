"""kiln.memo."""

# mypy: allow-untyped-decorators
import math
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pytest
from shared import python

import kiln


@pytest.fixture
def outcomes() -> Iterator[list[str]]:
    heard: list[str] = []
    with kiln.on("memo", lambda report: heard.append(report.outcome)):
        yield heard


def test_the_arguments_are_the_key_and_values_keep_their_types() -> None:
    calls = []

    @kiln.memo
    def echo(value: Any, extra: int = 0) -> Any:
        calls.append(extra)
        return value

    values: list[Any] = [1, 1.0, True, None, (1,), [1], {}, [], "a", b"a", -0.0, 0.0, math.nan]
    values += [2**70, {1j}, np.arange(3), np.arange(3.0), np.float32(2), b"\xff" * 3]
    values += [frozenset({1j}), (1.0,), (True,), ((1,),), ("a", "b"), ("ab",), "\ud800"]
    values += [("list", 1), ("dict",), set(), ("set",)]
    for _ in range(2):
        assert [repr(echo(value)) for value in values] == list(map(repr, values))
    assert echo(value=1, extra=0) == 1 and len(calls) == len(values)
    with pytest.raises(TypeError, match="cannot tell one generator from another"):
        echo(i for i in "ab")


def test_another_process_hits_until_a_helper_is_edited() -> None:
    script = """
import kiln
def helper(): return {}
@kiln.memo
def answer(): print("ran"); return helper()
print(answer())
"""
    printed = [python(script.format(number)).split() for number in (1, 1, 2)]
    assert printed == [["ran", "1"], ["1"], ["ran", "2"]]


def test_functions_that_differ_only_in_their_stars_are_different_keys() -> None:
    @kiln.memo
    def call(function: Any) -> Any:
        return function()

    assert [call(lambda *rest: rest), call(lambda **rest: rest)] == [(), {}]


@pytest.mark.parametrize("name", ["generated", "generated.part", "math"])
@pytest.mark.parametrize("is_imported", [True, False])
def test_a_value_depends_on_a_module_that_has_no_file(
    name: str, is_imported: bool, monkeypatch: pytest.MonkeyPatch, outcomes: list[str]
) -> None:
    generated = ModuleType(name)
    if is_imported and name not in sys.modules:
        monkeypatch.setitem(sys.modules, name, generated)

    @kiln.memo
    def answer(*_case: object) -> Any:
        return generated.helper()

    for number in (1, 2, 1):
        exec(f"def helper(): return {number}", vars(generated))  # noqa: S102
        assert answer(name, is_imported) == number
    assert outcomes == ["miss", "miss", "hit"]


def test_a_guard_lets_a_value_serve_other_sizes(outcomes: list[str]) -> None:
    @kiln.memo(sizes=["n"])
    def tile(kind: str, n: Any) -> Any:
        return 1 if n % 16 else kiln.Guarded(16, n={"multiple_of": 16, "max": 4096})

    found = [tile("a", 64), tile("a", np.int64(128)), tile("a", 100), tile("a", 101), tile("b", 64)]
    assert found == [16, 16, 1, 1, 16]
    assert outcomes == ["miss", "hit", "guard miss", "guard miss", "miss"]
    with pytest.raises(kiln.UsageError, match="guard on n does not hold"):
        tile("a", 8192)
    with pytest.raises(TypeError, match="size 'n' .* not float"):
        tile("a", 64.0)
    with pytest.raises(kiln.UsageError, match="'m' is not a parameter"):
        kiln.memo(sizes=["m"])(tile)


def test_a_value_depends_on_the_builds_that_made_it(outcomes: list[str]) -> None:
    functions = {"get": "int (void)"}

    @kiln.memo
    def build() -> Any:
        with kiln.settings(salt="inside"):
            return ("built", kiln.build("c", file="get.c", functions=functions))

    @kiln.memo
    def load() -> int:
        return int(kiln.load("c", file="get.c", functions=functions).get())

    @kiln.memo
    def outer() -> int:
        return load() + 10

    for number in (1, 1, 2):
        Path("get.c").write_text(f"int get(void) {{ return {number}; }}")
        assert (build()[1].load().get(), outer()) == (number, number + 10)
    assert outcomes == ["miss"] * 3 + ["hit"] * 2 + ["miss"] * 3


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_value_depends_on_a_variant_that_was_built_earlier(
    outcomes: list[str], is_captured: bool
) -> None:
    def read(kernel: Any) -> int:
        x = np.zeros(1, np.int32)
        kernel[1](x)
        return int(x[0])

    def read_warmed() -> int:
        flags = ["-include", "n.h"]
        kernel = kiln.jit("c", name="k", parameters=["x"], flags=flags, source="*x = N;")
        read(kernel)
        return kiln.memo(lambda: read(kernel))() if is_captured else kiln.memo(read)(kernel)

    for number in (1, 1, 2):
        Path("n.h").write_text(f"#define N {number}\n")
        assert read_warmed() == number
    assert outcomes == ["miss", "hit", "miss"]


def test_what_cannot_be_kept_is_computed_each_time(
    outcomes: list[str], caplog: pytest.LogCaptureFixture
) -> None:
    lock = kiln.memo(lambda: threading.Lock())
    assert lock() is not lock() and "is not cached: cannot pickle" in caplog.text
    with kiln.settings(cache=False):
        assert kiln.memo(lambda: 3)() == 3
    with pytest.raises(ZeroDivisionError):
        kiln.memo(lambda: 1 / 0)()
    assert outcomes == ["bypass"] * 3
