"""A stored tree of files: written from a hostile source, and never changed afterwards."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec

from fumehood.errors import WorkspaceError
from fumehood.policy.units import Size
from fumehood.text import one_line
from fumehood.wire.trees import Entry
from fumehood.workspace.placing import Placer

MOST_ENTRIES = 4_000_000
_FREE_BYTES = 256 << 20  # what is always left for the host


class Item(msgspec.Struct, frozen=True, array_like=True, gc=False):
    mode: int
    size: int = 0
    mtime_ns: int = 0
    target: bytes = b""
    origin: int = 0  # of a file's content: equal in two trees only if one has it from the other

    @classmethod
    def of(cls, entry: Entry, origin: int = 0) -> Item:
        """As it is stored: readable by its owner, and with no set-id bit."""
        kind = stat.S_IFMT(entry.mode)
        if kind == stat.S_IFREG:
            return cls(kind | entry.mode & 0o777 | 0o400, entry.size, entry.mtime_ns, b"", origin)
        return (
            cls(kind | entry.mode & 0o1777 | 0o700)
            if kind == stat.S_IFDIR
            else cls(kind, target=entry.target)
        )


Listing = dict[bytes, Item]  # each folder before what it holds


def is_storable(mode: int) -> bool:
    return stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class Writer:
    """It writes only into folders that it has made itself, so no link can lead it anywhere."""

    def __init__(self, top: Path, most_bytes: int) -> None:
        top.mkdir(parents=True)
        disk = os.statvfs(top)
        self.listing: Listing = {}
        self.written = 0
        self.origin = int.from_bytes(os.urandom(7))
        self._top = os.fsencode(top) + b"/"
        self._most = most_bytes
        self._free = disk.f_bavail * disk.f_frsize - min(_FREE_BYTES, disk.f_blocks * disk.f_frsize // 20)

    def is_folder(self, path: bytes) -> bool:
        return not path or (path in self.listing and stat.S_ISDIR(self.listing[path].mode))

    def _place(self, path: bytes) -> bytes:
        folder, _, name = path.rpartition(b"/")
        if name in (b"", b".", b"..") or b"\0" in name or path[0:1] == b"/" or not self.is_folder(folder):
            raise WorkspaceError(f"{one_line(repr(os.fsdecode(path)))} is not a path within the tree")
        if len(self.listing) >= MOST_ENTRIES:
            raise WorkspaceError(f"there are over {MOST_ENTRIES:,} files; remove some")
        return self._top + path

    def reserve(self, size: int) -> None:
        self.written += size
        if self.written > self._most:
            raise WorkspaceError(
                f"the files pass the disk limit of {Size(self._most)}; raise disk under [limits]"
            )
        if self.written > self._free:
            raise WorkspaceError(
                "the disk that holds the state folder has no room for the files; free some space"
            )

    def add(self, entry: Entry, content: Iterable[bytes] = ()) -> None:
        place, item = self._place(entry.path), Item.of(entry, self.origin)
        if stat.S_ISDIR(item.mode):
            os.mkdir(place)
            os.chmod(place, stat.S_IMODE(item.mode))
        elif stat.S_ISLNK(item.mode):
            os.symlink(item.target.partition(b"\0")[0], place)
        else:
            with open(place, "xb") as file:
                file.writelines(content)
                os.fchmod(file.fileno(), stat.S_IMODE(item.mode))
            os.utime(place, ns=(item.mtime_ns, item.mtime_ns))
        self.listing[entry.path] = item

    def share(self, path: bytes, source: bytes, item: Item) -> bool:
        """Give a stored file a second name. False if it has gone, or the disk has no hard links."""
        try:
            os.link(source, self._place(path), follow_symlinks=False)
        except OSError:
            return False
        self.listing[path] = item
        return True

    def stored(self, path: bytes) -> bytes:
        return self._top + path

    def remove(self, path: bytes) -> None:
        if path not in self.listing:
            return
        if self.is_folder(path):
            for name in os.listdir(self._top + path):
                self.remove(path + b"/" + name)
        (os.rmdir if stat.S_ISDIR(self.listing.pop(path).mode) else os.unlink)(self._top + path)


def walk(top: str | Path, left_out: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    folders = [""]
    for folder in folders:
        for entry in os.scandir(f"{top}/{folder}"):
            if (path := folder + entry.name) not in left_out:
                yield path, (info := entry.stat(follow_symlinks=False))
                folders += [f"{path}/"] * stat.S_ISDIR(info.st_mode)


def copy(source: Path, target: Path, owner: int | None, left_out: Collection[str]) -> None:
    """What `target` has already stays, and no link in it is followed."""
    placer, entered = Placer(target, owner), {""}
    for path, info in walk(source, left_out):
        if path.rpartition("/")[0] not in entered:
            continue
        try:
            if stat.S_ISDIR(info.st_mode):
                placer.folder(path, stat.S_IMODE(info.st_mode))
                entered.add(path)
            else:
                placer.file(f"{source}/{path}", path, info)
        except FileExistsError:
            if stat.S_ISDIR(os.lstat(target / path).st_mode):
                entered.add(path)
