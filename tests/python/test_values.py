"""Values keep their meaning between Python, Lua and kernels, or are refused in Python's terms."""

# mypy: allow-untyped-decorators
import decimal
import fractions
import math
import random
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from shared import ADD, SEED

import kiln
from kiln._terms import reword

EDGES = [0, 1, 16, 2**31, 2**32, 2**53, 2**63]
FLOATS = [0.0, -0.0, 2.0, -1.0, 0.1, 2.0**53, 2.0**63, 1e300, 5e-324, math.inf, -math.inf, math.nan]
INTEGER_TYPES = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def an_integer(rng: random.Random) -> int:
    near_edge = rng.choice([-1, 1]) * rng.choice(EDGES) + rng.randint(-1, 1)
    return max(-(2**63), rng.choice([near_edge, rng.getrandbits(64), 2**64 - 1]))


def a_float(rng: random.Random) -> float:
    return float(rng.choice([rng.choice(FLOATS), struct.unpack("d", rng.randbytes(8))[0]]))


def a_complex(rng: random.Random) -> complex:
    return complex(a_float(rng), a_float(rng))


def a_value(rng: random.Random, depth: int = 0) -> object:
    if depth > 3 or (depth and rng.random() < 0.6):
        others = [None, True, False, "", "nil", "é\0\udcff", rng.randbytes(3)]
        return rng.choice([an_integer(rng), a_float(rng), a_complex(rng), rng.choice(others)])
    items = [a_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "wire", "", 0, 1, 2, 3, -1, 0.5], len(items))
    return rng.choice([items, tuple(items), dict(zip(keys, items, strict=True))])


def spelling(value: object) -> object:
    """Is equal for two values only if their types and signs are. All NaNs are alike."""
    if isinstance(value, dict):
        return {key: spelling(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [spelling(item) for item in value]
    return repr(value)


def test_any_value_comes_back_from_lua_as_it_went() -> None:
    rng = random.Random(SEED)
    for _ in range(400):
        value = a_value(rng)
        assert spelling(kiln.run("return ...", value)) == spelling(value)
        through_a_function = kiln.run("local f, x = ...; return f(x)", lambda x: x, value)
        assert spelling(through_a_function) == spelling(value)


def test_lua_sees_plain_values_and_its_changes_come_back() -> None:
    assert kiln.run("local t = ...; return #t + math.floor(t[2])", (1, 2.0)) == 4
    assert kiln.run("local t = ...; t[2] = 'x'; t[4] = 4; return t", (1, None, 3)) == (1, "x", 3, 4)
    assert kiln.run("local z = ...; return { z.re, z.im }", np.complex64(1 + 2j)) == [1, 2]
    assert repr(kiln.run("return require('ffi').new('double', 2)")) == "2.0"
    script = "return require('kiln').dtype(...).name"
    names = [kiln.run(script, each) for each in (np.float16, np.dtype("u2"), np.bool_, complex)]
    assert names == ["fp16", "u16", "i1", "complex128"]


@pytest.mark.parametrize(
    "value",
    [2**64, -(2**63) - 1, {None: 1}, {(1,): 1}, {2**53: 1}, {math.nan: 1}, {1}, object(), str,
     fractions.Fraction(1, 3), decimal.Decimal("0.1"), np.longdouble(1) / 3, np.datetime64("2020"),
     np.dtype(">f4"), np.zeros(1, ">f4"), np.array(["a"])],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_what_cannot_cross_is_an_error(value: object) -> None:
    with pytest.raises((TypeError, ValueError, OverflowError)) as caught:
        kiln.run("return ...", [value])
    assert not isinstance(caught.value, kiln.Error)


def echo(**fields: object) -> Callable[..., bytes]:
    """Returns a function that gives the bytes of a scalar as a kernel sees it."""
    source = "__auto_type w = v; out[0] = sizeof w; __builtin_memcpy(out + 1, &w, sizeof w);"
    kernel = kiln.jit("c", "echo", ["out", {"name": "v", **fields}], source=source, openmp=False)

    def run(*value: object) -> bytes:
        out = np.zeros(17, np.uint8)
        kernel[1](out, *value)
        return bytes(out[1 : 1 + out[0]])

    return run


def test_a_kernel_gets_every_bit_of_a_number() -> None:
    rng = random.Random(SEED)
    run = echo(specialize=False)
    for _ in range(100):
        whole = an_integer(rng)
        assert int.from_bytes(run(whole), "little", signed=whole < 2**63) == whole
        kind = rng.choice([*INTEGER_TYPES, np.float32, np.complex64])
        scalar = np.frombuffer(rng.randbytes(8), kind)[0]
        for number in (a_float(rng), a_complex(rng), scalar):
            seen = np.frombuffer(run(number), np.array(number).dtype)
            assert spelling(seen.tolist()) == spelling([np.array(number).item()])


def test_a_constant_or_a_default_keeps_every_bit() -> None:
    constant = echo(constant=True)
    for number in (0.0, -0.0, 2.0, 5e-324, -math.inf, -(2**63), 2**64 - 1, complex(-0.0, 0.1)):
        assert constant(number) == np.array(number).tobytes()
    assert echo(default=0.1)() == struct.pack("d", 0.1)
    assert echo(default=None, type="*fp32")() == bytes(8)


@pytest.mark.parametrize("backend", ["c", "cpp"])
def test_complex_arrays_and_numbers(backend: str) -> None:
    parameters: list[Any] = ["x", {"name": "a", "type": np.complex64}]
    source = "x[0] *= x[0]; x[1] = (x_type)a + (x_type)UNIT;"
    kernel = kiln.jit(backend, "k", parameters, source=source, constants={"UNIT": 1j})
    for dtype in (np.complex64, np.complex128):
        for a in (2, 2.5, 2 - 3j):
            x = np.array([1j, 0], dtype)
            kernel[1](x, a)
            assert x.tolist() == [-1, a + 1j]
    with pytest.raises(kiln.UsageError, match=r"cannot be \(1\+1e\+300j\)"):
        kernel[1](x, 1 + 1e300j)


@pytest.mark.parametrize("backend", ["c", "cpp"])
def test_bf16_has_arithmetic_on_the_cpu(backend: str) -> None:
    def run(source: str) -> tuple[list[int], str]:
        bits = np.array([0x3FC0, 0x3F80, 0x3F81, 0], np.uint16)  # 1.5, 1 and the next after 1
        x = kiln.run("return require('kiln').tensor(..., { type = 'bf16' })", bits)
        kernel = kiln.jit(backend, "k", ["x"], source=source, header="#include <math.h>")
        kernel[1](x)
        return bits.tolist(), kernel.warm(x).result().backend

    ties = "x_type half = 1.0 / 256; x[1] += half; x[2] = x[2] + half;"
    bits, _ = run(ties + "x[3] = exp(x[0]) * 0 - x[0] * 2;")
    assert bits == [0x3FC0, 0x3F80, 0x3F82, 0xC040]
    assert run("x[3] = x[0]; x[0].bits = 7;") == ([7, 0x3F80, 0x3F81, 0x3FC0], backend)


MISTAKES = {
    "build(source=['a'])": "must be a string, not a list",
    "build(source=x)": "must be a string, not a tensor",
    "build(source=2**60)": "not a 64-bit integer",
    "build(flags='-O2 -g')": 'as in ["-O2", "-g"]',
    "build(flags={'a': 1})": "not a dictionary with the key",
    "build(flags=[print])": "cannot hold a function",
    "build(functions=['f'])": '{"add": "int (int, int)"}',
    "build(functions={'f': 'void (FILE *)'})": "void * for a pointer to any other type",
    "build(defines={'A': None})": "defines['A'] cannot be None",
    "kiln.build('pallas', arguments=[{'shape': (2, None)}])": "'shape' cannot hold None",
    "kiln.build(None)": "named by a string",
    "kiln.configure(jobs=2**60)": "not 1152921504606846976",
    "kiln.configure(cache=3)": "True or False",
    "kiln.load('c', **ADD, output='object')": "artifact.path()",
    "kiln.address(x, 'f')": "takes a Library, not ndarray",
    "kiln.jit('c', 'k', 'xy', source='')": "are a list, not str",
    "kiln.jit('c', 'a b', [], source='')": "identifier, not 'a b'",
    "k[1](x, None)": "cannot be None",
    "k[1](x, 2**63)": "cannot be 9223372036854775808",
    "k[1](x, 1j)": "cannot be (0+1j)",
    "k[1]([1.0], 1)": "cannot be a list",
    "k[1](x.astype('f4'), 1)": "give a view",
    "k.tune(space={'n': [1]}, key='n')": "`key` is a list of names, not str",
    "tune(x={'value': x, 'shape': [[1]]})": "cannot be a list",
    "k[None](x, 1)": "not None",
    "k[1, None](x, 1)": "not (1, None)",
    "k[1j](x, 1)": "not 1j",
    "half(np.complex64(1j))": "cannot be of type complex64",
}


def test_mistakes_are_put_in_pythons_terms() -> None:
    parameters = [{"name": "x", "type": "*fp64"}, {"name": "n", "type": np.int32}]
    source = "double half(double x) { return x / 2; }"
    scope = {
        "kiln": kiln, "np": np, "ADD": ADD, "x": np.zeros(2),
        "build": lambda **options: kiln.build("c", **options),
        "k": kiln.jit("c", "k", parameters, source=""),
        "half": kiln.load("c", source=source, functions={"half": "double (double)"}).half,
    }  # fmt: skip
    candidates = [{"kernel": scope["k"], "grid": 1}]
    scope["tune"] = lambda **given: kiln.tune(name="t", candidates=candidates, arguments=given)
    for code, expected in MISTAKES.items():
        with pytest.raises((kiln.UsageError, TypeError)) as caught:
            eval(code, scope)
        assert expected in str(caught.value), code
        assert not re.search(r"\b(cdata|ffi|nil|table)\b|LL\b", str(caught.value))


def test_the_users_own_words_are_not_reworded() -> None:
    own = "k: 'a table' is not /a/nil/true.h or \"false\", and the kernel's nil_count is 1x2LL"
    assert reword(own) == own
    in_template = "template t:1: attempt to index a nil value"
    assert reword(in_template) == in_template
    example = '{ "x", { "n", type = "i32" }, { n = 8, on = true, shape = { 1, "N" } }, ... }'
    spelt = '["x", {"name": "n", "type": "i32"}, {"n": 8, "on": True, "shape": [1, "N"]}, ...]'
    assert reword(example) == spelt
    with pytest.raises(kiln.UsageError, match="^a table is nil$"):
        kiln.run("require('kiln').fail('usage', 'a table is nil')")


def test_tuning_verifies_both_parts_of_a_complex_number() -> None:
    script = """local kiln, a = require "kiln", ...
      local function candidate(name, sign)
        local source = ("y[program_id(0)] = x[program_id(0)] * a %s;"):format(sign)
        local fields = { backend = "c", name = "k", parameters = { "x", "y", "a" }, source = source }
        return { name = name, kernel = kiln.jit(fields), grid = 4 }
      end
      local tensor = { type = "complex64", shape = 4 }
      local result = kiln.tune {
        name = "complex",
        arguments = { x = tensor, y = { type = "complex64", shape = 4, output = true }, a = a },
        reference = candidate("reference", ""),
        candidates = { candidate("near", "* 1.000001"), candidate("far", "+ I / 10") },
      }
      local statuses = {}
      for _, row in ipairs(result.rows) do statuses[row.name] = row.status end
      return statuses"""
    statuses = kiln.run(script, 1 + 2j)
    assert (statuses["near"], statuses["far"]) == ("timed", "wrong")


def test_a_device_takes_complex_numbers_and_no_none_for_a_number() -> None:
    try:
        device = kiln.device("opencl")
    except kiln.Error:
        pytest.skip("needs OpenCL")
    buffer = device.buffer(np.complex64, [1j, 2])
    parameters: list[Any] = ["x", {"name": "a", "type": "complex64"}]
    kiln.jit("opencl", "k", parameters, source="x[0].real = x[0].imag + a.imag;")[1](buffer, 3j)
    assert buffer.read(np.zeros(2, np.complex64)).tolist() == [4 + 1j, 2]
    for items in ([1, None, 2], [1, 1j, 2], np.zeros(3)):
        with pytest.raises(kiln.UsageError, match="cannot hold|not a tensor"):
            device.buffer("float", items)
    source = "__kernel void k(__global float *x, int n) {}"
    kernel = kiln.load("opencl", source=source, functions={"k": "void (float *, int)"}).k
    kernel.launch(None, 1, grid=1, block=1)
    with pytest.raises(kiln.UsageError, match="'int', and cannot be None"):
        kernel.launch(None, None, grid=1, block=1)
