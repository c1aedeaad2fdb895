"""A project's ignore rules as they stood at the start. The sandbox cannot change what they hide.

git cannot be asked, since it must not run in a tree that a sandbox wrote. A property test holds this to git.
"""

import codecs
import os

import msgspec

from fumehood.wire.ignore import Patterns


class IgnoreRules(msgspec.Struct, dict=True):
    """Matching is on bytes, as git's is."""

    texts: dict[bytes, bytes] = {}  # by folder, which is empty or ends in a slash
    repositories: list[bytes] = []  # where the rules from above stop
    start: bytes = b""  # the project's own place, if its checkout begins above it

    def __post_init__(self) -> None:
        self._compiled: dict[bytes, Patterns] = {}

    def add(self, folder: str, text: bytes, *, above: bool = False) -> None:
        """Later rules win. With `above`, the folder is counted from the top of the checkout."""
        key = (b"" if above else self.start) + os.fsencode(folder)
        self.texts[key] = self.texts.get(key, b"") + text.removeprefix(codecs.BOM_UTF8) + b"\n"

    def add_repository(self, folder: str, excludes: bytes) -> None:
        self.add(folder, excludes)
        self.repositories.append(self.start + os.fsencode(folder))

    def from_above(self) -> bytes:
        """The rules so far, rewritten for a repository whose top is the project."""
        lines = []
        for folder, text in self.texts.items():
            for line in text.split(b"\n"):
                sign, pattern = b"!" * line.startswith(b"!"), line.removeprefix(b"!")
                rest = pattern.lstrip(b"/").removeprefix(self.start[len(folder) :])
                if b"/" not in pattern.rstrip(b"/\r") or pattern.startswith(b"**/"):
                    lines.append(line)
                elif rest != pattern.lstrip(b"/"):
                    lines.append(sign + b"/" + rest)
        return b"\n".join(lines) + b"\n"

    def _verdict(self, folder: bytes, path: bytes) -> bool | None:
        if folder not in self._compiled:
            self._compiled[folder] = Patterns(self.texts[folder])
        return self._compiled[folder].verdict(path[len(folder) :])

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """For this entry itself. What lies in an ignored folder is the caller's to leave out."""
        whole = self.start + os.fsencode(path)
        end = len(whole)
        while end >= 0:
            end = whole.rfind(b"/", 0, end)
            folder = whole[: end + 1]
            if (
                folder in self.texts
                and (verdict := self._verdict(folder, whole + b"/" * is_folder)) is not None
            ):
                return verdict
            if folder in self.repositories:
                break
        return False
