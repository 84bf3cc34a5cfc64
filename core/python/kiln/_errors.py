"""The exceptions that an engine's errors become."""


class Error(Exception):
    """An error from kiln.

    `kind` is the same as in Lua, such as "usage" or "timeout". For a failed build, `command`
    repeats the build in a shell, and `log` is the toolchain's output.
    """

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
