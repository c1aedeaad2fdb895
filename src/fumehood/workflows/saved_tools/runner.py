"""Serves the runner page to the owner's own browser. It can be handed runs, and do nothing else."""

import asyncio
import contextlib
import hmac
import re
import secrets
import time

import msgspec
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from fumehood.gateway.own_origin import OwnOrigin
from fumehood.workflows.saved_tools.workers import (
    LONGEST_MESSAGE,
    WorkerPage,
    frame_policy,
    hash_of,
    host_script,
    source,
)

_GREETING_SECONDS = 10
_LARGEST_FRAME = 4 * LONGEST_MESSAGE  # the page counts characters, and escapes them once more


class RunnerServer:
    def __init__(self, run: str, port: int = 0) -> None:
        self._origin = OwnOrigin("runner", port, "choose another for the runner page")
        self.token = secrets.token_urlsafe(32)
        self.pages: list[WorkerPage] = []
        self.empty_since = time.monotonic()
        self.arrival = asyncio.Event()
        self._run = run
        self._host = self._origin.host
        self._servers: list[Server] = []
        self.url = f"http://{self._host}/#{self.token}"
        self._markup = source("runner.html").replace("HOST", host_script(), 1)
        style, script = (
            re.findall(rf"(?s)<{tag}>(.*?)</{tag}>", self._markup)[0] for tag in ("style", "script")
        )
        self._policy = (
            f"{frame_policy(script)}; style-src {hash_of(style)}; "
            f"connect-src ws://{self._host}; frame-ancestors 'none'"
        )

    async def start(self) -> None:
        for listener in self._origin.listeners:
            self._servers.append(
                await serve(
                    self._serve,
                    sock=listener.dup(),  # the original holds the mark that keeps sandboxes away
                    process_request=self._screen,
                    max_size=_LARGEST_FRAME,
                    compression=None,
                    server_header=None,
                    close_timeout=1,
                )
            )

    def close(self) -> None:
        for server in self._servers:
            server.close(reason="The run has ended. You can close this tab.")
        self._origin.close()

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.headers.get_all("Host") != [self._host]:
            return connection.respond(403, "Open the address that fumehood gave you.\n")
        if request.path == "/socket" and request.headers.get_all("Origin") == [f"http://{self._host}"]:
            return None
        if request.path != "/":
            return connection.respond(403, "Only the runner page is served here.\n")
        response = connection.respond(200, self._markup)
        del response.headers["Content-Type"]
        response.headers.update(
            {
                "Content-Type": "text/html; charset=utf-8",
                "Content-Security-Policy": self._policy,
                "Cross-Origin-Opener-Policy": "same-origin",
                "Cache-Control": "no-store",
                "Referrer-Policy": "no-referrer",
                "X-Content-Type-Options": "nosniff",
            }
        )
        return response

    async def _serve(self, connection: ServerConnection) -> None:
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                given = await connection.recv(decode=False)
            if hmac.compare_digest(given, self.token.encode()):
                await connection.send(msgspec.json.encode({"run": self._run}).decode())
                await self._attend(connection)
            else:
                await connection.close(
                    1008, "The token is wrong. Open the whole address that fumehood gave you."
                )

    async def _attend(self, connection: ServerConnection) -> None:
        outgoing: asyncio.Queue[str] = asyncio.Queue()

        async def write() -> None:
            with contextlib.suppress(ConnectionClosed):
                while True:
                    await connection.send(await outgoing.get())

        def close() -> None:
            writing.cancel()
            connection.transport.abort()
            self.pages.remove(page)
            self.empty_since = time.monotonic()

        writing = asyncio.create_task(write())
        self.pages.append(page := WorkerPage("page", outgoing.put_nowait, close))
        self.arrival.set()
        try:
            async for message in connection:
                page.hear(message)
        finally:
            page.lose()
