"""The worker's script for the cutedsl backend. It compiles the entry point with `cute.compile`,
against mocks of the arguments that the request describes."""

from __future__ import annotations

import inspect
import shlex
from typing import Any

import kiln_cute
from kiln_modules import Refusal
from kiln_requests import Argument, Metadata, Request


def warm(packages: str) -> None:
    kiln_cute.warm(packages)


def mock(argument: Argument) -> Any:
    """Returns a value of the argument's type, for the DSL to compile against."""
    from cutlass import cute

    if argument.type == "stream":
        return cute.runtime.make_fake_stream()
    if argument.shape is None:
        return kiln_cute.numeric_type(argument)(0)
    return kiln_cute.fake_tensor(argument)


def named_arguments(entry: Any, request: Request) -> dict[str, Any]:
    """Returns the constants, and mocks for the other parameters. The entry point may have the two
    kinds in any order."""
    parameters = inspect.signature(entry).parameters
    others = [name for name in parameters if name not in request.constants]
    given = request.arguments or []
    if len(given) > len(others):
        raise Refusal(f"{request.entry} has only these arguments: {', '.join(others)}")
    for name in others[: len(given)]:
        # The DSL would compile the mock's own value into the kernel.
        if "Constexpr" in str(parameters[name].annotation):
            raise Refusal(f"'{name}' is a Constexpr: give it in 'constants'")
    return {**dict(zip(others, map(mock, given))), **request.constants}


def compile_entry(entry: Any, request: Request) -> Metadata:
    from cutlass import cute

    flags = request.settings["flags"]
    if "--enable-tvm-ffi" in flags:
        raise Refusal("--enable-tvm-ffi cannot be used: the object is for callers in C")
    options = shlex.join([*flags, "--gpu-arch", request.settings["arch"]])
    compiled = cute.compile(entry, **named_arguments(entry, request), options=options)
    return kiln_cute.export(compiled, request)


def job(_action: str, origin: str) -> None:
    kiln_cute.build(origin, compile_entry)
