"""Has kiln-cc run the compilers in the ninja builds of torch.utils.cpp_extension.

ninja runs a command again whenever its text changes. So build.ninja is left as it is, and each tool
that it seeks on PATH is shadowed there by a script that calls kiln-cc. Only a tool that is named by
its path needs another text, which goes into a temporary copy of the file.
"""

import contextlib
import functools
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from . import Engine, Error, _inductor_caches
from ._patches import Patches
from ._torch_commands import KILN_CC, environment_for, intercept, without_launcher

# A tool that uses ninja's own syntax is left alone.
_TOOL = re.compile(r"^(cxx|nvcc|sycl) = ([^$\n]+)$", re.MULTILINE)
# The compiler gets the PATH that it would have had, without the folder of the scripts.
_OWN_PATH = "PATH=${PATH#*:}"


def install(patches: Patches, engine: Engine | None) -> None:
    intercept(patches, cpp_extension._run_ninja_build, "run", functools.partial(_run, engine))


def _run(
    engine: Engine | None, original: Callable[..., Any], command: list[str], **named: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Error, OSError, LookupError, ValueError):
            if not _inductor_caches.are_disabled():
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kiln-")))
                variables = environment_for(engine, named.get("env"))
                variables["PATH"] = f"{folder}:{variables['PATH']}"
                command = _prepare(command, Path(named["cwd"]), folder)
                named["env"] = variables
        return original(command, **named)


def _prepare(command: list[str], build_folder: Path, folder: Path) -> list[str]:
    """Writes the scripts, and any copy of build.ninja, into `folder`. Returns ninja's command."""
    text = (build_folder / "build.ninja").read_text()
    changed = _TOOL.sub(functools.partial(_cover_tool, folder), text)
    if changed == text or _is_up_to_date(command, build_folder):
        return command
    (folder / "build.ninja").write_text(changed)
    return [*command, "-f", str(folder / "build.ninja")]


def _cover_tool(folder: Path, line: re.Match[str]) -> str:
    """Shadows the tool that a line of build.ninja names, or else returns the line with kiln-cc."""
    words = shlex.split(line[2])
    if "=" in words[0]:  # The shell takes it for a variable.
        return line[0]
    if "/" in words[0]:
        if Path(words[0]).resolve().name == "kiln-cc":
            return line[0]
        launcher = f"{_OWN_PATH} {shlex.quote(KILN_CC)}".replace("$", "$$")
        return f"{line[1]} = {launcher} {line[2]}"
    prefix = [KILN_CC] if without_launcher(words) != words else [KILN_CC, words[0]]
    script = folder / words[0]
    script.write_text(f'#!/bin/sh\n{_OWN_PATH}\nexec {shlex.join(prefix)} "$@"\n')
    script.chmod(0o700)
    return line[0]


def _is_up_to_date(command: list[str], build_folder: Path) -> bool:
    dry_run = subprocess.run([*command, "-n"], cwd=build_folder, capture_output=True, check=False)
    return dry_run.stdout == b"ninja: no work to do.\n"
