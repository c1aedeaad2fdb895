"""One allowed request: sent on, and its reply streamed back."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from fumehood.gateway import messages, replies, sockets
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.credentials import Credentials
from fumehood.gateway.judge import Judge, Passage, Refused
from fumehood.gateway.messages import BadMessage, Head, Headers
from fumehood.gateway.pump import pump
from fumehood.gateway.streams import Connection
from fumehood.gateway.tokens import Meter
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.gateway.writes import Write
from fumehood.policy.actions import Action
from fumehood.policy.payload import media_type
from fumehood.policy.services import Service

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_CLOSE = [(b"Connection", b"close")]


class Exchange:
    def __init__(
        self,
        judge: Judge,
        bodies: Bodies,
        client: Connection,
        server: Connection,
        head: Head,
        action: Action,
        passage: Passage | None,
        service: Service | None,
    ) -> None:
        """With no `passage`, the server is the sandbox's own."""
        self.answering = False  # the reply has begun, so it is too late for one of ours
        self.server_reusable = False
        self._judge = judge
        self._bodies = bodies
        self._client = client
        self._server = server
        self._head = head
        self._action = passage.action if passage else action
        self._passage = passage
        self._service = service
        self._filtered = service if service and replies.is_filtered(service) else None
        self._write = Write(judge, passage) if passage and passage.decision.writes else None
        self._meter = Meter(judge, self._action) if passage and service and service.model_api else None
        self._trading = service if service and service.trades_at(action.method, action.path) else None

    async def _outgoing(self, credentials: Credentials) -> tuple[str, Headers]:
        head, payload = self._head, self._action.payload
        target, headers = self._action.target, list(self._action.headers)
        if self._passage and (preset := self._passage.decision.scrub):
            target = preset.scrub(target)
            headers = [header for header in headers if header[0].lower() in preset.headers]
            headers.append((b"User-Agent", b"git/fumehood" if preset.preset == "github" else b"fumehood"))
        elif head.wants_websocket:
            # With no extension agreed, no message is compressed, so each can be searched.
            headers = [each for each in headers if each[0].lower() != b"sec-websocket-extensions"] + _UPGRADE
        if self._filtered:
            headers = replies.readable(headers)
        if service := self._service:
            target, headers = await credentials.apply(service, target, headers, trading=bool(self._trading))
            if service.idempotency_key and self._write:
                name = service.idempotency_key.encode()
                key = self._write.idempotency_key(head.values.get(name.lower(), b"").decode("latin-1"))
                headers = [
                    *(each for each in headers if each[0].lower() != name.lower()),
                    (name, key.encode("latin-1")),
                ]
        if payload and self._action.has_body:
            headers = [header for header in headers if header[0].lower() != b"expect"]
            return target, [*headers, (b"Content-Length", b"%d" % len(payload.body))]
        return target, headers + messages.framing(head, head.length(0))

    async def run(self, upstream: Upstream, credentials: Credentials) -> bool:
        """Whether the client's connection can take another request."""
        action, client = self._action, self._client
        start = upstream.request_head(action, *await self._outgoing(credentials))
        length = 0 if action.payload else self._head.length(0)
        body = action.payload.body if action.payload else b""
        if self._passage:
            await self._passage.sending(len(start) + len(body) + max(length, 0))
        if action.approved and client.ended:
            raise Unreachable("the request was not sent: its sender had left")
        if self._meter and action.has_body:
            self._meter.begin(action)
        metering = contextlib.closing(self._meter) if self._meter else contextlib.nullcontext()
        with self._write or contextlib.nullcontext(), metering:
            self._server.write(start + body)
            # The body flows while we wait, because a server may answer early or ask for it with a 100.
            upload = asyncio.create_task(self._upload(length)) if length else None
            if self._write:
                client.gone.add_done_callback(self._write.in_doubt)
            try:
                stays = await self._answer(credentials)
                return stays and (upload is None or (upload.done() and upload.result() is None))
            except (BadMessage, ConnectionError) as error:
                if upload and upload.done() and isinstance(problem := upload.result(), BadMessage | Refused):
                    raise problem from None
                if isinstance(error, BadMessage):
                    raise Unreachable(f"the reply of {action.origin} is not valid HTTP: {error}") from None
                client.abort()  # as the server did to us; whether to try again is the client's choice
                return False
            finally:
                if upload:
                    upload.cancel()
                if self._write:
                    client.gone.remove_done_callback(self._write.in_doubt)

    async def _upload(self, length: int) -> Exception | None:
        chunked = length == messages.CHUNKED

        async def judged() -> AsyncIterator[bytes]:
            async for data in messages.read_body(self._client, length):
                if self._passage:
                    await self._passage.sending(len(data) if chunked else 0)
                if self._write:
                    self._write.streamed(data)
                yield data

        try:
            await messages.send_message(self._server, b"", judged(), chunked=chunked, together=True)
        except (BadMessage, Refused, ConnectionError) as error:
            if not self._server.ended:
                self._server.abort()
            return error
        return None

    async def _next_reply(self) -> Head:
        if (reply := await messages.read_head(self._server, request=False)) is None:
            raise ConnectionResetError
        if self._service and self._service.is_private:
            self._judge.mark_private(self._action.origin)
        if self._filtered:
            replies.masked_head(self._judge.job.masker, reply)
        return reply

    async def _answer(self, credentials: Credentials) -> bool:
        while (reply := await self._next_reply()).status < 200 and reply.status != 101:
            if not self._head.old:
                await self._client.send(_reply_head(reply, []))
        if self._write:
            self._write.answered(reply.status)
        if self._service and reply.status == 401:
            credentials.rejected(self._service)
        if self._meter and reply.status >= 300:
            self._meter.free()
        if reply.status != 101:
            trading = self._trading if reply.status < 300 else None
            return await self._pass_reply(
                reply, functools.partial(credentials.traded, trading) if trading else None
            )
        if not (self._head.wants_websocket and reply.wants_websocket):
            raise BadMessage("it switches to a protocol that was not asked for")
        self.answering = True
        self._client.write(_reply_head(reply, _UPGRADE))
        await (self._pass_socket(self._passage) if self._passage else self._client.join(self._server))
        return False

    async def _pass_socket(self, passage: Passage) -> None:
        judge, client, server, meter = self._judge, self._client, self._server, self._meter
        inbound = outbound = None
        if self._filtered:
            inbound = sockets.inbound(self._filtered, judge.job.masker, server, self._bodies, meter)
        if meter:
            outbound = sockets.model_calls(judge, passage, client, self._bodies, meter)
        await pump(passage, client, server, inbound, outbound)

    async def _counted(self, body: AsyncIterator[bytes], passage: Passage) -> AsyncIterator[bytes]:
        async for data in body:
            passage.receiving(len(data))
            yield data

    async def _pass_reply(self, reply: Head, edit: replies.Edit | None) -> bool:
        request, passage = self._head, self._passage
        length = stated = reply.length(messages.UNTIL_CLOSE)
        bodiless = request.method == "HEAD" or reply.status in (204, 304)
        body = messages.read_body(self._server, 0 if bodiless else length)
        if passage and length and not bodiless:
            if self._service and self._service.content_types is not None:
                passage.replied(media_type(reply.values.get(b"content-type", b"").decode("latin-1")))
            if self._filtered:
                body, length = await replies.filtered(
                    self._filtered, self._judge.job.masker, reply, body, length, self._bodies, edit
                )
            if self._meter and self._action.has_body:
                body = self._meter.reply(body)
            if length < 0:
                body = self._counted(body, passage)
            else:
                passage.receiving(length)
        chunked = length < 0 and not bodiless and not request.old
        framing = (
            [(b"Content-Length", b"%d" % length)]
            if length >= 0
            else [(b"Transfer-Encoding", b"chunked")] * chunked
        )
        head = _reply_head(reply, framing if request.keeps_alive else framing + _CLOSE)
        self.answering = True
        together = length > 0 and self._server.has_data
        await messages.send_message(self._client, head, body, chunked=chunked, together=together)
        self.server_reusable = reply.keeps_alive and (bodiless or stated != messages.UNTIL_CLOSE)
        return request.keeps_alive


def _reply_head(reply: Head, ours: Headers) -> bytes:
    return messages.encode_head(b"HTTP/1.1 %d %s" % (reply.status, reply.phrase), reply.passed_on() + ours)
