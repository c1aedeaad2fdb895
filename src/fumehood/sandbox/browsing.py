"""The SDK's browser. Chromium starts with the first page, and again after a crash."""

import asyncio
from typing import TYPE_CHECKING

from fumehood.errors import BrowserError
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.session import Session

if TYPE_CHECKING:
    from fumehood.browser.chromium import Chromium
    from fumehood.browser.tab import Observation, Tab
    from fumehood.isolation.guest import Guest


class AsyncPage(Bound):
    def __init__(self, session: Session, tab: "Tab") -> None:
        super().__init__()
        self._session = session
        self._tab = tab

    @property
    def url(self) -> str:
        return self._session.masker.text(self._tab.url)

    @property
    def status(self) -> int | None:
        """The HTTP status of the page's document."""
        return self._tab.status

    @on_loop
    async def goto(self, url: str, *, timeout: float = 30) -> None:
        self._session.check()
        self._session.recorder.commit(
            "browser.open", url=url[:2048] if self._session.recorder.content else None
        )
        await self._tab.navigate(url, timeout, self._session.clock)

    @on_loop
    async def observe(self) -> "Observation":
        """The page's visible content, as Markdown."""
        self._session.check()
        seen = await self._tab.observe()
        return type(seen)(*map(self._session.masker.text, (seen.url, seen.title, seen.text)))

    @on_loop
    async def screenshot(self, *, full_page: bool = False) -> bytes:
        """A PNG."""
        self._session.check()
        return await self._tab.screenshot(full_page=full_page)

    @on_loop
    async def close(self) -> None:
        if not self._session.error:
            await self._tab.close()


class AsyncBrowser(Bound):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._guest: Guest | None = None
        self._chromium: Chromium | None = None
        self._starting = asyncio.Lock()

    async def _running(self) -> "Chromium":
        from fumehood.browser.chromium import Chromium

        session = self._session
        async with self._starting:
            session.check()
            if self._chromium is None or self._chromium.error:
                command = session.machine.browser_command()
                if self._guest:
                    await session.stop_browser(
                        self._guest, BrowserError("the browser has ended; open a new page")
                    )
                self._guest = session.add_guest("browser")
                await session.start_browser(self._guest)
                self._chromium = await Chromium.launch(
                    self._guest,
                    command,
                    session.boundary.authority.server_key_hash,
                    session.watchdog.recent_limit,
                )
            return self._chromium

    @on_loop
    async def open(self, url: str, *, timeout: float = 30) -> AsyncPage:
        """A new page, once it has loaded. `localhost` is the sandbox's own."""
        from fumehood.browser.tab import Tab, check_url

        check_url(url)
        page = AsyncPage(self._session, await Tab.create(await self._running()))
        try:
            await page.goto(url, timeout=timeout)
        except BrowserError:
            await page.close()
            raise
        return page
