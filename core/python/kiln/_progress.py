"""Shows the text of a progress bar in a terminal or a notebook, and nowhere else.

lua/kiln/async/progress.lua decides when there is a bar, and writes its text.
"""

import contextlib
import importlib
import os
import sys
import time
from typing import Any

from ._locks import Lock

_CLEAR_LINE = "\r\033[K"

# This holds the notebook's output for the bars of the cell that is running, by the cell's number.
# An output cannot be removed, so all of a cell's waits share one.
_outputs: dict[int, Any] = {}


class _Screen:
    """The one line that all threads and engines draw on."""

    def __init__(self) -> None:
        self._line = ""
        self._lock = Lock()

    def show(self, line: str) -> None:
        if line != self._line:
            with self._lock, contextlib.suppress(OSError, ValueError):  # The stream may be closed.
                self._line = line
                _draw(line)


screen = _Screen()


class Bar:
    """One wait's use of the screen."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._has_drawn = False

    def show(self, text: str) -> None:
        """Draws the text, with the seconds that the wait has taken. An empty text erases it."""
        if text or self._has_drawn:
            self._has_drawn = bool(text)
            seconds = int(time.monotonic() - self._start)
            screen.show(f"{text}  {seconds} s" if text and seconds else text)


def _draw(line: str) -> None:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if hasattr(shell, "kernel"):
        _draw_in_notebook(shell, line)
    elif hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and os.getenv("TERM") != "dumb":
        sys.stderr.write(_CLEAR_LINE + line)
        sys.stderr.flush()


def _draw_in_notebook(shell: Any, line: str) -> None:
    content = {"text/plain": line}
    output = _outputs.get(shell.execution_count)
    if output:
        output.update(content, raw=True)
    elif line:
        display = importlib.import_module("IPython.display").display
        _outputs.clear()
        _outputs[shell.execution_count] = display(content, raw=True, display_id=True)
