"""torch.compile for a real GPU, under kiln.torch."""

# mypy: allow-untyped-decorators
import copy
from collections.abc import Iterator
from typing import Any

import pytest
import torch

import kiln
import kiln.torch

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[kiln.Engine]:
    folder = tmp_path_factory.mktemp("compile")
    engine = kiln.Engine(cache_dir=folder / "kiln", idle=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        kiln.torch.install(engine)
        yield engine
        kiln.torch.uninstall()


def test_a_model_agrees_with_eager(engine: kiln.Engine, caplog: pytest.LogCaptureFixture) -> None:
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)
    model = torch.nn.Sequential(*layers).to("cuda")
    twin = copy.deepcopy(model)
    batch, gradient = torch.randn(2, 32, 64, device="cuda")
    built: list[kiln.Artifact] = []
    with engine.on("compile", built.append):
        expected, actual = twin(batch), torch.compile(model, fullgraph=True)(batch)
        expected.backward(gradient)
        actual.backward(gradient)
    torch.testing.assert_close(
        [actual, *(each.grad for each in model.parameters())],
        [expected, *(each.grad for each in twin.parameters())],
        rtol=1e-3,
        atol=1e-3,
    )
    assert any(name.endswith(".cubin") for artifact in built for name in artifact.outputs)
    assert not [record for record in caplog.records if record.name == "kiln"]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_kernel_is_an_operator(engine: kiln.Engine, mode: str) -> None:
    parameters: list[Any] = ["x", "out", {"name": "slope", "type": "fp32"}]
    source = "long i = program_id(0); out[i] = x[i] < 0 ? slope * x[i] : x[i];"
    leaky = kiln.torch.custom_op(
        f"on_gpu::leaky_{mode.replace('-', '_')}",
        engine.jit("cuda", "leaky", parameters, source=source),
        lambda given: given["x"].numel(),
        outputs={"out": "x"},
    )
    model = torch.compile(lambda x: leaky(x * 2, 0.5) + 1, fullgraph=True, mode=mode)
    for size in (1.0, 2.0, 3.0, 4.0):  # The second call records a graph, and later ones replay it.
        x = torch.tensor([-size, size], device="cuda")
        assert model(x).tolist() == [1 - size, 1 + 2 * size]
