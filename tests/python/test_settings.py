"""kiln.settings, kiln.on and the methods of artifacts."""

# mypy: allow-untyped-decorators
import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from shared import ADD, eventually, gated

import kiln


def note(text: str | bytes = "text", **options: object) -> dict[str, Any]:
    """A `command` request that runs nothing."""
    return {"files": {"out": text}, "steps": [], "outputs": ["out"], **options}


def test_settings_last_for_their_block_and_nest() -> None:
    plain = kiln.build("command", **note())
    with kiln.settings(salt="outer", timeout=7):
        salted = kiln.build("command", **note())
        with pytest.raises(KeyError), kiln.settings(salt="inner", c={"distcc": 3}):
            found = [kiln.setting(name) for name in ("salt", "timeout", "c.distcc")]
            raise KeyError
        assert kiln.submit("command", **note()).result().key == salted.key != plain.key
        assert kiln.Engine().setting("salt") == ""
    assert found == ["inner", 7, 3]
    assert kiln.build("command", **note()).key == plain.key


def test_settings_reach_loads_kernels_and_scripts() -> None:
    kernel = kiln.jit("c", "nothing", [], source="")
    with kiln.settings(compile="never"):
        assert kiln.run("return require('kiln').config.compile") == "never"
        for attempt in (lambda: kiln.load("c", **ADD), kernel[1]):
            with pytest.raises(kiln.Error, match="the setting compile is never"):
                attempt()
    kernel[1]()


def test_a_request_keeps_its_settings_and_can_be_cancelled() -> None:
    with kiln.settings(timeout=0.2):
        late = kiln.submit("command", **gated("late"))
    with kiln.settings(salt="x"):
        first = kiln.submit("command", **gated())
        second = kiln.submit("command", **note(files={"out": first}))
    error = late.exception()
    assert isinstance(error, kiln.Error) and error.kind == "timeout"
    assert eventually(Path("gate.pid").exists)
    process = Path("/proc", Path("gate.pid").read_text().strip())
    assert first.cancel() and second.exception()
    assert eventually(lambda: not process.exists())


def test_each_thread_has_its_own_settings() -> None:
    barrier = threading.Barrier(3)

    def key_with(salt: str) -> str:
        with kiln.settings(salt=salt):
            barrier.wait()
            key = kiln.build("command", **note()).key
            barrier.wait()
        return key

    with ThreadPoolExecutor(3) as pool:
        a, b, again = pool.map(key_with, "aba")
    assert a == again != b


def test_each_asyncio_task_has_its_own_settings() -> None:
    async def salt_now() -> object:
        await asyncio.sleep(0)
        return kiln.setting("salt")

    async def salts_with(salt: str) -> list[object]:
        with kiln.settings(salt=salt):
            started = asyncio.create_task(salt_now())
            here = await salt_now()
        return [here, await started, await salt_now()]

    async def main() -> object:
        return await asyncio.gather(salts_with("a"), salts_with("b"))

    assert asyncio.run(main()) == [["a", "a", ""], ["b", "b", ""]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"jbos": 1}, "did you mean 'jobs'"),
        ({"jobs": "x"}, "jobs must be"),
        ({"jobs": None}, "None"),
    ],
)
def test_a_wrong_setting_is_an_error(given: dict[str, object], message: str) -> None:
    with pytest.raises(kiln.UsageError, match=message), kiln.settings(**given):
        pass


def test_none_undoes_a_change(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("KILN_SALT", "inherited")
    kiln.configure(salt="mine", c={"distcc": 3})
    with pytest.raises(kiln.UsageError, match="jbos"):
        kiln.configure(salt=None, jbos=None)
    assert kiln.setting("salt") == "mine"
    kiln.configure(salt=None, c={"distcc": None})
    assert kiln.setting("salt") == "inherited" and not kiln.setting("c.distcc")


def test_listeners_hear_of_a_call_before_it_returns() -> None:
    heard: list[Any] = []
    with kiln.on("miss", heard.append), kiln.on("compile", heard.append):
        stop = kiln.on("hit", heard.append)
        for i in range(10):
            artifact = kiln.submit("command", **note(str(i))).result()
            miss, compiled = heard[2 * i :]
            assert (miss.key, miss.backend, miss.name) == (artifact.key, "command", None)
            assert compiled.read() == b"%d" % i
    kiln.build("command", **note("new"))
    kiln.build("command", **note("new"))
    stop()
    stop()
    kiln.build("command", **note("new"))
    assert [each.outcome for each in heard[20:]] == ["cached"]


def test_a_miss_is_heard_during_its_build() -> None:
    kiln.on("miss", lambda _: Path("gate").touch())
    assert kiln.build("command", **gated(), timeout=60).outcome == "compiled"


def test_a_listener_may_call_kiln_or_fail(caplog: pytest.LogCaptureFixture) -> None:
    failures: list[Any] = []
    kiln.on("failure", lambda _: kiln.stats()["no such counter"])
    kiln.on("failure", failures.append)
    with pytest.raises(kiln.CompileError):
        kiln.build("c", name="broken", source="int x = ;")
    assert [(each.name, type(each.error)) for each in failures] == [("broken", kiln.CompileError)]
    assert "a failure listener failed" in caplog.text and "no such counter" in caplog.text
    with pytest.raises(kiln.UsageError, match="did you mean 'compile'"):
        kiln.on("compiled", print)


def test_an_artifacts_outputs_can_be_read_staged_and_found() -> None:
    content = bytes(range(256)) + "é".encode()
    pair = kiln.build("command", files={"a": "text", "b": content}, steps=[], outputs=["a", "b"])
    assert (pair.read(), pair.read("b")) == (b"text", content)
    assert kiln.build("command", **note(files={"out": pair.file("b")})).read() == content
    found = kiln.find(pair.key)
    assert found and found.digest == pair.digest and kiln.find("0" * 32) is None
    with pytest.raises(kiln.UsageError, match="no output 'c'"):
        pair.read("c")
