"""Carries a project's starting point into a later sandbox, so that its changes still count from the project."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from fumehood.record.home import real_file
from fumehood.saved.trees import Listing
from fumehood.wire.trees import Entry
from fumehood.workspace import project
from fumehood.workspace.base import EXECUTABLE, LINK, NO_STAMP, Base
from fumehood.workspace.changes import Change, folders_of
from fumehood.workspace.copy import Workspace
from fumehood.workspace.originals import share
from fumehood.workspace.trees import chunks_of, opened, stamp

_BASE, _ORIGINALS = "base", "originals"


def may_be_layer(base: Base | None, listing: Listing, folder: bytes) -> bool:
    """Changes within a layer never come home, so it must be an ignored dependency tree."""
    name = os.fsdecode(folder.rpartition(b"/")[2])
    is_virtualenv = folder + b"/pyvenv.cfg" in listing
    if folder.endswith(b".git/objects") or (base and folder in base.layers):
        return True
    if not project.is_dependency(name, is_virtualenv=is_virtualenv):
        return False
    return base is None or (
        not any(path.startswith(folder + b"/") for path in base.files.keys() - base.ignored)
        and (
            project.is_always_ignored(name, is_virtualenv=is_virtualenv)
            or base.rules.ignores(os.fsdecode(folder), is_folder=True)
        )
    )


def save(workspace: Workspace, present: Mapping[bytes, Entry], layers: list[bytes], folder: Path) -> None:
    """A stamp that is kept says that the snapshot has the file as it was at the start."""
    assert workspace.base
    layered = tuple(layer + b"/" for layer in layers)
    files = {
        name: (version, was if name in present and present[name][2:5] == was[:3] else NO_STAMP)
        for name, (version, was) in workspace.base.files.items()
        if not name.startswith(layered)
    }
    (folder / _ORIGINALS).mkdir()
    for version, _ in files.values():
        share(version.digest, workspace.originals.objects, folder / _ORIGINALS)
    replace(workspace.base, files=files, layers=layers).save(folder / _BASE)


def restore(workspace: Workspace, folder: Path, run: str, started_ns: int, most_bytes: int) -> None:
    """Once the copy has the snapshot's files."""
    base = Base.load(folder / _BASE)
    workspace.originals.claim(run)
    workspace.originals.lend(os.listdir(folder / _ORIGINALS), folder / _ORIGINALS)
    top = os.fsencode(workspace.copy) + b"/"
    for name, (version, was) in base.files.items():
        base.files[name] = version, was if was == NO_STAMP else stamp(os.lstat(top + name))
    base.covered |= set(map(os.fsencode, workspace.covered))
    base.below = {os.fsencode(at): os.fsencode(source) for source, at in workspace.layers}
    workspace.start_from(replace(base, started_ns=started_ns, most_bytes=most_bytes))


def redo(workspace: Workspace, changes: Iterable[Change], blobs: Path, owner: int | None) -> None:
    """Lay an earlier run's changes over a fresh copy. Each still counts from what that run started with."""
    base = workspace.base
    assert base
    elsewhere = tuple(path + b"/" for path in (*base.layers, *base.covered))
    due = {change.name: change for change in changes if not (change.name + b"/").startswith(elsewhere)}
    written = {name for name, change in due.items() if change.new}
    above = folders_of(written)
    # What the owner has since put in the way must show as a conflict, not as the run's deletion.
    for name in [each for each in base.files if each in above or not written.isdisjoint(folders_of([each]))]:
        del base.files[name]
    workspace.originals.lend((change.old.digest for change in due.values() if change.old), blobs)
    for change in sorted(due.values(), key=lambda change: change.new is not None):
        base.files.pop(change.name, None)
        if change.old:
            base.files[change.name] = change.old, NO_STAMP
        _put(workspace.copy, change, blobs, owner)
    workspace.start_from(base)


def _put(copy: Path, change: Change, blobs: Path, owner: int | None) -> None:
    if change.new is None:
        folder, _, name = change.path.rpartition("/")
        try:
            with opened(copy, folder) as fd:
                os.unlink(name, dir_fd=fd)
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            pass  # the owner has removed it too
        return
    file, blob = real_file(copy, change.path, b"", owner), blobs / change.new.digest
    if change.new.mode == LINK:
        file.unlink()
        file.symlink_to(os.fsdecode(blob.read_bytes()))
        os.lchown(file, owner or -1, owner or -1)
        return
    with file.open("wb") as writer:
        writer.writelines(chunks_of(blob))
    file.chmod((0o755 if change.new.mode == EXECUTABLE else 0o644) & (0o700 if change.owner_only else 0o777))
