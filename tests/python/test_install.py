"""pip installs a copy of the checkout, and the package then works without it."""

import json
import os
import shutil
import sys
from pathlib import Path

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


def check_commands(prefix: Path, environment: dict[str, str]) -> None:
    """kiln-cc is a native program that finds its tree, by its own name and through a link."""
    launcher, link = prefix / "bin/kiln-cc", prefix / "cc"
    assert launcher.read_bytes().startswith(b"\x7fELF")
    link.symlink_to(launcher)
    environment = environment | {"KILN_CACHE_DIR": str(prefix / "cache")}
    Path("main.c").write_text("int main(void) { return 0; }")
    for command in ([launcher, "cc"], [link]) * 2:
        output(*command, "main.c", "-o", "main", env=environment)
        output("./main")
        os.remove("main")
    stats = json.loads(output(prefix / "bin/kiln", "cache", "stats", "--json", env=environment))
    assert stats["hits"] >= 2 and stats["hits"] + stats["misses"] == 4


def test_pip_install(tmp_path: Path) -> None:
    checkout, site = copy_checkout(tmp_path / "checkout"), tmp_path / "site"
    source = f"git+{checkout.as_uri()}"
    output(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, source)
    shutil.rmtree(checkout)

    installed = os.environ | {"PYTHONPATH": str(site)}
    script = f"import kiln; print(kiln.__file__, kiln.load('c', **{ADD!r}).add(1, 2))"
    assert output(sys.executable, "-c", script, env=installed) == f"{site}/kiln/__init__.py 3\n"
    assert kiln.__version__ in output(sys.executable, "-m", "kiln", "--version", env=installed)
    assert (site / "kiln/py.typed").exists()
    assert (site / f"kiln_jit-{kiln.__version__}.dist-info").exists()
    check_commands(site, installed)
