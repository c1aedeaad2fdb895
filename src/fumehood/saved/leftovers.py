"""What a run leaves beside its changes, so that another can go on from it: HOME, and installed or built trees.

Keeping them is a few renames. They are hostile, and are only ever copied whole into a fresh place.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fumehood.errors import WorkspaceError
from fumehood.isolation.backend import Volume
from fumehood.record.home import discard_folder, real_folder, remove_tree
from fumehood.record.locks import Lock
from fumehood.record.store import Run, Store
from fumehood.text import one_line
from fumehood.workspace.changes import TICK_NS, ChangeSet, was_written
from fumehood.workspace.trees import HostTree, opened

FORMAT = 1
FOLDER, _PLAN = "state", "resumable"


class Plan(msgspec.Struct, kw_only=True):
    """Written at the start, since the run may be killed."""

    format: int = FORMAT
    started_ns: int
    resumed: bool
    template: str | None  # its name, if it was chosen by one
    snapshot: str | None
    layers: dict[bytes, tuple[bytes, str]]  # by target: what lies below, and the name of the folder of writes
    trees: list[bytes] = []  # kept from the workspace, in folders named by their place in this list

    def save(self, folder: Path) -> None:
        (folder / _PLAN).write_bytes(msgspec.msgpack.encode(self))


def layers_of(volumes: Iterable[Volume]) -> dict[bytes, tuple[bytes, str]]:
    return {
        os.fsencode(each.target): (os.fsencode(each.source), os.path.basename(each.writes_to))
        for each in volumes
        if each.kind == "layer"
    }


def _plan(folder: Path) -> Plan | None:
    try:
        plan = msgspec.msgpack.decode((folder / _PLAN).read_bytes(), type=Plan)
    except FileNotFoundError, msgspec.DecodeError:
        return None
    return plan if plan.format == FORMAT else None


def _mark(writes: Path) -> Path:
    """It exists if there was no overlay, so that the folder is a whole copy."""
    from fumehood.isolation.process.launcher import WHOLE

    return writes.with_name(writes.name + WHOLE)


def _was_changed(writes: Path, since_ns: int) -> bool:
    if was_written(HostTree(writes, finished=True), "", since_ns, by_any_time=True):
        return True
    # In a whole copy, a deletion shows only in its folder's time.
    return _mark(writes).exists() and any(
        os.lstat(folder).st_mtime_ns >= since_ns - TICK_NS for folder, _, _ in os.walk(writes)
    )


def keep(scratch: Path, artifacts: Path, changes: ChangeSet) -> None:
    """From a sandbox that has ended. On a full disk nothing is kept, and the changes still are."""
    disk, kept = scratch / "disk", scratch / FOLDER
    if not (plan := _plan(scratch)) or kept.exists():
        return
    with contextlib.suppress(OSError):
        plan.trees = [*changes.trees, *changes.commits]
        written = [
            name
            for name in ("home", *(name for _, name in plan.layers.values()))
            if (disk / name).exists() and (plan.resumed or _was_changed(disk / name, plan.started_ns))
        ]
        if not (plan.trees or written or plan.template or plan.snapshot):
            return
        kept.mkdir()
        for name in written:
            (disk / name).rename(kept / name)
            if _mark(disk / name).exists():
                _mark(kept / name).touch()
        for number, tree in enumerate(plan.trees):
            folder, _, name = os.fsdecode(tree).rpartition("/")
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                opened(disk / "workspace", folder) as fd,
            ):
                os.fchmod(fd, 0o700)
                os.rename(name, kept / str(number), src_dir_fd=fd)
        plan.save(kept)
        artifacts.mkdir(parents=True, exist_ok=True)
        kept.rename(artifacts / FOLDER)


def prune(store: Store, most: int) -> None:
    """Only the newest runs can be resumed in full."""
    found = []
    for folder in store.home.glob(f"runs/*/{FOLDER}"):
        with contextlib.suppress(FileNotFoundError):
            found.append((folder.stat().st_mtime_ns, folder))
    for _, folder in sorted(found, reverse=True)[most:]:
        if lock := Lock.if_free(folder):
            with lock:
                discard_folder(folder)
                (folder.parent / "pruned").touch()


class Leftovers:
    def __init__(self, store: Store, run: Run) -> None:
        self._folder = store.artifacts(run.id) / FOLDER
        self.were_pruned = (self._folder.parent / "pruned").exists()
        self.plan = _plan(self._folder)
        self.trees = [os.fsdecode(tree) for tree in self.plan.trees] if self.plan else []

    def hold(self) -> contextlib.AbstractContextManager[object]:
        return Lock(self._folder, shared=True) if self.plan else contextlib.nullcontext()

    def has(self, name: str) -> bool:
        return bool(self.plan) and (self._folder / name).exists()

    def restore(self, name: str, target: Path) -> None:
        """cp keeps what an overlay's folder of writes needs: whiteouts and attributes."""
        import subprocess

        remove_tree(target)
        source = self._folder / name
        for command in (
            ["chmod", "-R", "u+rX", "--", source],
            ["cp", "-aT", "--reflink=auto", "--", source, target],
        ):
            done = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, check=False)  # type: ignore[arg-type]
        if done.returncode:
            raise WorkspaceError(
                f"the run's files could not be copied: {one_line(os.fsdecode(done.stderr).strip())}"
            )

    def restore_layers(self, volumes: Iterable[Volume], *, commits: bool) -> list[str]:
        """Writes only make sense over the tree that they were made over. Returns the places of the others."""
        now, lost = {each.target: each for each in volumes if each.kind == "layer"}, []
        for place, (below, name) in self.plan.layers.items() if self.plan else ():
            target = os.fsdecode(place)
            if not self.has(name) or (target.endswith("/.git/objects") and not commits):
                continue
            if target in now and os.fsencode(now[target].source) == below:
                self.restore(name, writes := Path(now[target].writes_to))
                # git's objects need those that the project has gained since.
                if _mark(self._folder / name).exists() and not target.endswith("/.git/objects"):
                    _mark(writes).touch()
            else:
                lost.append(target)
        return lost

    def restore_tree(self, tree: str, copy: Path, owner: int | None) -> None:
        if not (source := self._folder / str(self.trees.index(tree))).is_symlink() and source.is_dir():
            self.restore(source.name, real_folder(copy, tree, owner))
