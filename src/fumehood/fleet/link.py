"""An owner's tie to one node: it renews the lease, brings the records home, and finds out when the node is lost."""

import asyncio
import contextlib
import os
import ssl
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

import httpx2

from fumehood.errors import FumehoodError, SandboxError, ServerError
from fumehood.fleet.messages import Beat, Card, Piece, Presence
from fumehood.record.freeze import is_frozen
from fumehood.record.tenants import OWNER
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.connection import Connection, Content

if TYPE_CHECKING:
    from fumehood.fleet.shadow import Shadow

_MARGIN = 1.25  # the node must have ended its sandboxes before their owner is told that they are lost
_REST_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_IDLE_SECONDS = 60  # for which a node keeps an owner's warm sandboxes


class NodeLostError(SandboxError):
    """The sandbox's node has died, or cannot be reached. Nothing is repeated elsewhere."""


class Line(Connection):
    """Requests to a node, which end when the node is lost. It is aimed once Ray has chosen the node."""

    def __init__(self) -> None:
        super().__init__("http://localhost", "none")
        self.link: Link | None = None

    def aim(self, link: Link, tenant: str) -> Line:
        self.link, self.url = link, httpx2.URL(link.card.url)
        headers = {"Authorization": f"Bearer {link.card.token(tenant)}"}
        self._options |= {"base_url": self.url, "headers": headers, "verify": link.trust}
        return self

    @contextlib.asynccontextmanager
    async def stream(self, method: str, path: str, content: Content = None) -> AsyncIterator[httpx2.Response]:
        link = self.link
        assert link
        try:
            async with link.while_there(), super().stream(method, path, content) as response:
                yield response
        except ServerError:
            await link.verdict()
            raise


class Link:
    def __init__(self, card: Card, home: Path, lease: float) -> None:
        self.card = card
        self.address = httpx2.URL(card.url).host
        self.trust = ssl.create_default_context(cadata=card.authority)
        self.shadows: dict[str, Shadow] = {}
        self.users = 0
        self.lost: NodeLostError | None = None
        self.used = time.monotonic()
        self._name = os.urandom(8).hex()
        self._home = home
        self._lease = lease
        self._scopes: set[asyncio.Timeout] = set()
        self._heard = asyncio.Event()
        self._line = Line().aim(self, OWNER)
        self.task = asyncio.create_task(self._beat())

    def presence(self) -> Presence:
        return Presence(self._name, self._lease, is_frozen(self._home))

    def check(self) -> None:
        if self.lost:
            raise self.lost.with_traceback(None)

    @contextlib.asynccontextmanager
    async def while_there(self) -> AsyncIterator[None]:
        self.check()
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.add(scope)
                try:
                    yield
                finally:
                    self._scopes.discard(scope)
        except TimeoutError:
            self.check()
            raise

    async def verdict(self) -> None:
        """After a request has broken: raises if the node is lost, and returns if it is still there."""
        for _ in range(2):  # the first answer may have left the node before the break
            self.check()
            await self._heard.wait()
        self.check()

    def _tell(self) -> None:
        self._heard.set()
        self._heard = asyncio.Event()

    async def _ask(self, late: float) -> list[Piece]:
        have = {name: each.run.events for name, each in self.shadows.items()}
        body = wire.dumps(Beat(self.presence(), have, late))
        async with Connection.stream(self._line, "POST", "/beat", body) as response:
            return wire.loads(await response.aread(), list[Piece])

    async def _round(self) -> str:
        """Returns why the node is lost, if it is. A refusal proves nothing: a firewall may have sent it."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._lease * _MARGIN):
                while True:
                    try:
                        pieces = await self._ask(time.monotonic() - began)
                        break
                    except FumehoodError, ValueError:
                        await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError:
            return f"it has not answered for {self._lease * _MARGIN:g} s"
        for piece in pieces:
            if shadow := self.shadows.get(piece.run.id):
                shadow.receive(piece)
        return ""

    async def _beat(self) -> None:
        cause = "the fleet was closed"
        try:
            while self.users or time.monotonic() < self.used + _IDLE_SECONDS:
                if found := await self._round():
                    cause = found
                    break
                self._tell()
                await asyncio.sleep(_REST_SECONDS)
        finally:
            self.lost = NodeLostError(
                f"the sandbox was lost with its node {self.address}: {cause}. Nothing was repeated; "
                "its record shows each write that it may have sent. Start a new sandbox"
            )
            for scope in self._scopes:
                scope.reschedule(0)
            for shadow in self.shadows.values():
                shadow.receive(self.lost)
            self._tell()
            await self._line.retire()
