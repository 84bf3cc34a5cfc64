"""A Python host, recorded into a bundle and served from it."""

import os
import sys
from pathlib import Path

from shared import ADD, ROOT, output

SCRIPT = f"""
import multiprocessing, kiln

def work(name):
    artifact = kiln.build("c", **{ADD!r})
    print(name, artifact.outcome, artifact.load().add(1, 2), flush=True)

work("parent")
child = multiprocessing.get_context("fork").Process(target=work, args=["child"])
child.start()
child.join()
"""


def test_a_host_and_its_fork_are_served_with_no_toolchain_and_no_disk() -> None:
    host = [sys.executable, "-c", SCRIPT]
    recorded = output(ROOT / "build/bin/kiln", "bundle", "record", "app.tar", "--", *host)
    assert recorded == "parent compiled 3\nchild cached 3\n"
    nowhere = str(Path("app.tar/folder").absolute())
    sealed = {"KILN_BUNDLE": "app.tar", "KILN_COMPILE": "never", "PATH": ""}
    sealed |= dict.fromkeys(["KILN_CACHE_DIR", "TMPDIR", "HOME"], nowhere)
    assert output(*host, env=os.environ | sealed) == "parent bundled 3\nchild bundled 3\n"
