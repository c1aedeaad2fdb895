"""The host's end of the control stream. Everything that arrives on it is hostile."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import cast

from fumehood.errors import FumehoodError, SandboxError, UsageError
from fumehood.gateway.streams import Stream
from fumehood.wire import frames

# A credit is returned only for this much, so a small reply costs no extra frame.
_CREDIT_BATCH = frames.WINDOW // 4
_LAST_ID = (1 << 32) - frames.COMMAND_IDS


def number(field: bytes, low: int = 0, high: int = 1 << 64) -> int:
    """A number from inside."""
    if len(field) > 24 or not field.removeprefix(b"-").isdigit() or not low <= int(field) <= high:
        raise frames.FrameError("a number is malformed or out of range")
    return int(field)


def _os_error(payload: bytes) -> OSError:
    code = number(payload, 1, 4095)
    return OSError(code, os.strerror(code))


class Channel:
    """A byte stream each way. It never holds more than one window of unread data."""

    def __init__(self, link: Link, ident: int) -> None:
        self.id = ident
        self.ended = False
        self.broken: OSError | None = None
        self.on_change: Callable[[], None] | None = None
        self._link = link
        self._chunks: deque[bytes] = deque()
        self._unpaid = 0  # received, and not yet credited
        self._consumed = 0
        self._credit = frames.WINDOW
        self._waiters: list[asyncio.Future[None]] = []

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == frames.DATA:
            self._unpaid += len(payload)
            if self._unpaid > frames.WINDOW or not payload:
                raise frames.FrameError("data arrived beyond the channel's window")
            self._chunks.append(payload)
        elif kind == frames.CREDIT:
            self._credit += number(payload, 1, frames.WINDOW - self._credit)
        elif kind == frames.EOF:
            self.ended = True
        else:
            self.broken = _os_error(payload)
        self.wake()

    def wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()
        if self.on_change:
            self.on_change()

    async def _change(self) -> None:
        self._link.check()
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter

    def take(self) -> bytes:
        """All that has arrived."""
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._consumed += len(data)
        if self._consumed >= _CREDIT_BATCH:
            self._link.send(frames.CREDIT, self.id, frames.join(self._consumed))
            self._unpaid -= self._consumed
            self._consumed = 0
        return data

    async def read(self) -> bytes:
        """The next bytes. Empty at the end."""
        while not self._chunks and not self.ended:
            if self.broken:
                raise self.broken
            await self._change()
        return self.take()

    async def write(self, data: bytes) -> None:
        at = 0
        while at < len(data):
            if self.broken:
                raise self.broken
            if not self._credit:
                await self._change()
                continue
            piece = data[at : at + min(self._credit, frames.CHUNK)]
            self._link.check()
            self._link.send(frames.DATA, self.id, piece)
            self._credit -= len(piece)
            at += len(piece)

    def write_end(self) -> None:
        self._link.send(frames.EOF, self.id)

    def close(self, *, tell_guest: bool = True) -> None:
        if self._link.channels.pop(self.id, None):
            if tell_guest:
                self._link.send(frames.CLOSE, self.id)
            self.ended, self.broken = True, self.broken or BrokenPipeError()
            self.wake()


class Link(asyncio.Protocol):
    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}
        self.exits: dict[int, Callable[[int], None]] = {}
        self.error: FumehoodError | None = None
        self.answered = False
        self.on_broken: Callable[[str | None], None] = lambda _: None  # with what was wrong, if we know
        self._requests: dict[int, asyncio.Future[list[bytes]]] = {}
        self._decoder = frames.Decoder()
        self._transport: asyncio.Transport | None = None
        self._attached = False
        self._outgoing: list[bytes] = []
        self._detached: asyncio.Future[None] | None = None
        self._next_id = 1
        self._loop = asyncio.get_running_loop()

    async def attach(self, stream: Stream) -> None:
        await stream.attach(self)

    async def detach(self, *, in_band: bool = False) -> None:
        """End the stream on a frame's border, both ways. What is sent meanwhile waits for the next."""
        assert self._transport
        self.check()
        if in_band:
            self.send(frames.GOODBYE, 0)
        self._flush()
        self._attached = False
        self._detached = self._loop.create_future()
        if not in_band:
            self._transport.write_eof()
        await self._detached
        self.check()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._attached, self._detached = True, None
        if self.error:
            self._transport.abort()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._attached = False
        if self._detached and not self._detached.done():
            self._detached.set_result(None)
        elif not self.error:
            self.on_broken(None)

    def data_received(self, data: bytes) -> None:
        self.answered = True
        try:
            for frame in self._decoder.feed(data):
                self._dispatch(*frame)
        except frames.FrameError as error:
            self.violated(error)

    def violated(self, error: Exception) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.pause_reading()
        if not self.error:
            self.on_broken(
                f"the sandbox broke the protocol ({error}) and was ended; treat what ran in it as hostile"
            )

    def _dispatch(self, kind: int, ident: int, payload: bytes) -> None:
        if frames.DATA <= kind <= frames.BROKEN:
            if channel := self.channels.get(ident):  # else we have closed it meanwhile
                channel.receive(kind, payload)
        elif kind == frames.GOODBYE and self._detached and self._transport:
            self._transport.close()
        elif kind == frames.EXIT and ident in self.exits:
            self.exits.pop(ident)(number(payload, 0, 255))
        elif kind in (frames.DONE, frames.FAIL) and ident in self._requests:
            failure = _os_error(payload) if kind == frames.FAIL else None
            answer = self._requests.pop(ident)
            if answer.done():
                return
            if failure:
                answer.set_exception(failure)
            else:
                answer.set_result(payload.split(b"\0") if payload else [])
        else:
            raise frames.FrameError(f"a frame of kind {kind} answers nothing")

    def skip_ids(self, first: int) -> None:
        self._next_id = max(self._next_id, first)

    def new_id(self, count: int = 1) -> int:
        self.check()
        if self._next_id >= _LAST_ID:
            raise SandboxError("this sandbox has served four billion requests; start a new one")
        self._next_id += count
        return self._next_id - count

    def channel(self, ident: int) -> Channel:
        self.channels[ident] = Channel(self, ident)
        return self.channels[ident]

    def send(self, kind: int, ident: int, payload: bytes = b"") -> None:
        if self.error:
            return
        self._outgoing.append(frames.encode(kind, ident, payload))
        if len(self._outgoing) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._attached and self._outgoing and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._outgoing))
            self._outgoing.clear()

    def request(self, kind: int, *fields: bytes | int, ident: int = 0) -> asyncio.Future[list[bytes]]:
        """The answer's fields, or OSError."""
        ident = ident or self.new_id()
        if any(isinstance(field, bytes) and b"\0" in field for field in fields):
            raise UsageError("a path, an argument or a variable cannot hold a NUL character")
        try:
            self.send(kind, ident, frames.join(*fields))
        except frames.FrameError:
            raise UsageError("the command and its environment are over 4MiB; use a file or stdin") from None
        self._requests[ident] = self._loop.create_future()
        return self._requests[ident]

    def check(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)

    def close(self, error: FumehoodError) -> None:
        """Everything that waits on the guest, now or later, gets `error`."""
        if self.error:
            return
        self.error = error
        if self._transport:
            self._transport.abort()
        for answer in self._requests.values():
            if not answer.done():
                answer.set_exception(error)
                answer.exception()  # its caller may have been cancelled
        self._requests.clear()
        for channel in list(self.channels.values()):
            channel.wake()
