"""Attempts to disclose a planted credential. They go with a run's files, and outlast its record."""

from collections.abc import Iterable

import msgspec

from fumehood.record.store import Run, Store

_BRING_FILES = ("run.start", "mount", "rollback")


class Sighting(msgspec.Struct, frozen=True):
    run: str
    channel: str
    host: str


def as_fields(sightings: Iterable[Sighting]) -> dict[str, object]:
    """For an event that brings stored files in."""
    listed = [msgspec.structs.asdict(each) for each in sightings]
    return {"planted": listed} if listed else {}


def sightings_of(store: Store, run: Run) -> list[Sighting]:
    """Its own, and those that came with files."""
    found = []
    for event in store.events(run, containing='"planted"'):
        if event["type"] == "planted":
            found.append(msgspec.convert(event, Sighting))
        elif event["type"] in _BRING_FILES:
            found += msgspec.convert(event.get("planted", []), list[Sighting])
    return list(dict.fromkeys(found))
