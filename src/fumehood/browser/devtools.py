"""Speaks Chromium's DevTools protocol. A compromised browser is hostile like all else inside."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from fumehood.errors import BrowserError, FumehoodError
from fumehood.text import one_line

LARGEST_MESSAGE = 128 << 20
_ANSWER_SECONDS = 30

Listener = Callable[[str, dict[str, Any]], None]


class ProtocolError(BrowserError):
    """Chromium refused a call."""


class Transport(Protocol):
    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> list[bytes]:
        """The next messages. Raises BrowserError, with the cause, once the browser has gone."""


class _Message(msgspec.Struct, rename="camel"):
    id: int | None = None
    session_id: str = ""
    method: str = ""
    params: dict[str, Any] = {}
    result: dict[str, Any] = {}
    error: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Message).decode


def checked[T](value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise BrowserError("the page could not be read; try again, or open a new one") from None


class DevTools:
    def __init__(self, transport: Transport, slowness: int = 1) -> None:
        self.slowness = slowness  # of the machine that the browser runs on
        self.error: FumehoodError | None = None
        self.listeners: dict[str, Listener] = {}  # by session; each hears "ended" last
        self.overhear: Callable[[str, str, dict[str, Any]], None] | None = None  # every session, and first
        self._transport = transport
        self._calls: dict[int, tuple[str, asyncio.Future[dict[str, Any]]]] = {}
        self._count = 0
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()

    async def run(self) -> None:
        writing = asyncio.create_task(self._write())
        try:
            while True:
                for message in await self._transport.receive():
                    self._dispatch(message)
        except BrowserError as error:
            self.end(error)
        finally:
            writing.cancel()

    async def _write(self) -> None:
        with contextlib.suppress(OSError, FumehoodError):  # the reader will say why
            while True:
                await self._transport.send(await self._outgoing.get())

    def _dispatch(self, data: bytes) -> None:
        try:
            message = _decode(data)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            message = _lenient(data)
        if message.id is None:
            with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError, IndexError):
                if self.overhear:
                    self.overhear(message.session_id, message.method, message.params)
                if listener := self.listeners.get(message.session_id):
                    listener(message.method, message.params)
        elif (call := self._calls.pop(message.id, None)) and not call[1].done():
            if message.error is None:
                call[1].set_result(message.result)
            else:
                call[1].set_exception(ProtocolError(one_line(str(message.error.get("message")))))

    def fail_calls(self, error: FumehoodError, session: str | None = None) -> None:
        for number, (owner, answer) in list(self._calls.items()):
            if session in (None, owner):
                del self._calls[number]
                if not answer.done():
                    answer.set_exception(error)

    def end(self, error: FumehoodError) -> None:
        self.error = self.error or error
        self.fail_calls(self.error)
        for listener in list(self.listeners.values()):
            listener("ended", {})

    def send(self, method: str, session: str = "", /, **params: Any) -> asyncio.Future[dict[str, Any]]:
        """Sent in order and at once. Nobody need wait for the answer."""
        answer = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self.error:
            answer.set_exception(self.error)
            return answer
        self._count += 1
        request = {"id": self._count, "method": method, "params": params} | (
            {"sessionId": session} if session else {}
        )
        self._outgoing.put_nowait(msgspec.json.encode(request))
        self._calls[self._count] = session, answer
        return answer

    async def call(self, method: str, session: str = "", /, **params: Any) -> dict[str, Any]:
        try:
            async with asyncio.timeout(seconds := _ANSWER_SECONDS * self.slowness):
                return await self.send(method, session, **params)
        except TimeoutError:
            raise BrowserError(f"the page did not answer within {seconds} s; open a new one") from None


def _lenient(data: bytes) -> _Message:
    """A page's text can hold half a surrogate pair, which strict JSON refuses."""
    import json

    try:
        return _decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except ValueError, RecursionError:
        return _Message()
