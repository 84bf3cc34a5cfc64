"""Serves as the warm worker for a compiler that is a Python library. It loads the compiler once,
and forks for each job. docs/guides/workers.md has the protocol.

kiln_serve.py SCRIPT [ARGUMENT...] [--once JOB-ARGUMENT...]

SCRIPT defines job(*arguments), which each fork calls, and perhaps warm(*arguments), which loads the
compiler beforehand. If its plans have preloads, it also defines preload(text), which a child worker
calls. With --once, the worker runs that one job and exits.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import kiln_modules
import kiln_reports

CHANNEL = 3  # The runner talks to the root worker on this descriptor.

Script = dict[str, Any]  # These are the names that the script defines.


def run_and_exit(job: Callable[[], object]) -> NoReturn:
    """Runs a job, and exits without the interpreter's cleanup, which can outlast the job."""
    status = 1
    try:
        job()
        status = 0
    except MemoryError:
        # An ordinary failure would be cached, whereas a killed job is run again, alone.
        os.kill(os.getpid(), signal.SIGKILL)
    except BaseException as failure:  # noqa: BLE001
        kiln_modules.report(failure)
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def enter(folder: str, home: str) -> None:
    """Gives a new fork its own folder and home."""
    os.chdir(folder)
    os.environ.update(HOME=home, TMPDIR=home)
    if "tempfile" in sys.modules:  # That module remembers the worker's TMPDIR.
        vars(sys.modules["tempfile"])["tempdir"] = None


def do_job(script: Script, fields: list[str]) -> None:
    """Does what a `run` message asks of a fork."""
    folder, home, stdin, stdout, stderr, *arguments = fields
    for number, path in enumerate((stdin, stdout, stderr)):
        file = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(file, number)
        os.close(file)
    enter(folder, home)
    kiln_reports.begin_job()
    script["job"](*arguments)
    kiln_reports.write(home)


def become_child_worker(script: Script, fields: list[str]) -> None:
    """Does what a `preload` message asks of a fork."""
    folder, requests, answers, text = fields
    enter(folder, folder)
    script["preload"](text)
    serve(script, os.open(requests, os.O_RDONLY), os.open(answers, os.O_WRONLY))


def fork(channel: set[int], action: Callable[[], None]) -> int:
    """Runs an action in a fork that has its own process group, and returns its process id."""

    def leave_and_act() -> None:
        os.setpgid(0, 0)
        for descriptor in channel:
            os.close(descriptor)
        action()

    child = os.fork()
    if child == 0:
        run_and_exit(leave_and_act)
    return child


def read_fields(requests: int) -> Iterator[str]:
    """Yields each NUL-terminated field that the runner sends, until the channel closes."""
    pieces: list[bytes] = []
    while chunk := os.read(requests, 1 << 16):
        *endings, rest = chunk.split(b"\0")
        for ending in endings:
            yield os.fsdecode(b"".join([*pieces, ending]))
            pieces.clear()
        pieces.append(rest)


def serve(script: Script, requests: int, answers: int) -> NoReturn:
    """Replies to each `wait` with a process's status, and to the other verbs with a fork's id."""
    actions = {"run": do_job, "preload": become_child_worker}
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(answers, b"ready\n")
    incoming = read_fields(requests)
    for verb in incoming:
        fields = [next(incoming) for _ in range(int(next(incoming)))]
        if verb == "wait":
            reply = os.waitpid(int(fields[0]), 0)[1]
        else:
            reply = fork({requests, answers}, functools.partial(actions[verb], script, fields))
        os.write(answers, b"%d\n" % reply)
    os._exit(0)


def main(script: str, *words: str) -> None:
    split = words.index("--once") if "--once" in words else len(words)
    home = os.getcwd()
    kiln_reports.begin()
    try:
        names = vars(kiln_modules.load("kiln_backend", script, script))
        kiln_modules.put_plugins_last()
        if "warm" in names:
            names["warm"](*words[:split])
    except kiln_modules.Refusal as refusal:
        sys.exit(str(refusal))
    if split < len(words):
        run_and_exit(functools.partial(names["job"], *words[split + 1 :]))
    kiln_reports.write(home)
    serve(names, CHANNEL, CHANNEL)


if __name__ == "__main__":
    main(*sys.argv[1:])
