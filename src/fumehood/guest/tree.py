"""Knows which of the workspace's files have changed since it was last asked. It follows no link."""

import codecs
import os
import stat
import subprocess
import time
from collections.abc import Iterable

from fumehood.guest.inotify import Inotify
from fumehood.guest.serving import read_file
from fumehood.wire.ignore import Patterns

CREATED, CHANGED, DELETED = 1, 2, 3  # as language servers number them
_DEEPEST = 200
_LARGEST_RULES = 1 << 20
_TICK_NS = 50_000_000  # a file can change again within one tick of the file clock, and keep its times
_DECISIVE = frozenset((".gitignore", ".git", "pyvenv.cfg"))  # these decide about their neighbours

_Rules = tuple[tuple[str, Patterns], ...]  # each with its folder, innermost first


class _Folder:
    def __init__(self) -> None:
        self.files: dict[str, int | None] = {}  # a hash of each one's times and size
        self.folders: set[str] = set()
        self.rules: _Rules = ()
        self.ignored = False  # entered only for the tracked files in it
        self.is_virtualenv = False
        self.watch = -1


def _tracked_though_ignored(root: str) -> set[str]:
    """With every folder above them."""
    command = ["git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]
    try:
        listed = subprocess.run(command, cwd=root, capture_output=True, timeout=30, check=False).stdout
    except OSError, subprocess.TimeoutExpired:
        return set()
    paths = os.fsdecode(listed).split("\0")
    return {*paths, *(path[: at + 1] for path in paths for at, letter in enumerate(path) if letter == "/")}


class Tree:
    """A path is relative to `root`. A folder's ends in a slash, and the root's own is empty."""

    def __init__(self, root: str, skipped: Iterable[str], *, gitignore: bool) -> None:
        self._root = root
        self._skipped = frozenset(skipped)
        self._gitignore = gitignore
        self._tracked = _tracked_though_ignored(root) if gitignore else set()
        self._inotify = Inotify()
        self._folders: dict[str, _Folder] = {}
        self._watched: dict[int, str] = {}
        self._unwatched: set[str] = set()
        self._found: dict[str, int] = {}

    def changes(self) -> dict[str, int]:
        """At first, every file. It may name a file that has not changed, and never misses one that has."""
        events = self._inotify.take()
        touched = {self._watched[key]: names for key, names in (events or {}).items() if key in self._watched}
        if events is None or not self._folders:
            self._scan("", deep=True)
        for path in sorted(self._unwatched):
            if path in self._folders:
                self._scan(path, deep=False)
        for path, names in sorted(touched.items()):
            if path in self._folders and names & _DECISIVE:
                self._scan(path, deep=True)
            for name in names if path in self._folders else ():
                self._look(path, name, deep=True, touched=True)
        found, self._found = self._found, {}
        return found

    def _scan(self, path: str, *, deep: bool) -> None:
        folder = self._folders.setdefault(path, _Folder())
        self._watch(path, folder)  # before listing, so that nothing slips between
        try:
            names = set(os.listdir(f"{self._root}/{path}"))
        except OSError:
            names = set()
        folder.is_virtualenv = bool(path) and "pyvenv.cfg" in names
        folder.rules = self._rules(path, names) if self._gitignore else ()
        for name in sorted({*names, *folder.files, *folder.folders}):
            self._look(path, name, deep=deep, touched=False)

    def _watch(self, path: str, folder: _Folder) -> None:
        watch = self._inotify.add(f"{self._root}/{path}")
        if watch != folder.watch:
            self._release(path, folder)
        folder.watch = watch
        if watch < 0:
            self._unwatched.add(path)
        else:
            self._watched[watch] = path

    def _release(self, path: str, folder: _Folder) -> None:
        self._unwatched.discard(path)
        if self._watched.get(folder.watch) == path:  # a folder that has moved took its watch along
            del self._watched[folder.watch]
            self._inotify.remove(folder.watch)

    def _rules(self, path: str, names: set[str]) -> _Rules:
        above = path[: path.rfind("/", 0, -1) + 1]
        rules = self._folders[above].rules if path and ".git" not in names else ()
        for entry, file in ((".git", ".git/info/exclude"), (".gitignore", ".gitignore")):
            if entry in names and (text := read_file(f"{self._root}/{path}{file}", _LARGEST_RULES)):
                rules = ((path, Patterns(text.removeprefix(codecs.BOM_UTF8))), *rules)
        return rules

    def _is_ignored(self, folder: _Folder, path: str) -> bool:
        for start, patterns in () if folder.ignored else folder.rules:
            if (verdict := patterns.verdict(os.fsencode(path[len(start) :]))) is not None:
                return verdict
        return folder.ignored

    def _look(self, above: str, name: str, *, deep: bool, touched: bool) -> None:
        folder = self._folders[above]
        try:
            info = os.lstat(f"{self._root}/{above}{name}")
        except OSError:
            return self._forget(above, name)
        is_folder = stat.S_ISDIR(info.st_mode)
        path = above + name + "/" * is_folder
        ignored = name in self._skipped or self._is_ignored(folder, path)
        fits = path.count("/") <= _DEEPEST if is_folder else stat.S_ISREG(info.st_mode)
        if not fits or folder.is_virtualenv or (ignored and path not in self._tracked):
            return self._forget(above, name)
        if name in (folder.files if is_folder else folder.folders):
            self._forget(above, name)
        if not is_folder:
            return self._note(folder, name, path, info, touched=touched)
        if deep or name not in folder.folders:
            folder.folders.add(name)
            self._folders.setdefault(path, _Folder()).ignored = ignored
            self._scan(path, deep=True)
        return None

    def _note(self, folder: _Folder, name: str, path: str, info: os.stat_result, *, touched: bool) -> None:
        stamp = hash((info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
        if name not in folder.files:
            self._found[path] = CREATED
        elif touched or folder.files[name] != stamp:
            self._found.setdefault(path, CHANGED)
        folder.files[name] = stamp if time.time_ns() - info.st_ctime_ns > _TICK_NS else None

    def _forget(self, above: str, name: str) -> None:
        folder = self._folders[above]
        if name in folder.files:
            del folder.files[name]
            self._found[above + name] = DELETED
        elif name in folder.folders:
            folder.folders.remove(name)
            gone = self._folders[path := f"{above}{name}/"]
            for each in (*gone.files, *gone.folders):
                self._forget(path, each)
            self._release(path, self._folders.pop(path))
