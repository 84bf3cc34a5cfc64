"""Calling loaded functions."""

# mypy: allow-untyped-decorators
import array
import ctypes
import gc
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from shared import ADD, Exported, eventually

import kiln


def function(declaration: str, body: str) -> Any:
    """The declaration is of `f`."""
    source = f"#include <stdbool.h>\n#include <stdint.h>\n{declaration} {{ {body} }}"
    return kiln.load("c", source=source, functions={"f": declaration}).f


def doubler() -> Any:
    return function("void f(float *x, int n)", "while (n--) x[n] *= 2;")


@pytest.mark.parametrize("kind", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_are_exact_or_refused(kind: str) -> None:
    same, limits = function(f"{kind}_t f({kind}_t x)", "return x;"), np.iinfo(kind)
    assert [same(x) for x in (limits.min, limits.max, np.int8(7))] == [limits.min, limits.max, 7]
    for beyond in (limits.min - 1, limits.max + 1, 10**30, -(10**30)):
        with pytest.raises(OverflowError, match=f"argument 1 of f .* cannot hold {beyond}"):
            same(beyond)
    with pytest.raises(TypeError, match="cannot be of type float"):
        same(1.0)


def test_booleans_floats_and_nothing() -> None:
    negate = function("bool f(bool x)", "return !x;")
    assert negate(False) is True and negate(True) is False
    assert negate(np.False_) is True and negate(np.True_) is False
    with pytest.raises(OverflowError):
        negate(2)
    scale = function("float f(float x, double by)", "return x * by;")
    assert scale(1.5, -1) == -1.5 and scale(np.inf, 1e39) == np.inf
    with pytest.raises(OverflowError, match="argument 1 of f .* cannot hold 1e\\+39"):
        scale(1e39, 1)
    with pytest.raises(TypeError, match="argument 2 .* cannot be of type str"):
        scale(1, "2")
    with pytest.raises(TypeError, match="f takes 2 arguments, not 1"):
        scale(1)
    assert function("void f(void)", "")() is None


def test_arguments_beyond_the_registers_keep_their_order() -> None:
    kinds = ["float", "int8_t", "double", "int64_t"] * 16
    listed = ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))
    weighted = function(
        f"double f({listed})", "return 0" + "".join(f" + {i}. * a{i}" for i in range(64)) + ";"
    )
    assert weighted(*range(0, -64, -1)) == -sum(i * i for i in range(64))


def test_memory_of_every_protocol() -> None:
    twice, x = doubler(), np.ones((2, 2), np.float32)

    class Old:
        def __dlpack__(self) -> object:
            return x.__dlpack__()

    pointer = x.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    references = sys.getrefcount(x)
    for way in (x.data, Exported(x), Old(), x.ctypes.data, pointer, ctypes.c_void_p(x.ctypes.data)):
        twice(way, 4)
    left = sys.getrefcount(x)
    assert x.tolist() == [[64, 64], [64, 64]] and left == references
    floats = array.array("f", [3])
    twice(floats, 1)
    floats.append(0)  # This fails while it is lent.
    assert floats[0] == 6
    assert function("void *f(const void *x)", "return (void *)x;")(None) == 0
    assert function("int f(const char text[])", "return text[1];")(b"ab") == ord("b")


def test_wrong_memory_is_refused() -> None:
    twice, x = doubler(), np.ones((2, 2), np.float32)
    frozen = np.frombuffer(bytes(4), np.float32)
    for given, error, words in [
        (x.astype(np.float64), TypeError, "memory of float64"),
        (Exported(x.astype(np.int32)), TypeError, "memory of int32"),
        (x.astype(">f4"), TypeError, "byte order"),
        (x.T, ValueError, "not contiguous"),
        (Exported(x[:, 0]), ValueError, "not contiguous"),
        (frozen, ValueError, "read-only"),
        (Exported(frozen), ValueError, "read-only"),
        (Exported(x, cuda=0), ValueError, "a device's memory"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), ValueError, "not aligned"),
        ([1.0], TypeError, "of type list"),
    ]:
        with pytest.raises(error, match=rf"argument 1 of f \(float \*x\) cannot be .*{words}"):
            twice(given, 1)
    assert (x == 1).all()
    assert function("float f(const float *x)", "return *x;")(frozen) == 0


@pytest.mark.parametrize(
    ("declared", "kind"),
    [
        ("float (*x)[2]", np.float32),
        ("float x[2][2]", np.float32),
        ("float _Complex *x", np.complex64),
        ("double _Complex *x", np.complex128),
        ("long double *x", np.longdouble),
    ],
)
def test_every_element_type_is_checked(declared: str, kind: type) -> None:
    last = function(
        f"double f({declared})", "return x[1][1];" if "[" in declared else "return x[3];"
    )
    assert last(np.arange(4).astype(kind).reshape(2, 2)) == 3
    for wrong in (np.float64, np.uint64):
        with pytest.raises(TypeError, match="cannot be memory of"):
            last(np.zeros(4, wrong))


def test_memory_is_not_taken_for_an_address() -> None:
    with pytest.raises(TypeError, match="a scalar: give an array, or an address as an int"):
        function("void f(const void *x)", "")(np.uint64(64))
    with pytest.raises(TypeError, match="cannot be memory of uint8"):
        function("int f(int (*g)(int))", "return g(1);")(b"code")


def test_a_list_of_tensors_is_an_array_of_pointers() -> None:
    total = function(
        "float f(const float *const *x, int n)", "float s = 0; while (n--) s += *x[n]; return s;"
    )
    rows = [np.full(1, i, np.float32) for i in range(100)]
    references = sys.getrefcount(rows[0])
    assert total(rows, 100) == 4950 and total((Exported(rows[2]),), 1) == 2 and total([], 0) == 0
    with pytest.raises(TypeError, match="memory of float64"):
        total([rows[0], np.ones(1)], 2)
    left = sys.getrefcount(rows[0])
    assert left == references


def test_a_callback_and_what_needs_ctypes() -> None:
    apply = function("int f(int (*g)(int, int), int x)", "return g(x, x);")
    assert apply(ctypes.CFUNCTYPE(*[ctypes.c_int] * 3)(lambda a, b: a * b), 7) == 49
    library = kiln.load(
        "c", source="int f(int n, ...) { return n; }", functions={"f": "int (int, ...)"}
    )
    with pytest.raises(kiln.UsageError, match="f needs ctypes"):
        library.f(1)
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(kiln.address(library, "f"))(5) == 5
    with pytest.raises(AttributeError, match="not among the request's `functions`"):
        _ = library.g


def test_a_cpp_exception_becomes_an_error() -> None:
    source = """#include <stdexcept>
    extern "C" int f(int x) { if (x) throw std::range_error("too far"); throw 1; }"""
    fail = kiln.load("cpp", source=source, functions={"f": "int (int)"}).f
    for argument, words in ((1, "too far"), (0, "not a std::exception")):
        with pytest.raises(kiln.Error, match=f"f threw a C\\+\\+ exception: {words}") as caught:
            fail(argument)
        assert caught.value.kind == "exception"


def test_other_threads_run_during_a_call() -> None:
    spin = function("void f(volatile int *x)", "x[0] = 1; while (!x[1]) {}")
    flags = np.zeros(2, np.int32)
    thread = threading.Thread(target=spin, args=(flags,))
    thread.start()
    assert eventually(lambda: flags[0])
    flags[1] = 1
    thread.join()


@pytest.mark.parametrize("keeps_engine", [True, False])
def test_code_lasts_as_long_as_its_functions(keeps_engine: bool) -> None:
    engines = [kiln.Engine()]
    path, add = str(engines[0].build("c", **ADD).path()), engines[0].load("c", **ADD).add
    engines[0].run("collectgarbage() collectgarbage()")
    del engines[keeps_engine:]
    gc.collect()
    assert add(1, 2) == 3 and path in Path("/proc/self/maps").read_text()
    del add
    assert eventually(lambda: path not in Path("/proc/self/maps").read_text())


def test_negative_zero_keeps_its_sign_through_lua() -> None:
    zeros = kiln.run("return { ..., tonumber '-0.0', 0 }", -0.0)
    assert list(map(repr, zeros)) == ["-0.0", "-0.0", "0"]


def test_a_load_takes_what_a_build_does_and_its_library_crosses_back() -> None:
    part = kiln.submit("c", source=ADD["source"], output="object")
    source = "int add(int, int); int twice(int a) { return add(a, a); }"
    library = kiln.load("c", source=source, objects=[part], functions={"twice": "int (int)"})
    assert library.twice(2) == 4 and kiln.run("return (...)[1].twice(3)", [library]) == 6
    with pytest.raises(TypeError, match="'flags' of a request cannot hold a function"):
        kiln.load("c", source=source, flags=[print])
