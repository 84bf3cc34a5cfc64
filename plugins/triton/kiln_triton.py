"""The worker's script for the triton backend. A worker compiles for one architecture, or else runs
Triton's interpreter. jobs.lua writes the words of each job."""

from __future__ import annotations

import gc
import json
from typing import Any

import kiln_modules

OLDEST = (3, 6)  # This is the oldest Triton that kiln supports.

# This is the Compiler or the Interpreter, whose methods are the actions that a job may name.
engine: Any = None


def warm(arch: str) -> None:
    """Imports Triton for an architecture, or for "interpreter"."""
    global engine
    gc.disable()  # Importing makes little garbage, but many objects for a collection to scan.
    version = kiln_modules.need("triton", "triton").__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise kiln_modules.Refusal(f"Triton {version} is too old: run `pip install -U triton`")
    if arch == "interpreter":
        kiln_modules.need("numpy", "numpy")
        from kiln_triton_interpreter import Interpreter

        engine = Interpreter()
    else:
        from kiln_triton_compiler import Compiler

        engine = Compiler(arch)
    gc.collect()
    gc.freeze()  # A job's collections would otherwise copy every page of the worker's objects.
    gc.enable()


def read_request(words: tuple[str, ...]) -> dict[str, Any]:
    """Makes a request of a job's words, each of which is FIELD=JSON or TABLE.NAME=JSON."""
    request: dict[str, Any] = {"signature": {}, "constants": {}, "globals": {}, "options": {}}
    for word in words:
        path, _, text = word.partition("=")
        table, _, name = path.rpartition(".")
        owner = request[table] if table else request
        owner[name] = json.loads(text)
    return request


def job(action: str, *words: str) -> None:
    getattr(engine, action)(read_request(words))
