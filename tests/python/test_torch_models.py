"""kiln.torch on pretrained models beside stock PyTorch, and on each PyTorch that is installed."""

# mypy: allow-untyped-decorators
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from shared import output

PROGRAM = Path(__file__).with_name("torch_program.py")
# All twelve combinations would take too long. These have each pair of direction and kind of shape.
CASES = [
    "distilgpt2 backward dynamic",
    "resnet18 backward static",
    "resnet18 forward dynamic",
    "whisper forward static",
]


def installed_pythons() -> list[Path]:
    """KILN_TEST_TORCH runs this whole file with each of its releases, so then this is just one."""
    others = Path(os.environ.get("KILN_TEST_TOOLS", "")).glob("pypi-torch-*/bin/python")
    return [Path(sys.executable), *([] if os.environ.get("KILN_TEST_TORCH") else sorted(others))]


@pytest.fixture(scope="module")
def caches(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """The tests share their caches, so that each side probes the CPU only once."""
    folder = tmp_path_factory.mktemp("caches")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def run(python: str | Path, caches: Path, side: str, case: str) -> Any:
    temporary = caches / side
    temporary.mkdir(exist_ok=True)
    folders = {
        "TMPDIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": str(temporary / "inductor"),
        "KILN_CACHE_DIR": str(caches / "cache"),
    }
    printed = output(python, PROGRAM, side, *case.split(), env=os.environ | folders)
    report = json.loads(printed.splitlines()[-1])
    if "unavailable" in report:
        pytest.skip(f"optional: the model cannot be downloaded ({report['unavailable']})")
    return report


def assert_built_by_kiln(report: Any) -> None:
    assert report["warnings"] == []
    assert report["own_builds"] == []
    assert report["compiles"] > 0


@pytest.mark.parametrize("python", installed_pythons(), ids=lambda path: path.parents[1].name)
def test_every_part_fits(python: Path, tmp_path: Path) -> None:
    assert_built_by_kiln(run(python, tmp_path, "kiln", "tiny"))


@pytest.mark.parametrize("case", CASES)
def test_results_equal_stocks_bit_for_bit(caches: Path, case: str) -> None:
    stock = run(sys.executable, caches, "stock", case)
    own = run(sys.executable, caches, "kiln", case)
    assert stock["own_builds"]
    assert_built_by_kiln(own)
    assert own["isa"] == stock["isa"]
    assert own["digests"] == stock["digests"]
