"""The warm worker for compilers that are Python libraries (docs/guides/workers.md).

kiln_serve.py SCRIPT [ARGUMENT...] [--once JOB-ARGUMENT...]

SCRIPT defines job(*arguments), which each fork calls, and perhaps warm(*arguments), which loads the
compiler beforehand.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import kiln_modules

CHANNEL = 3

Job = Callable[..., object]


def run_and_exit(job: Job, arguments: list[str]) -> NoReturn:
    """Skips the interpreter's own tidying up, which can take longer than the job."""
    status = 1
    try:
        job(*arguments)
        status = 0
    except MemoryError:  # A refusal would be cached; a killed job is run again, alone.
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
    os.setpgid(0, 0)
    os.close(CHANNEL)
    for number, path in enumerate(streams):
        file = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.update(HOME=home, TMPDIR=home)
    if "tempfile" in sys.modules:  # It remembers the worker's.
        vars(sys.modules["tempfile"])["tempdir"] = None


def start(job: Job, fields: list[str]) -> int:
    def enter_and_work() -> None:
        enter_job(fields[0], fields[1], fields[2:5])
        job(*fields[5:])

    return os.fork() or run_and_exit(enter_and_work, [])


def read_fields() -> Iterator[str]:
    rest = b""
    while chunk := os.read(CHANNEL, 1 << 16):
        *fields, rest = (rest + chunk).split(b"\0")
        yield from map(os.fsdecode, fields)


def serve(job: Job) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(CHANNEL, b"ready\n")
    incoming = read_fields()
    for verb in incoming:
        fields = [next(incoming) for _ in range(int(next(incoming)))]
        answer = start(job, fields) if verb == "run" else os.waitpid(int(fields[0]), 0)[1]
        os.write(CHANNEL, b"%d\n" % answer)
    os._exit(0)


def main(script: str, *words: str) -> None:
    split = words.index("--once") if "--once" in words else len(words)
    try:
        names = vars(kiln_modules.load("kiln_backend", script, script))
        # Every module that is sought here in vain would be more inputs to check for each job.
        sys.path.sort(key=lambda folder: folder == kiln_modules.HERE)
        if "warm" in names:
            names["warm"](*words[:split])
    except kiln_modules.Refusal as refusal:
        sys.exit(str(refusal))
    if split < len(words):
        run_and_exit(names["job"], list(words[split + 1 :]))
    serve(names["job"])


if __name__ == "__main__":
    main(*sys.argv[1:])
