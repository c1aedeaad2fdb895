"""The private copy of a project whose changes were still on a fleet's node when its run ended.

It waits with the run, and so do its originals: together they are the base that those changes count from.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from fumehood.record.home import write_whole
from fumehood.record.store import STRANDED
from fumehood.workspace.originals import Originals, share

_AWAITING, _ORIGINALS = "awaiting", "awaited-originals"  # in the scratch folder


def await_changes(scratch: Path, written: Iterable[str]) -> None:
    """`written` are the paths that earlier looks at the changes have put into the copy."""
    write_whole(scratch / _AWAITING, b"\0".join(map(os.fsencode, written)))


def written(scratch: Path) -> set[str]:
    return {os.fsdecode(each) for each in (scratch / _AWAITING).read_bytes().split(b"\0") if each}


def have_changes(scratch: Path) -> None:
    (scratch / _AWAITING).unlink(missing_ok=True)


def put_aside(scratch: Path, artifacts: Path, originals: Originals) -> None:
    if not (scratch / _AWAITING).exists():
        return
    (scratch / _ORIGINALS).mkdir(exist_ok=True)
    for digest in os.listdir(originals.objects):
        share(digest, originals.objects, scratch / _ORIGINALS)
    artifacts.mkdir(parents=True, exist_ok=True)
    scratch.rename(artifacts / STRANDED)


def take_up(artifacts: Path, scratch: Path, originals: Originals) -> None:
    originals.claim(scratch.name)
    for each in list((artifacts / STRANDED).iterdir()):
        each.rename(scratch / each.name)
    (artifacts / STRANDED).rmdir()
    originals.lend(os.listdir(scratch / _ORIGINALS), scratch / _ORIGINALS)
