"""The changes that a finished run has kept: showing, applying and dropping them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, WorkspaceError
from fumehood.record.home import remove_tree, tree_size, write_whole
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.masker import Masker
from fumehood.record.store import Run, Store
from fumehood.workspace.changes import LARGEST_TEXT, Change, ChangeSet
from fumehood.workspace.originals import store_bytes

_MOST_NAMED = 1000  # in the event; the list itself is whole


FILES, _COMMITS = "files", "commits"


def commits_folder(artifacts: Path, repository: bytes) -> Path:
    return (
        artifacts
        / _COMMITS
        / ("top" if repository == b".git" else hashlib.sha256(repository).hexdigest()[:8])
    )


def mask(changes: ChangeSet, blobs: Path, masker: Masker) -> None:
    """The files themselves must come home as they are; what is shown of them must hold no secret."""
    for change in changes.files if masker else ():
        for version in filter(None, (change.old, change.new)):
            if version.size <= LARGEST_TEXT and masker.finds(data := (blobs / version.digest).read_bytes()):
                changes.masked[version.digest] = store_bytes(blobs, [masker.data(data)])[0]


def keep(log: Log, changes: ChangeSet, private: Sequence[str]) -> int:
    """Store the list of changes and bind it into the record. Returns the bytes that the run now keeps."""
    folder = log.store.artifacts(log.run.id)
    if changes == ChangeSet():
        return 0
    mask(changes, folder / FILES, log.masker)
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
        private=private,
        behind=[change.path for change in changes.behind],
        commits=[
            {
                "folder": os.fsdecode(os.path.dirname(git)),
                "branches": names,
                "fetch_from": str(commits_folder(folder, git)),
            }
            for git, names in changes.commits.items()
        ],
        left={os.fsdecode(name): reason for name, reason in changes.left.items()},
    )
    return sum(tree_size(folder / name) for name in (FILES, _COMMITS)) + len(listing)


class Kept:
    def __init__(self, store: Store, run: Run) -> None:
        if run.ended is None:
            raise WorkspaceError(f"run {run.id} is still going; its changes are kept when it ends")
        self.store = store
        self.run = run
        self.blobs = store.artifacts(run.id) / FILES

    def changes(self) -> ChangeSet:
        if self.run.changes == "discarded":
            raise WorkspaceError(f"the changes of run {self.run.id} were discarded")
        event = next(self.store.events(self.run, "changes"), None)
        if event is None:
            return ChangeSet()
        path = self.store.artifacts(self.run.id) / "changes"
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

        return patch(self.changes(), self.blobs)

    def choose(self, include: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Change]:
        """The changes that an apply would bring."""
        changes = self.changes()
        chosen = changes.files * (self.run.changes == "pending")
        chosen += _under(include, changes.behind, "ignored file")
        skipped = set(_under(skip, chosen, "change"))
        return [change for change in chosen if change not in skipped]

    def apply(self, include: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Change]:
        """Returns what was applied. With `skip`, the rest goes on waiting."""
        from fumehood.workspace.apply import Application

        changes = self.changes()
        chosen = changes.files * (self.run.changes == "pending") + _under(
            include, changes.behind, "ignored file"
        )
        skipped = set(_under(skip, chosen, "change"))
        if not (chosen := [change for change in chosen if change not in skipped]):
            return []
        assert self.run.project
        with Lock(self.store.artifacts(self.run.id)):
            Application(self.run.project, chosen, self.blobs).run()
            log = Log(self.store, self.run)
            log.add(
                "apply",
                count=len(chosen),
                project=self.run.project,
                included=list(include),
                skipped=list(skip),
            )
            log.commit(changes="applied" if changes.files and not skipped else self.run.changes)
        return chosen

    def discard(self) -> None:
        if self.run.changes != "pending":
            return
        folder = self.store.artifacts(self.run.id)
        with Lock(folder):
            log = Log(self.store, self.run)
            log.add("discard", count=self.run.changed_files)
            kept = (self.blobs, folder / _COMMITS)
            log.commit(artifact_bytes=-sum(map(tree_size, kept)), changes="discarded")
            for each in kept:
                remove_tree(each)


def _under(paths: Sequence[str], changes: list[Change], noun: str) -> list[Change]:
    found: dict[Change, None] = {}
    for path in [paths] if isinstance(paths, str) else paths:
        if not (below := [change for change in changes if Path(change.path).is_relative_to(path)]):
            raise WorkspaceError(f"the run kept no {noun} at {path!r}; give a path from the project's top")
        found |= dict.fromkeys(below)
    return list(found)


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
