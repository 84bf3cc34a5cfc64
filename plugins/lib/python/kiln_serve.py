"""Serves as the warm worker for a compiler that is a Python library. It loads the compiler once,
and forks for each job. docs/guides/workers.md has the protocol.

kiln_serve.py SCRIPT [ARGUMENT...] [--once JOB-ARGUMENT...]

SCRIPT defines job(*arguments), which each fork calls, and perhaps warm(*arguments), which loads the
compiler beforehand. With --once, the worker runs that one job and exits.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import kiln_modules

CHANNEL = 3  # The runner talks to the worker on this descriptor.

Job = Callable[..., object]


def run_and_exit(job: Job, arguments: list[str]) -> NoReturn:
    """Runs a job, and exits without the interpreter's cleanup, which can outlast the job."""
    status = 1
    try:
        job(*arguments)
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


def enter_job(folder: str, home: str, streams: list[str]) -> None:
    """Gives a new fork the job's own process group, standard streams, folder and home."""
    os.setpgid(0, 0)
    os.close(CHANNEL)
    for number, path in enumerate(streams):
        file = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.update(HOME=home, TMPDIR=home)
    if "tempfile" in sys.modules:  # That module remembers the worker's TMPDIR.
        vars(sys.modules["tempfile"])["tempdir"] = None


def start(job: Job, fields: list[str]) -> int:
    """Forks a job, given the fields of a `run` message, and returns its process id."""
    folder, home, stdin, stdout, stderr, *arguments = fields

    def enter_and_run() -> None:
        enter_job(folder, home, [stdin, stdout, stderr])
        job(*arguments)

    child = os.fork()
    if child == 0:
        run_and_exit(enter_and_run, [])
    return child


def read_fields() -> Iterator[str]:
    """Yields each NUL-terminated field that the runner sends, until the channel closes."""
    rest = b""
    while chunk := os.read(CHANNEL, 1 << 16):
        *fields, rest = (rest + chunk).split(b"\0")
        yield from map(os.fsdecode, fields)


def serve(job: Job) -> None:
    """Replies to each `run` with a process id, and to each `wait` with that process's status."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(CHANNEL, b"ready\n")
    incoming = read_fields()
    for verb in incoming:
        fields = [next(incoming) for _ in range(int(next(incoming)))]
        reply = start(job, fields) if verb == "run" else os.waitpid(int(fields[0]), 0)[1]
        os.write(CHANNEL, b"%d\n" % reply)
    os._exit(0)


def main(script: str, *words: str) -> None:
    split = words.index("--once") if "--once" in words else len(words)
    try:
        names = vars(kiln_modules.load("kiln_backend", script, script))
        kiln_modules.put_plugins_last()
        if "warm" in names:
            names["warm"](*words[:split])
    except kiln_modules.Refusal as refusal:
        sys.exit(str(refusal))
    if split < len(words):
        run_and_exit(names["job"], list(words[split + 1 :]))
    serve(names["job"])


if __name__ == "__main__":
    main(*sys.argv[1:])
