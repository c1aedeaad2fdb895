"""The SDK's browser. Chromium starts with the first page, and again after a crash."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fumehood.errors import BrowserError, FumehoodError, LimitError, UsageError
from fumehood.gateway.clock import Timer
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.files import AsyncFiles, StrPath, reported
from fumehood.sandbox.options import Browsing
from fumehood.sandbox.page import AsyncPage
from fumehood.sandbox.session import Session

if TYPE_CHECKING:
    from fumehood.browser.browser import Browser, Surroundings
    from fumehood.browser.downloads import Download
    from fumehood.browser.logins import Login
    from fumehood.browser.steps import Ledger
    from fumehood.browser.tab import Tab
    from fumehood.isolation.guest import Guest


class AsyncBrowser(Bound):
    """Its modules are imported with the first page, since most sandboxes never open one."""

    def __init__(self, session: Session, options: Browsing, files: AsyncFiles) -> None:
        super().__init__()
        self._session = session
        self._options = options
        self._files = files
        self._guest: Guest | None = None
        self._browser: Browser | None = None
        self._parts: tuple[Surroundings, Ledger] | None = None
        self._pages: dict[Tab, AsyncPage] = {}
        self._spare: Tab | None = None
        self._lent: Login | None = None  # on a fleet's node, in place of a file
        self._starting = asyncio.Lock()

    def _assembled(self) -> tuple[Surroundings, Ledger]:
        from fumehood.browser.authority import Authority
        from fumehood.browser.browser import Surroundings
        from fumehood.browser.chromium import VIEWPORT
        from fumehood.browser.downloads import Downloads
        from fumehood.browser.helm import Helm
        from fumehood.browser.recording import Recording
        from fumehood.browser.steps import Ledger

        session = self._session
        if self._parts is None:
            assert session.run
            boundary, recorder, policy, folder = (
                session.boundary,
                session.recorder,
                session.policy,
                session.run.store.artifacts(session.run.id),
            )
            recording = Recording(folder / "browser", recorder, every_step=self._options.record)
            around = Surroundings(
                Authority(
                    boundary.judge, policy, boundary.secrets, boundary.gateway.is_inside, recording.keep
                ),
                Downloads(
                    policy.browser, policy.limits.disk, folder / "downloads", boundary.commands, recorder
                ),
                session.masker,
                session.clock,
                session.watchdog.recent_limit,
                session.guest.background,
                self._options.viewport or VIEWPORT,
            )
            session.helm = helm = Helm(session.clock, recorder, session.guest.background)
            self._parts = around, Ledger(policy.browser, session.clock, recorder, recording, helm)
            session.at_wind_up.append(recording.write)
            if policy.browser.timeout != float("inf"):
                session.guest.at_end(
                    Timer(session.clock, policy.browser.timeout + 0.001, self._time_is_up).cancel
                )
        return self._parts

    def _time_is_up(self) -> None:
        try:
            self._assembled()[1].check()
        except LimitError as error:
            self._session.recorder.note("limit", limit=error.limit, reason=str(error))
            if self._browser:
                self._browser.devtools.end(error)
            if self._guest:
                self._session.guest.background(self._session.stop_browser(self._guest, error))

    async def _running(self) -> Browser:
        async with self._starting:
            self._session.check()
            around, ledger = self._assembled()
            ledger.check()
            if self._browser is None or self._browser.devtools.error:
                self._pages.clear()
                if endpoint := self._options.cdp_endpoint:
                    from fumehood.browser.outside import connect

                    self._browser = await connect(
                        endpoint,
                        around,
                        self._session.boundary.judge,
                        self._session.recorder,
                        self._session.guest.at_end,
                    )
                else:
                    self._browser = await self._launch(around)
            return self._browser

    async def _warm(self) -> None:
        self._spare = tab = await (await self._running()).new_tab()
        await tab.rehearse()

    async def _launch(self, around: Surroundings) -> Browser:
        from fumehood.browser import chromium, logins
        from fumehood.browser.browser import Browser
        from fumehood.browser.devtools import DevTools

        session, options = self._session, self._options
        assert session.run
        login = self._lent and logins.unexpired(self._lent)
        if options.profile and not login:
            login = logins.load(session.run.store.home, session.tenant, options.profile)
        local = bool(login and logins.check_local(login, session.boundary.gateway.is_inside))
        command = session.machine.browser_command()
        if self._guest:
            await session.stop_browser(self._guest, BrowserError("the browser has ended; open a new page"))
        self._guest = guest = session.add_guest("browser")
        await session.start_browser(guest)
        devtools = DevTools(
            await chromium.launch(
                guest,
                command,
                session.boundary.authority.server_key_hash,
                around.recent_limit,
                cookies_by_port=local,
            ),
            session.machine.slowness,
        )
        guest.background(devtools.run())
        guest.at_end(lambda: devtools.end(guest.error or BrowserError()))
        await (browser := Browser(devtools, around, guest)).start()
        if login:
            await logins.restore(browser, login, session.recorder)
        return browser

    def _page(self, tab: Tab) -> AsyncPage:
        from fumehood.browser.steps import Steps

        self._pages = {each: page for each, page in self._pages.items() if not each.error}
        if tab not in self._pages:
            self._pages[tab] = AsyncPage(Steps(tab, self._assembled()[1]), self._stage)
        return self._pages[tab]

    async def _stage(self, paths: Sequence[StrPath]) -> list[str]:
        """The browser sees no file but those that the caller names."""
        if self._guest is None or not paths:
            raise UsageError("name at least one file; and a browser outside takes no uploads")
        staged = [f"/tmp/uploads/{os.urandom(6).hex()}/{PurePosixPath(path).name}" for path in paths]
        for path, target in zip(paths, staged, strict=True):
            with reported(path):
                await self._guest.write(
                    target,
                    self._files._chunks(path, self._session.policy.limits.disk, "that is the disk limit"),
                    None,
                )
        return staged

    @on_loop
    async def open(self, url: str, *, timeout: float = 30) -> AsyncPage:
        """A new page, once it has loaded. `localhost` is the sandbox's own."""
        from fumehood.browser.tab import check_url

        check_url(url)
        browser, spare, self._spare = await self._running(), self._spare, None
        page = self._page(tab := spare if spare and not spare.error else await browser.new_tab())
        try:
            await page._steps.goto(url, timeout, told=False)
        except FumehoodError:
            await tab.close()
            raise
        return page

    @on_loop
    async def pages(self) -> list[AsyncPage]:
        """The open pages, oldest first, popups included."""
        if helm := self._session.helm:
            await helm.wait()
        tabs = list(self._browser.tabs.values()) if self._browser else []
        return [self._page(tab) for tab in tabs if tab is not self._spare]

    @on_loop
    async def downloads(self) -> list[Download]:
        return list(self._parts[0].downloads.kept) if self._parts else []

    @on_loop
    async def endpoint(self) -> str:
        """An address for the owner's own script: `playwright.chromium.connect_over_cdp(address)`."""
        from fumehood.browser.endpoint import serve

        return await serve(await self._running(), self._session.recorder)

    @on_loop
    async def save_login(self, name: str, origins: Sequence[str], *, expires: float | str = "7d") -> None:
        """Keep this browser's cookies and storage for these origins, as a saved login of the sandbox's tenant."""
        from fumehood.browser import logins

        assert self._session.run
        await logins.capture(
            await self._running(), self._session.run.store.home, self._session.tenant, name, origins, expires
        )

    async def _finish(self) -> None:
        if self._parts and not self._session.error and (tab := self._parts[1].latest):
            with contextlib.suppress(FumehoodError):
                await self._parts[1].recording.last_picture(tab)
