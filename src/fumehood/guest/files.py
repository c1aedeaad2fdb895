"""File operations, done inside so that a link can lead nowhere that a command could not go."""

import errno
import os
import stat

from fumehood.guest import linux
from fumehood.guest.link import Channel, Link
from fumehood.wire import frames


class _Replacement(Channel):
    """Writes beside a file and renames at the end, so a write that fails leaves the old content."""

    def __init__(self, link: Link, ident: int, path: bytes, mode: int | None) -> None:
        self._path = path
        self._partial = os.path.join(os.path.dirname(path), b".fumehood-%d.part" % ident)
        fd = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        if mode is not None:
            os.fchmod(fd, mode)
        super().__init__(link, ident, sink=fd)

    def _end_sink(self) -> None:
        super()._end_sink()
        try:
            os.rename(self._partial, self._path)
        except OSError as error:
            self._link.fail(self._id, error, frames.BROKEN)
        self._link.send(frames.EOF, self._id)

    def close(self) -> None:
        super().close()
        try:
            os.unlink(self._partial)
        except OSError:
            pass  # renamed, as it should be


def _check_regular(mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")


def _entry(path: bytes) -> bytes:
    info = os.lstat(path)
    target = os.readlink(path) if stat.S_ISLNK(info.st_mode) else b""
    numbers = (info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)
    return frames.join(os.path.basename(path), *numbers, target)


class Files:
    def __init__(self, link: Link) -> None:
        self._link = link

    def read(self, ident: int, path: bytes) -> None:
        _check_regular(os.stat(path).st_mode)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._link.done(ident)
        Channel(self._link, ident, fd)

    def write(self, ident: int, path: bytes, mode: bytes) -> None:
        path = os.path.realpath(path)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, "not a folder") from None
        wanted = int(mode) if mode else None
        if os.path.exists(path):
            present = os.stat(path).st_mode
            _check_regular(present)
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, "not writable")
            wanted = stat.S_IMODE(present) if wanted is None else wanted
        _Replacement(self._link, ident, path, wanted)
        self._link.done(ident)

    def list(self, ident: int, path: bytes) -> None:
        entries = []
        for name in os.listdir(path):
            try:
                entries.append(_entry(os.path.join(path, name)))
            except FileNotFoundError:
                pass  # removed meanwhile
        fd = linux.memory_file(b"listing")
        os.pwrite(fd, frames.join(*entries), 0)
        self._link.done(ident)
        Channel(self._link, ident, fd)

    def stat(self, ident: int, path: bytes) -> None:
        self._link.done(ident, _entry(path))

    def mkdir(self, ident: int, path: bytes) -> None:
        os.makedirs(path, exist_ok=True)
        self._link.done(ident)

    def remove(self, ident: int, path: bytes) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            import shutil

            shutil.rmtree(path)
        else:
            os.unlink(path)
        self._link.done(ident)
