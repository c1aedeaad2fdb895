"""One HTTP connection from inside: each request is judged, then sent on, and its reply streamed back."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from fumehood.gateway import messages
from fumehood.gateway.judge import Judge, Permit, Refused
from fumehood.gateway.messages import BadMessage, Head
from fumehood.gateway.streams import Connection
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy import hosts
from fumehood.policy.actions import Action, Compartment
from fumehood.policy.presets import KEPT_HEADERS

_ABSOLUTE = re.compile(r"(https?)://([^/?#@]+)([^#]*)", re.IGNORECASE)
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_CLOSE = [(b"Connection", b"close")]
_LINGER_SECONDS = 5


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


# Opens a connection to the sandbox's own localhost, or gives None for a destination that is outside.
Local = Callable[[Compartment, str, int], Awaitable[Connection | None]]


class Relay:
    def __init__(
        self,
        judge: Judge,
        upstream: Upstream,
        local: Local,
        client: Connection,
        compartment: Compartment,
        origin: Origin | None,
    ) -> None:
        """With no `origin`, the client takes us for a proxy and names one in each request."""
        self._judge = judge
        self._upstream = upstream
        self._local = local
        self._client = client
        self._compartment = compartment
        self._origin = origin
        self._server: Connection | None = None
        self._reached: tuple[Origin, list[str] | None] | None = None  # no addresses: it is inside
        self._answering = False

    async def run(self) -> None:
        # A request whose sender has gone must not keep a connection to the outside.
        task = asyncio.current_task()
        assert task
        self._client.closed.add_done_callback(lambda _: task.cancel())
        try:
            while await self._next():
                pass
            self._hang_up()
            self._client.close()
            await asyncio.shield(self._client.closed)
        finally:
            self._client.abort()
            self._hang_up()

    def _hang_up(self) -> None:
        if self._server:
            self._server.abort()
        self._server = self._reached = None

    async def _next(self) -> bool:
        """Serve one request; say whether the connection can take another."""
        self._answering = False
        head = action = None
        try:
            if (head := await messages.read_head(self._client, request=True)) is None:
                return False
            action = self._action(head)
            return await self._exchange(head, action)
        except Refused as refusal:
            status, text = 403, str(refusal)
        except BadMessage as error:
            status, text = 400, f"the request was not sent: {error}"
        except Unreachable as error:
            status, text = 502, str(error)
        if status != 403 and (action or self._origin):
            self._judge.report("failure", action or self._bare_action(), reason=text)
        if self._answering:
            self._client.abort()  # so that half a reply is not taken for a whole one
        else:
            self._client.write(messages.own_reply(status, text, with_body=not head or head.method != "HEAD"))
            await self._linger(head)
        return False

    def _bare_action(self) -> Action:
        assert self._origin
        return Action(kind="http", compartment=self._compartment, **self._origin._asdict())

    async def _linger(self, head: Head | None) -> None:
        """Closing on an unread body would reset the connection, and the client would never see our reply."""
        if head is None or b"content-length" in head.values or b"transfer-encoding" in head.values:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self._client.read():
                        pass

    def _action(self, head: Head) -> Action:
        target, origin = head.target.decode("latin-1"), self._origin
        named = []
        try:
            if match := _ABSOLUTE.fullmatch(target):
                scheme = match[1].lower()
                named.append(hosts.parse_authority(match[2], hosts.WEB_PORTS[scheme]))
                origin = origin or Origin(scheme, *named[0])
                target = match[3] if match[3].startswith("/") else "/" + match[3]
            # TRACE would echo the headers that the gateway adds.
            if origin is None or not target.startswith("/") or "#" in target or head.method == "TRACE":
                raise BadMessage("its method or target is not one that the gateway passes")
            if b"host" in head.values:
                named.append(hosts.parse_authority(head.values[b"host"].decode("latin-1"), origin.port))
        except ValueError as error:
            raise BadMessage(str(error)) from None
        other = next((hosts.authority(*name) for name in named if name != origin[1:]), None)
        overridden = any(name in head.values for name in _METHOD_OVERRIDES) or "_method=" in target
        return Action(
            kind="host_port" if hosts.is_localhost(origin.host) else "http",
            compartment=self._compartment,
            scheme=origin.scheme,
            host=origin.host,
            port=origin.port,
            method=head.method,
            target=target,
            carries_more=bool(head.length(0)) or head.wants_websocket or overridden,
            other_name=other,
        )

    async def _reach(self, action: Action) -> Permit | None:
        """Get permission and a connection. The sandbox's own localhost needs only the second."""
        origin = Origin(action.scheme, action.host, action.port)
        if self._server and self._reached:
            if self._reached[0] != origin or self._server.ended or self._server.has_data:
                self._hang_up()
            elif (known := self._reached[1]) is not None:
                return await self._judge.permit(action, known)
            else:
                return None
        if server := await self._local(action.compartment, action.host, action.port):
            self._server, self._reached = server, (origin, None)
            return None
        permit = await self._judge.permit(action)
        self._server = await self._upstream.dial(action, permit.addresses)
        self._reached = origin, permit.addresses
        return permit

    def _request_head(self, head: Head, action: Action, permit: Permit | None) -> bytes:
        target, headers = action.target, head.passed_on()
        if permit and (preset := permit.decision.scrub):
            target = preset.scrub(target)
            headers = [header for header in headers if header[0].lower() in KEPT_HEADERS]
            headers.append((b"User-Agent", b"git/fumehood" if preset.preset == "github" else b"fumehood"))
        elif head.wants_websocket:
            headers += _UPGRADE
        if action.scheme == "http" and (proxy := self._upstream.proxy_for(action)):
            target = action.origin + target
            headers += proxy.headers
        host = (b"Host", action.origin.partition("://")[2].encode())
        start = f"{action.method} {target} HTTP/1.1".encode("latin-1")
        return messages.encode_head(start, [host, *headers, *messages.framing(head, head.length(0))])

    async def _exchange(self, head: Head, action: Action) -> bool:
        permit = await self._reach(action)
        server, length = self._server, head.length(0)
        assert server
        server.write(self._request_head(head, action, permit))
        # The body flows while we wait, because a server may answer early or ask for it with a 100.
        upload = asyncio.create_task(self._upload(server, length)) if length else None
        watched = permit is not None and not action.is_read
        reply = None
        try:
            reply = await self._final_reply(server, head)
            if watched:
                self._judge.report("outcome", action, outcome="answered", status=reply.status)
            if reply.status == 101:
                await self._switch(server, head, reply)
                return False
            reusable = await self._pass_reply(server, head, reply)
            return reusable and (upload is None or (upload.done() and upload.result() is None))
        except (BadMessage, ConnectionError) as error:
            if upload and upload.done() and isinstance(problem := upload.result(), BadMessage):
                raise problem from None
            if isinstance(error, BadMessage):
                raise Unreachable(f"the reply of {action.origin} is not valid HTTP: {error}") from None
            self._client.abort()  # as the server did to us; whether to try again is the client's choice
            return False
        finally:
            if upload:
                upload.cancel()
            if watched and reply is None:
                self._judge.report("outcome", action, outcome="unknown")

    async def _upload(self, server: Connection, length: int) -> Exception | None:
        body = messages.read_body(self._client, length)
        try:
            await messages.send_message(server, b"", body, chunked=length == messages.CHUNKED, together=True)
        except (BadMessage, ConnectionError) as error:
            if not server.ended:
                server.abort()
            return error
        return None

    async def _final_reply(self, server: Connection, request: Head) -> Head:
        while reply := await messages.read_head(server, request=False):
            if reply.status >= 200 or reply.status == 101:
                return reply
            if not request.old:
                await self._client.send(_reply_head(reply, []))
        raise ConnectionResetError

    async def _switch(self, server: Connection, request: Head, reply: Head) -> None:
        if not (request.wants_websocket and reply.wants_websocket):
            raise BadMessage("it switches to a protocol that was not asked for")
        self._client.write(_reply_head(reply, _UPGRADE))
        await self._client.join(server)

    async def _pass_reply(self, server: Connection, request: Head, reply: Head) -> bool:
        stated = reply.length(messages.UNTIL_CLOSE)
        length = 0 if request.method == "HEAD" or reply.status in (204, 304) else stated
        chunked = length < 0 and not request.old
        stays = request.keeps_alive
        framing = messages.framing(reply, messages.CHUNKED if chunked else 0)
        head = _reply_head(reply, framing if stays else framing + _CLOSE)
        self._answering = True
        body = messages.read_body(server, length)
        together = length > 0 and server.has_data
        await messages.send_message(self._client, head, body, chunked=chunked, together=together)
        if not reply.keeps_alive or length == messages.UNTIL_CLOSE:
            self._hang_up()
        return stays


def _reply_head(reply: Head, ours: messages.Headers) -> bytes:
    return messages.encode_head(b"HTTP/1.1 %d %s" % (reply.status, reply.phrase), reply.passed_on() + ours)
