"""Reading pages, and raw controls for those that are served inside or that the policy names."""

import asyncio
import json
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Literal

from fumehood.errors import UsageError
from fumehood.sandbox.page import AsyncPage
from fumehood.text import one_line
from fumehood.workflows.toolkit.control import check_address, check_page
from fumehood.workflows.toolkit.definition import Toolbox, tool
from fumehood.workflows.toolkit.files import Number
from fumehood.workflows.toolkit.output import CAP, Reply, joined, labelled, with_images

if TYPE_CHECKING:
    from fumehood.browser.observation import Observation

Action = Literal[
    "click", "fill", "select", "check", "uncheck", "press", "hover", "scroll", "drag", "back", "wait",
    "upload", "download", "script",
]  # fmt: skip
_NEED_REF = ("click", "fill", "select", "check", "uncheck", "hover", "drag", "upload", "download")
_NEED_TEXT = ("select", "press", "drag", "wait", "upload", "script")
_SDK_ADVICE = re.compile(r"\nCut: [^\n]*(?=(\nLeft out: [^\n]*)?\Z)")


class Tabs:
    """`read_page` has a tab of its own, so that looking something up does not lose the page under test."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._browser = toolbox.box.browser
        self.turn, self.reading = asyncio.Lock(), asyncio.Lock()
        self.driven: AsyncPage | None = None
        self.reader: AsyncPage | None = None
        self.read_url = ""

    async def is_open(self, page: AsyncPage | None) -> bool:
        return page in await self._browser.pages()

    async def current(self, number: int | None = None) -> AsyncPage:
        pages = await self._browser.pages()
        if number is not None:
            if not 0 <= number < len(pages):
                raise UsageError(f"there is no tab {number}; {len(pages)} are open, numbered from 0")
            self.driven = pages[number]
        elif self.driven not in pages:  # a popup has closed itself, or the browser has crashed
            self.driven = self.driven and next(
                (each for each in pages[::-1] if each is not self.reader), None
            )
        if self.driven is None:
            raise UsageError("no page is open; use browser_open")
        return self.driven


def _told(seen: Observation, how: str) -> str:
    """With advice in the tools' own words."""
    more = f"page={seen.page + 1} has more, and " * (seen.page < seen.pages)
    advice = f"\nCut: this is part {seen.page} of {seen.pages}. In {how}, {more}find searches all of it."
    return _SDK_ADVICE.sub(advice, seen.text)


async def _look(page: AsyncPage, part: int, find: str, how: str) -> str:
    if not find:
        return _told(await page.observe(part, cap=CAP), how)
    lines = [f"{each.ref} {each.role}: {each.line} {each.href}".rstrip() for each in await page.find(find)]
    if not lines:
        return "Nothing on the page matches. Try fewer words, or leave find out."
    return labelled("\n".join(lines), f"the page {page.url}")


def _status(page: AsyncPage) -> str:
    return f"The server answered with status {page.status}." * ((page.status or 0) >= 400)


@tool(read_only=True)
async def read_page(toolbox: Toolbox, url: str, page: Number = 1, find: str = "") -> Reply:
    """Read a web page as Markdown, if the policy allows its host. find gives only matching lines, and links' URLs."""
    tabs = toolbox.kept(Tabs)
    async with tabs.reading:
        is_open = await tabs.is_open(tabs.reader)
        if not (tabs.reader and is_open and url == tabs.read_url and page > 1):
            if tabs.reader and is_open and tabs.reader is not tabs.driven:
                await tabs.reader.close()
            tabs.reader, tabs.read_url = await toolbox.box.browser.open(url), url
        reader = tabs.reader
        if reader.url == "about:blank":
            raise UsageError("that address gives a file or nothing, not a page; fetch it with curl")
        return Reply(joined(_status(reader), await _look(reader, page, find, "read_page")))


@tool()
async def browser_open(toolbox: Toolbox, url: str) -> Reply:
    """Open a page to act on. localhost is the sandbox's own. Gives Markdown with refs such as e3."""
    check_address(toolbox.box, url)
    tabs = toolbox.kept(Tabs)
    async with tabs.turn:
        if tabs.driven and await tabs.is_open(tabs.driven):
            text = _told(await tabs.driven.goto(url), "browser_observe")
        else:
            tabs.driven = await toolbox.box.browser.open(url)
            text = await _look(tabs.driven, 1, "", "browser_observe")
        return Reply(joined(_status(tabs.driven), text))


@tool(read_only=True)
async def browser_observe(
    toolbox: Toolbox, page: Number = 1, find: str = "", tab: int | None = None
) -> Reply:
    """See the open page again, or only what matches find. tab switches to another."""
    tabs = toolbox.kept(Tabs)
    async with tabs.turn:
        return Reply(await _look(await tabs.current(tab), page, find, "browser_observe"))


@tool(read_only=True)
async def browser_screenshot(toolbox: Toolbox, full_page: bool = False) -> Reply:
    """A picture of the open page."""
    page = await toolbox.kept(Tabs).current()
    picture = await page.screenshot(full_page=full_page)
    return with_images(f"An untrusted picture, from {one_line(page._tab.origin)}.", [picture])


@tool()
async def browser_act(
    toolbox: Toolbox, action: Action, ref: str = "", text: str = "", accept: bool = False
) -> Reply:
    """Act on the open page; gives what changed. text is the value to fill or select, the key to press, the words
    to wait for, the ref to drag to, the path to upload, or JavaScript. accept says yes to a dialog."""
    for name, value, needed in (("ref", ref, _NEED_REF), ("text", text, _NEED_TEXT)):
        if action in needed and not value:
            raise UsageError(f"{action} needs {name}; browser_observe shows the page with its refs")
    tabs = toolbox.kept(Tabs)
    async with tabs.turn:
        page = await tabs.current()
        if action not in ("back", "wait", "scroll"):  # these only read
            refs = [] if action == "script" else [ref, *[text] * (action == "drag")]
            await check_page(page, toolbox.box, refs)
        if action == "script":
            value = json.dumps(await page.evaluate(text), ensure_ascii=False)
            return Reply(labelled(value, f"the page {page.url}"))
        if action == "download":
            return await _download(toolbox, page, ref, accept)
        return Reply(_told(await _act(page, action, ref, text, accept), "browser_observe"))


async def _act(page: AsyncPage, action: Action, ref: str, text: str, accept: bool) -> Observation:
    return await {
        "click": lambda: page.click(ref, accept=accept and (text or True)),
        "fill": lambda: page.fill(ref, text),
        "select": lambda: page.select(ref, text),
        "check": lambda: page.check(ref),
        "uncheck": lambda: page.check(ref, False),
        "press": lambda: page.press(text, ref or None, accept=accept),
        "hover": lambda: page.hover(ref),
        "scroll": lambda: page.scroll(ref or None, down=-650 * (text == "up")),
        "drag": lambda: page.drag(ref, text),
        "back": lambda: page.back(),
        "wait": lambda: page.wait(text),
        "upload": lambda: page.upload(ref, text),
    }[action]()


async def _download(toolbox: Toolbox, page: AsyncPage, ref: str, accept: bool) -> Reply:
    """The host's path is the record's own, and the model neither picks nor learns it."""
    download = await page.download(ref, accept=accept)
    inside = f"/tmp/downloads/{download.sha256[:8]}/{PurePosixPath(download.path).name}"
    await toolbox.box.files.upload(download.path, inside)
    return Reply(f"Saved in the sandbox, {download.size:,} bytes:\n{labelled(inside, 'the download')}")
