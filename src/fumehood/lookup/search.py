"""One query: bring the index up to date, rank by words, by meaning or by both, and fetch the passages."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import msgspec

from fumehood.errors import WaitTimeout
from fumehood.lookup.helper import Helper
from fumehood.lookup.results import Bounded, Hit, Mode, Number
from fumehood.text import count
from fumehood.threads import offload

if TYPE_CHECKING:
    from fumehood.lookup.embedding import Embedder
    from fumehood.lookup.vectors import Vectors

MOST_HITS = 200
_FUSED = 50  # from each ranking
_DAMPING = 60  # reciprocal rank fusion's usual constant
_BATCH = 256
_Few = msgspec.Meta(max_length=_BATCH)
_Ranks = Annotated[list[Annotated[list[Number], _Few]], msgspec.Meta(max_length=4)]


class _Passage(msgspec.Struct):
    path: Bounded
    first_line: Number
    passage: Bounded
    best: Number

    def hit(self) -> Hit:
        line = "".join(self.passage.split("\n")[self.best : self.best + 1])
        return Hit(self.path, self.first_line + self.best, line.strip(), self.passage, self.first_line)


class _News(msgspec.Struct):
    added: Annotated[list[tuple[Number, Bounded, Bounded]], _Few]
    removed: Annotated[list[tuple[Number, Number]], _Few]
    last: Number


def fused(*rankings: list[int]) -> list[int]:
    scores: dict[int, float] = {}
    for ranking in rankings:
        for place, number in enumerate(ranking):
            scores[number] = scores.get(number, 0) + 1 / (_DAMPING + place)
    return sorted(scores, key=lambda number: -scores[number])


class Search:
    def __init__(self, index: Helper, load_model: Callable[[], Embedder]) -> None:
        self._index = index
        self._load_model = load_model
        self._embedder: Embedder | None = None
        self._vectors: dict[int, Vectors] = {}  # for the index's present start
        self._turn = asyncio.Lock()

    async def run(self, query: str, mode: Mode, within: str, limit: int, timeout: float) -> list[Hit]:
        async with self._turn:
            deadline = time.monotonic() + timeout
            if mode != "keyword":
                self._embedder = self._embedder or await offload(self._load_model)
            await self._update(deadline)
            depth = max(limit, _FUSED) if mode == "hybrid" else limit
            near = [] if mode == "keyword" else await self._nearest(query, within, depth, deadline)
            ranks: list[list[int]] = []
            if mode != "vector":
                ranks = await self._index.ask("ranked", _Ranks, query=query, within=within, limit=depth)
            # Who types a name or a message wants the places that have it, however little the model makes of it.
            exact = [number for rank in ranks[:-2] for number in rank]
            numbers = list(
                dict.fromkeys([*exact, *fused([each for rank in ranks for each in rank][:depth], near)])
            )
            found = await self._index.ask("hits", list[_Passage], numbers=numbers[:limit], query=query)
            return [each.hit() for each in found[:limit]]

    async def _update(self, deadline: float) -> None:
        look = True
        while waiting := await self._index.ask("update", int, look=look):
            look = False
            if time.monotonic() > deadline:
                raise WaitTimeout(
                    f"the index still lacks {count(waiting, 'file')}; ask again, and it goes on"
                )

    async def _nearest(self, query: str, within: str, limit: int, deadline: float) -> list[int]:
        from fumehood.lookup.vectors import Vectors

        assert self._embedder
        embedder, start = self._embedder, self._index.starts
        vectors = self._vectors.get(start) or Vectors(embedder.dimensions)
        self._vectors = {start: vectors}
        while True:
            news = await self._index.ask(
                "news", _News, after=vectors.last, removals=vectors.removals, most=_BATCH
            )
            await offload(_take_in, news, embedder, vectors)
            if max(len(news.added), len(news.removed)) < _BATCH:
                return await offload(lambda: vectors.nearest(embedder.embed(query), within, limit))
            if time.monotonic() > deadline:
                left = count(max(news.last - vectors.last, 1), "passage")
                raise WaitTimeout(f"the model has yet to read {left}; ask again, and it goes on")


def _take_in(news: _News, embedder: Embedder, vectors: Vectors) -> None:
    if news.added:
        numbers, paths, texts = zip(*news.added, strict=True)
        vectors.add(numbers, paths, embedder.passages(texts))
    vectors.remove(news.removed)
