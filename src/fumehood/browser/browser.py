"""One running browser and its tabs."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from fumehood.browser import downloads
from fumehood.browser.authority import Authority
from fumehood.browser.chromium import VIEWPORT
from fumehood.browser.devtools import DevTools, checked
from fumehood.browser.tab import Tab
from fumehood.errors import BrowserError
from fumehood.gateway.clock import Clock
from fumehood.isolation.guest import Guest
from fumehood.record.masker import Masker

MOST_TABS = 50
_ATTACH = {"autoAttach": True, "waitForDebuggerOnStart": True, "flatten": True}


class Surroundings(NamedTuple):
    """What the sandbox gives its browser. It outlasts a crash of the browser."""

    authority: Authority
    downloads: downloads.Downloads
    masker: Masker
    clock: Clock
    recent_limit: Callable[[], str]
    background: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    viewport: tuple[int, int] = VIEWPORT


class Browser:
    def __init__(self, devtools: DevTools, around: Surroundings, guest: Guest | None) -> None:
        """`guest` is the compartment that it runs in, if it is confined."""
        self.devtools = devtools
        self.guest = guest
        (
            self.authority,
            self.downloads,
            self.masker,
            self.clock,
            self.recent_limit,
            self.background,
            self.viewport,
        ) = around
        self.context: dict[str, str] = {}  # names the browser context, if it is not the default one
        self.apart: set[str] = set()  # browser contexts whose pages are never tabs
        self.tabs: dict[str, Tab] = {}  # by target, oldest first
        self.acting: Tab | None = None
        self._opening = 0
        self._attached = asyncio.Event()
        devtools.listeners[""] = self._hear

    async def start(self) -> None:
        behaviour = (
            {"behavior": "allowAndName", "downloadPath": downloads.FOLDER}
            if self.guest
            else {"behavior": "deny"}
        )
        self.devtools.send("Browser.setDownloadBehavior", eventsEnabled=True, **behaviour, **self.context)
        await self.devtools.call("Target.setAutoAttach", **_ATTACH)

    def release(self, session: str) -> asyncio.Future[dict[str, Any]]:
        """Let a new target run, once all that it starts will wait for us too."""
        self.devtools.send("Target.setAutoAttach", session, **_ATTACH)
        return self.devtools.send("Runtime.runIfWaitingForDebugger", session)

    async def release_minimised(self, session: str, target: str) -> None:
        """Interception never sees what a page's speculation rules prefetch, but Chromium prefetches only for
        a window that shows. The page, whose focus is emulated, is drawn all the same."""
        with contextlib.suppress(BrowserError):
            window = await self.devtools.call("Browser.getWindowForTarget", targetId=target)
            bounds = {"windowState": "minimized"}
            await self.devtools.call(
                "Browser.setWindowBounds", windowId=window.get("windowId"), bounds=bounds
            )
        self.release(session)

    def is_ours(self, target: dict[str, Any]) -> bool:
        """The owner's own script may have tabs here as well, and an outside browser has other users."""
        if target.get("browserContextId") in self.apart:
            return False
        if self.context:
            return target["type"] == "page" and self.in_context(target)
        return target["type"] == "page" and (self._opening > 0 or target.get("openerId") in self.tabs)

    def in_context(self, target: dict[str, Any]) -> bool:
        return target.get("browserContextId") == self.context.get("browserContextId")

    def _hear(self, name: str, params: dict[str, Any]) -> None:
        if name == "Target.attachedToTarget":
            self._adopt(params["sessionId"], params["targetInfo"], waiting=params["waitingForDebugger"])
        elif name == "Target.detachedFromTarget":
            for closed in [each for each in self.tabs.values() if each.session == params["sessionId"]]:
                closed.end(BrowserError("the page has closed; use another, or open a new one"))
        elif name.startswith("Browser.download"):
            tab = next(
                (each for each in self.tabs.values() if params.get("frameId") in each.frames.all), self.acting
            )
            if tab and name == "Browser.downloadWillBegin":  # its frame is no longer loading a page
                tab.frames.hear("", name, params)
                tab.poke()
            if tab and tab.opener and "frameId" in params and tab.frames.main.url in ("", "about:blank"):
                self.background(tab.close())  # it was opened for this download alone
                tab = tab.opener
            self.downloads.hear(self, tab, name, params, self.guest, self.background)
        self._attached.set()

    def _adopt(self, session: str, target: dict[str, Any], *, waiting: bool) -> None:
        if not waiting or not self.is_ours(target) or target["targetId"] in self.tabs:
            # Staying attached would make its frames and workers wait for us, and nobody listens for them.
            if waiting:
                self.devtools.send("Runtime.runIfWaitingForDebugger", session).add_done_callback(
                    lambda _: self.devtools.send("Target.detachFromTarget", sessionId=session)
                )
            elif self.context and not self.in_context(target):
                self.devtools.send("Target.detachFromTarget", sessionId=session)
            return
        opener = self.tabs.get(target.get("openerId", ""))
        if len(self.tabs) >= MOST_TABS and opener:
            opener.tell(f"A new tab was closed: {MOST_TABS} are open")
            self.devtools.send("Runtime.runIfWaitingForDebugger", session)
            self.devtools.send("Target.closeTarget", targetId=target["targetId"])
            return
        self.tabs[target["targetId"]] = Tab(self, target["targetId"], session, opener)

    def forget(self, tab: Tab) -> None:
        self.tabs.pop(tab.frames.main.id, None)
        self.authority.forget(tab)

    async def new_tab(self) -> Tab:
        if len(self.tabs) >= MOST_TABS:
            raise BrowserError(f"{MOST_TABS} pages are open; close one, or use goto() on it")
        self._opening += 1
        try:
            created = await self.devtools.call("Target.createTarget", url="about:blank", **self.context)
            target = checked(created.get("targetId"), str)
            async with asyncio.timeout(30 * self.devtools.slowness):
                while target not in self.tabs and not self.devtools.error:
                    self._attached.clear()
                    await self._attached.wait()
        except TimeoutError:
            raise BrowserError("the browser did not open a page in time; try again") from None
        finally:
            self._opening -= 1
        if self.devtools.error:
            raise self.devtools.error
        await (tab := self.tabs[target]).ready  # or the first navigation's events would be lost
        return tab
