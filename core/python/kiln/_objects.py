"""The proxies through which Python uses artifacts, device buffers and other Lua objects."""

from functools import partial
from pathlib import Path
from typing import Any

from . import _calls, _streams
from ._bridge import Bridge, Proxy
from ._jobs import Job
from ._values import Message


def one_table(arguments: tuple[object, ...], named: dict[str, Any]) -> tuple[object, ...]:
    """Returns a call's arguments for Lua. If there are keywords, they all become one table."""
    return (dict([*enumerate(arguments, 1), *named.items()]),) if named else arguments


def _call_method(bridge: Bridge, job: Job, name: str, /, *arguments: object, **named: Any) -> Any:
    return bridge.call_script("call_method", job, name, *one_table(arguments, named))


class Object(Proxy, kind="object"):
    """A Lua function, or an object such as a device, with its Lua fields and methods."""

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        return self._bridge.call_script("call", self, *one_table(arguments, named))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python probes for such names, and `repr` would call Lua.
            raise AttributeError(f"a kiln object has no '{name}'", name=name, obj=self)
        # Lua replies with True for a method, and otherwise with a list of the field if there is
        # one.
        found = self._bridge.call("get", self, name)
        if found is True:
            method = vars(self)[name] = partial(_call_method, self._bridge, self._job, name)
            return method
        if not found:
            raise AttributeError(f"{self!r} has no '{name}'", name=name, obj=self)
        return found[0]

    def __repr__(self) -> str:
        return f"<{self._bridge.call('show', self)}>"


class Resource(Object, _calls.Resource, kind="resource"):
    """A device, or one of its buffers or streams, which a launch can use without asking Lua."""

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        identity, handle, is_freed, index = descriptor
        _calls.Resource.__init__(self, identity, handle, is_freed, isinstance(self, Buffer))
        self._handle: int = handle
        self._index: int = index  # That of its device, or -1 if PyTorch's streams do not suit it.

    def _stream(self, given: object) -> object:
        """Returns the stream that was given, in a form that Lua takes, or else PyTorch's."""
        if given is not None:
            return given if isinstance(given, Object) else _streams.handle_of(given)
        if self._index < 0:
            return None
        return _streams.torch_stream(self._index) or None

    def event(self, stream: object = None) -> Any:
        """For a device, returns an event that marks the work queued so far on `stream`."""
        return self._bridge.call("call_method", self, "event", self._stream(stream))


class Buffer(Resource, kind="buffer"):
    """Memory on a device. `write` and `read` return only when the copy is complete.

    A copy's stream defaults to PyTorch's current stream, as a launch's does.
    """

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self._streams: set[object] = set()  # kiln has chosen these for work on the buffer.

    def write(self, source: object, stream: object = None) -> "Buffer":
        """Fills the buffer from `source`, which is a list or a contiguous array or tensor on the
        host. The copy is made on `stream`, if one is given."""
        self._transfer("write", source, stream)
        return self

    def read(self, into: Any, stream: object = None) -> Any:
        """Copies the buffer to `into`, which is a contiguous array or tensor on the host, and
        returns `into`. The copy is made on `stream`, if one is given."""
        self._transfer("read", into, stream)
        return into

    def copy(self, source: "Buffer", stream: object = None) -> "Buffer":
        """Fills the buffer from another buffer, without waiting."""
        chosen = self._stream(stream)
        self._bridge.call("call_method", self, "copy", source, chosen)
        if stream is None and chosen:
            self._streams.add(chosen)
            source._streams.add(chosen)
        return self

    def free(self) -> None:
        """Frees the memory now, and not when the buffer is collected."""
        self._bridge.call("call_method", self, "free")

    def _transfer(self, method: str, array: object, stream: object) -> None:
        """With no stream given, this also waits for the buffer's work on the streams that were
        current earlier. Those may have been destroyed since, so it waits for the whole device."""
        chosen = self._stream(stream)
        waited = set(self._streams) if stream is None else set()
        earlier = None
        if waited - {chosen}:
            earlier = "any"
        elif stream is None and chosen:
            earlier = "default"
        self._bridge.call("transfer", self, method, array, chosen, earlier)
        self._streams -= waited


class Plan:
    """What a request would do. Printing it shows all but the content of its files."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.backend: str = fields["backend"]
        self.name: str | None = fields.get("name")
        self.key: str = fields["key"]
        self.cached: bool = fields["cached"]
        self.reasons: list[str] = list(fields["reasons"])
        self.stage_of: str | None = fields.get("stage_of")
        self.files: dict[str, str] = dict(fields["files"])
        self.artifacts: dict[str, str] = dict(fields["artifacts"])
        self.env: list[str] = list(fields["env"])
        self.steps: list[list[str]] = [list(step) for step in fields["steps"]]
        self.commands: list[str] = list(fields["commands"])
        self.outputs: list[str] = list(fields["outputs"])
        self.inputs: list[str] = list(fields["inputs"])
        self.text: str = fields["text"]

    def __repr__(self) -> str:
        return self.text


class Artifact(Proxy, kind="artifact"):
    """What a request built. Its cache entry is pinned while it, or what it loads as, is alive."""

    def __init__(self, bridge: Bridge, job: Job, descriptor: Any) -> None:
        super().__init__(bridge, job, descriptor)
        self.key: str = descriptor["key"]
        self.digest: str = descriptor["digest"]
        self.outcome: str = descriptor["outcome"]
        self.log: str = descriptor["log"]
        self.seconds: float = descriptor["seconds"]
        self.not_kept: str | None = descriptor.get("not_kept")
        self.scratch: Path | None = Path(descriptor["scratch"]) if "scratch" in descriptor else None
        self.group_size: int | None = descriptor.get("group_size")
        self.name: str | None = descriptor.get("name")
        self.backend: str = descriptor["backend"]
        self.outputs: list[str] = descriptor["outputs"]
        self.side_outputs: list[Path] = [Path(each) for each in descriptor.get("side_outputs", ())]

    def load(self) -> Any:
        """Loads the artifact as its backend defines: as a Library, a Kernel or any other value."""
        return self._invoke("load")

    def path(self, output: str | None = None) -> Path:
        """Returns the path of the output with that name, or of the first. The file is read-only."""
        return Path(self._bridge.call("path", self, output))

    def read(self, output: str | None = None) -> bytes:
        """Returns the content of the output with that name, or of the first."""
        message = Message(self, "read", output)
        content: bytes = self._bridge.perform("call_method", message, is_bytes=True)[0]
        return content

    def file(self, output: str | None = None) -> Object:
        """Returns what stands for one output, or for the first, in another request's `files`."""
        file: Object = self._invoke("file", output)
        return file

    def save(self, folder: str | Path) -> Path:
        """Copies the outputs into `folder`, and returns the path of the first copy."""
        return Path(self._invoke("save", Path(folder).absolute()))

    def metadata(self) -> dict[str, Any]:
        """Returns the metadata that the backend recorded for the artifact."""
        return dict(self._invoke("metadata"))

    def commands(self) -> list[str]:
        """Returns the steps of the artifact's plan, each as a shell command."""
        return list(self._invoke("commands"))

    def explain(self) -> list[str]:
        """Returns the reasons why the request was a cache miss."""
        return list(self._invoke("explain"))

    def _invoke(self, method: str, *arguments: object) -> Any:
        return self._bridge.call("call_method", self, method, *arguments)

    def __repr__(self) -> str:
        return f"<kiln artifact {self.name or self.key} ({self.outcome})>"
