"""One tab: its sessions and events, loading, and waiting for what an action has started."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fumehood.browser.chromium import VIEWPORT
from fumehood.browser.devtools import ProtocolError, checked
from fumehood.browser.frames import WORLD, Frame, Frames, scripts
from fumehood.browser.reading import Raw, Reader, Reading
from fumehood.errors import BrowserError, FumehoodError, RefusedError, UsageError
from fumehood.gateway.messages import OWN_HEADER
from fumehood.text import one_line

if TYPE_CHECKING:
    from fumehood.browser.browser import Browser

SETTLE_SECONDS = 5  # for what an action has started, which may be a stream that never ends
_LOAD_SECONDS = 30
_SETTLE_AT_LOAD_SECONDS = 2
_TALLEST_PICTURE = 16384
_MOST_EVENTS, _MOST_REQUESTS = 200, 2000
_SHOWN_SCHEMES = ("http:", "https:", "about:", "blob:", "data:", "chrome-error:")


def check_url(url: str) -> None:
    if not isinstance(url, str) or not re.fullmatch(r"(?i)https?://[^\s/?#]+[^\x00-\x1f\ud800-\udfff]*", url):
        raise UsageError(
            f"{one_line(repr(url))} is not a web address; give one that starts with http:// or https://"
        )


class Tab:
    def __init__(self, browser: Browser, target: str, session: str, opener: Tab | None) -> None:
        self.browser = browser
        self.devtools = browser.devtools
        self.session = session
        self.opener = opener
        self.frames = Frames(browser.devtools, target)
        self.status: int | None = None
        self.error: FumehoodError | None = None
        self.origins: deque[str] = deque(opener.origins if opener else (), maxlen=10)  # where it has been
        self.events: deque[str] = deque(maxlen=_MOST_EVENTS)  # not yet told
        self.log: deque[str] = deque(maxlen=_MOST_EVENTS)
        self.seen: tuple[object, list[str]] | None = None  # the document last observed, and its lines
        self.seen_url = ""
        self.accepting: bool | str = False  # how the present action answers a dialog
        self.on_event: Callable[[str, str, dict[str, Any]], None] | None = None
        self.turn = asyncio.Lock()
        self._sessions: set[str] = set()
        self._gateway_reply: str | None = None
        self._requests: dict[str, str] = {}
        self._changed = asyncio.Event()
        if browser.viewport != VIEWPORT or not browser.guest:
            width, height = browser.viewport
            size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            self.devtools.send("Emulation.setDeviceMetricsOverride", session, **size)
        self.ready: asyncio.Future[Any] = self._attach(session)
        if browser.guest:
            browser.release(session)
        else:
            self.ready = asyncio.gather(
                self.ready, browser.background(browser.release_minimised(session, target))
            )
            self.ready.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.devtools.send("Emulation.setFocusEmulationEnabled", session, enabled=True)

    @property
    def url(self) -> str:
        return one_line(self.browser.masker.text(self.frames.main.url or "about:blank"), 8000)

    @property
    def origin(self) -> str:
        return self.frames.main.shown_origin

    def _attach(self, session: str) -> asyncio.Future[dict[str, Any]]:
        """The target waits until it is released, by when our scripts are in place."""
        send, (ours, pages) = self.devtools.send, scripts()
        self._sessions.add(session)
        self.devtools.listeners[session] = lambda name, params: self._hear(session, name, params)
        listening = send("Page.enable", session)
        for domain in ("Runtime", "Inspector"):
            send(f"{domain}.enable", session)
        send("Network.enable", session, maxPostDataSize=1, maxTotalBufferSize=1, maxResourceBufferSize=1)
        send(
            "Page.addScriptToEvaluateOnNewDocument",
            session,
            source=ours,
            worldName=WORLD,
            runImmediately=True,
        )
        send("Page.addScriptToEvaluateOnNewDocument", session, source=pages, runImmediately=True)
        send("Page.setInterceptFileChooserDialog", session, enabled=True)
        return listening

    def tell(self, event: str) -> None:
        line = one_line(self.browser.masker.text(event), 300)
        self.events.append(line)
        self.log.append(line)

    def _hear(self, session: str, name: str, params: dict[str, Any]) -> None:
        self._changed.set()
        if self.on_event:
            self.on_event(session, name, params)
        if name.startswith("Network."):
            self._hear_network(name, params)
        elif name == "Target.attachedToTarget":
            self._attach_child(params["sessionId"], params["targetInfo"])
        elif name == "Target.detachedFromTarget":
            self._drop(params["sessionId"], ProtocolError("the frame has gone"))
        elif name == "Runtime.consoleAPICalled" and params["type"] in ("error", "assert"):
            self.tell(
                "Console error: "
                + " ".join(str(each.get("value", each.get("description"))) for each in params["args"])
            )
        elif name == "Runtime.exceptionThrown":
            details = params["exceptionDetails"]
            self.tell(
                f"Console error: {details['text']} {details.get('exception', {}).get('description', '')}"
            )
        elif name == "Page.javascriptDialogOpening":
            self._answer_dialog(session, params["type"], params["message"], params.get("defaultPrompt", ""))
        elif name == "ended" or (
            name in ("Inspector.targetCrashed", "Inspector.detached") and session == self.session
        ):
            cause = self.browser.recent_limit() or "it crashed or was closed"
            self.end(self.devtools.error or BrowserError(f"the page has ended: {cause}; open a new one"))
        elif name == "Inspector.targetCrashed":
            self.frames.hear(session, "Runtime.executionContextsCleared", {})
            self.devtools.fail_calls(ProtocolError("the frame has crashed"), session)
        else:
            self.frames.hear(session, name, params)
            if (origin := self.frames.main.origin) and (not self.origins or self.origins[-1] != origin):
                self.origins.append(origin)

    def _attach_child(self, session: str, target: dict[str, Any]) -> None:
        if target["type"] == "iframe":
            self.frames.get(target["targetId"], target.get("parentFrameId", "")).own_session = session
            self._attach(session)
            self.browser.release(session)
        else:
            self.devtools.send("Runtime.runIfWaitingForDebugger", session)

    def _hear_network(self, name: str, params: dict[str, Any]) -> None:
        if name == "Network.requestWillBeSent":
            request = params["request"]
            if len(self._requests) < _MOST_REQUESTS:
                self._requests[params["requestId"]] = f"{request['method']} {request['url']}"
            self.browser.authority.expect(self, params)
        elif name == "Network.responseReceived":
            response = params["response"]
            status, own = int(response["status"]), response["headers"].get(OWN_HEADER.decode())
            if params.get("frameId") == self.frames.main.id and params["type"] == "Document":
                self.status, self._gateway_reply = status, own
            if status >= 400 and (request := self._requests.pop(params["requestId"], None)):
                self.tell(
                    f"Failed request: {'refused by the policy' if own == 'refused' else f'status {status}'}: {request}"
                )
        elif name in ("Network.loadingFinished", "Network.loadingFailed"):
            request = self._requests.pop(params["requestId"], None)
            if request and name == "Network.loadingFailed" and not params.get("canceled"):
                self.tell(f"Failed request: {params['errorText']}: {request}")

    def _answer_dialog(self, session: str, kind: str, message: str, offered: str) -> None:
        accept = kind in ("alert", "beforeunload") or self.accepting is not False
        text = self.accepting if isinstance(self.accepting, str) else offered
        self.devtools.send("Page.handleJavaScriptDialog", session, accept=accept, promptText=text)
        if kind != "beforeunload":
            outcome = (
                "closed"
                if kind == "alert"
                else "accepted"
                if accept
                else "dismissed; to accept it, act again with accept=True"
            )
            self.tell(f"Dialog ({kind}, {outcome}): {message}")

    def _drop(self, session: str, error: FumehoodError) -> None:
        self._sessions.discard(session)
        self.devtools.listeners.pop(session, None)
        self.devtools.fail_calls(error, session)
        self.frames.lose(session)

    def end(self, error: FumehoodError) -> None:
        self.error = self.error or error
        for session in list(self._sessions):
            self._drop(session, self.error)
        self.browser.forget(self)
        self._changed.set()

    def check(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)

    async def call(self, method: str, **params: Any) -> dict[str, Any]:
        self.check()
        return await self.devtools.call(method, self.session, **params)

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """On the sandbox's clock, so that a wait for approval does not count."""
        if not condition():
            with contextlib.suppress(TimeoutError):
                async with self.browser.clock.timeout(seconds):
                    while not condition() and not self.error:
                        self._changed.clear()
                        await self._changed.wait()
        self.check()
        return bool(condition())

    def poke(self) -> None:
        self._changed.set()

    async def rehearse(self) -> None:
        """For a blank tab that waits in a pool."""
        if await self.until(lambda: self.frames.main.context, 1):
            with contextlib.suppress(ProtocolError):
                await self.frames.main.call(object, "rehearse")

    async def navigate(self, url: str, timeout: float) -> None:
        check_url(url)
        self.check()
        self._gateway_reply = None
        timeout *= self.devtools.slowness
        going = self.devtools.send("Page.navigate", self.session, url=url)
        going.add_done_callback(lambda _: self.poke())
        if not await self.until(going.done, timeout):
            self.devtools.send("Page.stopLoading", self.session)
            raise BrowserError(f"{one_line(url)} did not answer within {timeout:g} s; check its server")
        problem = going.result().get("errorText")
        if (
            problem
            and problem != "net::ERR_HTTP_RESPONSE_CODE_FAILURE"
            and not going.result().get("isDownload")
        ):
            raise BrowserError(
                f"{one_line(url)} could not be opened: {one_line(str(problem))}; check the address and its server"
            )
        await self.until(lambda: not self.frames.main.loading, timeout)

    @property
    def shows_gateway_reply(self) -> bool:
        return bool(self._gateway_reply)

    def raise_if_refused(self, lines: list[str]) -> None:
        if self._gateway_reply:
            said = " ".join(line for line in lines if line != "```").removeprefix("fumehood: ")
            raise (RefusedError if self._gateway_reply == "refused" else BrowserError)(one_line(said, 1000))

    async def _loaded(self) -> None:
        main = self.frames.main
        if not await self.until(lambda: not main.loading, _LOAD_SECONDS * self.devtools.slowness):
            self.tell("The page is still loading, and was stopped")
            await self.call("Page.stopLoading")
        await self.until(lambda: not any(frame.loading for frame in self.frames.all.values()), SETTLE_SECONDS)
        for frame in self.frames.all.values():
            frame.loading = False  # one that never finishes must not hold up every later action
        if not await self.until(lambda: main.context, 1):
            # Chromium stops announcing worlds when a page moves into the process of a frame that it had.
            for method in ("Runtime.disable", "Runtime.enable"):
                self.devtools.send(method, self.session)
            await self.until(lambda: main.context, 1)
        if main.url and not main.url.startswith(_SHOWN_SCHEMES):
            await self.close()
            raise RefusedError("only web pages can be shown; this tab has been closed")

    async def read(
        self, *, settle: Frame | None = None, with_items: bool = False, at_load: bool = False
    ) -> tuple[Reading, str]:
        """After `settle`'s frame has finished what an action started. Also gives whether a press hit its target."""
        outcome, seconds = "", _SETTLE_AT_LOAD_SECONDS if at_load else SETTLE_SECONDS
        for _ in range(10):
            if self.frames.main.loading or self.frames.main.context is None:
                await self._loaded()
                settle, seconds = settle and self.frames.main, _SETTLE_AT_LOAD_SECONDS
            first = None
            try:
                if settle:
                    first, outcome = await self._settle(settle, seconds)
                if any(frame.loading for frame in self.frames.all.values()):
                    was_main, first = self.frames.main.loading, None
                    await self._loaded()
                    settle, seconds = self.frames.main if was_main else None, _SETTLE_AT_LOAD_SECONDS
                    continue
                return await Reader(self.frames, self.browser.masker, with_items=with_items).read(
                    first
                ), outcome
            except ProtocolError:  # the document has been replaced
                self.check()
                settle, seconds = settle and self.frames.main, _SETTLE_AT_LOAD_SECONDS
                await self.until(lambda: self.frames.main.loading or self.frames.main.context, 1)
        raise BrowserError("the page keeps navigating, so it could not be read; try again")

    async def _settle(self, frame: Frame, seconds: float) -> tuple[Raw | None, str]:
        """A request that waits for approval is still the action's, however long that takes."""
        clock, first, outcome = self.browser.clock, None, ""
        deadline = clock.now() + seconds
        while True:
            piece = (
                deadline - clock.now()
            )  # the page's clock does not pause with ours, so we may go round again
            if frame.parent is None:
                first = await frame.call(Raw, "settleAndRead", piece * 1000)
                hit, finished = first.outcome.partition(" ")[::2]
            else:
                hit, finished = (await frame.call(str, "settle", piece * 1000)).partition(" ")[::2]
            outcome = outcome or hit
            if finished or deadline - clock.now() < 0.05:
                return first, outcome

    async def picture(self, *, full_page: bool = False, kind: str = "png") -> bytes:
        area: dict[str, Any] = {"quality": 70} if kind != "png" else {}
        if full_page:
            size = checked((await self.call("Page.getLayoutMetrics")).get("cssContentSize"), dict[str, float])
            clip = {
                "x": 0,
                "y": 0,
                "width": self.browser.viewport[0],
                "height": min(size.get("height", 1), _TALLEST_PICTURE),
                "scale": 1,
            }
            area |= {"clip": clip, "captureBeyondViewport": True}
        return checked(
            (await self.call("Page.captureScreenshot", format=kind, optimizeForSpeed=True, **area)).get(
                "data"
            ),
            bytes,
        )

    async def safe_picture(
        self, *, full_page: bool = False, kind: str = "png", dots: bool = False
    ) -> bytes | None:
        """None while a secret is on the page, before or after. With `dots`, a filled password field may be."""

        async def is_clear() -> bool:
            if not self.browser.masker:
                return True
            reading = await Reader(self.frames, self.browser.masker).read()
            return not (reading.shows_secret if dots else reading.holds_secret)

        picture = await self.picture(full_page=full_page, kind=kind) if await is_clear() else None
        return picture if picture and await is_clear() else None

    async def close(self) -> None:
        self.end(BrowserError("the page is closed; open a new one"))
        with contextlib.suppress(BrowserError):
            await self.devtools.call("Target.closeTarget", targetId=self.frames.main.id)
