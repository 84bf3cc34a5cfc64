"""kiln.template, warming, and pickling and copying definitions."""

# mypy: allow-untyped-decorators
import concurrent.futures
import copy
import multiprocessing
import pickle
from typing import Any

import numpy as np
import pytest

import kiln

SUMS = """
$(signature("x[M, N]", "out[M]"))
$(tile("i", BLOCK))
  $(let("sum", working("x"), 0))
  $(loop("j", 0, N))
    sum += $(load("x", { "i", "j" }));
  $(done())
  $(store("out", { "i" }, "sum"))
$(done())
"""
LAYOUTS = {"x": {"type": "fp64", "shape": ["M", "N"]}, "out": {"type": "fp64", "shape": ["M"]}}


def blocks(given: dict[str, Any]) -> int:
    return int(-(-given["M"] // given["BLOCK"]))


def sums() -> kiln.Template:
    return kiln.template("sums", source=SUMS, grid=blocks, parameters={"BLOCK": 2})


def fill() -> kiln.JitKernel:
    parameters: list[Any] = ["x", {"name": "VALUE", "constant": True, "default": 2.0}]
    return kiln.jit("c", "fill", parameters, source="x[program_id(0)] = 1 / VALUE;")


def test_an_instance_takes_sizes_scalars_and_an_epilogue() -> None:
    arguments = LAYOUTS | {"by": {"type": "fp64"}}
    instance = sums().instantiate("c", arguments=arguments, epilogue="value * by")
    for rows in (3, 5):
        x, out = np.arange(rows * 4.0).reshape(rows, 4), np.zeros(rows)
        instance(x=x, out=out, by=2.0)
        assert out.tolist() == (2 * x.sum(1)).tolist()
    grid, keywords = instance.bind(x=x, out=out, by=0.5)
    instance.kernel[grid](**keywords)
    assert (grid, out.tolist()) == (3, (x.sum(1) / 2).tolist())
    assert "sum +=" in instance.source


def test_lua_checks_only_the_first_of_the_calls_that_are_alike(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    instance = sums().instantiate("c", arguments=LAYOUTS)
    x, out = np.ones((4, 4)), np.zeros(4)
    instance(x=x, out=out)
    with monkeypatch.context() as patch:
        patch.delattr(instance, "_bridge")
        instance(x=2 * x, out=out)
    assert out.tolist() == [8] * 4
    for wrong in (x.T, x[:3], x.astype(np.int64), np.ma.array(x)):
        with pytest.raises((kiln.UsageError, TypeError)):
            instance.bind(x=wrong, out=out)
    instance.bind(x=x, out=out, N=4)
    with pytest.raises(kiln.UsageError, match="must be N = 5"):
        instance.bind(x=x, out=out, N=5)


def test_an_array_stands_for_its_layout() -> None:
    x, out = np.arange(12.0).reshape(3, 4).T, np.zeros(4)
    instance = sums().instantiate("c", arguments={"x": x, "out": out}, parameters={"BLOCK": 1})
    twin = pickle.loads(pickle.dumps(instance))
    twin(x=x, out=out)
    assert out.tolist() == x.sum(1).tolist() and twin.source == instance.source
    assert b"numpy" not in pickle.dumps(instance)
    with pytest.raises(kiln.UsageError, match=r"x\.strides\[0\] is 3, and must be 1"):
        instance(x=x.copy(), out=out)


def test_a_number_stands_for_a_scalar() -> None:
    source = '$(signature("x[N]", "a", "b", "c")) x[0] = a / b; x[1] = sizeof c + c;'
    arguments = {"x": np.zeros(2), "a": 1.0, "b": 2, "c": np.float32(0.5)}
    template = kiln.template("scalars", source=source, grid=lambda given: given["b"] - 1)
    template.instantiate("c", arguments=arguments)(**arguments)
    assert np.array_equal(arguments["x"], [0.5, 4.5])
    flags = [template.instantiate("c", arguments=arguments | {"c": c}) for c in (True, np.True_)]
    assert flags[0].source == flags[1].source


def test_a_whole_float_parameter_is_a_float() -> None:
    source = '$(signature("x[N]")) x[0] = 1 / HALF; x[1] = 1 / $(HALF); x[2] = $(HALF * 2);'
    x = np.zeros(3)
    template = kiln.template("halves", source=source, grid=lambda _: (1, 1), backend="c")
    template.instantiate(arguments={"x": x}, parameters={"HALF": 2.0})(x=x)
    assert x.tolist() == [0.5, 0.5, 4]
    out = np.zeros(1)
    fields = {"arguments": LAYOUTS, "parameters": {"BY": -3.0}, "epilogue": "value * BY"}
    sums().instantiate("c", **fields)(x=x[None], out=out)
    assert out[0] == -15


def test_a_wrong_call_of_an_instance_is_an_error() -> None:
    instance = sums().instantiate("c", arguments=LAYOUTS)
    x = np.ones((3, 4))
    with pytest.raises(kiln.UsageError, match=r"out\.shape\[0\] is 2, and must be M = 3"):
        instance(x=x, out=np.zeros(2))
    with pytest.raises(kiln.UsageError, match="no argument 'BLOCK'"):
        instance(x=x, out=np.zeros(3), BLOCK=4)
    with pytest.raises(TypeError, match="by name"):
        instance(x, np.zeros(3))
    with pytest.raises(kiln.UsageError, match='needs a layout like {"type": "fp32"'):
        sums().instantiate("c", arguments=LAYOUTS | {"x": "fp32"})
    with pytest.raises(TypeError, match="instantiate needs 'backend'"):
        sums().instantiate(arguments=LAYOUTS)
    with pytest.raises(kiln.UsageError, match="needs a 'grid'"):
        kiln.template("sums", source=SUMS)


def test_an_instance_takes_an_array_whose_shape_is_a_list() -> None:
    class Listed:
        def __init__(self, array: Any) -> None:
            self.dtype = array.dtype
            self.shape = list(array.shape)
            self.strides = list(array.strides)
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    out = np.zeros(3)
    sums().instantiate("c", arguments=LAYOUTS)(x=Listed(np.ones((3, 4))), out=out)
    assert list(out) == [4, 4, 4]


def test_a_warmed_instance_needs_no_compile() -> None:
    instance = sums().instantiate("c", arguments=LAYOUTS)
    assert instance.warm(x="*fp64", out="*fp64", M=3, N=4).result().outcome == "compiled"
    with kiln.settings(compile="never"):
        instance(x=np.ones((3, 4)), out=np.zeros(3))


def test_warmed_variants_build_at_once_and_in_groups() -> None:
    kiln.configure(jobs=1)
    kernel = fill()
    futures = [kernel.warm("*fp64", value + 2.0, wait=False) for value in range(12)]
    assert not futures[-1].done()
    assert not concurrent.futures.wait(futures).not_done
    assert len({future.result().key for future in futures}) == 12
    assert kiln.stats()["grouped"] > 1
    x = np.zeros(2)
    with kiln.settings(compile="never"):
        kernel[2](x, 4.0)
    assert x[1] == 0.25


def test_warm_waits_unless_it_is_told_not_to() -> None:
    assert fill().warm("*fp64").done()
    broken = kiln.jit("c", "broken", ["x"], source="x = ;")
    with pytest.raises(kiln.CompileError):
        broken.warm("*fp64")
    assert isinstance(broken.warm("*fp64", wait=False).exception(), kiln.CompileError)
    with pytest.raises(kiln.UsageError):
        broken.warm("*fp46", wait=False)


def test_a_copy_of_a_definition_is_the_definition() -> None:
    instance = sums().instantiate("c", arguments=LAYOUTS)
    definitions = [fill(), sums(), instance, instance.kernel]
    assert copy.deepcopy(definitions) == definitions == [copy.copy(each) for each in definitions]


def test_a_pickle_has_the_definition_as_it_was_given() -> None:
    constants = {"VALUE": 3}
    kernel = kiln.jit("c", "put", ["x"], source="x[0] = VALUE;", constants=constants)
    constants["VALUE"] = 4
    first, second = pickle.loads(pickle.dumps([kernel, kernel]))
    x = np.zeros(1)
    first[1](x)
    assert x[0] == 3 and first is second is not kernel
    script = "return require('kiln').jit { backend = 'c', name = 'f', source = '' }"
    with pytest.raises(TypeError, match="defined by a Lua script"):
        pickle.dumps(kiln.run(script))


def run_both(kernel: kiln.JitKernel, instance: kiln.Instance) -> tuple[float, int]:
    x, out = np.zeros((1, 4)), np.zeros(1)
    kernel[4](x)
    instance(x=x, out=out)
    return out[0], kiln.stats()["compiles"]


def test_a_spawned_process_runs_definitions_from_the_cache() -> None:
    definitions = fill(), sums().instantiate("c", arguments=LAYOUTS)
    assert run_both(*definitions) == (2, 2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(run_both, definitions) == (2, 0)
