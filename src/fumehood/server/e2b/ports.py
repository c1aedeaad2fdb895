"""Passes HTTP and WebSockets to a server inside. No port of the host is opened for it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator

import h11
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException
from websockets.typing import Subprotocol

from fumehood.gateway.streams import Connection
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.server.e2b.wire import LARGEST_MESSAGE, Refusal, Stream

_HOP = (b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect", b"te", b"host")
_OURS = (b"e2b-", b"x-access-token", b"sec-websocket-")  # the tokens among them must not go inside
_REPEATED = (b"date", b"server")  # our own server sends these
_PIECE = 1 << 18
MOST_RECORDED = 10_000  # requests to one sandbox; later ones are counted
_LONGEST_RECORDED = 2048


class Ports:
    def __init__(self, box: AsyncSandbox, host: str | None) -> None:
        self._session = box._session
        self._host = host or "localhost:${PORT}"  # development servers answer to no other name
        self._visits = 0

    def _record(self, visitor: HTTPConnection, port: int) -> None:
        """Whoever has a port's name could otherwise fill the record, and so end the sandbox."""
        recorder, session = self._session.recorder, self._session
        self._visits = number = self._visits + 1
        if number <= MOST_RECORDED:
            target = _target(visitor) if recorder.content else visitor.scope["raw_path"]
            recorder.commit(
                "port.request",
                port=port,
                method=visitor.scope.get("method", "WebSocket"),
                target=session.masker.text(target.decode("latin-1"))[:_LONGEST_RECORDED],
                client=visitor.client and visitor.client.host,
            )
        elif number % MOST_RECORDED == 1:
            recorder.commit("port.requests", so_far=number)

    async def _dial(self, visitor: HTTPConnection, port: int) -> socket.socket:
        self._session.check()
        self._record(visitor, port)
        guest = self._session.guest
        try:
            inner = await (await guest.connect(port)).attach(Connection())
        except OSError:
            raise Refusal(502, f"the port is not open: nothing listens on {port} in the sandbox") from None
        near, far = socket.socketpair()
        _, outer = await asyncio.get_running_loop().create_connection(Connection, sock=far)
        guest.background(outer.join(inner))
        return near

    def _place(self, port: int) -> str:
        return self._host.replace("${PORT}", str(port))

    async def forward(self, request: Request, port: int) -> Response:
        reader, writer = await asyncio.open_connection(sock=await self._dial(request, port))
        peer = h11.Connection(h11.CLIENT)
        headers = [(b"host", self._place(port).encode()), (b"connection", b"close"), *_passed(request)]
        if "transfer-encoding" in request.headers:
            headers.append((b"transfer-encoding", b"chunked"))
        try:
            writer.write(
                peer.send(h11.Request(method=request.method, target=_target(request), headers=headers))
            )
            with contextlib.suppress(ConnectionError):  # it may have answered without reading all
                async for chunk in request.stream():
                    writer.write(peer.send(h11.Data(chunk)) if chunk else b"")
                    await writer.drain()
                writer.write(peer.send(h11.EndOfMessage()))
            while not isinstance(head := await _event(peer, reader), h11.Response):
                pass
        except BaseException as error:
            writer.close()
            if isinstance(error, h11.ProtocolError | OSError):
                raise Refusal(502, f"the server on port {port} gave no valid HTTP reply") from None
            raise
        response = Stream(_content(peer, reader, writer), "", head.status_code)
        response.raw_headers = [each for each in head.headers if each[0] not in _HOP + _REPEATED]
        return response

    async def join(self, outer: WebSocket, port: int) -> None:
        with await self._dial(outer, port) as sock:
            try:
                inner = await connect(
                    f"ws://{self._place(port)}{_target(outer).decode('latin-1')}",
                    sock=sock,
                    additional_headers=[(k.decode(), v.decode("latin-1")) for k, v in _passed(outer)],
                    subprotocols=[Subprotocol(each) for each in outer.scope["subprotocols"]] or None,
                    user_agent_header=None,
                    max_size=LARGEST_MESSAGE,
                )
            except WebSocketException, OSError, ValueError:
                raise Refusal(502, f"the server on port {port} took no WebSocket") from None
            async with inner:
                await outer.accept(inner.subprotocol)
                await asyncio.gather(_inward(outer, inner), _outward(inner, outer))


def _passed(connection: HTTPConnection) -> list[tuple[bytes, bytes]]:
    return [each for each in connection.headers.raw if each[0] not in _HOP and not each[0].startswith(_OURS)]


def _target(connection: HTTPConnection) -> bytes:
    path, query = connection.scope["raw_path"], connection.scope["query_string"]
    return bytes(path + b"?" * bool(query) + query)


async def _event(peer: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := peer.next_event()) is h11.NEED_DATA:
        peer.receive_data(await reader.read(_PIECE))
    return event


async def _content(
    peer: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> AsyncGenerator[bytes]:
    try:
        while isinstance(event := await _event(peer, reader), h11.Data):
            yield bytes(event.data)
    except h11.ProtocolError:
        raise Refusal(502, "the reply was cut short") from None
    finally:
        writer.close()


async def _inward(outer: WebSocket, inner: ClientConnection) -> None:
    with contextlib.suppress(WebSocketException):
        while (message := await outer.receive())["type"] == "websocket.receive":
            await inner.send(message["bytes"] if message.get("text") is None else message["text"])
    await inner.close()


async def _outward(inner: ClientConnection, outer: WebSocket) -> None:
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # the client has gone first
        with contextlib.suppress(WebSocketException):
            async for data in inner:
                await (outer.send_text(data) if isinstance(data, str) else outer.send_bytes(data))
        await outer.close()
