"""The SQLite file: its format, and one connection that threads and forks can share safely."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from fumehood.errors import RecordError
from fumehood.record.locks import Lock

# Entry N takes a store from format N to N + 1. The format covers the whole state folder.
_MIGRATIONS = (
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        started REAL NOT NULL,
        ended REAL,
        status TEXT NOT NULL DEFAULT 'running',
        title TEXT NOT NULL,
        tenant TEXT NOT NULL,
        project BLOB,
        exit_code INTEGER,
        changes TEXT NOT NULL DEFAULT 'none',
        changed_files INTEGER NOT NULL DEFAULT 0,
        events INTEGER NOT NULL DEFAULT 0,
        head TEXT NOT NULL DEFAULT '',
        size INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE events (run INTEGER NOT NULL, seq INTEGER NOT NULL, line BLOB NOT NULL, PRIMARY KEY (run, seq));
    CREATE TABLE trusted (path BLOB PRIMARY KEY, digest TEXT NOT NULL);
    """,
    "ALTER TABLE runs ADD COLUMN expires REAL;",
    "ALTER TABLE runs ADD COLUMN served INTEGER NOT NULL DEFAULT 0;",
)
FORMAT = len(_MIGRATIONS)
_BUSY_SECONDS = 30

_guard = threading.RLock()
_connections: dict[Path, tuple[sqlite3.Connection, int]] = {}
_MOST_OPEN = 4  # a process normally has one state folder


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    # A commit survives the process's death at once, and a power cut after `sync`.
    connection.executescript(
        "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304"
    )
    if _format(connection, path) < FORMAT:
        with Lock(path.parent):
            connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
            for number in range(_format(connection, path), FORMAT):
                connection.executescript(
                    f"BEGIN IMMEDIATE; {_MIGRATIONS[number]} PRAGMA user_version = {number + 1}; COMMIT"
                )
    return connection


def _format(connection: sqlite3.Connection, path: Path) -> int:
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise RecordError(
            f"{path.parent} has store format {found}, and this fumehood reads up to {FORMAT}; "
            "upgrade fumehood, or set FUMEHOOD_HOME to another folder"
        )
    return found


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _guard:
            # The folder may have been deleted and made anew since this process last used it.
            if path in _connections and (not path.exists() or path.stat().st_ino != _connections[path][1]):
                _connections.pop(path)[0].close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with _guard:
            try:
                if self._path not in _connections:
                    if len(_connections) >= _MOST_OPEN:
                        _connections.pop(next(iter(_connections)))[0].close()
                    _connections[self._path] = _connect(self._path), self._path.stat().st_ino
                yield _connections[self._path][0]
            except sqlite3.Error as error:
                raise RecordError(
                    f"cannot use the record {self._path}: {error}; check the disk's free space, "
                    "or move the file away if it is damaged"
                ) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.reading() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def forget_removed(self) -> None:
        """Leave no removed row readable in the journal."""
        with self.reading() as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def sync(self) -> None:
        """Put every commit on the disk itself. It holds no lock, so others can write meanwhile."""
        with contextlib.suppress(FileNotFoundError), open(f"{self._path}-wal", "rb") as journal:
            os.fdatasync(journal.fileno())


def _before_fork() -> None:
    """A child that inherits an open connection believes that it holds the parent's file locks."""
    _guard.acquire()
    while _connections:
        _connections.popitem()[1][0].close()


os.register_at_fork(before=_before_fork, after_in_parent=_guard.release, after_in_child=_guard.release)
