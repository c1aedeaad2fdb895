"""The owner's own repository: it gains objects and branches under fumehood/, and nothing else in it changes."""

import contextlib
import os
import shlex
from pathlib import Path

import msgspec

from fumehood.errors import WorkspaceError
from fumehood.text import one_line
from fumehood.workspace.gitfind import Checkout, checkout_above, checkout_at, git
from fumehood.workspace.project import read_small

_NO_PROGRAMS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false")


class Branch(msgspec.Struct, frozen=True):
    folder: str  # of a submodule or another nested checkout; "" for the project's own
    name: str
    tip: str
    git_folder: str  # as it was when the run began

    @property
    def ref(self) -> str:
        return f"refs/heads/{self.name}"

    def repository(self, project: str) -> Repository:
        return Repository(project, self.folder, self.git_folder)

    def __str__(self) -> str:
        return f"{self.name} in {self.folder}" if self.folder else self.name


def _separate(project: str, git_folder: str) -> Checkout | None:
    """A separate git folder does not point back. One that was this checkout's when the run began still is."""
    top = next(
        (each for each in (Path(project), *Path(project).parents) if os.path.lexists(each / ".git")), None
    )
    pointer = os.fsdecode(read_small(f"{top}/.git") or b"").removeprefix("gitdir: ").strip()
    if top and pointer and git_folder and os.path.realpath(top / pointer) == git_folder:
        return Checkout(str(top), git_folder, git_folder)
    return None


class Repository:
    def __init__(self, project: str, folder: str = "", git_folder: str = "") -> None:
        top = os.path.join(project, folder).rstrip("/")
        checkout = checkout_at(top) or _separate(top, git_folder) or (None if folder else checkout_above(top))
        if checkout is None:
            raise WorkspaceError(f"{one_line(top)} is no longer a git checkout")
        self.prefix = os.path.relpath(top, checkout.top) if top != checkout.top else ""
        self._checkout = checkout

    def _git(self, *arguments: str, stdin: bytes = b"", check: bool = True) -> str:
        env = {"GIT_DIR": self._checkout.own, "GIT_CONFIG_NOSYSTEM": "1"}
        return os.fsdecode(git(*_NO_PROGRAMS, *arguments, env=env, stdin=stdin, check=check))

    def object_format(self) -> str:
        return self._git("rev-parse", "--show-object-format").strip()

    def stores(self) -> list[str]:
        """Its own objects, and those that it borrows."""
        lines = self._git("-c", "core.quotePath=false", "count-objects", "-v").split("\n")
        borrowed = [line.removeprefix("alternate: ") for line in lines if line.startswith("alternate: ")]
        return [os.path.realpath(each) for each in (f"{self._checkout.common}/objects", *borrowed)]

    def at(self, ref: str) -> str:
        return self._git("rev-parse", "--verify", "-q", ref, check=False).strip()

    def known(self, also: list[str]) -> list[str]:
        """The commits that its refs name, and those of `also` that it has."""
        refs = self._git("for-each-ref", "--format=%(objectname)", "refs/heads", "refs/tags", "refs/remotes")
        asked = "".join(f"{each}^{{commit}}\n" for each in {"HEAD", *refs.split(), *also})
        found = self._git("cat-file", "--batch-check=%(objectname)", stdin=asked.encode())
        return [line for line in found.splitlines() if " " not in line]

    def take(self, bundle: bytes) -> None:
        """Objects that no ref names change nothing that the owner sees."""
        self._git("bundle", "unbundle", "/dev/stdin", stdin=bundle)
        self._hand_back("objects/pack")

    def create(self, branch: Branch) -> None:
        self._update(branch, "-m", "fumehood apply", branch.ref, branch.tip, "")

    def delete(self, branch: Branch) -> None:
        self._update(branch, "-d", branch.ref, branch.tip)

    def _update(self, branch: Branch, *arguments: str) -> None:
        with contextlib.suppress(OSError):  # left by a git that was killed; the name is ours alone
            os.unlink(f"{self._checkout.common}/{branch.ref}.lock")
        self._git("update-ref", "--no-deref", *arguments)
        self._hand_back("refs/heads", "logs", "reftable", "packed-refs")

    def is_untouched(self, branch: Branch) -> bool:
        """Still where we put it, and checked out nowhere."""
        found = self._git("for-each-ref", "--format=%(objectname)%(worktreepath)", branch.ref)
        return found.strip() == branch.tip

    def _hand_back(self, *places: str) -> None:
        """Under sudo, the repository stays its owner's."""
        common = Path(self._checkout.common)
        if os.geteuid() == 0 and (owner := common.stat()).st_uid:
            for path in (each for place in places for each in (common / place, *(common / place).rglob("*"))):
                if path.exists() and path.lstat().st_uid == 0 and path.resolve() == path:
                    os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)

    def advice(self, branch: Branch, *, files_are_home: bool) -> str:
        """What to do next with a branch that has arrived."""
        git_, name = (
            shlex.join(["git", *["-C", branch.folder] * bool(branch.folder)]),
            shlex.quote(branch.name),
        )
        head = self.at("HEAD")
        if not files_are_home:
            step = f"To take them: {git_} merge {name}"
        elif head and self._git("merge-base", head, branch.tip, check=False).strip() != head:
            step = f"Your own branch has other commits; commit your files, then: {git_} merge {name}"
        else:
            step = f"To put them on your own branch and keep your files as they are: {git_} reset {name}"
        return one_line(f"the commits are on the new branch {branch}. {step}", 2000)
