"""The floor for inspection in Python: ends TLS and starts it again, and parses, decides and records nothing."""

import asyncio
import ssl
import sys

import uvloop
from stage import ADDRESS, HOST

from fumehood.gateway.streams import Connection

folder, port = sys.argv[1:]
inward, outward = (
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    ssl.create_default_context(cafile=f"{folder}/ca.pem"),
)
inward.load_cert_chain(f"{folder}/server.pem")


class Client(Connection):
    def connection_made(self, transport):
        super().connection_made(transport)
        self.task = asyncio.create_task(self.relay())

    async def relay(self):
        loop = asyncio.get_running_loop()
        _, server = await loop.create_connection(Connection, ADDRESS, 443, ssl=outward, server_hostname=HOST)
        await self.join(server)


async def main():
    server = await asyncio.get_running_loop().create_server(Client, ADDRESS, int(port), ssl=inward)
    await server.serve_forever()


uvloop.run(main())
