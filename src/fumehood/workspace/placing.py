"""Puts files into a sandbox's own folders, as the user that the sandbox runs as."""

import fcntl
import os
import stat
from pathlib import Path

_FICLONE = 0x40049409


class Placer:
    """It replaces nothing. The caller sees to it that the folders on the way are no links."""

    def __init__(self, top: Path, owner: int | None) -> None:
        self._top = str(top)
        self._owner = owner
        self._can_clone = True

    def give(self, path: str | int) -> None:
        if self._owner:
            os.chown(path, self._owner, self._owner, follow_symlinks=isinstance(path, int))

    def folder(self, path: str, mode: int = 0o777) -> None:
        os.mkdir(target := f"{self._top}/{path}", mode)
        self.give(target)

    def file(self, source: str, path: str, info: os.stat_result) -> os.stat_result:
        """A file or a link, with the mode and times of `info`."""
        target = f"{self._top}/{path}"
        if stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(source), target)
            self.give(target)
            return os.lstat(target)
        reader = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            writer = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, info.st_mode & 0o777 | 0o400)
            try:
                self._transfer(reader, writer, info.st_size)
                self.give(writer)
                os.utime(writer, ns=(info.st_atime_ns, info.st_mtime_ns))  # or builds would start over
                return os.fstat(writer)
            finally:
                os.close(writer)
        finally:
            os.close(reader)

    def _transfer(self, reader: int, writer: int, size: int) -> None:
        if self._can_clone:
            try:
                fcntl.ioctl(writer, _FICLONE, reader)
                return
            except OSError:
                self._can_clone = False
        while (sent := os.sendfile(writer, reader, None, 1 << 30)) and sent != size:
            size = -1  # it is larger than one call carries, or not as it was listed: go on to its end
