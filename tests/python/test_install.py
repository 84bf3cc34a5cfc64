"""pip installs a copy of the checkout, and the package then works without it."""

# mypy: allow-untyped-decorators
import os
import shutil
import sys
from pathlib import Path

import pytest
from shared import ADD, ROOT, output

import kiln

# The build's own requirement is installed already, so no index is asked.
OFFLINE = ("--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir")


def copy_checkout(folder: Path) -> Path:
    """As a repository of its own, since a build here would disturb the other tests."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", "build"))
    for words in ("init -q", "add .", "-c user.name=kiln -c user.email=kiln commit -qm copy"):
        output("git", "-C", folder, *words.split())
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip_install(way: str, tmp_path: Path) -> None:
    checkout, site = copy_checkout(tmp_path / "checkout"), tmp_path / "site"
    source: str | Path = f"git+{checkout.as_uri()}"
    if way == "wheel":
        output(sys.executable, "-m", "pip", "wheel", *OFFLINE, checkout)
        (source,) = tmp_path.glob(f"kiln-{kiln.__version__}-cp311-abi3-linux_*.whl")
    output(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, source)
    shutil.rmtree(checkout)

    installed = os.environ | {"PYTHONPATH": str(site)}
    script = f"import kiln; print(kiln.__file__, kiln.load('c', **{ADD!r}).add(1, 2))"
    assert output(sys.executable, "-c", script, env=installed) == f"{site}/kiln/__init__.py 3\n"
    assert kiln.__version__ in output(sys.executable, "-m", "kiln", "--version", env=installed)
    assert (site / "kiln/py.typed").exists()
