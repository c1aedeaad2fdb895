"""Applies a run's changes, and undoes that: a plan, then one transaction."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from fumehood.errors import WorkspaceError
from fumehood.record.home import remove_tree
from fumehood.record.locks import Lock
from fumehood.text import one_line
from fumehood.workspace import transaction
from fumehood.workspace.apply import Plan
from fumehood.workspace.base import LINK, Version
from fumehood.workspace.branches import Branch
from fumehood.workspace.bundles import Arrival
from fumehood.workspace.changes import Change, is_git_name, link_stays_inside
from fumehood.workspace.journal import Journal, Swap
from fumehood.workspace.kept import UNDO, Kept, under
from fumehood.workspace.originals import is_intact, share, stored_bytes

_MOST_NAMED = 1000  # in the event


class Outcome(NamedTuple):
    plan: Plan
    branches: list[Branch]
    notes: list[str]


def _is_sound(change: Change, blobs: Path) -> bool:
    """The collector has checked this already; but what it stored could have been edited since."""
    return not any(part in ("", ".", "..") or is_git_name(part) for part in change.path.split("/")) and all(
        is_intact(blobs, version.digest) for version in (change.old, change.new) if version
    )


def _damaged(path: str) -> WorkspaceError:
    return WorkspaceError(f"the stored change to {one_line(path)} is damaged; nothing was changed")


class Homecoming:
    def __init__(self, kept: Kept) -> None:
        assert kept.run.project
        self._kept = kept
        self._project = kept.run.project
        self._blobs = kept.store.artifacts(kept.run.id) / UNDO

    @contextlib.contextmanager
    def _alone(self) -> Iterator[Lock]:
        kept = self._kept
        with kept.locked() as lock:
            try:
                self._blobs.mkdir(exist_ok=True)
                yield lock
            except OSError as error:
                place = f"{one_line(os.fsdecode(error.filename))}: " if error.filename else ""
                raise WorkspaceError(
                    f"nothing was changed: {place}{error.strerror}; mend that and try again"
                ) from None
            finally:
                kept.refresh()

    def _share(self, version: Version) -> None:
        """An undo has its own names for the content, so that it outlasts a discard."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._blobs}/{version.digest}")
        share(version.digest, self._kept.blobs, self._blobs)

    def apply(
        self, chosen: list[Change], arrivals: list[Arrival], *, markers: bool, commits_wait: bool
    ) -> Outcome:
        kept = self._kept
        with self._alone() as lock:
            changes, done = kept.changes(), kept.applied()
            chosen = [change for change in chosen if change.path not in done]
            for change in chosen:
                self._admit(change)
            plan = Plan(self._project, self._blobs, markers=markers)
            plan.add(chosen, changes.started_with)
            swaps = plan.swaps(
                "Leave those files with --skip PATH, or write conflicts in text between markers with --markers"
            )
            branches = [branch for arrival in arrivals for branch in self._take(arrival)]
            waiting = {change.path for change in changes.files} - done - {change.path for change in chosen}
            state = kept.run.changes
            state = "applied" if state == "pending" and not waiting and not commits_wait else state
            if chosen or branches or state != kept.run.changes:
                journal = self._journal("apply", plan, swaps, branches, state)
                journal.changes = [change.path for change in chosen]
                journal.event |= {"waiting": len(waiting), "previously": kept.run.changes}
                transaction.run(kept.store, journal, lock)
        at_home = [arrival.checked_out for arrival in arrivals if not waiting]
        notes = [
            branch.repository(self._project).advice(branch, files_are_home=branch in at_home)
            for branch in branches
        ]
        return Outcome(plan, branches, notes)

    def _admit(self, change: Change) -> None:
        blobs = self._kept.blobs
        if not _is_sound(change, blobs):
            raise _damaged(change.path)
        link = change.new and change.new.mode == LINK and stored_bytes(blobs, change.new.digest)
        if link and not link_stays_inside(change.path, os.fsdecode(link)):
            raise _damaged(change.path)
        for version in filter(None, (change.old, change.new)):
            self._share(version)

    def _take(self, arrival: Arrival) -> list[Branch]:
        repository = arrival.branches[0].repository(self._project)
        if branches := [branch for branch in arrival.branches if not repository.at(branch.ref)]:
            repository.take(arrival.bundle)
        return branches

    def undo(self, skip: Sequence[str]) -> Outcome:
        """An apply run backwards, so later edits are merged or named in the same way."""
        kept = self._kept
        with self._alone() as lock:
            receipts = self._undoable()
            edits = [edit for receipt in receipts for swap in receipt.swaps for edit in swap.edits]
            changes = [Change(os.fsencode(edit.path), edit.after, edit.before) for edit in edits]
            skipped = set(under(skip, changes, "applied change", self._blobs))
            if damaged := next((each for each in changes if not _is_sound(each, self._blobs)), None):
                raise _damaged(damaged.path)
            plan = Plan(self._project, self._blobs)
            plan.add(
                [change for change in changes if change not in skipped],
                modes={edit.path: edit.had_mode for edit in edits},
            )
            swaps = plan.swaps("Set your edits aside, or leave those files as they are with --skip PATH")
            made = [branch for receipt in receipts for branch in receipt.branches]
            branches = [branch for branch in made if self._can_remove(branch)]
            state = "discarded" if kept.run.changes == "discarded" else receipts[-1].event["previously"]
            journal = self._journal("undo", plan, swaps, branches, state)
            journal.event["undone"] = [receipt.token for receipt in receipts]
            journal.keep_folders = {path: mode for each in receipts for path, mode in each.folders.items()}
            transaction.run(kept.store, journal, lock)
            if not kept.receipts():
                remove_tree(self._blobs)
        notes = [f"the branch {each} stays as you have it" for each in made if each not in branches]
        return Outcome(plan, branches, notes)

    def _undoable(self) -> list[Journal]:
        """Newest first, and all of them unless two wrote the same file; the rest takes another undo."""
        found: list[Journal] = []
        written: set[str] = set()
        for receipt in reversed(self._kept.receipts()):
            paths = {edit.path for swap in receipt.swaps for edit in swap.edits}
            if paths & written:
                break
            found.append(receipt)
            written |= paths
        if not found:
            raise WorkspaceError(f"run {self._kept.run.id} has no apply to undo")
        return found

    def _can_remove(self, branch: Branch) -> bool:
        try:
            return branch.repository(self._project).is_untouched(branch)
        except WorkspaceError:
            return False

    def _journal(
        self,
        kind: Literal["apply", "undo"],
        plan: Plan,
        swaps: list[Swap],
        branches: list[Branch],
        state: str,
    ) -> Journal:
        event = {
            "count": len(plan.edits),
            "project": self._project,
            "files": [
                {"path": edit.path, "sha256": edit.after and edit.after.digest}
                for edit in list(plan.edits.values())[:_MOST_NAMED]
            ],
            "merged": plan.merged + plan.marked,
            "branches": {str(branch): branch.tip for branch in branches},
        }
        here = {}
        with contextlib.suppress(OSError):  # the owner's shell must not be left in a folder that is gone
            here = {
                each: mode for each, mode in plan.folders.items() if f"{self._project}/{each}" == os.getcwd()
            }
        token, run = os.urandom(6).hex(), self._kept.run.id
        return Journal(token, run, self._project, kind, swaps, plan.folders, here, branches, [], event, state)
