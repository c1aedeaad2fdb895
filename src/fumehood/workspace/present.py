"""What is in the project now. No link is followed."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.workspace import project
from fumehood.workspace.base import Version, git_mode
from fumehood.workspace.changes import checksum, is_git_name
from fumehood.workspace.trees import chunks_of, opened


class Found(NamedTuple):
    info: os.stat_result
    version: Version | None  # None for a folder or a special file


def _content(name: str, folder: int, info: os.stat_result) -> Iterator[bytes]:
    if stat.S_ISLNK(info.st_mode):
        return iter([os.readlink(os.fsencode(name), dir_fd=folder)])
    return chunks_of(name, folder)


def look(top: str, path: str) -> os.stat_result | None:
    folder, _, name = path.rpartition("/")
    try:
        with opened(top, folder) as fd:
            return os.lstat(name, dir_fd=fd)
    except FileNotFoundError, NotADirectoryError:
        return None


def is_folder(info: os.stat_result | None) -> bool:
    return info is not None and stat.S_ISDIR(info.st_mode)


def content(top: str, path: str) -> Iterator[bytes]:
    folder, _, name = path.rpartition("/")
    with opened(top, folder) as fd:
        yield from _content(name, fd, os.lstat(name, dir_fd=fd))


def measure(top: str, path: str) -> Found | None:
    if (info := look(top, path)) is None:
        return None
    if not (stat.S_ISLNK(info.st_mode) or stat.S_ISREG(info.st_mode)):
        return Found(info, None)
    digest, size = hashlib.sha256(), 0
    for chunk in content(top, path):
        digest.update(chunk)
        size += len(chunk)
    return Found(info, Version(git_mode(info.st_mode), digest.hexdigest(), size))


def walk(top: str, path: str) -> Iterator[tuple[str, os.stat_result]]:
    """What is at `path`, and all below it."""
    if info := look(top, path):
        yield path, info
    if is_folder(info):
        with opened(top, path) as fd:
            names = sorted(os.listdir(fd))
        for name in names:
            yield from walk(top, f"{path}/{name}")


def newcomers(top: str, started_with: bytes) -> Iterator[str]:
    """The files at paths that the project did not have, outside dependency trees and what stayed out."""
    known = {started_with[at : at + 4] for at in range(0, len(started_with), 4)}

    def is_new(folder: str, name: str) -> bool:
        path = os.path.relpath(f"{folder}/{name}", top)
        passed_over = (
            is_git_name(name) or name in project.CACHES or project.is_dependency(name, is_virtualenv=False)
        )
        return not passed_over and checksum(os.fsencode(path)) not in known

    for folder, folders, names in os.walk(top) if known else ():
        folders[:] = [name for name in folders if is_new(folder, name) and "pyvenv.cfg" not in names]
        with contextlib.suppress(OSError):
            yield from (os.path.relpath(f"{folder}/{name}", top) for name in names if is_new(folder, name))
