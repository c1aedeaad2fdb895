"""An index of one run's events, which grows with the run, so that any page of a long record comes at once."""

import threading
from array import array
from collections.abc import Iterator, Sequence
from typing import get_args

import msgspec

from fumehood.dashboard.rows import Event, Group, Row, group_of, is_read, row
from fumehood.dashboard.tally import Tally
from fumehood.errors import RecordError
from fumehood.record.store import Run, Store

_PAGE = 2000  # the database is held meanwhile, and a run in this process may want it
# The event that ends another, which that is, and the field that they share.
_ENDS = {
    "command.end": ("command.start", "command"),
    "browser.result": ("browser.step", "step"),
    "approval.end": ("approval", "id"),
    "python.end": ("python.start", ""),
    "saved_tool.end": ("saved_tool.queued", "id"),
    "outcome": ("decision", "url"),
}
_BEGINS = dict(_ENDS.values())
_decode = msgspec.json.Decoder(Event).decode


def _event(seq: int, line: bytes) -> Event:
    try:
        return {"type": "damaged", "time": ""} | _decode(line) | {"seq": seq}
    except msgspec.DecodeError, UnicodeDecodeError:
        return {"seq": seq, "time": "", "type": "damaged", "reason": "see `fumehood runs verify`"}


class Timeline:
    """Hold `lock` while using it."""

    def __init__(self, store: Store, run: Run) -> None:
        self.lock = threading.Lock()
        self.tally = Tally()
        self._store = store
        self._run = run
        self._read = 0
        self._groups = {name: array("q") for name in ("all", *get_args(Group))}
        self._open: dict[tuple[str, object, object], list[int]] = {}
        self._ends: dict[int, int] = {}
        self._search: tuple[str, int, set[int]] = "", 0, set()

    def _pages(
        self, after: int, columns: str, condition: str = "1", *values: str
    ) -> Iterator[Sequence[bytes]]:
        query = f"SELECT {columns} FROM events WHERE run = ? AND seq > ? AND seq <= ? AND {condition} ORDER BY seq"
        for start in range(after, self._run.events, _PAGE):
            span = self._run.number, start, min(start + _PAGE, self._run.events)
            with self._store.database.reading() as db:
                found = db.execute(query, (*span, *values)).fetchall()
            yield from found

    def catch_up(self, run: Run) -> None:
        self._run = run if run.events >= self._run.events else self._run
        for seq, line in self._pages(self._read, "seq, CAST(line AS BLOB)"):
            self._add(_event(int(seq), line))
        self._read = self._run.events

    def _add(self, event: Event) -> None:
        kind, seq, method = event["type"], event["seq"], event.get("method")
        self.tally.add(event)
        if kind in _ENDS:
            key = _ENDS[kind][0], event.get(_ENDS[kind][1]), method
            if waiting := self._open.get(key):
                self._ends[waiting.pop()] = seq
                if not waiting:
                    del self._open[key]
                return
        elif kind in _BEGINS and (kind != "decision" or _may_write(event)):
            self._open.setdefault((kind, event.get(_BEGINS[kind]), method), []).append(seq)
        self._groups["all"].append(seq)
        self._groups[group_of(event)].append(seq)

    def counts(self) -> dict[str, int]:
        return {name: len(each) for name, each in self._groups.items()}

    def matching(self, group: str, text: str) -> Sequence[int]:
        """The first events of the rows. Their ends, with a command's output, are searched too."""
        if not text:
            return self._groups[group]
        _, after, found = self._search if self._search[0] == text else (text, 0, set[int]())
        # The hash comes last, and would match any short number.
        condition = (
            "instr(lower(substr(CAST(line AS TEXT), 1, instr(CAST(line AS TEXT), ',\"hash\":'))), lower(?))"
        )
        as_stored = msgspec.json.encode(text).decode()[1:-1]
        found.update(int(each[0]) for each in self._pages(after, "seq", condition, as_stored))
        self._search = text, self._read, found
        return [seq for seq in self._groups[group] if seq in found or self._ends.get(seq) in found]

    def _one(self, seq: int) -> Event:
        query = "SELECT CAST(line AS BLOB) FROM events WHERE run = ? AND seq = ?"
        with self._store.database.reading() as db:
            found = db.execute(query, (self._run.number, seq)).fetchone()
        if found is None:
            raise RecordError(f"run {self._run.id} has no event {seq}")
        return _event(seq, found[0])

    def pair(self, seq: int) -> tuple[Event, Event | None]:
        return self._one(seq), self._one(self._ends[seq]) if seq in self._ends else None

    def rows(self, seqs: Sequence[int]) -> list[Row]:
        return [row(*self.pair(seq), is_live=self._run.ended is None) for seq in seqs]


def _may_write(event: Event) -> bool:
    return event.get("decision") == "allow" and bool(event.get("method")) and not is_read(event)
