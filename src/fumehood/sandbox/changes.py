"""A sandbox's changes so far, or as they were kept."""

import asyncio
import functools
import os
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from fumehood.errors import RecordError, UsageError, WorkspaceError
from fumehood.isolation.guest import Entry, Guest
from fumehood.sandbox.results import Applied, ChangedFile, Changes
from fumehood.sandbox.runs import open_store
from fumehood.threads import offload
from fumehood.workspace.changes import Change, ChangeSet
from fumehood.workspace.kept import Kept, mask

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session
    from fumehood.workspace.bundles import Addition, Runner
    from fumehood.workspace.homecoming import Outcome


class ApplyOptions(TypedDict, total=False):
    """The flags of `fumehood apply`."""

    include: Sequence[str]  # ignored paths to bring as well
    skip: Sequence[str]  # paths to leave waiting
    commits: bool  # False leaves the commits waiting
    markers: bool  # write conflicts in text files between markers, as git does


def apply_run(kept: Kept, **options: Unpack[ApplyOptions]) -> Applied:
    """The one way home, for every front. It blocks, so a coroutine offloads it."""
    from fumehood.review.gate import check_before_apply

    if unknown := sorted(set(options) - set(ApplyOptions.__annotations__)):
        raise UsageError(
            f"there is no option {unknown[0]!r}; the options are {', '.join(ApplyOptions.__annotations__)}"
        )
    chosen = kept.choose(options.get("include", ()), options.get("skip", ()))
    check_before_apply(kept, chosen, options, added_by_commits)
    return _bring_home(kept, chosen, options)


def _bring_home(kept: Kept, chosen: list[Change], options: ApplyOptions) -> Applied:
    from fumehood.workspace.homecoming import Homecoming

    if not chosen and kept.run.changes != "pending":
        return Applied()
    with_commits = options.get("commits", True)
    arrivals = kept.arrivals(functools.partial(_git_sandbox, kept)) if with_commits else []
    commits_wait = not with_commits and bool(kept.waiting_commits())
    markers = options.get("markers", False)
    return _applied(Homecoming(kept).apply(chosen, arrivals, markers=markers, commits_wait=commits_wait))


def added_by_commits(kept: Kept) -> list[Addition]:
    """All text that the waiting commits add, also what a later one removes. With any, it starts a sandbox."""
    return [
        addition
        for arrival in kept.arrivals(functools.partial(_git_sandbox, kept))
        for addition in arrival.additions
    ]


def undo_run(kept: Kept, skip: Sequence[str] = ()) -> Applied:
    from fumehood.workspace.homecoming import Homecoming

    if not kept.receipts():
        raise WorkspaceError(f"run {kept.run.id} has no apply to undo")
    return _applied(Homecoming(kept).undo(skip))


def _applied(outcome: Outcome) -> Applied:
    plan, branches = outcome.plan, [branch.name for branch in outcome.branches]
    return Applied(sorted(plan.edits), plan.merged, plan.marked, plan.followed, branches, outcome.notes)


def _git_sandbox(kept: Kept, mounts: Mapping[str, str]) -> AbstractContextManager[Runner]:
    """On the run's own tier. A server's run had none on this host, so there only its policy's minimum holds."""
    from fumehood.sandbox.gitbox import git_sandbox

    start = next(kept.store.events(kept.run, "run.start"), {})
    least = start.get("policy", {}).get("min_isolation", "process")
    return git_sandbox(mounts, kept.tier if "mechanism" in start else least)


class FinishedRun:
    """The changes of a run that has ended, by its id, a unique prefix, or "last". Its methods block."""

    def __init__(self, run: str) -> None:
        store = open_store()
        self.id = Kept(store, store.find(run)).run.id

    def _kept(self) -> Kept:
        store = open_store()
        return Kept(store, store.find(self.id))

    def changes(self) -> Changes:
        kept = self._kept()
        return _report(kept.changes(), kept.blobs, kept.run.project)

    def apply(self, **options: Unpack[ApplyOptions]) -> Applied:
        """Bring them home. On ConflictError, nothing was changed."""
        return apply_run(self._kept(), **options)

    def undo(self, *, skip: Sequence[str] = ()) -> Applied:
        """Take them out again, and keep the edits made since. On ConflictError, nothing was changed."""
        return undo_run(self._kept(), skip)

    def discard(self) -> None:
        self._kept().discard()


class GuestTree:
    """The workspace as the supervisor reports it, for a tier whose files the host cannot read. For a thread."""

    def __init__(self, guest: Guest, top: str) -> None:
        self._guest = guest
        self._top = top
        self._loop = asyncio.get_running_loop()

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def list(self, folder: str, stamps: object = None) -> Sequence[Entry]:
        return self._wait(self._guest.list(f"{self._top}/{folder}"))

    def read(self, path: str) -> Iterator[bytes]:
        chunks = self._guest.read(f"{self._top}/{path}")

        async def step() -> bytes:
            return await anext(chunks, b"")

        try:
            while chunk := self._wait(step()):
                yield chunk
        finally:
            self._wait(chunks.aclose())

    def move_out(self, path: str, target: str) -> bool:
        return False


def changed_files(changes: ChangeSet, blobs: Path) -> list[ChangedFile]:
    from fumehood.workspace.renames import renames

    moves = renames(changes.files, blobs)
    sources = {move.source for move in moves.values()}
    return [
        ChangedFile(change.path, "renamed", os.fsdecode(moves[change.name].source))
        if change.name in moves
        else ChangedFile(change.path, change.kind)
        for change in changes.files
        if change.name not in sources
    ]


def _report(changes: ChangeSet, blobs: Path, project: str | None) -> Changes:
    from fumehood.workspace.patch import patch

    return Changes(
        changed_files(changes, blobs),
        b"".join(patch(changes, blobs, project)),
        {os.fsdecode(name): reason for name, reason in changes.left.items()},
        [change.path for change in changes.behind],
    )


def kept_of(session: Session) -> Kept:
    assert session.run
    if run := session.run.store.get(session.run.id):
        return Kept(session.run.store, run)
    raise RecordError(f"run {session.run.id} has been removed from the record")


async def changes_of(session: Session) -> Changes:
    run, workspace = session.run, session.workspace
    assert run

    def so_far() -> Changes:
        import tempfile

        with tempfile.TemporaryDirectory(dir=run.scratch) as blobs:
            mask(changes := workspace.changes(Path(blobs), tree), Path(blobs), session.masker)
            return _report(changes, Path(blobs), workspace.path)

    def at_the_end() -> Changes:
        kept = kept_of(session)
        return _report(kept.changes(), kept.blobs, kept.run.project)

    if not session.error:
        tree = None if session.machine.direct_access else GuestTree(session.guest, workspace.path)
        try:
            changes = await offload(so_far)
            if not session.error:  # or the tree was being removed while we read it
                return changes
        except OSError:
            if not session.error:
                raise
    await session.close()
    return await offload(at_the_end)
