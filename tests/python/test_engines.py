"""Requests, futures, scripts, and living with forks, signals and exits."""

# mypy: allow-untyped-decorators
import asyncio
import concurrent.futures
import copy
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from shared import ADD, ROOT, eventually, gated, output, python

import kiln


def step_has_ended() -> bool:
    return not Path("/proc", Path("gate.pid").read_text().strip()).exists()


@pytest.mark.filterwarnings("ignore:.*was damaged")
def test_a_held_artifact_is_verified_at_each_use() -> None:
    artifact = kiln.build("c", **ADD)
    sound = artifact.read()
    uses: list[Callable[[], object]] = [artifact.path, lambda: artifact.save("to"), artifact.load]
    for use in uses:
        path = artifact.path()
        path.chmod(0o700)
        path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        compiles = kiln.stats()["compiles"]
        use()
        assert kiln.stats()["compiles"] == compiles + 1
        assert artifact.read() == sound


def test_an_artifact_describes_itself() -> None:
    assert kiln.explain("c", **ADD)
    first = kiln.build("c", name="add", **ADD)
    again = kiln.submit("c", name="add", **ADD).result()
    assert (first.outcome, again.outcome) == ("compiled", "cached")
    assert (first.name, kiln.build("c", **ADD).name) == ("add", None)
    assert first.digest == again.digest and first.outputs == ["add.so"]
    assert first.save("saved").read_bytes() == first.path().read_bytes()
    assert first.metadata() == {} and first.explain() and kiln.explain("c", **ADD) == []
    assert kiln.stats()["compiles"] == 2
    for made in (first, first.load(), kiln.run("return print"), kiln.submit("c", **ADD)):
        for duplicate in (pickle.dumps, copy.copy):
            with pytest.raises(TypeError, match="cannot be copied or pickled"):
                duplicate(made)


@pytest.mark.parametrize("number", [2**53 + 1, -(2**62) - 1, 2**64 - 1, np.int64(2**60 + 1)])
def test_wide_integers_are_defined_exactly(number: int) -> None:
    kind = "long" if number < 0 else "unsigned long"
    source, functions = f"{kind} f(void) {{ return N; }}", {"f": f"{kind} (void)"}
    assert kiln.load("c", source=source, functions=functions, defines={"N": number}).f() == number


def test_requests_hold_futures_paths_and_floats() -> None:
    Path("one.h").write_text("#define ONE 1\n")
    half = kiln.submit("c", source="#include <one.h>\ndouble half = ONE / TWO;", output="object",
                       include_dirs=[Path()], defines={"TWO": 2.0})  # fmt: skip
    source = "extern double half; double f(void) { return half; }"
    for given in (half, half.result()):
        assert (
            kiln.load("c", source=source, objects=[given], functions={"f": "double (void)"}).f()
            == 0.5
        )


def test_errors_name_their_cause() -> None:
    with pytest.raises(kiln.CompileError, match="expected expression") as caught:
        kiln.build("c", source="int broken = ;")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.kind == "compile" and error.command.startswith("sh ") and "broken" in error.log
    assert isinstance(kiln.submit("c", sorce="").exception(), kiln.UsageError)
    with pytest.raises(kiln.UsageError, match="did you mean 'jobs'"):
        kiln.Engine(jobz=1)
    with pytest.raises(TypeError, match="cannot pass a value of type set"):
        kiln.submit("c", flags={"-O1"})


def test_warnings_are_logged(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setenv("KILN_JOBZ", "1")
    kiln.build("c", **ADD)
    assert [(each.name, each.message[:12]) for each in caplog.records] == [("kiln", "KILN_JOBZ is")]


def test_workers_run_in_this_python_unless_told(monkeypatch: pytest.MonkeyPatch) -> None:
    script = "return require('kiln').config.python"
    assert kiln.run(script) == sys.executable
    assert kiln.Engine(python="given").run(script) == "given"
    monkeypatch.setenv("KILN_PYTHON", "named")
    assert kiln.run(script) == "named"
    kiln.configure(python="changed")
    assert kiln.run(script) == "changed"


def test_futures_are_the_standard_ones() -> None:
    slow, quick = kiln.submit("command", **gated()), kiln.submit("c", **ADD)
    assert next(concurrent.futures.as_completed([slow, quick], 60)) is quick
    with pytest.raises(TimeoutError):
        slow.result(0.01)

    async def finish() -> kiln.Artifact:
        asyncio.get_running_loop().call_soon(Path("gate").touch)
        return await asyncio.wrap_future(slow)

    assert asyncio.run(finish()).outcome == "compiled" and not slow.cancel()


def test_a_forgotten_future_calls_back_and_may_wait_there() -> None:
    sums = []
    kiln.submit("command", **gated()).add_done_callback(
        lambda _: sums.append(kiln.submit("c", **ADD).result().load().add(1, 2))
    )
    Path("gate").touch()
    assert eventually(lambda: sums == [3])


def test_cancelling_ends_the_job_and_its_waiters() -> None:
    future = kiln.submit("command", **gated())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiter = pool.submit(future.result)
        assert eventually(Path("gate.pid").exists) and future.cancel()
        assert isinstance(waiter.exception(60), concurrent.futures.CancelledError)
    assert concurrent.futures.wait([future], 60).done == {future} and eventually(step_has_ended)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: kiln.build("command", **gated()),
        lambda: kiln.run("require('kiln').build('command', ...)", gated()),
    ],
)
def test_ctrl_c_interrupts_a_wait_and_ends_the_job(wait: Callable[[], None]) -> None:
    def interrupt() -> None:
        eventually(Path("gate.pid").exists)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        wait()
    assert eventually(step_has_ended)


def test_ctrl_c_while_a_call_computes_ends_it_before_its_arguments_go() -> None:
    script = """local kiln, flags, request = require "kiln", ...
    flags:pointer()[0] = 1
    while flags:pointer()[1] == 0 do os.clock() end
    kiln.build("command", request)
    flags:pointer()[2] = 1"""
    flags, main = np.zeros(3, np.int32), threading.get_ident()

    def interrupt() -> None:
        eventually(lambda: flags[0])
        signal.pthread_kill(main, signal.SIGINT)
        flags[1] = 1

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        kiln.run(script, flags, gated())
    Path("gate").touch()
    kiln.build("command", **gated())
    assert kiln.stats() and flags[2] == 0


def test_threads_share_an_engine() -> None:
    def value(i: int) -> int:
        future = kiln.submit(
            "c", source=f"int f(void) {{ return {i % 4}; }}", functions={"f": "int ()"}
        )
        concurrent.futures.wait([future])
        return int(future.result().load().f())

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(value, range(400))) == [i % 4 for i in range(400)]


def test_values_pass_to_scripts_and_back() -> None:
    given = [1, -(2**63), 2**64 - 1, 0.5, True, "é\0\udcff", {"a": [1, 2]}, []]
    assert kiln.run("return ...", given) == given
    assert kiln.run("return select('#', ...)", None, None) == 2
    assert kiln.run("return (...).strides", np.ones((2, 3)).T) == [1, 3]
    with pytest.raises(kiln.Error, match="script:2: oops") as caught:
        kiln.run("\nerror 'oops'")
    assert caught.value.kind == "script"
    with pytest.raises(kiln.Error, match="holds itself"):
        kiln.run("local t = {} t[1] = t return t")
    given.append(given)
    with pytest.raises(ValueError, match="holds itself"):
        kiln.run("", given)


def test_scripts_give_functions_objects_and_libraries() -> None:
    made = kiln.run(
        """local kiln, request, x = require "kiln", ...
        local Counter = { step = function(self, by) self.count = self.count + by end }
        return {
          first = function() return x:pointer()[0] end,
          counter = setmetatable({ count = 1 }, { __index = Counter }),
          artifact = kiln.build("c", request),
          library = kiln.load("c", request),
        }""",
        ADD,
        np.full(2**20, 7.0),
    )
    made["counter"].step(2)
    assert made["counter"].count == 3 == kiln.run("return (...).count", made["counter"])
    assert made["first"]() == 7 and not hasattr(made["counter"], "other")
    assert made["artifact"].outcome == "compiled" and made["library"].add(1, 2) == 3


def add_in_worker(bias: int) -> int:
    ones = np.zeros(2, np.int32)
    kiln.jit("c", "fill", ["x"], source="x[program_id(0)] = 1;")[2](ones)  # This uses OpenMP.
    return int(kiln.load("c", defines={"UNUSED": bias}, **ADD).add(bias, ones[1]))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method: str) -> None:
    assert add_in_worker(0) == 1
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map_async(add_in_worker, range(4)).get(120) == [1, 2, 3, 4]


def test_a_fork_in_mid_build_finishes_on_both_sides() -> None:
    future, add = kiln.submit("command", **gated()), kiln.load("c", **ADD).add
    assert eventually(Path("gate.pid").exists)
    if not (child := os.fork()):
        os._exit(add(len(concurrent.futures.wait([future], 60).done), 10))
    Path("gate").touch()
    assert future.result(60).outputs == ["out"]
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11


def test_another_threads_call_is_finished_only_by_the_parent() -> None:
    script = """local counts, request = ...
    require("kiln").build("command", request)
    counts:pointer()[0] = counts:pointer()[0] + 1"""
    shared = np.frombuffer(mmap.mmap(-1, 4), np.int32)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(kiln.run, script, shared, gated())
        assert eventually(Path("gate.pid").exists)
        if not (child := os.fork()):
            Path("gate").touch()
            os._exit(not (kiln.build("command", **gated()) and kiln.stats()))
        assert os.waitpid(child, 0)[1] == 0
        call.result(60)
    assert shared[0] == 1


def test_futures_finish_in_the_child_of_a_busy_parent() -> None:
    done = threading.Event()

    def settles() -> bool:
        return bool(concurrent.futures.wait([kiln.submit("c", **ADD)], 60).done)

    def keep_busy() -> None:
        while not done.is_set():
            settles()

    def fork() -> int:
        if not (child := os.fork()):
            os._exit(not settles())
        return os.waitpid(child, 0)[1]

    assert settles()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(keep_busy)
        has_failed = any(fork() for _ in range(50))
        done.set()
    assert not has_failed


def test_exit_is_clean_with_work_under_way() -> None:
    script = f"""
import atexit, os, sys, threading
os.dup2(1, 2)
atexit.register(lambda: print(add(1, 2)))
import kiln
add = kiln.load("c", **{ADD!r}).add
def forever(action):
    while True: action()
for action in (lambda: add(1, 1), lambda: kiln.load("c", **{ADD!r})):
    threading.Thread(target=forever, args=(action,), daemon=True).start()
pending = kiln.submit("command", steps=[["sleep", "600"]], outputs=["out"])
"""
    assert [python(script) for _ in range(5)] == ["3\n"] * 5


def test_the_query_example() -> None:
    assert "the same rows" in output(sys.executable, ROOT / "examples/embed/query.py")
