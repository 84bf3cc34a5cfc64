"""Kernels as PyTorch custom operators, and in modules and data sets."""

# mypy: allow-untyped-decorators, allow-subclassing-any
import copy
import pickle
from typing import Any

import pytest
import torch

import kiln
import kiln.torch


def axpy() -> kiln.JitKernel:
    parameters: list[Any] = ["x", "y", "out", "n", {"name": "a", "type": "fp32", "default": 2}]
    source = "long i = program_id(0); if (i < n) out[i] = a * x[i] + y[i];"
    return kiln.jit("c", "axpy", parameters, source=source)


def programs(given: dict[str, Any]) -> int:
    return int(given["n"])


COUNT = {"n": lambda given: given["x"].numel()}


def test_an_operator_with_an_output_compiles_whole_and_has_a_gradient() -> None:
    op = kiln.torch.custom_op("test::axpy", axpy(), programs, outputs={"out": "x"}, computed=COUNT)
    op.register_autograd(
        lambda context, gradient: (context.a * gradient, gradient, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "a", inputs[2]),
    )
    compiled = torch.compile(
        lambda x, y: op(x.t(), y, a=3.0) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in (3, 5):
        x, y = torch.randn(rows, 4, requires_grad=True), torch.randn(4, rows)
        result = compiled(x, y)
        torch.testing.assert_close(result, 3 * x.t() + y + 1)
        result.sum().backward()
        assert x.grad.eq(3).all()
    torch.testing.assert_close(torch.ops.test.axpy(y, y), 3 * y)
    torch.library.opcheck(op, (x.t(), y), test_utils=("test_schema", "test_faketensor"))


def test_an_operator_may_write_in_place_under_inductor() -> None:
    op = kiln.torch.custom_op("test::axpy_", axpy(), programs, mutates=["out"], types={"n": int})

    def twice(x: Any, out: Any) -> Any:
        op(x, x, out, x.numel())
        op(out, x, out, x.numel(), 1.0)
        return out

    x, out = torch.arange(4.0), torch.zeros(4)
    torch.testing.assert_close(torch.compile(twice, fullgraph=True)(x, out), 4 * x)
    torch.testing.assert_close(out, 4 * x)
    spaced = torch.zeros(8)
    op(x, x, spaced[::2], 4)
    assert spaced.tolist() == [0, 0, 3, 0, 6, 0, 9, 0]


def test_an_operator_may_have_several_outputs_and_constants() -> None:
    parameters: list[Any] = ["x", "low", "high", {"name": "OP", "constant": True, "default": "+"}]
    kernel = kiln.jit("c", "ends", parameters, source="*low = x[0] OP 1; *high = x[1] OP 1;")
    outputs = dict.fromkeys(["low", "high"], lambda given: given["x"].new_empty(()))
    op = kiln.torch.custom_op("test::ends", kernel, 1, outputs=outputs)
    x = torch.tensor([3, 7])
    assert [int(each) for each in op(x) + op(x, "-")] == [4, 8, 2, 6]


def test_defaults_keep_their_types_and_a_tensor_may_be_optional() -> None:
    defaults = {"bias": None, "by": 2.0}
    parameters: list[Any] = [
        "x",
        "out",
        *({"name": name, "default": x} for name, x in defaults.items()),
    ]
    kernel = kiln.jit("c", "f", parameters, source="*out = 4 * (*x / by) + (bias ? *bias : 0);")
    op = kiln.torch.custom_op("test::defaults", kernel, 1, outputs={"out": "x"})
    x = torch.tensor([3])
    assert [int(op(x)), int(op(x, x)), int(op(x, None, 4.0))] == [6, 9, 3]
    with pytest.raises(kiln.UsageError, match="namespace::name"):
        kiln.torch.custom_op("defaults", kernel, 1, mutates="out")


def test_a_write_that_is_not_declared_is_an_error() -> None:
    parameters: list[Any] = ["x", "y", {"name": "z", "type": "const float *"}]
    kernel = kiln.jit("c", "swap", parameters, source="*y = *x; *x = *z;")
    with pytest.raises(kiln.UsageError, match="cannot write 'z'"):
        kiln.torch.custom_op("test::swap", kernel, 1, mutates=["x", "y", "z"])
    op = kiln.torch.custom_op("test::swap", kernel, 1, mutates=["y"])
    nan = torch.tensor(float("nan"))
    y = torch.zeros(1)
    op(y, y, nan)  # A write to x cannot be told from one to y here.
    for _ in range(2):
        with pytest.raises(kiln.UsageError, match="has written 'x'"):
            op(torch.ones(1), y, nan)


def test_an_operator_takes_a_complex_number_and_a_default_that_a_schema_lacks() -> None:
    parameters: list[Any] = ["x", {"name": "by", "type": "complex128"}]
    parameters.append({"name": "least", "default": float("-inf")})
    kernel = kiln.jit("c", "turn", parameters, source="if (least < 0) *x *= by;")
    x = torch.tensor([1j])
    kiln.torch.custom_op("test::turn", kernel, 1, mutates="x")(x, 2j, -1.0)
    assert x.item() == -2


def test_a_tuned_kernel_can_be_pickled_and_be_an_operator() -> None:
    parameters: list[Any] = ["x", {"name": "STEP", "constant": True}]
    kernel = kiln.jit("c", "bump", parameters, source="x[program_id(0)] += STEP / STEP;")
    tuned = pickle.loads(pickle.dumps(kernel.tune(space={"STEP": [1, 2]})))
    op = kiln.torch.custom_op("test::bump", tuned, lambda given: len(given["x"]), mutates="x")
    x = torch.zeros(2)
    torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "say what the kernel writes"),
        ({"mutates": ["z"]}, "no parameter 'z'"),
        ({"mutates": ["a"]}, "'a' is not one of the tensors"),
        ({"outputs": {"out": "out"}}, "'out' is not one of the tensors"),
        ({"mutates": ["out"], "types": {"n": list}}, "'n' must be a Tensor"),
    ],
)
def test_a_wrong_registration_is_an_error(given: dict[str, Any], message: str) -> None:
    with pytest.raises(kiln.UsageError, match=message):
        kiln.torch.custom_op("test::wrong", axpy(), 1, **given)


class Triples(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.kernel = axpy()

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> Any:
        x, out = torch.full((1,), float(index)), torch.empty(1)
        self.kernel[1](x, x, out, 1)
        return out


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loaders_workers_run_a_kernel(start: str) -> None:
    data = copy.deepcopy(Triples())
    loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=start)
    assert [int(batch) for batch in loader] == [0, 3, 6]
