"""Lua's objects, as Python sees them."""

from functools import partial
from pathlib import Path
from typing import Any

from ._bridge import Bridge, Proxy
from ._jobs import Job


def one_table(arguments: tuple[object, ...], named: dict[str, Any]) -> tuple[object, ...]:
    """Lua takes keywords as one table, which holds the other arguments too."""
    return (dict([*enumerate(arguments, 1), *named.items()]),) if named else arguments


def _call_method(bridge: Bridge, job: Job, name: str, /, *arguments: object, **named: Any) -> Any:
    return bridge.call("call_method", job, name, *one_table(arguments, named))


class Object(Proxy, kind="object"):
    """A Lua function, or an object such as a device, with the fields and methods that it has there."""

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        return self._bridge.call("call", self, *one_table(arguments, named))

    def __getattr__(self, name: str) -> Any:
        found = [] if name.startswith("_") else self._bridge.call("get", self, name)
        if found is True:
            method = vars(self)[name] = partial(_call_method, self._bridge, self._job, name)
            return method
        if not found:
            raise AttributeError(f"{self!r} has no '{name}'", name=name, obj=self)
        return found[0]

    def __repr__(self) -> str:
        return f"<{self._bridge.call('show', self)}>"


class Buffer(Object, kind="buffer"):
    """A device's memory. Both copies wait."""

    def write(self, source: object, stream: object = None) -> "Buffer":
        """Fills it from a list, or from a contiguous array or tensor on the host."""
        self._bridge.call("transfer", self, "write", source, stream)
        return self

    def read(self, into: Any, stream: object = None) -> Any:
        """Copies it to a contiguous array or tensor on the host, and returns that."""
        self._bridge.call("transfer", self, "read", into, stream)
        return into


class Artifact(Proxy, kind="artifact"):
    """What a request built. It is not evicted while this, or what it loads as, is reachable."""

    def __init__(self, bridge: Bridge, job: Job, outline: Any) -> None:
        super().__init__(bridge, job, outline)
        self.key: str = outline["key"]
        self.digest: str = outline["digest"]
        self.outcome: str = outline["outcome"]
        self.log: str = outline["log"]
        self.seconds: float = outline["seconds"]
        self.not_kept: str | None = outline.get("not_kept")
        self.name: str | None = outline.get("name")
        self.backend: str = outline["backend"]
        self.outputs: list[str] = outline["outputs"]

    def load(self) -> Any:
        """What the backend makes of it: a Library, a Kernel, or any other value."""
        return self._invoke("load")

    def path(self, output: str | None = None) -> Path:
        """Where an output is; the first, by default. The file is read-only."""
        return Path(self._bridge.call("path", self, output))

    def save(self, folder: str | Path) -> Path:
        """Copies the outputs out, and returns the first copy's path."""
        return Path(self._invoke("save", Path(folder).absolute()))

    def metadata(self) -> dict[str, Any]:
        return dict(self._invoke("metadata"))

    def explain(self) -> list[str]:
        """Why it had to be built."""
        return list(self._invoke("explain"))

    def _invoke(self, method: str, *arguments: object) -> Any:
        return self._bridge.call("call_method", self, method, *arguments)

    def __repr__(self) -> str:
        return f"<kiln artifact {self.name or self.key} ({self.outcome})>"
