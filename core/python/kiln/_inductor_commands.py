"""Has kiln-cc run the commands of Inductor's CppBuilder, which does AOTInductor's builds."""

import functools
from collections.abc import Callable
from typing import Any

from torch._inductor import cpp_builder

from . import Engine
from ._patches import Patches
from ._torch_commands import intercept, run_cached


def install(patches: Patches, engine: Engine | None) -> None:
    intercept(patches, cpp_builder._run_compile_cmd, "run", functools.partial(_run, engine))


def _run(engine: Engine | None, run: Callable[..., Any], command: list[str], **named: Any) -> Any:
    # Inductor preprocesses only in folders with random names, where nothing could hit.
    return run(command, **named) if "-E" in command else run_cached(engine, run, command, **named)
