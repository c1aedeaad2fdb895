"""The changes that a finished run has kept: showing, applying and dropping them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, WorkspaceError
from fumehood.record.home import remove_tree, tree_size, write_whole
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.store import Run, Store
from fumehood.workspace.changes import ChangeSet

_MOST_NAMED = 1000  # in the event; the list itself is whole


def blobs_of(store: Store, run: str) -> Path:
    return store.artifacts(run) / "files"


def keep(log: Log, changes: ChangeSet) -> int:
    """Store the list of changes and bind it into the record. Returns the bytes that the run now keeps."""
    folder = log.store.artifacts(log.run.id)
    if not changes.files and not changes.left:
        return 0
    folder.mkdir(parents=True, exist_ok=True)
    listing = msgspec.msgpack.encode(changes)
    write_whole(folder / "changes", listing)
    log.add(
        "changes",
        count=len(changes.files),
        digest=hashlib.sha256(listing).hexdigest(),
        files=[
            {"path": change.path, "change": change.kind, "sha256": change.new and change.new.digest}
            for change in changes.files[:_MOST_NAMED]
        ],
        left={os.fsdecode(name): reason for name, reason in changes.left.items()},
    )
    return tree_size(folder)


class Kept:
    def __init__(self, store: Store, run: Run) -> None:
        if run.ended is None:
            raise WorkspaceError(f"run {run.id} is still going; its changes are kept when it ends")
        self._store = store
        self.run = run
        self.blobs = blobs_of(store, run.id)

    def changes(self) -> ChangeSet:
        if self.run.changes == "discarded":
            raise WorkspaceError(f"the changes of run {self.run.id} were discarded")
        event = next(self._store.events(self.run, "changes"), None)
        if event is None:
            return ChangeSet()
        path = self._store.artifacts(self.run.id) / "changes"
        listing = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(listing).hexdigest() != event["digest"]:
            raise RecordError(f"the list of run {self.run.id}'s changes was edited or removed")
        return msgspec.msgpack.decode(listing, type=ChangeSet)

    def verify(self) -> None:
        for change in self.changes().files if self.run.changes != "discarded" else ():
            for version in filter(None, (change.old, change.new)):
                if _digest(self.blobs / version.digest) != version.digest:
                    raise RecordError(f"the kept content of {change.path!r} was edited or removed")

    def patch(self) -> Iterator[bytes]:
        from fumehood.workspace.patch import patch

        return patch(self.changes().files, self.blobs)

    def apply(self) -> ChangeSet:
        from fumehood.workspace.apply import Application

        changes = self.changes()
        if not changes.files:
            return changes
        assert self.run.project
        with Lock(self._store.artifacts(self.run.id)):
            Application(self.run.project, changes.files, self.blobs).run()
            log = Log(self._store, self.run)
            log.add("apply", count=len(changes.files), project=self.run.project)
            log.commit(changes="applied")
        return changes

    def discard(self) -> None:
        if self.run.changes != "pending":
            return
        folder = self._store.artifacts(self.run.id)
        with Lock(folder):
            log = Log(self._store, self.run)
            log.add("discard", count=self.run.changed_files)
            log.commit(artifact_bytes=-tree_size(self.blobs), changes="discarded")
            remove_tree(self.blobs)


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
