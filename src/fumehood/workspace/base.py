"""Fills the private copy, and writes down what it started from."""

import contextlib
import functools
import os
import stat
import time
from pathlib import Path

import msgspec

from fumehood.record.home import write_whole
from fumehood.workspace.commits import heads
from fumehood.workspace.ignore import IgnoreRules
from fumehood.workspace.originals import Originals, store_bytes
from fumehood.workspace.placing import Placer
from fumehood.workspace.survey import Survey
from fumehood.workspace.trees import HostTree, Stamp, chunks_of, stamp

FILE, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000  # as git has them
_TICK_NS = 20_000_000
NO_STAMP = (0, 0, 0, 0)


def git_mode(mode: int) -> int:
    return LINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else FILE


class Version(msgspec.Struct, frozen=True, array_like=True):
    """A file's content and kind. A link's content is its target."""

    mode: int
    digest: str
    size: int


class Base(msgspec.Struct, dict=True):
    project: bytes
    direct: bool  # the sandbox writes to the project itself
    files: dict[bytes, tuple[Version, Stamp]]  # the stamp is the copy's
    rules: IgnoreRules
    ignored: set[bytes]  # of those files, the ones whose changes stay behind unless asked for
    withheld: set[bytes]
    covered: set[bytes]  # where something else is mounted
    layers: list[bytes]  # by number, where each is
    repositories: dict[
        bytes, tuple[bytes, dict[bytes, bytes]]
    ]  # each .git: its real object store, its branches
    started_ns: int
    most_bytes: int  # of changes
    below: dict[bytes, bytes] = {}  # by place, what lies below each layer that came from a snapshot

    @functools.cached_property
    def by_folder(self) -> dict[bytes, dict[str, Stamp]]:
        """The stamps by name, in each folder. Only once `files` is final."""
        found: dict[bytes, dict[str, Stamp]] = {}
        for path, (_, was) in self.files.items():
            folder, name = os.path.split(path)
            found.setdefault(folder, {})[os.fsdecode(name)] = was
        return found

    def save(self, path: Path) -> None:
        write_whole(path, msgspec.msgpack.encode(self))

    @staticmethod
    def load(path: Path) -> Base:
        return msgspec.msgpack.decode(path.read_bytes(), type=Base)


class Copier:
    def __init__(self, survey: Survey, copy: Path, originals: Originals, owner: int | None) -> None:
        self._survey = survey
        self._copy = str(copy)
        self._originals = originals
        self._owner = owner
        self._placer = Placer(copy, owner)

    def fill(self, *, direct: bool, covered: set[str], most_bytes: int) -> Base:
        survey = self._survey
        if not direct:
            above_mounts = {str(parent) for path in covered for parent in Path(path).parents[:-1]}
            for folder in (*survey.folders, *sorted(above_mounts)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(f"{self._copy}/{folder}")
                self._placer.give(f"{self._copy}/{folder}")
        for repository in survey.repositories if self._owner else ():
            for folder, _, names in os.walk(f"{self._copy}/{repository}"):
                for path in (folder, *(f"{folder}/{name}" for name in names)):
                    self._placer.give(path)
        files = {}
        for path, info in survey.sources + survey.extras * (not direct):
            try:
                files[os.fsencode(path)] = self._source(path, info, direct=direct)
            except PermissionError:
                survey.withheld[path] = "unreadable"
            except FileNotFoundError, FileExistsError:
                continue  # removed since the survey, or a mount's folder has taken its place
        self._originals.save()
        withheld = {path.rstrip("/") for path in survey.withheld}
        return Base(
            os.fsencode(survey.project),
            direct,
            files,
            survey.rules,
            {os.fsencode(path) for path, _ in survey.extras},
            set(map(os.fsencode, withheld)),
            set(map(os.fsencode, covered | withheld if direct else covered)),
            [os.fsencode(at) for _, at in survey.layers],
            {
                os.fsencode(git): (os.fsencode(store), heads(HostTree(self._copy), git))
                for git, store in survey.repositories.items()
            },
            time.time_ns(),
            most_bytes,
        )

    def _source(self, path: str, info: os.stat_result, *, direct: bool) -> tuple[Version, Stamp]:
        """The copy is made from the original, so the two agree even if the owner is editing meanwhile."""
        key, objects = os.fsencode(path), self._originals.objects
        source = self._survey.supplied.get(path) or f"{self._survey.project}/{path}"
        is_link = stat.S_ISLNK(info.st_mode)
        digest, size = self._originals.known(key, info), info.st_size
        try:
            whole = digest is not None and os.stat(f"{objects}/{digest}").st_size == size
        except FileNotFoundError:
            whole = False
        if digest is None or not whole:
            content = [os.readlink(os.fsencode(source))] if is_link else chunks_of(source)
            digest, size = store_bytes(objects, content)
            self._originals.remember(key, info, digest)
        copied = (
            info if direct else self._placer.file(source if is_link else f"{objects}/{digest}", path, info)
        )
        # If its time is now, a write could leave the stamp as it is.
        fresh = info.st_mtime_ns > time.time_ns() - _TICK_NS
        return Version(git_mode(info.st_mode), digest, size), NO_STAMP if fresh else stamp(copied)
