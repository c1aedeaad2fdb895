"""Gives the sandbox a git folder of its own: the history, and no hook, credential or stash."""

import os
from pathlib import Path
from typing import NamedTuple

from fumehood.workspace.gitfind import Checkout, Config, git
from fumehood.workspace.project import read_small

_OWN_FILES = (
    "HEAD",
    "index",
    "info/sparse-checkout",
    "MERGE_HEAD",
    "MERGE_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "ORIG_HEAD",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
)
_COMMON_FILES = ("packed-refs", "shallow", "refs/heads", "refs/tags", "refs/remotes", "reftable")
_SNAPSHOT_AUTHOR = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "fumehood"), ("EMAIL", "fumehood@localhost"))
}


class Tracked(NamedTuple):
    files: set[str]  # submodules too
    objects: str | None  # the object store, if the caller must layer it over .git/objects


def _copy(root: str, name: str, target: Path) -> None:
    """No link is followed, on the way or at the end: it could lead to any of the owner's files."""
    source = f"{root}/{name}"
    if os.path.realpath(source) != source:
        return
    if os.path.isdir(source):
        for child in os.listdir(source):
            _copy(root, f"{name}/{child}", target)
    elif os.path.isfile(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        import shutil

        shutil.copy2(source, target / name)  # git compares the index's time with each file's


class PrivateGit:
    """git runs only here, on settings that we wrote, and only before the sandbox can touch them."""

    def __init__(self, checkout: Checkout, config: Config, folder: Path) -> None:
        self._checkout = checkout
        self._config = config
        self._folder = folder
        self._objects = f"{checkout.common}/objects"
        self.excludes = config.excludes() + b"\n" + self._local_excludes()

    def _local_excludes(self) -> bytes:
        path = f"{self._checkout.common}/info/exclude"
        return (os.path.realpath(path) == path and read_small(path)) or b""

    def _git(
        self, *arguments: str, stdin: bytes = b"", folder: Path | None = None, check: bool = True
    ) -> bytes:
        quoted = self._objects.replace("\\", "\\\\").replace('"', '\\"')
        env = {
            "GIT_DIR": str(folder or self._folder),
            "GIT_WORK_TREE": self._checkout.top,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"',
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        return git(*arguments, env=env | _SNAPSHOT_AUTHOR, stdin=stdin, check=check)

    def _lay_out(self, folder: Path, *, history: bool) -> None:
        for name in ("objects/pack", "refs/heads", "info", "hooks"):
            (folder / name).mkdir(parents=True)
        (folder / "config").write_bytes(self._config.for_repository(remotes=history))
        (folder / "info/exclude").write_bytes(self.excludes)
        if history:
            _, own, common = self._checkout
            for name in (*_OWN_FILES, *(name for name in os.listdir(own) if name.startswith("sharedindex."))):
                _copy(own, name, folder)
            for name in _COMMON_FILES:
                _copy(common, name, folder)

    def _pack(self, *arguments: str, stdin: bytes = b"") -> None:
        self._git(
            "pack-objects", "-q", "--revs", *arguments, f"{self._folder}/objects/pack/pack", stdin=stdin
        )

    def _listed(self, output: bytes) -> set[str]:
        return set(os.fsdecode(output).split("\0")[:-1])

    def copy_whole(self) -> Tracked:
        self._lay_out(self._folder, history=True)
        files = self._listed(self._git("ls-files", "-z"))
        if os.path.islink(self._objects) or os.path.exists(f"{self._objects}/info/alternates"):
            # Another repository's store: take only what this one's refs reach.
            self._pack("--all", "--indexed-objects")
            return Tracked(files, None)
        return Tracked(files, self._objects)

    def copy_folder(self, prefix: str) -> Tracked:
        """For a project within a larger checkout, whose history would show all the rest: one new commit."""
        whole = self._folder.with_name(".git-whole")
        try:
            self._lay_out(whole, history=True)
            listed = self._git(
                "--literal-pathspecs", "ls-files", "-z", "--", f"{self._checkout.top}/{prefix}", folder=whole
            )
            tree = self._git(
                "rev-parse", "--verify", "-q", f"HEAD:{prefix}", folder=whole, check=False
            ).strip()
        finally:
            import shutil

            shutil.rmtree(whole)
        if tree:
            self._lay_out(self._folder, history=False)
            (self._folder / "HEAD").write_text("ref: refs/heads/main\n")
            commit = self._git("commit-tree", "-m", "The project at the start of this run", tree.decode())
            (self._folder / "refs/heads/main").write_bytes(commit)
            self._pack(stdin=commit)
            self._git("read-tree", "--no-sparse-checkout", "HEAD")
        return Tracked({path.removeprefix(prefix) for path in self._listed(listed)}, None)

    def pretend_present(self, paths: list[str]) -> None:
        """Tracked files that stay out must not show as deleted."""
        if (self._folder / "index").exists():
            absolute = (os.fsencode(f"{self._checkout.top}/{path}") + b"\0" for path in paths)
            self._git(
                "update-index", "--skip-worktree", "-z", "--stdin", stdin=b"".join(absolute), check=False
            )
