"""Brings changes home. It never writes through a link, into .git, or over the owner's own edits."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from fumehood.errors import ConflictError, WorkspaceError
from fumehood.text import one_line, some
from fumehood.workspace.base import EXECUTABLE, LINK, Version, git_mode
from fumehood.workspace.changes import Change, is_git_name, link_stays_inside
from fumehood.workspace.trees import chunks_of, opened

_OTHER = Version(0, "", 0)  # something that is neither version


def _measure(name: str, folder: int | None) -> Version:
    info = os.lstat(name, dir_fd=folder)
    if not (stat.S_ISLNK(info.st_mode) or stat.S_ISREG(info.st_mode)):
        return _OTHER
    is_link = stat.S_ISLNK(info.st_mode)
    digest = hashlib.sha256()
    for chunk in [os.fsencode(os.readlink(name, dir_fd=folder))] if is_link else chunks_of(name, folder):
        digest.update(chunk)
    return Version(git_mode(info.st_mode), digest.hexdigest(), info.st_size)


class Application:
    """Everything is checked before anything is written. Cut short, it can be run again to finish."""

    def __init__(self, project: str, changes: list[Change], blobs: Path) -> None:
        self._project = project
        self._changes = changes
        self._blobs = blobs
        self._deleted = {change.path for change in changes if change.new is None}

    def run(self) -> None:
        if os.path.realpath(self._project) != self._project or not os.path.isdir(self._project):
            raise WorkspaceError(
                f"the project {one_line(self._project)} has been moved or removed; put it back"
            )
        try:
            for change in self._changes:
                self._check(change)
            now = [(change, self._current(change)) for change in self._changes]
            if conflicts := [change.path for change, found in now if found not in (change.old, change.new)]:
                raise ConflictError(
                    f"nothing was applied, because you have changed these since the run began: {some(conflicts, 20)}. "
                    "Set your edits aside and apply again, or leave those files with --skip PATH"
                )
            due = [change for change, found in now if found != change.new]
            for change in due:
                self._check_writable(change.path)
            for change in sorted(due, key=lambda change: change.new is not None):
                if change.new:
                    self._write(change, change.new)
                else:
                    self._delete(change.path)
        except OSError as error:
            raise WorkspaceError(
                f"cannot apply {one_line(str(error.filename))}: {error.strerror}; mend that and apply again"
            ) from None

    def _check(self, change: Change) -> None:
        """The collector has checked this already; but what it stored could have been edited since."""
        sound = not any(part in ("", ".", "..") or is_git_name(part) for part in change.path.split("/"))
        if sound and change.new:
            blob = self._blobs / change.new.digest
            sound = blob.is_file() and _measure(str(blob), None).digest == change.new.digest
            if sound and change.new.mode == LINK:
                sound = link_stays_inside(change.path, os.fsdecode(blob.read_bytes()))
        if not sound:
            raise WorkspaceError(
                f"the stored change to {one_line(change.path)} is damaged; nothing was applied"
            )

    def _check_writable(self, path: str) -> None:
        folder = next(each for each in Path(self._project, path).parents if each.is_dir())
        if not os.access(folder, os.W_OK):
            raise WorkspaceError(f"nothing was applied, because you cannot write to {one_line(str(folder))}")

    def _current(self, change: Change) -> Version | None:
        folder, _, name = change.path.rpartition("/")
        try:
            with opened(self._project, folder) as fd:
                found = _measure(name, fd)
        except FileNotFoundError:
            return None
        except NotADirectoryError:  # a file or a link is in the way; that is fine only if it is to go
            parents = Path(change.path).parents
            return (
                None if change.new is None or any(str(each) in self._deleted for each in parents) else _OTHER
            )
        if found is _OTHER and os.path.isdir(top := f"{self._project}/{change.path}"):
            return None if change.new is None or self._will_be_empty(top) else _OTHER
        return found

    def _will_be_empty(self, top: str) -> bool:
        return all(
            self._will_be_empty(entry.path)
            if entry.is_dir(follow_symlinks=False)
            else os.path.relpath(entry.path, self._project) in self._deleted
            for entry in os.scandir(top)
        )

    def _delete(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        with opened(self._project, folder) as fd:
            os.unlink(name, dir_fd=fd)
        with contextlib.suppress(OSError):  # as git does, up to the first folder that is not empty
            while folder:
                folder, _, name = folder.rpartition("/")
                with opened(self._project, folder) as fd:
                    os.rmdir(name, dir_fd=fd)

    def _make_folders(self, folder: str) -> None:
        above, _, name = folder.rpartition("/")
        if folder and not os.path.lexists(f"{self._project}/{folder}"):
            self._make_folders(above)
            with opened(self._project, above) as fd:
                os.mkdir(name, dir_fd=fd)
                _inherit_owner(name, fd, os.fstat(fd))

    def _write(self, change: Change, version: Version) -> None:
        path = change.path
        folder, _, name = path.rpartition("/")
        self._make_folders(folder)
        partial = f".fumehood-{os.urandom(4).hex()}"
        with opened(self._project, folder) as fd:
            try:
                before = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                before = os.fstat(fd)
            try:
                self._create(partial, fd, version, before, 0o700 if change.owner_only else 0o777)
                _inherit_owner(partial, fd, before)
                if os.path.isdir(top := f"{self._project}/{path}") and not os.path.islink(top):
                    for empty, _, _ in os.walk(top, topdown=False):
                        os.rmdir(empty)
                os.rename(partial, name, src_dir_fd=fd, dst_dir_fd=fd)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(partial, dir_fd=fd)
                raise

    def _create(self, name: str, folder: int, version: Version, before: os.stat_result, widest: int) -> None:
        blob = self._blobs / version.digest
        if version.mode == LINK:
            return os.symlink(blob.read_bytes(), name, dir_fd=folder)
        executable = version.mode == EXECUTABLE
        fd = os.open(
            name,
            os.O_WRONLY | os.O_CREAT | os.O_EXCL,
            widest if executable else widest & 0o666,
            dir_fd=folder,
        )
        with open(fd, "wb") as file:
            if stat.S_ISREG(before.st_mode):  # a private file stays private
                mode = before.st_mode & 0o777
                if git_mode(before.st_mode) != version.mode:
                    mode = mode | (mode & 0o444) >> 2 if executable else mode & 0o666
                os.fchmod(fd, mode)
            return file.writelines(chunks_of(blob))


def _inherit_owner(name: str, folder: int, model: os.stat_result) -> None:
    """Under sudo, the project stays its owner's."""
    if os.geteuid() == 0:
        os.chown(name, model.st_uid, model.st_gid, dir_fd=folder, follow_symlinks=False)
