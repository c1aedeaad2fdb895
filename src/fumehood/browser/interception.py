"""Puts the requests of an outside browser to the gateway's judge, as the relay does for the confined one.

Requests are held on the browser's own session. A page's session would not do: when the page closes,
Chromium sends whatever that session still held. A held request names its frame and not its context, so
we keep track of which frames are ours.
"""

import asyncio
import base64
import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fumehood.browser.authority import action_at
from fumehood.browser.browser import Browser
from fumehood.browser.devtools import checked
from fumehood.errors import BrowserError
from fumehood.gateway import bodies, messages, replies
from fumehood.gateway.judge import Judge, Passage, Refused
from fumehood.gateway.messages import BadMessage, Head
from fumehood.gateway.requests import action_of, service_at
from fumehood.gateway.upstream import Unreachable
from fumehood.gateway.writes import Write
from fumehood.policy.actions import Action, Decision
from fumehood.policy.model import Policy
from fumehood.policy.payload import Payload
from fumehood.policy.services import Service

_MOST_HELD = 1000  # requests at a time
_MOST_FRAMES = 200_000  # none is forgotten, since a request can outlive its frame
_REPLY_SECONDS = 300  # Chromium does not say so when a page gives up on a request


class _Part(msgspec.Struct):
    data: bytes | None = msgspec.field(name="bytes", default=None)


class _Request(msgspec.Struct, rename="camel"):
    url: str
    method: str
    headers: dict[str, str]
    has_post_data: bool = False
    post_data_entries: list[_Part] = []

    def body(self) -> bytes | None:
        """None if the browser does not show all of it, as with a stream or a file on its disk."""
        parts = [part.data for part in self.post_data_entries]
        if None in parts or (self.has_post_data and not parts):
            return None
        return b"".join(filter(None, parts))

    def head(self, length: int) -> Head:
        head = Head()
        head.method, head.target = self.method, self.url.encode()
        for name, value in self.headers.items():
            head.on_header(name.encode(), value.encode())
        head.values[b"content-length"] = b"%d" % length
        return head


def _needs_gateway(policies: Sequence[Policy], service: Service | None, decision: Decision) -> str | None:
    """What the policy asks for here that takes a gateway in the request's path."""
    if service and (service.has_credentials or service.headers or service.query or service.idempotency_key):
        return "add this service's credentials or headers"
    if service and (replies.is_filtered(service) or service.content_types is not None):
        return "filter this service's replies"
    if decision.scrub:
        return "strip a request down to what its preset allows"
    budgets = [policy.network.max_bytes_in for policy in policies] + [service and service.max_bytes_in]
    return "count replies for max_bytes_in" if any(each is not None for each in budgets) else None


def _beyond(what: str) -> Decision:
    return Decision("deny", "outside-browser", f"an outside browser cannot {what}; use the local provider")


class Interception:
    def __init__(self, browser: Browser, judge: Judge) -> None:
        self._browser = browser
        self._devtools = browser.devtools
        self._judge = judge
        self._secrets = browser.authority.secrets
        self._frames: set[str] = set()  # and workers
        self._held: dict[str, asyncio.Task[None]] = {}
        self._replies: dict[str, asyncio.Future[int | None]] = {}
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        self._devtools.overhear = self._hear
        self._devtools.listeners["interception"] = lambda *_: self._end()  # it hears only the end
        await self._devtools.call("Fetch.enable")

    def _end(self) -> None:
        if not self._gone.done():
            self._gone.set_result(None)
        for task in self._held.values():
            task.cancel()

    def _claim(self, frame: str) -> None:
        self._frames.add(frame)
        if len(self._frames) > _MOST_FRAMES:
            self._devtools.end(BrowserError("the pages have made too many frames; open a new page"))

    def _hear(self, session: str, name: str, params: dict[str, Any]) -> None:
        """Only our own targets' sessions have any events enabled."""
        if name == "Target.attachedToTarget" and self._browser.in_context(params["targetInfo"]):
            self._attached(params["sessionId"], params["targetInfo"])
        elif name == "Page.frameAttached":
            self._claim(params["frameId"])
        elif name == "Network.webSocketCreated":
            action = action_at(params["url"].replace("ws", "http", 1), method="GET", target="/", upgrade=True)
            self._judge.refusal(replace(action, kind="http"), _beyond("have its WebSockets judged"))
        elif name == "Network.requestWillBeSent" and params.get("type") == "Prefetch":
            self._prefetched(params["request"])
        elif name == "Fetch.requestPaused":
            self._paused(session, params["requestId"], params)

    def _prefetched(self, reported: object) -> None:
        """Chromium holds none of these. They start only if a window shows, against our wish."""
        try:
            request = checked(reported, _Request)
            action = action_of(request.head(0), self._judge.policies, "browser", None)
        except BadMessage, BrowserError:
            self._devtools.end(BrowserError("a page prefetched an unreadable address; open a new one"))
            return
        action = replace(action, secrets=self._secrets.typed_in(request.url.encode()))
        if self._judge.preview(action).allowed:
            self._judge.report("browser.prefetch", action)
            return
        reason = (
            f"a page made the outside browser prefetch from {action.origin}, which the policy does not allow "
            "and interception cannot stop; its pages were closed. Use the local provider for this site"
        )
        self._judge.report("browser.prefetch", action, reason=reason)
        self._devtools.end(BrowserError(reason))

    def _attached(self, session: str, target: dict[str, Any]) -> None:
        self._claim(target["targetId"])
        if target["type"] in ("page", "iframe"):
            # A request stops there first, which shows its frame to be ours even if the renderer's word is late.
            self._devtools.send("Fetch.enable", session)

    def _paused(self, session: str, ident: str, params: dict[str, Any]) -> None:
        if session:
            self._claim(params["frameId"])
        is_reply = "responseStatusCode" in params or "responseErrorReason" in params
        if is_reply and (reply := self._replies.pop(ident, None)) and not reply.done():
            reply.set_result(params.get("responseStatusCode"))
        if session or is_reply or params["frameId"] not in self._frames:
            self._devtools.send("Fetch.continueRequest", session, requestId=ident)
        elif len(self._held) >= _MOST_HELD:
            self._devtools.send("Fetch.failRequest", requestId=ident, errorReason="BlockedByClient")
        else:
            task = self._held[ident] = self._browser.background(self._serve(ident, params["request"]))
            task.add_done_callback(lambda _: self._held.get(ident) is task and self._held.pop(ident))

    async def _serve(self, ident: str, reported: object) -> None:
        try:
            await self._let_go(ident, await self._permit(checked(reported, _Request)))
        except Refused as refusal:
            self._answer(ident, 403, str(refusal))
        except (BadMessage, BrowserError) as error:
            self._answer(ident, 400, f"the request was not sent: {error}")
        except Unreachable as error:
            self._answer(ident, 502, str(error))

    async def _permit(self, request: _Request) -> Passage:
        judge, body = self._judge, request.body()
        head = request.head(1 if body is None else len(body))
        action = action_of(head, self._judge.policies, "browser", None)
        service = service_at(self._judge.policies, action.host, action.port)
        if body is None or len(body) > bodies.LARGEST:
            raise judge.refusal(action, _beyond("send a body that is hidden from us or over 32MiB"))
        encoded = head.values.get(b"content-encoding", b"identity").lower() != b"identity"
        sent = b"\n".join([head.target, *(value for _, value in action.headers), body])
        action = replace(
            action,
            payload=Payload(action.target.partition("?")[2], action.content_type, body, encoded=encoded),
            secrets=self._secrets.typed_in(sent),
        )
        if judge.describe and (not action.is_read or judge.preview(action).verdict == "ask"):
            action = await judge.describe(action)
        self._check(action, service, judge.preview(action))  # before the owner is asked in vain
        try:
            passage = await judge.permit(action, self._gone)
        except Unreachable as error:
            judge.report("failure", action, reason=str(error))
            raise
        self._check(action, service, passage.decision)
        await passage.sending(len(sent))
        if service and service.is_private:
            judge.mark_private(action.origin)
        return passage

    def _check(self, action: Action, service: Service | None, decision: Decision) -> None:
        if decision.verdict != "deny" and (what := _needs_gateway(self._judge.policies, service, decision)):
            raise self._judge.refusal(action, _beyond(what))

    async def _let_go(self, ident: str, passage: Passage) -> None:
        if not passage.decision.writes:
            self._devtools.send("Fetch.continueRequest", requestId=ident)
            return
        reply = self._replies[ident] = asyncio.get_running_loop().create_future()
        write = Write(self._judge, passage)
        try:
            with contextlib.suppress(TimeoutError, BrowserError), write:
                await self._devtools.call("Fetch.continueRequest", requestId=ident, interceptResponse=True)
                async with asyncio.timeout(_REPLY_SECONDS):
                    if status := await reply:
                        write.answered(status)
        finally:
            if self._replies.get(ident) is reply:
                del self._replies[ident]

    def _answer(self, ident: str, status: int, text: str) -> None:
        start, gap, body = messages.own_reply(status, self._browser.masker.text(text)).partition(b"\r\n\r\n")
        headers = messages.parse_head(start + gap, request=False).headers
        self._devtools.send(
            "Fetch.fulfillRequest",
            requestId=ident,
            responseCode=status,
            responseHeaders=[{"name": name.decode(), "value": value.decode()} for name, value in headers],
            body=base64.b64encode(body).decode(),
        )
