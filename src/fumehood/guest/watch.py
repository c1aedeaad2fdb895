"""Prints what happens in a folder, a JSON line for each event.

Each line of input is answered with "ready", after every event that came before it.
"""

import errno
import json
import os
import select

from fumehood.guest.inotify import OVERFLOW, Inotify

_KINDS = {0x100: "create", 0x80: "create", 0x2: "write", 0x200: "remove", 0x40: "rename", 0x4: "chmod"}
_MOVED_FROM, _MOVED_TO, _IS_FOLDER = 0x40, 0x80, 0x40000000
_PARTIAL = ".fumehood-"  # the host writes a file under such a name, then renames it


def _say(kind: str, name: str = "") -> None:
    print(json.dumps({"kind": kind, "name": name.encode(errors="replace").decode()}))


class _Watch:
    def __init__(self, top: str, recursive: bool) -> None:
        self.inotify = Inotify()
        self._top, self._recursive = top, recursive
        self._folders: dict[int, str] = {}
        self._is_landing = False

    def add(self, folder: str, *, is_new: bool) -> None:
        """What a new folder holds may have been made before it could be watched, so that is told too."""
        for path, folders, files in os.walk(os.path.join(self._top, folder)):
            if (watch := self.inotify.add(path)) < 0 and os.path.isdir(path):
                raise OSError(errno.ENOSPC, "no more folders can be watched")
            self._folders[watch] = relative = os.path.relpath(path, self._top)
            for name in (*folders, *files) if is_new else ():
                _say("create", os.path.normpath(os.path.join(relative, name)))
            if not self._recursive:
                return

    def report(self) -> None:
        for watch, mask, name in self.inotify.events():
            if mask & OVERFLOW:
                raise OSError(errno.EOVERFLOW, "events came faster than they were read, and some were lost")
            if name.startswith(_PARTIAL):
                self._is_landing = bool(mask & _MOVED_FROM)
            elif name and watch in self._folders and (kind := _KINDS.get(mask & ~_IS_FOLDER)):
                _say(kind, path := os.path.normpath(os.path.join(self._folders[watch], name)))
                if self._is_landing and mask & _MOVED_TO:
                    self._is_landing = False
                    _say("write", path)
                if self._recursive and kind == "create" and mask & _IS_FOLDER:
                    self.add(path, is_new=True)


def main(top: str, recursive: str) -> None:
    try:
        os.scandir(top).close()
        watch = _Watch(os.path.realpath(top), bool(recursive))
        watch.add("", is_new=False)
        asked = b"\n"
        while True:
            for _ in asked:
                _say("ready")
            print(end="", flush=True)
            readable = select.select([0, watch.inotify.fileno()], [], [])[0]
            asked = os.read(0, 4096) if 0 in readable else b""
            if 0 in readable and not asked:
                return
            watch.report()
    except OSError as error:
        _say("error", f"cannot watch {top}: {error.strerror}")
