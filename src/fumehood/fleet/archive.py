"""Puts a node's records on the shelf: before each action with consequences, and at each run's end."""

import asyncio
import contextlib
import time
from collections import defaultdict

from fumehood.errors import RecordError
from fumehood.fleet import records
from fumehood.fleet.shelf import Shelf
from fumehood.record.log import Log
from fumehood.record.store import UNFETCHED, Store
from fumehood.threads import offload

_LINGER_SECONDS = 3600  # for the owner to fetch the project's changes


class Archive:
    def __init__(self, shelf: Shelf, store: Store) -> None:
        self.unfinished: set[str] = set()  # runs whose end the owner is not told yet
        self._shelf = shelf
        self._store = store
        self._counts: dict[str, int] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _expire(self, run: str, when: float) -> None:
        with self._store.database.writing() as db:
            db.execute("UPDATE runs SET expires = ? WHERE id = ?", (when, run))

    def begin(self, run: str) -> None:
        """A run with a date of its own is safe from `keep`, which another owner's policy may set."""
        self.unfinished.add(run)
        self._expire(run, time.time() + 365 * 86400)

    async def _put(self, run: str) -> None:
        def put() -> None:
            self._counts[run] = records.put(self._shelf, self._store, run, self._counts.get(run, 0))

        async with self._turns[run]:
            await offload(put)

    async def copy(self, log: Log) -> None:
        await self._put(log.run.id)

    async def drop_changes(self, run: str) -> None:
        """Their owner has them."""
        async with self._turns[run]:
            (self._store.artifacts(run) / UNFETCHED).unlink(missing_ok=True)
            await offload(self._shelf.remove, records.changes_key(run))
        if run not in self.unfinished:
            self._turns.pop(run, None)

    async def finish(self, run: str) -> None:
        """If the shelf fails, the run stays in this node's own record, and its owner still gets the events."""
        with contextlib.suppress(RecordError):
            await self._put(run)
            await offload(self._expire, run, time.time() + _LINGER_SECONDS)
        self.unfinished.discard(run)
        self._counts.pop(run, None)
        self._turns.pop(run, None)
