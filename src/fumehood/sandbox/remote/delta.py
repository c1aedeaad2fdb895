"""What has become of a project that was sent, as a tar archive. A character device in it is a deletion.

The server compares stamps alone. What counts as a change, and what may come home, is the client's to judge.
"""

import contextlib
import functools
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from fumehood.errors import WorkspaceError
from fumehood.isolation.guest import Entry
from fumehood.policy.packages import Locked
from fumehood.record.home import real_folder, remove_tree
from fumehood.text import one_line
from fumehood.workspace import lockfiles, project
from fumehood.workspace.survey import DEEPEST
from fumehood.workspace.trees import Tree, opened

_IN_MEMORY = 8 << 20


class Baseline:
    """The workspace as it was sent. Every method blocks."""

    def __init__(self, tree: Tree, skip: Collection[str]) -> None:
        self._skip = set(skip)
        self._folders: set[str] = set()
        self._files = dict(self._walk(tree, "", None))

    def _walk(self, tree: Tree, folder: str, unseen: list[str] | None) -> Iterator[tuple[str, Entry]]:
        """`unseen` gets the folders that cannot be read, whose files must not count as deleted."""
        try:
            entries = tree.list(folder)
        except PermissionError:
            (unseen if unseen is not None else []).append(folder)
            return
        except FileNotFoundError, NotADirectoryError:
            return
        is_virtualenv = project.is_virtualenv([entry.name for entry in entries])
        if unseen is None:
            self._folders.add(folder)
        elif folder not in self._folders and project.is_always_ignored(
            Path(folder).name, is_virtualenv=is_virtualenv
        ):
            if entries and Path(folder).name not in project.CACHES:
                # Too big to carry. A pipe in its place lets the client say that it was left out.
                name = "pyvenv.cfg" if is_virtualenv else entries[0].name
                yield folder + name, entries[0]._replace(mode=stat.S_IFIFO)
            return
        for entry in entries:
            path = folder + entry.name
            if not stat.S_ISDIR(entry.mode):
                yield path, entry
            elif path.count("/") > DEEPEST:
                yield path, entry._replace(mode=stat.S_IFIFO)
            elif path not in self._skip:
                yield from self._walk(tree, f"{path}/", unseen)

    def locked(self, tree: Tree) -> Locked:
        def read(path: str) -> bytes | None:
            with contextlib.suppress(OSError):
                content = bytearray()
                for chunk in tree.read(path):
                    content += chunk
                    if len(content) > lockfiles.LARGEST:
                        return None
                return bytes(content)
            return None

        return lockfiles.locked_by(self._files, read)

    def write_delta(self, tree: Tree, target: IO[bytes], room: int) -> None:
        unseen: list[str] = []
        now = dict(self._walk(tree, "", unseen))
        with tarfile.open(fileobj=target, mode="w|") as archive:
            for path in self._files.keys() - now.keys():
                if not path.startswith(tuple(unseen)):
                    archive.addfile(_member(path, tarfile.CHRTYPE))
            for path, entry in now.items():
                if entry != self._files.get(path):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it has just gone
                        room -= _add(archive, tree, path, entry, room)


def _member(path: str, kind: bytes, entry: Entry | None = None) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path)
    member.type = kind
    if entry:
        member.mode, member.linkname = stat.S_IMODE(entry.mode), entry.target
    return member


def _add(archive: tarfile.TarFile, tree: Tree, path: str, entry: Entry, room: int) -> int:
    """What cannot be carried goes as a pipe, which the client reports as left out."""
    if stat.S_ISREG(entry.mode) and entry.size <= room:
        # A header needs the size first, and a live file may still grow.
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as content, contextlib.suppress(PermissionError):
            for chunk in tree.read(path):
                if content.write(chunk) and content.tell() > room:
                    break
            else:
                member = _member(path, tarfile.REGTYPE, entry)
                member.size = content.tell()
                content.seek(0)
                archive.addfile(member, content)
                return member.size
    archive.addfile(_member(path, tarfile.SYMTYPE if stat.S_ISLNK(entry.mode) else tarfile.FIFOTYPE, entry))
    return 0


def remove(copy: Path, path: str) -> None:
    folder, _, name = path.rpartition("/")
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError),
        opened(copy, folder) as fd,
    ):
        os.unlink(name, dir_fd=fd)


def _place(archive: tarfile.TarFile, member: tarfile.TarInfo, target: str) -> None:
    try:
        os.unlink(target)
    except IsADirectoryError:
        remove_tree(Path(target))
    except FileNotFoundError:
        pass
    if member.issym():
        os.symlink(member.linkname, target)
    elif (
        member.type == tarfile.REGTYPE and not member.issparse() and (content := archive.extractfile(member))
    ):
        with open(target, "xb") as file:
            shutil.copyfileobj(content, file)
            os.fchmod(file.fileno(), member.mode & 0o777 | 0o400)
    else:
        os.mkfifo(target)


def catch_up(source: IO[bytes], copy: Path, before: set[str]) -> set[str]:
    """Each delta is against what was sent, so a file that one `before` it wrote may have gone without a word."""
    written = lay_over(source, copy)
    for path in before - written:
        remove(copy, path)
    return written


def lay_over(source: IO[bytes], copy: Path) -> set[str]:
    """Onto the client's private copy, never through a link. Returns the paths written."""
    written = set()
    # Only the latest: a file cannot replace the folder that it lies in, but it can replace any other.
    way_to = functools.lru_cache(maxsize=1)(lambda folder: real_folder(copy, folder, None))
    try:
        with tarfile.open(fileobj=source, mode="r:") as archive:
            for member in archive:
                if {"", ".", ".."} & set(member.name.split("/")):
                    raise ValueError(f"it names {one_line(member.name)}")
                if member.ischr():
                    remove(copy, member.name)
                else:
                    folder, _, name = member.name.rpartition("/")
                    _place(archive, member, f"{way_to(folder)}/{name}")
                    written.add(member.name)
    except (tarfile.TarError, ValueError, OSError) as error:
        raise WorkspaceError(
            f"the server's changes cannot be taken: {error}. The project is untouched"
        ) from None
    return written
