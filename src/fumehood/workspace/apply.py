"""Works out what bringing changes home means for the project as it is now. Nothing here writes to it."""

import contextlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from fumehood.errors import ConflictError, WorkspaceError
from fumehood.text import one_line
from fumehood.workspace import present
from fumehood.workspace.base import EXECUTABLE, LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, Change
from fumehood.workspace.journal import Edit, Swap, fingerprint, mark
from fumehood.workspace.merge import merge
from fumehood.workspace.originals import is_stored, store_bytes, stored_bytes
from fumehood.workspace.present import Found
from fumehood.workspace.renames import LARGEST_COMPARED, paired, renames

_MOST_NAMED = 20
_MOST_NEWCOMERS = 20_000  # searched for a file that the owner has renamed


def _parents(path: str) -> list[str]:
    """From the top down."""
    return [path[:at] for at, letter in enumerate(path) if letter == "/"]


def _mode(model: Found | None, version: Version | None) -> int | None:
    """A private file stays private."""
    if not (model and model.version and version) or LINK in (model.version.mode, version.mode):
        return None
    mode = model.info.st_mode & 0o777
    if model.version.mode == version.mode:
        return mode
    return mode | (mode & 0o444) >> 2 if version.mode == EXECUTABLE else mode & 0o666


class Plan:
    """Every version that it names is a file in `blobs`, the owner's own and the merged ones included."""

    def __init__(self, project: str, blobs: Path, *, markers: bool = False) -> None:
        if os.path.realpath(project) != project or not os.path.isdir(project):
            raise WorkspaceError(f"the project {one_line(project)} has been moved or removed; put it back")
        self.edits: dict[str, Edit] = {}
        self.merged: list[str] = []
        self.marked: list[str] = []
        self.followed: dict[str, str] = {}
        self.folders: dict[str, int] = {}
        self._project = project
        self._blobs = blobs
        self._markers = markers
        self._conflicts: dict[str, str] = {}
        self._found: dict[str, Found | None] = {}
        self._modes: Mapping[str, int | None] = {}

    def _now(self, path: str) -> Found | None:
        if path not in self._found:
            self._found[path] = present.measure(self._project, path)
        return self._found[path]

    def _version(self, path: str) -> Version | None:
        return found.version if (found := self._now(path)) else None

    def _read(self, version: Version) -> bytes:
        return stored_bytes(self._blobs, version.digest)

    def add(
        self, changes: list[Change], started_with: bytes = b"", modes: Mapping[str, int | None] = {}
    ) -> None:
        """`modes` are the permission bits to restore."""
        self._modes = modes
        by_name, moves = {change.name: change for change in changes}, renames(changes, self._blobs)
        sources = {move.source for move in moves.values()}
        theirs = self._renamed_by_owner(changes, started_with)
        for change in changes:
            if change.name in moves:
                self._move(by_name[moves[change.name].source], change)
            elif change.name not in sources:
                self._change(theirs.get(change.path, change.path), change)
        self.followed |= theirs

    def _renamed_by_owner(self, changes: list[Change], started_with: bytes) -> dict[str, str]:
        gone = {
            each.name: each.old for each in changes if each.old and each.new and not self._version(each.path)
        }
        ours, sizes, come = {each.path for each in changes}, {each.size for each in gone.values()}, {}
        found = present.newcomers(self._project, started_with) if gone else ()
        for _, path in zip(range(_MOST_NEWCOMERS), found, strict=False):
            with contextlib.suppress(OSError):
                size = os.lstat(f"{self._project}/{path}").st_size
                if (
                    path not in ours
                    and (size <= LARGEST_COMPARED or size in sizes)
                    and (version := self._version(path))
                ):
                    come[os.fsencode(path)] = version
        pairs = paired(
            gone,
            come,
            lambda name: self._read(gone[name]),
            lambda name: b"".join(present.content(self._project, os.fsdecode(name))),
        )
        return {os.fsdecode(move.source): os.fsdecode(name) for name, move in pairs.items()}

    def _change(self, path: str, change: Change) -> None:
        mine = self._version(path)
        if mine in (change.old, change.new):
            self._set(path, change.new, self._now(path), change)
        elif not mine:
            self._conflicts[path] = "you deleted it"
        elif not change.new:
            self._conflicts[path] = "you changed it, and it is to be deleted"
        elif merged := self._merge(path, path, change.old, change.new):
            self._set(path, merged, self._now(path), change)

    def _move(self, source: Change, target: Change) -> None:
        """The owner's edits go with the file."""
        assert source.old and target.new
        mine, there = self._version(source.path), self._version(target.path)
        if mine == source.old and not there:
            self._set(source.path, None, None, source)
            self._set(target.path, target.new, self._now(source.path), target)
        elif mine == source.old or (not mine and there == target.new):
            self._change(source.path, source)
            self._change(target.path, target)
        elif not mine and there:  # the owner made the same move
            self._change(target.path, Change(target.name, source.old, target.new))
        elif not mine:
            self._conflicts[source.path] = f"you removed it, and it is to become {one_line(target.path)}"
        elif there:
            self._conflicts[target.path] = f"you made it, and {one_line(source.path)} is to become it"
        elif merged := self._merge(source.path, target.path, source.old, target.new):
            self._set(source.path, None, None, source)
            self._set(target.path, merged, self._now(source.path), target)

    def _merge(self, path: str, target: str, old: Version | None, new: Version) -> Version | None:
        mine = self._preserve(path)
        assert mine
        mode = mine.mode if old and old.mode == new.mode else new.mode
        start = old or Version(new.mode, *store_bytes(self._blobs, []))
        if LINK not in (mine.mode, start.mode, new.mode):
            if mine.digest == new.digest or (old and old.digest in (mine.digest, new.digest)):
                taken = new if mine.digest == start.digest else mine
                self.merged += [target] * (Version(mode, taken.digest, taken.size) != new)
                return Version(mode, taken.digest, taken.size)
            if max(mine.size, start.size, new.size) <= LARGEST_TEXT:
                texts = self._read(mine), self._read(start), self._read(new)
                for markers in [False] * bool(old) + [True] * self._markers:
                    if (text := merge(*texts, self._blobs, markers=markers)) is not None:
                        (self.marked if markers else self.merged).append(target)
                        return Version(mode, *store_bytes(self._blobs, [text]))
        self._conflicts[path] = "your edits overlap" if old else "you made a different one"
        return None

    def _preserve(self, path: str) -> Version | None:
        """Keep the owner's version, for an undo."""
        version = self._version(path)
        if not version or is_stored(self._blobs, version.digest):
            return version
        if store_bytes(self._blobs, present.content(self._project, path))[0] != version.digest:
            raise ConflictError(f"nothing was changed, because {one_line(path)} is being written; try again")
        return version

    def _set(self, path: str, version: Version | None, model: Found | None, change: Change) -> None:
        if self._version(path) != version:
            found = self._now(path)
            had = stat.S_IMODE(found.info.st_mode) if found and found.version else None
            mode = self._modes.get(path) if version == change.new else None
            mode = _mode(model, version) if mode is None else mode
            self.edits[path] = Edit(path, self._preserve(path), version, had, mode, change.owner_only)

    def swaps(self, remedy: str) -> list[Swap]:
        """The fewest renames that make the edits. Raises ConflictError, with every conflict that there is."""
        roots = {path: self._root(path) for path in self.edits}
        replaced = set(roots.values())
        swaps: dict[str, Swap] = {}
        for path, edit in self.edits.items():
            root = next((each for each in _parents(path) if each in replaced), roots[path])
            if root not in swaps:
                swaps[root] = Swap(root, fingerprint(self._project, root), [])
                self._check_room(root)
            swaps[root].edits.append(edit)
            if edit.after and (above := next((p for p in _parents(path) if self._will_be_file(p)), None)):
                self._conflicts[path] = f"{one_line(above)} is to be a file"
        if self._conflicts:
            named = [f"\n  {one_line(path)}: {why}" for path, why in sorted(self._conflicts.items())]
            more = f"\n  and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
            error = ConflictError(
                f"nothing was changed, because of conflicts:{''.join(named[:_MOST_NAMED])}{more}\n{remedy}"
            )
            error.paths = tuple(sorted(self._conflicts))
            raise error
        return list(swaps.values())

    def _will_be_file(self, path: str) -> bool:
        return path in self.edits and self.edits[path].after is not None

    def _root(self, path: str) -> str:
        """The first step of the path that is not a folder now."""
        for folder in _parents(path):
            if folder not in self.folders:
                info = present.look(self._project, folder)
                if not (info and present.is_folder(info)):
                    return folder
                self.folders[folder] = stat.S_IMODE(info.st_mode)
        return path

    def _check_room(self, root: str) -> None:
        """All that a swap takes away must be accounted for, and still as it was measured."""
        for path, info in present.walk(self._project, root):
            if present.is_folder(info):
                self.folders[path] = stat.S_IMODE(info.st_mode)
            elif not (path in self.edits and (found := self._now(path)) and found.version):
                self._conflicts.setdefault(root, "something of yours is in the way")
            elif mark(path, found.info) != mark(path, info):
                self._conflicts[path] = "it is being written"
