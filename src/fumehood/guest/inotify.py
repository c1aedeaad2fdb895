"""Linux's file events. One is queued before the call that caused it returns, so none can arrive late."""

import os
import struct
from collections.abc import Iterator

from fumehood.guest.linux import libc

_EVENT = struct.Struct("iIII")
# Modify, attrib, close after writing, both halves of a move, create, delete; folders only, and no links.
_MASK = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x1000000 | 0x2000000
OVERFLOW = 0x4000
_MOST_READS = 64  # enough for a full queue; a writer that never pauses must not hold a query up


class Inotify:
    def __init__(self) -> None:
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, folder: str) -> int:
        """Negative if the folder cannot be watched, as when the user's watches are used up."""
        return int(libc.inotify_add_watch(self._fd, os.fsencode(folder), _MASK))

    def remove(self, watch: int) -> None:
        libc.inotify_rm_watch(self._fd, watch)

    def fileno(self) -> int:
        return self._fd

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Each waiting event's watch, mask and name."""
        for _ in range(_MOST_READS):
            try:
                data = os.read(self._fd, 1 << 18)
            except OSError:
                return
            at = 0
            while at < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                yield watch, mask, os.fsdecode(data[at - length : at].rstrip(b"\0"))
        yield -1, OVERFLOW, ""

    def take(self) -> dict[int, set[str]] | None:
        """By watch, the names that something has happened to. None if events were lost."""
        names: dict[int, set[str]] = {}
        lost = False
        for watch, mask, name in self.events():
            lost = lost or bool(mask & OVERFLOW)
            if name:
                names.setdefault(watch, set()).add(name)
        return None if lost else names
