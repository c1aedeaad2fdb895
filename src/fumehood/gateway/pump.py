"""Carries an open connection's bytes both ways, each piece past the judge."""

import asyncio
from collections.abc import AsyncIterator

from fumehood.gateway.judge import Passage, Refused
from fumehood.gateway.messages import UNTIL_CLOSE, BadMessage, read_body
from fumehood.gateway.splicing import unspliced
from fumehood.gateway.streams import Connection
from fumehood.gateway.upstream import Unreachable


async def pump(
    passage: Passage,
    client: Connection,
    server: Connection,
    inbound: AsyncIterator[bytes] | None = None,
    outbound: AsyncIterator[bytes] | None = None,
) -> None:
    """`inbound` and `outbound` stand in for what the server and the client send, where that is filtered."""

    async def carry(source: AsyncIterator[bytes], sink: Connection) -> None:
        try:
            async for data in source:
                if sink is server:
                    await passage.sending(len(data))
                else:
                    passage.receiving(len(data))
                await sink.send(data)
            sink.write_end()
        except Refused, BadMessage, Unreachable:
            client.abort()
            server.abort()
        except ConnectionError:
            (client if sink is server else server).close()
            sink.close()

    outward = asyncio.create_task(carry(outbound or read_body(client, UNTIL_CLOSE), server))
    try:
        await carry(inbound or unspliced(server, client, passage.receiving), client)
        await outward
        for end in (client, server):
            end.close()
        await asyncio.wait([client.closed, server.closed])
    finally:
        outward.cancel()
        client.abort()
        server.abort()
