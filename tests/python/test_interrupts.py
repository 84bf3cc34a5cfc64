"""An exception from a signal handler, at each point of the main thread in turn."""

# mypy: allow-untyped-decorators
import asyncio
import concurrent.futures
import gc
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import pytest
from shared import eventually

import kiln

PATIENCE = 30
# A script that is waiting keeps a request pending, with no process to start.
GATE = """local kiln, is_open = require "kiln", false
kiln.backend { name = "gated", options = {}, plan = function()
  while not is_open do kiln.run { "true" } end
  return { files = { o = "" }, steps = {}, outputs = { "o" } }
end }
return function(state) is_open = state end"""
SWEPT = ("_futures.py", "_locks.py", "_base.py", "threading.py")


def submit() -> kiln.Future:
    return kiln.submit("gated")


def is_interrupted(point: int, action: Callable[[], object]) -> bool:
    """Raises at one line or return of the futures' code, and at each call that it makes."""
    points = itertools.count()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        is_swept = frame.f_code.co_filename.endswith(SWEPT)
        caller = frame.f_back.f_code.co_filename if frame.f_back else ""
        if (is_swept or caller.endswith(SWEPT)) and next(points) == point:
            raise KeyboardInterrupt
        return trace if is_swept else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.fixture
def gate() -> Iterator[Callable[[bool], None]]:
    """A collection would run finalizers, which swallow what is raised in them."""
    gc.disable()
    yield kiln.run(GATE)
    gc.enable()


def has_reaper() -> bool:
    return any(thread.name == "kiln futures" for thread in threading.enumerate())


ACTIONS: dict[str, Callable[[kiln.Future], object]] = {
    "result": lambda future: future.result(),
    "cancel": lambda future: future.cancel(),
    "callback": lambda future: future.add_done_callback(id),
    "wait": lambda future: concurrent.futures.wait([future]),
    "as_completed": lambda future: list(concurrent.futures.as_completed([future])),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_a_future_ends_once_for_all_who_wait(name: str, gate: Callable[[bool], None]) -> None:
    async def awaited(future: kiln.Future) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=PATIENCE)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for point in itertools.count():
            gate(False)
            future = submit()
            called: list[object] = []
            future.add_done_callback(called.append)
            other = pool.submit(concurrent.futures.wait, [future], PATIENCE)
            if name != "cancel":
                gate(True)
            was_interrupted = is_interrupted(point, lambda: ACTIONS[name](future))  # noqa: B023
            gate(True)
            assert other.result(2 * PATIENCE).done == {future}, point
            assert concurrent.futures.wait([submit()], PATIENCE).done, point
            asyncio.run(awaited(future))
            assert eventually(lambda: called) and called == [future], point  # noqa: B023
            if not was_interrupted:
                break
    assert point > 10 and eventually(lambda: not has_reaper())


def test_a_submit_that_starts_the_thread_leaves_it_usable(gate: Callable[[bool], None]) -> None:
    for point in itertools.count():
        engine = kiln.Engine()
        opened = engine.run(GATE)
        was_interrupted = is_interrupted(point, lambda: engine.submit("gated"))  # noqa: B023
        future = engine.submit("gated")
        opened(True)
        assert concurrent.futures.wait([future], PATIENCE).done, point
        if not was_interrupted:
            break
    assert point > 10 and eventually(lambda: not has_reaper())


def test_a_callback_that_exits_stops_no_other(gate: Callable[[bool], None]) -> None:
    future = submit()
    called: list[object] = []
    future.add_done_callback(lambda _: sys.exit())
    future.add_done_callback(called.append)
    gate(True)
    assert eventually(lambda: called == [future])
    assert concurrent.futures.wait([submit()], PATIENCE).done
