"""Tells E2B's requests from the server's own, and checks who may make them."""

import contextlib
import re

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from fumehood.errors import FumehoodError
from fumehood.sandbox import options
from fumehood.server.e2b import daemon
from fumehood.server.e2b.hosting import Adapted, Key, same
from fumehood.server.e2b.lifecycle import Lifecycle
from fumehood.server.e2b.wire import Refusal, gone, refusal_of, reply, rpc_error
from fumehood.server.service import Service

_PORT_HOST = re.compile(r"([0-9]{1,5})-([0-9a-f]{12})\.([0-9a-f]{32})\.")
_API = ("sandboxes", "snapshots", "templates", "volumes", "secrets")
_OWN_PORTS = (daemon.ENVD_PORT, daemon.CODE_PORT)


def _path(connection: HTTPConnection) -> list[str]:
    return re.sub(r"^/v[23](?=/)", "", connection.scope["path"]).strip("/").split("/")


def _named(connection: HTTPConnection) -> tuple[str, str, str] | None:
    """The port, the sandbox and the key's label that a request is for."""
    headers = connection.headers
    if by_host := _PORT_HOST.match(headers.get("host", "").lower()):
        return by_host[1], by_host[2], by_host[3]
    if name := headers.get("e2b-sandbox-id"):
        return headers.get("e2b-sandbox-port", str(daemon.ENVD_PORT)), name, ""
    return None


def _key(found: Adapted, connection: HTTPConnection, port: int, label: str) -> Key:
    given = [connection.headers.get(name) for name in ("x-access-token", "e2b-traffic-access-token")]
    for key in found.keys.values():
        by_label = found.is_public and port not in _OWN_PORTS and same(label, key.label)
        if by_label or any(same(each, key.secret) for each in given):
            return key
    raise Refusal(401, "this sandbox wants its token; send it as E2B-Traffic-Access-Token")


class Front:
    """Middleware, since a request for a port inside can have any path."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._lifecycle = Lifecycle(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not self._is_ours(HTTPConnection(scope)):
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._socket(WebSocket(scope, receive, send))
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
            try:
                response = await self._answer(request, held)
            except FumehoodError as error:
                response = _refused(request, refusal_of(error))
            await response(scope, receive, send)
        return None

    def _is_ours(self, connection: HTTPConnection) -> bool:
        path = _path(connection)
        is_signed = path == ["files"] and "signature" in connection.query_params
        return bool(_named(connection)) or is_signed or path[0] in _API

    def _admitted(self, connection: HTTPConnection) -> tuple[Adapted, int]:
        if not (named := _named(connection)) or not (found := self._lifecycle.sandboxes.get(named[1])):
            raise gone()
        _key(found, connection, port := options.port(named[0]), named[2]).check()
        if found.box.is_paused:
            raise gone("it is paused; connect to it, and it resumes")
        self._drop_tokens(connection)
        return found, port

    def _drop_tokens(self, connection: HTTPConnection) -> None:
        """A client may send its tenant's token with every request. An application's own keys still go inside."""

        def is_token(name: bytes, value: bytes) -> bool:
            if name in (b"authorization", b"x-api-key"):
                with contextlib.suppress(FumehoodError):
                    return bool(self._service.tokens.identify(value.decode("latin-1").rpartition(" ")[2]))
            return False

        connection.scope["headers"][:] = [each for each in connection.headers.raw if not is_token(*each)]

    def _signer(self, request: Request) -> Adapted:
        """A signed address names no sandbox, so its signature has to."""
        operation = "read" if request.method == "GET" else "write"
        for found in self._lifecycle.sandboxes.values():
            for key in found.keys.values():
                if key.has_signed(request.query_params, operation):
                    key.check()
                    return found
        raise Refusal(401, "the signature is wrong, has expired, or is of a sandbox that has ended")

    async def _answer(self, request: Request, held: contextlib.ExitStack) -> Response:
        path = _path(request)
        if _named(request):
            found, port = self._admitted(request)
        elif path == ["files"]:
            found, port = self._signer(request), daemon.ENVD_PORT
        else:
            return await self._lifecycle.answer(request, path)
        only_waits = port not in _OWN_PORTS or path[-1] in ("Connect", "WatchDir")
        held.enter_context(self._service.counted(request, found.hosted.tenant, only_waits=only_waits))
        if port in _OWN_PORTS:
            return await daemon.answer(found, request, path)
        return await found.ports.forward(request, port)

    async def _socket(self, socket: WebSocket) -> None:
        try:
            found, port = self._admitted(socket)
            with self._service.counted(socket, found.hosted.tenant, only_waits=True):
                await found.ports.join(socket, port)
        except FumehoodError:
            await socket.close()


def _refused(request: Request, refusal: Refusal) -> Response:
    is_rpc = _path(request)[0] in ("process.Process", "filesystem.Filesystem")
    plain = {"code": refusal.status, "message": str(refusal)}
    return reply(rpc_error(refusal) if is_rpc else plain, refusal.status)
