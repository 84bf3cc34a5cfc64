"""Python's functions, as Lua calls them and as their digests see them."""

# mypy: allow-untyped-decorators
import gc
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from shared import ADD, eventually, output

import kiln
from kiln._digests import digest

DIGEST = "return require('kiln.front.python.callables').digest(...)"


def test_a_function_runs_on_the_thread_that_waits_and_may_use_kiln() -> None:
    def add(a: int, nothing: None, b: dict[str, int]) -> object:
        return [kiln.load("c", **ADD).add(a, b["b"]), nothing is None, threading.get_ident()]

    script = """local kiln, f = require "kiln", ...
        return kiln.task(function() return f(1, nil, { b = 2 }) end):wait()"""
    assert kiln.run(script, add) == [3, True, threading.get_ident()]
    assert kiln.run("return ...", add) is add
    assert kiln.run("return (...)(function(x) return x + 1 end)", lambda f: f(1)) == 2
    assert kiln.run("return (...)()(5)", lambda: lambda x: 2 * x) == 10
    assert kiln.run("return (...)().shape", lambda: np.zeros((2, 3))) == [2, 3]


def test_threads_serve_their_own_calls() -> None:
    script = "local f, seen = ..., {}; for i = 1, 50 do seen[f()] = true end; return seen"
    wrong = []

    def work() -> None:
        name = threading.current_thread().name
        if kiln.run(script, lambda: threading.current_thread().name) != {name: True}:
            wrong.append(name)

    kiln.default_engine()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize("raised", [KeyError("k"), KeyboardInterrupt(), kiln.Error("limit", "m")])
def test_an_exception_comes_out_as_itself(raised: BaseException) -> None:
    def fail() -> None:
        raise raised

    for script in ("(...)()", "error('in a step: ' .. select(2, pcall(...)))"):
        with pytest.raises(type(raised)) as caught:
            kiln.run(script, fail)
        assert caught.value is raised


def test_lua_can_catch_an_exception() -> None:
    script = "local _, e = pcall(...); return { e.kind, e.message }"
    assert kiln.run(script, lambda: 1 // 0)[0] == "python"
    assert "cannot pass" in kiln.run(script, object().__reduce__)[1]
    with pytest.raises(kiln.UsageError, match="unable to wait"):
        kiln.run("local f = ...; return (('a'):gsub('a', f))", str.upper)


def test_a_task_that_outlives_its_call_is_served_even_after_a_fork() -> None:
    seen: list[str] = []
    start = kiln.run(
        "local f = ...; return function(x) require('kiln').task(f, x) end", seen.append
    )
    start("parent")
    assert eventually(lambda: seen == ["parent"])
    child = os.fork()
    if not child:
        start("child")
        os._exit(0 if eventually(lambda: "child" in seen) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_reply_reaches_a_task_whose_call_has_ended_meanwhile() -> None:
    script = """local kiln, f = require "kiln", ...
        gate = require("kiln.async.futures").new()
        task = kiln.task(f)
        gate:try()"""
    kiln.run(script, lambda: kiln.run("gate:cancel()") or 7)
    assert kiln.run("return task:wait(60)") == 7


def test_the_function_of_a_cancelled_task_is_not_called() -> None:
    seen: list[int] = []
    kiln.run("local f = ...; require('kiln').task(f, 1):cancel(); f(2)", seen.append)
    assert seen == [2]


def test_functions_and_engines_are_let_go() -> None:
    before = set(threading.enumerate())
    engine = kiln.Engine()

    def function() -> None: ...

    held = weakref.ref(function)
    engine.run("(...)()", function)
    del function
    assert eventually(lambda: engine.run("collectgarbage()") or not held())
    handle = weakref.ref(engine._bridge.engine)
    engine = kiln.Engine()
    assert eventually(lambda: gc.collect() < 0 or not handle())
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_an_engine_is_let_go_after_an_interrupt_that_follows_an_exception() -> None:
    def fail(is_interrupt: bool) -> None:
        raise KeyboardInterrupt if is_interrupt else ValueError

    engine = kiln.Engine()
    with pytest.raises(KeyboardInterrupt):
        engine.run("local fail = ...; pcall(fail, false); fail(true)", fail)
    handle = weakref.ref(engine._bridge.engine)
    del engine
    assert eventually(lambda: gc.collect() < 0 or not handle())


PROGRAM = """
import functools, numpy as np, helper
LIMIT, TABLE, UNUSED = 1, np.arange(3), 0
class Shape:
    def area(self): return 2
@functools.cache
def inner(x): return x + 3 if x in {"a", "b", "c"} else inner(x)
def make(captured):
    def f(x, scale=5, *, shift=6.0):
        import late
        return [inner(y) + LIMIT + TABLE + captured + helper.used() for y in Shape().area()]
    return f
f = make({"k": 7})
"""
EDITS = [("1,", "1.0,"), ("arange(3)", "arange(4)"), ("return 2", "return 0"), ("+ 3", "- 3"),
         ('"c"', '"d"'), ("=5", "=0"), ("6.0", "-6.0"), (": 7", ": 8"), ("scale", "s")]  # fmt: skip


def test_a_digest_sees_edits_and_nothing_else(monkeypatch: pytest.MonkeyPatch) -> None:
    def digest_of(program: str, helper: str = "def used(): return 1", late: str = "") -> Any:
        Path("helper.py").write_text(helper)
        Path("late.py").write_text(late)
        sys.modules.pop("helper", None)
        sys.modules.pop("late", None)
        scope: dict[str, Any] = {"__name__": "__main__"}
        exec(program, scope)  # noqa: S102
        assert kiln.run(DIGEST, scope["f"]) == digest(scope["f"])
        return digest(scope["f"])

    monkeypatch.syspath_prepend(Path.cwd())
    first = digest_of(PROGRAM)
    Path("main.py").write_text(f"{PROGRAM}import kiln._digests as d; print(d.digest(f))")
    assert output(sys.executable, "-B", "main.py").strip() == first
    assert digest_of("\n\n" + PROGRAM.replace("3), 0", "3), 1")) == first
    assert digest_of(PROGRAM, "def used(): return 1\ndef other(): pass") == first
    edited = [digest_of(PROGRAM.replace(old, new)) for old, new in EDITS]
    edited += [digest_of(PROGRAM, "def used(): return 22"), digest_of(PROGRAM, late="x = 1")]
    assert len({first, *edited}) == len(edited) + 1


@pytest.mark.parametrize(
    "program",
    [
        "def used(): pass\nused.scale = @",
        "used = functools.update_wrapper(functools.partial(max, @), lambda: 0)",
        "class C: pass\nused = functools.update_wrapper(C(), max); used.scale = @",
        "used = functools.singledispatch(max); used.register(int, lambda x: @)",
        "class Meta(type): scale = @\nclass used(metaclass=Meta): pass",
        "class Own(property): pass\nused = Own(lambda self: @)",
        "used = numpy.frompyfunc(lambda x: @, 1, 1)",
        "used = numpy.zeros(4)[::@][:2]",
        "used = re.compile('@')",
        "used = struct.Struct('@i')",
        "used = types.MappingProxyType({'scale': @})",
        "used = {'scale': @}.values()",
        "used = memoryview(b'@')",
        "used = compile('@', '', 'eval')",
        "used = contextvars.ContextVar('scale'); used.set(@)",
    ],
)
def test_a_digest_sees_the_state_of_what_a_function_uses(program: str) -> None:
    def digest_of(number: str) -> str:
        scope: dict[str, Any] = {"__name__": "__main__"}
        imports = "import contextvars, functools, numpy, re, struct, types"
        exec(f"{imports}\n{program.replace('@', number)}\nf = lambda: used", scope)  # noqa: S102
        return digest(scope["f"])

    assert digest_of("1") == digest_of("1") != digest_of("2")


def test_a_digest_follows_imports_to_the_code_that_is_loaded() -> None:
    Path("mine").mkdir()
    Path("mine/first.py").write_text("def f():\n  from . import second\n  return second.g()")
    Path("mine/second.py").write_text("from .third import N\ndef g(): return N")
    script = """import kiln, mine.first, sys
if sys.argv[1:]:
    import mine.third
    open("mine/third.py", "w").write("N = 333")
print(kiln.memo(mine.first.f)())"""
    for number in ("1", "22"):
        Path("mine/third.py").write_text(f"N = {number}")
        assert output(sys.executable, "-B", "-c", script).strip() == number
    assert output(sys.executable, "-B", "-c", script, "edit").strip() == "22"
    assert output(sys.executable, "-B", "-c", script).strip() == "333"


def test_a_function_that_is_a_key_may_use_what_cannot_be_pickled() -> None:
    lock = threading.Lock()
    assert digest(lambda: lock.locked(), is_strict=True)
    with pytest.raises(TypeError, match="cannot tell one lock"):
        digest([lambda: 0, lock], is_strict=True)


def test_lua_digests_see_through_to_python() -> None:
    script = "local f = ...; return require('kiln.pickle').digest { f }"
    one, same, other = (kiln.run(script, f) for f in (lambda: 1, lambda: 1, lambda: 2))
    assert one == same != other
    sources = [f"int f(void) {{ return {n}; }}" for n in (1, 1, 2)]
    built = [kiln.load("c", source=text, functions={"f": "int (void)"}) for text in sources]
    for used in (built, [library.f for library in built]):
        one, same, other = (digest(lambda value=value: value) for value in used)
        assert one == same != other


def test_a_method_of_a_lua_object_counts_as_that_object() -> None:
    script = "return setmetatable({ n = ... }, { __index = { get = function(x) return x.n end } })"
    one, same, other = (digest(kiln.run(script, n).get) for n in (1, 1, 2))
    assert one == same != other


def test_an_object_that_was_made_a_constant_of_some_code_counts_as_it_is_now() -> None:
    def function() -> object:
        return "placeholder"

    state = [1]
    function.__code__ = function.__code__.replace(co_consts=(None, state))
    before = digest(function)
    state.append(2)
    assert digest(function) != before
