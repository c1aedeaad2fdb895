"""Changes the project wholly or not at all.

New content is first written beside its place. Then renames exchange old for new, and the run's record takes
the event: that is the moment at which the change counts. Until then, the journal says how to put all back.
A process of its own does this, so that killing fumehood does not cut it short.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from fumehood.errors import ConflictError, FumehoodError, WorkspaceError
from fumehood.record.home import flush, remove_tree
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.store import Store
from fumehood.text import one_line
from fumehood.workspace import present
from fumehood.workspace.base import EXECUTABLE, LINK
from fumehood.workspace.journal import Edit, Journal, Swap, fingerprint
from fumehood.workspace.kept import JOURNAL, UNDO
from fumehood.workspace.originals import stored_bytes
from fumehood.workspace.trees import chunks_of, opened

_MOST_FLUSHED = 200  # one at a time; for more, flushing the whole disk is quicker
# The owner's own fumehood comes before any other that is installed, which could have another store format.
_START = (
    "import site, sys; sys.path += sys.argv[2:]; site.main(); "
    "import fumehood.workspace.transaction as t; t.main(sys.argv[1])"
)


def _inherit_owner(name: str, folder: int, model: os.stat_result) -> None:
    """Under sudo, the project stays its owner's. Anyone else can keep at most a file's group."""
    with contextlib.suppress(OSError):
        os.chown(
            name, -1 if os.geteuid() else model.st_uid, model.st_gid, dir_fd=folder, follow_symlinks=False
        )


def _create(name: str, folder: int, blob: str, edit: Edit, *, executable: bool) -> None:
    widest = (0o700 if edit.owner_only or edit.mode is not None else 0o777) & (0o777 if executable else 0o666)
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, widest, dir_fd=folder), "wb") as file:
        file.writelines(chunks_of(blob))
        if edit.mode is not None:
            os.fchmod(file.fileno(), edit.mode)


class Transaction:
    def __init__(self, store: Store, journal: Journal) -> None:
        self._store = store
        self._journal = journal
        self._top = journal.project
        self._blobs = store.artifacts(journal.run) / UNDO
        self._staged: list[str] = []

    def _places(self) -> Iterator[tuple[Swap, str, str]]:
        """Each swap, where its new content waits, and where its old content is set aside."""
        for number, swap in enumerate(self._journal.swaps):
            stem = os.path.join(os.path.dirname(swap.path), f".fumehood-{self._journal.token}-{number}")
            yield swap, f"{stem}.new", f"{stem}.old"

    def carry_out(self) -> None:
        """Call `settle` afterwards, however this ends."""
        for swap, new, _ in self._places():
            for edit in swap.edits:
                self._stage(new + edit.path.removeprefix(swap.path), edit)
        self._flush(self._staged)
        flush(self._store.home / JOURNAL)
        for branch in self._journal.branches:
            repository = branch.repository(self._top)
            (repository.create if self._journal.kind == "apply" else repository.delete)(branch)
        for swap, new, old in self._places():
            self._exchange(swap, new, old)
        self._flush(list({os.path.dirname(swap.path) for swap in self._journal.swaps}))
        self._record()

    def _make_folder(self, folder: str, final: str) -> None:
        """`final` is the name that it will have."""
        if folder and not present.look(self._top, folder):
            above, _, name = folder.rpartition("/")
            self._make_folder(above, os.path.dirname(final))
            with opened(self._top, above) as fd:
                os.mkdir(name, dir_fd=fd)
                _inherit_owner(name, fd, os.fstat(fd))
                if (mode := self._journal.keep_folders.get(final)) is not None:
                    os.chmod(name, mode | 0o700, dir_fd=fd)
            self._staged.append(folder)

    def _stage(self, path: str, edit: Edit) -> None:
        if not edit.after:
            return
        folder, _, name = path.rpartition("/")
        blob = f"{self._blobs}/{edit.after.digest}"
        with _reported(edit.path):
            self._make_folder(folder, os.path.dirname(edit.path))
            with opened(self._top, folder) as fd:
                if edit.after.mode == LINK:
                    os.symlink(stored_bytes(self._blobs, edit.after.digest), name, dir_fd=fd)
                else:
                    _create(name, fd, blob, edit, executable=edit.after.mode == EXECUTABLE)
                    self._staged.append(path)
                if edit.before or not os.geteuid():
                    _inherit_owner(name, fd, present.look(self._top, edit.path) or os.fstat(fd))

    def _flush(self, paths: list[str]) -> None:
        if len(paths) > _MOST_FLUSHED:
            os.sync()
        else:
            for path in paths:
                flush(Path(self._top, path))

    def _rename(self, source: str, target: str) -> None:
        with opened(self._top, os.path.dirname(source)) as fd:
            os.rename(os.path.basename(source), os.path.basename(target), src_dir_fd=fd, dst_dir_fd=fd)

    def _exchange(self, swap: Swap, new: str, old: str) -> None:
        """What is set aside is checked there, where no editor can still save over it."""
        with _reported(swap.path):
            if swap.seen and present.look(self._top, swap.path):
                self._rename(swap.path, old)
            if fingerprint(self._top, old) != swap.seen or present.look(self._top, swap.path):
                raise ConflictError(f"{one_line(swap.path)} was written meanwhile; try again")
            if any(edit.after for edit in swap.edits):
                self._rename(new, swap.path)

    def _record(self) -> None:
        journal, run = self._journal, self._store.find(self._journal.run)
        grown = 0
        if journal.kind == "apply":
            journal.save(receipt := self._blobs / f"{journal.token}.json")
            grown = receipt.stat().st_size
        log = Log(self._store, run)
        log.add(journal.kind, **journal.event, transaction=journal.token)
        log.commit(artifact_bytes=grown, changes=journal.state)
        self._store.database.sync()

    def settle(self) -> bool:
        """Tidy up if the change counts, and else put everything back. Cut short, it can be run again."""
        run = self._store.get(self._journal.run)
        counts = bool(
            run and any(self._store.events(run, containing=f'"transaction":"{self._journal.token}"'))
        )
        for swap, new, old in self._places():
            if not counts:
                self._put_back(swap, new, old)
            self._remove(old)
            self._remove(new)
        if counts:
            self._tidy_folders()
        else:
            self._put_branches_back()
        (self._store.home / JOURNAL).unlink()
        return counts

    def _remove(self, path: str) -> None:
        if present.is_folder(info := present.look(self._top, path)):
            remove_tree(Path(self._top, path))
        elif info:
            os.unlink(f"{self._top}/{path}")

    def _put_back(self, swap: Swap, new: str, old: str) -> None:
        """A file that the owner has written since stays as it is."""
        set_aside = present.look(self._top, old)
        if not present.look(self._top, new) and (set_aside or not swap.seen):
            for edit in filter(lambda edit: edit.after, swap.edits):
                if (found := present.measure(self._top, edit.path)) and found.version == edit.after:
                    self._remove(edit.path)
                self._prune(os.path.dirname(edit.path), swap.path)
        if set_aside and not present.look(self._top, swap.path):
            self._rename(old, swap.path)
        elif set_aside and fingerprint(self._top, old) != swap.seen:  # two versions, and both are the owner's
            self._rename(old, f"{swap.path}.{self._journal.token}")

    def _put_branches_back(self) -> None:
        for branch in self._journal.branches:
            with contextlib.suppress(WorkspaceError):  # it was never made, or never removed
                repository = branch.repository(self._top)
                if self._journal.kind == "undo":
                    repository.create(branch)
                elif repository.is_untouched(branch):
                    repository.delete(branch)

    def _prune(self, folder: str, highest: str = "") -> None:
        """As git does, up to the first folder that is not empty."""
        while (
            folder and len(folder) >= len(highest) and (highest or folder not in self._journal.keep_folders)
        ):
            folder, _, name = folder.rpartition("/")
            try:
                with opened(self._top, folder) as fd:
                    os.rmdir(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            except OSError:
                return

    def _tidy_folders(self) -> None:
        for folder in {os.path.dirname(swap.path) for swap in self._journal.swaps}:
            self._prune(folder)
        for folder in self._journal.keep_folders:
            with contextlib.suppress(OSError):
                self._make_folder(folder, folder)


@contextlib.contextmanager
def _reported(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkspaceError(
            f"{one_line(path)} cannot be written: {error.strerror}; mend that and try again"
        ) from None


def recover(store: Store) -> None:
    """Only while holding the lock."""
    if (path := store.home / JOURNAL).exists():
        Transaction(store, Journal.load(path)).settle()


def main(home: str) -> None:
    """The process that outlives a kill. It is handed the lock."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that it is nobody's child, for those who kill a whole family
        os._exit(0)
    store = Store(Path(home))
    transaction, problem = Transaction(store, Journal.load(store.home / JOURNAL)), ""
    try:
        transaction.carry_out()
    except (OSError, FumehoodError) as error:
        problem = f"{type(error).__name__} {error}"
    transaction.settle()
    os.write(1, os.fsencode(problem))
    os._exit(0)


def run(store: Store, journal: Journal, lock: Lock) -> None:
    """Returns once the change counts. Raises if it does not, and then the project is as it was."""
    import subprocess

    import msgspec

    journal.save(store.home / JOURNAL)
    # The project is not on this path, so nothing that is being applied can be imported.
    places = [str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1])]
    command = [sys.executable, "-I", "-S", "-c", _START, str(store.home), *places]
    try:
        said = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            capture_output=True,
            cwd="/",
            start_new_session=True,
            check=False,
        )
    except OSError:
        recover(store)
        raise
    recover(store)
    if not any(store.events(store.find(journal.run), containing=f'"transaction":"{journal.token}"')):
        kind, _, problem = os.fsdecode(said.stdout).partition(" ")
        problem = problem or f"the work was cut short {one_line(os.fsdecode(said.stderr[-200:]))}; try again"
        raise (ConflictError if kind == "ConflictError" else WorkspaceError)(
            f"nothing was changed, because {problem}"
        )
