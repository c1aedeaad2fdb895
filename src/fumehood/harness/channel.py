"""Offers the sandbox's browser to a harness inside, as an MCP server that has no other tool."""

import asyncio
import contextlib
import importlib

from fumehood.gateway.streams import Connection, Stream
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.threads import offload

HOST = "browser.fumehood.internal"
# The harness starts this as an ordinary MCP server. It only joins its own streams to the gateway.
SCRIPT = f"exec 3<>/dev/tcp/{HOST}/80; cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p) 2>/dev/null"
_MOST_CLIENTS = 32  # a harness may start one for each of its subagents


def offer(box: AsyncSandbox) -> None:
    free = asyncio.Semaphore(_MOST_CLIENTS)

    async def serve(stream: Stream) -> None:
        if free.locked():
            return
        async with free:
            # This takes about a second, for which the gateway must not stand still.
            await offload(importlib.import_module, "fumehood.mcp.streams")
            from fumehood.mcp.streams import serve_streams
            from fumehood.workflows.tools import BROWSER

            with contextlib.closing(await stream.attach(Connection())) as client:
                await serve_streams(box, BROWSER, client.read, client.send)

    box._session.boundary.gateway.channels.setdefault(HOST, serve)
