"""The exceptions that an engine's errors become."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """An error from kiln.

    `kind` is the same as in Lua, such as "usage" or "timeout". For a failed build, `command`
    repeats the build in a shell, and `log` is the toolchain's output. If every candidate of
    kiln.tune has failed, `rows` has a row for each.
    """

    rows: Sequence[dict[str, Any]] = ()

    def __init__(self, kind: str, message: str, command: str = "", log: str = "") -> None:
        super().__init__(kind, message, command, log)
        self.kind = kind
        self.message = message
        self.command = command
        self.log = log

    def __str__(self) -> str:
        log = "" if self.log.strip() in self.message else self.log.rstrip()
        command = self.command and f"To repeat it: {self.command}"
        return "\n".join(filter(None, (self.message, log, command)))


class UsageError(Error, ValueError):
    """A mistake in a request, a setting or a call."""


class CompileError(Error):
    """The toolchain rejected the source."""


def of_kind(kind: str, *texts: str) -> Error:
    """Makes the exception for a kiln_error's kind, message, command and log."""
    return {"usage": UsageError, "compile": CompileError}.get(kind, Error)(kind, *texts)


def reword(error: Error) -> None:
    """Puts the message of a mistake, which has come from Lua, in Python's terms."""
    if error.kind in ("usage", "limit"):
        from . import _terms

        error.message = _terms.reword(error.message)
        error.args = (error.kind, error.message, error.command, error.log)


def require(value: object, kind: type | tuple[type, ...], rule: str) -> None:
    """Raises a TypeError, which begins with `rule`, unless the value is of that kind."""
    if not isinstance(value, kind):
        raise TypeError(f"{rule}, not {'None' if value is None else type(value).__name__}")
