"""Makes the request for a live Triton function, without running the front end if that has been run
on the same inputs before. The IR is kept as a memo, under the digest from _triton_digests.py."""

import functools
from typing import Any

from . import Engine, _triton_front
from ._triton_digests import digest


def request_for(engine: Engine, source: Any, target: Any, options: Any, **named: Any) -> Any:
    """Does what _triton_front.request_for does, with the cache of `engine`."""
    lower = functools.partial(_lower, engine)
    return _triton_front.request_for(source, target, options, lower=lower, **named)


def _lower(engine: Engine, source: Any, target: Any, options: Any) -> str:
    key = digest(source, target, options)
    if not key:
        return _triton_front.lower(source, target, options)
    computed: list[str] = []

    def compute(scope: object) -> dict[str, object]:
        computed.append(_triton_front.lower(source, target, options))
        return {"stored": {"text": computed[0]}}

    stored = engine._bridge.call("memo", key, {}, "triton front end", compute)
    return computed[0] if computed else str(stored["text"])
