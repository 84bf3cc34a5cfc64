"""Autotuning from Python, on real C kernels."""

# mypy: allow-untyped-decorators
import copy
import csv
import gc
import json
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from shared import eventually, python

import kiln

Named = dict[str, Any]

SOURCE = """
#if HOW == 1
#error no such thing
#endif
if (HOW == 2) *(volatile int *)0 = 0;
for (long i = program_id(0) * BLOCK; i < n && i < (program_id(0) + 1) * BLOCK; i++)
  y[i] = (HOW == 3 ? 3 : 2) * x[i];
if (NAP) usleep(NAP * 1000);"""


def constant(name: str, default: object = 0) -> Named:
    return {"name": name, "constant": True, "default": default}


def doubler() -> kiln.JitKernel:
    """y = 2x, after a nap of NAP milliseconds. HOW makes it fail in one of three ways."""
    parameters: list[Any] = ["x", "y", "n", constant("BLOCK", 16), constant("HOW"), constant("NAP")]
    return kiln.jit("c", "double", parameters, source=SOURCE, header="#include <unistd.h>")


def blocks(a: Named) -> int:
    return int(-(-a["n"] // a["BLOCK"]))


def double(a: Named) -> None:
    a["y"][:] = 2 * a["x"]


def spec(space: Named | None = None, family: Named | None = None, **fields: object) -> Named:
    return {
        "name": "doubling",
        "arguments": {
            "n": 64,
            "x": {"type": "fp32", "shape": "n"},
            "y": {"type": np.float32, "shape": "n", "output": True},
        },
        "reference": double,
        "candidates": [{"kernel": doubler(), "grid": blocks, "space": space, **(family or {})}],
    } | fields


def statuses(rows: list[Named]) -> dict[str, str]:
    return {row["name"]: row["status"] for row in rows}


def arrays(size: int = 40) -> tuple[Any, Any]:
    return np.arange(size, dtype=np.float32), np.zeros(size, np.float32)


def edited(text: str, **values: object) -> Any:
    """A function as it would be after an edit of the program, under the same name and line."""
    return eval(text, {"np": np, **values})


def test_the_fastest_right_candidate_wins_and_the_result_has_reports() -> None:
    result = kiln.tune(**spec({"HOW": range(4), "NAP": [20, 0]}, except_="HOW=[123] NAP=20"))
    assert statuses(result.rows) == {
        "double HOW=0 NAP=0": "timed",
        "double HOW=0 NAP=20": "dropped",
        "double HOW=1 NAP=0": "unbuilt",
        "double HOW=2 NAP=0": "crashed",
        "double HOW=3 NAP=0": "wrong",
    }
    assert result.winner["parameters"] == {"HOW": 0, "NAP": 0}
    assert (result.outcome, result.winner["reason"]) == ("tuned", None)
    assert len({frozenset(row) for row in result.rows}) == 1
    assert len(list(csv.DictReader(result.csv().splitlines()))) == 5
    assert json.loads(result.json())["winner"] == result.winner["name"]
    assert "SIGSEGV" in str(result)
    assert "SIGSEGV" not in result.ranking(1)
    table = result._repr_html_()
    assert table.count("<tr>") == 6
    assert "<style" not in table
    result.save(Path("report.html"))
    assert Path("report.html").read_text() == result.html()


def test_a_result_is_called_by_keywords_and_checks_every_call() -> None:
    result = kiln.tune(**spec({"BLOCK": [8]}))
    for size in (40, 40, 100):
        x, y = arrays(size)
        result(x=x, y=y)
        assert (y == 2 * x).all()
    mistakes: list[tuple[Named, str]] = [
        ({"x": x.astype(np.float64), "y": y}, "holds fp64"),
        ({"x": x[:50], "y": y}, "where n is"),
        ({"x": x, "y": y, "n": 200}, "where n is 200"),
        ({"x": x[::-1], "y": y}, "stride"),
        ({"x": x}, "'y' is missing"),
    ]
    for named, message in mistakes:
        with pytest.raises(kiln.UsageError, match=message):
            result(**named)
    with pytest.raises(TypeError, match="chooses 'BLOCK' itself"):
        result(x=x, y=y, BLOCK=4)
    with pytest.raises(TypeError, match="no argument 'z'"):
        result(x=x, y=y, z=1)
    with pytest.raises(TypeError, match="an array for 'x', not with None"):
        result(x=None, y=y)
    with pytest.raises(TypeError, match="by name"):
        result(x, y)


def test_a_result_insists_on_the_strides_that_it_was_tuned_with() -> None:
    kernel = kiln.jit("c", "second", ["x", "y"], source="*y = x[2];")
    x, y = np.arange(6.0), np.zeros(1)
    result = kiln.tune(
        name="second",
        arguments={"x": x[:4:2], "y": y},
        reference=lambda a: np.copyto(a["y"], a["x"][1]),
        candidates=[{"kernel": kernel, "grid": 1}],
    )
    result(x=x[1:5:2], y=y)
    assert y[0] == 3
    from_lua = kiln.run("local result = ...; return function(named) result(named) end", result)
    for call in (result, from_lua):
        for other in (x[:2], x[::3]):
            with pytest.raises(kiln.UsageError, match=r"has the strides \[.\], not \[2\]"):
                call(x=other, y=y)


def test_the_reference_runs_here_on_copies_of_the_callers_arrays() -> None:
    x, y = np.arange(12.0).reshape(3, 4)[::-1, ::2], np.zeros(6)
    x.flags.writeable = False
    kernel = kiln.jit(
        "c",
        "k",
        ["x", "y", "by"],
        source="for (int i = 0; i < 6; i++) y[i] = x[i / 2 * -4 + i % 2 * 2] / by * (1 / by);",
    )
    seen = []

    def reference(a: Named) -> None:
        seen.append((os.getpid(), a))
        a["y"] += a["x"].ravel() / a["by"] ** 2

    arguments = {"x": x, "y": y, "by": 2.0, "unused": None}
    candidates = [{"kernel": kernel, "grid": lambda a: len(a["x"]) // 3}]
    result = kiln.tune(name="k", arguments=arguments, reference=reference, candidates=candidates)
    [(pid, given)] = seen
    assert (pid, given["unused"], type(given["by"])) == (os.getpid(), None, float)
    assert (given["x"] == x).all()
    assert (given["x"].strides, given["x"].flags.writeable) == (x.strides, False)
    assert not y.any()
    result(**arguments)
    assert (y == given["y"]).all()


def test_mistakes_of_a_reference_are_reported() -> None:
    def fails(a: Named) -> None:
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        kiln.tune(**spec(reference=fails))
    with pytest.raises(kiln.UsageError, match="write it in place"):
        kiln.tune(**spec(reference=lambda a: a.update(y=2 * a["x"])))
    with pytest.raises(kiln.UsageError, match="leaves the output 'y' all NaN"):
        kiln.tune(**spec(reference=lambda a: 2 * a["x"]))
    with pytest.raises(kiln.Error, match="every candidate lost") as caught:
        kiln.tune(**spec({"HOW": [3]}))
    assert statuses(caught.value.rows) == {"double HOW=3": "wrong"}


def test_an_edit_to_any_function_is_seen() -> None:
    texts = {
        "reference": "lambda a: np.multiply(a['x'], FACTOR, out=a['y'])",
        "fill": "lambda i: i",
        "where": "lambda p: p['HOW'] != 1",
        "grid": "lambda a: 4",
        "strategy": "lambda search: search.measure(search.candidates)",
    }

    def run(factor: int = 2, **edits: str) -> kiln.Tuning:
        made = {role: edited(text, FACTOR=factor) for role, text in (texts | edits).items()}
        fill = made.pop("fill")
        fields = spec({"HOW": [0, 3]}, {role: made.pop(role) for role in ("where", "grid")}, **made)
        fields["arguments"]["x"]["fill"] = fill
        return kiln.tune(**fields)

    assert (run().trials, run().outcome) == (2, "recalled")
    assert run(factor=3).winner["name"] == "double HOW=3"
    assert run().winner["name"] == "double HOW=0"
    assert run(fill="lambda i, random: i + random()").trials == 2
    assert run().outcome == "tuned"
    assert len(run(where="lambda p, a: p['HOW'] < a['x'].size / 64").rows) == 1
    assert run().outcome == "tuned"
    assert len(run(strategy="lambda search: search.measure(search.candidates[:1])").rows) == 1
    assert run().outcome == "tuned"
    with pytest.raises(kiln.Error, match="every candidate lost"):
        run(grid="lambda a: 3")


def test_another_process_recalls_the_winner() -> None:
    script = f"""import sys; sys.path.append({str(Path(__file__).parent)!r})
import kiln, test_tuning as t
print(kiln.tune(**t.spec({{"BLOCK": [8, 16]}})).outcome)"""
    assert kiln.tune(**spec({"BLOCK": [8, 16]})).outcome == "tuned"
    assert python(script) == "recalled\n"


def test_a_fill_gets_every_index_and_must_give_what_the_type_holds() -> None:
    def run(fill: Callable[..., object]) -> Any:
        seen = []

        def reference(a: Named) -> None:
            seen.append(a["counts"])
            double(a)

        fields = spec(reference=reference)
        fields["arguments"]["counts"] = {"type": "i32", "shape": (200, 100), "fill": fill}
        kiln.tune(**fields)
        return seen[0]

    assert (run(lambda i: np.int64(i)).ravel() == np.arange(20000)).all()
    with pytest.raises(kiln.UsageError, match="0.5, which i32 cannot hold"):
        run(lambda i: i / 2)
    with pytest.raises(kiln.UsageError, match="must return a number, not None"):
        run(lambda i: None)


def test_a_strategy_gets_dictionaries_and_ends_with_its_budget() -> None:
    log: list[object] = []

    def strategy(search: Any) -> None:
        first = search["candidates"][0]
        log.extend([first["parameters"], first["point"], first["entrant"]["axes"][0]["name"]])
        log.append([each["name"] for each in search.neighbours(first, "HOW")])
        log.append(search["measure"](search.next(2))[1])
        log.append(search)
        try:
            search.measure(search.sample(4))
        except Exception:  # noqa: BLE001
            log.append("caught")
        log.append("went on")

    space = {"BLOCK": [8, 16], "HOW": [0, 3]}
    result = kiln.tune(**spec(space, strategy=strategy, budget={"trials": 3}))
    search: Any = log.pop()
    assert log == [{"BLOCK": 8, "HOW": 0}, (0, 0), "BLOCK", ["double BLOCK=8 HOW=3"], float("inf")]
    assert len(result.rows) == 3
    with pytest.raises(kiln.UsageError, match="search is over"):
        search.measure(search.candidates)
    with pytest.raises(kiln.UsageError, match="not one of this search's candidates"):
        kiln.tune(**spec(strategy=lambda search: search.measure(["double"])))
    with pytest.raises(KeyError, match="nothing"):
        kiln.tune(
            **spec(strategy=lambda s: s.measure(s.candidates), reference=lambda a: a["nothing"])
        )


@pytest.mark.parametrize("strategy", ["random", "descent"])
def test_a_million_points_are_searched_under_a_budget(strategy: str) -> None:
    def where(p: Named) -> bool:
        with open("tested", "a") as file:
            file.write(".")
        return bool((p["A"] + p["BLOCK"]) % 3 == 0)

    parameters: list[Any] = ["x", "y", "n", *map(constant, ["A", "B", "BLOCK", "HOW", "NAP"])]
    kernel = kiln.jit("c", "k", parameters, source=SOURCE, header="#include <unistd.h>")
    space = {"A": range(100), "B": np.arange(100), "BLOCK": range(1, 101)}
    family = {"kernel": kernel, "where": where}
    fields = spec(space, family, strategy=strategy, budget={"trials": 4})
    result = kiln.tune(**fields)
    assert len(result.rows) == 4
    assert all(where(row["parameters"]) for row in result.rows)
    assert Path("tested").stat().st_size < 10000
    again = kiln.tune(**fields)
    assert (again.outcome, statuses(again.rows)) == ("recalled", statuses(result.rows))
    family["where"] = lambda p: p["A"] == 7
    narrowed = kiln.tune(**spec(space, family, strategy=strategy, budget={"trials": 1}))
    assert narrowed.winner["parameters"]["A"] == 7
    with pytest.raises(kiln.Error, match="give it a `budget`"):
        kiln.tune(**spec(space, {"kernel": kernel}))


def test_a_float_in_a_space_stays_a_float() -> None:
    kernel = kiln.jit("c", "k", ["y", constant("BY")], source="y[0] = 1 / BY;")
    result = kiln.tune(
        name="k",
        arguments={"y": np.zeros(1)},
        reference=lambda a: a["y"].fill(0.5),
        candidates=[{"kernel": kernel, "grid": 1, "space": {"BY": [2, 2.0]}}],
    )
    assert statuses(result.rows) == {"k BY=2": "wrong", "k BY=2.0": "timed"}
    y = np.zeros(1)
    result(y=y)
    assert (y[0], kiln.winners.list()[0]["winner"]) == (0.5, "k BY=2.0")
    tuned = kernel.tune(space={"BY": [4.0]})
    tuned[1](y)
    assert y[0] == 0.25


def test_a_request_with_a_lua_call_can_win() -> None:
    source = "void f(float *x, float *y, int n) { while (n--) y[n] = 4 * x[n] * (1 / BY); }"
    request = {"source": source, "functions": {"f": "void (float *, float *, int)"}}
    call = kiln.run("return function(lib, a) lib.f(a.x:pointer(), a.y:pointer(), a.n) return 7 end")
    family = {"backend": "c", "call": call, "space": {"BY": [2.0]}}
    made = {"name": "made", "request": lambda p: request | {"defines": {"BY": p["BY"]}}}
    result = kiln.tune(**spec(candidates=[family | {"request": request}, None, family | made]))
    assert [row["reason"] for row in result.rows] == [None, None]
    x, y = arrays()
    assert result(x=x, y=y) == 7
    assert (y == 2 * x).all()


def test_a_template_can_win() -> None:
    template = kiln.template(
        name="twice",
        source="""$(signature("x[n]", "y[n]")) $(tile("i", 1))
          $(store("y", { "i" }, BY .. " * " .. load("x", { "i" }))) $(done())""",
        grid=lambda a: a["n"],
    )
    family = {"template": template, "backend": "c", "space": {"BY": [3, 2]}}
    result = kiln.tune(**spec(candidates=[family]))
    x, y = arrays()
    result(x=x, y=y)
    assert (y == 2 * x).all()


def test_a_tuned_kernel_is_launched_as_any_other(monkeypatch: pytest.MonkeyPatch) -> None:
    space = {"BLOCK": [8, 16, 32], "HOW": [0, 3]}
    tuned = doubler().tune(space=space, key=["n"], reference=double, where=is_small)
    for size in (40, 100):
        x, y = arrays(size)
        tuned[blocks](x, y, n=size)
        assert (y == 2 * x).all()
    assert [len(result.rows) for result in tuned.results()] == [2, 4]
    with pytest.raises(kiln.UsageError, match="chooses 'BLOCK' itself"):
        tuned[blocks](x, y, 100, BLOCK=8)
    y[:] = 0
    twin = pickle.loads(pickle.dumps(copy.deepcopy(tuned)))
    twin[blocks](x, y, 100)
    assert twin.results()[0].outcome == "recalled"
    assert (y == 2 * x).all()

    y[:] = 0
    tuned.results()[1](x=x, y=y, n=100, NAP=0)
    assert (y == 2 * x).all()
    y[:] = 0
    monkeypatch.setattr(type(tuned), "_launch", None)
    tuned[blocks](x, y, n=100)
    assert (y == 2 * x).all()
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def is_small(parameters: Named, arguments: Named) -> bool:
    return bool(parameters["BLOCK"] * 5 <= len(arguments["x"]))


def test_a_value_of_the_wrong_kind_is_rejected_at_once() -> None:
    with pytest.raises(TypeError, match=r"like reference\(arguments\), not one of \(x, y, n\)"):
        kiln.tune(**spec(reference=lambda x, y, n: None))
    with pytest.raises(TypeError, match="comes from kiln.jit"):
        kiln.tune(**spec(family={"kernel": "double"}))
    with pytest.raises(TypeError, match="a list of names"):
        doubler().tune(space={"BLOCK": [8]}, key="n")
    with pytest.raises(kiln.UsageError, match="'x' from its call"):
        doubler().tune(space={"BLOCK": [8]}, arguments={"x": np.zeros(3)})
    with pytest.raises(TypeError, match="cannot be warmed"):
        doubler().tune(space={"BLOCK": [8]}).warm("*fp32", "*fp32", 3)


def test_threads_that_tune_for_one_key_share_one_choice() -> None:
    both_tuning = threading.Barrier(2)
    blocks_of = {"first": 8, "second": 32}

    def where(parameters: Named) -> bool:
        if parameters["BLOCK"] == 8:
            both_tuning.wait(60)
        return bool(parameters["BLOCK"] == blocks_of[threading.current_thread().name])

    tuned = doubler().tune(space={"BLOCK": [8, 32]}, where=where, verify=False)
    threads = [
        threading.Thread(target=tuned[blocks], args=(*arrays(), 40), name=name)
        for name in blocks_of
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    x, y = arrays()
    tuned[blocks](x, y, 40)
    assert (y == 2 * x).all()
    assert len(tuned.results()) == 1


def test_a_tuned_kernel_changes_the_callers_data_once() -> None:
    source = (
        "for (long i = 0; i < B; i++) if (program_id(0) * B + i < n) x[program_id(0) * B + i]++;"
    )
    tuned = kiln.jit("c", "inc", ["x", "n", constant("B")], source=source).tune(
        space={"B": [64, 256]}
    )
    x = np.zeros(1000, "f4")
    tuned[16](x, 1000)
    assert (x == 1).all()


def test_winners_are_listed_pinned_exported_and_forgotten(tmp_path: Path) -> None:
    fields = spec({"HOW": [0, 3]})
    kiln.tune(**fields)
    [listed] = kiln.winners.list()
    assert (listed["winner"], listed["parameters"], listed["pinned"]) == (
        "double HOW=0",
        {"HOW": 0},
        False,
    )
    exported = kiln.winners.export("doubling")
    assert kiln.winners.pin("doubling", "double HOW=3") == 1
    assert kiln.tune(**fields).winner["name"] == "double HOW=3"
    assert kiln.winners.unpin(listed["key"]) == kiln.winners.forget("doubling") == 1
    assert kiln.winners.list() == []
    with kiln.settings(tune="never"):
        with pytest.raises(kiln.Error, match="no stored winner"):
            kiln.tune(**fields)
        assert kiln.winners.import_(exported) == 1
        assert kiln.tune(**fields).outcome == "recalled"
    assert kiln.Engine(cache_dir=tmp_path / "other").winners.list() == []
    kiln.winners.clear()
    assert kiln.tune(**fields).trials == 2
    with pytest.raises(TypeError, match="must be a str"):
        kiln.winners.list(3)  # type: ignore[arg-type]


@pytest.mark.parametrize("strategy", [None, lambda search: search.measure(search.candidates)])
def test_ctrl_c_ends_the_trial_and_leaves_nothing(strategy: object) -> None:
    source = f"""FILE *f = fopen("{Path.cwd()}/new", "w"); fprintf(f, "%d", getpid()); fclose(f);
      rename("{Path.cwd()}/new", "{Path.cwd()}/pid"); pause();"""
    header = "#include <stdio.h>\n#include <unistd.h>"
    stuck = kiln.jit("c", "stuck", ["x", "y", "n"], source=source, header=header)

    def interrupt() -> None:
        if eventually(Path("pid").exists):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def raises(a: Named) -> None:
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        kiln.tune(**spec(family={"kernel": stuck, "grid": 1}, strategy=strategy))
    assert eventually(lambda: not Path("/proc", Path("pid").read_text()).exists())
    with pytest.raises(KeyboardInterrupt):
        kiln.tune(**spec(reference=raises, strategy=strategy))
    assert kiln.winners.list() == []
    assert not [name for _, folders, _ in os.walk("cache") for name in folders if "tune-" in name]
    assert kiln.tune(**spec(strategy=strategy)).outcome == "tuned"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stratgy": "random"}, "did you mean 'strategy'"),
        ({"candidates": {"kernel": 1}}, "a list of dictionaries"),
        ({"candidates": [double]}, "a process that has no Python"),
        ({"candidates": [{"call": double}]}, "a process that has no Python"),
        ({"candidates": [3]}, "a candidate is"),
        ({"space": {"BLOCK": 4}}, "a list of values for BLOCK, not 4"),
        ({"space": {"BLOCK": [4, None]}}, "not None"),
        ({"family": {"where": lambda p: False}}, "leaves no candidate"),
        ({"arguments": {"x": [1, 2]}}, "not list"),
        ({"arguments": [1]}, "must be a dictionary"),
        ({"budget": 3}, "budget"),
        ({"arguments": {"x": {"shape": 3}}}, "needs a type"),
    ],
)
def test_a_mistake_in_a_spec_is_named_in_pythons_terms(fields: Named, message: str) -> None:
    with pytest.raises(kiln.UsageError, match=message) as caught:
        kiln.tune(**spec(**fields))
    assert not {"table", "nil", "cdata"} & set(str(caught.value).replace(",", " ").split())
