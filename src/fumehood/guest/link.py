"""The guest's end of the control stream, and the channels that it carries."""

import _socket
import errno
import os

from fumehood.guest.loop import Loop
from fumehood.wire import frames

_STRAGGLER_SECONDS = 0.25


class Link:
    """Frames to the host. They queue while no stream is attached, so the host can reconnect."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.channels: dict[int, Channel] = {}
        self._fd = -1
        self._outgoing = bytearray()

    def attach(self, fd: int) -> None:
        if self._fd < 0:
            os.set_blocking(fd, False)
            self._fd = os.dup(fd)

    def forget_host(self, kept: set[int]) -> None:
        """Drop all that was meant for the host before, and every channel but these."""
        for ident, channel in list(self.channels.items()):
            if ident in kept:
                channel.start_again()
            else:
                channel.orphan()
        self._outgoing.clear()

    def detach(self) -> None:
        """Finish the queued frames, so that the next stream starts on a frame's border."""
        os.set_blocking(self._fd, True)
        while self._outgoing:
            self.flush()
        os.set_blocking(self._fd, False)
        self.loop.forget(self._fd)
        os.close(self._fd)
        self._fd = -1

    def send(self, kind: int, ident: int, payload: bytes = b"") -> None:
        self._outgoing += frames.encode(kind, ident, payload)

    def done(self, ident: int, *fields: bytes | int) -> None:
        self.send(frames.DONE, ident, frames.join(*fields))

    def fail(self, ident: int, error: OSError, kind: int = frames.FAIL) -> None:
        self.send(kind, ident, frames.join(error.errno or errno.EIO))

    def carry(self, kind: int, ident: int, payload: bytes) -> None:
        """A frame from the host, for a channel."""
        channel = self.channels.get(ident)
        if channel is None:
            return
        if kind == frames.DATA:
            channel.write(payload)
        elif kind == frames.CREDIT:
            channel.credit(int(payload))
        elif kind == frames.EOF:
            channel.end()
        elif kind == frames.CLOSE:
            channel.close()

    def flush(self) -> None:
        if self._fd < 0 or not self._outgoing:
            return
        try:
            del self._outgoing[: os.write(self._fd, self._outgoing)]
        except BlockingIOError:
            pass
        if self._outgoing:
            self.loop.watch(self._fd, self.flush, write=True)
        else:
            self.loop.forget(self._fd)


class Channel:
    """Joins a descriptor that we read, one that we write, or both, to a stream on the host."""

    def __init__(self, link: Link, ident: int, source: int = -1, sink: int = -1) -> None:
        self._link = link
        self._id = ident
        self._source = source
        self._sink = sink
        self._credit = frames.WINDOW
        self._incoming = bytearray()
        self._ending = False
        self._last_bytes: int | None = None
        link.channels[ident] = self
        for fd in (source, sink):
            if fd >= 0:
                os.set_blocking(fd, False)
        self.credit(0)

    def credit(self, amount: int) -> None:
        self._credit += amount
        if self._source < 0:
            return
        try:
            self._link.loop.watch(self._source, self._pump)
        except PermissionError:  # epoll refuses regular files, which are always ready
            self._pump(eagerly=True)
        if self._last_bytes is not None:
            self._pump()

    def start_again(self) -> None:
        self._incoming.clear()
        self.credit(frames.WINDOW - self._credit)

    def orphan(self) -> None:
        """Its command lives on: what it writes is dropped, and its input stays open and silent."""
        if self._source >= 0:
            self._link.loop.forget(self._source)
            self._abandon()
        self._link.loop.forget(self._sink)
        del self._link.channels[self._id]

    def finish(self) -> None:
        """The command has ended. A child that holds its pipe gets a moment, as `exec > >(tee log)` needs."""

        def cut_off() -> None:
            self._last_bytes = frames.WINDOW  # the most that a pipe can hold
            self._pump()

        self._pump(eagerly=True)
        if self._source >= 0:
            self._link.loop.later(_STRAGGLER_SECONDS, cut_off)

    def _pump(self, *, eagerly: bool = False) -> None:
        while self._source >= 0:
            if not self._credit:
                return self._link.loop.forget(self._source)
            try:
                data = os.read(self._source, min(self._credit, frames.CHUNK))
            except BlockingIOError:
                return None if self._last_bytes is None else self._abandon()
            except OSError as error:
                self._link.fail(self._id, error, frames.BROKEN)
                data = b""
            if not data:
                self._source = self._release(self._source)
                return self._link.send(frames.EOF, self._id)
            self._credit -= len(data)
            self._link.send(frames.DATA, self._id, data)
            if self._last_bytes is not None:
                self._last_bytes -= len(data)
                if self._last_bytes <= 0:
                    return self._abandon()
            elif not eagerly:
                break
        return None

    def _abandon(self) -> None:
        """Keep emptying the pipe, or a background server would die of SIGPIPE at its next log line."""
        fd, self._source = self._source, -1

        def discard() -> None:
            try:
                if os.read(fd, frames.CHUNK):
                    return
            except BlockingIOError:
                return
            except OSError:
                pass
            self._release(fd)

        self._link.loop.watch(fd, discard)
        self._link.send(frames.EOF, self._id)

    def write(self, data: bytes) -> None:
        if self._sink >= 0:
            self._incoming += data
            self._drain()

    def end(self) -> None:
        self._ending = True
        if self._sink >= 0:
            self._drain()

    def _drain(self) -> None:
        try:
            while self._incoming:
                written = os.write(self._sink, self._incoming)
                del self._incoming[:written]
                self._link.send(frames.CREDIT, self._id, frames.join(written))
        except BlockingIOError:
            self._link.loop.watch(self._sink, self._drain, write=True)
            return
        except OSError as error:
            self._link.fail(self._id, error, frames.BROKEN)
            self._sink = self._release(self._sink)
            return
        self._link.loop.forget(self._sink)
        if self._ending:
            self._end_sink()

    def _end_sink(self) -> None:
        self._sink = self._release(self._sink)

    def close(self) -> None:
        self._source = self._release(self._source)
        self._sink = self._release(self._sink)
        del self._link.channels[self._id]

    def _release(self, fd: int) -> int:
        if fd >= 0:
            self._link.loop.forget(fd)
            os.close(fd)
        return -1


class SocketChannel(Channel):
    def __init__(self, link: Link, ident: int, fd: int) -> None:
        super().__init__(link, ident, fd, os.dup(fd))

    def orphan(self) -> None:
        self.close()

    def _end_sink(self) -> None:
        sock = _socket.socket(fileno=self._sink)
        try:
            sock.shutdown(_socket.SHUT_WR)
        except OSError:
            pass  # the peer has gone already
        sock.detach()
        super()._end_sink()
