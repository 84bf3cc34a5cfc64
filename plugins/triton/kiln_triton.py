"""The worker's script for the triton backend. A worker compiles for one architecture, or else runs
Triton's interpreter. jobs.lua writes the words of each job."""

from __future__ import annotations

import contextlib
import gc
import json
import os
from collections.abc import Iterator
from typing import Any

import kiln_imports
import kiln_modules
import kiln_reports

OLDEST = (3, 6)  # This is the oldest Triton that kiln supports.

# This is the Compiler or the Interpreter, whose methods are the actions that a job may name.
engine: Any = None


def take_variable(name: str) -> Any:
    """Returns the JSON in a variable that is meant only for the worker, or None."""
    return json.loads(os.environ.pop(name, "null"))


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keeps the garbage collector away from what the block loads. Importing makes little garbage
    but many objects to scan, and a job's collections would copy every page of them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@loading()
def warm(arch: str) -> None:
    """Imports Triton for an architecture, or for "interpreter"."""
    global engine
    os.environ.update(take_variable("KILN_WORKER_VARIABLES") or {})
    folders = take_variable("KILN_WORKER_FOLDERS") or []
    kiln_imports.search(folders)
    kiln_modules.put_plugins_last()
    if folders:  # This is for any Python that the module starts.
        os.environ.setdefault("PYTHONPATH", ":".join(folder for folder, _ in folders))
    kiln_reports.trust("triton", programs=("ptxas*",))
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


@loading()
def preload(text: str) -> None:
    import kiln_triton_modules

    kiln_triton_modules.preload(text)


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
    if action == "survey":
        import kiln_triton_modules

        kiln_triton_modules.survey()
    elif action == "finish":  # Its words are only for kiln.explain.
        engine.finish(".")
    else:
        getattr(engine, action)(read_request(words))
