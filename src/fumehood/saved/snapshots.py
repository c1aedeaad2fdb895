"""Stored snapshots. Each is a folder that appears whole, and never changes."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from fumehood.errors import RecordError, UsageError
from fumehood.policy.packages import Locked
from fumehood.record.home import discard_folder, state_home
from fumehood.record.locks import Lock
from fumehood.record.sightings import Sighting
from fumehood.record.tenants import OWNER
from fumehood.saved.transfer import Likeness
from fumehood.saved.trees import Listing
from fumehood.text import one_line
from fumehood.workspace.survey import SMALL_BYTES, SMALL_FILES

FORMAT = 1
Part = Literal["root", "home", "tmp", "workspace", "folder"]
OnDamage = Callable[[RecordError], object] | None


class Snapshot(msgspec.Struct, frozen=True):
    """A sandbox's files at one moment. It stays until it is removed."""

    id: str
    run: str
    tenant: str
    created: float
    size: int
    files: int
    folder: str | None  # of a snapshot of one folder: from the workspace, or absolute
    project: str | None
    tier: str | None = None  # whose memory it holds as well

    def remove(self) -> None:
        remove(folder_of(state_home(), self.id, self.tenant))


class Launch(msgspec.Struct, frozen=True):
    """What a template adds to each start, beside its files."""

    env: dict[str, str] = {}
    path: list[str] = []
    services: dict[str, object] = {}  # as a policy has them


class About(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    run: str
    tenant: str
    created: float
    size: int = 0
    files: int = 0
    folder: bytes | None = None
    project: bytes | None = None
    family: str = ""  # the run whose copy of the project this descends from
    named: str | None = None  # the named workspace that the sandbox had
    layers: dict[Part, list[bytes]] = {}  # by part, the trees that are mounted and not copied
    private: list[str] = []
    nearby: list[str] = []
    planted: list[Sighting] = []
    locked: Locked = Locked()
    launch: Launch = Launch()
    tier: str | None = None


class _Versioned(msgspec.Struct):
    format: int


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            content = (folder / "about").read_bytes()
            if (found := msgspec.msgpack.decode(content, type=_Versioned).format) != FORMAT:
                raise RecordError(
                    f"{folder} has format {found}, and this fumehood reads {FORMAT}; upgrade it"
                )
            self.about = msgspec.msgpack.decode(content, type=About)
        except FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError:
            raise RecordError(
                f"{folder} is damaged, or was just removed; remove it, and make it again"
            ) from None
        self.project = (self.about.project and os.fsdecode(self.about.project)) or None
        self.place = None if self.about.folder is None else os.fsdecode(self.about.folder)

    @property
    def public(self) -> Snapshot:
        it = self.about
        return Snapshot(
            it.id, it.run, it.tenant, it.created, it.size, it.files, self.place, self.project, it.tier
        )

    def has(self, part: Part) -> bool:
        return part in self.about.layers

    def layers(self, part: Part) -> list[str]:
        return [os.fsdecode(path) for path in self.about.layers.get(part, ())]

    def likeness(self, part: Part, since_ns: int = 0) -> Likeness:
        try:
            listing = msgspec.msgpack.decode((self.folder / f"{part}.list").read_bytes(), type=Listing)
        except FileNotFoundError:
            listing = {}  # it has no such part, or has been removed since
        return Likeness(self.folder / part, listing, since_ns)

    def hold(self) -> Lock:
        """Keeps it from being removed."""
        try:
            lock = Lock(self.folder, shared=True)
            if self.folder.exists():
                return lock
            lock.release()
        except FileNotFoundError:
            pass
        raise _missing(self.about.id)

    def remove(self) -> None:
        remove(self.folder)


def remove(folder: Path) -> None:
    """It reads nothing, so a damaged one goes too."""
    if not (lock := Lock.if_free(folder)):
        raise UsageError(f"a running sandbox has started from {folder.name}; remove it once that has ended")
    with lock:
        discard_folder(folder)


def remove_if_free(snapshot: Snapshot) -> None:
    """One that was taken only to start forks goes with the last of them."""
    with contextlib.suppress(UsageError, FileNotFoundError):
        snapshot.remove()


def describe(folder: Path, about: About, listings: dict[Part, Listing]) -> Stored:
    """The last step of making one, after its trees."""
    for part, listing in listings.items():
        (folder / f"{part}.list").write_bytes(msgspec.msgpack.encode(listing))
    items = [
        item for listing in listings.values() for item in listing.values() if not stat.S_ISDIR(item.mode)
    ]
    whole = msgspec.structs.replace(
        about,
        size=about.size + sum(item.size for item in items),
        files=len(items),
        layers={part: about.layers.get(part, []) for part in listings},
    )
    (folder / "about").write_bytes(msgspec.msgpack.encode(whole))
    return Stored(folder)


def big_trees(listing: Listing, may_be_layer: Callable[[bytes], bool]) -> list[bytes]:
    """The outermost folders that are worth a mount of their own."""
    entries, size = Counter[bytes](), Counter[bytes]()
    for path, item in reversed(listing.items()):
        above = path.rpartition(b"/")[0]
        entries[above] += 1 + entries.get(path, 0)
        size[above] += item.size + size.get(path, 0)
    found: list[bytes] = []
    for path in sorted(each for each in entries if entries[each] > SMALL_FILES or size[each] > SMALL_BYTES):
        if path and not any(path.startswith(outer + b"/") for outer in found) and may_be_layer(path):
            found.append(path)
    return found


def readable(folders: Iterable[Path], on_damage: OnDamage = None) -> Iterator[Stored]:
    """One that is damaged hides no other."""
    for folder in folders:
        try:
            yield Stored(folder)
        except RecordError as error:
            if on_damage and folder.exists():
                on_damage(error)


def every(home: Path, tenant: str | None = None, on_damage: OnDamage = None) -> list[Stored]:
    """Newest first."""
    found = readable(home.glob(f"snapshots/{tenant or '*'}/*"), on_damage)
    return sorted(found, key=lambda each: -each.about.created)


def _missing(name: str) -> UsageError:
    return UsageError(
        f"there is no snapshot {one_line(name)!r} for this tenant; see `fumehood snapshot list`"
    )


def find(home: Path, wanted: Snapshot | str, tenant: str | None) -> Stored:
    return Stored(folder_of(home, wanted, tenant))


def folder_of(home: Path, wanted: Snapshot | str, tenant: str | None) -> Path:
    """By id or unique prefix. A tenant has its own and the owner's; with no tenant, any is found."""
    name = wanted.id if isinstance(wanted, Snapshot) else str(wanted)
    tenants = dict.fromkeys((tenant, OWNER)) if tenant else ["*"]
    is_id = name.isascii() and name.isalnum()
    found = [folder for each in tenants if is_id for folder in home.glob(f"snapshots/{each}/{name}*")]
    if len(found) > 1:
        raise UsageError(f"more than one snapshot starts with {name!r}; give more of its id")
    if not found:
        raise _missing(name)
    return found[0]
