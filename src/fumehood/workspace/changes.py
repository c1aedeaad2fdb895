"""What a sandbox changed, computed from bytes and with the ignore rules that it started with."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from fumehood.isolation.guest import Entry
from fumehood.policy.units import Size
from fumehood.workspace import commits, project
from fumehood.workspace.base import LINK, Base, Version, git_mode
from fumehood.workspace.originals import is_stored, share, store_bytes
from fumehood.workspace.survey import DEEPEST, MOST_FILES
from fumehood.workspace.trees import Tree

# Names that some filesystem reads as .git: any case, FAT's short name, NTFS's endings, HFS's ignored marks.
_GIT = re.compile(r"(\.git|git~1)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)
_UNSEEN = dict.fromkeys((*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF))
_MOST_LEFT = 1000
_MOST_BEHIND, _MOST_BYTES_BEHIND = 2000, 64 << 20
TICK_NS = 10**7  # a file's time comes from a coarser clock than ours
IGNORED = "ignored"
_NEW_REPOSITORY = (
    "the history of a repository that was made inside; to save it, resume the run and use `git bundle create`"
)
LARGEST_TEXT = 32 << 20  # a larger file is named in a patch, not shown


def is_git_name(name: str) -> bool:
    return bool(_GIT.fullmatch(name.translate(_UNSEEN)))


def link_stays_inside(path: str, target: str) -> bool:
    """`..` may only lead the way: after a name, which could be a link, it could go anywhere."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = next((at for at, part in enumerate(parts) if part != ".."), len(parts))
    strays = any(part == ".." or is_git_name(part) for part in parts[ups:])
    return not target.startswith("/") and not strays and ups <= path.count("/")


class Change(msgspec.Struct, frozen=True):
    name: bytes
    old: Version | None
    new: Version | None
    owner_only: bool = False

    @property
    def path(self) -> str:
        return os.fsdecode(self.name)

    @property
    def kind(self) -> Literal["added", "deleted", "modified"]:
        return "added" if self.old is None else "deleted" if self.new is None else "modified"


class ChangeSet(msgspec.Struct):
    """The content of every version is a file named by its hash, in one folder."""

    files: list[Change] = []
    behind: list[Change] = []  # to ignored and withheld files: kept, and applied only if asked for
    left: dict[bytes, str] = {}  # paths whose changes are not kept, and why
    trees: list[bytes] = []  # the outermost folders that have such changes, and hold no source
    commits: dict[bytes, list[str]] = {}  # by repository, its branches with new commits
    masked: dict[str, str] = {}  # for content that holds a secret, the hash of what to show instead
    unmasked: bool = False  # the run's secrets were lost before these were read, so no content is shown
    started_with: bytes = b""  # the project's paths, as checksums: a file at any other may be a renamed one


def checksum(name: bytes) -> bytes:
    return zlib.crc32(name).to_bytes(4)


class Collector:
    def __init__(self, base: Base, tree: Tree, originals: Path, blobs: Path) -> None:
        self._base = base
        self._tree = tree
        self._originals = originals
        self._blobs = blobs
        self._room = base.most_bytes
        self._entries = 2 * MOST_FILES
        self._room_behind = _MOST_BYTES_BEHIND
        self._unlisted = set(base.by_folder)  # folders whose files count as deleted unless we come to them
        self._unseen: set[bytes] = set()  # such files of the folders that we have listed
        self._known_folders = folders_of(base.by_folder) | set(base.by_folder)
        self._tracked_folders = (
            folders_of(base.files.keys() - base.ignored) if base.ignored else self._known_folders
        )
        self._layers = set(base.layers)
        self._found = ChangeSet()

    def collect(self) -> ChangeSet:
        found = self._found
        self._walk("", ignored=False)
        for folder in self._unlisted:
            self._unseen.update(
                os.path.join(folder, os.fsencode(name)) for name in self._base.by_folder[folder]
            )
        for name in self._unseen:
            self._add(name, None, behind=name in self._base.ignored)
        # A file that was moved to an ignored place must not come home as a deletion alone.
        deleted = {change.old for change in found.files if change.old and change.old.size and not change.new}
        moved = {
            change
            for change in found.behind
            if change.new in deleted and change.name not in self._base.withheld
        }
        found.files = sorted([*found.files, *moved], key=lambda change: change.name)
        found.behind = sorted(set(found.behind) - moved, key=lambda change: change.name)
        found.trees = self._trees()
        return found

    def _trees(self) -> list[bytes]:
        found = self._found
        if not (unkept := folders_of([*found.left, *(change.name for change in found.behind)])):
            return []
        inner = [*(change.name for change in found.files), *self._layers, *self._base.covered]
        unkept -= self._tracked_folders | folders_of(inner) | {b""}
        return sorted(folder for folder in unkept if folder.rpartition(b"/")[0] not in unkept)

    def _pass_over(self, folder: bytes) -> None:
        if folder[:-1] in self._known_folders:
            self._unlisted = {each for each in self._unlisted if not (each + b"/").startswith(folder)}

    def _leave(self, name: bytes, reason: str) -> None:
        """What we cannot take must not be mistaken for a deletion."""
        if name.endswith(b"/"):
            self._pass_over(name)
        self._unseen.discard(name)
        if len(self._found.left) < _MOST_LEFT:
            self._found.left[name] = reason

    def _walk(self, prefix: str, *, ignored: bool) -> None:
        base, key = self._base, os.fsencode(prefix)
        if prefix.count("/") > DEEPEST or self._entries < 0:
            return self._leave(key, "nested too deeply, or beyond too many files")
        unmatched = dict(base.by_folder.get(key[:-1], ()))
        try:
            entries = self._tree.list(prefix, unmatched)
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError:
            return self._leave(key, "unreadable")
        self._entries -= len(entries)
        self._unlisted.discard(key[:-1])
        self._unseen.update(key + os.fsencode(name) for name in unmatched)
        if (
            key
            and key[:-1] not in self._known_folders
            and project.is_virtualenv([each.name for each in entries])
        ):
            return self._leave(key, IGNORED)
        for entry in entries:
            name, path = key + os.fsencode(entry.name), prefix + entry.name
            known = base.files.get(name)
            if (known and known[1] == entry[2:6]) or is_git_name(entry.name) or name in base.covered:
                self._unseen.discard(name)
                if entry.name == ".git" and not ignored and self._is_new_repository(path, entry):
                    self._leave(name + b"/", _NEW_REPOSITORY)
            elif entry.name in project.CACHES and name not in self._tracked_folders:
                self._pass_over(name + b"/")
            elif (
                ignored
                and not known
                and name not in self._known_folders
                and len(self._found.behind) >= _MOST_BEHIND
            ):
                self._leave(
                    name + b"/" * stat.S_ISDIR(entry.mode), f"ignored, and beyond {_MOST_BEHIND:,} such files"
                )
            elif stat.S_ISDIR(entry.mode):
                self._folder(path, name, ignored=ignored)
            else:
                behind = (
                    name in base.ignored
                    if known
                    else ignored or name in base.withheld or base.rules.ignores(path, is_folder=False)
                )
                self._file(path, name, entry, behind=behind)
        return None

    def _is_new_repository(self, git: str, entry: Entry) -> bool:
        is_new = stat.S_ISDIR(entry.mode) and os.fsencode(git) not in self._base.repositories
        return is_new and commits.has_history(self._tree, git)

    def _folder(self, path: str, name: bytes, *, ignored: bool) -> None:
        last, base = path.rpartition("/")[2], self._base
        if name in self._layers:
            return
        if name in self._known_folders or not project.is_always_ignored(last, is_virtualenv=False):
            self._walk(
                f"{path}/",
                ignored=ignored or name in base.withheld or base.rules.ignores(path, is_folder=True),
            )
        else:
            self._leave(name + b"/", IGNORED)

    def _file(self, path: str, name: bytes, entry: Entry, *, behind: bool) -> None:
        mode, old = git_mode(entry.mode), self._base.files.get(name, (None,))[0]
        if mode != LINK and not stat.S_ISREG(entry.mode):
            return self._leave(name, "not a regular file")
        if entry.size > (self._room_behind if behind else self._room):
            most = Size(_MOST_BYTES_BEHIND if behind else self._base.most_bytes)
            return self._leave(name, f"{'ignored, and ' * behind}beyond {most} of changes")
        digest, size = hashlib.sha256(), 0
        try:
            for chunk in self._content(path, entry):
                digest.update(chunk)
                size += len(chunk)
            new = Version(mode, digest.hexdigest(), size)
            if new != old:
                if mode == LINK and not link_stays_inside(path, entry.target):
                    return self._leave(name, "a link that leads out of the project")
                self._room -= 0 if behind else size
                self._room_behind -= size if behind else 0
                self._add(
                    name, self._keep(path, entry, new), behind=behind, owner_only=not entry.mode & 0o077
                )
        except FileNotFoundError, NotADirectoryError:
            return None  # removed while we looked
        except PermissionError:
            return self._leave(name, "unreadable")
        return self._unseen.discard(name)

    def _content(self, path: str, entry: Entry) -> Iterator[bytes]:
        """No more than was listed: a live sandbox could feed us for ever."""
        left = entry.size
        for chunk in [os.fsencode(entry.target)] if stat.S_ISLNK(entry.mode) else self._tree.read(path):
            yield chunk[:left]
            if (left := left - len(chunk)) <= 0:
                return

    def _keep(self, path: str, entry: Entry, version: Version) -> Version:
        if is_stored(self._folder_of_blobs, version.digest) or (
            version.mode != LINK and self._tree.move_out(path, f"{self._blobs}/{version.digest}")
        ):
            return version
        return Version(version.mode, *store_bytes(self._blobs, self._content(path, entry)))

    @functools.cached_property
    def _folder_of_blobs(self) -> Path:
        """Made only once there is something to keep."""
        self._blobs.mkdir(parents=True, exist_ok=True)
        return self._blobs

    def _add(self, name: bytes, new: Version | None, *, behind: bool, owner_only: bool = False) -> None:
        old = self._base.files.get(name, (None,))[0]
        if old and not is_stored(self._folder_of_blobs, old.digest):
            share(old.digest, self._originals, self._blobs)
        (self._found.behind if behind else self._found.files).append(Change(name, old, new, owner_only))


def folders_of(names: Iterable[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    while names := {name.rpartition(b"/")[0] for name in names} - found:
        found |= names
    return found


def was_written(tree: Tree, folder: str, since_ns: int, *, by_any_time: bool = False) -> bool:
    """Whether a layer's folder of writes holds more than caches. Where it is a whole copy, times tell."""
    with contextlib.suppress(OSError):
        for entry in tree.list(folder):
            if entry.name in project.CACHES:
                continue
            if not stat.S_ISDIR(entry.mode):
                if entry.mtime_ns >= since_ns - TICK_NS or (by_any_time and entry.ctime_ns > since_ns):
                    return True
            elif folder.count("/") > DEEPEST or was_written(
                tree, f"{folder}{entry.name}/", since_ns, by_any_time=by_any_time
            ):
                return True
    return False
