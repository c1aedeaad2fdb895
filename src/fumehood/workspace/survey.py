"""Chooses what goes into the sandbox: tracked files, and untracked ones that git does not ignore."""

import contextlib
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fumehood.errors import WorkspaceError
from fumehood.policy.units import Size
from fumehood.workspace import gitfind, project
from fumehood.workspace.gitcopy import PrivateGit
from fumehood.workspace.ignore import IgnoreRules
from fumehood.workspace.trees import Stamp, stamp

Reason = Literal[
    "ignored", "credential", "tracked credential", "unreadable", "special", "foreign git", "outer git"
]
MOST_FILES = 2_000_000
DEEPEST = 200
# A smaller dependency tree is copied. That costs little, and unlike a mount it can be removed and renamed.
SMALL_FILES, SMALL_BYTES = 1000, 64 << 20
_MOST_SEARCHED = 5000  # entries of a big build tree, from its top, for credentials


@dataclass
class Survey:
    """Paths are relative to the project."""

    project: str
    folders: list[str] = field(default_factory=list)
    sources: list[tuple[str, os.stat_result]] = field(default_factory=list)  # their changes come home
    extras: list[tuple[str, os.stat_result]] = field(default_factory=list)  # ignored, and copied all the same
    layers: list[tuple[str, str]] = field(default_factory=list)  # a host folder, and where it appears
    repositories: dict[str, str] = field(default_factory=dict)  # each private .git -> its real object store
    withheld: dict[str, Reason] = field(default_factory=dict)  # a folder ends in a slash
    rules: IgnoreRules = field(default_factory=IgnoreRules)
    git_identity: bytes = b""
    supplied: dict[str, str] = field(
        default_factory=dict
    )  # the extras that are not the project's: their source

    watched: dict[str, Stamp] = field(default_factory=dict)  # the folders read, and what git's state hangs on

    def is_current(self) -> bool:
        """Whether a new survey would find the same."""
        files = ((f"{self.project}/{path}", stamp(info)) for path, info in self.sources)
        try:
            return all(stamp(os.lstat(path)) == was for path, was in (*self.watched.items(), *files))
        except OSError:
            return False

    def drop(self, tree: str) -> bool:
        """Leave out an ignored tree, so that another can take its place. False if it holds sources."""

        def is_in(path: str) -> bool:
            return f"{path}/".startswith(f"{tree}/")

        if any(is_in(path) or tree.startswith(f"{path}/") for path, _ in self.sources):
            return False
        self.folders = [path for path in self.folders if not is_in(path)]
        self.extras = [each for each in self.extras if not is_in(each[0])]
        self.layers[:] = [each for each in self.layers if not is_in(each[1])]
        self.withheld = {path: reason for path, reason in self.withheld.items() if not is_in(path)}
        return True


class Surveyor:
    def __init__(self, root: str, copy: Path, show: list[str], skip: set[str], room: Size) -> None:
        """`show` has patterns in .gitignore's form. `skip` is for paths that something else will cover."""
        self._root = root
        self._copy = copy
        self._shown = IgnoreRules({b"": b"\n".join(os.fsencode(f"/{pattern}") for pattern in show)})
        self._show = show
        self._skip = skip
        self._room = room
        self._size = 0
        self._tracked: set[str] = set()  # files, and every folder above one
        self._gits: list[tuple[str, PrivateGit]] = []
        self._survey = Survey(root)

    def run(self) -> Survey:
        survey = self._survey
        checkout = gitfind.checkout_at(self._root)
        above = None if os.path.lexists(f"{self._root}/.git") else gitfind.checkout_above(self._root)
        config = gitfind.Config(checkout or above)
        survey.git_identity = config.for_home()
        if checkout:
            self._add_repository("", checkout, config)
        elif above:
            self._add_folder_of(above, config)
        else:
            survey.rules.add("", config.excludes())
        self._walk("", ignored=False, shown=False)
        for prefix, private in self._gits:
            hidden = [path for path, why in survey.withheld.items() if why == "tracked credential"]
            if own := [path.removeprefix(prefix) for path in hidden if path.startswith(prefix)]:
                private.pretend_present([each for path in own for each in self._tracked_at(prefix, path)])
        return survey

    def _watch(self, folder: str) -> None:
        self._survey.watched[folder] = stamp(os.lstat(folder))

    def _tracked_at(self, prefix: str, path: str) -> list[str]:
        if not path.endswith("/"):
            return [path]
        below = (each for each in self._tracked if each.startswith(prefix + path))
        return [each.removeprefix(prefix) for each in below if not os.path.isdir(f"{self._root}/{each}")]

    def _track(self, prefix: str, files: set[str]) -> None:
        paths = {prefix + path for path in files} if prefix else files
        while paths := paths - self._tracked:
            self._tracked |= paths
            paths = {path.rpartition("/")[0] for path in paths}

    def _add_repository(self, prefix: str, checkout: gitfind.Checkout, config: gitfind.Config) -> None:
        private = PrivateGit(checkout, config, self._copy / prefix / ".git")
        self._watch(checkout.own)  # git replaces HEAD and the index, so their folder shows it
        tracked = private.copy_whole()
        self._track(prefix, tracked.files)
        self._gits.append((prefix, private))
        self._survey.repositories[f"{prefix}.git"] = f"{checkout.common}/objects"
        if tracked.objects:
            self._survey.layers.append((tracked.objects, f"{prefix}.git/objects"))
        self._survey.rules.add_repository(prefix, config.project_excludes(checkout.top) + private.excludes)

    def _add_folder_of(self, checkout: gitfind.Checkout, config: gitfind.Config) -> None:
        prefix = os.path.relpath(self._root, checkout.top) + "/"
        private = PrivateGit(checkout, config, self._copy / ".git")
        self._track("", private.copy_folder(prefix).files)
        rules = self._survey.rules
        rules.start = os.fsencode(prefix)
        rules.add("", private.excludes, above=True)
        for end in range(len(prefix) - 1):
            if end == 0 or prefix[end - 1] == "/":
                rules.add(
                    prefix[:end],
                    project.read_small(f"{checkout.top}/{prefix[:end]}.gitignore") or b"",
                    above=True,
                )
        inside = rules.from_above()
        rules.add("", config.project_excludes(checkout.top), above=True)
        if (self._copy / ".git").exists():
            (self._copy / ".git/info/exclude").write_bytes(inside)
            self._gits.append(("", private))
            self._survey.repositories[".git"] = f"{checkout.common}/objects"
            self._survey.withheld[os.path.relpath(f"{checkout.top}/.git", self._root)] = "outer git"

    def _walk(self, prefix: str, *, ignored: bool, shown: bool) -> None:
        if prefix.count("/") > DEEPEST:
            raise WorkspaceError(f"the project has folders over {DEEPEST} deep; add them to .gitignore")
        try:
            self._watch(f"{self._root}/{prefix}")
            entries = list(os.scandir(f"{self._root}/{prefix}"))
        except OSError:
            self._survey.withheld[prefix] = "unreadable"
            return
        names = {entry.name for entry in entries}
        if ".git" in names:
            if prefix and not ignored and (checkout := gitfind.checkout_at(f"{self._root}/{prefix[:-1]}")):
                self._add_repository(prefix, checkout, gitfind.Config(checkout))
            elif f"{prefix}.git" not in self._survey.repositories:
                self._survey.withheld[f"{prefix}.git"] = "foreign git"
        if ".gitignore" in names:
            self._survey.rules.add(prefix, project.read_small(f"{self._root}/{prefix}.gitignore") or b"")
        for entry in entries:
            path = prefix + entry.name
            if path in self._skip and path in self._tracked and entry.is_file(follow_symlinks=False):
                self._survey.withheld[path] = "tracked credential"
            if entry.name == ".git" or path in self._skip:
                continue
            is_folder = entry.is_dir(follow_symlinks=False)
            named = shown or (bool(self._show) and self._shown.ignores(path, is_folder=is_folder))
            try:
                (self._folder if is_folder else self._file)(path, entry, ignored=ignored, shown=named)
            except FileNotFoundError:
                continue  # removed while we looked

    def _file(self, path: str, entry: os.DirEntry[str], *, ignored: bool, shown: bool) -> None:
        survey, info, tracked = self._survey, entry.stat(follow_symlinks=False), path in self._tracked
        ignored = not tracked and (ignored or survey.rules.ignores(path, is_folder=False))
        if not (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
            survey.withheld[path] = "special"
        elif ignored and not shown and not project.is_dependency(entry.name, is_virtualenv=False):
            survey.withheld[path] = "ignored"
        elif not shown and stat.S_ISREG(info.st_mode) and project.is_credential(self._root, path):
            survey.withheld[path] = "tracked credential" if tracked else "credential"
        else:
            (survey.extras if ignored else survey.sources).append((path, info))
            self._count(info.st_size)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._room:
            raise WorkspaceError(
                f"the project is larger than the disk limit of {self._room}; "
                "add its big files to .gitignore, or raise disk under [limits]"
            )
        if len(self._survey.sources) + len(self._survey.extras) > MOST_FILES:
            raise WorkspaceError(f"the project has over {MOST_FILES:,} files; add some folders to .gitignore")

    def _folder(self, path: str, entry: os.DirEntry[str], *, ignored: bool, shown: bool) -> None:
        survey, tracked = self._survey, path in self._tracked
        is_virtualenv = (
            not tracked
            and os.path.exists(f"{entry.path}/pyvenv.cfg")
            and project.is_virtualenv(os.listdir(entry.path))
        )
        ignored = ignored or survey.rules.ignores(path, is_folder=True)
        ignored = ignored or (
            not tracked and project.is_always_ignored(entry.name, is_virtualenv=is_virtualenv)
        )
        wanted = shown or any(self._may_show_below(path, pattern) for pattern in self._show)
        if project.is_credential_folder(entry.name) and not wanted:
            survey.withheld[f"{path}/"] = "tracked credential" if tracked else "credential"
        elif (
            ignored
            and not tracked
            and (shown or project.is_dependency(entry.name, is_virtualenv=is_virtualenv))
        ):
            self._tree(path, shown=shown, has_packages=is_virtualenv or entry.name == "node_modules")
        elif tracked or wanted or not ignored:
            survey.folders.append(path)
            ignored = ignored or project.is_credential_folder(entry.name)
            self._walk(f"{path}/", ignored=ignored, shown=shown)
        elif entry.name not in project.CACHES:
            survey.withheld[f"{path}/"] = "ignored"

    def _may_show_below(self, folder: str, pattern: str) -> bool:
        head = pattern.split("/")[: folder.count("/") + 1]
        return "**" in head or IgnoreRules({b"": os.fsencode("/" + "/".join(head))}).ignores(
            folder, is_folder=True
        )

    def _tree(self, top: str, *, shown: bool, has_packages: bool) -> None:
        """A dependency or build tree, or a folder that `show` names: it goes in whole, but for credentials."""
        survey = self._survey
        folders, size = [top], 0
        files: list[os.DirEntry[str]] = []
        for folder in folders:
            is_big = len(files) + len(folders) > SMALL_FILES or size > SMALL_BYTES
            if is_big and (shown or has_packages or len(files) + len(folders) > _MOST_SEARCHED):
                break
            # Builds copy .env into their output. Within packages, such names are the packages' own files.
            searched = not shown and (folder == top or not has_packages)
            with contextlib.suppress(PermissionError):
                for entry in os.scandir(f"{self._root}/{folder}"):
                    path, is_folder = f"{folder}/{entry.name}", entry.is_dir(follow_symlinks=False)
                    if path in self._skip:
                        continue
                    if (
                        searched
                        and not entry.is_symlink()
                        and not (self._show and self._shown.ignores(path, is_folder=is_folder))
                        and (
                            project.is_credential_folder(entry.name)
                            if is_folder
                            else project.is_credential(self._root, path)
                        )
                    ):
                        survey.withheld[path + "/" * is_folder] = "credential"
                    elif is_folder:
                        folders.append(path)
                    elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                        files.append(entry)
                        size += 0 if len(files) > SMALL_FILES else entry.stat(follow_symlinks=False).st_size
        if len(files) + len(folders) > SMALL_FILES or size > SMALL_BYTES:
            survey.layers.append((f"{self._root}/{top}", top))
        else:
            survey.folders += folders
            survey.extras += [
                (each.path[len(self._root) + 1 :], each.stat(follow_symlinks=False)) for each in files
            ]
