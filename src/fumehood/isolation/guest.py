"""One compartment's supervisor, as typed calls. The same on every tier."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fumehood.errors import FumehoodError, HostError, SandboxError
from fumehood.gateway.streams import Connection, Stream
from fumehood.isolation.backend import Machine
from fumehood.isolation.link import Channel, Link, number
from fumehood.policy import hosts
from fumehood.policy.actions import Compartment
from fumehood.wire import frames

_LARGEST_LISTING = 256 << 20  # a folder with two million entries


class Entry(NamedTuple):
    name: str
    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    target: str  # of a link


class CommandUsage(NamedTuple):
    memory: int
    processes: int
    cpu_milliseconds: int
    written: int


class Spawned(NamedTuple):
    id: int
    stdio: Channel
    stderr: Channel | None  # a terminal has only one output
    side: Channel | None


def _variables(environment: Mapping[str, str]) -> list[bytes]:
    return [os.fsencode(f"{name}={value}") for name, value in environment.items()]


def _rows(fields: list[bytes], width: int) -> list[list[bytes]]:
    if len(fields) % width:
        raise frames.FrameError("an answer has the wrong number of fields")
    return [fields[at : at + width] for at in range(0, len(fields), width)]


def _entry(row: list[bytes]) -> Entry:
    mode, size, inode = number(row[1], 0, 0o177777), number(row[2]), number(row[5])
    mtime, ctime = (number(field, -(1 << 78), 1 << 78) for field in row[3:5])
    return Entry(os.fsdecode(row[0]), mode, size, mtime, ctime, inode, os.fsdecode(row[6]))


class Guest:
    def __init__(self, machine: Machine, compartment: Compartment) -> None:
        self.compartment = compartment
        self.is_detached = False
        self.on_lost: Callable[[FumehoodError], None] = lambda _: None
        self._machine = machine
        self._link = Link()
        self._link.on_broken = self._broken
        self._tasks: set[asyncio.Task[None]] = set()
        self._at_end: list[Callable[[], object]] = []

    @property
    def error(self) -> FumehoodError | None:
        return self._link.error

    async def start(self) -> None:
        await self._machine.start(self.compartment)
        await self._link.attach(await self._machine.connect(self.compartment))

    async def detach(self) -> None:
        """End the control stream. What is asked meanwhile waits for `attach`."""
        self.is_detached = True
        await self._link.detach(in_band=self._machine.has_one_stream)

    async def attach(self) -> None:
        self._link.send(frames.HELLO, 0)
        await self._link.attach(await self._machine.connect(self.compartment))
        self.is_detached = False

    async def reconnect(self) -> None:
        """Change to a new control stream. Commands and channels carry on."""
        await self.detach()
        await self.attach()

    def next_id(self) -> int:
        return self._link.new_id()

    async def take_over(self, next_id: int, commands: Sequence[int]) -> None:
        """The first request to a restored supervisor. `commands` must have been adopted."""
        self._link.skip_ids(next_id)
        await self._link.request(frames.FORKED, *commands)

    def adopt(self, command: int, on_exit: Callable[[int], None], flags: int) -> Spawned:
        """The host's ends of a command."""
        link = self._link
        link.exits[command] = on_exit
        return Spawned(
            command,
            link.channel(command),
            None if flags & frames.TERMINAL else link.channel(command + frames.STDERR_OFFSET),
            link.channel(command + frames.SIDE_OFFSET) if flags & frames.SIDE else None,
        )

    def close(self, error: FumehoodError) -> None:
        self._link.close(error)
        for task in self._tasks:
            task.cancel()
        while self._at_end:
            self._at_end.pop()()

    def at_end(self, callback: Callable[[], object]) -> None:
        self._at_end.append(callback)
        if self.error:
            self.close(self.error)

    def background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` for as long as this guest lives."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        if self.error:
            task.cancel()
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not self.error:  # carrying on without a gateway or a watchdog would be a weaker run
            self._lose(
                error if isinstance(error, FumehoodError) else SandboxError(f"fumehood failed: {error!r}")
            )

    def _lose(self, error: FumehoodError) -> None:
        self.on_lost(error)
        self.close(error)

    def _broken(self, violation: str | None) -> None:
        async def explain() -> None:
            answered = self._link.answered
            cause = await self._machine.why_ended(self.compartment, answered=answered)
            self._lose(SandboxError(cause) if answered else HostError(cause))

        if violation:
            self._lose(SandboxError(violation))
        else:
            self.background(explain())

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (frames.FrameError, ValueError) as error:
            self._link.violated(frames.FrameError("an answer is malformed"))
            raise self.error or SandboxError(str(error)) from None

    async def bind(self, folder: str, environment: Mapping[str, str], processes: int, file_size: int) -> None:
        await self._link.request(
            frames.BIND, os.fsencode(folder), processes, file_size, *_variables(environment)
        )

    async def spawn(
        self,
        argv: Sequence[str],
        on_exit: Callable[[int], None],
        *,
        flags: int = 0,
        cwd: str = "",
        env: Mapping[str, str] = {},
        size: tuple[int, int] = (24, 80),
    ) -> Spawned:
        link = self._link
        ident = link.new_id(frames.COMMAND_IDS)
        words = [*map(os.fsencode, argv), *_variables(env)]
        answer = link.request(frames.SPAWN, os.fsencode(cwd), flags, *size, len(argv), *words, ident=ident)
        spawned = self.adopt(ident, on_exit, flags)
        try:
            await answer
        except BaseException as error:
            if isinstance(error, OSError):
                del link.exits[ident]
            else:  # cancelled: it may have started, and nobody would know of it
                self.kill_soon(ident)
            for channel in filter(None, spawned[1:]):
                channel.close()
            raise
        return spawned

    async def signal(self, command: int, signal: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            await self._link.request(frames.SIGNAL, command, signal)

    async def signal_all(self, signal: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            await self._link.request(frames.SIGNAL_ALL, signal)

    async def kill(self, command: int) -> None:
        await self._link.request(frames.KILL, command)

    def kill_soon(self, command: int) -> None:
        if not self.error:
            self.background(self.kill(command))

    async def resize(self, command: int, rows: int, columns: int) -> None:
        await self._link.request(frames.RESIZE, command, rows, columns)

    async def usage(self) -> dict[int, CommandUsage]:
        """By command, with all its descendants. Good for blaming one; never for trusting the total."""
        fields = await self._link.request(frames.USAGE)
        with self._parsing():
            return {number(row[0]): CommandUsage(*map(number, row[1:])) for row in _rows(fields, 5)}

    @contextlib.asynccontextmanager
    async def _opened(self, kind: int, *fields: bytes | int) -> AsyncIterator[Channel]:
        channel = self._link.channel(self._link.new_id())
        try:
            await self._link.request(kind, *fields, ident=channel.id)
            yield channel
        finally:
            channel.close()

    async def read(self, path: str, *, kind: int = frames.READ) -> AsyncGenerator[bytes]:
        async with self._opened(kind, os.fsencode(path)) as channel:
            while data := await channel.read():
                yield data
            if channel.broken:
                raise channel.broken

    async def write(self, path: str, chunks: AsyncIterator[bytes], mode: int | None) -> None:
        async with self._opened(frames.WRITE, os.fsencode(path), b"" if mode is None else mode) as channel:
            async for data in chunks:
                await channel.write(data)
            channel.write_end()
            await channel.read()
            if channel.broken:
                raise channel.broken

    async def list(self, path: str) -> Sequence[Entry]:
        listing = bytearray()
        async for data in self.read(path, kind=frames.LIST):
            listing += data
            if len(listing) > _LARGEST_LISTING:
                raise OSError(7, "too many entries")
        with self._parsing():
            rows = _rows(bytes(listing).split(b"\0") if listing else [], frames.ENTRY_FIELDS)
            if any(row[0] in (b"", b".", b"..") or b"/" in row[0] for row in rows):
                raise frames.FrameError
            return [_entry(row) for row in rows]

    async def stat(self, path: str) -> Entry:
        fields = await self._link.request(frames.STAT, os.fsencode(path))
        with self._parsing():
            (row,) = _rows(fields, frames.ENTRY_FIELDS)
            return _entry(row)

    async def mkdir(self, path: str) -> None:
        await self._link.request(frames.MKDIR, os.fsencode(path))

    async def remove(self, path: str) -> None:
        await self._link.request(frames.REMOVE, os.fsencode(path))

    async def listen(self, address: str, ports: set[int]) -> None:
        await self._link.request(frames.LISTEN, address.encode(), *ports)

    async def unlisten(self, address: str) -> None:
        await self._link.request(frames.UNLISTEN, address.encode())

    async def accept(self) -> tuple[Stream, str, int]:
        """The next connection to a listener, with the address and port that it was made to."""
        stream, fields = await self._socket(frames.ACCEPT)
        try:
            return stream, *self._place(fields)
        except SandboxError:
            stream.close()
            raise

    async def connect(self, port: int) -> Stream:
        """A connection to the compartment's localhost."""
        # Handed-over sockets are matched to answers by order, so one that is given up must still be taken.
        attempt = asyncio.ensure_future(self._socket(frames.CONNECT, port))
        try:
            return (await asyncio.shield(attempt))[0]
        except asyncio.CancelledError:
            attempt.add_done_callback(lambda done: None if done.exception() else done.result()[0].close())
            raise

    async def _socket(self, kind: int, *fields: int) -> tuple[Stream, Sequence[bytes]]:
        channel = self._link.channel(self._link.new_id())
        try:
            answer = await self._link.request(kind, *fields, ident=channel.id)
        except BaseException:
            channel.close()
            raise
        if answer[-1:] == [b"1"]:
            channel.close(tell_guest=False)
            return self._machine.take_socket(self.compartment), answer[:-1]
        ours, theirs = socket.socketpair()
        self.background(relay(channel, Stream(ours)))
        return Stream(theirs), answer[:-1]

    def _place(self, fields: Sequence[bytes]) -> tuple[str, int]:
        with self._parsing():
            address, port = fields
            if not hosts.is_address(host := hosts.canonical(address.decode())):
                raise frames.FrameError
            return host, number(port, 0, 65535)

    async def refused(self) -> tuple[str, int]:
        """The next address and port at which a connection found no listener."""
        return self._place(await self._link.request(frames.REFUSED))

    async def query(self) -> tuple[bytes, bytes]:
        """The next DNS packet, and who asked."""
        fields = await self._link.request(frames.QUERY)
        with self._parsing():
            asker, packet = fields
            return bytes.fromhex(packet[:3000].decode()), asker[:64]

    async def answer(self, asker: bytes, packet: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._link.request(frames.ANSWER, asker, packet.hex().encode())


async def relay(channel: Channel, stream: Stream) -> None:
    """Carry a socket's bytes over the control stream, where the socket itself cannot be handed over."""
    connection = await stream.attach(Connection())

    async def inward() -> None:
        with contextlib.suppress(OSError, FumehoodError):
            while data := await connection.read():
                await channel.write(data)
            channel.write_end()

    sending = asyncio.create_task(inward())
    try:
        with contextlib.suppress(OSError):
            while data := await channel.read():
                await connection.send(data)
            connection.write_end()
        await sending
        connection.close()
        await connection.closed
    finally:
        sending.cancel()
        connection.abort()
        channel.close()
