"""Makes the request for a live Triton function, without running the front end if that has been run
on the same inputs before. The IR is kept in kiln.store, under its digest from _triton_digests.py.
"""

from typing import Any

from . import Engine
from ._triton_digests import Digester
from ._triton_front import Compile


class Requests:
    """Makes a batch of requests. The program must change none of its functions meanwhile."""

    def __init__(self, engine: Engine) -> None:
        self.has_lowered = False  # This says whether the front end has had to run.
        self._engine = engine
        self._digester = Digester()

    def make(self, source: Any, target: Any, options: Any, strict: bool = False) -> Any:
        """Returns the request for the arguments of triton.compile. `strict` is Compile.request's."""
        source.hash()  # Triton learns here which globals must not change before a later launch.
        work = Compile(source, target, options)
        return work.request(lambda: self._lower(work), strict)

    def _lower(self, work: Compile) -> str:
        digest = self._digester.digest(work)
        name = f"Triton's front end {digest}"
        text: str | None = digest and self._engine._bridge.call("store_get", name)
        if text:
            return text
        self.has_lowered = True
        text = work.lower()
        if digest:
            self._engine._bridge.call("store_put", name, text)
        return text
