"""Templates and snapshots on the shelf. A node's own copies are a cache. Every function blocks."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from fumehood.errors import UsageError
from fumehood.fleet.shelf import Shelf
from fumehood.record.tenants import OWNER, check_name
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.saved import snapshots
from fumehood.saved.snapshots import Snapshot, Stored
from fumehood.saved.templates import Name, Templates
from fumehood.text import one_line

TEMPLATE = "template-"  # in a tenant's list, beside its runs
_UNUSED_SECONDS = 7 * 86400
_SHARED = "shared"  # a file that tells a copy from a snapshot of the machine's own


def put_built(shelf: Shelf, stored: Stored) -> None:
    key = stored.folder.name
    if not shelf.has(f"templates/built/{key}.tar"):
        shelf.put(f"tenants/{stored.about.tenant}/{TEMPLATE}{key}", b"")  # first, for its tenant's erasure
        with stored.hold():
            shelf.put_tree(f"templates/built/{key}.tar", stored.folder)


def put_template(shelf: Shelf, home: Path, name: str) -> Name | None:
    """If this machine has one of that name, it becomes the fleet's."""
    templates = Templates(home)
    if (target := templates.names().get(name)) and (stored := templates.built(target.key)):
        put_built(shelf, stored)
        shelf.put(f"templates/names/{name}", msgspec.json.encode(target))
        return target
    return None


def remove_unnamed(shelf: Shelf, keys: set[str]) -> None:
    names = filter(None, map(shelf.get, shelf.keys("templates/names")))
    for key in keys - {msgspec.json.decode(each, type=Name).key for each in names}:
        shelf.remove(f"templates/built/{key}.tar")


def is_unused(template: Stored) -> bool:
    return template.folder.stat().st_mtime < time.time() - _UNUSED_SECONDS


def drop_templates(home: Path, is_due: Callable[[Stored], bool]) -> None:
    """A node's copies, unless they are in use."""
    templates = Templates(home)
    for each in templates.every(lambda _: None):
        with contextlib.suppress(UsageError, FileNotFoundError):
            if is_due(each):
                templates.remove(each.folder.name)


def get_template(shelf: Shelf, home: Path, name: str, own: Name | None) -> str:
    """Returns its name on this machine, which goes by its content: owners may mean different ones by theirs."""
    key = f"templates/names/{check_name(name, 'template')}"
    if not (content := msgspec.json.encode(own) if own else shelf.get(key)):
        raise UsageError(
            f"there is no template {name}, here or in the fleet; make it with `fumehood template build`"
        )
    target, templates = msgspec.json.decode(content, type=Name), Templates(home)
    shelf.get_tree(f"templates/built/{target.key}.tar", templates.place(check_name(target.key, "template")))
    templates.built(target.key)  # marks it as used
    templates.give_name(local := hashlib.sha256(content).hexdigest()[:16], target)
    return local


def describe(shelf: Shelf, taken: Snapshot) -> None:
    shelf.put(f"snapshots/{taken.tenant}/{taken.id}.json", msgspec.json.encode(taken))


def project_of(shelf: Shelf, tenant: str, snapshot: Snapshot | str) -> str | None:
    """That whose copy a whole snapshot holds."""
    if isinstance(snapshot, Snapshot):
        return snapshot.project
    for owner in (tenant, OWNER):
        with contextlib.suppress(NotFoundError):
            if content := shelf.get(f"snapshots/{owner}/{_whole_id(shelf, owner, str(snapshot))}.json"):
                return msgspec.json.decode(content, type=Snapshot).project
    return None


def put_snapshot(shelf: Shelf, home: Path, taken: Snapshot) -> None:
    stored, key = snapshots.find(home, taken, taken.tenant), f"snapshots/{taken.tenant}/{taken.id}"
    with stored.hold():
        shelf.put_tree(f"{key}.tar", stored.folder)
    describe(shelf, taken)  # last: this is what lists it
    (stored.folder / _SHARED).touch()


def snapshot_ids(shelf: Shelf, tenant: str) -> list[str]:
    return [Path(key).stem for key in shelf.keys(f"snapshots/{tenant}") if key.endswith(".json")]


def _whole_id(shelf: Shelf, tenant: str, name: str) -> str:
    is_id = re.fullmatch("[0-9a-f]+", name)
    found = [each for each in snapshot_ids(shelf, tenant) if each.startswith(name)] if is_id else []
    if len(found) != 1:
        raise NotFoundError(f"there is no snapshot {one_line(name, 80)!r} of yours; give its whole id")
    return found[0]


def every_snapshot(shelf: Shelf, tenant: str) -> list[Snapshot]:
    """Newest first."""
    contents = (shelf.get(f"snapshots/{tenant}/{name}.json") for name in snapshot_ids(shelf, tenant))
    found = [msgspec.json.decode(each, type=Snapshot) for each in contents if each]
    return sorted(found, key=lambda each: -each.created)


def get_snapshot(shelf: Shelf, home: Path, tenant: str, name: str, or_owners: bool) -> str:
    """Returns its whole id. As on one machine, a tenant has the owner's too, unless it is a server's."""
    if or_owners and not any(each.startswith(name) for each in snapshot_ids(shelf, tenant)):
        tenant = OWNER
    name = _whole_id(shelf, tenant, name)
    shelf.get_tree(f"snapshots/{tenant}/{name}.tar", folder := home / "snapshots" / tenant / name)
    (folder / _SHARED).touch()
    return name


def remove_snapshot(shelf: Shelf, tenant: str, name: str) -> None:
    name = _whole_id(shelf, tenant, name)
    for kind in ("json", "tar"):
        shelf.remove(f"snapshots/{tenant}/{name}.{kind}")


def drop_removed(shelf: Shelf, home: Path) -> None:
    """This machine's copies of the snapshots that the shelf no longer has."""
    for stored in snapshots.every(home):
        it = stored.about
        is_copy = (stored.folder / _SHARED).exists()
        if is_copy and not shelf.has(f"snapshots/{it.tenant}/{it.id}.json"):
            snapshots.remove_if_free(stored.public)
