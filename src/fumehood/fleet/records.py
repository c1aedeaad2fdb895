"""A run's record in pieces: from a node's store to the shelf, and into an owner's. Every function blocks."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping

import msgspec

from fumehood.errors import RecordError
from fumehood.fleet.messages import Piece
from fumehood.fleet.shelf import Shelf
from fumehood.record.log import Log
from fumehood.record.store import UNFETCHED, Run, Store
from fumehood.text import one_line

_PIECE_BYTES = 4 << 20
_FILES, _REVOKED = "files.tar", "revoked"


def piece_of(store: Store, run: Run, after: int) -> Piece:
    query = "SELECT CAST(line AS BLOB) FROM events WHERE run = ? AND seq > ? AND seq <= ? ORDER BY seq"
    lines, size = [], 0
    with store.database.reading() as db:
        rows = db.execute(query, (run.number, after, run.events))
        while size < _PIECE_BYTES and (row := rows.fetchone()):
            lines.append(row[0])
            size += len(row[0])
        rows.close()
    return Piece(run, after, lines)


def grown(store: Store, have: Mapping[str, int]) -> list[Run]:
    """Those with more events than `have` says, and those that have ended."""
    clause = """WHERE id IN (SELECT runs.id FROM json_each(?) AS had JOIN runs ON runs.id = had.key
        WHERE events > had.value OR ended IS NOT NULL)"""
    return store._select(clause, json.dumps(have))


def changes_key(name: str) -> str:
    return f"records/{name}/changes.tar"


def put(shelf: Shelf, store: Store, name: str, after: int) -> int:
    """Returns how many of the run's events the shelf now has. The piece that ends a run comes last of all."""
    run = store.find(name)
    folder = store.artifacts(name)
    if not after:  # first, so that no piece escapes its tenant's erasure
        shelf.put(f"tenants/{run.tenant}/{name}", b"")
    if run.ended and (folder / UNFETCHED).exists():
        shelf.put_tree(changes_key(name), folder, UNFETCHED)
    if run.ended and folder.exists() and (files := sorted(set(os.listdir(folder)) - {UNFETCHED})):
        shelf.put_tree(f"records/{name}/{_FILES}", folder, *files)
    while (piece := piece_of(store, run, after)).lines:
        shelf.put(f"records/{name}/{after:012}", msgspec.msgpack.encode(piece))
        after += len(piece.lines)
    return after


def note_revocations(shelf: Shelf, log: Log, outcomes: Mapping[str, str | None]) -> None:
    """They happen at the owner's once the node has closed its record, so the shelf has them beside its pieces."""
    for name, problem in outcomes.items():
        log.add(
            "revoke", secret=name, **({"reason": f"{name} was not revoked: {problem}"} if problem else {})
        )
    events = b"\n".join(log._waiting)
    log.commit()
    with contextlib.suppress(RecordError):  # the owner's own copy has them
        shelf.put(f"tenants/{log.run.tenant}/{log.run.id}", b"")
        shelf.put(f"records/{log.run.id}/{_REVOKED}", events)


def add_revocations(shelf: Shelf, log: Log) -> None:
    """With their own times, so that the chain is the same as the owner's."""
    log._waiting += (shelf.get(f"records/{log.run.id}/{_REVOKED}") or b"").splitlines()
    log.commit()


def shelved(shelf: Shelf, name: str) -> Iterator[Piece]:
    if not re.fullmatch("[0-9a-f]{12}", name):
        raise RecordError(f"{one_line(name, 80)!r} is not a run; give its whole id")
    for key in shelf.keys(f"records/{name}"):
        if key[-1].isdigit() and (content := shelf.get(key)):
            yield msgspec.msgpack.decode(content, type=Piece)


def count_shelved(shelf: Shelf, name: str) -> int:
    return max((each.after + len(each.lines) for each in shelved(shelf, name)), default=0)


def take(shelf: Shelf | None, store: Store, piece: Piece) -> Run:
    """Adds what is new in the piece, line for line, so that the node's hash chain still verifies."""
    theirs = piece.run
    run = store.get(theirs.id) or store.create(theirs.id, theirs.title, None, theirs.tenant)
    if run.ended or piece.after > run.events:
        return run
    if piece.is_last and shelf and shelf.has(key := f"records/{run.id}/{_FILES}"):
        shelf.get_tree(key, store.artifacts(run.id))
    lines = piece.lines[run.events - piece.after :]
    columns: dict[str, object] = {"started": theirs.started, "size": theirs.size}
    if lines:
        columns |= {"events": run.events + len(lines), "head": json.loads(lines[-1])["hash"]}
    if piece.is_last:
        columns |= {"ended": theirs.ended, "status": theirs.status, "exit_code": theirs.exit_code}
    with store.database.writing() as db:
        rows = ((run.number, seq, line) for seq, line in enumerate(lines, run.events + 1))
        db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
        settings = ", ".join(f"{name} = ?" for name in columns)
        db.execute(f"UPDATE runs SET {settings} WHERE number = ?", (*columns.values(), run.number))
    return msgspec.structs.replace(run, **columns)
