"""Byte streams: as a backend supplies them, and as the gateway reads and joins them."""

import asyncio
import contextlib
import re
import socket
import ssl
from collections import deque
from typing import cast

_READ_AHEAD = 512 << 10  # beyond this, the sender waits
_WRITE_BEHIND = 512 << 10
HANDSHAKE_SECONDS = 30


class TooLong(Exception):
    """A line or a head passed its limit."""


class Stream:
    """A connection to or from a sandbox, before anything has been read from it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock: socket.socket | None = sock

    async def peek(self, most: int) -> bytes:
        """The next bytes, left in place. Empty at the end."""
        assert self._sock
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(BlockingIOError):
                return self._sock.recv(most, socket.MSG_PEEK)
            readable = asyncio.Event()
            loop.add_reader(self._sock.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._sock.fileno())

    async def read_through(self, end: bytes, limit: int) -> bytes:
        """Take everything up to and including `end`, and not a byte more."""
        assert self._sock
        taken = b""
        while not taken.endswith(end):
            ahead = await self.peek(4096)
            if not ahead:
                raise ConnectionResetError
            at = (taken + ahead).find(end)
            taken += self._sock.recv(len(ahead) if at < 0 else at + len(end) - len(taken))
            if len(taken) > limit:
                raise TooLong
        return taken

    async def send(self, data: bytes) -> None:
        assert self._sock
        await asyncio.get_running_loop().sock_sendall(self._sock, data)

    async def attach[P: asyncio.BaseProtocol](self, protocol: P, tls: ssl.SSLContext | None = None) -> P:
        """Give the stream to `protocol`, whose transport then owns it."""
        assert self._sock
        sock, self._sock = self._sock, None
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: protocol, sock, ssl=tls, ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None
        )
        return protocol

    def close(self) -> None:
        if self._sock:
            self._sock.close()


class Connection(asyncio.Protocol):
    """Reads without copying, and can be joined to another so that bytes pass with no task between."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.ended = False  # nothing more will arrive
        self.failed = False
        self.closed = asyncio.get_running_loop().create_future()
        self.gone = asyncio.get_running_loop().create_future()  # done once `ended`
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._paused = False
        self._arrival: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._peer: Connection | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_WRITE_BEHIND)

    def data_received(self, data: bytes) -> None:
        if self._peer:
            self._peer.write(data)
            return
        self._chunks.append(data)
        self._buffered += len(data)
        if self._buffered > _READ_AHEAD:
            self._pause(True)
        self._wake()

    def eof_received(self) -> bool:
        self.ended = True
        self._wake()
        if self._peer:
            self._peer.write_end()
        return self.transport.can_write_eof()  # TLS cannot stay half open

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended, self.failed = True, exc is not None
        self._wake()
        self._writable.set()
        if not self.closed.done():
            self.closed.set_result(None)
        if self._peer:
            self._peer.close()

    def pause_writing(self) -> None:
        self._writable.clear()
        if self._peer:
            self._peer._pause(True)

    def resume_writing(self) -> None:
        self._writable.set()
        if self._peer:
            self._peer._pause(False)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def _wake(self) -> None:
        if self.ended and not self.gone.done():
            self.gone.set_result(None)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    @property
    def has_data(self) -> bool:
        return bool(self._chunks)

    async def read(self, most: int = 1 << 62) -> bytes:
        """The next bytes. Empty at the end."""
        while not self._chunks:
            if self.ended:
                return b""
            self._pause(False)
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        data = self._chunks.popleft()
        self._buffered -= len(data)
        if len(data) > most:
            self._unread(data[most:])
            return data[:most]
        return data

    def _unread(self, data: bytes) -> None:
        if data:
            self._chunks.appendleft(data)
            self._buffered += len(data)

    async def read_through(self, end: re.Pattern[bytes], limit: int) -> bytes:
        """Everything up to and including `end`. Empty if the connection ended before any of it."""
        taken = b""
        while data := await self.read():
            searched = max(len(taken) - 3, 0)
            taken += data
            if match := end.search(taken, searched, limit):
                self._unread(taken[match.end() :])
                return taken[: match.end()]
            if len(taken) >= limit:
                raise TooLong
        if taken:
            raise ConnectionResetError
        return b""

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def send(self, data: bytes) -> None:
        """Write, and wait while the other side is behind."""
        if self.transport.is_closing():
            raise ConnectionResetError
        self.transport.write(data)
        if not self._writable.is_set():
            await self._writable.wait()

    @property
    def is_plain(self) -> bool:
        """Its socket carries its bytes as they are, with no TLS of ours."""
        return self.transport.can_write_eof()

    def hold(self) -> None:
        """Take nothing more from the socket until a read finds no bytes waiting."""
        self._pause(True)

    async def drained(self) -> None:
        """Wait until the socket has all that was written."""
        self.transport.set_write_buffer_limits(0)
        await self._writable.wait()
        if not self.transport.is_closing():
            self.transport.set_write_buffer_limits(_WRITE_BEHIND)

    def write_end(self) -> None:
        """Say that nothing more will be written, and close if nothing more can arrive either."""
        if (self.ended and not self._chunks) or not self.transport.can_write_eof():
            self.close()
        elif not self.transport.is_closing():
            self.transport.write_eof()

    async def join(self, other: Connection) -> None:
        """Pass bytes both ways until both sides have ended."""
        try:
            self._peer, other._peer = other, self
            for source, sink in ((self, other), (other, self)):
                while source._chunks:
                    sink.write(source._chunks.popleft())
                source._pause(not sink._writable.is_set())
            for source, sink in ((self, other), (other, self)):
                if source.closed.done():
                    sink.close()
                elif source.ended:
                    sink.write_end()
            await asyncio.wait([self.closed, other.closed])
        finally:
            self.abort()
            other.abort()

    def close(self) -> None:
        self.transport.close()

    def abort(self) -> None:
        if not self.closed.done():
            self.transport.abort()
