"""The project's bytes as they were at the start, by hash, where no sandbox can write.

A project's originals outlast its run, so that the next start reads only the files that changed.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fumehood.record.home import remove_tree, write_whole
from fumehood.record.locks import Lock
from fumehood.workspace.trees import Stamp, chunks_of, stamp

_MOST_PROJECTS = 8
# A file changed this recently could change again within the same tick of a coarse clock.
_SETTLED_NS = 2 * 10**9


def store_bytes(folder: Path, chunks: Iterable[bytes]) -> tuple[str, int]:
    """Keep content under its hash. Returns the hash and the size."""
    digest, size = hashlib.sha256(), 0
    partial = f"{folder}/.{os.urandom(6).hex()}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                size += file.write(chunk)
        os.rename(partial, f"{folder}/{digest.hexdigest()}")
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    return digest.hexdigest(), size


def stored_bytes(folder: Path, digest: str) -> bytes:
    with open(f"{folder}/{digest}", "rb", buffering=0) as file:  # joining a Path takes longer than reading
        return file.read()


def is_stored(folder: Path, digest: str) -> bool:
    return os.access(f"{folder}/{digest}", os.F_OK)


def is_intact(folder: Path, digest: str) -> bool:
    found = hashlib.sha256()
    try:
        for chunk in chunks_of(f"{folder}/{digest}"):
            found.update(chunk)
    except OSError:
        return False
    return found.hexdigest() == digest


def share(digest: str, source: Path, target: Path) -> None:
    """Have the content of one such folder in another too."""
    try:
        os.link(f"{source}/{digest}", f"{target}/{digest}")
    except FileExistsError:
        pass
    except PermissionError:  # a disk without hard links
        store_bytes(target, chunks_of(source / digest))


class Originals:
    def __init__(self, home: Path, project: str) -> None:
        self._home = home
        self._folder = home / "originals" / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
        self.objects = self._folder / "objects"
        self._known: dict[bytes, tuple[Stamp, str]] = {}
        self._seen: dict[bytes, tuple[Stamp, str]] = {}
        self._settled = time.time_ns() - _SETTLED_NS

    def claim(self, run: str) -> None:
        """Nothing here is removed while the run's scratch folder exists, even after its owner has died."""
        self._folder.parent.mkdir(exist_ok=True)
        with Lock(self._folder.parent, shared=True):
            for folder in (self.objects, self._folder / "runs" / run):
                folder.mkdir(parents=True, exist_ok=True)
        self._known = _index(self._folder)

    def known(self, path: bytes, info: os.stat_result) -> str | None:
        entry = self._known.get(path)
        if entry is None or entry[0] != stamp(info):
            return None
        self._seen[path] = entry
        return entry[1]

    def remember(self, path: bytes, info: os.stat_result, digest: str) -> None:
        self._seen[path] = (
            (stamp(info) if info.st_ctime_ns < self._settled else (info.st_size, 0, 0, 0)),
            digest,
        )

    def save(self) -> None:
        if self._seen != self._known:
            write_whole(self._folder / "index", msgspec.msgpack.encode(self._seen))
            (self._folder / "untidy").touch()
        os.utime(self._folder)

    def release(self, run: str, most_bytes: int) -> None:
        """Also drops what the project no longer has, and the projects that were used longest ago."""
        with contextlib.suppress(FileNotFoundError):
            (self._folder / "runs" / run).rmdir()
        if not (self._folder / "untidy").exists() or not (lock := Lock.if_free(self._folder.parent)):
            return
        with lock:
            projects = sorted(self._folder.parent.iterdir(), key=lambda each: -each.stat().st_mtime_ns)
            size = 0
            for place, folder in enumerate(projects):
                entries = _index(folder).values()
                size += sum(entry[0][0] for entry in entries)
                if self._in_use(folder):
                    continue
                if place >= _MOST_PROJECTS or size > most_bytes:
                    remove_tree(folder)
                elif folder == self._folder:
                    for name in set(os.listdir(self.objects)) - {digest for _, digest in entries}:
                        os.unlink(self.objects / name)
                    (folder / "untidy").unlink(missing_ok=True)

    def erase(self) -> None:
        if self._folder.exists():
            with Lock(self._folder.parent):
                if not self._in_use(self._folder):
                    remove_tree(self._folder)

    def lend(self, digests: Iterable[str], source: Path) -> None:
        """Originals that the project may no longer have. They go again once no run needs them."""
        for digest in digests:
            share(digest, source, self.objects)
        (self._folder / "untidy").touch()

    def _in_use(self, folder: Path) -> bool:
        return any((self._home / "live" / claim.name).exists() for claim in folder.glob("runs/*"))


def _index(folder: Path) -> dict[bytes, tuple[Stamp, str]]:
    try:
        return msgspec.msgpack.decode((folder / "index").read_bytes(), type=dict[bytes, tuple[Stamp, str]])
    except FileNotFoundError, msgspec.DecodeError:
        return {}  # only a cache
