"""Runs the Python functions that have been passed to Lua, when Lua calls them.

lua/kiln/front/python/callables.lua describes the requests and their mailboxes. A thread that waits
for a call serves that call's requests. A request that no thread is waiting for, such as one from a
task that has outlived its call, gets a new thread.
"""

import collections
import ctypes
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ._errors import Error
from ._jobs import Job
from ._values import Data, Message

if TYPE_CHECKING:
    from ._bridge import Bridge

_EXCEPTIONS_KEPT = 16


class Callables:
    """The functions that one engine's Lua holds.

    The methods are given the bridge, since a cycle would keep a dropped engine from closing at once.
    """

    def __init__(self, bridge: "Bridge", flag_address: int) -> None:
        self._has_dropped = ctypes.c_bool.from_address(flag_address)
        self._functions: dict[int, Callable[..., object]] = {}
        # These are the views of the arrays that each function has returned in the background.
        self._views: dict[int, list[object]] = {}
        self._raised: collections.deque[Exception] = collections.deque(maxlen=_EXCEPTIONS_KEPT)
        self._listener = _Listener(bridge)

    def __getitem__(self, number: int) -> Callable[..., object]:
        return self._functions[number]

    def adopt(self, bridge: "Bridge", message: Message) -> None:
        """Keeps the functions of a message that is about to be sent, until Lua drops them."""
        if self._has_dropped:
            numbers: Any = bridge.finish("take_dropped", Message()).result()
            for number in numbers:
                self._functions.pop(number, None)
                self._views.pop(number, None)
        if message.callables:
            self._functions.update(message.callables)
        if self._functions:
            self._listener.ensure_running()

    def serve(self, bridge: "Bridge", call: Job) -> None:
        """Runs the functions that a call needs, until the call has ended."""
        reply = Data(call)
        request = None
        kept = call.kept = list(call.kept)
        raised = call.raised = list[Exception]()
        while request or not call.is_done():  # The task that made the request may outlive the call.
            if not (request or self._functions or call.may_rejoin):
                call.wait(unless=lambda: bool(self._functions))
                continue
            exchange = bridge.finish("exchange", reply, call.kept, serves=False)
            reply = Data(call)
            request = bridge.reply_of(exchange)
            if request:
                self._answer(request, reply, raised)
                self.adopt(bridge, reply)
                kept.extend(reply.views)

    def cause_of(self, error: Error, job: Job) -> Exception | None:
        """Returns the exception of a function that made a job fail with `error`, if one did.

        The exception is known by its text, which survives when Lua puts it in a longer message.
        """
        earlier = self._raised if error.kind == "python" else ()
        return _find_cause(error, [*earlier, *job.raised])

    def _answer(self, request: dict[str, Any], reply: Message, raised: Any) -> None:
        """Carries out a request, and adds the outcome to `reply`, and any exception to `raised`."""
        if request["action"] == "rejoin":
            reply.add(request["id"], True, None)
            return
        try:
            function = self._functions[request["callable"]]
            if request["action"] == "digest":
                from ._digests import digest

                reply.add(request["id"], True, digest(function))
            else:
                given = request["arguments"]
                by_position = dict(enumerate(given, 1)) if isinstance(given, list) else given
                arguments = map(by_position.get, range(1, request["count"] + 1))
                reply.add(request["id"], True, function(*arguments))
        except Exception as exception:  # noqa: BLE001 (it is raised again if Lua does not catch it)
            raised.append(exception)
            reply.add(request["id"], False, _text_of(exception))

    def answer_in_background(self, bridge: "Bridge", fetch: Job) -> None:
        """Carries out the request that is the result of `fetch`."""
        request = bridge.reply_of(fetch)
        reply: Message = Data()
        try:
            self._answer(request, reply, self._raised)
        except BaseException as exception:  # noqa: BLE001 (Lua would wait for ever)
            reply = Message(request["id"], False, _text_of(exception))
        self._views.setdefault(request["callable"], []).extend(reply.views)
        bridge.send("reply", reply)


def _text_of(exception: BaseException) -> str:
    summary = traceback.TracebackException(type(exception), exception, None)
    summary.__notes__ = None  # type: ignore[attr-defined, unused-ignore]
    text = "".join(summary.format_exception_only()).strip()
    return text.encode(errors="replace").decode()


def _find_cause(error: Error, raised: Iterable[Exception]) -> Exception | None:
    """Returns the latest exception whose text is in the error's message. A compiler that is
    written in Python may have raised one just like it."""
    if error.kind == "compile":
        return None
    causes = [exception for exception in raised if _text_of(exception) in error.message]
    return causes[-1] if causes else None


class _Listener:
    """A thread that waits for the background mailbox. It does not keep the engine open."""

    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = weakref.ref(bridge)
        self._threads: dict[int, threading.Thread] = {}  # The key is the id of the process.
        self._waiting: list[Job] = []  # This holds the job that fetches the next request.
        weakref.finalize(bridge, _cancel_all, self._waiting).atexit = False  # type: ignore[misc]

    def ensure_running(self) -> None:
        """In the child of a fork, a new thread takes over the job of the parent's."""
        process = os.getpid()
        if process in self._threads:
            return
        thread = threading.Thread(target=self._listen, name="kiln callables", daemon=True)
        if self._threads.setdefault(process, thread) is thread:  # Other threads may race this one.
            thread.start()

    def _listen(self) -> None:
        while self._advance():
            self._waiting[0].block(None)

    def _advance(self) -> bool:
        """Hands on any request that has come, and asks for the next. Returns False at the end."""
        bridge = self._bridge()
        if not bridge:
            return False
        if self._waiting and self._waiting[0].is_done():
            arguments = (bridge, self._waiting.pop())
            answer = bridge.callables.answer_in_background
            threading.Thread(target=answer, args=arguments, daemon=True).start()
        if not self._waiting:
            self._waiting.append(bridge.start("exchange", Message()))
        return True


def _cancel_all(jobs: list[Job]) -> None:
    for job in jobs:
        job.cancel()
