"""The errors that come from an engine."""


class Error(Exception):
    """`kind` is as in Lua. `command` repeats a failed build in a shell."""

    def __init__(self, kind: str, message: str, command: str = "", log: str = "") -> None:
        super().__init__(kind, message, command, log)
        self.kind, self.message, self.command, self.log = kind, message, command, log

    def __str__(self) -> str:
        log = "" if self.log.strip() in self.message else self.log.rstrip()
        command = self.command and f"To repeat it: {self.command}"
        return "\n".join(filter(None, (self.message, log, command)))


class UsageError(Error, ValueError):
    """A mistake in a request, a setting or a call."""


class CompileError(Error):
    """The toolchain refused the source."""


def of_kind(kind: str, *texts: str) -> Error:
    return {"usage": UsageError, "compile": CompileError}.get(kind, Error)(kind, *texts)
