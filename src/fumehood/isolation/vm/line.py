"""The host's line to the steward, and the host's processes without which it is dead."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from fumehood.errors import FumehoodError, SandboxError
from fumehood.gateway.streams import Stream
from fumehood.isolation.guest import relay
from fumehood.isolation.link import Link, number
from fumehood.isolation.process.machine import Launched
from fumehood.isolation.vm import steward
from fumehood.policy.actions import Compartment
from fumehood.wire import frames


class _Link(Link):
    def __init__(self, on_counts: Callable[[list[int]], None]) -> None:
        super().__init__()
        self._on_counts = on_counts
        self.on_data: Callable[[], None] = lambda: None
        self.on_broken = lambda violation: self.close(SandboxError(violation or "the VM has ended"))

    def _dispatch(self, kind: int, ident: int, payload: bytes) -> None:
        if kind == frames.DATA:
            self.on_data()
        if kind == steward.COUNTS and payload.count(b"\0") == 2:
            self._on_counts([number(field) for field in payload.split(b"\0")])
        else:
            super()._dispatch(kind, ident, payload)


class Line:
    def __init__(self) -> None:
        self.hits: dict[str, int] = {}
        self.processes = 0
        self._link: _Link | None = None
        self._relays: dict[Compartment, asyncio.Task[None]] = {}
        self._launched: dict[Launched, asyncio.Task[None] | None] = {}
        self._first_counts: list[int] = []

    @property
    def error(self) -> FumehoodError | None:
        return self._link.error if self._link else None

    def _count(self, counts: list[int]) -> None:
        first = self._first_counts = self._first_counts or counts  # a fork starts with its parent's
        self.hits = {"memory": counts[0] - first[0], "processes": counts[1] - first[1]}
        self.processes = counts[2]

    async def attach(self, stream: Stream) -> None:
        assert self._link
        await self._link.attach(stream)

    def watch(self, launched: Launched) -> None:
        self._link = self._link or _Link(self._count)
        self._launched[launched] = None

    def end_with(self, launched: Launched) -> None:
        """The host keeps QEMU's ends of the sockets, so no stream's end would tell."""

        async def wait() -> None:
            assert self._link
            await launched.ended()
            self._link.close(SandboxError("the VM has ended"))

        self._launched[launched] = asyncio.create_task(wait())

    async def release(self, launched: Launched) -> None:
        """End a process, and keep the line."""
        if waiting := self._launched.get(launched):
            waiting.cancel()
            await asyncio.wait([waiting])
        await launched.stop()
        self._launched.pop(launched, None)

    async def request(self, kind: int, *fields: bytes | int) -> list[bytes]:
        assert self._link
        return await self._link.request(kind, *fields)

    async def join(self, compartment: Compartment, on_answer: Callable[[], None]) -> Stream:
        """If the VM is dead, the stream just ends."""
        assert self._link
        link, (ours, theirs) = self._link, socket.socketpair()

        async def carry() -> None:
            with contextlib.closing(Stream(ours)) as stream, contextlib.suppress(OSError, FumehoodError):
                channel = link.channel(link.new_id())
                link.on_data = on_answer
                await link.request(steward.JOIN, compartment.encode(), ident=channel.id)
                await relay(channel, stream)

        await self._settle(compartment)
        self._relays[compartment] = asyncio.create_task(carry())
        return Stream(theirs)

    async def _settle(self, compartment: Compartment) -> None:
        """Its stream has ended, so there is nothing left to carry."""
        if carrying := self._relays.pop(compartment, None):
            carrying.cancel()
            await asyncio.wait([carrying])

    async def quieten(self) -> None:
        """Afterwards nothing runs in the guest, and no frame is on its way."""
        for compartment in list(self._relays):
            await self._settle(compartment)
        await self.request(steward.FREEZE)

    async def stop(self, compartment: Compartment, seconds: float) -> str:
        """The compartment's last words. A guest that does not answer in time is taken for dead."""
        if not self._link:
            return ""
        try:
            async with asyncio.timeout(seconds):
                return b"".join(await self.request(steward.STOP, compartment.encode()))[:8192].decode(
                    errors="replace"
                )
        except OSError, FumehoodError:
            self._link.close(SandboxError("the VM does not answer"))
            return ""

    async def end(self) -> None:
        if self._link:
            self._link.close(SandboxError("the VM has ended"))
        for compartment in list(self._relays):
            await self._settle(compartment)
        await asyncio.gather(*map(self.release, list(self._launched)))
