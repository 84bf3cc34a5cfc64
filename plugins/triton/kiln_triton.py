"""The worker's script for the triton backend. A worker compiles for one architecture, or else runs
Triton's interpreter. jobs.lua writes the words of each job."""

from __future__ import annotations

import gc
import json
import os
from typing import Any

import kiln_imports
import kiln_modules

OLDEST = (3, 6)  # This is the oldest Triton that kiln supports.

# This is the Compiler or the Interpreter, whose methods are the actions that a job may name.
engine: Any = None


def take_variable(name: str) -> Any:
    """Returns the JSON in a variable that is meant only for the worker, or None."""
    return json.loads(os.environ.pop(name, "null"))


def warm(arch: str, origin: str = "") -> None:
    """Imports Triton for an architecture, or for "interpreter". It then imports the module that
    modules.lua has described, if there is one. `origin` is that module's file."""
    global engine
    gc.disable()  # Importing makes little garbage, but many objects for a collection to scan.
    folders = take_variable("KILN_WORKER_FOLDERS") or []
    kiln_imports.search(folders)
    kiln_modules.put_plugins_last()
    if folders:  # This is for any Python that the module starts.
        os.environ.setdefault("PYTHONPATH", ":".join(folder for folder, _ in folders))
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
    module = take_variable("KILN_WORKER_MODULE")
    if module:
        import kiln_triton_modules

        kiln_triton_modules.preload(module, origin)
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
    if action == "survey":
        import kiln_triton_modules

        kiln_triton_modules.survey()
    else:
        getattr(engine, action)(read_request(words))
