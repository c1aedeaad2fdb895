"""Searches a site with no search engine and no model: by its own search form, and by following its links."""

import asyncio
import math
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote, urlencode
from urllib.robotparser import RobotFileParser

import msgspec

from fumehood.agents import origins
from fumehood.agents.documents import Document, Documents
from fumehood.errors import BrowserError, UsageError
from fumehood.text import one_line

_AT_ONCE, _MOST_WAITING, _SNIPPET = 4, 5000, 300
_NO_PAGE = re.compile(
    r"(?i)\.(png|jpe?g|gif|svg|webp|ico|css|js|pdf|zip|gz|xz|whl|mp[34]|webm|woff2?)$|log-?out"
)
_FILLERS = {"a", "an", "and", "do", "for", "how", "i", "in", "is", "of", "on", "or", "the", "to", "what"}


class Hit(msgspec.Struct, frozen=True):
    url: str
    title: str
    snippet: str


def terms_of(query: str) -> list[str]:
    words = re.findall(r"\w+", query.casefold()) if isinstance(query, str) else []
    if not words or len(query) > 1000:
        raise UsageError("give a query of a few words")
    kept = [word for word in words if word not in _FILLERS] or words
    return list(dict.fromkeys(word.removesuffix("s") if len(word) > 3 else word for word in kept))


def _held(terms: Sequence[str], text: str) -> int:
    return sum(term in text.casefold() for term in terms)


def _snippet(terms: Sequence[str], text: str) -> str:
    lines = text.splitlines()
    best = max(range(len(lines)), key=lambda at: _held(terms, lines[at]), default=0)
    around = " ".join(lines[best : best + 3])
    first = min((at for term in terms if (at := around.casefold().find(term)) >= 0), default=0)
    return one_line(around[max(first - _SNIPPET // 3, 0) :], _SNIPPET)


def ranked(terms: Sequence[str], pages: Sequence[Document], most: int) -> list[Hit]:
    """Rare terms count for more, so that the words of a menu on every page decide nothing."""
    counts = [[f"{each.title} {each.text}".casefold().count(term) for term in terms] for each in pages]
    weights = [
        math.log(1 + len(pages) / (sum(map(bool, column)) or 1)) for column in zip(*counts, strict=True)
    ]
    scores = [
        sum(
            weight * (times / (times + 1) + (term in page.title.casefold()))
            for term, weight, times in zip(terms, weights, row, strict=True)
        )
        for page, row in zip(pages, counts, strict=True)
    ]
    best = sorted((at for at, score in enumerate(scores) if score), key=lambda at: -scores[at])[:most]
    return [
        Hit(one_line(pages[at].url, 2000), pages[at].title, _snippet(terms, pages[at].text)) for at in best
    ]


class Crawl:
    def __init__(self, documents: Documents, query: str, is_within: Callable[[str], bool]) -> None:
        self.pages: dict[str, Document] = {}
        self.waiting: dict[str, float] = {}  # by address, how promising it is
        self._documents = documents
        self._query = query
        self._terms = terms_of(query)
        self._is_within = is_within
        self._tried: set[str] = set()
        self._searches: dict[str, str] = {}  # by origin, the address of its own results
        self._robots: dict[str, RobotFileParser] = {}
        self._errors: list[BrowserError | UsageError] = []

    async def run(self, starts: Sequence[str], most: int) -> None:
        await asyncio.gather(*(self._visit(each, is_start=True) for each in starts))
        if not self.pages:
            raise self._errors[0]
        while self.waiting and (room := min(_AT_ONCE, most - len(self._tried))) > 0:
            batch = sorted(self.waiting, key=lambda url: -self.waiting[url])[:room]
            await asyncio.gather(*map(self._visit, batch))

    async def _may_crawl(self, url: str) -> bool:
        if (origin := str(origins.origin_of(url))) not in self._robots:
            try:
                reply = await self._documents.fetcher.send("GET", f"{origin}/robots.txt")
                lines = reply.text.splitlines() if reply.is_success else []
            except BrowserError:
                lines = []
            self._robots[origin] = RobotFileParser()
            self._robots[origin].parse(lines[:5000])
        return self._robots[origin].can_fetch("fumehood", url)

    async def _visit(self, url: str, *, is_start: bool = False) -> None:
        self.waiting.pop(url, None)
        self._tried.add(url)
        is_results = url in self._searches.values()
        try:
            if is_start:
                await self._may_crawl(url)
            elif not is_results and not await self._may_crawl(url):
                return
            page = await self._documents.load(url, exact=False)
        except (BrowserError, UsageError) as error:
            self._errors.append(error)
            return
        if not is_results:
            self.pages.setdefault(page.url, page)
        for link, text in page.links.items():
            is_result = is_results and link not in self.waiting  # what every page links to is known by now
            self._add(link, _held(self._terms, f"{text} {unquote(link)}") + 2 * is_result - ("?" in link) / 2)
        if page.search and (origin := str(origins.origin_of(page.url))) not in self._searches:
            address, field = page.search
            self._searches[origin] = f"{address.partition('?')[0]}?{urlencode({field: self._query})}"
            self._add(self._searches[origin], math.inf)

    def _add(self, url: str, promise: float) -> None:
        is_new = url not in self._tried and url not in self.pages and len(self.waiting) < _MOST_WAITING
        if is_new and (promise == math.inf or not _NO_PAGE.search(url)) and self._is_within(url):
            self.waiting[url] = max(promise, self.waiting.get(url, -1))
