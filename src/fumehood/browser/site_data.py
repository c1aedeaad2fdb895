"""Cookies and localStorage, in the form of Playwright's storage state, and their way in and out of a browser."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from fumehood.browser.devtools import ProtocolError, checked
from fumehood.errors import BrowserError
from fumehood.policy import hosts
from fumehood.policy.services import Url

if TYPE_CHECKING:
    from fumehood.browser.browser import Browser
    from fumehood.browser.tab import Tab

_VISIT_SECONDS = 30
_READ = "Array.from({length: localStorage.length}, (_, at) => localStorage.key(at))"
_READ += ".map((name) => ({name, value: localStorage.getItem(name)}))"


class Cookie(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    value: str
    domain: str  # with a leading dot, it also goes to the hosts below
    path: str = "/"
    expires: float = -1  # the end of the session
    http_only: bool = False
    secure: bool = False
    same_site: Literal["Strict", "Lax", "None"] | None = None
    partition_key: Any = None
    source_port: int = -1  # any; it counts only where Chromium binds cookies to ports

    def goes_to(self, url: Url) -> bool:
        domain = self.domain.lower().strip("[]")
        named = url.host == domain.removeprefix(".") or (domain.startswith(".") and url.host.endswith(domain))
        return named and (not self.secure or url.scheme == "https" or url.is_local)


class Item(msgspec.Struct, frozen=True):
    name: str
    value: str


class Storage(msgspec.Struct, frozen=True, rename="camel"):
    origin: str
    local_storage: list[Item] = []


class SiteData(msgspec.Struct, frozen=True):
    cookies: list[Cookie]
    origins: list[Storage] = []

    def within(self, origins: Sequence[str]) -> tuple[SiteData, list[str]]:
        """What belongs to these origins, and the places from which something was left out."""
        urls, cookies, left = [Url.parse(origin) for origin in origins], [], set()
        # Chromium keeps the last of two alike, and a host's own cookie should beat its parent's.
        for cookie in sorted(self.cookies, key=lambda each: not each.domain.startswith(".")):
            if 0 <= cookie.expires <= time.time():
                continue
            # A partitioned cookie is for frames within one site, and would be restored for all.
            places = [] if cookie.partition_key else [url for url in urls if cookie.goes_to(url)]
            # A cookie for a whole domain would also sign in to the hosts that the owner did not list.
            cookies += [
                replace(cookie, domain=hosts.authority(url.host, None), source_port=url.port)
                for url in places
            ]
            if not places:
                left.add(cookie.domain.removeprefix("."))
        filled = [each for each in self.origins if each.local_storage]
        left |= {each.origin for each in filled if each.origin not in origins}
        return SiteData(cookies, [each for each in filled if each.origin in origins]), sorted(left)


@contextlib.asynccontextmanager
async def _offline_tab(browser: Browser) -> AsyncIterator[Tab]:
    """Only a document of an origin can reach its storage, so we answer this tab's requests with empty ones."""
    tab = await browser.new_tab()

    def answer(session: str, name: str, params: dict[str, Any]) -> None:
        if name == "Fetch.requestPaused":
            tab.devtools.send(
                "Fetch.fulfillRequest",
                session,
                requestId=params["requestId"],
                responseCode=200,
                responseHeaders=[{"name": "Content-Type", "value": "text/html"}],
                body="",
            )

    tab.on_event = answer
    try:
        await tab.call("Network.setBypassServiceWorker", bypass=True)  # or the site's own script would answer
        await tab.call("Fetch.enable")
        yield tab
    finally:
        await tab.close()


async def _run_at(tab: Tab, origin: str, script: str) -> object:
    main = tab.frames.main
    # The browser notes each request for the gateway, and no real one may be taken for this.
    await tab.navigate(f"{origin}/{os.urandom(8).hex()}", _VISIT_SECONDS)
    if await tab.until(lambda: main.origin == origin and main.context, _VISIT_SECONDS):
        reply = await tab.call(
            "Runtime.evaluate", expression=script, uniqueContextId=main.context, returnByValue=True
        )
        if "exceptionDetails" not in reply:
            return checked(reply.get("result"), dict[str, Any]).get("value")
    raise BrowserError(f"the storage of {origin} could not be used, or is full; save the login without it")


def _for_chromium(cookie: Cookie) -> object:
    # Other browsers export None for a cookie that did not say, and Chromium drops that unless it is secure.
    unsaid = cookie.same_site == "None" and not cookie.secure
    fields = msgspec.to_builtins(replace(cookie, same_site=None) if unsaid else cookie)
    return {"path": cookie.path, **fields}


async def put(browser: Browser, data: SiteData) -> None:
    """Once, so that what a page changes later stays changed."""
    try:
        cookies = [_for_chromium(cookie) for cookie in data.cookies]
        await browser.devtools.call("Storage.setCookies", cookies=cookies, **browser.context)
    except ProtocolError:
        raise BrowserError("the saved login has a cookie that Chromium refuses; save it again") from None
    if data.origins:
        async with _offline_tab(browser) as tab:
            for storage in data.origins:
                items = msgspec.json.encode(storage.local_storage).decode()
                script = f"{items}.forEach((item) => localStorage.setItem(item.name, item.value))"
                await _run_at(tab, storage.origin, script)


async def take(browser: Browser, origins: Sequence[str]) -> SiteData:
    """Every cookie, and the storage of these origins."""
    async with _offline_tab(browser) as tab:
        stored = [Storage(each, checked(await _run_at(tab, each, _READ), list[Item])) for each in origins]
    found = await browser.devtools.call("Storage.getCookies", **browser.context)
    return SiteData(checked(found.get("cookies"), list[Cookie]), stored)
