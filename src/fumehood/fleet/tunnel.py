"""Brings a port of a sandbox's to its owner's loopback. Each visitor gets a TLS connection to the node.

TLS cannot stay half open, so bytes go in frames, and an empty one ends its direction.
"""

import asyncio
import contextlib
import functools
import ssl
from typing import TYPE_CHECKING

import msgspec

from fumehood.errors import FumehoodError
from fumehood.fleet.link import Link
from fumehood.gateway import own_ports
from fumehood.gateway.streams import HANDSHAKE_SECONDS, Connection
from fumehood.server.running import Tls

if TYPE_CHECKING:
    from fumehood.fleet.hosting import Host

_HEAD = 4  # a frame's size
_LONGEST_FRAME = 1 << 20
_ENDS = (OSError, EOFError, ValueError, FumehoodError)


class Door(msgspec.Struct):
    """The first line of a connection."""

    token: str
    sandbox: str
    port: int
    is_endpoint: bool  # the browser's, which is on the node itself


async def _carry(plain: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    has_all = asyncio.get_running_loop().create_future()

    async def outward() -> None:
        with contextlib.suppress(*_ENDS):
            while True:
                data = await plain.read(_LONGEST_FRAME)
                writer.writelines([len(data).to_bytes(_HEAD), data])
                await writer.drain()
                if not data:
                    break
            await asyncio.wait([has_all, plain.closed], return_when=asyncio.FIRST_COMPLETED)

    async def inward() -> None:
        with contextlib.suppress(*_ENDS):
            while size := int.from_bytes(await reader.readexactly(_HEAD)):
                data = await reader.readexactly(min(size, _LONGEST_FRAME))
                with contextlib.suppress(OSError):  # its last answer may still be on its way out
                    await plain.send(data)
            plain.write_end()
            has_all.set_result(None)
            await reader.read(1)

    tasks = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        plain.close()
        await asyncio.wait([plain.closed])
    finally:
        for task in tasks:
            task.cancel()
        plain.abort()


async def visit(link: Link, door: Door, visitor: Connection) -> None:
    """At the owner."""
    with contextlib.suppress(*_ENDS):
        reader, writer = await asyncio.open_connection(link.address, link.card.tunnel, ssl=link.trust)
        with contextlib.closing(writer):
            writer.write(msgspec.json.encode(door) + b"\n")
            await _carry(visitor, reader, writer)


async def _admit(host: Host, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(*_ENDS):
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            door = msgspec.json.decode(await reader.readline(), type=Door)
        hosted = host.registry.find(host.tokens.identify(door.token).tenant, door.sandbox)
        (session := hosted.box._session).check()
        if not door.is_endpoint:
            plain = await (await session.guest.connect(door.port)).attach(Connection())
        elif (browser := hosted.extras["endpoints"].get(door.port)) and not browser.devtools.error:
            _, plain = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", door.port)
        else:
            return
        await asyncio.wait([session.guest.background(_carry(plain, reader, writer))])


async def serve(host: Host, address: str, tls: Tls) -> int:
    """At the node, for as long as its process lives. Returns the port."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*tls)
    listener = own_ports.listen(0, address)
    await asyncio.start_server(functools.partial(_admit, host), sock=listener, ssl=context, backlog=1024)
    return int(listener.getsockname()[1])
