"""Reaches a server inside from the host."""

import asyncio
import contextlib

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


async def publish(session: Session, port: int, host_port: int) -> int:
    """On the host's loopback alone."""
    guest = session.guest
    free = asyncio.Semaphore(MOST_CONNECTIONS)

    class Visitor(Connection):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            guest.background(self.visit()).add_done_callback(lambda _: self.abort())

        async def visit(self) -> None:
            async with free:
                with contextlib.suppress(OSError):
                    await self.join(await (await guest.connect(port)).attach(Connection()))

    if host_port in session.boundary.gateway.host_ports or port in session.boundary.gateway.host_ports:
        raise UsageError(f"port {port} cannot be both published and a host port; drop one of them")
    try:
        server = await asyncio.get_running_loop().create_server(Visitor, "127.0.0.1", host_port, backlog=1024)
    except OSError:
        raise UsageError(
            f"cannot publish port {port}: this machine's port {host_port} is in use or privileged; "
            f"choose another, as in --publish {host_port % 50000 + 10000}:{port}"
        ) from None
    guest.at_end(server.close)
    chosen: int = server.sockets[0].getsockname()[1]
    session.recorder.commit("publish", port=port, host_port=chosen)
    return chosen
