"""Finds a checkout's git folders and reads its settings, without obeying them."""

import itertools
import os
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fumehood.errors import WorkspaceError
from fumehood.text import one_line
from fumehood.workspace.project import holds_home, read_small

_SECONDS = 600
_MOST_COMPARED = 200
_PASSED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")

# The settings that go inside. None of them can run a program or hold a credential.
_KEPT = re.compile(
    r"core\.(repositoryformatversion|filemode|symlinks|ignorecase|autocrlf|eol|sparsecheckout(cone)?)"
    r"|extensions\.(objectformat|refstorage|partialclone)|index\.sparse|pull\.(rebase|ff)"
    r"|remote\..+\.(url|fetch|promisor|partialclonefilter)|branch\..+\.(remote|merge)|submodule\.(.+\.)?(url|active)"
)
_IDENTITY = ("user.name", "user.email", "init.defaultbranch")
_LFS = {"clean": "git-lfs clean -- %f", "smudge": "git-lfs smudge -- %f", "process": "git-lfs filter-process"}

Settings = list[tuple[str, str]]


class Checkout(NamedTuple):
    top: str
    own: str  # HEAD and the index
    common: str  # objects and refs; differs in a linked worktree


def git(*arguments: str, env: Mapping[str, str] = {}, stdin: bytes = b"", check: bool = True) -> bytes:
    """From the system's PATH, so that a project's virtualenv cannot supply the program."""
    import subprocess

    environment = {
        "PATH": f"/usr/local/bin:{os.defpath}:/run/current-system/sw/bin",
        "GIT_ALLOW_PROTOCOL": "",
    }
    try:
        result = subprocess.run(
            ["git", *arguments],
            input=stdin,
            env=environment | dict(env),
            cwd="/",
            capture_output=True,
            timeout=_SECONDS,
        )
    except FileNotFoundError:
        if not check:
            return b""
        raise WorkspaceError(
            "the project is a git checkout, and git is not installed; run `fumehood setup`"
        ) from None
    except subprocess.TimeoutExpired:
        raise WorkspaceError(
            f"git {arguments[0]} did not finish; check the project with `git status`"
        ) from None
    if check and result.returncode:
        said = one_line(os.fsdecode(result.stderr).strip(), 300)
        raise WorkspaceError(f"git cannot read the project: {said}; check it with `git status`")
    return result.stdout


def _pointer(path: str, prefix: str = "") -> str | None:
    text = os.fsdecode(read_small(path, 8192) or b"").rstrip("\r\n")
    if not text or not text.startswith(prefix):
        return None
    return os.path.realpath(os.path.join(os.path.dirname(path), text.removeprefix(prefix)))


def checkout_at(top: str) -> Checkout | None:
    """A `.git` file can point anywhere, so it counts only if that repository agrees."""
    marker = f"{top}/.git"
    own = marker if os.path.isdir(marker) and not os.path.islink(marker) else _pointer(marker, "gitdir: ")
    if own is None or read_small(f"{own}/HEAD") is None:
        return None
    if own == marker:
        return Checkout(top, own, own)
    if common := _pointer(f"{own}/commondir"):
        agreed = _pointer(f"{own}/gitdir") == marker and os.path.dirname(own) == f"{common}/worktrees"
        return Checkout(top, own, common) if agreed else None
    settings = dict(_parse(git("config", "--file", f"{own}/config", "--list", "-z", check=False)))
    if "core.worktree" in settings:
        agreed = os.path.realpath(os.path.join(own, settings["core.worktree"])) == top
    else:  # made by --separate-git-dir, which writes no pointer back
        agreed = _has_indexed(own, top)
    return Checkout(top, own, own) if agreed else None


def _has_indexed(own: str, top: str) -> bool:
    """An index holds each file's change time to the nanosecond, which a project cannot set."""
    index = read_small(f"{own}/index", 256 << 20) or b""
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    for info in map(os.lstat, itertools.islice(paths, _MOST_COMPARED)):
        seconds, nanoseconds = divmod(info.st_ctime_ns, 10**9)
        at = index.find(struct.pack(">II", seconds % 2**32, nanoseconds))
        while at >= 0:
            if index[at + 20 : at + 24] == struct.pack(">I", info.st_ino % 2**32):
                return True
            at = index.find(index[at : at + 8], at + 1)
    return False


def checkout_above(project: str) -> Checkout | None:
    """A repository of dot files in HOME does not make every folder below it a checkout."""
    folder = project
    while not holds_home(folder := os.path.dirname(folder)):
        if os.path.lexists(f"{folder}/.git"):
            return checkout_at(folder) if os.stat(folder).st_uid == os.stat(project).st_uid else None
    return None


def _parse(listing: bytes) -> Iterator[tuple[str, str]]:
    for item in os.fsdecode(listing).split("\0")[:-1]:
        key, has_value, value = item.partition("\n")
        yield key, value if has_value else "true"


def _render(settings: Settings) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        lines.append(
            f"[{section}{f' {quoted(subsection)}' if subsection else ''}]\n\t{name} = {quoted(value)}\n"
        )
    return os.fsencode("".join(lines))


def _without_login(url: str) -> str:
    url = re.sub(r"^((?:git\+)?ssh://[^/:@]*):[^/]*@", r"\1@", url)
    return re.sub(r"^(?!(?:git\+)?ssh:)(.*?://)[^/]*@", r"\1", url).partition("?")[0]


class Config:
    """The settings that git would use in a checkout, or the user's own if there is none."""

    def __init__(self, checkout: Checkout | None) -> None:
        env = {name: os.environ[name] for name in _PASSED if name in os.environ}
        env["GIT_DIR"] = checkout.own if checkout else "/nonexistent"
        items = os.fsdecode(
            git("config", "--list", "-z", "--show-scope", env=env, check=bool(checkout))
        ).split("\0")
        self._all = list(_parse(os.fsencode("".join(f"{item}\0" for item in items[1::2]))))
        scopes = items[0::2]
        self._users = {
            k: v for scope, (k, v) in zip(scopes, self._all, strict=False) if scope in ("system", "global")
        }

    def for_repository(self, *, remotes: bool = True) -> bytes:
        kept = [
            (key, _without_login(value) if key.endswith((".url", ".remote")) else value)
            for key, value in self._all
            if _KEPT.fullmatch(key)
            and "://" not in key
            and (remotes or key.startswith(("core.", "extensions.obj")))
        ]
        if "filter.lfs.clean" in dict(self._all):
            kept += [(f"filter.lfs.{name}", command) for name, command in _LFS.items()]
        return _render([("core.bare", "false"), ("core.logallrefupdates", "true"), *kept])

    def for_home(self) -> bytes:
        return _render([(key, value) for key, value in self._all if key in _IDENTITY])

    def project_excludes(self, top: str) -> bytes:
        """The ignore file that the project's own settings name. It could be any file, so it must not go inside."""
        named = dict(self._all).get("core.excludesfile")
        if not named or named == self._users.get("core.excludesfile"):
            return b""
        return (read_small(os.path.realpath(os.path.join(top, os.path.expanduser(named)))) or b"") + b"\n"

    def excludes(self) -> bytes:
        """The user's own ignore file."""
        usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
        return (
            read_small(os.path.realpath(os.path.expanduser(self._users.get("core.excludesfile", usual))))
            or b""
        )
