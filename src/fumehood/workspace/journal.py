"""What one apply or undo is about to do. Once an apply is done, the same document says how to undo it."""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from fumehood.errors import RecordError
from fumehood.record.home import write_whole
from fumehood.workspace.base import Version
from fumehood.workspace.branches import Branch
from fumehood.workspace.present import walk

FORMAT = 1


class Edit(msgspec.Struct, frozen=True):
    path: str
    before: Version | None
    after: Version | None
    had_mode: int | None  # the permission bits of `before`
    mode: int | None  # those to give; None leaves them to the umask
    owner_only: bool = False


class Swap(msgspec.Struct):
    """A file or a whole folder that is exchanged by renaming, with the edits at and below it."""

    path: str
    seen: str  # the fingerprint of what was there when the edits were worked out
    edits: list[Edit]


class Journal(msgspec.Struct):
    token: str
    run: str
    project: str
    kind: Literal["apply", "undo"]
    swaps: list[Swap]
    folders: dict[str, int]  # the modes of those that are there, around the edits
    keep_folders: dict[str, int]  # to be there afterwards, even if empty
    branches: list[Branch]
    changes: list[str]  # the paths of the run's changes that this brings home
    event: dict[str, Any]
    state: str  # of the run's changes, afterwards
    format: int = FORMAT

    def save(self, path: Path) -> None:
        import json  # unlike msgspec's, it carries file names that are not UTF-8

        write_whole(path, json.dumps(msgspec.to_builtins(self)).encode())

    @staticmethod
    def load(path: Path) -> Journal:
        import json

        try:
            journal = msgspec.convert(json.loads(path.read_bytes()), Journal)
        except ValueError, msgspec.ValidationError:
            raise RecordError(f"the journal {path} is damaged; check the project, then remove it") from None
        if journal.format > FORMAT:
            raise RecordError(f"the journal {path} is from a newer fumehood; upgrade")
        return journal


def mark(path: str, info: os.stat_result) -> bytes:
    """It lasts through a rename, and not through a write."""
    return b"%s\0%d %d %d %d\0" % (
        os.fsencode(path),
        info.st_mode,
        info.st_ino,
        info.st_size,
        info.st_mtime_ns,
    )


def fingerprint(top: str, path: str) -> str:
    """Empty if nothing is there."""
    marks = b"".join(mark(each.removeprefix(path), info) for each, info in walk(top, path))
    return hashlib.sha256(marks).hexdigest() if marks else ""
