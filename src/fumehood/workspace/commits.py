"""Keeps the commits and stashes that were made inside, as a repository that holds data and nothing else.

Only objects and refs are taken, by name, and its settings are ours. The objects are still unchecked, so
git reads them only in a sandbox (bundles.py).
"""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fumehood.workspace.project import read_small
from fumehood.workspace.trees import HostTree, Tree

_OBJECT = r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]{40,64}\.(pack|idx)"
_HASH = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_REF = rb"refs/(?:heads/[^\x00-\x20~^:?*\[\\\x7f]+|stash)"
_MOST_REFS, _DEEPEST, _LARGEST = 10_000, 20, 16 << 20
_NO_BRANCH_NAME = re.compile(rb"\.\.|/[./]|@\{|\.lock(/|$)|[./]$")
_LISTING, _TABLES = "branches", "reftable/tables.list"
_MOST_NAMED = 100


class Listing(msgspec.Struct):
    tips: dict[bytes, str]  # by branch
    checked_out: bytes  # the branch that the sandbox's files belong to
    started_at: list[str]  # the commits that branches were at when the run began
    git_folder: bytes  # the real one
    format: int = 1

    @staticmethod
    def load(repository: Path) -> Listing:
        return msgspec.msgpack.decode((repository / _LISTING).read_bytes(), type=Listing)


def _files(tree: Tree, folder: str, depth: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in tree.list(folder):
            if stat.S_ISREG(entry.mode):
                yield folder + entry.name
            elif stat.S_ISDIR(entry.mode) and depth:
                yield from _files(tree, f"{folder}{entry.name}/", depth - 1)


def _read(tree: Tree, path: str) -> bytes:
    data = b""
    with contextlib.suppress(OSError):
        for chunk in tree.read(path):
            if len(data := data + chunk) > _LARGEST:
                break
    return data


def heads(tree: Tree, git: str) -> dict[bytes, bytes]:
    """The branches, the stashes and a detached HEAD of the git folder at `git`."""
    found = {
        name: value
        for value, name in re.findall(rb"(?m)^(%s) (%s)$" % (_HASH, _REF), _read(tree, f"{git}/packed-refs"))
    }
    loose = [*_files(tree, f"{git}/refs/heads/", _DEEPEST)][:_MOST_REFS]
    for path in (*loose, f"{git}/refs/stash", f"{git}/HEAD"):
        name = b"refs/heads/detached" if path == f"{git}/HEAD" else os.fsencode(path.removeprefix(f"{git}/"))
        if re.fullmatch(_REF, name) and re.fullmatch(_HASH, value := _read(tree, path).strip()):
            found[name] = value
    stashes = re.findall(rb"(?m)^%s (%s) " % (_HASH, _HASH), _read(tree, f"{git}/logs/refs/stash"))
    for age, value in enumerate(reversed(stashes[-_MOST_REFS:-1]), 1):
        found.setdefault(b"refs/heads/stash-%d" % age, value)
    return {name: value for name, value in found.items() if not _NO_BRANCH_NAME.search(name)}


def has_history(tree: Tree, git: str) -> bool:
    return bool(heads(tree, git) or _read(tree, f"{git}/{_TABLES}"))


def _tags(tree: Tree, git: str) -> dict[bytes, bytes]:
    packed = re.findall(rb"(?m)^(%s) (refs/tags/.+)$" % _HASH, _read(tree, f"{git}/packed-refs"))
    loose = itertools.islice(_files(tree, f"{git}/refs/tags/", _DEEPEST), _MOST_REFS)
    return {name: value for value, name in packed} | {
        os.fsencode(path.removeprefix(f"{git}/")): _read(tree, path).strip() for path in loose
    }


def not_kept(tree: Tree, git: str, store: str, since_ns: int) -> dict[bytes, str]:
    """What was made in the git folder at `git` and cannot come home, with the reason."""
    found = {}
    if tags := _tags(tree, git):
        top, name = os.path.split(os.path.dirname(store))
        owners = _tags(HostTree(top), name)
        new = [tag for tag in sorted(tags) if tags[tag] != owners.get(tag)]
        found = dict.fromkeys(new[:_MOST_NAMED], "tags stay behind, as do commits that are on no branch")
    if any(_files(tree, f"{git}/lfs/objects/", 2)):
        found[b"lfs/"] = "Git LFS objects stay behind; the files come as they were at the end"
    with contextlib.suppress(OSError):
        if any(entry.mtime_ns > since_ns for entry in tree.list(f"{git}/reftable/")):
            found[b"reftable/"] = "commits stay behind where a repository has the reftable format"
    return {os.fsencode(f"{git}/") + name: reason for name, reason in found.items()}


def keep(
    tree: HostTree, git: str, before: dict[bytes, bytes], layers: list[HostTree], store: str, target: Path
) -> list[str]:
    """`layers` have the objects if those lie over the project's `store`. Returns the branches kept."""
    moved = {name: value for name, value in heads(tree, git).items() if value not in before.values()}
    places = [(layer, "") for layer in layers] or [(tree, f"{git}/objects/")]
    found = {
        path.removeprefix(top): (source, path)
        for source, top in places * bool(moved)
        for path in _files(source, top, 1)
    }
    new = [name for name in found if re.fullmatch(_OBJECT, name) and not os.path.exists(f"{store}/{name}")]
    if not new:
        return []
    for folder in ("refs", "objects/info"):
        (target / folder).mkdir(parents=True, exist_ok=True)
    for name in new:
        (copy := target / "objects" / name).parent.mkdir(exist_ok=True)
        source, path = found[name]
        if not source.move_out(path, str(copy)):
            copy.write_bytes(b"".join(source.read(path)))
    branches = {name.replace(b"refs/stash", b"refs/heads/stash"): value for name, value in moved.items()}
    is_sha256 = len(next(iter(branches.values()))) == 64
    settings = (
        "[core]\nbare = true\n"
        + "repositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n" * is_sha256
    )
    (target / "config").write_text(settings)
    (target / "HEAD").write_text("ref: refs/heads/main\n")
    (target / "packed-refs").write_bytes(
        b"".join(b"%s %s\n" % (value, name) for name, value in branches.items())
    )
    (target / "objects/info/alternates").write_bytes(os.fsencode(store) + b"\n")
    if shallow := read_small(f"{store}/../shallow"):
        (target / "shallow").write_bytes(shallow)
    tips = {name.removeprefix(b"refs/heads/"): value.decode() for name, value in sorted(branches.items())}
    current = _read(tree, f"{git}/HEAD").strip().partition(b"ref: refs/heads/")[2][:4096] or b"detached"
    listing = Listing(
        tips, current, [value.decode() for value in before.values()], os.fsencode(os.path.dirname(store))
    )
    (target / _LISTING).write_bytes(msgspec.msgpack.encode(listing))
    return list(map(os.fsdecode, tips))
