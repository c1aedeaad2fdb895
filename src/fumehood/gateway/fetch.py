"""An HTTP client for the owner's side whose requests pass the gateway, as the browser's do."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import httpx2

from fumehood.errors import BrowserError, RefusedError, UsageError
from fumehood.gateway import messages
from fumehood.gateway.gateway import Gateway
from fumehood.gateway.streams import Connection, Stream
from fumehood.policy.actions import Compartment
from fumehood.text import one_line

LARGEST_BODY = 20 << 20
# With no compression, the limit on a body is also one on memory.
_HEADERS = {"User-Agent": "fumehood", "Accept-Encoding": "identity"}
Background = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class _ThroughGateway(httpx2.AsyncBaseTransport):
    def __init__(self, gateway: Gateway, background: Background, compartment: Compartment) -> None:
        self._gateway = gateway
        self._compartment = compartment
        self._background = background

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        ours, theirs = socket.socketpair()
        self._background(self._gateway.serve(Stream(theirs), self._compartment, None))
        connection, url = await Stream(ours).attach(Connection()), request.url
        start = b"%s %s://%s%s HTTP/1.1" % (request.method.encode(), url.raw_scheme, url.netloc, url.raw_path)
        try:
            connection.write(messages.encode_head(start, request.headers.raw) + await request.aread())
            return await _reply(connection)
        except OSError, messages.BadMessage:
            raise BrowserError(f"{url.host} gave no valid answer; check its server") from None
        finally:
            connection.abort()


async def _reply(connection: Connection) -> httpx2.Response:
    while (head := await messages.read_head(connection, request=False)) and head.status < 200:
        pass
    if head is None:
        raise ConnectionResetError
    body, length = bytearray(), 0 if head.status in (204, 304) else head.length(messages.UNTIL_CLOSE)
    async for data in messages.read_body(connection, length):
        body += data
        if len(body) > LARGEST_BODY:
            raise BrowserError("the reply is over the limit of 20 MiB; ask for less, or download it")
    if own := head.values.get(messages.OWN_HEADER):
        said = one_line(body.decode(errors="replace").strip().removeprefix("fumehood: "), 1000)
        raise (RefusedError if own == b"refused" else BrowserError)(said)
    if head.values.get(b"content-encoding", b"identity") != b"identity":
        raise BrowserError("the server compressed its reply unasked; open it in the browser")
    return httpx2.Response(head.status, headers=head.passed_on(), content=bytes(body))


class Fetcher:
    """It keeps cookies of its own, apart from the browser's. Each redirect is judged anew."""

    def __init__(
        self, gateway: Gateway, background: Background, compartment: Compartment = "browser"
    ) -> None:
        self._client = httpx2.AsyncClient(
            transport=_ThroughGateway(gateway, background, compartment),
            headers=_HEADERS,
            follow_redirects=True,
            trust_env=False,
        )

    async def send(self, method: str, url: str, json: str | None = None) -> httpx2.Response:
        headers = {} if json is None else {"Content-Type": "application/json"}
        try:
            return await self._client.request(method, url, content=json, headers=headers)
        except httpx2.InvalidURL as error:
            raise UsageError(f"that is not a web address: {one_line(str(error))}") from None
        except httpx2.HTTPError as error:
            raise BrowserError(f"the request failed: {one_line(str(error))}") from None
