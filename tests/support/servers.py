"""Real loopback servers that log what reaches them."""

import asyncio
import hashlib
import os
import re
import ssl
import threading
from pathlib import Path
from typing import NamedTuple

import trustme
from aiohttp import web

from fumehood import Policy
from fumehood.policy.presets import ENDPOINTS

NAMES = ["a.test", "b.test", "x.a.test", "no.a.test", "xa.test", "c.test", "d.test"]


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class Site:
    """`routes` maps a path to HTML, or to a handler. Any other path is echoed."""

    def __init__(self, name, scheme):
        self.name, self.scheme, self.port = name, scheme, 0
        self.seen, self.routes, self.connections = [], {}, 0
        self.folder = None

    @property
    def place(self):
        return f"{self.name}:{self.port}"

    @property
    def url(self):
        return f"{self.scheme}://{self.place}"

    async def handle(self, request):
        if request.headers.get("Expect") == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await request.content.read()
        self.seen.append(Seen(request.method, request.raw_path, dict(request.headers), body))
        route = self.routes.get(request.path) or BUILT_IN.get(request.path)
        if isinstance(route, str):
            return web.Response(text=route, content_type="text/html")
        if route:
            return await route(request)
        if self.folder:
            path = Path(self.folder, request.path.lstrip("/"))
            return web.FileResponse(path / "index.html" if path.is_dir() else path)
        return web.Response(
            text=f"{self.name} {request.method} {request.raw_path} {hashlib.sha256(body).hexdigest()}"
        )


async def _socket(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await (socket.send_bytes if isinstance(message.data, bytes) else socket.send_str)(message.data)
    return socket


async def _redirect(request):
    return web.Response(status=302, headers={"Location": request.query["to"]})


BUILT_IN = {"/socket": _socket, "/redirect": _redirect}


class Network:
    def __init__(self, folder):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.authority = trustme.CA()
        self.ca_file = str(folder / "company.pem")
        self.authority.cert_pem.write_to_path(self.ca_file)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.authority.issue_cert(*NAMES, *ENDPOINTS, "localhost").configure_cert(self.tls)
        self.sites, self.servers = [], []

    def __enter__(self):
        self.thread.start()
        self.a, self.b = self.site("a.test", "https"), self.site("b.test", "https")
        self.plain_a, self.plain_b = self.site("a.test", "http"), self.site("b.test", "http")
        return self

    def __exit__(self, *_):
        for server in self.servers:
            self.loop.call_soon_threadsafe(server.close)

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def site(self, name, scheme, port=0, address="127.0.0.1"):
        site = Site(name, scheme)

        async def start():
            factory = web.Server(site.handle, access_log=None, max_line_size=65536, max_field_size=65536)

            def counted():
                site.connections += 1
                return factory()

            tls = self.tls if scheme == "https" else None
            return await self.loop.create_server(counted, address, port, ssl=tls, backlog=512)

        self.servers.append(server := self.run(start()))
        site.port = server.sockets[0].getsockname()[1]
        self.sites.append(site)
        return site

    def raw(self, handler):
        """A TCP server; returns its port."""
        self.servers.append(server := self.run(asyncio.start_server(handler, "127.0.0.1", 0)))
        return server.sockets[0].getsockname()[1]

    def forget(self):
        for site in self.sites:
            site.seen.clear()
            site.routes.clear()
            site.connections, site.folder = 0, None

    def policy(self, sections=None, /, **network):
        pins = dict.fromkeys(NAMES, "127.0.0.1")
        return Policy(**sections or {}, network={"resolve": pins, "ca_files": [self.ca_file]} | network)


def python_index(folder):
    """A PEP 503 index of the packages that scripts/test has fetched."""
    for package in Path(os.environ["FUMEHOOD_TEST_PACKAGES"]).glob("*-*"):
        page = folder / "simple" / re.sub(r"[-_.]+", "-", package.name.split("-")[0]).lower() / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        (page.parent / package.name).symlink_to(package)
        with page.open("a") as file:
            file.write(f'<a href="{package.name}">{package.name}</a>\n')
    return folder


async def pipe(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()
