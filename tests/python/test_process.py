"""What the package does to the process that imports or runs it."""

import os
import sys
from pathlib import Path

from shared import ADD, output, python

THROWING = {
    "source": 'extern "C" int f(int x) { if (x) throw "thrown"; return 7; }',
    "functions": {"f": "int (int)"},
}


def test_only_a_kernel_that_needs_the_cpp_runtime_loads_it() -> None:
    script = f"""
import gc, kiln
def has_runtime(): return "libstdc++" in open("/proc/self/maps").read()
add = kiln.load("c", **{ADD!r}).add
print(add(1, 2), has_runtime())
engine = kiln.Engine()
f = engine.load("cpp", **{THROWING!r}).f
try:
    f(1)
except kiln.Error as error:
    print(error.kind, error, has_runtime())
del engine, f
gc.collect()
print(add(3, 4))
"""
    lines = ["3 False", "exception f threw a C++ exception: thrown True", "7"]
    assert python(script).splitlines() == lines


def test_the_command_runs_workers_in_its_own_interpreter_by_default() -> None:
    Path("which.lua").write_text('print(require("kiln").config.python)')
    command = (sys.executable, "-W", "error", "-m", "kiln", "run", "which.lua")
    assert output(*command).strip() == sys.executable
    assert output(*command, env=os.environ | {"KILN_PYTHON": "other"}).strip() == "other"
