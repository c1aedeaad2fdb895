"""Appends to one run's record."""

import time
from typing import Any

import msgspec

from fumehood.errors import RecordError
from fumehood.policy.base import plain
from fumehood.record import chain
from fumehood.record.masker import Masker
from fumehood.record.store import Run, Store
from fumehood.text import harmless

_encode = msgspec.json.Encoder(enc_hook=str).encode


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return harmless(value) if isinstance(value, str) else value


class Log:
    """Events wait in memory until `commit`, so that a burst of reads costs one transaction."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store = store
        self.run = run
        self.size = 0
        self.artifact_bytes = 0  # not yet counted in the run's size
        self.masker = Masker()
        self._waiting: list[bytes] = []
        self._second = (0, "")

    def add(self, event: str, /, **fields: Any) -> None:
        try:
            rest = _encode(fields)
        except UnicodeEncodeError:  # a file name or an argument that is not UTF-8
            rest = _encode(fields := _encodable(fields))
        if self.masker.finds(rest):
            rest = _encode({name: self.masker.value(plain(value)) for name, value in fields.items()})
        start = f'{{"time":"{self._now()}","run":"{self.run.id}","type":"{event}"'.encode()
        encoded = b"%s,%s" % (start, rest[1:]) if fields else start + b"}"
        self._waiting.append(encoded)
        self.size += len(encoded)

    def _now(self) -> str:
        second, nanoseconds = divmod(time.time_ns(), 10**9)
        if second != self._second[0]:
            self._second = second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        return f"{self._second[1]}.{nanoseconds // 1000:06d}Z"

    def commit(self, *, artifact_bytes: int = 0, **columns: object) -> None:
        """Store the waiting events, and set the run's `columns` in the same transaction."""
        if not self._waiting and not columns:
            return
        number = self.run.number
        with self.store.database.writing() as db:
            row = db.execute("SELECT events, head FROM runs WHERE number = ?", (number,)).fetchone()
            if row is None:
                raise RecordError(f"run {self.run.id} was removed from the record while in use")
            seq, head = row
            rows = []
            for event in self._waiting:
                seq += 1
                line, head = chain.link(head, b'{"seq":%d,%s' % (seq, event[1:]))
                rows.append((number, seq, line))
            db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
            grown = artifact_bytes + self.artifact_bytes + sum(len(row[2]) for row in rows)
            settings = "".join(f", {name} = ?" for name in columns)
            db.execute(
                f"UPDATE runs SET events = ?, head = ?, size = size + ?{settings} WHERE number = ?",
                (seq, head, grown, *columns.values(), number),
            )
        self._waiting.clear()
        self.artifact_bytes = 0
