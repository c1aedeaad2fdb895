"""Reaches a server inside from the host."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fumehood.errors import UsageError, WaitTimeout
from fumehood.gateway.streams import Connection
from fumehood.isolation.egress import MOST_CONNECTIONS
from fumehood.sandbox.session import Session

_LONGEST_PAUSE = 0.1


async def wait_for_port(session: Session, port: int, timeout: float) -> None:
    pause = 0.002
    timeout *= session.machine.slowness
    try:
        async with asyncio.timeout(timeout):
            while True:
                with contextlib.suppress(OSError):
                    return (await session.guest.connect(port)).close()
                await asyncio.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))
    except TimeoutError:
        raise WaitTimeout(
            f"nothing listens on port {port} after {timeout:g} s; check the server's output"
        ) from None


def visitors(
    attend: Callable[[Connection], Awaitable[None]],
    background: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
) -> type[Connection]:
    """A listener's protocol. `background` runs work for as long as the sandbox lives."""
    free = asyncio.Semaphore(MOST_CONNECTIONS)

    class Visitor(Connection):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            background(self.visit()).add_done_callback(lambda _: self.abort())

        async def visit(self) -> None:
            async with free:
                with contextlib.suppress(OSError):
                    await attend(self)

    return Visitor


async def listen(protocol: type[Connection], port: int, host_port: int) -> asyncio.Server:
    """On the host's loopback alone."""
    try:
        return await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", host_port, backlog=1024)
    except OSError:
        raise UsageError(
            f"cannot publish port {port}: this machine's port {host_port} is in use or privileged; "
            f"choose another, as in --publish {host_port % 50000 + 10000}:{port}"
        ) from None


def check_publishable(session: Session, port: int, host_port: int) -> None:
    if host_port in session.boundary.gateway.host_ports or port in session.boundary.gateway.host_ports:
        raise UsageError(f"port {port} cannot be both published and a host port; drop one of them")


async def publish(session: Session, port: int, host_port: int) -> int:
    guest = session.guest

    async def attend(visitor: Connection) -> None:
        await visitor.join(await (await guest.connect(port)).attach(Connection()))

    check_publishable(session, port, host_port)
    server = await listen(visitors(attend, guest.background), port, host_port)
    guest.at_end(server.close)
    chosen: int = server.sockets[0].getsockname()[1]
    session.recorder.commit("publish", port=port, host_port=chosen)
    return chosen
