"""Tests seeing a plan from Python, and asking for a request only if it is cached."""

from pathlib import Path
from typing import Any

import pytest

import kiln

REQUEST: dict[str, Any] = {
    "name": "shout",
    "files": {"in": "quiet\n"},
    "steps": [["sh", "-c", "tr a-z A-Z < in | tee out"]],
    "outputs": ["out"],
}
COMMAND = "sh -c 'tr a-z A-Z < in | tee out'"


def test_a_plan_builds_nothing_and_matches_the_artifact() -> None:
    plan = kiln.plan("command", **REQUEST)
    assert (plan.files, plan.steps, plan.artifacts) == (REQUEST["files"], REQUEST["steps"], {})
    assert not plan.cached and COMMAND in str(plan)
    artifact = kiln.build("command", **REQUEST)
    assert (artifact.outcome, artifact.key) == ("compiled", plan.key)
    assert artifact.commands() == plan.commands == [COMMAND]
    assert kiln.plan("command", **REQUEST).cached


def test_only_if_cached() -> None:
    with pytest.raises(kiln.Error, match="only_if_cached") as raised:
        kiln.build("command", only_if_cached=True, **REQUEST)
    assert raised.value.kind == "miss"
    assert kiln.build("command", **REQUEST).outcome == "compiled"
    assert kiln.submit("command", only_if_cached=True, **REQUEST).result().outcome == "cached"


def test_verbose_lines_and_a_kept_scratch_folder() -> None:
    lines: list[str] = []
    kiln.configure(verbose=True, keep_scratch=Path("kept"))
    with kiln.on("verbose", lambda line: lines.append(line.message)):
        artifact = kiln.build("command", **REQUEST)
    assert lines[:2] == [f"[shout] $ {COMMAND}", "[shout] QUIET"]
    assert artifact.scratch and (artifact.scratch / "work/in").read_text() == "quiet\n"


def test_side_outputs_are_listed(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    artifact = kiln.build("c", name="k", source="int f(void) { return 0; }", flags=["-Wl,-Map=m"])
    assert (artifact.outputs, artifact.side_outputs) == (["k.so"], [tmp_path / "m"])
    assert kiln.build("command", **REQUEST).side_outputs == []
