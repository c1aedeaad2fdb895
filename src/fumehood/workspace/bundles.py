"""Turns the commits that were made inside into a checked bundle. All of this git runs in a sandbox."""

import io
import os
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from fumehood.errors import WorkspaceError
from fumehood.policy.units import Size
from fumehood.record.home import tree_size
from fumehood.workspace.branches import Branch, Repository
from fumehood.workspace.commits import Listing

# Runs a command on some input and returns its output, or raises WorkspaceError.
Runner = Callable[[Sequence[str], bytes], bytes]
# Starts an empty sandbox with no network, and with host folders read-only: target -> source.
Sandboxes = Callable[[Mapping[str, str]], AbstractContextManager[Runner]]

LARGEST = Size(1 << 30)  # a bundle is held in memory
_MOST_SEARCHED = 1000  # commits, for the one that a folder's run began at
_CHANGED = re.compile(rb"([0-9a-f]+)\0|:+([^\0]+) [A-Z]+\0([^\0]+)\0")
_SUBMODULE = b"160000"


class Addition(NamedTuple):
    """The lines that one commit adds to one file, or with no `path` the commit's own text and message."""

    commit: str
    path: str  # from the project's top
    text: bytes


class Arrival(NamedTuple):
    folder: str
    branches: list[Branch]
    checked_out: Branch | None
    bundle: bytes
    additions: list[Addition]


def _lines(items: Sequence[str]) -> bytes:
    return "".join(f"{item}\n" for item in items).encode()


class _Git:
    def __init__(self, run: Runner, name: str) -> None:
        self._run = run
        self._name = name

    def __call__(self, *arguments: str, stdin: bytes = b"") -> bytes:
        return self._run(["git", f"--git-dir={self._name}", "--literal-pathspecs", *arguments], stdin)

    def words(self, *arguments: str, stdin: bytes = b"") -> list[str]:
        return self(*arguments, stdin=stdin).decode().split()

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        """Objects, by hash. Those that a partial clone lacks are left out."""
        stream, found = io.BytesIO(self("cat-file", "--batch", stdin=_lines(names))), {}
        while heading := stream.readline().split():
            if heading[-1].isdigit():
                found[heading[0].decode()] = stream.read(int(heading[-1]) + 1)[:-1]
        return found


def _archive(kept: Path, stores: list[str]) -> bytes:
    """Two repositories over the owner's objects: `kept` with the run's too, and `fresh` without."""
    buffer, alternates = io.BytesIO(), _lines(stores)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in kept.glob("objects/*/*"):
            archive.add(path, f"kept/{path.relative_to(kept)}")
        for top in ("kept", "fresh"):
            for name in filter(lambda name: (kept / name).exists(), ("config", "HEAD", "refs", "shallow")):
                archive.add(kept / name, f"{top}/{name}")
            member = tarfile.TarInfo(f"{top}/objects/info/alternates")
            member.size = len(alternates)
            archive.addfile(member, io.BytesIO(alternates))
    return buffer.getvalue()


class _Graft:
    """A folder of a larger checkout has a history of its own inside. This sets it into the checkout's."""

    def __init__(self, git: _Git, prefix: str, head: str, start: str) -> None:
        self._git = git
        self._parts = os.fsencode(prefix).split(b"/")
        (tree,) = git.words("rev-parse", f"{start}^{{tree}}")
        older = [head, *git.words("rev-list", f"-n{_MOST_SEARCHED}", head, "--", prefix)]
        same = next((each for each in older if self._folder(each, self._parts) == tree), None)
        self._base = same or head
        self._new = {start: same} if same else {}

    def _entries(self, tree: str | None) -> dict[bytes, bytes]:
        listed = self._git("ls-tree", "-z", tree).split(b"\0")[:-1] if tree else []
        return {name: about for about, _, name in (entry.partition(b"\t") for entry in listed)}

    def _folder(self, tree: str | None, parts: list[bytes]) -> str | None:
        for part in parts:
            about = self._entries(tree).get(part, b"").split()
            tree = about[2].decode() if about[1:2] == [b"tree"] else None
        return tree

    def _with(self, outer: str | None, parts: list[bytes], inner: str) -> str:
        if not parts:
            return inner
        below = self._with(self._folder(outer, parts[:1]), parts[1:], inner)
        entries = self._entries(outer) | {parts[0]: b"040000 tree " + below.encode()}
        listing = b"".join(b"%s\t%s\0" % (about, name) for name, about in entries.items())
        return self._git.words("mktree", "-z", "--missing", stdin=listing)[0]

    def moved(self, tip: str) -> str:
        commits = self._git.words("rev-list", "--topo-order", "--reverse", tip)
        for commit, text in self._git.read([each for each in commits if each not in self._new]).items():
            links, author, rest = text.partition(b"\nauthor ")
            tree, *parents = links.decode(errors="replace").split()[1::2]
            heading = [f"tree {self._with(self._base, self._parts, tree)}"]
            heading += [f"parent {each}" for each in [self._new[each] for each in parents] or [self._base]]
            text = "\n".join(heading).encode() + author + rest
            (self._new[commit],) = self._git.words("hash-object", "-w", "-t", "commit", "--stdin", stdin=text)
        return self._new[tip]


def _additions(git: _Git, commits: list[str], folder: str, prefix: str) -> Iterator[Addition]:
    """For a merge, what none of its parents has."""
    listing = git("diff-tree", "--stdin", "-r", "-z", "-c", "--raw", "--root", stdin=_lines(commits))
    files, commit = [], ""
    for heading, about, name in _CHANGED.findall(listing):
        commit, fields = heading.decode() or commit, about.split()
        modes, blobs = fields[: len(fields) // 2], [each.decode() for each in fields[len(fields) // 2 :]]
        if about and modes[-1] != _SUBMODULE and int(modes[-1]):
            files.append((commit, os.path.join(folder, os.fsdecode(name).removeprefix(prefix)), blobs))
    content = git.read([*commits, *{blob for _, _, blobs in files for blob in blobs}])
    for commit in commits:
        yield Addition(commit, "", content[commit])
    for commit, path, (*before, after) in files:
        had = {line for blob in before for line in content.get(blob, b"").split(b"\n")}
        added = (line for line in content.get(after, b"").split(b"\n") if line not in had)
        yield Addition(commit, path, b"\n".join(added))


def check(kept: Path, project: str, folder: str, run_id: str, sandboxes: Sandboxes) -> Arrival | None:
    """None if the owner's repository has all the commits already."""
    if tree_size(kept) > LARGEST:
        raise WorkspaceError(f"they take more than {LARGEST}")
    listing = Listing.load(kept)
    git_folder = os.fsdecode(listing.git_folder)
    repository = Repository(project, folder, git_folder)
    stores = {f"/stores/{number}": store for number, store in enumerate(repository.stores())}
    known = [f"^{commit}" for commit in repository.known(listing.started_at)]
    with sandboxes(stores) as run:
        run(["tar", "-x", "--no-same-owner"], _archive(kept, list(stores)))
        source, fresh, tips = _Git(run, "kept"), _Git(run, "fresh"), listing.tips
        if repository.prefix:
            graft = _Graft(source, repository.prefix, repository.at("HEAD"), listing.started_at[0])
            tips = {name: graft.moved(tip) for name, tip in tips.items()}
        new = set(source.words("rev-list", "--stdin", stdin=_lines([*tips.values(), *known])))
        names = sorted(
            (name for name in tips if tips[name] in new), key=lambda name: name != listing.checked_out
        )
        if not names:
            return None
        refs = {f"refs/heads/{number}": tips[name] for number, name in enumerate(names)}
        source("update-ref", "--stdin", stdin=_lines([f"create {ref} {tip}" for ref, tip in refs.items()]))
        bundle = source("bundle", "create", "-q", "-", "--stdin", stdin=_lines([*refs, *known]))
        # From here on only the bundle counts, with each hash worked out anew.
        fresh("index-pack", "--stdin", "--fix-thin", "--fsck-objects", stdin=bundle.partition(b"\n\n")[2])
        wanted = _lines([*refs.values(), *known])
        fresh("rev-list", "--objects", "--quiet", "--stdin", stdin=wanted)
        commits = fresh.words("rev-list", "--reverse", "--stdin", stdin=wanted)
        additions = list(_additions(fresh, commits, folder, repository.prefix and f"{repository.prefix}/"))
    branches = [
        Branch(folder, f"fumehood/{run_id}/{os.fsdecode(name)}", tips[name], git_folder) for name in names
    ]
    return Arrival(
        folder, branches, branches[0] if names[0] == listing.checked_out else None, bundle, additions
    )
