"""One HTTP connection from inside: each request is read, judged, and given a server."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from fumehood.gateway import messages
from fumehood.gateway.bodies import Bodies, HeldBody
from fumehood.gateway.credentials import Credentials
from fumehood.gateway.exchange import Exchange
from fumehood.gateway.judge import Judge, Passage, Refused
from fumehood.gateway.messages import BadMessage, Head
from fumehood.gateway.planted import WATCHED_BYTES, Watched
from fumehood.gateway.requests import Origin, action_of, service_at
from fumehood.gateway.secrets import Secrets
from fumehood.gateway.streams import Connection
from fumehood.gateway.tools import Tools
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy.actions import Action, Compartment
from fumehood.policy.rules.service import needs_body
from fumehood.wire.frames import TOOLS_HOST

_LINGER_SECONDS, _BODY_SECONDS = 5, 1


class Parts(NamedTuple):
    """What all of a sandbox's connections share."""

    judge: Judge
    upstream: Upstream
    credentials: Credentials
    tools: Tools
    bodies: Bodies
    secrets: Secrets
    is_inside: Callable[[str, int], bool]
    # Opens a connection to the sandbox's own localhost, or gives None for a destination that is outside.
    local: Callable[[str, int], Awaitable[Connection | None]]


class Relay:
    def __init__(
        self, parts: Parts, client: Watched, compartment: Compartment, origin: Origin | None
    ) -> None:
        """With no `origin`, the client takes us for a proxy and names one in each request."""
        self._parts = parts
        self._judge = parts.judge
        self._client = client
        self._compartment = compartment
        self._origin = origin
        self._server: Connection | None = None
        self._reached: tuple[Origin, list[str] | None] | None = None  # no addresses: it is inside
        self._exchange: Exchange | None = None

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
        head = action = body = self._exchange = None
        self._client.next_request()
        try:
            if (head := await messages.read_head(self._client, request=True)) is None:
                return False
            action, body = (
                action_of(head, self._judge.policies, self._compartment, self._origin),
                HeldBody(self._parts.bodies, self._client, head),
            )
            self._client.bound_for("" if self._parts.is_inside(action.host, action.port) else action.host)
            if action.upgrade:
                self._client.expect_frames()
            return await (self._call_tool if action.host == TOOLS_HOST else self._forward)(head, action, body)
        except Refused as refusal:
            status, text = 403, str(refusal)
        except BadMessage as error:
            status, text = 400, f"the request was not sent: {error}"
        except Unreachable as error:
            status, text = 502, str(error)
        finally:
            if body:
                body.release()
            if not action:
                self._client.bound_for(self._origin.host if self._origin else "the proxy")
        if status != 403 and (about := action or self._bare_action()):
            self._judge.report("failure", about, reason=text)
        if self._exchange and self._exchange.answering:
            self._client.abort()  # so that half a reply is not taken for a whole one
        else:
            if status == 403 and body and not self._exchange:  # so that a planted credential in it is seen
                await body.pass_over(WATCHED_BYTES, _BODY_SECONDS)
            text = self._judge.job.masker.text(text)
            self._client.write(messages.own_reply(status, text, with_body=not head or head.method != "HEAD"))
            if not action or (action.has_body and (status == 400 or not (body and body.taken))):
                await self._linger()
        return False

    def _bare_action(self) -> Action | None:
        return (
            Action(kind="http", compartment=self._compartment, **self._origin._asdict())
            if self._origin
            else None
        )

    async def _linger(self) -> None:
        """Closing on an unread body would reset the connection, and the client would never see our reply."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._client.read():
                    pass

    async def _reach(self, action: Action, body: HeldBody) -> Passage | None:
        """Get permission and a connection. The sandbox's own localhost needs only the second."""
        origin = Origin(action.scheme, action.host, action.port)
        known = None
        if self._reached and self._is_usable(origin):
            if (known := self._reached[1]) is None:
                return None
        elif server := await self._parts.local(action.host, action.port):
            self._hang_up()
            self._server, self._reached = server, (origin, None)
            return None
        passage = await self._judge.permit(action, self._client.gone, known, body.load)
        if not self._is_usable(origin):  # also if the server hung up while the request was held
            self._hang_up()
            self._server = await self._judge.dial(action, passage.addresses)
            self._reached = origin, passage.addresses
        return passage

    def _is_usable(self, origin: Origin) -> bool:
        server = self._server
        return bool(
            server
            and self._reached
            and self._reached[0] == origin
            and not server.ended
            and not server.has_data
        )

    async def _forward(self, head: Head, action: Action, body: HeldBody) -> bool:
        service = service_at(self._judge.policies, action.host, action.port)
        if service and (needs_body(service, action) or action.line in self._judge.job.state.unknown):
            action = await body.load(action)
        if action.compartment == "browser":
            action = await self._with_context(action, body)
        passage = await self._reach(action, body)
        assert self._server
        self._exchange = Exchange(
            self._judge, self._parts.bodies, self._client, self._server, head, action, passage, service
        )
        stays = await self._exchange.run(self._parts.upstream, self._parts.credentials)
        if not self._exchange.server_reusable:
            self._hang_up()
        return stays

    async def _with_context(self, action: Action, body: HeldBody) -> Action:
        """What a browser's request holds, and where it comes from, wherever a rule could turn on that."""
        judge, secrets = self._judge, self._parts.secrets
        inside = self._parts.is_inside(action.host, action.port)
        if action.has_body and (secrets.were_typed or not inside):
            action = await body.load(action)
        if secrets.were_typed:
            sent = [
                action.target.encode("latin-1"),
                *(value for _, value in action.headers),
                action.payload.body if action.payload else b"",
            ]
            action = msgspec.structs.replace(action, secrets=secrets.typed_in(b"\n".join(sent)))
            if inside and (decision := judge.preview(action)).rule.startswith("secrets."):
                raise judge.refusal(action, decision)
        if judge.describe and not inside and (not action.is_read or judge.preview(action).verdict == "ask"):
            action = await judge.describe(action)
        return action

    async def _call_tool(self, head: Head, action: Action, body: HeldBody) -> bool:
        tools = self._parts.tools
        if (action.method, action.path, action.has_body, action.compartment) == ("GET", "/", False, "code"):
            status, answer = 200, tools.describe()
        else:
            status, answer = await tools.call(self._judge, await body.load(action), self._client.gone)
        await self._client.send(messages.json_reply(status, msgspec.json.encode(answer)))
        return head.keeps_alive
