"""Gives each test a folder and a cache of its own, and reports in TAP for tests/run.lua."""

# mypy: allow-untyped-decorators
import itertools
import os
from pathlib import Path

import pytest

import kiln

numbers = itertools.count(1)


@pytest.fixture(autouse=True)
def sandbox(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        is_setting = name.startswith("KILN_") and not name.startswith("KILN_TEST")
        if is_setting or name in ("CC", "CXX", "MAKEFLAGS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("KILN_IDLE", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kiln, "_engines", {})


def pytest_runtest_setup(item: pytest.Item) -> None:
    """tests/gpu_check finds the tests that need a GPU by this marker."""
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("optional: needs a GPU that PyTorch can use")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print(f"\nnot ok {next(numbers)} - {report.nodeid}")
        if "KILN_TEST_GPU" in os.environ:  # A later test may hang before pytest's own summary.
            print(report.longreprtext, report.capstderr, sep="\n")
    elif report.skipped:
        reason = report.longrepr[2].removeprefix("Skipped: ")
        print(f"\nok {next(numbers)} - # SKIP {reason} ({report.nodeid})")
    elif report.when == "call":
        print(f"\nok {next(numbers)} - {report.nodeid}")
