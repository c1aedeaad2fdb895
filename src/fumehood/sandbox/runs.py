"""A run's beginning and end. The end is the same whether its owner is alive or was killed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from fumehood.errors import FumehoodError
from fumehood.policy.sections import Keep
from fumehood.record.escrow import Escrow
from fumehood.record.home import remove_tree
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.store import Status, Store
from fumehood.sandbox import stranded
from fumehood.saved import leftovers, named
from fumehood.workspace import kept
from fumehood.workspace.copy import final_changes
from fumehood.workspace.originals import Originals

_ours: set[str] = set()
os.register_at_fork(after_in_child=_ours.clear)


class LiveRun:
    """A scratch folder under live/, locked for as long as its owner lives."""

    def __init__(self, store: Store, run: str, lock: Lock) -> None:
        self.store = store
        self.id = run
        self.scratch = store.home / "live" / run
        self.escrow = Escrow(self.scratch)
        self._lock = lock
        _ours.add(run)

    @classmethod
    def begin(cls, store: Store, run: str = "") -> LiveRun:
        run, live = run or os.urandom(6).hex(), _live(store)
        with Lock(live, shared=True):  # or the folder could be taken for abandoned before it is locked
            (live / run).mkdir(mode=0o700)
            return cls(store, run, Lock(live / run))

    def end(
        self,
        log: Log | None,
        status: Status,
        keep: Keep | None,
        exit_code: int | None = None,
        reason: str = "",
        private: Sequence[str] | None = None,
    ) -> None:
        """Only once no process of the sandbox is left. If this fails, the next start tries again."""
        try:
            if log and self.store.is_warm(log.run):  # nobody has used it
                self.store.remove(log.run)
            elif log and log.run.ended is None:
                self._close_record(log, status, exit_code, reason, private)
            self.escrow.drop()
            if log and log.run.project:
                originals = Originals(self.store.home, log.run.project)
                stranded.put_aside(self.scratch, self.store.artifacts(log.run.id), originals)
            remove_tree(self.scratch)
        finally:
            self.escrow.release()
            self._lock.release()
            _ours.discard(self.id)
        if log and log.run.project:
            Originals(self.store.home, log.run.project).release(self.id, (keep or Keep()).size)
        if log and keep:
            self.store.prune(keep, self.id)
            named.sweep(self.store.home)
        if log and keep and log.run.project and (self.store.artifacts(self.id) / leftovers.FOLDER).exists():
            leftovers.prune(self.store, keep.resumable)

    def _close_record(
        self, log: Log, status: Status, exit_code: int | None, reason: str, private: Sequence[str] | None
    ) -> None:
        are_secrets_lost = False
        if private is None:  # its owner was killed
            masker = self.escrow.recover()
            log.masker, are_secrets_lost = masker or log.masker, masker is None
            private = [event["source"] for event in self.store.events(log.run, "private")]
        named.keep_sightings(log)
        changes, at_home = final_changes(self.store.home, self.scratch, self.store.artifacts(self.id))
        changes.unmasked = are_secrets_lost and bool(changes.files)
        size = kept.keep(log, changes, private)
        leftovers.keep(self.scratch, self.store.artifacts(self.id), changes)
        log.add(
            "run.end",
            status=status,
            exit_code=exit_code,
            private=private,
            **({"reason": reason} if reason else {}),
        )
        log.commit(
            artifact_bytes=size,
            ended=time.time(),
            status=status,
            exit_code=exit_code,
            changes="pending"
            if changes.commits or (changes.files and not at_home)
            else "applied"
            if changes.files
            else "none",
            changed_files=len(changes.files),
        )


def _live(store: Store) -> Path:
    (store.home / "live").mkdir(exist_ok=True)
    return store.home / "live"


def open_store() -> Store:
    """The store, after winding up every run whose owner has died."""
    store = Store()
    kept.recover(store)
    store.expire()
    live = _live(store)
    if others := set(os.listdir(live)) - _ours:
        with Lock(live):
            abandoned = [LiveRun(store, name, lock) for name in others if (lock := Lock.if_free(live / name))]
        for each in abandoned:
            run = store.get(each.id)
            try:
                each.end(
                    Log(store, run) if run else None,
                    "killed",
                    None,
                    reason="fumehood was ended before it could finish",
                )
            except OSError, FumehoodError:
                continue  # its files stay for the next try; other work must not wait on it
    return store
