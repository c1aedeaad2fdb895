"""Puts a node's records on the shelf: before each action with consequences, and at each run's end."""

import asyncio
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
        self.is_behind = True  # an ended run may be on this node alone, which must then stay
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
        """If the shelf fails, the run waits here for `catch_up`, and its owner still gets the events."""
        try:
            await self._put(run)
            await offload(self._expire, run, time.time() + _LINGER_SECONDS)
        except RecordError:
            self.is_behind = True
        self.unfinished.discard(run)
        self._counts.pop(run, None)
        self._turns.pop(run, None)

    async def catch_up(self) -> None:
        """Puts the runs that ended while the shelf was failing, or with an earlier process of this node."""
        self.is_behind, waiting = False, "WHERE ended IS NOT NULL AND expires > ?"
        try:
            for run in await offload(self._store._select, waiting, time.time() + 2 * _LINGER_SECONDS):
                count = await offload(records.count_shelved, self._shelf, run.id)
                if run.id not in self.unfinished and self._store.get(run.id):  # or it was erased meanwhile
                    self.unfinished.add(run.id)
                    self._counts[run.id] = count
                    await self.finish(run.id)
        except RecordError:
            self.is_behind = True
