"""Locks that say "a living process is using this", and that the kernel drops when it dies."""

import fcntl
import os
from pathlib import Path
from typing import Self

_held: set[Lock] = set()


class Lock:
    """A lock on a file or folder. A forked child does not inherit it, so it cannot outlive its owner."""

    def __init__(self, path: Path, *, shared: bool = False, wait: bool = True) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        _held.add(self)
        try:
            fcntl.flock(
                self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            )
        except BaseException:
            self.release()
            raise

    @classmethod
    def if_free(cls, path: Path) -> Self | None:
        try:
            return cls(path, wait=False)
        except BlockingIOError, FileNotFoundError:
            return None

    def fileno(self) -> int:
        """A program that is handed this holds the lock too, until it ends."""
        return self._fd

    def release(self) -> None:
        if self in _held:
            _held.discard(self)
            os.close(self._fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _release_inherited() -> None:
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_inherited)
