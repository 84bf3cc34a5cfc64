"""The progress of long waits, in a terminal, in a notebook and in a pipe."""

# mypy: allow-untyped-decorators
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from shared import gated, output, python_with

# One build ends at once, and the other when the file `gate` exists.
SUBMIT = """
import concurrent.futures, kiln, logging, threading
from pathlib import Path, PosixPath
logging.getLogger("kiln").disabled = True  # Opening the gate makes its build uncacheable.
quick = dict(files={"out": ""}, steps=[], outputs=["out"])
def submit(gated): return [kiln.submit("command", **each) for each in (gated, quick)]
def open_soon(): threading.Timer(1, Path("gate").touch).start()
"""

NOTEBOOK = """
import json, sys
from pathlib import Path
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel()
seen = []
def note(message):
    if message["msg_type"] not in ("status", "execute_input"):
        text = message["content"].get("data", {}).get("text/plain", str(message["content"]))
        seen.append([message["msg_type"], text])
        if "1/2" in text: Path("gate").touch()
try:
    client.execute_interactive(sys.argv[1], output_hook=note, timeout=120)
finally:
    manager.shutdown_kernel(now=True)
print(json.dumps(seen))
"""


def script(wait: str) -> str:
    return f"{SUBMIT}\ngated = {gated() | {'timeout': 60}!r}\n{wait}"


def in_terminal(text: str) -> bytes:
    """Runs a script on a terminal, and opens the gate once the bar says that one build is done."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", text], stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:  # Reading fails once the other end is closed.
                shown += terminal.read(4096)
                if b"1/2" in shown:
                    Path("gate").touch()
    assert child.returncode == 0, shown
    return shown


@pytest.mark.parametrize(
    "wait",
    [
        "[each.result() for each in submit(gated)]",
        "concurrent.futures.wait(submit(gated))",
        "kiln.run('require(\"kiln\").wait(...)', submit(gated))",
    ],
)
def test_a_terminal_shows_a_bar_and_then_erases_it(wait: str) -> None:
    shown = in_terminal(script(wait))
    assert b"kiln [##########..........] 1/2 " in shown
    assert shown.endswith(b"\r\033[K") and b"\n" not in shown


def test_a_listener_does_not_print_over_the_bar() -> None:
    listen = "import sys; kiln.on('compile', lambda _: print('built', file=sys.stderr))"
    shown = in_terminal(script(f"{listen}\nconcurrent.futures.wait(submit(gated))"))
    lines = [line.rpartition(b"\r\033[K")[2] for line in shown.split(b"\r\n")]
    assert b"1/2" in shown and lines == [b"built", b"built", b""]


def test_the_setting_progress_hides_the_bar() -> None:
    wait = "open_soon()\nwith kiln.settings(progress=False): submit(gated)[0].result()"
    assert in_terminal(script(wait)) == b""


def test_a_pipe_gets_nothing() -> None:
    text = script("open_soon(); submit(gated)[0].result()")
    ran = subprocess.run([sys.executable, "-c", text], capture_output=True, check=True)
    assert ran.stdout + ran.stderr == b""


def test_a_notebook_shows_a_bar_in_one_output_and_then_empties_it(tmp_path: Path) -> None:
    cell = script("for each in submit(gated): each.result()")
    environment = os.environ | {"HOME": str(tmp_path)}
    seen = json.loads(output(python_with("jupyter"), "-c", NOTEBOOK, cell, env=environment))
    assert [kind for kind, _ in seen] == ["display_data"] + ["update_display_data"] * len(seen[1:])
    assert any("1/2" in text for _, text in seen) and seen[-1][1] == ""
