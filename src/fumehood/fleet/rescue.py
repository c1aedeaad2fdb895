"""Brings a run home from the shelf, with the changes that its owner could not fetch. Every function blocks."""

import tempfile
from pathlib import Path

from fumehood.errors import RecordError
from fumehood.fleet import records
from fumehood.fleet.shelf import Shelf
from fumehood.record.log import Log
from fumehood.record.sightings import sightings_of
from fumehood.record.store import STRANDED, UNFETCHED, Run, Store, beside
from fumehood.sandbox import stranded
from fumehood.sandbox.remote import delta
from fumehood.sandbox.runs import LiveRun
from fumehood.workspace.copy import copy_in
from fumehood.workspace.originals import Originals

_OF_THE_CHAIN = ("seq", "time", "run", "type", "hash")


def fetch(shelf: Shelf, store: Store, name: str) -> Run:
    """Copies a run from the shelf to this machine's record."""
    if not (pieces := list(records.shelved(shelf, name))) and store.get(beside(name)):
        raise RecordError(
            f"the node of run {name} has left nothing in {shelf.place}. If it is only cut off, try again later; "
            f"if it has died, `fumehood diff {name}` shows all that there is"
        )
    if not pieces:
        raise RecordError(
            f"the fleet's store has no run {name}; check its id, or if its owner has just died, wait for its lease"
        )
    if run := store.get(name):
        if run.ended is None:
            raise RecordError(f"run {name} is going, and its owner here keeps its record up to date")
        if not pieces[-1].is_last and run.events > pieces[-1].after + len(pieces[-1].lines):
            return run
        store.remove(run)  # the node's own account is the fuller one
    live = LiveRun.begin(store, name)
    for piece in pieces:
        run = records.take(shelf, store, piece)
    assert run
    records.add_revocations(shelf, log := Log(store, run))
    live.end(log, "killed", None, reason="the fleet's store has no end for this run")
    return store.find(name)


def _begin_again(store: Store, old: Run, name: str, theirs: Run) -> Log:
    start = next(store.events(old, "run.start"))
    if name == old.id:
        store.remove(old)
    log = Log(store, store.create(name, old.title, old.project, old.tenant))
    log.add("run.start", **{key: value for key, value in start.items() if key not in _OF_THE_CHAIN})
    for each in sightings_of(store, theirs):
        log.add("planted", channel=each.channel, host=each.host)
    log.commit()
    return log


def changes(shelf: Shelf, store: Store, theirs: Run) -> str | None:
    """Returns the id for `diff` and `apply`, if this machine was waiting for changes that the shelf has."""
    old, key = store.get(beside(theirs.id)), records.changes_key(theirs.id)
    if not (old and old.project and (store.artifacts(old.id) / STRANDED).exists() and shelf.has(key)):
        return None
    if not any(each.is_last for each in records.shelved(shelf, theirs.id)):  # its marks are not all known yet
        return None
    end = next(store.events(theirs, "run.end"))
    with tempfile.TemporaryDirectory(dir=store.home) as folder:
        shelf.get_tree(key, fetched := Path(folder, "changes"))
        # A run that was applied in part stays, so that this can still be undone.
        live, log = LiveRun.begin(store, "" if any(store.events(old, "apply")) else old.id), Log(store, old)
        try:
            stranded.take_up(store.artifacts(old.id), live.scratch, Originals(store.home, old.project))
            with (fetched / UNFETCHED).open("rb") as source:
                delta.catch_up(source, copy_in(live.scratch), stranded.written(live.scratch))
            log = _begin_again(store, old, live.id, theirs)
            stranded.have_changes(live.scratch)
        finally:
            live.end(log, theirs.status, None, theirs.exit_code, end.get("reason", ""), end["private"])
    shelf.remove(key)
    return theirs.id if live.id == old.id else live.id
