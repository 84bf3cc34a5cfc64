"""Prints when kiln's jobs and Python's subprocesses ran, and when the main thread waited."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PERIOD = 0.02  # This is the number of seconds between samples of the main thread.
IDLE_SHARE = 0.05  # A thread that has had less of a period's CPU time than this is waiting.
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class Span:
    start: float
    end: float
    kind: str
    label: str


def place_of(thread: int) -> str:
    """Names the innermost functions that a thread is in, apart from the standard library's."""
    names = []
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        path = frame.f_code.co_filename
        if "site-packages" in path or not path.startswith((STANDARD_LIBRARY, __file__)):
            names.append(f"{Path(path).stem}.{frame.f_code.co_name}")
    return " < ".join(names[:4])


def sample_waits(thread: int, spans: list[Span], done: threading.Event) -> None:
    clock = time.pthread_getcpuclockid(thread)
    wait = None
    while not done.is_set():
        start = time.monotonic()
        used = time.clock_gettime(clock)
        time.sleep(PERIOD)
        if time.clock_gettime(clock) - used > PERIOD * IDLE_SHARE:
            wait = None
            continue
        place = place_of(thread)
        if not wait or wait.label != place:
            wait = Span(start, start, "WAIT", place)
            spans.append(wait)
        wait.end = time.monotonic()


def record_subprocesses(spans: list[Span]) -> None:
    class Recorded(subprocess.Popen[Any]):
        def __init__(self, args: Any, *others: Any, **options: Any) -> None:
            words = [args] if isinstance(args, str) else [Path(word).name for word in args]
            now = time.monotonic()
            self.span = Span(now, now, "process", " ".join(" ".join(words).split())[:100])
            spans.append(self.span)
            super().__init__(args, *others, **options)

        def wait(self, timeout: float | None = None) -> int:
            status = super().wait(timeout)
            self.span.end = time.monotonic()
            return status

    vars(subprocess)["Popen"] = Recorded


def jobs_in(trace: Path) -> Iterator[Span]:
    """Reads kiln's Chrome trace. A job that has not ended shows only as a miss."""
    events = json.loads(trace.read_text())["traceEvents"] if trace.exists() else []
    for event in events:
        if event.get("cat") in ("miss", "hit", "compile", "failure"):
            end = event["ts"] + event.get("dur", 0)
            label = f"{event['name']} {event['args'].get('key', '')[:6]}"
            yield Span(event["ts"] / 1e6, end / 1e6, "kiln", label)


@contextlib.contextmanager
def printed(folder: Path) -> Iterator[None]:
    """Prints the timeline of a block, which must be the first to use kiln in its process."""
    trace = folder / "trace.json"
    trace.unlink(missing_ok=True)
    os.environ["KILN_TRACE"] = str(trace)
    spans: list[Span] = []
    record_subprocesses(spans)
    done = threading.Event()
    watched = threading.get_ident(), spans, done
    threading.Thread(target=sample_waits, args=watched, daemon=True).start()
    origin = time.monotonic()
    used = time.thread_time()
    yield
    done.set()
    for span in sorted([*spans, *jobs_in(trace)], key=lambda each: each.start):
        print(f"{span.start - origin:6.2f} {span.end - origin:6.2f}  {span.kind:8}{span.label}")
    waited = sum(span.end - span.start for span in spans if span.kind == "WAIT")
    print(f"The main thread ran for {time.thread_time() - used:.2f} s, and waited {waited:.2f} s.")
