"""One page: opening it, reading it, and taking its picture."""

import asyncio
import contextlib
import functools
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fumehood.browser.chromium import VIEWPORT, Chromium, ProtocolError
from fumehood.errors import BrowserError, FumehoodError, RefusedError, UsageError
from fumehood.gateway.clock import Clock
from fumehood.gateway.messages import OWN_HEADER
from fumehood.text import harmless, one_line

_T = TypeVar("_T")
_TALLEST_PICTURE = 16384
_SETTLE_SECONDS = 2  # a page that polls must not hold us for ever


class Observation(msgspec.Struct, frozen=True):
    """Page content, which is not to be trusted."""

    url: str
    title: str
    text: str


def check_url(url: str) -> None:
    if not isinstance(url, str) or not re.fullmatch(
        r"https?://[^\s/?#]+[^\x00-\x1f\ud800-\udfff]*", url, re.IGNORECASE
    ):
        raise UsageError(
            f"{one_line(repr(url))} is not a web address; give one that starts with http:// or https://"
        )


@functools.cache
def _script() -> str:
    return Path(__file__).with_name("markdown.js").read_text()


def _checked(value: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise BrowserError("the page could not be read; try again, or open a new one") from None


class Tab:
    def __init__(self, chromium: Chromium, target: str, session: str) -> None:
        self.url = "about:blank"
        self.status: int | None = None
        self._chromium = chromium
        self._target = target
        self._session = session
        self._error: FumehoodError | None = None
        self._gateway_reply: str | None = None
        self._loading = False
        self._requests: set[str] = set()
        self._changed = asyncio.Event()
        chromium.listeners[session] = self._event

    @classmethod
    async def create(cls, chromium: Chromium) -> "Tab":
        target = _checked(
            (await chromium.call("Target.createTarget", url="about:blank")).get("targetId"), str
        )
        attached = await chromium.call("Target.attachToTarget", targetId=target, flatten=True)
        tab = cls(chromium, target, _checked(attached.get("sessionId"), str))
        await asyncio.gather(*(tab._call(f"{domain}.enable") for domain in ("Page", "Network", "Inspector")))
        return tab

    async def _call(self, method: str, **params: Any) -> dict[str, Any]:
        if self._error:
            raise self._error.with_traceback(None)
        return await self._chromium.call(method, self._session, **params)

    def _event(self, name: str, params: dict[str, Any]) -> None:
        main = params.get("frameId") == self._target
        if name in ("Page.frameStartedLoading", "Page.frameStoppedLoading") and main:
            self._loading = name == "Page.frameStartedLoading"
        elif name == "Page.frameNavigated" and params["frame"]["id"] == self._target:
            self.url = harmless(params["frame"].get("unreachableUrl") or params["frame"]["url"])
        elif name == "Network.requestWillBeSent" and params.get("type") in ("Fetch", "XHR"):
            if len(self._requests) < 1000:
                self._requests.add(params["requestId"])
        elif name in ("Network.loadingFinished", "Network.loadingFailed"):
            self._requests.discard(params["requestId"])
        elif name == "Network.responseReceived" and main and params["type"] == "Document":
            self.status = int(params["response"]["status"])
            self._gateway_reply = params["response"]["headers"].get(OWN_HEADER.decode())
        elif name == "Page.javascriptDialogOpening":
            self._chromium.background(self._dismiss())
        elif name in ("Inspector.targetCrashed", "Inspector.detached", "ended"):
            cause = self._chromium.recent_limit() or "it crashed or was closed"
            self._error = self._chromium.error or BrowserError(f"the page has ended: {cause}; open a new one")
            self._chromium.fail_calls(self._error, self._session)
        self._changed.set()

    async def _dismiss(self) -> None:
        with contextlib.suppress(BrowserError):
            await self._call("Page.handleJavaScriptDialog", accept=False)

    async def _until_quiet(self, seconds: float, *, requests: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while (self._loading or (requests and self._requests)) and not self._error:
                    self._changed.clear()
                    await self._changed.wait()

    async def navigate(self, url: str, timeout: float, clock: Clock) -> None:
        check_url(url)
        self._requests.clear()
        self._gateway_reply = None
        deadline = clock.now() + timeout
        try:
            async with clock.timeout(timeout):
                reply = await self._call("Page.navigate", seconds=None, url=url)
        except TimeoutError:
            raise BrowserError(
                f"{one_line(url)} did not answer within {timeout:g} s; check its server"
            ) from None
        problem = reply.get("errorText")
        if problem and problem != "net::ERR_HTTP_RESPONSE_CODE_FAILURE":
            hint = (
                "; it may be a download"
                if problem == "net::ERR_ABORTED"
                else "; check the address and its server"
            )
            raise BrowserError(f"{one_line(url)} could not be opened: {one_line(str(problem))}{hint}")
        await self._until_quiet(deadline - clock.now(), requests=False)
        await self._until_quiet(_SETTLE_SECONDS, requests=True)
        if self._gateway_reply:
            said = (
                _checked(await self._evaluate("document.body.innerText"), str)
                .strip()
                .removeprefix("fumehood: ")
            )
            raise (RefusedError if self._gateway_reply == "refused" else BrowserError)(one_line(said, 1000))

    async def _evaluate(self, expression: str) -> object:
        """In a script world of our own, where the page cannot replace a built-in."""
        for _ in range(3):
            try:
                world = await self._call(
                    "Page.createIsolatedWorld", frameId=self._target, worldName="fumehood"
                )
                context = world.get("executionContextId")
                reply = await self._call(
                    "Runtime.evaluate", expression=expression, contextId=context, returnByValue=True
                )
                return _checked(reply.get("result"), dict[str, object]).get("value")
            except ProtocolError:  # the page has moved on to another document
                await self._until_quiet(_SETTLE_SECONDS, requests=False)
        raise BrowserError("the page keeps navigating, so it could not be read; try again")

    async def observe(self) -> Observation:
        seen = _checked(await self._evaluate(_script()), Observation)
        self.url = one_line(seen.url, 8000)
        return Observation(self.url, one_line(seen.title), harmless(seen.text))

    async def screenshot(self, *, full_page: bool) -> bytes:
        area: dict[str, Any] = {}
        if full_page:
            height = _checked(await self._evaluate("document.documentElement.scrollHeight"), int)
            clip = {"x": 0, "y": 0, "width": VIEWPORT[0], "height": min(height, _TALLEST_PICTURE), "scale": 1}
            area = {"clip": clip, "captureBeyondViewport": True}
        reply = await self._call("Page.captureScreenshot", format="png", optimizeForSpeed=True, **area)
        return _checked(reply.get("data"), bytes)

    async def close(self) -> None:
        self._chromium.listeners.pop(self._session, None)
        self._error = self._error or BrowserError("the page is closed; open a new one")
        with contextlib.suppress(BrowserError):
            await self._chromium.call("Target.closeTarget", targetId=self._target)
