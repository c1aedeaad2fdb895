"""Reads a tree that a sandbox wrote, and never follows a link in it."""

import contextlib
import operator
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from fumehood.isolation.guest import Entry

_CHUNK = 1 << 20
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

Stamp = tuple[int, int, int, int]  # no write leaves all of them as they were
stamp: Callable[[os.stat_result], Stamp] = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)


class Tree(Protocol):
    """Paths are relative, and "" is the top."""

    def list(self, folder: str, stamps: dict[str, Stamp] | None = None) -> Sequence[Entry]:
        """A file that still has its stamp may be left out of the answer, and is then taken out of `stamps`."""

    def read(self, path: str) -> Iterator[bytes]: ...

    def move_out(self, path: str, target: str) -> bool:
        """Give the file a second name outside the tree, if it will never change again."""


def chunks_of(path: str | Path, dir_fd: int | None = None) -> Iterator[bytes]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise FileNotFoundError(path)
        while chunk := os.read(fd, _CHUNK):
            yield chunk
    finally:
        os.close(fd)


@contextlib.contextmanager
def opened(top: str | Path, folder: str) -> Iterator[int]:
    """A folder below `top`, reached one step at a time. A link on the way raises NotADirectoryError."""
    fd = os.open(top, _FOLDER)
    try:
        for name in filter(None, folder.split("/")):
            below = os.open(name, _FOLDER, dir_fd=fd)
            os.close(fd)
            fd = below
        yield fd
    finally:
        os.close(fd)


class HostTree:
    def __init__(self, top: str | Path, *, finished: bool = False) -> None:
        """A `finished` tree is ours alone: its sandbox has ended, and it is about to be removed."""
        self._top = top
        self._finished = finished
        if finished:
            os.chmod(top, 0o700)

    def list(self, folder: str, stamps: dict[str, Stamp] | None = None) -> Sequence[Entry]:
        entries = []
        with opened(self._top, folder) as fd:
            for name in os.listdir(fd):
                try:
                    info = os.lstat(name, dir_fd=fd)
                    if stamps and stamps.get(name) == stamp(info):
                        del stamps[name]
                        continue
                    target = os.readlink(name, dir_fd=fd) if stat.S_ISLNK(info.st_mode) else ""
                except FileNotFoundError:
                    continue
                mode = info.st_mode
                needed = 0o700 if stat.S_ISDIR(mode) else 0o400
                if self._finished and mode & needed != needed:  # chmod must not hide work
                    os.chmod(name, stat.S_IMODE(mode) | needed, dir_fd=fd)
                entries.append(
                    Entry(name, mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino, target)
                )
        return entries

    def read(self, path: str) -> Iterator[bytes]:
        folder, _, name = path.rpartition("/")
        with opened(self._top, folder) as fd:
            yield from chunks_of(name, fd)

    def move_out(self, path: str, target: str) -> bool:
        """A hard link needs no room, so work is kept even on a full disk."""
        if not self._finished:
            return False
        folder, _, name = path.rpartition("/")
        with opened(self._top, folder) as fd, contextlib.suppress(FileExistsError):
            try:
                os.link(name, target, src_dir_fd=fd, follow_symlinks=False)
            except PermissionError:  # a disk without hard links
                return False
        os.chmod(target, os.stat(target).st_mode & 0o777 | 0o600)  # the file may yet be resumed from
        return True
