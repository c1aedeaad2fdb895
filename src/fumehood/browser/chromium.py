"""Starts Chromium, and speaks its DevTools protocol. A compromised browser is hostile like all else inside."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from fumehood.errors import BrowserError, FumehoodError
from fumehood.isolation.egress import PROXY_URL
from fumehood.isolation.guest import Guest, Spawned
from fumehood.text import one_line
from fumehood.wire import frames

VIEWPORT = (1280, 720)
_LARGEST_MESSAGE = 128 << 20
_ANSWER_SECONDS = 30
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--user-data-dir=/tmp/profile",
    f"--window-size={VIEWPORT[0]},{VIEWPORT[1]}",
    # Loopback goes to the gateway too, which joins it to the code compartment's.
    f"--proxy-server={PROXY_URL}",
    "--proxy-bypass-list=<-loopback>",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-breakpad",
    "--no-first-run",
    "--no-pings",
    "--mute-audio",
    "--hide-scrollbars",
)

Listener = Callable[[str, dict[str, Any]], None]


class ProtocolError(BrowserError):
    """Chromium refused a call."""


class _Message(msgspec.Struct, rename="camel"):
    id: int | None = None
    session_id: str = ""
    method: str = ""
    params: dict[str, Any] = {}
    result: dict[str, Any] = {}
    error: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Message).decode


class Chromium:
    def __init__(self, guest: Guest, spawned: Spawned, recent_limit: Callable[[], str]) -> None:
        assert spawned.side and spawned.stderr
        self.error: FumehoodError | None = None
        self.listeners: dict[str, Listener] = {}  # by session
        self.recent_limit = recent_limit
        self.background = guest.background
        self._pipe = spawned.side
        self._calls: dict[int, tuple[str, asyncio.Future[dict[str, Any]]]] = {}
        self._count = 0
        self._writing = asyncio.Lock()
        self._complaints = b""
        self._spoke = False
        self._stderr = spawned.stderr
        spawned.stdio.on_change = lambda: self._drop(spawned.stdio.take())
        spawned.stderr.on_change = lambda: self._drop(self._stderr.take())
        guest.background(self._read())
        guest.at_end(lambda: self._end(guest.error or BrowserError()))

    @classmethod
    async def launch(
        cls, guest: Guest, command: list[str], key_hash: str, recent_limit: Callable[[], str]
    ) -> "Chromium":
        # Every TLS connection ends at the gateway, which has checked the real server's certificate.
        argv = [*command, *_FLAGS, f"--ignore-certificate-errors-spki-list={key_hash}"]
        try:
            spawned = await guest.spawn(argv, lambda _: None, flags=frames.SIDE)
        except OSError as error:
            raise BrowserError(f"Chromium could not start: {recent_limit() or error.strerror}") from None
        chromium = cls(guest, spawned, recent_limit)
        await chromium.call("Browser.setDownloadBehavior", behavior="deny")
        return chromium

    def _drop(self, output: bytes) -> None:
        self._complaints = (self._complaints + output)[-2000:]

    async def _read(self) -> None:
        buffer = bytearray()
        with contextlib.suppress(OSError):
            while len(buffer) < _LARGEST_MESSAGE and (data := await self._pipe.read()):
                *ends, rest = data.split(b"\0")
                for end in ends:
                    self._dispatch(bytes(buffer + end))
                    buffer.clear()
                buffer += rest
        said = self._complaints.decode(errors="replace").strip().rpartition("\n")[2]
        cause = self.recent_limit() or ("it crashed or was killed" if self._spoke else one_line(said, 300))
        remedy = "open a new page" if self._spoke else "run `fumehood doctor`"
        self._end(BrowserError(f"the browser has ended: {cause}; {remedy}"))

    def _dispatch(self, data: bytes) -> None:
        self._spoke = True
        try:
            message = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return  # a call that waits for it times out
        if message.id is None:
            if listener := self.listeners.get(message.session_id):
                with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
                    listener(message.method, message.params)
        elif (call := self._calls.get(message.id)) and not call[1].done():
            if message.error is None:
                call[1].set_result(message.result)
            else:
                call[1].set_exception(ProtocolError(one_line(str(message.error.get("message")))))

    def fail_calls(self, error: FumehoodError, session: str | None = None) -> None:
        for owner, answer in self._calls.values():
            if session in (None, owner) and not answer.done():
                answer.set_exception(error)

    def _end(self, error: FumehoodError) -> None:
        self.error = self.error or error
        self.fail_calls(self.error)
        for listener in list(self.listeners.values()):
            listener("ended", {})

    async def call(
        self, method: str, session: str = "", /, *, seconds: float | None = _ANSWER_SECONDS, **params: Any
    ) -> dict[str, Any]:
        if self.error:
            raise self.error.with_traceback(None)
        self._count = number = self._count + 1
        request = {"id": number, "method": method, "params": params} | (
            {"sessionId": session} if session else {}
        )
        answer = asyncio.get_running_loop().create_future()
        self._calls[number] = session, answer
        try:
            async with asyncio.timeout(seconds):
                async with self._writing:
                    with contextlib.suppress(OSError):  # the reader will say why
                        await self._pipe.write(msgspec.json.encode(request) + b"\0")
                result: dict[str, Any] = await answer
                return result
        except TimeoutError:
            raise BrowserError(f"the page did not answer within {seconds} s; open a new one") from None
        finally:
            del self._calls[number]
