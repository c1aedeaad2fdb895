"""The changes that a finished run has kept: showing, choosing and dropping them."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fumehood.errors import FumehoodError, RecordError, WorkspaceError
from fumehood.policy.sections import TIERS, Tier
from fumehood.record.home import remove_tree, tree_size, write_whole
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.masker import Masker
from fumehood.record.store import STRANDED, Run, Store, beside
from fumehood.workspace.changes import LARGEST_TEXT, Change, ChangeSet
from fumehood.workspace.originals import is_intact, store_bytes, stored_bytes

if TYPE_CHECKING:
    from fumehood.workspace.bundles import Arrival, Sandboxes
    from fumehood.workspace.journal import Journal

_MOST_NAMED = 1000  # in the event; the list itself is whole

# In a run's folder.
FILES, UNDO, _COMMITS, _STATE = "files", "undo", "commits", "state"
UNREVIEWED = (FILES, _COMMITS, _STATE, STRANDED)  # what a discard removes
# In the state folder, while a project is being changed. Its folder is the lock.
JOURNAL = "applying/journal.json"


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
            if version.size <= LARGEST_TEXT and masker.finds(data := stored_bytes(blobs, version.digest)):
                changes.masked[version.digest] = store_bytes(blobs, [masker.data(data)])[0]


def keep(log: Log, changes: ChangeSet, private: Sequence[str]) -> int:
    """Store the list of changes and bind it into the record. Returns the bytes that the run now keeps."""
    folder = log.store.artifacts(log.run.id)
    if changes == ChangeSet():
        return 0
    mask(changes, folder / FILES, log.masker)
    if changes.files and not log.masker:
        start = next(log.store.events(log.run, "run.start"), {})
        changes.unmasked |= bool(start.get("policy", {}).get("secrets"))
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


@contextlib.contextmanager
def _one_writer(store: Store) -> Iterator[Lock]:
    """Waits for an apply that is under way, and puts back one whose every process was killed."""
    (journal := store.home / JOURNAL).parent.mkdir(exist_ok=True)
    with Lock(journal.parent) as lock:
        if journal.exists():
            from fumehood.workspace.transaction import recover

            recover(store)
        yield lock


def recover(store: Store) -> None:
    """Other work must not wait on a failure here; the next apply reports it."""
    if (store.home / JOURNAL).exists():
        with contextlib.suppress(OSError, FumehoodError), _one_writer(store):
            pass


class Kept:
    def __init__(self, store: Store, run: Run) -> None:
        run = run if run.project else store.get(beside(run.id)) or run
        if run.ended is None:
            raise WorkspaceError(f"run {run.id} is still going; its changes are kept when it ends")
        self.store = store
        self.run = run
        self.blobs = store.artifacts(run.id) / FILES
        self._arrivals: list[Arrival] | None = None

    @property
    def tier(self) -> Tier:
        """That which the run had. What it wrote is as hostile as it was, and needs the same wall."""
        named = next(self.store.events(self.run, "run.start"), {}).get("isolation")
        return next((tier for tier in TIERS if tier == named), "process")

    def refresh(self) -> None:
        self.run = self.store.find(self.run.id)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Lock]:
        with _one_writer(self.store) as lock:
            self.refresh()
            yield lock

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
                if not is_intact(self.blobs, version.digest):
                    raise RecordError(f"the kept content of {change.path!r} was edited or removed")

    def patch(self, *, binary: float | None = None) -> Iterator[bytes]:
        """`binary` is how many bytes of binary files to carry; any others are only named."""
        from fumehood.workspace.patch import patch

        return patch(self.changes(), self.blobs, self.run.project, binary)

    def receipts(self) -> list[Journal]:
        """Of the applies that have not been undone, oldest first."""
        tokens = [
            event["transaction"] for event in self.store.events(self.run, "apply") if "transaction" in event
        ]
        if not tokens:
            return []
        from fumehood.workspace.journal import Journal

        undone = {token for event in self.store.events(self.run, "undo") for token in event["undone"]}
        folder = self.store.artifacts(self.run.id) / UNDO
        return [Journal.load(folder / f"{token}.json") for token in tokens if token not in undone]

    def applied(self) -> set[str]:
        return {path for receipt in self.receipts() for path in receipt.changes}

    def choose(self, include: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Change]:
        """The changes that an apply would bring."""
        changes = self.changes()
        chosen = changes.files * (self.run.changes == "pending")
        chosen += under(include, changes.behind, "ignored file", self.blobs)
        skipped, done = set(under(skip, chosen, "change", self.blobs)), self.applied()
        return [change for change in chosen if change not in skipped and change.path not in done]

    def waiting_commits(self) -> list[bytes]:
        """The git folders in which commits were made that have not come home."""
        if self.run.changes != "pending":
            return []
        home = {branch.folder for receipt in self.receipts() for branch in receipt.branches}
        return [git for git in self.changes().commits if os.fsdecode(os.path.dirname(git)) not in home]

    def arrivals(self, sandboxes: Sandboxes) -> list[Arrival]:
        """The waiting commits, checked. That is done once, so what is reviewed is what arrives."""
        if self._arrivals is None:
            checked = (self._check(git, sandboxes) for git in self.waiting_commits())
            self._arrivals = list(filter(None, checked))
        return self._arrivals

    def _check(self, git: bytes, sandboxes: Sandboxes) -> Arrival | None:
        from fumehood.workspace.bundles import check

        assert self.run.project
        kept = commits_folder(self.store.artifacts(self.run.id), git)
        try:
            return check(kept, self.run.project, os.fsdecode(os.path.dirname(git)), self.run.id, sandboxes)
        except WorkspaceError as error:
            raise WorkspaceError(
                f"nothing was changed, because the run's commits cannot come home: {error}. "
                "To bring the files alone, use --no-commits"
            ) from None

    def discard(self) -> bool:
        """Whether there was anything to drop. An apply can still be undone afterwards."""
        folder = self.store.artifacts(self.run.id)
        with self.locked():
            kept = [folder / name for name in UNREVIEWED if (folder / name).exists()]
            if self.run.changes == "applied":  # its patch stays, as a part of the record
                kept = [each for each in kept if each.name in (_STATE, STRANDED)]
            if not self.receipts():  # an apply that was refused has left its copies
                remove_tree(folder / UNDO)
            if not kept and self.run.changes != "pending":
                return False
            log = Log(self.store, self.run)
            log.add("discard", count=self.run.changed_files * (self.run.changes == "pending"))
            freed = min(self.run.size, sum(map(tree_size, kept)))
            log.commit(
                artifact_bytes=-freed, changes="applied" if self.run.changes == "applied" else "discarded"
            )
            for each in kept:
                remove_tree(each)
            self.refresh()
        return True


def under(paths: Sequence[str], changes: list[Change], noun: str, blobs: Path) -> list[Change]:
    """Either name of a renamed file stands for both."""
    found: dict[bytes, Change] = {}
    for path in [paths] if isinstance(paths, str) else paths:
        if not (below := [change for change in changes if Path(change.path).is_relative_to(path)]):
            raise WorkspaceError(f"the run kept no {noun} at {path!r}; give a path from the project's top")
        found |= {change.name: change for change in below}
    if not found:
        return []
    from fumehood.workspace.renames import renames

    pairs = [{name, move.source} for name, move in renames(changes, blobs).items()]
    names = set(found).union(*(pair for pair in pairs if pair & found.keys()))
    return [change for change in changes if change.name in names]
