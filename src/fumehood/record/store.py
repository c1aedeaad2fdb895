"""Runs: finding, reading and removing them."""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from fumehood.errors import RecordError
from fumehood.policy.sections import Keep
from fumehood.record import chain
from fumehood.record.database import Database
from fumehood.record.home import remove_tree, state_home
from fumehood.record.locks import Lock
from fumehood.record.tenants import OWNER
from fumehood.text import one_line

# A pool's sandbox is "warm" until it is handed out, and no listing shows it.
Status = Literal["warm", "running", "finished", "failed", "timeout", "limit", "stopped", "killed"]
ChangeState = Literal["none", "pending", "applied", "discarded"]
UNFETCHED = "project-1.tar"  # a server's copy of the changes, until its client has them
_UNFETCHED_SECONDS = 86400  # a client that has died never comes
STRANDED = "stranded"  # the copy of a project whose latest changes were left on a fleet's node
_OWN = "expires IS NULL AND NOT served"
# Every sandbox of a process waits while the database is in use, so a long record is taken a page at a time.
_PAGE, _PAGE_BYTES = 1000, 4 << 20
_BEFORE_ALL = -(1 << 63)
_SHOWN = "status != 'warm' ORDER BY started DESC"


class Run(msgspec.Struct, frozen=True):
    number: int
    id: str
    started: float
    ended: float | None
    status: Status
    title: str
    tenant: str
    project: str | None
    exit_code: int | None
    changes: ChangeState
    changed_files: int
    events: int
    head: str
    size: int
    expires: float | None = None  # an uploaded run has it, and no other
    served: bool = False  # a server started it, for a client or a webhook


def beside(run: str) -> str:
    """The id of a client's own run, where a server with the same state folder has taken `run`."""
    return hashlib.sha256(f"client {run}".encode()).hexdigest()[:12]


def _run(row: sqlite3.Row) -> Run:
    return Run(
        **{**row, "project": row["project"] and os.fsdecode(row["project"]), "served": bool(row["served"])}
    )


def _page_end(db: sqlite3.Connection, run: int, after: int) -> tuple[int, bool]:
    """The last event of the next page, and whether more may follow."""
    query = """SELECT max(seq), count(*), total(size) FROM
        (SELECT seq, length(line) AS size FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?)"""
    most = _PAGE
    while True:
        end, count, size = db.execute(query, (run, after, most)).fetchone()
        if size <= _PAGE_BYTES or count == 1:
            return end if count else after, count == most
        most = max(int(count * _PAGE_BYTES / size), 1)


def _remove_page(db: sqlite3.Connection, run: int) -> bool:
    """Whether more may follow. If so, a row under the negated number says that, until they have gone."""
    end, has_more = _page_end(db, run, _BEFORE_ALL)
    db.execute("DELETE FROM events WHERE run = ? AND seq <= ?", (run, end))
    mark = (
        "INSERT OR IGNORE INTO events VALUES (?, 0, '')" if has_more else "DELETE FROM events WHERE run = ?"
    )
    db.execute(mark, (-run,))
    return has_more


class Store:
    def __init__(self, home: Path | None = None) -> None:
        self.home = home or state_home()
        self.database = Database(self.home / "record.db")

    def artifacts(self, run: str) -> Path:
        return self.home / "runs" / run

    def create(
        self, run: str, title: str, project: str | None, tenant: str = OWNER, status: Status = "running"
    ) -> Run:
        values = (run, time.time(), one_line(title), project and os.fsencode(project), run, tenant, status)
        with self.database.writing() as db:
            db.execute(
                "INSERT INTO runs (id, started, title, project, head, tenant, status) VALUES (?, ?, ?, ?, ?, ?, ?)",
                values,
            )
        return self._select("WHERE id = ?", run)[0]

    def _select(self, clause: str, *values: object) -> list[Run]:
        with self.database.reading() as db:
            return [_run(row) for row in db.execute(f"SELECT * FROM runs {clause}", values)]

    def runs(self, tenant: str | None = None) -> list[Run]:
        """Newest first."""
        return self._select(f"WHERE coalesce(?, tenant) = tenant AND {_SHOWN}", tenant)

    def own_runs(self, tenant: str | None = None) -> list[Run]:
        """Those that "last" can mean, newest first: a server adds others' runs at any moment."""
        return self._select(f"WHERE coalesce(?, tenant) = tenant AND {_OWN} AND {_SHOWN}", tenant)

    def mark_served(self, run: str) -> None:
        with self.database.writing() as db:
            db.execute("UPDATE runs SET served = 1 WHERE id = ?", (run,))

    def get(self, run: str) -> Run | None:
        return next(iter(self._select("WHERE id = ?", run)), None)

    def is_warm(self, run: Run) -> bool:
        return run.status == "warm" and bool(self._select("WHERE id = ? AND status = 'warm'", run.id))

    def find(self, name: str) -> Run:
        """By id, unique prefix, or "last"."""
        name = one_line(name)
        if name == "last":
            found = self._select(f"WHERE {_OWN} AND {_SHOWN} LIMIT 1")
        else:
            found = self._select("WHERE substr(id, 1, ?) = ? LIMIT 2", len(name), name) if name else []
        if len(found) == 1:
            return found[0]
        problem = f"more than one run starts with {name!r}" if found else f"there is no run {name!r}"
        raise RecordError(f"{problem}; `fumehood runs list` shows them")

    def lines(self, run: Run, containing: str = "") -> Iterator[bytes]:
        """The run's events as stored, a page at a time so that a long record needs little memory."""
        query = """SELECT CAST(line AS BLOB) FROM events
            WHERE run = ? AND seq > ? AND seq <= ? AND instr(CAST(line AS BLOB), ?) ORDER BY seq"""
        end, has_more = _BEFORE_ALL, True
        while has_more:
            with self.database.reading() as db:
                after, (end, has_more) = end, _page_end(db, run.number, end)
                rows = db.execute(query, (run.number, after, end, containing.encode())).fetchall()
            yield from (row[0] for row in rows)

    def events(self, run: Run, kind: str = "", containing: str = "") -> Iterator[dict[str, Any]]:
        """Those whose type starts with `kind`."""
        for line in self.lines(run, containing or f'"type":"{kind}'):
            try:
                event = msgspec.json.decode(line, type=dict[str, Any])
            except msgspec.DecodeError, UnicodeDecodeError:
                raise RecordError(f"run {run.id} has a damaged event; see `fumehood runs verify`") from None
            if event.get("type", "").startswith(kind):
                yield event

    def verify(self, run: Run) -> str | None:
        """What is wrong with the run's events, if anything."""
        lines = self.lines(run)
        if run.ended is None:  # it may have gone on since `run` was read
            lines = (line for _, line in zip(range(run.events), lines, strict=False))
        if problem := chain.check(run.id, lines, run.events, run.head):
            return problem
        if run.ended is not None and not any(self.events(run, "run.end")):
            return "the run has ended, but its closing event is missing: the record was truncated"
        return None

    def remove(self, run: Run) -> None:
        remove_tree(self.artifacts(run.id))
        with self.database.writing() as db:
            db.execute("DELETE FROM runs WHERE number = ?", (run.number,))
            has_more = _remove_page(db, run.number)
        if has_more:
            self._finish_removals(wait=True)

    def _finish_removals(self, *, wait: bool) -> None:
        """Also those that a kill has cut short."""
        with self.database.reading() as db:
            begun = [row[0] for row in db.execute("SELECT -run FROM events WHERE run < 0")]
        if not begun:
            return
        (turn := self.home / "removing").touch()
        with contextlib.suppress(BlockingIOError), Lock(turn, wait=wait):
            while begun:
                started = time.monotonic()
                with self.database.writing() as db:
                    if not _remove_page(db, begun[-1]):
                        begun.pop()
                time.sleep(time.monotonic() - started)  # others only poll for the database

    def expire(self) -> None:
        """Uploaded runs go by their own dates alone, and take no room from this machine's."""
        for run in self._select("WHERE expires < ?", time.time()):
            self.remove(run)
        self._finish_removals(wait=False)

    def has_waiting_changes(self, run: Run) -> bool:
        """Here or on a node. A run on a fleet has them in the run beside it, and its id is what finds them."""
        return any(
            each.changes == "pending" or (self.artifacts(each.id) / STRANDED).exists()
            for each in filter(None, (run, self.get(beside(run.id))))
        )

    def prune(self, keep: Keep, ending: str) -> None:
        """Drop the runs that ended longest ago, past any cap. Live ones and those with waiting changes stay.

        Only those of the ending run's tenant count, or one tenant could push out another's record and work.
        """
        oldest = time.time() - keep.age if keep.age else 0
        newer = "OVER (ORDER BY ended IS NULL DESC, ended DESC)"
        ranked = f"SELECT number, row_number() {newer} AS place, sum(size) {newer} AS total FROM runs"
        own = "expires IS NULL AND tenant = (SELECT tenant FROM runs WHERE id = ?4)"
        ranked += f" WHERE status != 'warm' AND {own}"
        clause = f"""WHERE ended IS NOT NULL AND {own} AND changes != 'pending' AND number IN (
            SELECT number FROM ({ranked}) AS ranked
            WHERE place > ?1 OR total > ?2 UNION SELECT number FROM runs WHERE ended < ?3) AND id != ?4"""
        for run in self._select(clause, keep.runs, int(keep.size), oldest, ending):
            is_recent = (run.ended or 0) > time.time() - _UNFETCHED_SECONDS
            is_unfetched = is_recent and (self.artifacts(run.id) / UNFETCHED).exists()
            if not (is_unfetched or self.has_waiting_changes(run)):
                self.remove(run)

    def trust(self, path: str, digest: str) -> None:
        with self.database.writing() as db:
            db.execute("INSERT OR REPLACE INTO trusted VALUES (?, ?)", (os.fsencode(path), digest))

    def trusted_digest(self, path: str) -> str | None:
        with self.database.reading() as db:
            row = db.execute("SELECT digest FROM trusted WHERE path = ?", (os.fsencode(path),)).fetchone()
        return str(row[0]) if row else None
