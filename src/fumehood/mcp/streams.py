"""MCP as lines of JSON: on our own standard streams, or on any pair."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from mcp.server.stdio import stdio_server

from fumehood.mcp.bench import Bench
from fumehood.mcp.server import serving
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.workflows.tools import Tool

Read = Callable[[], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[object]]
_LONGEST_LINE = 4 << 20

# The SDK would log a client's bad messages to the owner's terminal, which a client inside may not write to.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class _Lines:
    """As much of a text file as the SDK uses. It reads only while its replies are being taken."""

    def __init__(self, read: Read, write: Write) -> None:
        self._read = read
        self._write = write
        self._writing = asyncio.Lock()

    async def __aiter__(self) -> AsyncIterator[str]:
        rest = bytearray()
        while len(rest) <= _LONGEST_LINE and (data := await self._read()):
            first, *later = data.split(b"\n")
            rest += first
            for piece in later:
                async with self._writing:
                    line, rest = rest, bytearray(piece)
                if line.strip():
                    yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        async with self._writing:
            await self._write(text.encode())

    async def flush(self) -> None:
        pass


async def serve_stdio(bench: Bench, lines: Any = None) -> None:
    async with serving(bench) as service, stdio_server(lines, lines) as (incoming, outgoing):
        await service.server.run(incoming, outgoing, service.server.create_initialization_options())


async def serve_streams(box: AsyncSandbox, tools: Iterable[Tool], read: Read, write: Write) -> None:
    """Offer these tools of a running sandbox, and nothing else, to a client that need not be trusted.

    `read` gives the client's next bytes, and none at the end. It ends then, or at a line of over 4 MiB.
    The client is never asked for an approval, and nothing that it sends can answer one.
    """
    with contextlib.suppress(OSError):  # the client has gone
        await serve_stdio(Bench(box, tools), _Lines(read, write))
