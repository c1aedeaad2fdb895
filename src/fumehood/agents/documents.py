"""A web document's text: by a plain fetch where that shows what a browser would, and by the browser otherwise."""

import asyncio
import re
import unicodedata
from html.parser import HTMLParser
from typing import Literal, NamedTuple
from urllib.parse import urldefrag, urljoin

from fumehood.agents import sight
from fumehood.errors import BrowserError
from fumehood.gateway.fetch import Fetcher
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import one_line
from fumehood.threads import offload

_TEXTUAL = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|yaml|x-ndjson)")
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_UNSEEN = {"script", "style", "template", "noscript", "svg", "datalist", "title"}
_INLINE = {
    "a",
    "abbr",
    "b",
    "code",
    "em",
    "i",
    "label",
    "mark",
    "small",
    "span",
    "strong",
    "sub",
    "sup",
    "time",
    "u",
}
_MARKS = {"td": " | ", "th": " | ", "li": "\n- ", "s": "~~", "del": "~~"}
_RUNS = {"script", "iframe", "frame", "object", "embed"}
_STYLES = {"style", "font", "dialog", "details"}
_QUERY_FIELDS = ("q", "query", "s", "search", "keywords", "term")
_THIN = 200  # characters; less is a shell that a script fills


class Document(NamedTuple):
    url: str
    title: str
    text: str
    by: Literal["fetch", "browser"]
    links: dict[str, str] = {}  # their texts, by address
    search: tuple[str, str] | None = None  # a search form's address and field


class _Html(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self.title = ""
        self.pieces: list[str] = []
        self.links: dict[str, str] = {}
        self.search: tuple[str, str] | None = None
        self.runs = False  # something may add to what the markup says
        self.styled = False  # something may hide part of it
        self._skipped: list[str] = []
        self._link = self._form = ""

    def _resolved(self, address: str | None) -> str:
        try:
            return urldefrag(urljoin(self.url, (address or "").strip())).url
        except ValueError:
            return ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        self.runs |= (tag in _RUNS and "json" not in given.get("type", "")) or "onload" in given
        self.runs |= given.get("http-equiv", "").lower() == "refresh" or "shadowrootmode" in given
        self.styled |= tag in _STYLES or "stylesheet" in given.get("rel", "").lower()
        self.styled |= bool({"style", "hidden", "popover", "bgcolor"} & set(given))
        if tag not in _VOID and (tag in self._skipped[:1] or (not self._skipped and tag in _UNSEEN)):
            self._skipped.append(tag)
        if tag == "a" and "href" in given:
            self.links.setdefault(link := self._resolved(given["href"]), "")
            self._link = link
        elif tag == "base":
            self.url = self._resolved(given.get("href"))
        elif tag == "form":
            self._form = (
                self._resolved(given.get("action")) if given.get("method", "get").lower() == "get" else ""
            )
        elif tag == "input" and self._form and not self.search and (name := given.get("name")):
            self.search = (
                (self._form, name) if given.get("type") == "search" or name in _QUERY_FIELDS else None
            )
        self.pieces.append(_MARKS.get(tag, "" if tag in _INLINE else "\n"))

    def handle_endtag(self, tag: str) -> None:
        if tag in self._skipped[-1:]:
            self._skipped.pop()
        self._link, self._form = self._link * (tag != "a"), self._form * (tag != "form")
        self.pieces.append("~~" if tag in ("s", "del") else "" if tag in _INLINE or tag in _MARKS else "\n")

    def handle_data(self, data: str) -> None:
        if self._skipped == ["title"]:
            self.title += data
        elif not self._skipped:
            self.pieces.append(re.sub(r"\s+", " ", data))
            if self._link:
                self.links[self._link] = f"{self.links[self._link]} {data}"[:200]

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (" ".join(line.split()) for line in "".join(self.pieces).split("\n"))))


def _visible(text: str) -> str:
    """Without the characters that carry text unseen. Joiners stay, since some scripts need them."""
    unseen = {each for each in set(text) if unicodedata.category(each) == "Cf" or each >= "\U000e0000"}
    return text.translate(dict.fromkeys(map(ord, unseen - {"\u200c", "\u200d"})))


def _parse(url: str, markup: str) -> _Html:
    (parser := _Html(url)).feed(markup)
    parser.close()
    return parser


class Documents:
    """It runs on the sandbox's own loop."""

    def __init__(self, box: AsyncSandbox) -> None:
        session, browsing = box._session, box._settings.browsing
        self.fetcher = Fetcher(session.boundary.gateway, session.guest.background)
        self._box = box
        self._always_browse = bool(browsing.profile or browsing.cdp_endpoint or browsing.record)
        self._tab = asyncio.Lock()

    async def load(self, url: str, *, exact: bool = True) -> Document:
        """Unless `exact`, the markup's own text will do wherever it has some, though a style may hide it."""
        if self._always_browse:
            return await self._browse(url)
        reply, masked = await self.fetcher.send("GET", url), self._box.job.masker.text
        kind, at = reply.headers.get("content-type", "text/html").lower(), masked(str(reply.url))
        _check_status(at, reply.status_code)
        if not _TEXTUAL.match(kind):
            raise BrowserError(f"{one_line(at)} is {one_line(kind, 60)}, not text; download it in a sandbox")
        if "html" not in kind:
            return Document(at, "", masked(_visible(reply.text)), "fetch")
        page = await offload(_parse, at, reply.text)
        text = masked(_visible(page.text))
        unreadable = "\ufffd" in text  # only the markup names its encoding
        if unreadable or (page.runs or page.styled if exact else page.runs and len(text) < _THIN):
            return (await self._browse(url))._replace(search=page.search)
        title = one_line(masked(_visible(" ".join(page.title.split()))))
        return Document(at, title, text, "fetch", page.links, page.search)

    async def _browse(self, url: str) -> Document:
        async with self._tab:
            page = await self._box.browser.open(url)
            try:
                _check_status(page.url, page.status or 0)
                seen = await page.observe(cap=None)
                links = {urldefrag(each.href).url: each.name for each in await page.controls() if each.href}
            finally:
                await page.close()
        return Document(seen.url, one_line(seen.title), sight.without_refs(seen.content), "browser", links)


def _check_status(url: str, status: int) -> None:
    if status >= 400:
        raise BrowserError(f"{one_line(url)} answered with status {status}; check the address")
